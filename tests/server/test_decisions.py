"""The routes for judges, against `Model.choose` and the routes that score ids."""

import math

import openai
import pytest
from support.checkpoints import random_model
from support.running import serving

from logprobe import Model

TEXT = "Rain fell all night on the river."
OPTIONS = {"wet": "Water everywhere", "dry": None, "cold": {"below": 0}}
LEVELS = ["none", "some", "much"]
SYSTEM_ONE = {
    "rain": {"type": "noul", "instructions": "Did it rain?"},
    "kind": {"type": "choice", "instructions": "Which?", "criteria": OPTIONS},
    "amount": {"type": "score", "instructions": "How much?", "criteria": LEVELS},
}
SGLANG = [
    {"id": "rain", "type": "yes_no", "question": "Did it rain?"},
    {
        "id": "kind",
        "type": "choice",
        "question": "Which?",
        "options": [{"name": name, "description": own} for name, own in OPTIONS.items()],
    },
    {"id": "amount", "type": "score", "question": "How much?", "levels": LEVELS},
]
# The prompts are part of the result. If they change, so must WORDING_VERSION.
PROMPTS = {
    "rain": (f"{TEXT}\n\nDid it rain?\n\nReply with Yes or No, and nothing else.", ["Yes", "No"]),
    "kind": (
        f'{TEXT}\n\nWhich?\n\nA) wet: Water everywhere\nB) dry\nC) cold: {{"below": 0}}\n\n'
        "Reply with the label of the best option, and nothing else.",
        ["A", "B", "C"],
    ),
    "amount": (
        f"{TEXT}\n\nHow much?\n\n0) none\n1) some\n2) much\n\n"
        "Reply with the number of the level that fits best, and nothing else.",
        ["0", "1", "2"],
    ),
}


@pytest.fixture(scope="module")
def chosen(folder, client):
    """What Python chooses, of the same ids. The template writes a space before an answer."""
    with Model(str(folder)) as model:
        return {
            name: model.choose(
                client.ids(f"<s>user: {prompt}<|end|>\nassistant: "), [*map(client.ids, labels)]
            )
            for name, (prompt, labels) in PROMPTS.items()
        }


def test_system_one_has_the_bits_of_choose(client, chosen):
    reply = client.post("/v1/systemone", state=TEXT, questions=SYSTEM_ONE)
    rain, kind, amount = reply["answers"].values()
    for name, answer in reply["answers"].items():
        assert list(answer["probabilities"].values()) == chosen[name].probabilities.tolist()
        assert answer["x_label_mass"] == reply["diagnostics"][name]["label_mass"]
    assert rain["noul"] == rain["probabilities"]["yes"]
    assert kind["choice"] == list(OPTIONS)[chosen["kind"].index]
    assert kind["confidence"] == pytest.approx((3 * max(kind["probabilities"].values()) - 1) / 2)
    shares, best = list(amount["probabilities"].values()), chosen["amount"].index
    assert amount["score"] == pytest.approx(shares[1] + 2 * shares[2])
    distance = sum(share * abs(level - best) for level, share in enumerate(shares))
    assert amount["confidence"] == pytest.approx(max(0, 1 - 1.5 * distance))
    assert amount["legend"] == {"0": "none", "1": "some", "2": "much"}


def test_the_three_shapes_agree(client):
    expected = client.post("/v1/systemone", state=TEXT, questions=SYSTEM_ONE)["answers"]
    reply = client.post("/v1/decisions", input=TEXT, questions=SGLANG, prompt_format_version=1001)
    for name, answer in reply["answers"].items():
        assert answer["probabilities"] == expected[name]["probabilities"]
        assert answer["label_mass"] == expected[name]["x_label_mass"]
        assert [answer.get(k) for k in ("choice", "score")] == [
            expected[name].get(k) for k in ("choice", "score")
        ]

    choices = [{"value": "wet", "description": "Water everywhere"}, {"value": "dry"}]
    choices.append({"value": "cold", "description": '{"below": 0}'})
    questions = [
        {"type": "predicate", "instructions": "Did it rain?", "name": "rain"},
        {"type": "choice", "instructions": "Which?", "choices": choices},
        {"type": "score", "instructions": "How much?", "levels": [{"label": x} for x in LEVELS]},
    ]
    parts = [{"role": "user", "content": [{"type": "input_text", "text": TEXT}]}]
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none") as api:
        found = api.decisions.create(model="policy", input=parts, questions=questions)
    rain, kind, amount = type(found).model_validate(found.to_dict()).answers
    assert (rain.name, rain.probability) == ("rain", expected["rain"]["noul"])
    assert {p.value: p.probability for p in kind.probabilities} == expected["kind"]["probabilities"]
    assert (kind.choice, amount.score) == (expected["kind"]["choice"], expected["amount"]["score"])
    assert kind.confidence == max(p.probability for p in kind.probabilities) * kind.label_mass
    assert found.usage.input_tokens == reply["usage"]["prompt_tokens"]


def test_the_returned_ids_give_the_same_bits_on_v1_score(client):
    body = {"input": TEXT, "questions": SGLANG[2:], "return_prompt_token_ids": True}
    answer = client.post("/sglang/v1/decisions", temperature=2, **body)["answers"]["amount"]
    [logprobs] = client.post(
        "/v1/score",
        items=[answer["prompt_token_ids"]],
        label_token_ids=answer["label_token_ids"],
        return_token_logprobs=True,
    )["token_logprobs"]
    assert answer["label_mass"] == math.fsum(map(math.exp, logprobs))
    weights = [math.exp(value / 2) for value in logprobs]
    assert list(answer["probabilities"].values()) == pytest.approx(
        [w / sum(weights) for w in weights]
    )


def test_ten_questions_compute_an_input_of_1000_tokens_once(save):
    with serving(save(random_model(max_position_embeddings=2048))) as client:
        state = client.post("/detokenize", tokens=client.ids(f" {TEXT}" * 200)[:1000])["text"]
        questions = {str(n): SYSTEM_ONE["kind"] | {"instructions": f"{n}?"} for n in range(10)}
        reply = client.post("/v1/systemone", state=state, questions=questions)
        computed, total = (
            client.service.engine.counts().computed_tokens,
            reply["usage"]["input_tokens"],
        )
        assert len(client.ids(state)) == 1000
        assert 1000 < computed <= total - 9 * 1000

        asked = [{"type": "predicate", "instructions": "Wet?"}]
        usage = client.post("/v1/decisions", input=state, questions=asked)["usage"]
        assert 1000 < usage["input_tokens_details"]["cached_tokens"] < usage["input_tokens"]


def test_many_options_get_labels_of_which_none_begins_another(client):
    criteria = dict.fromkeys(map(str, range(30)))
    questions = {"a": {"type": "choice", "criteria": criteria}}
    answer = client.post("/v1/systemone", state={"n": 1}, questions=questions)["answers"]["a"]
    assert list(answer["probabilities"]) == list(criteria)
    assert sum(answer["probabilities"].values()) == pytest.approx(1)
    # One letter alone would be far likelier than any two.
    assert (
        max(answer["probabilities"].values()) < 1000 * sorted(answer["probabilities"].values())[1]
    )


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]


@pytest.mark.parametrize(
    ("path", "field", "body"),
    [
        ("/v1/systemone", "questions", {"questions": {}}),
        ("/v1/systemone", "questions", {"questions": {"a": {"type": "noul"}}}),
        (
            "/v1/systemone",
            "questions.a.critera",
            {"questions": {"a": SYSTEM_ONE["rain"] | {"critera": 1}}},
        ),
        ("/v1/systemone", "state", {"state": IMAGE}),
        ("/v1/systemone", "state", {"state": "ice " * 2000}),
        (
            "/v1/systemone",
            "chat_template_kwargs",
            {"chat_template_kwargs": {"enable_thinking": True}},
        ),
        ("/v1/decisions", "prompt_format_version", {"prompt_format_version": 1}),
        ("/v1/decisions", "questions.id", {"questions": SGLANG[:1] * 2}),
        ("/v1/decisions", "return_prompt_token_ids", {"return_prompt_token_ids": True}),
        ("/v1/decisions", "model", {"model": "judge"}),
    ],
)
def test_refusals(client, path, field, body):
    sound = {"state": TEXT, "questions": SYSTEM_ONE}
    sound = sound if path == "/v1/systemone" else {"input": TEXT, "questions": SGLANG}
    assert client.error(path, **sound | body)["param"] == field

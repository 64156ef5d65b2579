"""What the clients of one upstream send to the routes that all of them have."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
from support.checkpoints import random_ids
from support.running import serving
from support.services import stepping
from support.tokenizers import BOS, save_byte_level

from logprobe.service.settings import ModelSettings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASKED = [{"role": "user", "content": "Name a river."}]
IDS = random_ids(20)


def prompt_of(client, **body):
    body = {"messages": ASKED, "max_tokens": 1, "return_prompt_text": True} | body
    return client.post(CHAT, **body)["prompt_text"]


def scores(client, ids):
    found = client.complete(ids, echo=True, max_tokens=0, logprobs=0)
    return found["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"regex": "[0-9]{3}"}, {"guided_regex": "[0-9]{3}"}),
        ({"ebnf": 'root ::= "a" | "b"'}, {"guided_grammar": 'root ::= "a" | "b"'}),
        ({"json_schema": '{"enum": [12]}'}, {"guided_json": {"enum": [12]}}),
        (
            {"response_format": {"type": "regex_schema", "regex_schema": "[0-9]{3}"}},
            {"guided_regex": "[0-9]{3}"},
        ),
        ({"max_completion_tokens": 2}, {"max_tokens": 2}),
        ({"prompt_token_ids": IDS}, {"prompt": IDS}),
        ({"temp_scaled_logprobs": True}, {"logprobs_mode": "tempered_logprobs"}),
    ],
)
def test_a_field_does_what_its_twin_does(client, theirs, ours):
    body = {"prompt": "Ice", "max_tokens": 6, "temperature": 0.5, "seed": 1, "logprobs": 1}
    assert (
        client.complete(**body | theirs)
        == client.complete(**body | ours)
        != client.complete(**body)
    )


def test_no_stop_trim(client):
    assert client.complete("a", stop="b", no_stop_trim=True, **client.saying("abc"))["text"] == "ab"


def test_a_chats_echo_lists_the_prompt_with_its_top_logprobs(client):
    body = {"messages": ASKED, "max_tokens": 0, "logprobs": True, "top_logprobs": 2}
    for own, count in (({}, 2), ({"prompt_logprobs": 1}, 1)):
        echoed = client.post(CHAT, echo=True, **body, **own)["prompt_logprobs"]
        assert echoed == client.post(CHAT, prompt_logprobs=count, **body)["prompt_logprobs"]


def test_a_built_in_tool_is_refused_by_its_type(client):
    error = client.error(CHAT, messages=ASKED, tools=[{"type": "web_search"}])
    assert "web_search" in error["message"]


@pytest.mark.parametrize("field", ["input_ids", "prompt_token_ids"])
def test_ids_take_the_place_of_a_chats_messages(client, field):
    body = {"max_tokens": 4, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    own = {field: IDS, "return_logprob": True, "return_prompt_token_ids": True}
    choice = client.post(CHAT, messages=[], **own, **body)["choices"][0]
    assert choice["token_ids"] == client.complete(IDS, **body)["token_ids"]
    values = scores(client, IDS + choice["token_ids"])[-4:]
    assert choice["output_token_logprobs"] == [
        *map(list, zip(values, choice["token_ids"], strict=True))
    ]
    assert (choice["prompt_token_ids"], choice["logprobs"]) == (IDS, None)


@pytest.mark.parametrize(
    ("body", "thinks"),
    [
        ({"enable_thinking": True}, True),
        ({"thinking": {"type": "enabled"}}, True),
        ({"reasoning": {"effort": "low"}}, True),
        ({"reasoning": {"enabled": True}}, True),
        ({"reasoning": "low"}, True),
        ({"thinking": {}}, True),
        ({"thinking": True}, True),
        ({"reasoning": False, "reasoning_effort": "low"}, False),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, False),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_each_switch_for_thinking_reaches_the_template(client, body, thinks):
    text = prompt_of(client, **body)
    assert text.endswith("<think>") == thinks
    assert client.post("/v1/tokenize", messages=ASKED, **body)["tokens"] == client.ids(text)


def test_sglangs_switch_also_sets_thinking(folder):
    with serving(ModelSettings(str(folder), chat_template="{{ thinking }}")) as client:
        assert prompt_of(client, thinking={"type": "enabled"}) == "True"


def test_loose_values_are_taken(client):
    for rid, begins in ((7, "7"), ([], "cmpl-")):
        assert client.post(COMPLETIONS, prompt="a", max_tokens=1, rid=rid)["id"].startswith(begins)
    parts = [{"role": "user", "content": [{"type": "thinking", "text": "Name a river."}]}]
    assert prompt_of(client, messages=parts, function_call="none") == prompt_of(client)


def test_a_chat_with_no_template_or_no_tools(client):
    assert prompt_of(client, disable_chat_template=True) == "Name a river."
    assert prompt_of(client, tools=[], metadata={"seed": "1"}) == prompt_of(client)


@pytest.mark.parametrize(
    ("path", "field", "body"),
    [
        (CHAT, "return_meta_info", {"return_meta_info": True}),
        (CHAT, "stop_regex", {"stop_regex": "a+"}),
        (CHAT, "metadata", {"metadata": {"min_tokens": 5}}),
        (CHAT, "disable_chat_template", {"disable_chat_template": True, "messages": ASKED * 2}),
        (CHAT, "budget_tokens", {"thinking": {"type": "enabled", "budget_tokens": 5}}),
        (CHAT, "custom_params", {"custom_params": {"thinking_budget": 0}}),
        (
            "/generate",
            "custom_params",
            {"sampling_params": {"custom_params": {"thinking_budget": 5}}},
        ),
        (CHAT, "lora_path", {"lora_path": "absent"}),
        (COMPLETIONS, "temp_scaled_logprobs", {"temp_scaled_logprobs": True, "prompt_logprobs": 0}),
        (COMPLETIONS, "regex", {"regex": "a", "guided_choice": ["a"]}),
        (COMPLETIONS, "rid", {"rid": ["a", "b"]}),
        ("/score", "instruction", {"instruction": "Judge."}),
        ("/get_ppl", "input", {"input": [5]}),
        ("/generate", "sampling_logprobs_mode", {"sampling_logprobs_mode": "support"}),
    ],
)
def test_refusals(client, path, field, body):
    sound = {CHAT: {"messages": ASKED}, COMPLETIONS: {"prompt": "a"}, "/generate": {"text": "a"}}
    sound["/score"] = {"text_1": "a", "text_2": "b"}
    error = client.error(path, **sound.get(path, {}) | body)
    assert error["message"].startswith(f"{field}: ")


def test_rid_names_the_reply_and_lets_it_be_aborted(client):
    body = {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "rid": "rollout-7"}
    with ThreadPoolExecutor(1) as pool:
        with stepping(client.service) as advance:
            sent = pool.submit(client.post, COMPLETIONS, **body)
            advance(2)
            client.post("/abort_request", rid="rollout-7")
        reply = sent.result()
    assert (reply["id"], reply["choices"][0]["finish_reason"]) == ("rollout-7", "abort")


def test_a_reward_of_token_ids(client):
    body = {"messages": ASKED, "return_token_ids": True}
    [of_messages] = client.post("/v1/reward", **body)["data"]
    [of_ids] = client.post("/v1/reward", prompt_token_ids=IDS, **body)["data"]
    assert of_ids["score"] == client.post("/v1/reward", messages=IDS)["data"][0]["score"]
    assert (of_ids["prompt_token_ids"], of_ids["score"] != of_messages["score"]) == (IDS, True)
    assert of_messages["prompt_tokens"] == "<s>user: Name a river.<|end|>\n"


def test_an_instruction_reaches_a_rerankers_template(save, judge):
    template = "{{ instruct }}|{% for m in messages %}{{ m.content }}|{% endfor %}"
    with serving(save(judge, partial(save_byte_level, template=template))) as client:
        [expected] = client.post("/v1/reward", messages=client.ids("Judge.|a|b|"))["data"][0][
            "score"
        ]
        body = {"text_1": "a", "text_2": "b", "use_activation": False}
        for own in ({"instruction": "Judge."}, {"chat_template_kwargs": {"instruct": "Judge."}}):
            assert client.post("/score", **body, **own)["data"][0]["score"] == expected
        found = client.post("/v1/rerank", query="a", documents=["b"], instruct="Judge.")
    assert found == [{"score": expected, "document": "b", "index": 0, "meta_info": None}]


def test_rerank_in_both_shapes(client):
    body = {"query": "Ice", "documents": ["cold", "hot", "tea"], "top_n": 2}
    body["return_documents"] = False
    ours = client.post("/v1/rerank", use_activation=False, **body)["results"]
    assert [result["document"] for result in ours] == [None, None]
    assert client.post("/sglang/v1/rerank", **body) == [
        {"score": r["relevance_score"], "index": r["index"], "meta_info": None} for r in ours
    ]


def test_lmdeploy_cuts_max_tokens_to_fit(client):
    ids = random_ids(1000)
    meta = client.post("/generate", input_ids=ids, max_tokens=9000, ignore_eos=True)["meta_info"]
    assert (meta["completion_tokens"], meta["finish_reason"]) == (24, {"type": "length"})


def test_prompt_logprob_start_is_the_position_before_the_first_scored_token(client):
    sampling = {"max_tokens": 1, "prompt_logprobs": 0, "prompt_logprob_start": 3}
    listed = client.post("/inference/v1/generate", token_ids=IDS, sampling_params=sampling)
    rows = listed["prompt_logprobs"]
    found = [row and row[str(token)]["logprob"] for row, token in zip(rows, IDS, strict=True)]
    assert found == [None] * 4 + scores(client, IDS)[4:]


def test_sampling_masks(folder):
    sampling = {"temperature": 0.7, "top_k": 6, "top_p": 0.9, "ignore_eos": True}
    settings = {"logprobs_mode": "processed_logprobs", "server": {"return_sampling_mask": True}}
    with serving(folder, **settings) as client:
        body = {
            "token_ids": IDS,
            "sampling_params": sampling | {"max_tokens": 8, "seed": 1, "logprobs": 6},
        }
        [choice] = client.post("/inference/v1/generate", **body)["choices"]
        events = client.events("/inference/v1/generate", **body)
        body = {"input_ids": IDS, "return_sampling_mask": True, "return_logprob": True}
        body["sampling_params"] = sampling | {"max_new_tokens": 8, "sampling_seed": 1}
        selected, support = (
            client.post(
                "/generate", logprobs_mode="raw_logprobs", sampling_logprobs_mode=mode, **body
            )
            for mode in (None, "support")
        )
        assert client.get("/server_info")["vllm_config"]["model_config"]["return_sampling_mask"]
    entries, masks = choice["logprobs"]["content"], choice["sampling_mask"]
    kept = [
        {top["token_id"]: top["logprob"] for top in entry["top_logprobs"] if top["logprob"] > -9999}
        for entry in entries
    ]
    assert masks == list(map(sorted, kept)) == selected["meta_info"]["output_token_sampling_mask"]
    assert [mask for event in events for mask in event["choices"][0]["sampling_mask"]] == masks
    key = "output_token_sampling_logprobs"
    assert selected["meta_info"][key] == [entry["logprob"] for entry in entries]
    assert support["meta_info"][key] == [[row[token] for token in sorted(row)] for row in kept]
    assert support["meta_info"]["output_token_sampling_mask_length"] == 8


def test_one_model_by_its_name(client):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none") as api:
        assert api.models.retrieve("alias") == api.models.list().data[1]
        with pytest.raises(openai.NotFoundError, match="org/absent"):
            api.models.retrieve("org/absent")


def test_get_ppl_is_the_mean_loss(client):
    values = scores(client, "Ice is cold")[1:]
    assert client.post("/get_ppl", input="Ice is cold")["ppl"] == -math.fsum(values) / len(values)


@pytest.mark.parametrize("softmax", [False, True])
def test_generative_scoring_has_the_bits_of_v1_score(client, softmax):
    shared = {"label_token_ids": [57, 299], "apply_softmax": softmax}
    found = client.post("/generative_scoring", query="Ice i", items=["s", "n"], **shared)["data"]
    joined = [[BOS, *client.ids("Ice i"), *client.ids(item)] for item in "sn"]
    expected = client.post("/v1/score", items=joined, **shared)["scores"]
    assert [item["score"] for item in found] == [row[0] for row in expected]


def test_tokenize_and_detokenize_in_sglangs_shapes(client):
    found = client.post("/tokenize", prompt=["Ice", "cold tea"])
    assert found["tokens"] == [[BOS, *client.ids(text)] for text in ("Ice", "cold tea")]
    assert found["count"] == list(map(len, found["tokens"]))
    assert client.post("/v1/detokenize", tokens=found["tokens"])["text"] == ["Ice", "cold tea"]
    first = {"tokens": found["tokens"][0]}
    assert client.post("/detokenize", **first) == {"prompt": "<s>Ice", "text": "Ice"}
    assert client.post("/detokenize", skip_special_tokens=False, **first)["text"] == "<s>Ice"

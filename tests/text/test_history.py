"""Messages as clients send them, through published templates."""

import pytest
from support.tokenizers import published_template

from logprobe.text.history import for_template
from logprobe.text.template import render

ASKED = {"role": "user", "content": "Where?"}


def rendered(template, *messages):
    source = template if "{" in template else published_template(template)
    variables = {"bos_token": "<s>", "eos_token": "</s>"}
    return render(source, for_template(messages, source, False), variables, False, 10)


def calling(arguments, **more):
    call = {"id": "call_0123456789abcdef", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **more}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_think", "phi3"])
def test_a_developer_message_is_a_system_message(template):
    said = [{"role": "system", "content": "One."}, ASKED, {"role": "developer", "content": "Two."}]
    text = rendered(template, *said)
    assert text == rendered(template, {"role": "system", "content": "One.\n\nTwo."}, ASKED)
    assert "Two." in text


def test_a_template_that_names_the_developer_gets_the_role():
    template = "{% for m in messages %}{{ m.role == 'developer' }}{% endfor %}"
    assert rendered(template, ASKED, {"role": "developer", "content": "a"}) == "FalseTrue"


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder"])
def test_arguments_that_were_cut_short_are_none(template):
    assert rendered(template, ASKED, calling('{"a": "Ni')) == rendered(
        template, ASKED, calling("{}")
    )


def test_parts_of_thinking_and_refusal():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]
    turn = {"role": "assistant", "content": parts}
    assert rendered("qwen2_5", ASKED, turn).endswith("assistant\nHm.\nNo.<|im_end|>\n")
    assert rendered("mistral_medium_3_5", ASKED, turn).endswith("[THINK]Hm.[/THINK]No.</s>")


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "lfm2_2_5", "gemma4_v5"])
@pytest.mark.parametrize("key", ["thinking", "reasoning", "reasoning_content"])
def test_reasoning_is_rendered_under_any_of_its_names(template, key):
    text = rendered(template, ASKED, calling("{}", content="Wait.", **{key: "Hm."}))
    assert ("Hm." in text, "Wait." in text) == (True, True)


def test_a_template_that_wants_ids_of_nine_characters_gets_them():
    template = (
        "{% for m in messages %}{% for id in m.tool_calls | map(attribute='id') | list"
        " or [m.tool_call_id] %}{% if id | length != 9 %}{{ raise_exception('no') }}{% endif %}"
        "{{ id }} {% endfor %}{% endfor %}"
    )
    results = [
        {"role": "tool", "tool_call_id": own} for own in ("call_0123456789abcdef", "a1B2c3D4e")
    ]
    call, result, short = rendered(template, calling("{}"), *results).split()
    assert (call, call.isalnum(), short) == (result, True, "a1B2c3D4e")

"""Small tokenizers of both styles, trained on the spot."""

import importlib.util
import io
import json
import re
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

CORPUS = [
    "The switch is on, and the window is open. Rain fell all night on the river.",
    "Ice is cold and tea for two is hot. Name a river, then invent a pet name.",
    "Is the answer yes or no? The answer is 56, since 7 x 8 is 56.",
    "«żółw» is a turtle, 龜 is a turtle too, and 日本語 is a language. The owl is 🦉.",
] * 3
SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]
BOS, EOS, SECOND_EOS = 1, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% if tools %}Call with <tool_call>: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


def save_byte_level(folder, template=TEMPLATE):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS[:3] * 3 + CORPUS[3:4], trainer)
    tokenizer.add_tokens(["<extra_0>", "<think>", "</think>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B:1", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    wrapped.save_pretrained(folder)


def save_sentencepiece(folder, **options):
    """As InternLM2 ships it: no tokenizer.json, and a placeholder piece that the config renames."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS[:3] * 3),
        model_writer=model,
        vocab_size=330,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["[UNUSED_0]", "▁▁"],
        minloglevel=2,
        **options,
    )
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {str(i): {"content": token, "special": True} for i, token in enumerate(SPECIAL)}
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"added_tokens_decoder": added})
    )


def published_template(name):
    """One of the published chat templates that TRL ships."""
    package = Path(importlib.util.find_spec("trl").origin).parent
    return (package / "chat_templates" / f"{name}.jinja").read_text()


def save_with_template(folder, name, end, special=()):
    """With a published chat template, and the tokens that it needs."""
    template = published_template(name)
    save_byte_level(folder, template)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    special = sorted({*re.findall(r"<\|\w+\|?>|<\w+\|>", template), *special})
    tokenizer.add_special_tokens({"eos_token": end, "extra_special_tokens": special})
    tokenizer.save_pretrained(folder)
    for file in (folder / "config.json", folder / "generation_config.json"):
        settings = json.loads(file.read_text()) | {"eos_token_id": tokenizer.eos_token_id}
        file.write_text(json.dumps(settings))

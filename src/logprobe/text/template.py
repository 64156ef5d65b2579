"""Chat templates. They come with models and are not trusted: this is the one renderer."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from logprobe.errors import ModelError, RequestError
from logprobe.formats.folder import read_json, read_text
from logprobe.text.sandbox import Sandbox, budget

Message = dict[str, Any]
GENERATION_MARK = "logprobe_generation_mark"
_OPEN_END = "LOGPROBEOPENEND "
_LONGEST_SOURCE = 1 << 18
_COMPILING_SECONDS = 10


class _Generation(Extension):
    """`{% generation %}` marks the assistant's part for trainers.

    It renders as its body, between two copies of the variable that `GENERATION_MARK` names.
    """

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        before, after = (
            nodes.Output([nodes.Name(GENERATION_MARK, "load")]).set_lineno(line) for _ in range(2)
        )
        return [before, *body, after]


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter, as transformers has it.

    Jinja's own filter escapes for HTML and sorts keys, and models were not trained on that.
    """
    allowed = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


_ENVIRONMENT = Sandbox(
    {"tojson": _to_json},
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=[_Generation, loopcontrols],
)
_ENVIRONMENT.globals["raise_exception"] = _raise
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


@lru_cache(maxsize=32)
def _compile(source: str) -> jinja2.Template:
    if len(source) > _LONGEST_SOURCE:
        raise jinja2.TemplateError(f"it has over {_LONGEST_SOURCE} characters")
    with budget(_COMPILING_SECONDS):
        template: jinja2.Template = _ENVIRONMENT.metered(source)
    return template


@lru_cache(maxsize=32)
def template_variables(source: str) -> frozenset[str]:
    """The names that a template's code mentions, as opposed to its text."""
    try:
        return frozenset(name.name for name in _ENVIRONMENT.parse(source).find_all(nodes.Name))
    except (jinja2.TemplateError, RecursionError):
        return frozenset()


def find_templates(folder: Path, config: Mapping[str, Any], override: str | None) -> dict[str, str]:
    """A model's templates by name. `override` is a file, or a template itself."""
    if override is not None:
        try:
            source = override if "{%" in override or "{{" in override else read_text(Path(override))
            _compile(source)
        except (ModelError, ValueError, jinja2.TemplateError) as error:
            raise ModelError(f"--chat-template cannot be used: {error}") from error
        return {"default": source}
    stored = config.get("chat_template") or read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    entries = [{"name": "default", "template": stored}] if isinstance(stored, str) else stored or []
    try:
        templates = {entry["name"]: entry["template"] for entry in entries}
    except (TypeError, KeyError):
        raise ModelError(f"{folder}: chat_template is no text and no list of named ones") from None
    templates |= {f.stem: read_text(f) for f in folder.glob("additional_chat_templates/*.jinja")}
    if (file := folder / "chat_template.jinja").is_file():
        templates["default"] = read_text(file)
    return templates


def render(
    source: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    leave_open: bool,
    seconds: float,
    most_characters: float = math.inf,
) -> str:
    """Renders a conversation.

    With `leave_open`, the text ends where the last message's content does.
    """
    if leave_open:
        messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _OPEN_END}]
    try:
        given, parts, size = {**variables, "messages": messages}, [], 0
        with budget(seconds, given, most_characters) as allowance:
            for part in _compile(source).generate(given):
                parts.append(part)
                allowance.check(size := size + len(part))
        text = "".join(parts)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise RequestError("messages", f"the chat template failed: {error}") from error
    if not leave_open:
        return text
    if (end := text.rfind(_OPEN_END.strip())) < 0:
        raise RequestError("continue_final_message", "the template drops the last message")
    # A template that trims the marker's space would have trimmed the content's too.
    return text[:end] if text.startswith(_OPEN_END, end) else text[:end].rstrip()

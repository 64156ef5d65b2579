"""Structured output, through llguidance."""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import tokenizers

from logprobe.errors import RequestError
from logprobe.program.arrays import Bitmask
from logprobe.text.sandbox import size_as_text

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Unbounded whitespace lets a weak model pad for ever instead of closing its object.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    source: Any
    field: str  # For errors.
    whitespace: str | None = None  # A pattern for the space between JSON's tokens; "" for none.
    closed_objects: bool = False

    def size(self, most: int) -> int:
        """The grammar's size in bytes. Of one that is plainly over `most`, it is only estimated."""
        if (size := size_as_text(self.source, most)) <= most + 1:
            size = len(str(self.source).encode(errors="replace"))
        return size + len(self.whitespace or "")


class Matcher:
    """The engine's `Constraint`. Its state can be large, and is made when its sequence runs."""

    def __init__(
        self, make: Callable[[], "LLMatcher"], grammar: Grammar, ends: Sequence[int], size: int
    ) -> None:
        self._make, self._grammar, self._ends, self.size = make, grammar, ends, size

    @cached_property
    def _matcher(self) -> "LLMatcher":
        return self._make()

    def copy(self) -> "Matcher":
        """Another one at the start of the grammar."""
        return Matcher(self._make, self._grammar, self._ends, self.size)

    def allowed(self) -> Bitmask:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: (self.size + 31) // 32]
        if self._matcher.is_error():
            raise RequestError(self._grammar.field, _first_lines(self._matcher.get_error()))
        return mask

    def advance(self, token: int) -> bool:
        if token in self._ends:
            return True
        self._matcher.consume_token(token)
        return False


class Grammars:
    """Compiles grammars for one model. Its token tree takes a while, and waits for the first."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, size: int, ends: Sequence[int]) -> None:
        self._tokenizer, self._size, self._ends = tokenizer, size, ends
        self._tree: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar, fuel: int, keep: bool = True) -> Matcher:
        """Compiles a grammar.

        `fuel` bounds the work of compiling, and a fifth of it that of each token's mask.

        Sequences copy the compiled grammar or, without `keep`, compile it again.
        """
        compiled = self._compile(grammar, fuel)
        make = compiled.deep_copy if keep else partial(self._compile, grammar, fuel)
        return Matcher(make, grammar, self._ends, self._size)

    def _compile(self, grammar: Grammar, fuel: int) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer

        if not self._ends:
            raise RequestError(grammar.field, "the model has no end-of-sequence token")
        try:
            with self._lock:
                size = max(self._size, self._tokenizer.get_vocab_size())
                self._tree = self._tree or LLTokenizer(
                    self._tokenizer.to_str(), size, [*self._ends]
                )
            limits = LLParserLimits(
                initial_lexer_fuel=fuel,
                step_lexer_fuel=fuel // 5,
                max_items_in_row=max(100, fuel // 500),
                step_max_items=max(2500, fuel // 20),
                verbose_errors=False,
            )
            matcher = LLMatcher(self._tree, self._translate(grammar), log_level=0, limits=limits)
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            AssertionError,
            RecursionError,
        ) as error:
            raise RequestError(grammar.field, f"it cannot be compiled: {error}") from error
        if matcher.is_error():
            raise RequestError(grammar.field, _first_lines(matcher.get_error()))
        return matcher

    def _translate(self, grammar: Grammar) -> str:
        from llguidance import StructTag, grammar_from

        source = grammar.source
        if grammar.kind in ("json", "structural_tag") and isinstance(source, str):
            source = json.loads(source)
        if grammar.kind == "json":
            return grammar_from("json", _schema(source, grammar))
        if grammar.kind == "choice":
            options = (json.dumps(option, ensure_ascii=False) for option in source)
            return grammar_from("lark", "start: CHOICE\nCHOICE: " + " | ".join(options))
        if grammar.kind != "structural_tag":
            return grammar_from(grammar.kind, source)
        tags = [
            StructTag(
                trigger=trigger,
                begin=tag["begin"],
                grammar=_schema(tag["schema"], grammar),
                end=tag["end"],
            )
            for tag in source["structures"]
            for trigger in [t for t in source["triggers"] if tag["begin"].startswith(t)][:1]
        ]
        special = all(self._tokenizer.token_to_id(tag.trigger) is not None for tag in tags)
        return StructTag.to_grammar(tags, assume_special=special)


def _schema(schema: Any, grammar: Grammar) -> str:
    spacing: dict[str, Any] = {"whitespace_pattern": grammar.whitespace or _WHITESPACE}
    if grammar.whitespace == "":
        spacing = {"whitespace_flexible": False}
    return json.dumps(
        {"x-guidance": spacing} | (_closed(schema) if grammar.closed_objects else schema)
    )


def _closed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closing = {"additionalProperties": False} if schema.get("type") == "object" else {}
    return closing | {k: v if k in ("const", "enum") else _closed(v) for k, v in schema.items()}


def _first_lines(error: str) -> str:
    spent = any(word in error for word in ("fuel", "too big", "too complex", "too many", "max is"))
    return " ".join(error.split())[:400] + (" (--max-grammar-fuel)" if spent else "")

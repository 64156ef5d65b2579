"""The fields that ask for structured output."""

from typing import Any, Literal

from pydantic import Field

from logprobe.errors import RequestError
from logprobe.server.http.schemas import Body, Json, Texts, Unread
from logprobe.text.grammar import Grammar

_ANY_OBJECT = {"type": "object"}


class StructuredOutputs(Body):
    json_: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Texts | None = Field(None, min_length=1)
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def grammars(self) -> list[Grammar]:
        sources: dict[Any, Any] = self.pick("regex", "choice", "grammar", "structural_tag")
        given: list[tuple[Any, Any]] = [
            ("json", self.json_),
            ("json", _ANY_OBJECT if self.json_object else None),
            *sources.items(),
        ]
        if all(source is None for _, source in given):
            raise RequestError(
                "structured_outputs", "it needs json, regex, choice, grammar or the like"
            )
        whitespace = "" if self.disable_any_whitespace else self.whitespace_pattern
        return [
            Grammar(
                kind, source, "structured_outputs", whitespace, self.disable_additional_properties
            )
            for kind, source in given
            if source is not None
        ]


class ResponseFormat(Body):
    unread = Unread(refused=("format",))
    type: Literal["text", "json_object", "json_schema", "regex_schema", "structural_tag"]
    json_schema: Json | None = None
    regex_schema: str | None = None  # LMDeploy's.
    structures: Any = None
    triggers: Any = None

    def grammars(self) -> list[Grammar]:
        field = "response_format"
        if self.type == "structural_tag":
            return [Grammar("structural_tag", self.pick("structures", "triggers"), field)]
        if self.type == "regex_schema":
            if self.regex_schema is None:
                raise RequestError(field, "the type regex_schema needs regex_schema")
            return [Grammar("regex", self.regex_schema, field)]
        schema = (
            (self.json_schema or {}).get("schema") if self.type == "json_schema" else _ANY_OBJECT
        )
        if schema is None:
            raise RequestError(field, "the type json_schema needs json_schema.schema")
        return [] if self.type == "text" else [Grammar("json", schema, field)]


class TextFormat(Body):
    """The same for /v1/responses, where the schema is not nested."""

    unread = Unread(harmless=("name", "description", "strict"))
    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")

    def grammars(self) -> list[Grammar]:
        schema = self.schema_ if self.type == "json_schema" else _ANY_OBJECT
        if schema is None:
            raise RequestError("text.format", "the type json_schema needs schema")
        return [] if self.type == "text" else [Grammar("json", schema, "text.format")]


def only_grammar(grammars: list[Grammar]) -> Grammar | None:
    if len(grammars) > 1:
        raise RequestError(grammars[-1].field, "only one kind of structured output can be given")
    return grammars[0] if grammars else None

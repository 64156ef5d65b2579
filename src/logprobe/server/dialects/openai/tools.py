"""From `tools` and `tool_choice` to a grammar that forces a call."""

from typing import Any

from logprobe.errors import RequestError
from logprobe.server.http.schemas import Json
from logprobe.text.grammar import Grammar

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def _name(tool: Any, field: str) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
        case {"type": str(kind)} if kind != "function":
            raise RequestError(field, f"only functions are supported, and not the type {kind:.80}")
    raise RequestError(field, "a tool needs function.name")


class ToolChoice:
    def __init__(self, tools: list[Json] | None, choice: str | Json | None, parallel: bool) -> None:
        self.schemas = {
            _name(tool, "tools"): tool["function"].get("parameters") or _NO_PARAMETERS
            for tool in tools or ()
        }
        if not all(isinstance(schema, dict) for schema in self.schemas.values()):
            raise RequestError("tools", "a function's parameters must be a JSON schema")
        self.parallel = parallel
        self.named = _name(choice, "tool_choice") if isinstance(choice, dict) else None
        self.mode = "named" if self.named is not None else choice or ("auto" if tools else "none")
        if self.mode in ("required", "named") and not tools:
            raise RequestError("tool_choice", "it needs tools")
        if self.named is not None and self.named not in self.schemas:
            raise RequestError("tool_choice", f"{self.named} is not among the tools")
        if not tools:
            self.mode = "none"

    def grammar(self) -> Grammar | None:
        if self.named is not None:
            return Grammar("json", self.schemas[self.named], "tools")
        if self.mode != "required":
            return None
        calls = [
            {
                "type": "object",
                "properties": {
                    "name": {"const": name},
                    # An id of its own keeps a schema's references pointing into itself.
                    "parameters": schema | {"$id": f"tool:{number}"},
                },
                "required": ["name", "parameters"],
                "additionalProperties": False,
            }
            for number, (name, schema) in enumerate(self.schemas.items())
        ]
        limit = {} if self.parallel else {"maxItems": 1}
        return Grammar(
            "json", {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | limit, "tools"
        )

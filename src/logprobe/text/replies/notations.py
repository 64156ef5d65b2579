"""How the name and the arguments of a tool call are written, between its format's markers."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from logprobe.text.replies.literals import GEMMA, PYTHON, Cursor

Schemas = Mapping[str, Any]  # Of each tool's parameters, by its name.
Calls = Iterator[tuple[str, Any]]
Notation = Callable[[Cursor, Schemas], Calls]

_NAME = re.compile(r"[\w.:/-]++")
_KEYWORD = re.compile(r"([^\s=,()]++)\s*+=")
_FUNCTION = re.compile("<function=([^>]++)>")
_PARAMETER = re.compile("<parameter=([^>]++)>\n?")
_PARAMETER_END = re.compile(r"\n?</parameter>(?=\s*+(?:<parameter=|</function>))")
_RECIPIENT = re.compile(r"to=functions\.(?=[^\s<])")
_RECIPIENT_NAME = re.compile(r"[^\s<]++")
_MESSAGE = re.compile(re.escape("<|message|>"))
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}


def _objects(cursor: Cursor) -> Iterator[Any]:
    """Yields JSON objects that follow one another, alone or in lists."""
    while cursor.ahead("{", "["):
        value = cursor.json()
        yield from value if isinstance(value, list) else [value]
        while cursor.take(";"):
            pass


def _call(value: Any) -> tuple[str, Any]:
    return value["name"], value.get("arguments", value.get("parameters", {}))


def json_calls(cursor: Cursor, schemas: Schemas) -> Calls:
    """`{"name": "f", "arguments": {"a": 1}}`"""
    return map(_call, _objects(cursor))


def bare_json_calls(cursor: Cursor, schemas: Schemas) -> Calls:
    """The same with no marker around it. An object that only has a name is an ordinary answer."""
    cursor.take("<|python_tag|>")
    for value in _objects(cursor):
        if "arguments" not in value and "parameters" not in value:
            raise ValueError
        yield _call(value)


def mistral_calls(cursor: Cursor, schemas: Schemas) -> Calls:
    """`f[ARGS]{"a": 1}`, or the JSON list of the earlier models."""
    if cursor.ahead("{", "["):
        yield from json_calls(cursor, schemas)
        return
    name = cursor.match(_NAME)[0]
    if cursor.take("[CALL_ID]"):
        cursor.match(_NAME)
    cursor.take("[ARGS]")
    yield name, cursor.json()


def python_calls(cursor: Cursor, schemas: Schemas) -> Calls:
    """`[f(a=1), g()]`, or one call on each line."""
    listed = cursor.take("[")
    while not (cursor.take("]") if listed else cursor.ended()):
        if cursor.ahead("{"):  # LFM2 writes JSON if its system prompt asks for that.
            yield _call(cursor.json())
        else:
            name = cursor.match(_NAME)[0]
            cursor.expect("(")
            yield name, {cursor.match(_KEYWORD)[1]: PYTHON.read(cursor) for _ in cursor.items(")")}
        cursor.take(",")


def gemma_calls(cursor: Cursor, schemas: Schemas) -> Calls:
    """`call:f{a:1,b:<|"|>text<|"|>}`"""
    cursor.expect("call:")
    name = cursor.match(_NAME)[0]
    if not cursor.ahead("{"):
        raise ValueError
    yield name, GEMMA.read(cursor)


def harmony_calls(cursor: Cursor, schemas: Schemas) -> Calls:
    """A message whose header has `to=functions.f`, and whose text is the arguments in JSON."""
    cursor.until(_RECIPIENT)
    name = cursor.match(_RECIPIENT_NAME)[0]
    cursor.until(_MESSAGE)
    yield name, {} if cursor.ended() else cursor.json()


def xml_calls(cursor: Cursor, schemas: Schemas) -> Calls:
    """`<function=f><parameter=a>1</parameter></function>`, where only the schema tells the type."""
    while cursor.ahead("<function="):
        name, arguments = cursor.match(_FUNCTION)[1], {}
        root = schemas.get(name, {})
        while not cursor.take("</function>"):
            key = cursor.match(_PARAMETER)[1]
            types = {kind for own in _of_key(key, root) for kind in _types(own)}
            arguments[key] = _typed(cursor.until(_PARAMETER_END), types)
        yield name, arguments


def _typed(text: str, types: set[str]) -> Any:
    """Reads a value if the schema allows one of its type, or says nothing. Else it stays text."""
    with suppress(ValueError, RecursionError):
        value = PYTHON.read(cursor := Cursor(text))
        json.dumps(value, allow_nan=False)  # A hash such as 12e4567 would be infinity.
        own = _TYPES[int if isinstance(value, float) and value.is_integer() else type(value)]
        fits = not types or types & own or (value is None and "string" not in types)
        if cursor.ended() and fits and not isinstance(value, str):
            return value
    return text


def _member(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _of_key(key: str, root: Any) -> Iterator[dict[str, Any]]:
    """Yields the schemas that a tool's parameters have for one of them."""
    objects = list(_reached([root], root))
    named = [own for each in objects if (own := _member(each, "properties", key)) is not None]
    return _reached(named or [each.get("additionalProperties") for each in objects], root)


def _types(schema: dict[str, Any]) -> set[str]:
    values = [*_listed(schema, "enum"), *([schema["const"]] if "const" in schema else ())]
    return set(map(str, _listed(schema, "type"))).union(*(_TYPES[type(value)] for value in values))


def _reached(waiting: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """Yields some schemas, with their alternatives and those that they refer to."""
    seen = set[int]()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        waiting += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema, key)]
        if isinstance(reference := schema.get("$ref"), str):
            waiting.append(_member(root, *reference.split("/")[1:]))


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]

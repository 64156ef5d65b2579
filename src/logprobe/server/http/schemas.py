"""The base of all request bodies, and the errors for one that is not valid."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from logprobe.errors import RequestError
from logprobe.service.options import SAMPLING_OPTIONS

log = logging.getLogger(__name__)
Json = dict[str, Any]
Item = TypeVar("Item")
# Every list stops at its first bad item. An error for each would take far more than the body.
Many = Annotated[list[Item], Field(fail_fast=True)]
Ids = Many[StrictInt]
Texts = Many[str]
IdLists = Many[Ids]
Inputs = str | Ids | IdLists | Texts
Treatment = Literal["honoured", "harmless", "refused"]

_OFF = ("0", "false", "False", "no", "off")  # LMDeploy's clients send such values as strings.
# These are repeated for each prompt, or in errors and replies.
_NAMES = frozenset(
    {"model", "request_id", "rid", "cache_salt", "extra_key", "lora_path", "prompt_name", "user"}
)
LONGEST_NAME = 4096
_MOST_KEYS = 400_000  # More than any vocabulary has tokens.
_MOST_ERRORS = 1000
_MOST_REPORTED = 1000
_reported: set[str] = set()


@dataclass(frozen=True)
class Unread:
    """The fields that an upstream has on a route, and that we do not honour."""

    harmless: Collection[str] = ()  # They cannot change the result here.
    refused: Collection[str] = ()  # They would, and pass only while they are off.
    # Further refused ones, which pass only with one of these values.
    neutral: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)  # For a refusal with more to say.

    def check(self, name: str, value: Any) -> None:
        if name in self.neutral:
            asks = value not in self.neutral[name]
        elif isinstance(value, list):  # It may have a value for each prompt, or be a list of ids.
            asks = any(item or type(item) is int for item in value)
        else:
            asks = bool(value) and value not in _OFF
        if asks:
            raise RequestError(name, self.reasons.get(name, "is not supported"))


class Body(BaseModel):
    """A request's body.

    Its fields are honoured. Every other field that an upstream has on the route is `unread`,
    as harmless or as refused, and `table` has all three. A null is the same as leaving a field out,
    and a field that no upstream has is logged.
    """

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)
    unread: ClassVar[Unread] = Unread()  # A subclass adds to what its bases have.
    nullable: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    @cache
    def all_unread(cls) -> Unread:
        parts: list[Unread] = [vars(c)["unread"] for c in cls.__mro__ if "unread" in vars(c)][::-1]
        return Unread(
            {name for part in parts for name in part.harmless},
            {name for part in parts for name in (*part.refused, *part.neutral)},
            {name: values for part in parts for name, values in part.neutral.items()},
            {name: reason for part in parts for name, reason in part.reasons.items()},
        )

    @classmethod
    @cache
    def table(cls) -> dict[str, Treatment]:
        """What becomes of each field that a client of this route can send."""
        table: dict[str, Treatment] = dict.fromkeys(cls.all_unread().harmless, "harmless")
        table |= dict.fromkeys(cls.all_unread().refused, "refused")
        for name, own in cls.model_fields.items():
            names = getattr(own.validation_alias, "choices", [own.alias or name])
            table |= dict.fromkeys(names, "honoured")
        return table

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # Unlike a list, an object gets an error for each of its bad keys.
        if isinstance(biases := data.get("logit_bias"), dict) and len(biases) > _MOST_KEYS:
            raise RequestError("logit_bias", f"it has over {_MOST_KEYS} keys")
        if len(data) > _MOST_KEYS:
            raise RequestError(None, f"an object of the body has over {_MOST_KEYS} keys")
        for name in (name for name in _NAMES if name in data and name in cls.model_fields):
            for value in data[name] if isinstance(data[name], list) else [data[name]]:
                if isinstance(value, str) and len(value) > LONGEST_NAME:
                    raise RequestError(name, f"it has over {LONGEST_NAME} characters")
        return {
            key: value for key, value in data.items() if value is not None or key in cls.nullable
        }

    @model_validator(mode="after")
    def _check_extras(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            treatment = self.table().get(name)
            if treatment == "refused":
                self.all_unread().check(name, value)
            if not treatment and name[:80] not in _reported and len(_reported) < _MOST_REPORTED:
                _reported.add(name[:80])
                log.warning("ignoring the unknown field %r", name[:80])
        return self

    @classmethod
    def parse(cls, data: Any) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _request_error(error, data) from None

    def sampling_options(self) -> Json:
        """Collects the fields that have the name of one of the service's sampling options."""
        given = self.pick(*SAMPLING_OPTIONS.keys() & type(self).model_fields.keys())
        return given | {"stop": as_list(given.get("stop", []))}

    def pick(self, *names: str) -> Json:
        return {name: getattr(self, name) for name in names}


def _request_error(error: ValidationError, data: Any) -> RequestError:
    if error.error_count() > _MOST_ERRORS:
        return RequestError(
            None, f"the body has {error.error_count()} keys or values that are wrong"
        )
    problems = error.errors(include_url=False)
    # Of a union's alternatives, the one that got furthest is the one that was meant.
    located = [(_path(data, p["loc"], p["type"] == "missing"), p) for p in problems]
    path, problem = max(located, key=lambda entry: len(entry[0]))
    if isinstance(cause := problem.get("ctx", {}).get("error"), RequestError):
        return cause
    messages = dict.fromkeys(p["msg"].lower() for at, p in located if at == path)
    message = " or ".join(messages).replace(" or input should be", " or")
    return (
        RequestError(".".join(path), message)
        if path
        else RequestError(None, f"the body: {message}")
    )


def _path(data: Any, location: tuple[int | str, ...], missing: bool) -> list[str]:
    """The keys and indices in a location, without the names of a union's alternatives."""
    path = []
    for depth, key in enumerate(location, start=1):
        if (isinstance(data, dict) and key in data) or (
            isinstance(data, list) and isinstance(key, int)
        ):
            data = data[key]  # type: ignore[index]
        elif not (missing and depth == len(location)):
            continue
        path.append(str(key))
    return path


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def each(field: str, value: Any, count: int) -> list[Any]:
    """One value for each prompt, from a list of them or from one for all."""
    if isinstance(value, list) and len(value) != count:
        raise RequestError(field, f"it has {len(value)} values for {count} prompts")
    return value if isinstance(value, list) else [value] * count

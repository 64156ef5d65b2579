"""The items of a response's output, each with the tokens that its text came from."""

import uuid
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace

from logprobe.engine import Update, fold
from logprobe.server.dialects.openai.assistant import call_id
from logprobe.server.dialects.openai.logprobs import chat_logprobs
from logprobe.server.dialects.reply_parts import some_tokens
from logprobe.server.http.lazy_json import JsonList
from logprobe.server.http.schemas import Json
from logprobe.text.replies.parser import Part
from logprobe.text.vocabulary import Vocabulary

_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}


def logprobs_of(vocabulary: Vocabulary, pieces: list[Update]) -> JsonList:
    if not pieces or (tokens := fold(pieces)).scores is None:
        return []
    name = vocabulary.labels.__getitem__
    return chat_logprobs(vocabulary, name, tokens.token_ids, tokens.scores, ())


class Tokens:
    """Hands each token to the first part whose text it has a share in. A marker's go to none."""

    def __init__(self) -> None:
        self._waiting: list[Update] = []

    def add(self, update: Update) -> None:
        self._waiting.append(replace(update, text=""))

    def claim(self, part: Part) -> Update:
        waiting = fold(self._waiting)
        offsets = waiting.offsets
        # The token that the part begins in may begin before it, or be one of a character's bytes.
        before = bisect_right(offsets, part.start)
        first = bisect_left(offsets, offsets[before - 1]) if before else 0
        end = max(first, bisect_left(offsets, part.start + len(part.text)))
        self._waiting = [some_tokens(waiting, slice(end, None))]
        return some_tokens(waiting, slice(first, end))


@dataclass
class Item:
    kind: str
    name: str | None
    vocabulary: Vocabulary
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    tokens: list[Update] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.id, self._call_id = _PREFIXES[self.kind] + uuid.uuid4().hex, call_id()

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def part(self) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text}
        logprobs = logprobs_of(self.vocabulary, self.tokens)
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": logprobs}

    def worded(self) -> Json:
        head = {"id": self.id, "status": self.status}
        if self.kind == "call":
            call = {"call_id": self._call_id, "name": self.name, "arguments": self.text}
            return head | {"type": "function_call", **call}
        content = [] if self.status == "in_progress" else [self.part()]
        if self.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

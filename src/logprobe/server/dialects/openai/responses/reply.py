"""A response and its events. A whole one is built by the same steps as a streamed one."""

import itertools
import time
from collections.abc import Callable, Iterator

from logprobe.engine import Update, fold
from logprobe.server.dialects.openai.assistant import Turn
from logprobe.server.dialects.openai.responses.items import Item, Tokens, logprobs_of
from logprobe.server.dialects.openai.responses.request import ResponsesBody
from logprobe.server.dialects.openai.tools import ToolChoice
from logprobe.server.dialects.reply_parts import provenance, token_usage
from logprobe.server.http.context import Call
from logprobe.server.http.replies import PendingReply
from logprobe.server.http.schemas import Json
from logprobe.service.chat import render_chat
from logprobe.service.prompts import make_prompt
from logprobe.text.replies.parser import Part

_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
_STATUS = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}


def _joined(parts: list[Part]) -> Part:
    return Part("content", "".join(part.text for part in parts), parts[0].start)


class Response:
    def __init__(self, call: Call, body: ResponsesBody) -> None:
        self._call, self._body = call, body
        self._model = model = body.served(call, "generate")
        chat = body.chat()
        tools = ToolChoice(body.functions(), body.function_choice(), body.parallel_tool_calls)
        text = render_chat(model, call.service.settings, chat)
        self._prompt = make_prompt(model, "messages", text, False, doubles_bos=False)
        turn = Turn(call, model, text, chat, tools, separate=True)
        self._options = turn.options(
            body.options(
                max_tokens=body.max_output_tokens,
                logprobs=body.logprobs,
                stream=body.stream,
                cache_salt=body.salt(),
                priority=body.rank(call),
                model_defaults=True,
            )
        )
        self._reader, self._tokens = turn.reader(), Tokens()
        self._id, self._headers = body.identify(call, "resp_")
        self._created, self._numbers = int(time.time()), itertools.count()
        self._updates: list[Update] = []
        self._items: list[Item] = []
        self._blank: list[Part] = []  # White space, which is a message only if text follows it.
        self._reasoning_tokens = 0

    def start(self) -> PendingReply:
        items, names = [(self._prompt, self._options)], self._body.names(self._id, 1)
        job = self._call.service.generate(self._model, items, names, exclusive=False)
        events = self._events if self._body.stream else None
        return PendingReply(job, self._reply, events, self._closing, self._headers, self._failure)

    def _reply(self, updates: list[Update]) -> Json:
        for _ in itertools.chain(self._events(updates[0]), self._closing()):
            pass
        return self._response(updates[0])

    def _event(self, kind: str, fields: Callable[[], Json]) -> Iterator[Json]:
        """Yields an event. Its fields are not made unless it is sent."""
        if self._body.stream:
            yield {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields()}

    def _failure(self, problem: Json) -> Json:
        error = problem["error"]
        own = {"code": str(error["code"]), "message": error["message"], "param": error["param"]}
        return {"type": "error", "sequence_number": next(self._numbers), **own, **problem}

    def _events(self, update: Update) -> Iterator[Json]:
        for kind in () if self._updates else ("created", "in_progress"):
            yield from self._event(kind, lambda: {"response": self._response(None)})
        self._updates.append(update)
        self._tokens.add(update)
        for part in self._reader.feed(update.text, final=update.finish_reason is not None):
            in_message = self._items and self._items[-1].kind == "content"
            if part.kind == "content" and not (part.text.strip() or in_message):
                self._blank.append(part)
                continue
            blank, self._blank = self._blank, []
            yield from self._add(_joined([*blank, part]) if part.kind == "content" else part)

    def _closing(self) -> Iterator[Json]:
        whole = fold(self._updates)
        if not (self._items or self._reasoning_tokens):
            yield from self._add(_joined(self._blank or [Part("content", "", 0)]))
        status = "completed" if whole.finish_reason == "stop" else "incomplete"
        yield from self._close(status)
        yield from self._event(status, lambda: {"response": self._response(whole)})

    def _add(self, part: Part) -> Iterator[Json]:
        tokens = [] if part.kind == "call" else [self._tokens.claim(part)]
        if part.kind == "reasoning":
            self._reasoning_tokens += len(tokens[0].token_ids)
            if not self._body.include_reasoning:
                return
        if not self._items or self._items[-1].kind != part.kind or part.name is not None:
            yield from self._close("completed")
            yield from self._open(Item(part.kind, part.name, self._model.vocabulary))
        item = self._items[-1]
        item.texts.append(part.text)
        item.tokens += tokens
        yield from self._text_event("delta", {"delta": part.text}, tokens)

    def _place(self) -> Json:
        item, index = self._items[-1], len(self._items) - 1
        inside = {} if item.kind == "call" else {"content_index": 0}
        return {"item_id": item.id, "output_index": index, **inside}

    def _text_event(self, stage: str, text: Json, tokens: list[Update]) -> Iterator[Json]:
        def fields() -> Json:
            if self._items[-1].kind != "content":
                return self._place() | text
            return self._place() | text | {"logprobs": logprobs_of(self._model.vocabulary, tokens)}

        return self._event(f"{_TEXT_EVENTS[self._items[-1].kind]}.{stage}", fields)

    def _open(self, item: Item) -> Iterator[Json]:
        index = len(self._items)
        self._items.append(item)
        yield from self._event(
            "output_item.added", lambda: {"output_index": index, "item": item.worded()}
        )
        if item.kind != "call":
            yield from self._event(
                "content_part.added", lambda: self._place() | {"part": item.part()}
            )

    def _close(self, status: str) -> Iterator[Json]:
        if not self._items:
            return
        item, index = self._items[-1], len(self._items) - 1
        item.status = status
        if item.kind == "call":
            yield from self._text_event("done", {"name": item.name, "arguments": item.text}, [])
        else:
            yield from self._text_event("done", {"text": item.text}, item.tokens)
            yield from self._event(
                "content_part.done", lambda: self._place() | {"part": item.part()}
            )
        yield from self._event(
            "output_item.done", lambda: {"output_index": index, "item": item.worded()}
        )

    def _response(self, whole: Update | None) -> Json:
        """Words the response as it begins or, given its whole output, as it has ended."""
        body, model = self._body, self._model
        extra, text = body.model_extra or {}, body.text
        response = {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": model.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **body.pick(
                "instructions", "max_output_tokens", "top_logprobs", "temperature", "top_p"
            ),
            **body.pick("tools", "tool_choice", "parallel_tool_calls"),
            **{name: extra.get(name) for name in ("metadata", "user", "safety_identifier")},
            "text": text and text.model_dump(by_alias=True, exclude_none=True),
            "reasoning": body.reasoning and {"effort": body.reasoning.effort},
            "truncation": "disabled",
            "store": False,
            "background": False,
        }
        if whole is None:
            return response
        lengths = len(self._prompt.ids), whole.cached_tokens, len(whole.token_ids)
        if whole.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if whole.scores is not None:
            response["logprobs"] = logprobs_of(model.vocabulary, [whole])
        if body.return_token_ids:
            response |= {"prompt_token_ids": self._prompt.ids, "token_ids": whole.token_ids}
        return response | {
            "status": _STATUS[str(whole.finish_reason)],
            "output": [item.worded() for item in self._items],
            "usage": token_usage(*lengths, self._reasoning_tokens),
            "system_fingerprint": whole.fingerprint,
            **provenance(whole),
        }

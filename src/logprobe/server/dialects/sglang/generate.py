"""SGLang's POST /generate. Each chunk of a stream is a whole reply so far."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from logprobe.engine import Update, fold
from logprobe.errors import RequestError
from logprobe.program.scores import Scores
from logprobe.server.dialects.reply_parts import (
    first_routed_for_sglang,
    provenance,
    routes_for_sglang,
)
from logprobe.server.dialects.sglang.errors import SGLANG
from logprobe.server.dialects.sglang.fields import GenerateBody, MaskLogprobs, SamplingParams
from logprobe.server.http.context import Call
from logprobe.server.http.lazy_json import JsonList, LazyList, joined, numbers, one_by_one, rows
from logprobe.server.http.replies import PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Json, each
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt, embedded_prompt, make_prompt

router = Router("SGLang", SGLANG)


@dataclass(frozen=True)
class _Item:
    prompt: Prompt
    options: Options
    start: int  # The first prompt position to list.
    # With no new tokens, SGLang still scores the chosen ids as the next: one is sampled unseen.
    peeks: bool
    lists_kept: bool  # Whether the kept sets go out as slime's SGLang has them.
    mask: MaskLogprobs | None  # Or as a sampling mask, with these logprobs.


def _sampling_mask(update: Update, mode: MaskLogprobs) -> Json:
    """The ids that each token was drawn from, and its logprob among them or all of theirs."""
    columns = zip(update.token_ids, update.kept, update.kept_logprobs, strict=True)
    logprobs = (
        (values if mode == "support" else values[kept.searchsorted(token)]).tolist()
        for token, kept, values in columns
    )
    return {
        "output_token_sampling_mask": one_by_one(kept.tolist() for kept in update.kept),
        "output_token_sampling_logprobs": one_by_one(logprobs),
        "output_token_sampling_mask_length": len(update.kept),
    }


class Exchange:
    """One call of /generate, from its body to its reply."""

    def __init__(self, call: Call, body: GenerateBody) -> None:
        self._call, self._body, self._began = call, body, time.perf_counter()
        self._model = model = call.service.model(body.model, "generate")
        name, given = body.given()
        make = embedded_prompt if name == "input_embeds" else make_prompt
        prompts = call.service.gather(
            make(model, name, value) for value in (given if body.is_batch() else [given])
        )
        self._items = self._split(prompts)
        self._n = self._items[0].options.n
        if any(item.options.n != self._n for item in self._items):
            raise RequestError("n", "must be the same for all prompts")
        self._names = body.names(len(prompts))
        self._listed = body.is_batch() or self._n > 1
        self._so_far: dict[int, Update] = {}  # Of the choices that a stream has not ended.

    def _split(self, prompts: list[Prompt]) -> list[_Item]:
        body, count = self._body, len(prompts)
        chosen = body.token_ids_logprob
        columns = [
            each("sampling_params", body.sampling_params or SamplingParams(), count),
            each(
                "token_ids_logprob",
                chosen if chosen and not isinstance(chosen[0], int) else tuple(chosen),
                count,
            ),
            *(
                each(name, getattr(body, name), count)
                for name in (
                    "return_logprob",
                    "logprob_start_len",
                    "top_logprobs_num",
                    "return_hidden_states",
                    "return_routed_experts",
                    "routed_experts_start_len",
                    "return_sampling_mask",
                    "sampling_logprobs_mode",
                )
            ),
        ]
        items, shared = [], dict[Any, Options]()
        for prompt, *own in zip(prompts, *columns, strict=True):
            params, ids, wanted, start, top, hidden, routed, routed_start, masked, mode = own
            if mode and not masked:
                raise RequestError("sampling_logprobs_mode", "it needs return_sampling_mask")
            length, ids = len(prompt.ids), tuple(ids or ()) if wanted else ()
            if wanted and not -1 <= start <= length:
                raise RequestError(
                    "logprob_start_len", f"must be from -1 to the prompt's length, {length}"
                )
            if top < 0:
                raise RequestError("top_logprobs_num", "must be at least 0")
            start = start if wanted and start >= 0 else length
            peeks = bool(ids) and params.max_new_tokens == 0
            first = start + 1 if start < length else None
            if body.token_ids_logprob_rows is not None and (count > 1 or ids or first is None):
                raise RequestError(
                    "token_ids_logprob_rows",
                    "it needs one prompt, return_logprob, a logprob_start_len inside the prompt, "
                    "and no token_ids_logprob",
                )
            first_routed = first_routed_for_sglang(routed_start, prompt) if routed else None
            # Prompts with the same options share them, so that a grammar is compiled once.
            key = (id(params), ids, wanted, first, top, hidden, first_routed, masked)
            if key not in shared:
                options = self._options(params, ids, top if wanted else None, first, hidden)
                kept = {"kept_sets": masked or params.lists_kept, "kept_logprobs": masked}
                options = replace(options, first_routed=first_routed, **kept)
                shared[key] = replace(options, max_tokens=1) if peeks else options
            mask: MaskLogprobs | None = (mode or "selected") if masked else None
            items.append(_Item(prompt, shared[key], start, peeks, params.lists_kept, mask))
        return items

    def _options(
        self,
        params: SamplingParams,
        ids: Sequence[int],
        top: int | None,
        first: int | None,
        hidden: Any,
    ) -> Options:
        return Options(
            **params.options(),
            **self._body.pick("stream", "priority", "logprobs_mode"),
            cache_salt=self._body.salt(),
            logprobs=top,
            prompt_logprobs=None if first is None else top,
            first_scored=first or 1,
            logprob_token_ids=ids,
            prompt_logprob_token_ids=ids,
            prompt_id_rows=self._body.token_ids_logprob_rows,
            tempered_by_default=True,
            entropy=self._body.return_entropy,
            hidden_states="all" if hidden is True else hidden or None,
        )

    def start(self) -> PendingReply:
        service, items = self._call.service, [(item.prompt, item.options) for item in self._items]
        names = each("lora_path", self._body.lora_path, len(items))
        views = [service.model(name, "generate") if name else self._model for name in names]
        if any(view.model_id != self._model.model_id for view in views):
            raise RequestError("lora_path", f"it names no adapter of {self._model.name}")
        job = service.generate(views, items, self._names)
        return PendingReply(job, self._reply, self._events if self._body.stream else None)

    def _reply(self, updates: list[Update]) -> Any:
        replies = map(self._choice, updates)
        return one_by_one(replies) if self._listed else next(replies)

    def _events(self, update: Update) -> Iterator[Json]:
        if earlier := self._so_far.pop(update.index, None):
            update = fold([earlier, update])
        if not update.finish_reason:
            self._so_far[update.index] = update
        yield self._choice(update) | ({"index": update.index} if self._listed else {})

    def _choice(self, update: Update) -> Json:
        """Words a choice. `update` has all of it so far."""
        number, sample = divmod(update.index, self._n)
        item = self._items[number]
        text, ids = ("", []) if item.peeks else (update.text, update.token_ids)
        meta: Json = {
            "id": self._names[number] + (f"_{sample}" if self._n > 1 else ""),
            "finish_reason": self._finish_reason(update, item, len(ids)),
            "prompt_tokens": len(item.prompt.ids),
            "completion_tokens": len(ids),
            "cached_tokens": update.cached_tokens,
            "reasoning_tokens": 0,
            **provenance(update),
            "num_retractions": update.preemptions,
        }
        if update.scores is not None:
            meta |= self._logprobs(item, update, update.scores)
            meta["output_token_logprobs_length"] = len(ids)
        if item.mask:
            meta |= _sampling_mask(Update(0) if item.peeks else update, item.mask)
        if item.lists_kept and not item.peeks:
            meta["top_p_token_ids"] = LazyList(kept.tolist() for kept in update.kept)
            meta["top_p_token_offsets"] = [0, *accumulate(map(len, update.kept))]
        if (states := update.states) is not None and len(states):
            length, last = len(item.prompt.ids), item.options.hidden_states == "last"
            meta["hidden_states"] = (
                states[-1].tolist()
                if last
                else joined([numbers(states[:length])], numbers(states[length:]))
            )
        if update.routes is not None:
            meta |= routes_for_sglang(self._model, update.routes[: -1 if item.peeks else None])
        if update.finish_reason:
            meta["e2e_latency"] = time.perf_counter() - self._began
        reply = {"text": text, "output_ids": ids, "meta_info": meta}
        return (
            reply | {"prompt_token_ids": item.prompt.ids}
            if self._body.return_prompt_token_ids
            else reply
        )

    @staticmethod
    def _finish_reason(update: Update, item: _Item, length: int) -> Json | None:
        if update.finish_reason == "abort":
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
        if update.finish_reason == "stop" and not item.peeks:
            return {"type": "stop", "matched": update.stop_reason}
        return {"type": "length", "length": length} if update.finish_reason else None

    def _logprobs(self, item: _Item, update: Update, scores: Scores) -> dict[str, JsonList]:
        lists, ids = dict[str, JsonList](), item.prompt.ids[item.start :]
        inputs = update.prompt_scores if update.prompt_scores is not None else scores[:0]
        for key, column in self._columns(item, ids[1:], inputs).items():
            # The first listed token has no value, wherever the list starts.
            opening = (
                self._entries(ids[:1], [None]) if key == "token_logprobs" else [None] * len(ids[:1])
            )
            lists[f"input_{key}"] = joined(opening, column)
        if (own := item.options.prompt_id_rows) is not None:

            def of_rows(part: slice) -> list[Any]:
                return list(map(self._entries, own[part], inputs.chosen[part].tolist()))

            listed = rows(len(inputs), 1 + inputs.chosen.shape[1], of_rows)
            lists["input_token_ids_logprobs"] = joined([None], listed)
        for key, column in self._columns(item, update.token_ids, scores).items():
            lists[f"output_{key}"] = [] if item.peeks and key != "token_ids_logprobs" else column
        return lists

    def _columns(self, item: _Item, ids: Sequence[int], scores: Scores) -> dict[str, JsonList]:
        chosen = item.options.logprob_token_ids

        def top(part: slice) -> list[Any]:
            own = scores[part]
            return list(map(self._entries, own.top_ids.tolist(), own.top_values.tolist()))

        def of_chosen(part: slice) -> list[Any]:
            return [self._entries(chosen, row) for row in scores.chosen[part].tolist()]

        columns: dict[str, JsonList] = {
            "token_logprobs": self._entries(ids, scores.values.tolist())
        }
        if item.options.entropy:
            columns["token_entropy"] = scores.entropy.tolist()
        if item.options.logprobs:
            columns["top_logprobs"] = rows(len(scores), item.options.logprobs, top)
        if chosen:
            columns["token_ids_logprobs"] = rows(len(scores), len(chosen), of_chosen)
        return columns

    def _entries(self, ids: Sequence[int], values: Sequence[float | None]) -> list[Any]:
        labels = self._model.vocabulary.labels if self._body.return_text_in_logprobs else None
        return [
            (value, token, labels and labels[token])
            for token, value in zip(ids, values, strict=False)
        ]


@router.post(
    "/sglang/generate",
    methods=("POST", "PUT"),
    body=GenerateBody,
    example={
        "text": "Ice is",
        "sampling_params": {"max_new_tokens": 4},
        "return_logprob": True,
        "logprob_start_len": 0,
    },
)
def generate(call: Call, body: GenerateBody) -> PendingReply:
    """Continue or score prompts, in SGLang's shapes."""
    return Exchange(call, body).start()

"""What surrounds the choices of a generating route, in a stream and in a whole reply."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from logprobe.engine import Update
from logprobe.server.dialects.openai import kv_transfer
from logprobe.server.dialects.openai.fields import StreamFields
from logprobe.server.dialects.reply_parts import (
    Usage,
    provenance,
    routes_for_sglang,
    routes_for_vllm,
)
from logprobe.server.http.context import Call
from logprobe.server.http.lazy_json import JsonList, one_by_one
from logprobe.server.http.replies import PendingReply
from logprobe.server.http.schemas import Json
from logprobe.service.loading.model import ServedModel
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt


class Envelope(ABC):
    """A generating route's reply. A subclass words the choices."""

    prefix: str
    id_key = "id"
    kind: str
    chunk_kind: str

    def __init__(
        self,
        call: Call,
        body: StreamFields,
        model: ServedModel,
        prompts: Sequence[Prompt],
        options: Options,
        routes_for_sglang: bool = False,
    ) -> None:
        self.model, self.prompts, self.options = model, prompts, options
        self._for_sglang = routes_for_sglang
        self._call, self._usage_options = call, body.usage_options(call)
        self.id, self._headers = body.identify(call, self.prefix)
        self._names = body.names(self.id, len(prompts))
        self._transfer = body.kv_transfer_params
        self._created = int(time.time())
        self._begun: set[int] = set()
        # A search has nothing to show before it ends, so its stream is the whole reply, once.
        self._searching = options.use_beam_search or (options.best_of or 0) > options.n
        self._held: list[Update] = []
        self._last = Update(0)

    def start(self) -> PendingReply:
        if self._transfer.get("do_remote_prefill"):
            kv_transfer.pull(
                self._call, self._transfer, self.model, self.prompts[0], self.options.cache_salt
            )
        others = replace(self.options, first_routed=None) if self._for_sglang else self.options
        items = [(self.prompts[0], self.options), *((p, others) for p in self.prompts[1:])]
        job = self._call.service.generate(self.model, items, self._names, exclusive=False)
        self._usage = Usage(self.prompts, self.options.n)
        events = self._events if self.options.stream else None
        return PendingReply(job, self._reply, events, self._closing, self._headers)

    @abstractmethod
    def choice(self, update: Update, first: bool) -> Json:
        """Words an update. `first` says that it begins its choice, as a whole one does."""

    def deltas(self, choice: Json, first: bool) -> list[Json]:
        """A choice as the choices of stream chunks."""
        return [choice]

    def extras(self, update: Update) -> Json:
        """Top-level fields that come with a choice's first update."""
        return {}

    def stop_reason(self, update: Update) -> int | str | None:
        main_eos = (
            self.model.eos_ids[:1] == (update.stop_reason,) and not self.options.use_beam_search
        )
        return None if main_eos else update.stop_reason

    def _choice(self, update: Update, first: bool) -> Json:
        choice = self.choice(update, first) | provenance(update)
        if update.routes is not None and not self._for_sglang:
            choice["routed_experts"] = routes_for_vllm(self.model, update.routes)
        if self.options.entropy:
            for key, scores in (
                ("entropy", update.scores),
                ("prompt_entropy", update.prompt_scores),
            ):
                choice[key] = None if scores is None else scores.entropy.tolist()
        return choice

    def _sglang_extension(self, update: Update) -> Json:
        """SGLang reports the experts of the first choice alone, beside the choices."""
        if not self._for_sglang or update.index or update.routes is None:
            return {}
        return {"sglext": routes_for_sglang(self.model, update.routes)}

    def _frame(self, kind: str, choices: JsonList, last: Update) -> Json:
        """Wraps choices in a reply or a chunk, which names the weights of the update `last`."""
        head = {self.id_key: self.id, "object": kind, "created": self._created}
        return head | {
            "model": self.model.name,
            "choices": choices,
            "weight_version": last.weight_version,
            "system_fingerprint": last.fingerprint,
        }

    def _reply(self, updates: list[Update]) -> Json:
        choices = one_by_one(self._choice(update, True) for update in updates)
        reply = self._frame(self.kind, choices, updates[-1])
        reply |= {"service_tier": None, "kv_transfer_params": None}
        reply |= self._sglang_extension(updates[0])
        if self._transfer.get("do_remote_decode"):
            first, salt = self.prompts[0], self.options.cache_salt
            reply["kv_transfer_params"] = kv_transfer.offer(self._call, self.model, first, salt)
        return reply | {"usage": self._usage.total(updates)} | self.extras(updates[0])

    def _events(self, update: Update) -> Iterator[Json]:
        self._last = Update(0, versions=update.versions, fingerprint=update.fingerprint)
        if self._searching:
            self._held.append(update)
            return
        first = update.index not in self._begun
        self._begun.add(update.index)
        extras = (self._given_extras(update) if first else {}) | self._sglang_extension(update)
        for delta in (deltas := self.deltas(self._choice(update, first), first)):
            if delta is deltas[-1]:  # One before it only opens the message.
                self._usage.add(update)
            chunk, extras = self._frame(self.chunk_kind, [delta], update) | extras, {}
            if self._usage_options.include_usage and self._usage_options.continuous_usage_stats:
                chunk["usage"] = self._usage.of_choice(update.index)
            yield chunk

    def _given_extras(self, update: Update) -> Json:
        return {key: value for key, value in self.extras(update).items() if value is not None}

    def _closing(self) -> Iterator[Json]:
        if self._searching:
            updates = sorted(self._held, key=lambda update: update.index)
            deltas = one_by_one(
                d for update in updates for d in self.deltas(self._choice(update, True), True)
            )
            usage = {"usage": self._usage.total(updates)}
            frame = self._frame(self.chunk_kind, deltas, updates[-1])
            yield (
                frame | usage | self._given_extras(updates[0]) | self._sglang_extension(updates[0])
            )
        if self._usage_options.include_usage:
            yield self._frame(self.chunk_kind, [], self._last) | {"usage": self._usage.total()}

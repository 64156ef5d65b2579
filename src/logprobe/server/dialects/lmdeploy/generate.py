"""LMDeploy's POST /generate. A stream has deltas, and a closing chunk with the reason."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.program.scores import Scores
from logprobe.server.dialects.common_fields import MEDIA_SETTINGS, NGRAM_STOPS, ModelField
from logprobe.server.dialects.lmdeploy.errors import LMDEPLOY
from logprobe.server.dialects.reply_parts import finite, provenance, some_tokens
from logprobe.server.http.context import Call
from logprobe.server.http.lazy_json import JsonList, rows
from logprobe.server.http.replies import PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Ids, Json, Texts, Unread
from logprobe.service.options import Options
from logprobe.service.prompts import make_prompt
from logprobe.service.settings import LogprobsMode

router = Router("LMDeploy", LMDEPLOY)


def session_name(session_id: int) -> str:
    """Names a session's request, with a start that no sensible `rid` has."""
    return f"\0session {session_id}"


class SessionBody(ModelField):
    unread = Unread(
        harmless=(*MEDIA_SETTINGS, "spaces_between_special_tokens"),
        refused=(*NGRAM_STOPS, "image_data", "return_routed_experts"),
    )
    prompt: str | None = None
    input_ids: Ids | None = None
    session_id: int = -1
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Texts = []
    stop_token_ids: Ids = []
    stream: bool = False
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_logprob: bool = False
    top_logprobs_num: int = Field(0, ge=0)
    logprob_start_len: int = Field(-1, ge=-1)
    logprobs_mode: LogprobsMode | None = None
    cache_salt: str | None = None

    def options(self, length: int) -> Options:
        scoring = self.logprob_start_len >= 0
        if (scoring or self.top_logprobs_num) and not self.return_logprob:
            raise RequestError(
                "logprob_start_len" if scoring else "top_logprobs_num", "it needs return_logprob"
            )
        if scoring and self.logprob_start_len >= length:
            raise RequestError(
                "logprob_start_len", f"must be less than the prompt's length, {length}"
            )
        if self.max_tokens == 0 and not scoring:
            raise RequestError("max_tokens", "0 needs logprob_start_len")
        sampling = self.sampling_options()
        if self.ignore_eos:
            sampling["stop_token_ids"] = ()
        most = 128
        if self.max_tokens and self.max_tokens > 0:  # LMDeploy shortens it to fit, as a default.
            most, sampling["max_tokens"] = self.max_tokens, None
        return Options(
            **sampling,
            **self.pick("stream", "logprobs_mode", "cache_salt"),
            default_max_tokens=most,
            stops_see_special_tokens=True,
            show_stop_token=True,
            logprobs=self.top_logprobs_num if self.return_logprob else None,
            prompt_logprobs=self.top_logprobs_num if scoring else None,
            first_scored=max(0, self.logprob_start_len) + 1,
        )


def _top_pairs(scores: Scores) -> list[Any]:
    columns = zip(finite(scores.top_values).tolist(), scores.top_ids.tolist(), strict=True)
    return [list(zip(values, others, strict=True)) for values, others in columns]


def _pairs(side: str, ids: Sequence[int], scores: Scores | None) -> Json:
    own: list[Any] = []
    tops: JsonList = []
    if scores is not None:
        own = list(zip(finite(scores.values).tolist(), ids, strict=False))
        if width := scores.top_ids.shape[1]:
            tops = rows(len(scores), width, lambda part: _top_pairs(scores[part]))
    return {f"{side}_token_logprobs": own or None, f"{side}_top_logprobs": tops or None}


class Session:
    def __init__(self, call: Call, body: SessionBody) -> None:
        self._call, self._body = call, body
        self._model = call.service.model(body.model, "generate")
        if (body.prompt is None) == (body.input_ids is None):
            raise RequestError("prompt", "give exactly one of prompt and input_ids")
        name, given = (
            ("input_ids", body.input_ids) if body.prompt is None else ("prompt", body.prompt)
        )
        if not given:
            raise RequestError(name, "must not be empty")
        self._prompt = make_prompt(self._model, name, given)
        self._options = body.options(len(self._prompt.ids))
        self._count = 0

    def start(self) -> PendingReply:
        names = [] if self._body.session_id == -1 else [session_name(self._body.session_id)]
        job = self._call.service.generate(self._model, [(self._prompt, self._options)], names)
        events = self._events if self._body.stream else None
        return PendingReply(job, lambda updates: self._chunk(self._shown(updates[0])), events)

    def _shown(self, update: Update) -> Update:
        """Leaves a stop token out of the ids and the logprobs, unless it is asked for."""
        hidden = isinstance(update.stop_reason, int) and not self._body.include_stop_str_in_output
        return some_tokens(update, slice(-1)) if hidden else update

    def _events(self, update: Update) -> Iterator[Json]:
        update = self._shown(update)
        if not update.finish_reason:
            yield self._chunk(update)
            return
        # The closing chunk is empty, or has the stop token alone.
        split, text = len(update.token_ids), update.text
        if isinstance(update.stop_reason, int) and self._body.include_stop_str_in_output:
            split, text = (
                split - 1,
                text.removesuffix(self._model.vocabulary.texts[update.stop_reason] or ""),
            )
        if split or text or update.prompt_scores is not None:
            yield self._chunk(
                replace(some_tokens(update, slice(split)), text=text, finish_reason=None)
            )
        closing = some_tokens(update, slice(split, None))
        yield self._chunk(replace(closing, text=update.text[len(text) :], prompt_scores=None))

    def _chunk(self, update: Update) -> Json:
        self._count += len(update.token_ids)
        meta: Json = {
            "finish_reason": update.finish_reason and {"type": update.finish_reason},
            "prompt_tokens": len(self._prompt.ids),
            "completion_tokens": self._count,
            "cached_tokens": update.cached_tokens,
            **_pairs("output", update.token_ids, update.scores),
            **_pairs("input", self._prompt.ids[self._options.first_scored :], update.prompt_scores),
            "routed_experts": None,
            **provenance(update),
        }
        for span in meta["weight_versions"]:  # A stop token that is left out has none.
            span["start"], span["end"] = (
                min(span["start"], self._count),
                min(span["end"], self._count),
            )
        return {"text": update.text, "output_ids": update.token_ids, "meta_info": meta}


@router.post(
    "/lmdeploy/generate",
    body=SessionBody,
    example={"prompt": "Ice is", "max_tokens": 4, "return_logprob": True},
)
def generate(call: Call, body: SessionBody) -> PendingReply:
    """Continue or score one prompt, in LMDeploy's shapes."""
    return Session(call, body).start()

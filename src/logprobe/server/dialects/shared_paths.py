"""Paths that several dialects claim. The body's keys tell which one a client speaks."""

from collections.abc import Callable
from dataclasses import replace

from logprobe.errors import RequestError
from logprobe.server.http.routing import Route
from logprobe.server.http.schemas import Json

_SGLANG_KEYS = {
    *("text", "sampling_params", "input_embeds", "token_ids_logprob", "return_text_in_logprobs"),
    *("rid", "lora_path", "return_hidden_states", "return_prompt_token_ids", "log_metrics"),
    *("session_params", "video_data", "audio_data", "modalities", "priority", "extra_key"),
    *("no_logs", "custom_labels", "custom_logit_processor", "background", "conversation_id"),
    *("routing_key", "data_parallel_rank", "routed_dp_rank", "return_bytes", "return_entropy"),
}
_LMDEPLOY_KEYS = {
    *("prompt", "max_tokens", "include_stop_str_in_output", "media_io_kwargs", "seed"),
    *("repetition_ngram_size", "repetition_ngram_threshold", "temperature", "top_p", "top_k"),
    *("min_p", "repetition_penalty", "stop", "stop_token_ids", "ignore_eos"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
}
_LOGPROB_KEYS = ("return_logprob", "top_logprobs_num", "logprob_start_len")


def _generate(body: Json) -> str:
    given = set(body)
    ids, session = body.get("input_ids"), body.get("session_id")
    sglang = (
        given & _SGLANG_KEYS
        or (isinstance(session, str) and not (session.isdecimal() and given & _LMDEPLOY_KEYS))
        or (isinstance(ids, list) and ids and isinstance(ids[0], list))
        or any(isinstance(body.get(key), list) for key in _LOGPROB_KEYS)
    )
    if sglang and (foreign := sorted(given & _LMDEPLOY_KEYS)):
        # Ignoring a max_tokens or a temperature would silently change the result.
        raise RequestError(
            ", ".join(foreign), "LMDeploy's fields in a body that is SGLang's: see sampling_params"
        )
    lmdeploy = (
        given & _LMDEPLOY_KEYS
        or isinstance(session, int)
        or any(isinstance(body.get(key), str) for key in ("stream", "return_logprob"))
    )
    return "/lmdeploy/generate" if lmdeploy and not sglang else "/sglang/generate"


def _abort(body: Json) -> str:
    return "/abort_request" if body.get("session_id") is None else "/lmdeploy/abort_request"


def _classify(body: Json) -> str:
    return "/encode" if body.keys() & {"text", "input_ids"} else "/classify"


def _score(body: Json) -> str:
    return "/score" if body.keys() & {"text_1", "queries", "data_1"} else "/v1/score"


def _decisions(body: Json) -> str:
    questions = body.get("questions")
    first = questions[0] if isinstance(questions, list) and questions else None
    is_sglang = isinstance(first, dict) and first.keys() & {"id", "question"}
    return "/sglang/v1/decisions" if is_sglang else "/v1/decisions"


def _rerank(body: Json) -> str:
    return "/sglang/v1/rerank" if "instruct" in body else "/rerank"


# For each path: the route that documents it, and the rule that picks the one to serve it.
_RULES: dict[str, tuple[str, Callable[[Json], str]]] = {
    "/generate": ("/sglang/generate", _generate),
    "/abort_request": ("/abort_request", _abort),
    "/classify": ("/classify", _classify),
    "/v1/score": ("/v1/score", _score),
    "/v1/decisions": ("/v1/decisions", _decisions),
    "/v1/rerank": ("/rerank", _rerank),
}


def with_shared_paths(routes: dict[str, Route]) -> dict[str, Route]:
    def choosing(main: str, rule: Callable[[Json], str]) -> Route:
        def choose(body: Json) -> Route:
            return routes[rule({key: value for key, value in body.items() if value is not None})]

        return replace(routes[main], choose=choose)

    return routes | {path: choosing(*entry) for path, entry in _RULES.items()}

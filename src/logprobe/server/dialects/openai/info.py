"""The routes that describe the server."""

import time

from starlette.responses import Response

from logprobe.errors import NotFoundError
from logprobe.server.dialects.openai.errors import OPENAI
from logprobe.server.dialects.reply_parts import installed_version
from logprobe.server.http.access import HEALTH_PATHS
from logprobe.server.http.context import Call
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Json
from logprobe.server.http.writing import json_response
from logprobe.service.loading.model import ServedModel

router = Router("Server", OPENAI)
_STARTED = int(time.time())


@router.get(*HEALTH_PATHS)
def health(call: Call) -> Response:
    """200 while the engine works and the server takes requests, else 503."""
    problem = call.service.diagnose() or (call.admission.draining and "the server is shutting down")
    if problem:
        return json_response({"status": "unhealthy", "message": str(problem)}, 503)
    return json_response({"status": "healthy"})


@router.get("/metrics")
def metrics(call: Call) -> Response:
    """Prometheus metrics, under vLLM's names."""
    return Response(call.metrics.render(), media_type="text/plain; version=0.0.4")


def _card(call: Call, model: ServedModel, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "logprobe",
        "root": model.settings.source,
        "parent": model.parent,
        "max_model_len": model.context,
        "permission": [],
        "task": model.head.task,
        "system_fingerprint": call.service.fingerprint(model),
    }


@router.get("/v1/models")
def models(call: Call) -> Json:
    """The served models under each of their names, then the adapters."""
    served = (*call.service.models, *call.service.adapters.values())
    cards = [_card(call, model, name) for model in served for name in model.names]
    return {"object": "list", "data": cards}


@router.get("/v1/models/{model:path}")
def one_model(call: Call) -> Json:
    """One of those, by its name."""
    if not (name := call.path["model"]):
        return models(call)
    model = call.service.model(name)
    return _card(call, model, name if name in model.names else model.name)


@router.get("/version")
def server_version(call: Call) -> Json:
    """The version of logprobe."""
    return {"version": installed_version()}


@router.get("/load")
def server_load(call: Call) -> Json:
    """The number of sequences that run or wait."""
    load = call.service.load()
    return {"server_load": load.running + load.waiting}


@router.get("/tokenizer_info")
def tokenizer_info(call: Call) -> Json:
    """The tokenizer's configuration. Needs --enable-tokenizer-info-endpoint."""
    # If this answers, lm-eval turns to a remote tokenizer that ignores its BOS and chat options.
    if not call.settings.tokenizer_info:
        raise NotFoundError(None, "the server needs --enable-tokenizer-info-endpoint for this")
    model = call.service.model(call.query.get("model"))
    # A stored length of "no limit" is too large for JSON readers.
    current = {"chat_template": model.templates.get("default"), "model_max_length": model.context}
    return (
        {"tokenizer_class": None}
        | model.tokenizer.config
        | model.tokenizer.special_tokens
        | current
    )

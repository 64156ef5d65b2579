"""SGLang's routes that describe or steer the server."""

import time
from dataclasses import asdict

from starlette.responses import PlainTextResponse, Response

from logprobe.server.dialects.reply_parts import installed_version
from logprobe.server.dialects.sglang.errors import SGLANG
from logprobe.server.http.context import Call
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Body, Json, Unread

router = Router("SGLang", SGLANG)
_UNLIMITED = 2**31 - 1


@router.get("/model_info", "/get_model_info")
def model_info(call: Call) -> Json:
    """The model: the first generative one, or the one that `?model=` names."""
    model = call.service.model(call.query.get("model"))
    tested = model.self_test
    reasoning = call.settings.reasoning_format or ("auto" if call.settings.reasoning else None)
    return {
        "model_path": model.settings.source,
        "served_model_name": model.name,
        "tokenizer_path": model.settings.tokenizer or model.settings.source,
        "is_generation": model.head.task == "generate",
        "preferred_sampling_params": None,
        "weight_version": call.service.version(model),
        "system_fingerprint": call.service.fingerprint(model),
        "bit_exact": call.service.backend.exact and not (tested and tested.failed),
        "self_test": tested and asdict(tested),
        "load_format": "auto",
        "reasoning_parser": "deepseek-r1" if reasoning == "think" else reasoning,
        "tool_call_parser": call.settings.tool_format,
        "disaggregation_mode": "null",
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "model_type": model.definition.model_type,
        "architectures": [model.definition.architecture],
    }


@router.get("/server_info", "/get_server_info")
def server_info(call: Call) -> Json:
    """The model and the scheduler's limits, in one flat object."""
    model, settings = call.service.model(call.query.get("model")), call.service.settings
    return model_info(call) | {
        "version": installed_version(),
        "dtype": model.dtype,
        "context_length": model.context,
        "max_req_input_len": min(model.context, model.capacity),
        "max_total_tokens": model.capacity,
        "max_total_num_tokens": model.capacity,
        "max_prefill_tokens": call.service.step_tokens,
        "max_running_requests": settings.max_num_seqs,
        "tp_size": settings.hardware.tensor_parallel_size,
        "backend": call.service.backend.describe(),
        "num_gpus": 1,  # The ranks that it takes in a trainer's group, whatever --tp is.
        "pp_size": 1,
        "dp_size": 1,
        "enable_memory_saver": False,
        "vllm_config": {
            "model_config": {
                "dtype": model.dtype,
                "max_model_len": model.context,
                "logprobs_mode": settings.logprobs_mode or "raw_logprobs",
                "return_sampling_mask": call.settings.return_sampling_mask,
            },
            "parallel_config": {
                "data_parallel_size": 1,
                "tensor_parallel_size": settings.hardware.tensor_parallel_size,
            },
            "lora_config": {"max_lora_rank": _UNLIMITED, "max_loras": _UNLIMITED},
            "weight_transfer_config": None,
        },
        "internal_states": loads(call)["loads"],
    }


@router.get("/v1/loads")
def loads(call: Call) -> Json:
    """The sequences that run and wait, and the cache that they hold."""
    load = call.service.load()
    entry = {
        "dp_rank": 0,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_used_tokens": load.used_tokens,
        "num_total_tokens": load.used_tokens,
        "max_total_num_tokens": load.capacity,
        "token_usage": load.usage,
    }
    return {"timestamp": time.time(), "version": installed_version(), "loads": [entry]}


@router.get("/get_load")
def router_load(call: Call) -> list[Json]:
    """The load, as sglang-router reads it."""
    load = call.service.load()
    counts = {"num_reqs": load.running + load.waiting, "num_waiting_reqs": load.waiting}
    return [{"dp_rank": 0, **counts, "num_tokens": load.used_tokens}]


@router.post("/flush_cache", methods=("POST", "GET"), admin=True)
def flush_cache(call: Call) -> Response:
    """Empty the prefix cache. Running requests go on."""
    call.service.engine.flush_cache()
    return PlainTextResponse("Cache flushed.\n")


class AbortBody(Body):
    unread = Unread(
        harmless=(
            *("finished_reason", "abort_message", "http_worker_ipc", "from_non_owner"),
            *("weight_versions", "prefill_weight_versions"),
        )
    )
    rid: str = ""
    abort_all: bool = False


@router.post("/abort_request", admin=True, body=AbortBody, example={"rid": "rollout-7"})
def abort_request(call: Call, body: AbortBody) -> Response:
    """End the requests whose id begins with `rid`, or all. With `session_id`, LMDeploy's form."""
    if body.abort_all:
        call.service.abort()
    elif body.rid:
        call.service.abort(lambda name: name.startswith(body.rid))
    return Response()

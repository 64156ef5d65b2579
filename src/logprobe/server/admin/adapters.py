"""Loading and unloading LoRA adapters."""

import asyncio
import io
from collections.abc import AsyncIterator

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from logprobe.backends.resources import available_memory
from logprobe.errors import TooLargeError
from logprobe.models.adapters import StoredAdapter
from logprobe.server.admin.base import CONTROL, ControlBody, success
from logprobe.server.http.context import Call
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Json, Unread
from logprobe.service.control.updates import as_request_errors

router = Router("Adapters", CONTROL, admin=True)
_EXAMPLE = {"lora_name": "tutor", "lora_path": "adapters/tutor"}
_COPIES = 8  # While an adapter is read, widened and packed, it takes up to so many times its size.


class AdapterName(ControlBody):
    unread = Unread(harmless=("pinned", "lora_int_id", "lora_id", "is_3d_lora_weight"))
    lora_name: str = Field(min_length=1)


class AdapterBody(AdapterName):
    lora_path: str
    load_inplace: bool = False


@router.post("/load_lora_adapter", body=AdapterBody, example=_EXAMPLE)
def load(call: Call, body: AdapterBody) -> Json:
    """Load a PEFT adapter, which requests then choose by its name."""
    replacing = body.load_inplace or call.settings.replace_adapters
    call.control.load_adapter(body.target(call), body.lora_name, body.lora_path, replacing)
    return success(f"The adapter {body.lora_name} is loaded.")


class UploadQuery(AdapterName):
    weight_version: str | None = None


@router.upload("/load_lora_adapter_from_safetensors")
async def load_from_safetensors(call: Call, chunks: AsyncIterator[bytes]) -> Json:
    """Load or replace the adapter ?lora_name= with the body. Takes ?model= and ?weight_version=."""
    query, content = UploadQuery.parse(dict(call.query)), io.BytesIO()
    model, free = query.target(call), available_memory()
    async for chunk in chunks:
        content.write(chunk)
        if content.tell() > free // _COPIES:
            raise TooLargeError(None, f"the adapter does not fit the {free} bytes that are free")

    def load() -> str:
        with as_request_errors():
            stored = StoredAdapter.in_bytes(content.getvalue())
        return call.control.load_adapter(model, query.lora_name, stored, True, query.weight_version)

    version = await asyncio.to_thread(load)
    return success(f"The adapter {query.lora_name} is loaded.", weight_version=version)


@router.post("/unload_lora_adapter", body=AdapterName, example={"lora_name": "tutor"})
def unload(call: Call, body: AdapterName) -> Json:
    """Unload an adapter. Requests under way finish with it."""
    call.control.unload_adapter(body.lora_name)
    return success(f"The adapter {body.lora_name} is unloaded.")


@router.post("/v1/load_lora_adapter", body=AdapterBody, example=_EXAMPLE)
def load_for_vllm(call: Call, body: AdapterBody) -> Response:
    """The same as /load_lora_adapter, with vLLM's answer in plain text."""
    return PlainTextResponse(load(call, body)["message"])


@router.post("/v1/unload_lora_adapter", body=AdapterName, example={"lora_name": "tutor"})
def unload_for_vllm(call: Call, body: AdapterName) -> Response:
    """The same as /unload_lora_adapter, with vLLM's answer in plain text."""
    return PlainTextResponse(unload(call, body)["message"])

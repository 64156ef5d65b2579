"""Weight updates: from a folder, as a stream of safetensors, or by broadcast."""

import asyncio
import math
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Literal

from pydantic import Field

from logprobe.errors import RequestError
from logprobe.formats.safetensors import LARGEST_HEADER, parse_header
from logprobe.formats.tensors import FLOATS, StoredTensor
from logprobe.server.admin.base import CONTROL, ControlBody, named_model, success
from logprobe.server.http.context import Call
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import IdLists, Json, Texts, Unread
from logprobe.service.control.broadcast import DTYPES
from logprobe.service.control.updates import as_request_errors

router = Router("Weight updates", CONTROL, admin=True)
_OF_THE_TARGET = {"selector": ("all", "target")}  # There is no draft model to update.


class UpdateFields(ControlBody):
    unread = Unread(
        # An update always makes the old cache unreachable.
        harmless=("flush_cache", "is_async", "recapture_cuda_graph", "token_step", "keep_pause"),
        refused=("manifest",),
        neutral=_OF_THE_TARGET,
    )
    weight_version: str | int | None = None
    abort_all_requests: bool = False
    load_format: Literal["auto", "safetensors", "pt"] = "auto"

    def version(self, call: Call) -> str | None:
        if self.abort_all_requests:
            call.service.abort(model=self.target(call))
        return None if self.weight_version is None else str(self.weight_version)


class DiskBody(UpdateFields):
    model_path: str


@router.post(
    "/update_weights_from_disk", body=DiskBody, example={"model_path": "checkpoints/step-100"}
)
def from_disk(call: Call, body: DiskBody) -> Json:
    """Replace all weights with those of a folder on the server's machine."""
    version = call.control.updater(body.target(call)).from_disk(body.model_path, body.version(call))
    return success("The weights are updated.", weight_version=version, num_paused_requests=0)


class _BodyReader:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._rest, self.position = chunks, memoryview(b""), 0

    async def pieces(self, count: int) -> AsyncIterator[memoryview]:
        while count > 0:
            if not self._rest and not (rest := memoryview(await anext(self._chunks, b""))):
                raise RequestError(None, f"the body ends early, after {self.position} bytes")
            source = self._rest or rest
            piece, self._rest = source[:count], source[count:]
            count, self.position = count - len(piece), self.position + len(piece)
            yield piece

    async def read(self, count: int) -> bytes:
        return b"".join([piece async for piece in self.pieces(count)])

    async def skip_to(self, position: int) -> None:
        if position < self.position:
            raise RequestError(None, "the body's tensors overlap")
        async for _ in self.pieces(position - self.position):
            pass


@router.upload("/update_weights_from_safetensors")
async def from_safetensors(call: Call, chunks: AsyncIterator[bytes]) -> Json:
    """Replace all weights with the body, a safetensors file. Takes ?model= and ?weight_version=."""
    updater, reader = call.control.updater(named_model(call)), _BodyReader(chunks)
    opening = await reader.read(9)
    length = int.from_bytes(opening[:8], "little")
    if opening[8:] != b"{" or length > LARGEST_HEADER:
        raise RequestError(None, f"the body is not in the safetensors format. {_WAYS}")
    with as_request_errors():
        announced, end = await asyncio.to_thread(
            parse_header, opening[8:] + await reader.read(length - 1), b""
        )
    staging = await asyncio.to_thread(updater.stage_whole, announced)

    # One tensor is packed while the next arrives, and no more than those two are held.
    packing: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))
    try:
        for name in sorted(staging.names, key=lambda name: announced[name].offset):
            tensor = announced[name]
            await reader.skip_to(tensor.offset)
            content = await reader.read(math.prod(tensor.shape) * FLOATS[tensor.dtype].itemsize)
            await packing
            arrived = {name: replace(tensor, file=content, offset=0)}
            packing = asyncio.ensure_future(asyncio.to_thread(staging.write, arrived))
        await reader.skip_to(end)
    finally:
        await packing
    version = await asyncio.to_thread(updater.commit, staging, call.query.get("weight_version"))
    return success("The weights are updated.", weight_version=version)


_WAYS = (
    "Pickles are never read: use /update_weights_from_disk, /update_weights_from_safetensors "
    "or /update_weights_from_distributed"
)
_OTHER_WAYS = ("update_info", "serialized_named_tensors")
_UNSUPPORTED = f"this way of sending weights is not supported. {_WAYS}"


@router.post("/update_weights_from_tensor", "/init_weight_transfer_engine")
def unsupported(call: Call) -> Json:
    """Always refused: pickled tensors and vLLM's own transport."""
    raise RequestError(None, _UNSUPPORTED)


class FolderBody(ControlBody):
    unread = Unread(
        harmless=("load_format", "finished"),  # They go with LMDeploy's pickles.
        refused=_OTHER_WAYS,
        reasons=dict.fromkeys(_OTHER_WAYS, _UNSUPPORTED),
    )
    weight_dir: str | None = None
    weight_version: str | int | None = None


@router.post("/update_weights", body=FolderBody, example={"weight_dir": "checkpoints/step-100"})
def from_folder(call: Call, body: FolderBody) -> Json:
    """prime-rl's name for /update_weights_from_disk. Other bodies are refused."""
    if body.weight_dir is None:
        raise RequestError("weight_dir", f"it is needed. {_WAYS}")
    return from_disk(
        call, DiskBody(model_path=body.weight_dir, **body.pick("model", "weight_version"))
    )


class GroupName(ControlBody):
    group_name: str = "weight_update_group"


class GroupBody(GroupName):
    master_address: str
    master_port: int = Field(gt=0, lt=65536)
    rank_offset: int = Field(gt=0)
    world_size: int = Field(gt=1, le=65536)
    backend: Literal["nccl", "gloo"] = "nccl"


@router.post(
    "/init_weights_update_group",
    body=GroupBody,
    example={
        "master_address": "127.0.0.1",
        "master_port": 29500,
        "rank_offset": 1,
        "world_size": 2,
        "backend": "gloo",
    },
)
def join_group(call: Call, body: GroupBody) -> Json:
    """Join a trainer's torch.distributed group."""
    if body.rank_offset >= body.world_size:
        raise RequestError("rank_offset", "must be less than world_size")
    place = body.master_address, body.master_port, body.rank_offset, body.world_size
    call.control.join_group(body.group_name, *place, body.backend)
    return success("The group is joined.")


@router.post("/destroy_weights_update_group", body=GroupName, example={})
def leave_group(call: Call, body: GroupName) -> Json:
    """Leave a trainer's group."""
    call.control.leave_group(body.group_name)
    return success("The group is left.")


class BroadcastBody(UpdateFields, GroupName):
    unread = Unread(
        harmless=("finished",),  # LMDeploy's. Each call is applied as it ends.
    )
    names: Texts
    dtypes: Texts
    shapes: IdLists

    def announced(self) -> dict[str, StoredTensor]:
        if not 0 < len(set(self.names)) == len(self.names) == len(self.dtypes) == len(self.shapes):
            raise RequestError("names", "must be distinct, with one dtype and one shape for each")
        dtypes = [dtype.removeprefix("torch.") for dtype in self.dtypes]
        if unknown := set(dtypes) - DTYPES.keys():
            raise RequestError("dtypes", f"{min(unknown)} is none of {', '.join(DTYPES)}")
        columns = zip(self.names, dtypes, self.shapes, strict=True)
        return {
            name: StoredTensor(b"", 0, DTYPES[dtype], tuple(shape))
            for name, dtype, shape in columns
        }


@router.post(
    "/update_weights_from_distributed",
    body=BroadcastBody,
    example={"names": ["model.norm.weight"], "dtypes": ["bfloat16"], "shapes": [[576]]},
)
def from_distributed(call: Call, body: BroadcastBody) -> Json:
    """Receive one broadcast from rank 0 for each name."""
    with call.control.receiving(body.group_name) as group:
        model, announced = body.target(call), body.announced()
        call.control.updater(model).write_part(
            announced, group.receive(announced.values()), body.version(call)
        )
    return success("The tensors are received.", weight_version=call.service.version(model))


class BeginBody(ControlBody):
    unread = Unread(neutral=_OF_THE_TARGET)


@router.post("/begin_weight_update", body=BeginBody, example={})
def begin(call: Call, body: BeginBody) -> Json:
    """Hold broadcasts back until /end_weight_update."""
    call.control.updater(body.target(call)).begin()
    return success("The update is begun.")


@router.post("/end_weight_update", body=ControlBody, example={})
def end(call: Call, body: ControlBody) -> Json:
    """Apply the broadcasts since /begin_weight_update together."""
    return success(
        "The weights are updated.", weight_version=call.control.updater(body.target(call)).end()
    )


class VersionBody(ControlBody):
    new_version: str | int
    abort_all_requests: bool = False


@router.post("/update_weight_version", body=VersionBody, example={"new_version": "step-100"})
def set_version(call: Call, body: VersionBody) -> Json:
    """Give the present weights another name."""
    model, version = body.target(call), str(body.new_version)
    if body.abort_all_requests:
        call.service.abort(model=model)
    call.control.set_version(model, version)
    return success("The version is set.", new_version=version)


@router.get("/get_weight_version", "/weight_info")
def weight_version(call: Call) -> Json:
    """The name of the present weights."""
    return {"weight_version": call.service.version(named_model(call))}


@router.get("/get_world_size")
def world_size(call: Call) -> Json:
    """The number of ranks that the server takes in a trainer's group."""
    return {"world_size": 1}

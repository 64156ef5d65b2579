"""Pausing, sleeping, aborting, and resetting the cache."""

from typing import Literal

from starlette.responses import Response

from logprobe.server.admin.base import CONTROL, ControlBody, named_model
from logprobe.server.http.context import Call
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Body, Json, Texts, Unread
from logprobe.service.control.control import PauseMode

router = Router("Pausing", CONTROL, admin=True)


class PauseQuery(ControlBody):
    unread = Unread(harmless=("level", "clear_cache"))
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False


@router.post("/pause")
def pause(call: Call) -> Json:
    """Make new requests wait. ?mode= says what becomes of the others: abort, wait or keep."""
    query = PauseQuery.parse(dict(call.query))
    call.control.pause(
        query.target(call), "wait" if query.wait_for_inflight_requests else query.mode
    )
    return {"status": "paused"}


@router.post("/resume")
def resume(call: Call) -> Json:
    """End a pause."""
    call.control.resume(named_model(call))
    return {"status": "resumed"}


@router.get("/is_paused")
def is_paused(call: Call) -> Json:
    """Whether the model is paused."""
    return {"is_paused": call.control.is_paused(named_model(call), "paused")}


class PauseBody(ControlBody):
    mode: Literal["abort", "retract", "in_place"] = "abort"


@router.post("/pause_generation", body=PauseBody, example={"mode": "in_place"})
def pause_generation(call: Call, body: PauseBody) -> Json:
    """SGLang's pause."""
    call.control.pause(body.target(call), "abort" if body.mode == "abort" else "keep")
    return {"message": "Generation paused successfully.", "status": "ok"}


@router.post("/continue_generation", body=ControlBody, example={})
def continue_generation(call: Call, body: ControlBody) -> Json:
    """End a pause."""
    call.control.resume(body.target(call))
    return {"message": "Generation continued successfully.", "status": "ok"}


@router.post("/sleep")
def sleep(call: Call) -> Response:
    """Pause, and give the cache's memory back."""
    query = PauseQuery.parse(dict(call.query))
    call.control.sleep(query.target(call), query.mode)
    return Response()


@router.post("/wake_up", "/wakeup")
def wake_up(call: Call) -> Response:
    """End a sleep, unless ?tags= asks for the weights alone."""
    if call.query.getlist("tags") != ["weights"]:
        call.control.resume(named_model(call), "asleep")
    return Response()


@router.get("/is_sleeping")
def is_sleeping(call: Call) -> Json:
    """Whether the model is asleep."""
    return {"is_sleeping": call.control.is_paused(named_model(call), "asleep")}


class MemoryBody(ControlBody):
    tags: list[Literal["kv_cache", "weights", "cuda_graph"]] = []

    @property
    def has_cache(self) -> bool:
        return not self.tags or "kv_cache" in self.tags


@router.post("/release_memory_occupation", methods=("POST", "GET"), body=MemoryBody, example={})
def release_memory(call: Call, body: MemoryBody) -> None:
    """SGLang's sleep. Requests under way are finished first."""
    if body.has_cache:
        call.control.sleep(body.target(call), "wait")


@router.post("/resume_memory_occupation", methods=("POST", "GET"), body=MemoryBody, example={})
def resume_memory(call: Call, body: MemoryBody) -> None:
    """End a sleep."""
    if body.has_cache:
        call.control.resume(body.target(call), "asleep")


class AbortIdsBody(Body):
    request_ids: Texts = []


@router.post("/abort_requests", body=AbortIdsBody, example={"request_ids": ["cmpl-7f"]})
def abort_requests(call: Call, body: AbortIdsBody) -> Json:
    """End the requests with these ids, or all if none is given."""
    wanted = set(body.request_ids)

    def matches(name: str) -> bool:
        reply_id = name.rpartition("-")[0]  # Prompt i of a reply runs as <id>-<i>.
        return not wanted.isdisjoint((name, reply_id, reply_id.partition("-")[2]))

    return {"status": "aborted", "aborted": call.service.abort(matches if wanted else None)}


@router.post("/reset_prefix_cache")
def reset_prefix_cache(call: Call) -> Json:
    """Empty the prefix cache. Running requests go on."""
    call.service.engine.flush_cache()
    return {"success": True}

"""What the control routes share."""

from logprobe.errors import RequestError
from logprobe.server.dialects.reply_parts import openai_error
from logprobe.server.http.context import Call
from logprobe.server.http.replies import ErrorFormat
from logprobe.server.http.schemas import Body, Json, Unread
from logprobe.service.loading.model import ServedModel


def _shape(error: RequestError) -> Json:
    """Words an error for both kinds of client.

    SGLang's clients read `success` and `message`, and vLLM's read `error`.
    """
    return {"success": False, "message": str(error)} | openai_error(error)


CONTROL = ErrorFormat(_shape)


def success(message: str, **more: object) -> Json:
    return {"success": True, "message": message, **more}


def named_model(call: Call, name: str | None = None) -> ServedModel:
    return call.control.model(name or call.query.get("model"))


class ControlBody(Body):
    unread = Unread(harmless=("rid", "http_worker_ipc", "control_id", "torch_empty_cache"))
    model: str | None = None

    def target(self, call: Call) -> ServedModel:
        return named_model(call, self.model)

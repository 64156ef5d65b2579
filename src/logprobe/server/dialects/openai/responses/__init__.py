"""POST /v1/responses, with nothing stored."""

from logprobe.server.dialects.openai.errors import OPENAI
from logprobe.server.dialects.openai.responses.reply import Response
from logprobe.server.dialects.openai.responses.request import ResponsesBody
from logprobe.server.http.context import Call
from logprobe.server.http.replies import ErrorFormat, PendingReply
from logprobe.server.http.routing import Router

_NAMES = {"logprobs": "top_logprobs", "max_tokens": "max_output_tokens", "messages": "input"}
router = Router("OpenAI and vLLM", ErrorFormat(OPENAI.shape, _NAMES))


@router.post(
    "/v1/responses",
    body=ResponsesBody,
    example={
        "input": "Name a river.",
        "max_output_tokens": 8,
        "include": ["message.output_text.logprobs"],
    },
)
def responses(call: Call, body: ResponsesBody) -> PendingReply:
    """Answer a conversation, as items of reasoning, text and function calls."""
    return Response(call, body).start()

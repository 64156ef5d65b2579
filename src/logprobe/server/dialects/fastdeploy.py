"""FastDeploy's POST /v1/reward."""

import time
import uuid
from itertools import starmap

from pydantic import Field

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.program.arrays import Floats
from logprobe.server.dialects.common_fields import ModelField
from logprobe.server.dialects.messages import Message, TemplateFields
from logprobe.server.dialects.reply_parts import Usage, error_type, input_versions, states
from logprobe.server.http.context import Call
from logprobe.server.http.lazy_json import numbers, one_by_one
from logprobe.server.http.replies import ErrorFormat, PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Ids, Json, Many, Unread
from logprobe.service import pooling
from logprobe.service.loading.model import ServedModel
from logprobe.service.prompts import Prompt, check_decodable, truncation_limit


def _shape(error: RequestError) -> Json:
    return {
        "error": {
            "message": str(error),
            "type": error_type(error),
            "param": error.field,
            "code": str(error.status),
        }
    }


router = Router("FastDeploy", ErrorFormat(_shape))
ROUTERS = [router]


class RewardBody(ModelField, TemplateFields):
    unread = Unread(
        harmless=("request_id", "mm_processor_kwargs", "enable_thinking"),
        refused=("normalize",),
    )
    messages: Many[Message] | Many[Many[Message]] | Ids = Field(default_factory=list)
    prompt_token_ids: Ids = []  # They take the place of the messages.
    return_token_ids: bool = False
    user: str | None = None
    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None
    dimensions: int | None = None
    priority: int = 0
    cache_salt: str | None = None

    def prompts(self, call: Call, model: ServedModel) -> list[Prompt]:
        limit = truncation_limit(model, self.truncate_prompt_tokens)
        if self.prompt_token_ids:
            return [pooling.input_prompt(model, "prompt_token_ids", self.prompt_token_ids, limit)]
        if ids := [token for token in self.messages if isinstance(token, int)]:
            return [pooling.input_prompt(model, "messages", ids, limit)]
        batch = [each for each in self.messages if isinstance(each, list)]
        return call.service.gather(
            pooling.conversation_prompt(
                model,
                call.service.settings,
                self.chat(turns, generating=False),
                limit,
                None,
                self.add_special_tokens,
            )
            for turns in batch or [[turn for turn in self.messages if isinstance(turn, Message)]]
        )


@router.post(
    "/v1/reward",
    "/v1/chat/reward",
    body=RewardBody,
    example={
        "messages": [{"role": "user", "content": "7 x 8?"}, {"role": "assistant", "content": "56"}]
    },
)
def reward(call: Call, body: RewardBody) -> PendingReply:
    """The head's raw output for a conversation, or for each of a list of them."""
    if body.dimensions is not None:
        raise RequestError("dimensions", "is not supported")
    model = call.service.model(body.model, "score")
    prompts = body.prompts(call, model)

    if body.return_token_ids:
        batch = (prompt.ids for prompt in prompts)
        check_decodable(model, call.service.settings.limits, prompts[0].field, *batch)

    def item(index: int, rows: Floats) -> Json:
        found = {"index": index, "object": "reward", "score": numbers(pooling.reward(model, rows))}
        if not body.return_token_ids:
            return found
        ids = prompts[index].ids
        return found | {"prompt_token_ids": ids, "prompt_tokens": model.tokenizer.decode(ids)}

    def reply(updates: list[Update]) -> Json:
        return {
            "id": "-".join(filter(None, ("reward", body.user, str(uuid.uuid4())))),
            "object": "object",
            "created": int(time.time()),
            "model": model.name if body.model is None else body.model,
            "data": one_by_one(starmap(item, enumerate(states(updates)))),
            **input_versions(updates),
            "usage": Usage(prompts).total(updates),
        }

    return PendingReply(
        call.service.pool(model, prompts, priority=body.priority, salt=body.cache_salt), reply
    )

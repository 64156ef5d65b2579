"""The OpenAI dialect, with the extensions of vLLM and the other upstreams."""

from logprobe.server.dialects.openai import (
    chat,
    completions,
    info,
    kv_transfer,
    pairs,
    pooling,
    responses,
    tokens,
)

ROUTERS = [
    completions.router,
    chat.router,
    responses.router,
    tokens.router,
    pooling.router,
    pairs.router,
    info.router,
    kv_transfer.router,
]

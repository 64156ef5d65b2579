"""The OpenAI dialect, with vLLM's extensions."""

from logprobe.server.openai import chat, completions, info, peers, pooling, tokens

ROUTERS = [
    completions.router,
    chat.router,
    tokens.router,
    pooling.router,
    info.router,
    peers.router,
]

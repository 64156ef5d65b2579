"""The routes for judges, which read the probabilities of labels. Each has its own shapes."""

from logprobe.server.dialects.decisions import openai, sglang, systemone

ROUTERS = [openai.router, sglang.router, systemone.router]

"""SGLang's native dialect."""

from logprobe.server.sglang import control, generate, scoring

ROUTERS = [generate.router, scoring.router, control.router]

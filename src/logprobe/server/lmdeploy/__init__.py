"""LMDeploy's native dialect."""

from logprobe.server.lmdeploy import generate, other

ROUTERS = [generate.router, other.router]

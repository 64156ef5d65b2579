"""What an operator can choose about the server around the models."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logprobe.errors import ModelError


@dataclass(frozen=True)
class ServerSettings:
    return_tokens_as_token_ids: bool = False
    return_routed_experts: bool = False
    force_include_usage: bool = False
    request_id_headers: bool = False
    tokenizer_info: bool = False
    return_sampling_mask: bool = False
    # The names of formats in `text/replies/formats.py`. None is whichever a template teaches.
    tool_format: str | None = None
    reasoning_format: str | None = None
    reasoning: bool = False  # Whether chat completions take a <think> block out of the content.
    replace_adapters: bool = False
    response_role: str = "assistant"
    loopback: bool = True  # Whether it listens there alone.
    api_keys: Sequence[str] = ()
    admin_key: str | None = None
    open_admin: bool = False
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    kv_peers: Sequence[str] = ()
    kv_lifetime: float = 120


@dataclass(frozen=True)
class RunSettings:
    access_log: bool = False
    throughput_log: bool = True
    traces_endpoint: str | None = None
    shutdown_timeout: float = 30
    certificate: Path | None = None
    key: Path | None = None
    authorities: Path | None = None  # With these, clients need a certificate too.

    def check(self) -> None:
        if self.certificate is None:
            if self.key or self.authorities:
                raise ModelError("TLS needs --ssl-certfile")
            return
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.certificate, self.key)
            if self.authorities:
                context.load_verify_locations(self.authorities)
        except OSError as error:
            raise ModelError(f"the --ssl files cannot be used: {error}") from error

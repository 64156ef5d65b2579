"""logprobe serve"""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from logprobe.cli import options, values
from logprobe.errors import ModelError, RequestError
from logprobe.service.settings import Limits, LogprobsMode, ModelSettings, Settings

_LIST_FLAGS = ("--served-model-name", "--served_model_name", "--lora-modules", "--lora-paths")
_TOOL_FORMATS: dict[str, Any] = {"hermes": "hermes", "qwen": "hermes", "qwen25": "hermes"} | {
    "llama3_json": "json",
    "llama3": "json",
}
# Flags of vLLM, SGLang and LMDeploy for what is always so here.
_ALWAYS_ON = (
    *("--enable-prefix-caching", "--enable-chunked-prefill", "--enable-prompt-embeds"),
    *("--enable-prompt-tokens-details", "--enable-auto-tool-choice", "--enable-scale-out"),
    *("--enable-abort-handling", "--enable-return-hidden-states", "--enforce-eager"),
    *("--enable-deterministic-inference", "--trust-remote-code", "--disable-log-requests"),
    *("--disable-log-stats", "--disable-uvicorn-access-log", "--enable-lora"),
    "--enable-sleep-mode",
)
_AUTOMATIC = (
    "--scheduling-policy",
    "--runner",
    "--task",
    "--seed",
    "--block-size",
    "--backend",
    "--max-loras",
    "--max-lora-rank",
)


def spread_lists(arguments: list[str]) -> list[str]:
    """vLLM takes several values after one flag, and Typer wants the flag before each."""
    if len(arguments) < 2 or arguments[1].startswith("-"):
        return arguments  # The model may yet follow the flag.
    spread: list[str] = []
    for argument in arguments:
        if len(spread) > 1 and spread[-2] in _LIST_FLAGS and not argument.startswith("-"):
            spread.append(spread[-2])
        spread.append(argument)
    return spread


def _option(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, **settings)


def _limit(text: str) -> Any:
    return Option(help=f"Limit on {text}.", min=1)


def serve(
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL...",
            help="A hub name or a folder, with any settings of its own: MODEL,name=judge",
        ),
    ] = None,
    model: Annotated[str | None, Option("--model", "--model-path", hidden=True)] = None,
    host: Annotated[
        str, _option("The address to listen on.", "--host", "--server-name")
    ] = "127.0.0.1",
    port: Annotated[
        int | None, _option("[default: 8000]", "--port", "--server-port", min=0, max=65535)
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        _option("Names for the first model.", "--served-model-name", "--model-name"),
    ] = None,
    dtype: options.Dtype = "auto",
    quantization: Annotated[
        Literal["int8"] | None, _option("Store the weights in 8 bits.", "--quantization", "-q")
    ] = None,
    revision: Annotated[str | None, _option("A branch, tag or commit on the hub.")] = None,
    tokenizer: Annotated[str | None, _option("A hub name or folder, if not the model's.")] = None,
    chat_template: Annotated[str | None, _option("A Jinja file, or the template itself.")] = None,
    max_model_len: Annotated[
        str | None,
        _option(
            "The context length. [default: the model's]",
            "--max-model-len",
            "--session-len",
            "--context-length",
        ),
    ] = None,
    lora_modules: Annotated[
        list[str] | None,
        _option("PEFT adapters, each as NAME=PATH.", "--lora-modules", "--lora-paths"),
    ] = None,
    admin_key: Annotated[
        str | None,
        _option("The bearer token for routes that change the server.", envvar="LOGPROBE_ADMIN_KEY"),
    ] = None,
    open_admin: Annotated[
        bool, _option("Leave those routes open beyond loopback.", "--open-admin")
    ] = False,
    threads: options.Threads = None,
    max_num_seqs: Annotated[
        int, _option("Sequences that run at once.", min=1)
    ] = Settings.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int, _option("Tokens computed in one step.", min=1, max=65536)
    ] = Settings.max_num_batched_tokens,
    num_speculative_tokens: Annotated[
        int, _option("The most drafted tokens in a step; 0 turns speculation off.", min=0, max=64)
    ] = Settings.num_speculative_tokens,
    kv_cache_tokens: Annotated[
        str | None, _option("The cache's size. [default: a quarter of free memory]")
    ] = None,
    logprobs_mode: Annotated[
        LogprobsMode | None, _option("The kind of logprob for requests that name none.")
    ] = None,
    generation_config: Annotated[
        str, _option("Sampling defaults: auto for the model's, vllm for none, or a folder.")
    ] = "auto",
    override_generation_config: Annotated[str, _option("JSON to lay over those defaults.")] = "{}",
    default_chat_template_kwargs: Annotated[str, _option("Template variables, as JSON.")] = "{}",
    trust_request_chat_template: Annotated[
        bool, _option("Let requests bring a template.", "--trust-request-chat-template")
    ] = False,
    tool_call_parser: Annotated[
        Literal["hermes", "qwen", "qwen25", "llama3_json", "llama3"] | None,
        _option("[default: the one that the chat template teaches]"),
    ] = None,
    reasoning_parser: Annotated[
        Literal["deepseek_r1", "deepseek-r1", "qwen3"] | None,
        _option("Report <think> blocks as reasoning."),
    ] = None,
    response_role: Annotated[str, _option("The role of chat replies.")] = "assistant",
    logits_processor_pattern: Annotated[
        str | None, _option("Let requests run the logits processors whose names match this.")
    ] = None,
    return_tokens_as_token_ids: Annotated[
        bool, _option("Write tokens in logprobs as token_id:N.", "--return-tokens-as-token-ids")
    ] = False,
    force_include_usage: Annotated[
        bool, _option("Put usage in every chunk.", "--enable-force-include-usage")
    ] = False,
    request_id_headers: Annotated[
        bool, _option("Send X-Request-Id back.", "--enable-request-id-headers")
    ] = False,
    tokenizer_info: Annotated[
        bool, _option("Serve /tokenizer_info.", "--enable-tokenizer-info-endpoint")
    ] = False,
    log_requests: Annotated[
        bool, _option("Log a line for each request.", "--enable-log-requests")
    ] = False,
    max_logprobs: Annotated[
        int, _option("Limit on alternatives a position; -1 for none.", min=-1)
    ] = -1,
    max_reply_values: Annotated[int, _limit("the numbers in a reply")] = Limits.max_reply_values,
    max_body_bytes: Annotated[int, _limit("a request's body")] = Limits.max_body_bytes,
    max_prompts: Annotated[int, _limit("the prompts of a request")] = Limits.max_prompts,
    max_n: Annotated[int, _limit("the samples of a request")] = Limits.max_n,
    max_beam_width: Annotated[int, _limit("the width of a beam search")] = Limits.max_beam_width,
    max_stops: Annotated[int, _limit("stop strings, and on bad words")] = Limits.max_stops,
    max_stop_length: Annotated[int, _limit("a stop string's characters")] = Limits.max_stop_length,
    _one_device: Annotated[
        int, Option("--tensor-parallel-size", "--tp", "-tp", min=1, max=1, hidden=True)
    ] = 1,
    _always_on: Annotated[bool, Option(*_ALWAYS_ON, hidden=True)] = False,
    _automatic: Annotated[list[str] | None, Option(*_AUTOMATIC, hidden=True)] = None,
) -> None:
    """Serve models over the OpenAI, vLLM, SGLang, LMDeploy and FastDeploy protocols."""
    specs = [*([model] if model else []), *(models or [])]
    lmdeploy = specs[:1] == ["api_server"]
    if not (specs := specs[lmdeploy:]):
        raise typer.BadParameter("name a model: logprobe serve HuggingFaceTB/SmolLM2-135M-Instruct")
    try:
        re.compile(logits_processor_pattern or "")
    except re.error as error:
        raise typer.BadParameter(f"--logits-processor-pattern: {error}") from None
    shared = ModelSettings(
        "",
        dtype=values.dtype(dtype),
        generation_config=generation_config,
        generation_overrides=values.json_object(
            override_generation_config, "--override-generation-config"
        ),
    )
    # A policy's template or tokenizer would silently change what the model beside it scores.
    first = replace(
        shared,
        names=tuple(served_model_name or ()),
        quantization=quantization,
        revision=revision,
        tokenizer=tokenizer,
        chat_template=chat_template,
        max_model_len=values.token_count(max_model_len),
    )
    chosen = [values.model_settings(spec, shared if i else first) for i, spec in enumerate(specs)]
    settings = Settings(
        threads=threads,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        num_speculative_tokens=num_speculative_tokens,
        kv_cache_tokens=values.token_count(kv_cache_tokens),
        logprobs_mode=logprobs_mode,
        logits_processor_pattern=logits_processor_pattern,
        trust_request_chat_template=trust_request_chat_template,
        chat_template_kwargs=values.json_object(
            default_chat_template_kwargs, "--default-chat-template-kwargs"
        ),
        limits=Limits(
            max_body_bytes=max_body_bytes,
            max_prompts=max_prompts,
            max_n=max_n,
            max_beam_width=max_beam_width,
            max_stops=max_stops,
            max_stop_length=max_stop_length,
            max_logprobs=None if max_logprobs < 0 else max_logprobs,
            max_reply_values=max_reply_values,
        ),
    )

    from logprobe.server import run
    from logprobe.service.control import Control
    from logprobe.service.service import Service

    with values.reporting(RequestError):
        port = (23333 if lmdeploy else 8000) if port is None else port
        try:
            listener = run.bind(host, port)
        except OSError as error:
            raise ModelError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        with ThreadPoolExecutor(1) as pool:  # The web framework imports while the weights load.
            pool.submit(__import__, "logprobe.server.app")
            service = Service(chosen, settings)
        control = Control(service)
        for name, path, base in map(values.adapter, lora_modules or ()):
            control.load_adapter(control.model(base), name, path, replacing=False)

    from logprobe.server.app import create_app
    from logprobe.server.context import ServerSettings

    server_settings = ServerSettings(
        return_tokens_as_token_ids=return_tokens_as_token_ids,
        force_include_usage=force_include_usage,
        request_id_headers=request_id_headers,
        tokenizer_info=tokenizer_info,
        tool_format=_TOOL_FORMATS.get(tool_call_parser or ""),
        reasoning=reasoning_parser is not None,
        response_role=response_role,
        admin_key=admin_key or None,
        open_admin=open_admin or run.is_loopback(listener),
    )
    try:
        run.run(create_app(service, control, server_settings), listener, log_requests)
    finally:
        service.close()

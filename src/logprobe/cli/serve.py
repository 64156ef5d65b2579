"""logprobe serve"""

import os
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from logprobe.cli import options, values
from logprobe.errors import RequestError
from logprobe.service.settings import Limits, LogprobsMode, ModelSettings, Quantization, Settings

_LIST_FLAGS = (
    "--served-model-name",
    "--served_model_name",
    "--lora-modules",
    "--lora-paths",
    "--api-key",
    "--allowed-origins",
    "--allowed-hosts",
    "--kv-peers",
    "--choices",
    "--labels",
)
_KEY_VARIABLES = ("LOGPROBE_API_KEY", "VLLM_API_KEY", "LOGPROBE_ADMIN_KEY")
# Our names for the formats that vLLM, SGLang and LMDeploy name otherwise.
_FORMATS = {
    **dict.fromkeys(("qwen", "qwen25"), "hermes"),
    **dict.fromkeys(("llama3_json", "llama3"), "json"),
    **dict.fromkeys(("qwen3_coder", "qwen3coder"), "qwen3_xml"),
    **dict.fromkeys(("openai", "openai_gptoss", "gpt-oss"), "harmony"),
    **dict.fromkeys(("deepseek_r1", "deepseek-r1", "qwen3"), "think"),
    "auto": None,
}
ToolParser = Literal[
    "auto", "hermes", "qwen", "qwen25", "llama3_json", "llama3", "qwen3_xml", "qwen3_coder",
    "qwen3coder", "mistral", "gemma4", "lfm2", "olmo3", "openai", "gpt-oss",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "deepseek_r1", "deepseek-r1", "qwen3", "mistral", "gemma4", "openai_gptoss", "gpt-oss"
]
# vLLM's other runners and tasks name what a checkpoint's architecture already decides.
_RUNNERS: dict[str, Any] = {"generate": "generate"} | dict.fromkeys(
    ("pooling", "embed", "embedding"), "pooling"
)
# Flags of vLLM, SGLang and LMDeploy for what is always so here.
_ALWAYS_ON = (
    *("--enable-prefix-caching", "--enable-chunked-prefill", "--enable-prompt-embeds"),
    *("--enable-prompt-tokens-details", "--enable-auto-tool-choice", "--enable-scale-out"),
    *("--enable-abort-handling", "--enable-return-hidden-states"),
    *("--enable-deterministic-inference", "--trust-remote-code", "--disable-log-requests"),
    *("--disable-uvicorn-access-log", "--enable-lora"),
    "--enable-sleep-mode",
)
_AUTOMATIC = (
    "--scheduling-policy",
    "--seed",
    "--block-size",
    "--max-loras",
    "--max-lora-rank",
)


def spread_lists(arguments: list[str]) -> list[str]:
    """Repeats a flag before each of its values.

    vLLM takes several values after one flag, and Typer wants the flag before each.
    """
    if len(arguments) < 2 or arguments[1].startswith("-"):
        return arguments  # The model may yet follow the flag.
    spread: list[str] = []
    for argument in arguments:
        is_flag = argument.startswith("-") and not argument[1:2].isdecimal()
        if len(spread) > 1 and spread[-2] in _LIST_FLAGS and not is_flag:
            spread.append(spread[-2])
        spread.append(argument)
    return spread


def _option(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, **settings)


def _limit(text: str) -> Any:
    return Option(help=f"Limit on {text}.", min=1)


def _seconds(text: str) -> Any:
    return Option(help=f"Seconds {text}.", min=0)


def _file(text: str) -> Any:
    return Option(help=text, exists=True, dir_okay=False)


def serve(
    context: typer.Context,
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
        Quantization | None,
        _option(
            "Quantise the weights to 8 bits, and with w8a8 the activations too. "
            "A quantised checkpoint needs no flag.",
            "--quantization",
            "-q",
        ),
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
    runner: Annotated[
        list[str] | None,
        _option(
            "pooling makes a language model embed, and generate keeps it from that.",
            *("--runner", "--task", "--convert"),
        ),
    ] = None,
    lora_modules: Annotated[
        list[str] | None,
        _option("PEFT adapters, each as NAME=PATH.", "--lora-modules", "--lora-paths"),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        _option(
            "Bearer tokens for all routes but health.", envvar=["LOGPROBE_API_KEY", "VLLM_API_KEY"]
        ),
    ] = None,
    admin_key: Annotated[
        str | None,
        _option("The bearer token for routes that change the server.", envvar="LOGPROBE_ADMIN_KEY"),
    ] = None,
    open_admin: Annotated[
        bool, _option("Leave those routes open beyond loopback.", "--open-admin")
    ] = False,
    allowed_origins: Annotated[
        list[str] | None, _option("Origins of web pages that may call the server.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, _option("Host names besides the local ones, for a proxy on loopback.")
    ] = None,
    ssl_certfile: Annotated[Path | None, _file("Serve HTTPS with this certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, _file("Its key.")] = None,
    ssl_ca_certs: Annotated[
        Path | None, _file("Admit only clients that these have signed.")
    ] = None,
    kv_peers: Annotated[
        list[str] | None, _option("URLs of the prefill servers whose blocks may be pulled.")
    ] = None,
    kv_lifetime: Annotated[float, _seconds("for which a prefill's blocks are on offer")] = 120,
    threads: options.Threads = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    tensor_parallel_size: options.Ranks = 1,
    gpu_memory_utilization: options.Utilization = 0.9,
    enforce_eager: options.Eager = False,
    max_num_seqs: Annotated[
        int, _option("Sequences that run at once.", min=1)
    ] = Settings.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int | None,
        _option("Tokens in one step. [default: 576, and 8192 on a GPU]", min=1, max=65536),
    ] = None,
    num_speculative_tokens: Annotated[
        int, _option("The most drafted tokens in a step; 0 turns speculation off.", min=0, max=64)
    ] = Settings.num_speculative_tokens,
    kv_cache_tokens: options.CacheTokens = None,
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
        ToolParser | None,
        _option("[default: the one that the chat template teaches]"),
    ] = None,
    reasoning_parser: Annotated[
        ReasoningParser | None,
        _option("Report <think> blocks as reasoning too. auto reads the chat template's format."),
    ] = None,
    response_role: Annotated[str, _option("The role of chat replies.")] = "assistant",
    logits_processor_pattern: Annotated[
        str | None, _option("Let requests run the logits processors whose names match this.")
    ] = None,
    return_tokens_as_token_ids: Annotated[
        bool, _option("Write tokens in logprobs as token_id:N.", "--return-tokens-as-token-ids")
    ] = False,
    return_routed_experts: Annotated[
        bool,
        _option("Put each token's experts in vLLM's replies.", "--enable-return-routed-experts"),
    ] = False,
    return_sampling_mask: Annotated[
        bool,
        _option(
            "Put the ids that each token was drawn from in vLLM's replies.",
            "--return-sampling-mask",
        ),
    ] = False,
    lora_load_inplace: Annotated[
        bool,
        _option("Let every load of an adapter replace one of its name.", "--lora-load-inplace"),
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
    log_prompts: Annotated[bool, _option("Log the start of each prompt.", "--log-prompts")] = False,
    no_throughput: Annotated[
        bool, _option("Log no line of throughput.", "--disable-log-stats")
    ] = False,
    otlp_traces_endpoint: Annotated[
        str | None, _option("Send OpenTelemetry spans to this URL, over HTTP.")
    ] = None,
    shutdown_timeout: Annotated[float, _seconds("for requests to finish after SIGTERM")] = 30,
    max_logprobs: Annotated[
        int, _option("Limit on alternatives a position; -1 for none.", min=-1)
    ] = -1,
    max_reply_values: Annotated[int, _limit("the numbers in a reply")] = Limits.max_reply_values,
    max_body_bytes: Annotated[int, _limit("a request's body")] = Limits.max_body_bytes,
    max_parsed_bytes: Annotated[
        int, _limit("the memory that a body takes once it is parsed")
    ] = Limits.max_parsed_bytes,
    max_request_tokens: Annotated[
        int, _limit("the tokens of all a request's prompts")
    ] = Limits.max_request_tokens,
    max_prompts: Annotated[int, _limit("the prompts of a request")] = Limits.max_prompts,
    max_n: Annotated[int, _limit("the samples of a request")] = Limits.max_n,
    max_beam_width: Annotated[int, _limit("the width of a beam search")] = Limits.max_beam_width,
    max_stops: Annotated[int, _limit("stop strings, and on bad words")] = Limits.max_stops,
    max_stop_length: Annotated[int, _limit("a stop string's characters")] = Limits.max_stop_length,
    max_json_depth: Annotated[
        int, _option("Limit on the nesting of a body.", min=4, max=400)
    ] = Limits.max_json_depth,
    max_prompt_characters: Annotated[int, _limit("one text")] = Limits.max_prompt_characters,
    max_grammar_bytes: Annotated[int, _limit("a grammar or schema")] = Limits.max_grammar_bytes,
    max_grammar_fuel: Annotated[int, _limit("a grammar's work")] = Limits.max_grammar_fuel,
    max_template_seconds: Annotated[
        float, _seconds("of CPU for one chat template")
    ] = Limits.max_template_seconds,
    max_queued_requests: Annotated[
        int, _limit("the requests under way")
    ] = Limits.max_queued_requests,
    max_queued_sequences: Annotated[
        int, _limit("all their sequences")
    ] = Limits.max_queued_sequences,
    max_queued_bytes: Annotated[
        int, _limit("their bodies and unread results")
    ] = Limits.max_queued_bytes,
    max_waiting_time: Annotated[
        float, _seconds("that a request may wait to begin")
    ] = Limits.max_waiting_time,
    max_client_idle_time: Annotated[
        float, _seconds("that a client may stall while it sends a request or reads a reply")
    ] = Limits.max_client_idle_time,
    max_step_time: Annotated[
        float, _seconds("after which a step counts as stalled")
    ] = Limits.max_step_time,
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
    if return_sampling_mask and logprobs_mode != "processed_logprobs":
        # A trainer that is given the mask normalises over it, and so must the logprobs.
        raise typer.BadParameter("--return-sampling-mask needs --logprobs-mode processed_logprobs")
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
        runner=next((_RUNNERS[name] for name in runner or () if name in _RUNNERS), "auto"),
    )
    chosen = [values.model_settings(spec, shared if i else first) for i, spec in enumerate(specs)]
    hardware = options.hardware(context.params)
    if lmdeploy and backend == "pytorch" and device is None and tensor_parallel_size == 1:
        hardware = replace(hardware, backend="auto")  # There it names the engine that has logprobs.
    settings = Settings(
        hardware=hardware,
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
        log_prompts=log_prompts,
        limits=replace(
            Limits(**{limit.name: context.params[limit.name] for limit in fields(Limits)}),
            max_logprobs=None if max_logprobs < 0 else max_logprobs,
        ),
    )
    keys = [admin_key, *(api_key or ()), *(os.environ.get(name) for name in _KEY_VARIABLES)]
    if "" in keys:  # An unset variable in a script, most likely.
        raise typer.BadParameter("a key must not be empty, in a flag or in the environment")

    from logprobe.server.launch import launch
    from logprobe.server.settings import RunSettings, ServerSettings

    serving = ServerSettings(
        return_tokens_as_token_ids=return_tokens_as_token_ids,
        return_routed_experts=return_routed_experts,
        force_include_usage=force_include_usage,
        request_id_headers=request_id_headers,
        tokenizer_info=tokenizer_info,
        return_sampling_mask=return_sampling_mask,
        replace_adapters=lora_load_inplace,
        tool_format=tool_call_parser and _FORMATS.get(tool_call_parser, tool_call_parser),
        reasoning_format=reasoning_parser and _FORMATS.get(reasoning_parser, reasoning_parser),
        reasoning=reasoning_parser is not None,
        response_role=response_role,
        api_keys=api_key or (),
        admin_key=admin_key,
        open_admin=open_admin,
        allowed_origins=[origin.rstrip("/") for origin in values.listed(allowed_origins)],
        allowed_hosts=[name.lower() for name in values.listed(allowed_hosts)],
        kv_peers=[values.server_url(peer, "--kv-peers") for peer in values.listed(kv_peers)],
        kv_lifetime=kv_lifetime,
    )
    running = RunSettings(
        access_log=log_requests,
        throughput_log=not no_throughput,
        traces_endpoint=otlp_traces_endpoint,
        shutdown_timeout=shutdown_timeout,
        certificate=ssl_certfile,
        key=ssl_keyfile,
        authorities=ssl_ca_certs,
    )
    address = host, (23333 if lmdeploy else 8000) if port is None else port
    adapters = [values.adapter(spec) for spec in lora_modules or ()]
    with values.reporting(RequestError):
        launch(address, chosen, adapters, settings, serving, running)

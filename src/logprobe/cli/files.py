"""logprobe score, compare, generate and reward: their arguments and flags."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from logprobe.cli import options
from logprobe.cli.jobs import run_job

File = Annotated[
    Path | None,
    Argument(
        metavar="[FILE]",
        help="JSON Lines, JSON, CSV, TSV, Parquet, plain text, or a folder of such files. "
        "[default: standard input]",
    ),
]
Output = Annotated[
    Path | None,
    Option(
        "--output",
        "-o",
        help="A .jsonl, .json, .csv, .tsv or .parquet file. A killed run goes on where it was.",
    ),
]
Format = Annotated[
    Literal["jsonl", "json", "csv", "tsv", "parquet", "text"] | None,
    Option("--format", help="The input's format. [default: by its name, else its content]"),
]
Encoding = Annotated[str | None, Option(help="The input's, if not UTF-8, UTF-16 or UTF-32.")]
Column = Annotated[str | None, Option(metavar="NAME", help="Read this from another column.")]
PerToken = Annotated[
    bool, Option("--per-token", help="Add each token, its id, offset and logprob.")
]
Entropy = Annotated[bool, Option("--entropy", help="Also add each token's entropy and rank.")]
Limit = Annotated[int | None, Option(help="Read only so many rows.", min=1)]
Template = Annotated[
    str | None,
    Option(metavar="TEXT", help="Make the input from columns: 'Review: {review}\\nSentiment:'"),
]
Chat = Annotated[bool, Option("--chat", help="Put a prompt or a context in the chat template.")]
System = Annotated[
    str | None, Option(metavar="TEXT", help="A system message, which implies --chat.")
]
Documents = Annotated[
    bool, Option("--documents", help="Read each file as one text, of any length.")
]
Window = Annotated[
    int | None,
    Option(help="Score a text in windows of so many tokens. [default: the context]", min=2),
]
Stride = Annotated[
    int | None,
    Option(help="Score a text in windows this many tokens apart. [default: half of one]", min=1),
]
Bos = Annotated[bool, Option("--bos", help="Score a text's first token too, after BOS or EOS.")]
Separator = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        help="Put this between a context and its continuation, unless it is there already.",
    ),
]
Top = Annotated[int, Option(help="Also add this many alternatives at each position.", min=0)]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Spread the job over a Ray cluster; `local` starts one."),
]


def score(
    context: typer.Context,
    model: options.ModelOrUrl,
    file: File = None,
    output: Output = None,
    per_token: PerToken = False,
    top_logprobs: Top = 0,
    entropy: Entropy = False,
    summary: Annotated[
        Path | None, Option(metavar="FILE.json", help="Store the figures of all rows together.")
    ] = None,
    documents: Documents = False,
    window: Window = None,
    stride: Stride = None,
    bos: Bos = False,
    rolling: Annotated[
        bool, Option("--rolling", help="Use the tokens and windows of lm-eval's rolling tasks.")
    ] = False,
    words: Annotated[bool, Option("--words", help="Give each word's surprisal.")] = False,
    boundary_correction: Annotated[
        bool, Option("--boundary-correction", help="Count a space with the word before it.")
    ] = False,
    group_column: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="Each row is a word, and this tells its text. Can be repeated."
        ),
    ] = None,
    template: Template = None,
    choices: Annotated[
        list[str] | None,
        Option(metavar="A B ...", help="The choices of every row. '{a}' is the column a."),
    ] = None,
    chat: Chat = False,
    system: System = None,
    normalize: Annotated[
        Literal["tokens", "characters"] | None,
        Option(help="Compare choices by their logprob for each of these."),
    ] = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="The column that names the right choice.")
    ] = None,
    labels: Annotated[
        list[str] | None, Option(metavar="A B ...", help="That column's value for each choice.")
    ] = None,
    separator: Separator = None,
    text_column: Column = None,
    context_column: Column = None,
    continuation_column: Column = None,
    choices_column: Column = None,
    messages_column: Column = None,
    prompt_column: Column = None,
    chosen_column: Column = None,
    rejected_column: Column = None,
    limit: Limit = None,
    input_format: Format = None,
    encoding: Encoding = None,
    dtype: options.Dtype = "auto",
    kv_cache_tokens: options.CacheTokens = None,
    threads: options.Threads = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    tensor_parallel_size: options.Ranks = 1,
    gpu_memory_utilization: options.Utilization = 0.9,
    enforce_eager: options.Eager = False,
    ray: Ray = None,
) -> None:
    """Score each row's text, continuation, choices, conversation or preference pair."""
    run_job(context.params, "score", [model])


def compare(
    context: typer.Context,
    arguments: Annotated[
        list[str],
        Argument(
            metavar="A B... [FILE]",
            help="The reference, the models to compare with it, and the input. Each model is as "
            "for `score`. With two models and no file, or with -, it reads standard input.",
        ),
    ],
    output: Output = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a page with plots and coloured text.")
    ] = None,
    per_token: PerToken = False,
    documents: Documents = False,
    window: Window = None,
    stride: Stride = None,
    bos: Bos = False,
    template: Template = None,
    chat: Chat = False,
    system: System = None,
    separator: Separator = None,
    text_column: Column = None,
    context_column: Column = None,
    continuation_column: Column = None,
    messages_column: Column = None,
    limit: Limit = None,
    input_format: Format = None,
    encoding: Encoding = None,
    dtype: options.Dtype = "auto",
    kv_cache_tokens: options.CacheTokens = None,
    threads: options.Threads = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    tensor_parallel_size: options.Ranks = 1,
    gpu_memory_utilization: options.Utilization = 0.9,
    enforce_eager: options.Eager = False,
    ray: Ray = None,
) -> None:
    """Take the exact KL divergence from model A to each model B, at every token of a file."""
    if len(arguments) < 2:
        raise typer.BadParameter("there must be two models or more")
    if per_token and not output:
        raise typer.BadParameter("--per-token needs -o, since only the summary is printed")
    *models, file = arguments if arguments[2:] else [*arguments, None]
    run_job(context.params | {"file": file}, "compare", [model for model in models if model])


def generate(
    context: typer.Context,
    model: options.ModelOrUrl,
    file: File = None,
    output: Output = None,
    n: Annotated[int, Option("-n", "--n", help="Samples for each row.", min=1)] = 1,
    template: Template = None,
    chat: Chat = False,
    system: System = None,
    max_tokens: Annotated[
        int | None, Option(help="[default: 256, or as many as fit]", min=1)
    ] = None,
    temperature: Annotated[float | None, Option(help="[default: the model's, else 1]")] = None,
    top_p: Annotated[float | None, Option(help="[default: the model's, else 1]")] = None,
    top_k: Annotated[int | None, Option(help="[default: the model's, else all]")] = None,
    min_p: Annotated[float | None, Option(help="[default: the model's, else 0]")] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="[default: the model's, else 1]")
    ] = None,
    stop: Annotated[list[str] | None, Option(help="End at this text. Can be repeated.")] = None,
    seed: Annotated[int | None, Option(help="The job's seed. [default: a new one]")] = None,
    per_token: PerToken = False,
    top_logprobs: Top = 0,
    entropy: Entropy = False,
    prompt_column: Column = None,
    messages_column: Column = None,
    limit: Limit = None,
    input_format: Format = None,
    encoding: Encoding = None,
    dtype: options.Dtype = "auto",
    kv_cache_tokens: options.CacheTokens = None,
    threads: options.Threads = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    tensor_parallel_size: options.Ranks = 1,
    gpu_memory_utilization: options.Utilization = 0.9,
    enforce_eager: options.Eager = False,
    ray: Ray = None,
) -> None:
    """Continue each row's prompt, or answer its messages. Each sample is a row of output."""
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "stop": stop or []}
    sampling |= {
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
    }
    run_job(context.params | {"sampling": sampling}, "generate", [model])


def reward(
    context: typer.Context,
    model: options.ModelOrUrl,
    file: File = None,
    output: Output = None,
    best: Annotated[
        bool, Option("--best", help="Of the adjacent rows that answer one prompt, keep the best.")
    ] = False,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut a row to the model's context.")
    ] = False,
    prompt_column: Column = None,
    response_column: Column = None,
    messages_column: Column = None,
    limit: Limit = None,
    input_format: Format = None,
    encoding: Encoding = None,
    dtype: options.Dtype = "auto",
    kv_cache_tokens: options.CacheTokens = None,
    threads: options.Threads = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    tensor_parallel_size: options.Ranks = 1,
    gpu_memory_utilization: options.Utilization = 0.9,
    enforce_eager: options.Eager = False,
    ray: Ray = None,
) -> None:
    """Add a reward model's output for each row's messages, or its prompt and response."""
    run_job(context.params, "reward", [model])

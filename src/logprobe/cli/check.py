"""logprobe check"""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from logprobe.cli import options, values
from logprobe.service.settings import ModelSettings


def check(
    context: typer.Context,
    model: options.Model,
    dtype: options.Dtype = "auto",
    threads: options.Threads = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    tensor_parallel_size: options.Ranks = 1,
    enforce_eager: options.Eager = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Test that a model is exact on this machine, and print a report. A failure exits with 1."""
    from logprobe.service.loading.checking import check_model

    with values.reporting():
        settings = values.model_settings(model, ModelSettings("", dtype=values.dtype(dtype)))
        report = check_model(settings, options.hardware(context.params))
    found = report.self_test
    if as_json:
        typer.echo(json.dumps(report.facts | asdict(found), indent=2))
    else:
        for name, fact in report.facts.items():
            typer.echo(f"{name + ':':13}{fact}")
        typer.echo()
        for each in found.checks:
            typer.echo(f"{each.outcome:8} {each.name}: {each.detail}")
        typer.echo(f"\n{len(found.failed)} of {len(found.checks)} failed, in {found.seconds:.1f} s")
    raise typer.Exit(1 if found.failed else 0)

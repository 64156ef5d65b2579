"""The command line. Commands import what they need when they run, so that --help is quick."""

import sys
from typing import Annotated

import typer

from logprobe.cli import bench, check, files, profile, serve
from logprobe.cli import eval as harness

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)
for command in (
    serve.serve,
    files.score,
    files.compare,
    files.generate,
    files.reward,
    check.check,
    bench.bench,
    profile.profile,
):
    app.command()(command)
app.command("eval", context_settings=harness.SETTINGS)(harness.evaluate)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"logprobe {version('logprobe')}")
        raise typer.Exit


@app.callback()
def logprobe(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """An LLM inference server whose log-probabilities are the same bits every time."""


def main() -> None:
    app(args=serve.spread_lists(sys.argv[1:]), prog_name="logprobe")

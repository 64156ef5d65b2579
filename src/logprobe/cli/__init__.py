"""The command line. Commands import what they need when they run, so that --help is quick."""

import sys

import typer

from logprobe.cli import bench, files, profile, serve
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
    files.generate,
    files.reward,
    bench.bench,
    profile.profile,
):
    app.command()(command)
app.command("eval", context_settings=harness.SETTINGS)(harness.evaluate)


@app.callback()
def logprobe() -> None:
    """An LLM inference server whose log-probabilities are the same bits every time."""


def main() -> None:
    app(args=serve.spread_lists(sys.argv[1:]), prog_name="logprobe")

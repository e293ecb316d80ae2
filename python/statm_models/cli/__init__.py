"""The `statm` command. Each subcommand imports torch only when it runs, so that `--help` is quick."""

import importlib.metadata
from collections.abc import Callable
from typing import Annotated

from statm_models.cli.errors import one_line_errors

with one_line_errors():
    import typer

    from statm_models.cli import kernels
    from statm_models.cli.demo import demo
    from statm_models.cli.discover import discover
    from statm_models.cli.evaluate import evaluate
    from statm_models.cli.extract import extract
    from statm_models.cli.graph import graph
    from statm_models.cli.predict import predict
    from statm_models.cli.segment import segment
    from statm_models.cli.train import train

app = typer.Typer(
    help="Fused attention kernels for object-centric video, and the models built on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable] = {
    "demo": demo,
    "discover": discover,
    "train": train,
    "eval": evaluate,
    "segment": segment,
    "extract": extract,
    "predict": predict,
    "graph": graph,
}
for name, command in _COMMANDS.items():
    app.command(name)(one_line_errors()(command))
for name, summary in kernels.SUMMARIES.items():
    app.command(name, help=summary, context_settings=kernels.CONTEXT_SETTINGS)(one_line_errors()(kernels.pass_on))


def _print_version(asked: bool) -> None:
    if asked:
        print("statm-kernels", importlib.metadata.version("statm-kernels"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass

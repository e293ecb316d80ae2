"""`statm demo`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from statm_models.cli.options import without_none
from statm_models.commands.demo.arguments import check_arguments


def demo(
    clip: Annotated[
        Path | None, typer.Argument(help="A video, or a folder of frames, to fit in place of the built-in scenes.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The GIF to write.")] = Path("statm-demo.gif"),
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps.", show_default="1,800")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="For the weights and the training data.")] = 0,
    slots: Annotated[int | None, typer.Option(min=2, max=16, help="Slots for CLIP.", show_default="10")] = None,
) -> None:
    """Check the kernels, train a tiny STATM-SAVi, and write an animation of video beside masks."""
    check_arguments(clip, out, slots)

    from statm_models.commands.demo.run import run_demo

    overrides = without_none(seed=seed, steps=steps, slots=slots)
    if exit_code := run_demo(clip, out, overrides, say=partial(print, flush=True)):
        raise typer.Exit(exit_code)

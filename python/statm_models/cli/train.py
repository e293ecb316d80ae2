"""`statm train`."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated

import typer

from statm_models.cli.options import (
    PRECISION_HELP,
    Detector,
    Device,
    Json,
    Overrides,
    Protocol,
    Slots,
    Workers,
    parse_overrides,
    print_json,
)


def train(
    preset: Annotated[str, typer.Argument(help="Such as statm_savi_small.")],
    data: Annotated[str, typer.Option(help="A data set's folder, a folder of your own videos, or builtin:shapes.")],
    out: Annotated[Path | None, typer.Option(help="The run's folder.", show_default="runs/PRESET")] = None,
    steps: Annotated[int | None, typer.Option(help="Updates.", show_default="the preset's")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Over all ranks.", show_default="the preset's")] = None,
    seed: Annotated[int | None, typer.Option(help="For weights and data.", show_default="0")] = None,
    precision: Annotated[str | None, typer.Option(help=PRECISION_HELP, show_default="tf32")] = None,
    slots: Slots = None,
    protocol: Protocol = None,
    detector: Detector = None,
    glove: Annotated[str | None, typer.Option(help="For STKET: such as glove.6B.200d.txt.", show_default=False)] = None,
    overrides: Overrides = None,
    weights: Annotated[
        Path | None, typer.Option(help="A checkpoint to start from, with its config.", show_default=False)
    ] = None,
    accumulate: Annotated[int, typer.Option(help="Split each batch into this many parts, to save memory.")] = 1,
    checkpoint_every: Annotated[int, typer.Option(help="Steps between checkpoints and pictures.")] = 1000,
    cache: Annotated[Path | None, typer.Option(help="For decoded data.", show_default="OUT/cache")] = None,
    device: Device = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Train a model. The same command again resumes it. For several GPUs, start it with torchrun."""
    changes = parse_overrides(
        overrides,
        steps=steps,
        batch_size=batch_size,
        seed=seed,
        precision=precision,
        slots=slots,
        protocol=protocol,
        detector=detector,
        glove=glove,
    )

    from statm_models.commands.train import train

    run = train(
        preset,
        data,
        out,
        weights=weights,
        device=device,
        accumulate=accumulate,
        workers=workers,
        checkpoint_every=checkpoint_every,
        cache=cache,
        overrides=changes,
    )
    if os.environ.get("RANK", "0") == "0":
        if as_json:
            print_json(dataclasses.asdict(run))
        elif run.stop_signal:
            print(f"Stopped and saved at step {run.step:,} of {run.steps:,}; the same command resumes it")
        else:
            print(f"Trained for {run.steps:,} steps: {run.checkpoint}")
    if run.stop_signal:
        raise typer.Exit(128 + run.stop_signal)

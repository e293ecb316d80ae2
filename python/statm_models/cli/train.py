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
    without_none,
)


@dataclasses.dataclass
class _Arguments:
    """Those of `train` that are not settings."""

    preset: str
    data: str
    out: Path | None = None
    weights: Path | None = None
    validation_data: str | None = None
    logger: list[str] | str | None = None
    device: str | None = None
    accumulate: int = 1
    workers: int | None = None
    checkpoint_every: int = 1000
    cache: Path | None = None


def train(
    preset: Annotated[str | None, typer.Argument(help="Such as statm_savi_small.", show_default=False)] = None,
    data: Annotated[str | None, typer.Option(help="A data set's folder, your own videos, or builtin:shapes.")] = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of settings and of these options, which flags overrule.")
    ] = None,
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
    validate_every: Annotated[int | None, typer.Option(help="Validate so often, and keep the best model.")] = None,
    validation_data: Annotated[str | None, typer.Option(help="Held out.", show_default="DATA's own split")] = None,
    logger: Annotated[list[str] | None, typer.Option(help="csv or wandb, beside TensorBoard.")] = None,
    accumulate: Annotated[
        int | None, typer.Option(help="Split each batch into so many parts.", show_default="1")
    ] = None,
    checkpoint_every: Annotated[int | None, typer.Option(help="In steps.", show_default="1,000")] = None,
    cache: Annotated[Path | None, typer.Option(help="For decoded data.", show_default="OUT/cache")] = None,
    device: Device = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Train a model. The same command resumes it, and more --steps lengthen it. For several GPUs, use torchrun."""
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
        validate_every=validate_every,
    )
    flags = without_none(
        preset=preset,
        data=data,
        out=out,
        weights=weights,
        validation_data=validation_data,
        logger=logger or None,
        device=device,
        accumulate=accumulate,
        workers=workers,
        checkpoint_every=checkpoint_every,
        cache=cache,
    )

    from statm_models.cli.experiment_file import read_experiment
    from statm_models.commands.train import train
    from statm_models.util.validation import validated

    from_file = {} if config is None else read_experiment(config)
    names = [field.name for field in dataclasses.fields(_Arguments)]
    arguments = {name: from_file.pop(name) for name in names if name in from_file} | flags
    if missing := [name for name in ("preset", "data") if name not in arguments]:
        raise ValueError(f"{missing[0]} is missing, as in: statm train statm_savi_tiny --data builtin:shapes")
    if changes.keys() & {"steps", "epochs"}:  # either sets the length
        from_file = {name: value for name, value in from_file.items() if name not in ("steps", "epochs")}
    run = train(**vars(validated(_Arguments, arguments)), overrides=from_file | changes)
    if os.environ.get("RANK", "0") == "0":
        if as_json:
            print_json(dataclasses.asdict(run))
        elif run.stop_signal:
            print(f"Stopped and saved at step {run.step:,} of {run.steps:,}; the same command resumes it")
        else:
            print(f"Trained for {run.steps:,} steps: {run.checkpoint}")
    if run.stop_signal:
        raise typer.Exit(128 + run.stop_signal)

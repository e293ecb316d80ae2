"""`statm extract`."""

from pathlib import Path
from typing import Annotated

import typer

from statm_models.cli.options import (
    Capacity,
    Device,
    Json,
    Overrides,
    Precision,
    Slots,
    Workers,
    parse_overrides,
    print_json,
)


def extract(
    checkpoint: Annotated[Path, typer.Argument(help="Of a model that finds slots, or of a dynamics model.")],
    out: Annotated[Path, typer.Option(help="The folder of slots to write.")],
    data: Annotated[str | None, typer.Option(help="A data set's folder.", show_default=False)] = None,
    slots: Slots = None,
    split: Annotated[list[str] | None, typer.Option(help="May be repeated.", show_default="all")] = None,
    frames: Annotated[
        int | None, typer.Option(help="Annotated videos are cut into clips of this length.", show_default="24")
    ] = None,
    capacity: Capacity = None,
    overrides: Overrides = None,
    batch_size: Annotated[int | None, typer.Option(help="Videos at once.", show_default=False)] = None,
    precision: Precision = "float32",
    device: Device = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Store a data set's slots, or lengthen stored slots by a rollout. The same command again resumes it."""
    changes = parse_overrides(overrides, capacity)

    from statm_models.commands.extract import extract

    result = extract(
        checkpoint,
        out,
        data=data,
        slots=slots,
        splits=split,
        frames=frames,
        batch_size=batch_size,
        device=device,
        precision=precision,
        workers=workers,
        overrides=changes,
    )
    if as_json:
        print_json(result)
    else:
        videos = ", ".join(f"{count:,} {name}" for name, count in result["videos"].items())
        print(f"{result['folder']} holds slots {result['shape']} of {videos} videos; {result['skipped']} skipped")

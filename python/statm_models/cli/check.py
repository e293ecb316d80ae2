"""`statm check`."""

import dataclasses
import json
from typing import Annotated

import typer

from statm_models.cli.options import Device, Json


def check(
    batch: Annotated[int, typer.Option(help="Clips at once.")] = 32,
    slots: Annotated[int, typer.Option(help="Slots per frame.")] = 11,
    memory: Annotated[int, typer.Option(help="Frames remembered.")] = 6,
    heads: Annotated[int, typer.Option(help="Attention heads.")] = 4,
    width: Annotated[int, typer.Option(help="Width of a head.")] = 32,
    dtype: Annotated[str, typer.Option(help="float32, float16 or bfloat16.")] = "float32",
    device: Device = None,
    compiled: Annotated[bool, typer.Option("--compile", help="Also race torch.compile, which takes longer.")] = False,
    as_json: Json = False,
) -> None:
    """Print the environment, and the fused attention's parity and speed. Exits with 1 if parity fails."""
    from statm_kernels import diagnostics

    report = diagnostics.check(
        batch=batch, slots=slots, memory=memory, heads=heads, width=width, dtype=dtype, device=device, compiled=compiled
    )

    if as_json:
        print(json.dumps(dataclasses.asdict(report)))
    else:
        print(*(f"{name}: {value}" for name, value in report.environment.items()), *report.lines(), sep="\n")
    if not report.passed:
        raise typer.Exit(1)

"""`statm graph`."""

from pathlib import Path
from typing import Annotated

import typer

from statm_models.cli.options import Device, Json, Overrides, Precision, Protocol, parse_overrides, print_json


def graph(
    checkpoint: Annotated[Path, typer.Argument(help="Of STKET: a file, or a run's folder.")],
    video: Annotated[Path, typer.Argument(help="A video, or a folder of frames.")],
    detector: Annotated[Path, typer.Option(help="STTran's faster_rcnn_ag.pth.")],
    out: Annotated[Path | None, typer.Option(help="A new folder.", show_default="VIDEO-graphs")] = None,
    fps: Annotated[
        float | None, typer.Option(help="Frames used a second.", show_default="1, or all with boxes")
    ] = None,
    boxes: Annotated[Path | None, typer.Option(help="For predcls and sgcls: a JSON list of frame, box, label.")] = None,
    protocol: Protocol = None,
    constraint: Annotated[str, typer.Option(help="Predicates kept for a pair: with, semi or no constraint.")] = "with",
    overrides: Overrides = None,
    precision: Precision = "float32",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write a video's scene graphs as JSON, and draw them on its frames."""
    changes = parse_overrides(overrides, protocol=protocol)

    from statm_models.commands.graph import scene_graphs

    result = scene_graphs(
        checkpoint,
        video,
        out,
        detector=detector,
        boxes=boxes,
        fps=fps,
        constraint=constraint,
        device=device,
        precision=precision,
        overrides=changes,
    )
    if as_json:
        print_json(result)
    else:
        print(f"Wrote {result['relations']:,} relations in {result['frames']:,} frames to {result['folder']}")

"""`statm segment`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from statm_models.cli.options import Capacity, Device, Json, Overrides, Precision, parse_overrides, print_json

_BOX_HELP = "An object in the first frame, as fractions of its sides. May be repeated."


def segment(
    checkpoint: Annotated[Path, typer.Argument(help="A file, or a run's folder.")],
    video: Annotated[Path, typer.Argument(help="A video, or a folder of frames.")],
    out: Annotated[Path | None, typer.Option(help="A new folder.", show_default="VIDEO-segmented")] = None,
    box: Annotated[list[str] | None, typer.Option(metavar="TOP,LEFT,BOTTOM,RIGHT", help=_BOX_HELP)] = None,
    boxes: Annotated[Path | None, typer.Option(help="A JSON list of such boxes.", show_default=False)] = None,
    masks: Annotated[Path | None, typer.Option(help="For a model that starts from masks: a PNG of frame 0.")] = None,
    attention: Annotated[bool, typer.Option("--attention", help="Also write the corrector's attention.")] = False,
    capacity: Capacity = None,
    overrides: Overrides = None,
    precision: Precision = "float32",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Track a video's objects, and write an overlay video, masks and slots."""
    changes = parse_overrides(overrides, capacity)
    first_boxes = _parse_boxes(box, boxes)

    from statm_models.commands.segment import segment

    result = segment(
        checkpoint,
        video,
        out,
        boxes=first_boxes,
        masks=masks,
        attention=attention,
        device=device,
        precision=precision,
        overrides=changes,
    )
    if as_json:
        print_json(result)
    else:
        print(f"Wrote {result['frames']:,} frames with {result['slots']} slots to {result['folder']}")


def _parse_boxes(texts: list[str] | None, file: Path | None) -> list[list[float]] | None:
    """From --box or --boxes. `segment` checks their shape and range."""
    if texts and file:
        raise ValueError("give --box or --boxes, not both")
    try:
        if file:
            return json.loads(file.read_bytes())
        return [[float(number) for number in text.split(",")] for text in texts] if texts else None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file or '--box'}: not (top, left, bottom, right) as numbers ({error})") from None

"""`statm segment`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from statm_models.cli.options import Capacity, Device, Json, Overrides, Precision, parse_overrides, print_json

_BOX_HELP = "An object in the first frame, as fractions of its sides. May be repeated."


def segment(
    checkpoint: Annotated[Path, typer.Argument(help="A file, or a run's folder.")],
    video: Annotated[Path, typer.Argument(help="A video, a folder of frames or of videos, or an annotated data set.")],
    out: Annotated[Path | None, typer.Option(help="A new folder.", show_default="VIDEO-segmented")] = None,
    split: Annotated[str | None, typer.Option(help="Of a data set.", show_default="validation")] = None,
    box: Annotated[list[str] | None, typer.Option(metavar="TOP,LEFT,BOTTOM,RIGHT", help=_BOX_HELP)] = None,
    boxes: Annotated[Path | None, typer.Option(help="A JSON list of such boxes.", show_default=False)] = None,
    masks: Annotated[Path | None, typer.Option(help="In place of boxes: a PNG of the first frame's objects.")] = None,
    attention: Annotated[bool, typer.Option("--attention", help="Also write the corrector's attention.")] = False,
    capacity: Capacity = None,
    overrides: Overrides = None,
    precision: Precision = "float32",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Track the objects in videos, and write an overlay video, masks and slots."""
    changes = parse_overrides(overrides, capacity)
    first_boxes = _parse_boxes(box, boxes)

    from statm_models.commands.segment import segment

    result = segment(
        checkpoint,
        video,
        out,
        split=split,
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
        of_videos = f" of {len(result['videos']):,} videos" if "videos" in result else ""
        print(f"Wrote {result['frames']:,} frames{of_videos} with {result['slots']} slots to {result['folder']}")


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

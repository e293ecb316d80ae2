"""`statm segment`."""

import json
from pathlib import Path
from typing import Annotated, Any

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
    changes, hints = parse_overrides(overrides, capacity), _boxes(box, boxes)

    from statm_models.commands.segment import segment

    how: dict[str, Any] = {"masks": masks, "attention": attention, "device": device, "precision": precision}
    if clash := changes.keys() & {*how, "boxes", "checkpoint", "video", "out"}:
        raise ValueError(f"{min(clash)} is an option of this command, and not a setting of the model")
    result = segment(checkpoint, video, out, boxes=hints, **how, **changes)
    if as_json:
        print_json(result)
    else:
        print(f"Wrote {result['frames']:,} frames with {result['slots']} slots to {result['folder']}")


def _boxes(texts: list[str] | None, file: Path | None) -> Any:
    if texts and file:
        raise ValueError("give --box or --boxes, not both")
    try:
        return json.loads(file.read_bytes()) if file else [list(map(float, x.split(","))) for x in texts or []] or None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file or '--box'}: not (top, left, bottom, right) as numbers ({error})") from None

"""`statm discover`."""

from pathlib import Path
from typing import Annotated

import typer

from statm_models.cli.options import Device, Json, Overrides, Precision, parse_overrides, print_json

_SLOTS_HELP = "The most regions and objects to find, the background's included."
_BACKBONE_HELP = "A timm ViT's name or folder."


def discover(
    video: Annotated[Path, typer.Argument(help="A video, a folder of frames or of videos, or a data set.")],
    out: Annotated[Path | None, typer.Option(help="A new folder.", show_default="VIDEO-discovered")] = None,
    slots: Annotated[int | None, typer.Option(help=_SLOTS_HELP, show_default="7")] = None,
    backbone: Annotated[str | None, typer.Option(help=_BACKBONE_HELP, show_default="DINOv2 S/14")] = None,
    split: Annotated[str | None, typer.Option(help="Of a data set.", show_default="its validation split")] = None,
    attention: Annotated[bool, typer.Option("--attention", help="Also write the slots' attention.")] = False,
    overrides: Overrides = None,
    precision: Precision = "float32",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find and track the objects in your own video, with no checkpoint or labels."""
    changes = parse_overrides(overrides, slots=slots, backbone=backbone)
    count = {"slots": changes.pop("slots")} if "slots" in changes else {}

    from statm_models.commands.discover import discover

    result = discover(
        video, out, **count, split=split, attention=attention, device=device, precision=precision, overrides=changes
    )
    if as_json:
        print_json(result)
    else:
        print(f"Wrote {result['frames']:,} frames with {result['slots']} slots to {result['folder']}")

"""`statm predict`."""

from pathlib import Path
from typing import Annotated

import typer

from statm_models.cli.options import Device, Json, Precision, print_json


def predict(
    checkpoint: Annotated[Path, typer.Argument(help="Of a dynamics model: a file, or a run's folder.")],
    video: Annotated[Path, typer.Argument(help="A video, or a folder of frames.")],
    extractor: Annotated[Path, typer.Option(help="Its checkpoint, or the folder of slots that it wrote.")],
    out: Annotated[Path | None, typer.Option(help="A new MP4.", show_default="VIDEO-predicted.mp4")] = None,
    start: Annotated[int, typer.Option(help="The frame at which the burn-in begins.")] = 0,
    horizon: Annotated[int, typer.Option(help="Steps to predict.")] = 42,
    precision: Precision = "float32",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Predict how a video goes on, and write the prediction beside the true frames."""
    from statm_models.commands.predict import predict

    result = predict(
        checkpoint, video, out, extractor=extractor, start=start, horizon=horizon, device=device, precision=precision
    )
    if as_json:
        print_json(result)
    else:
        print(f"Wrote {result['burn_in']} observed and {horizon} predicted steps to {result['video']}")

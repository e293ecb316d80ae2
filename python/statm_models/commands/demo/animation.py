"""An animation of video beside masks."""

import io
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from statm_models.data.video_writer import OUTPUT_COMMENT
from statm_models.util.pictures import palette

_GAP = 4


def write_animation(path: Path, video: Tensor, labels: Tensor, seconds_per_frame: float) -> None:
    """Write a GIF with a row per clip: the video, its masks, and the two blended.

    Args:
        video: uint8 [B, T, 3, height, width].
        labels: each pixel's slot, [B, T, height, width].
    """
    areas = labels.flatten().bincount()
    colours = palette(len(areas), background=int(areas.argmax()))
    frames = []
    for pixels, slots in zip(video.movedim(2, 4).unbind(1), labels.unbind(1), strict=True):
        masks = colours[slots.long()]
        panels = torch.stack([pixels, masks, pixels // 2 + masks // 2], dim=2)
        framed = torch.nn.functional.pad(panels, (0, 0, 0, _GAP, 0, 0, 0, _GAP), value=255)
        picture = Image.fromarray(framed.flatten(2, 3).flatten(0, 1)[:-_GAP, :-_GAP].numpy())
        frames.append(picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE))
    # Encoded first, so that an interruption leaves an earlier file whole.
    encoded = io.BytesIO()
    frames[0].save(
        encoded,
        "GIF",
        save_all=True,
        append_images=frames[1:],
        duration=1000 * seconds_per_frame,
        loop=0,
        comment=OUTPUT_COMMENT,
    )
    path.write_bytes(encoded.getvalue())

"""`predict`: a video of predicted frames beside the true ones."""

import os
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from statm_kernels.toolkit import expect_choice
from statm_models.commands.load import load_kind
from statm_models.data.video import iter_frames, resize_frames
from statm_models.data.video_writer import video_writer
from statm_models.families.dynamics.evaluate import CLEVRER_HORIZON
from statm_models.families.dynamics.model import Dynamics
from statm_models.families.extractor.model import Extractor
from statm_models.metrics.frames import image_scores
from statm_models.util.devices import device_named, inference
from statm_models.util.files import atomic, existing, expect_free
from statm_models.util.pictures import palette

_PANEL_HEIGHT = 256
_SECONDS_PER_STEP = 0.08
# The bar that marks the burn-in.
_BAR_HEIGHT = 6
_BAR_COLOUR = (0, 200, 0)


def predict(
    checkpoint: str | os.PathLike[str],
    video: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    extractor: str | os.PathLike[str],
    start: int = 0,
    horizon: int = CLEVRER_HORIZON,
    device: str | None = None,
    precision: str = "float32",
) -> dict[str, Any]:
    """Write an MP4 whose panels are the video, the prediction and its masks. Returns a summary.

    The burn-in begins at frame `start`, and is marked by a green bar. Where the video ends, its panel turns black.

    Args:
        extractor: its checkpoint, or the folder of slots that the model was trained on.
    """
    expect_choice("start", start, range(10_000))
    expect_choice("horizon", horizon, range(1, 1001))
    target = device_named(device)
    path = Path(out or f"{existing(video).resolve().stem}-predicted.mp4")
    model = load_kind(checkpoint, Dynamics).to(target)
    tracker = load_kind(extractor, Extractor).to(target)
    model.expect_slots_of(tracker, extractor)
    if model.decoder is None:
        raise ValueError(f"{checkpoint}: has no decoder, so it cannot predict frames")
    expect_free(path)

    burn_in = model.config.capacity
    stride = model.config.stride
    size = tracker.config.size
    seen = start + stride * (burn_in - 1) + 1
    frames = []
    for frame in islice(iter_frames(video), seen + stride * horizon):
        frames.append(resize_frames(frame.pixels[None] / 255, size, size, antialias=False))
    if len(frames) < seen:
        raise ValueError(f"{video}: has {len(frames)} frames, and the burn-in from frame {start} needs {seen}")
    clip = torch.cat(frames).to(target)
    with inference(target, precision):
        observed = tracker.track(clip[None, :seen]).slots[:, start::stride]
        slots = torch.cat([observed, model.rollout(observed, horizon)], dim=1)
        masks, images = model.decode(slots[0])

    true = clip[start::stride]
    colours = palette(masks.shape[1], None).to(target) / 255
    shown = functional.pad(true, (0, 0) * 3 + (0, len(images) - len(true)))
    panels = torch.cat([shown, images.float().clamp(0, 1), colours[masks.argmax(dim=1)].movedim(3, 1)], dim=3)
    _, video_height, video_width = frame.pixels.shape
    width = round(_PANEL_HEIGHT * min(max(video_width / video_height, 0.25), 4))
    with atomic(path) as partial, video_writer(partial) as write:
        for step, panel in enumerate(panels.cpu()):
            pixels = (255 * resize_frames(panel[None], _PANEL_HEIGHT, 3 * width)[0]).round().byte()
            if step < burn_in:
                pixels[:, :_BAR_HEIGHT] = torch.tensor(_BAR_COLOUR)[:, None, None]
            write(pixels, step * _SECONDS_PER_STEP)
    psnr = image_scores(true, images[: len(true)])["psnr"][burn_in:].tolist()
    return {"video": str(path), "burn_in": burn_in, "horizon": horizon, "psnr_by_step": psnr}

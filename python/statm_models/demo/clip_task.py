"""The demo on the user's clip: fit its pixels with learned slots, then show how they divide it."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from statm_models.data.video import squeezed
from statm_models.demo.clip_frames import emphasize_hue, read_thinned
from statm_models.demo.result import Result
from statm_models.presets import create
from statm_models.savi.pixel_decoder import PixelDecoder
from statm_models.savi.sampled_loss import OPENING, POINTS, sampled_loss

# (until this share of the steps, windows, frames)
_STAGES = ((OPENING, 16, 1), (0.6, 8, 4), (1.0, 4, 8))
_SMALLEST_CROP = 0.8


class ClipTask:
    steps = 2200

    def __init__(self, path: Path, slots: int, device: str) -> None:
        self.clip = read_thinned(path)
        self.description = (
            f"{len(self.clip.video)} of the {self.clip.total_frames:,} frames of {path}, from pixels alone"
        )
        self.model = create("statm_savi_tiny", first_slots="learned", slots=slots, anchor=0.5).to(device)
        side = self.model.config.size * 3 // 2
        self.frames = emphasize_hue(squeezed(self.clip.video, side, side) / 255).to(device)

    def loss(self, progress: float) -> Tensor:
        _, windows, length = next(stage for stage in _STAGES if progress < stage[0])
        video = self._random_windows(windows, min(length, len(self.frames)))
        draws = torch.rand(*video.shape[:2], POINTS, 3).to(video.device)
        return sampled_loss(self.model.decoder, self.model.track(video).slots, video, None, draws, progress).mean()

    @torch.no_grad()
    def evaluate(self) -> Result:
        assert isinstance(self.model.decoder, PixelDecoder)
        size, (height, width) = self.model.config.size, self.clip.video.shape[2:]
        slots = self.model.track(squeezed(self.frames, size, size)[None]).slots
        # The decoder takes any position, so the masks have the animation's resolution and not the model's.
        points = torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)).to(slots.device)
        labels = torch.empty(len(self.frames), height * width, dtype=torch.uint8)
        for row, frame in zip(labels, slots.split(1, dim=1), strict=True):
            logits = [self.model.decoder.at(frame, part[None, None])[0, 0, :, 0] for part in points.split(2048)]
            row.copy_(torch.cat(logits, dim=1).max(dim=0).indices)
        summary = f"{len(labels.unique())} of {slots.shape[2]} slots are in use; with no true masks, there is no score"
        return Result(summary, self.clip.video[None], labels.view(1, -1, height, width), self.clip.seconds_per_frame)

    def _random_windows(self, count: int, length: int) -> Tensor:
        """Cropped at random, so that slots must follow what they see and cannot learn fixed regions."""
        starts = torch.randint(len(self.frames) - length + 1, (count, 1))
        windows = self.frames[starts + torch.arange(length)]
        extent = torch.empty(count, 2).uniform_(_SMALLEST_CROP, 1)
        centre = (1 - extent) * torch.empty(count, 2).uniform_(-1, 1)
        crops = torch.cat([extent.diag_embed(), centre[..., None]], dim=2).to(windows.device)
        size = self.model.config.size
        grid = functional.affine_grid(crops, [count, 3, size, size], align_corners=True)
        return functional.grid_sample(windows.flatten(1, 2), grid, align_corners=True).unflatten(1, (length, 3))

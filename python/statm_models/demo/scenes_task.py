"""The demo on built-in scenes: learn from pixels and first-frame boxes, then track objects in unseen scenes."""

import torch
from torch import Tensor

from statm_models.data.scenes import moving_shapes
from statm_models.demo.result import Result
from statm_models.metrics.ari import ari, fg_ari
from statm_models.presets import create
from statm_models.savi.sampled_loss import OPENING, POINTS, sampled_loss

# (until this share of the steps, clips, frames). Long clips teach recovery from occlusion.
_STAGES = ((OPENING, 16, 1), (0.6, 8, 6), (1.0, 4, 12))
_TEST_SEED, _TEST_CLIPS, _TEST_FRAMES = 0, 64, 12
_SHOWN_CLIPS, _ZOOM = 4, 3


class ScenesTask:
    steps = 1800
    description = "built-in scenes, from pixels and first-frame boxes"

    def __init__(self, device: str) -> None:
        self.device = device
        self.model = create("statm_savi_tiny").to(device)

    def loss(self, progress: float) -> Tensor:
        _, clips, frames = next(stage for stage in _STAGES if progress < stage[0])
        seed = int(torch.randint(_TEST_SEED + 1, 2**31, ()))
        scenes = moving_shapes(clips, frames, self.model.config.size, seed=seed, device=self.device)
        slots, draws = self.model.track(scenes.video, scenes.boxes).slots, torch.rand(clips, frames, POINTS, 3)
        return sampled_loss(
            self.model.decoder, slots, scenes.video, scenes.boxes, draws.to(self.device), progress
        ).mean()

    @torch.no_grad()
    def evaluate(self) -> Result:
        size = self.model.config.size
        scenes = moving_shapes(_TEST_CLIPS, _TEST_FRAMES, size, seed=_TEST_SEED, device=self.device)
        clips = zip(scenes.video.split(1), scenes.boxes.split(1), strict=True)
        labels = torch.cat([self.model(video, boxes).masks.max(dim=2).indices for video, boxes in clips])
        summary = (
            f"Video FG-ARI {fg_ari(scenes.labels, labels).mean():.3f}, ARI {ari(scenes.labels, labels).mean():.3f}\n"
            f"  {_TEST_CLIPS} unseen scenes of 3 to 5 objects, {size}x{size}, all {_TEST_FRAMES} frames pooled; "
            f"{scenes.boxes.shape[1] + 1} slots from first-frame boxes"
        )
        return Result(
            summary, _zoomed((255 * scenes.video[:_SHOWN_CLIPS]).byte()), _zoomed(labels[:_SHOWN_CLIPS]), 0.15
        )


def _zoomed(images: Tensor) -> Tensor:
    return images.repeat_interleave(_ZOOM, dim=-1).repeat_interleave(_ZOOM, dim=-2).cpu()

"""The demo on built-in scenes: track objects in unseen ones, and score that."""

import torch
from torch import Tensor

from statm_models.commands.demo.result import Result
from statm_models.data.scenes import moving_shapes
from statm_models.metrics.ari import ari, fg_ari
from statm_models.tracking.tracker import Tracker

# No training scene has this seed.
_TEST_SEED = 0
_TEST_CLIPS = 64
_TEST_FRAMES = 24
_SHOWN_CLIPS = 4
_ZOOM = 3


def score_scenes(model: Tracker, device: torch.device) -> Result:
    """The scores on unseen scenes, and the first few of them with their masks."""
    size = model.config.size
    scenes = moving_shapes(_TEST_CLIPS, _TEST_FRAMES, size, seed=_TEST_SEED, device=device)
    labels = model.labels(model.track(scenes.video, scenes.boxes))
    summary = (
        f"Video FG-ARI {fg_ari(scenes.labels, labels).mean():.3f}, ARI {ari(scenes.labels, labels).mean():.3f}\n"
        f"  {_TEST_CLIPS} unseen scenes of 3 to 5 objects, {size}x{size}, all {_TEST_FRAMES} frames pooled; "
        f"{scenes.boxes.shape[1] + 1} slots from first-frame boxes"
    )
    video = (255 * scenes.video[:_SHOWN_CLIPS]).byte()
    return Result(summary, _zoomed(video), _zoomed(labels[:_SHOWN_CLIPS]), seconds_per_frame=0.15)


def _zoomed(images: Tensor) -> Tensor:
    return images.repeat_interleave(_ZOOM, dim=-1).repeat_interleave(_ZOOM, dim=-2).cpu()

"""Training examples for trackers, and pictures of how they fare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from statm_models.data.clip import Clip, ResizeMode, Videos, random_crop
from statm_models.tracking.inputs import conditioning, conditioning_fields, expect_provided, model_inputs
from statm_models.tracking.tracker import Tracker, TrackerConfig, expect_pixel_range
from statm_models.training.task import Examples
from statm_models.util.pictures import filmstrip


@dataclass
class Windows(Examples[dict[str, Tensor]]):
    """An example is a window of a video's frames: one drawn anew in each pass, or else one of those `chosen`.

    The range of its pixels is checked here, on the host, so that a training step need not wait for that check.
    """

    videos: Videos
    config: TrackerConfig
    frames: int
    targets: Sequence[str] = ()
    crop: bool = False
    chosen: Sequence[tuple[int, int]] | None = None  # (video, first frame)
    augment: bool = False  # for real videos
    resize_mode: ResizeMode = field(default="bilinear", kw_only=True)

    def __post_init__(self) -> None:
        self.description = self.videos.description
        self.fingerprint = self.videos.fingerprint
        self.content = self.videos.content
        self._wanted = conditioning_fields(self.config) | (set(self.targets) - {"rgb"})
        expect_provided(self.videos, self._wanted)

    def __len__(self) -> int:
        return len(self.videos if self.chosen is None else self.chosen)

    def example(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        clip = self._read(index, rng)
        if self.crop:
            clip = clip.cropped(random_crop(clip.video.shape[2], clip.video.shape[3], rng))
        clip = clip.resized(self.config.size, self.resize_mode)
        expect_pixel_range(clip.video)
        return model_inputs(clip, self.config) | {name: clip.target(name) for name in self.targets}

    def _read(self, index: int, rng: np.random.Generator) -> Clip:
        if self.augment:
            return self.videos.read_augmented(index, self.frames, self._wanted, rng)
        starts = self.videos.starts(self.frames)
        if self.chosen is None:
            return self.videos.read(index, self.frames, self._wanted, starts[rng.integers(len(starts))])
        video, start = self.chosen[index]
        return self.videos.read(video, self.frames, self._wanted, start)


def pictures_of(model: Tracker, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A picture of the batch's first clip. Rows: the video, its masks, and each target above its reconstruction."""
    batch = {name: x[:1] for name, x in batch.items()}
    out = model(batch["video"], **conditioning(batch, model.config))
    rows = [batch["video"][0], out.masks[0].max(dim=1).indices]
    for name, decoded in out.targets.items():
        target = batch.get(name, batch["video"])
        rows += [x[0] / target.max().clamp(min=1) for x in (target, decoded)]
    return {"masks": filmstrip(*rows)}

"""Training SlotContrast."""

import os
from typing import NamedTuple

import torch
from torch import Tensor, distributed
from torch.utils.checkpoint import checkpoint

from statm_models.backbone.feature_cache import FeatureCache, FeatureWriter
from statm_models.data.sources import kind_of, training_videos
from statm_models.families.slotcontrast.clips import ClipBatch, Clips, SquareCrops
from statm_models.families.slotcontrast.config import SlotContrastConfig, SlotContrastSettings
from statm_models.families.slotcontrast.contrast import contrast_loss
from statm_models.families.slotcontrast.model import SlotContrast
from statm_models.tracking.evaluate import segmentation_metric
from statm_models.tracking.windows import Windows
from statm_models.training.task import Examples, Task, TaskContext
from statm_models.util.pictures import filmstrip
from statm_models.util.progress import log

# A GPU encodes at most so many clips in a call.
_CLIPS_PER_CALL = 16


class _Part(NamedTuple):
    """An accumulated part of the current batch."""

    features: Tensor
    counted: Tensor


class SlotContrastTask(Task[SlotContrast, SlotContrastConfig, SlotContrastSettings]):
    """Reconstruct the backbone's features, and tell each slot from the batch's others in the frame before."""

    def __init__(self, model: SlotContrast, settings: SlotContrastSettings, context: TaskContext) -> None:
        super().__init__(model, settings, context)
        self._earlier_parts: list[_Part] = []
        self._writer: FeatureWriter | None = None
        size = model.config.size
        windows: Examples[dict[str, Tensor]]
        cache = None
        if settings.crop:
            windows = SquareCrops(context.path, size, settings.frames)
        else:
            videos = training_videos(context.data, size, settings.frames, context.cache, mode=model.resize_mode)
            windows = Windows(videos, model.config, settings.frames, resize_mode=model.resize_mode)
            if settings.feature_cache_gb:
                cache = self._open_cache(clips=len(videos) * len(videos.starts(settings.frames)))
        self.examples = Clips(windows, settings.flip, cache)

    def _open_cache(self, clips: int) -> FeatureCache:
        settings = self.settings
        encoder = self.model.encoder
        device = self.context.device
        folder = self.context.cache / "features"
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        ranks = int(os.environ["WORLD_SIZE"]) if distributed.is_torchelastic_launched() else 1
        self._writer = FeatureWriter(folder, settings.feature_cache_gb * 1e9, writers=ranks)
        orientations = 2 if 0 < settings.flip < 1 else 1
        values = orientations * clips * settings.frames * encoder.side**2 * encoder.backbone.dim
        log.info(
            f"caching features in {folder}, up to feature_cache_gb={settings.feature_cache_gb:g}; "
            f"all of them take {4 * values / 1e9:,.2f} GB"
        )
        return FeatureCache(folder, f"{encoder.backbone.fingerprint} {settings.precision} {hardware}")

    @classmethod
    def defaults_for(
        cls, config: SlotContrastConfig, settings: SlotContrastSettings, context: TaskContext
    ) -> dict[str, object]:
        if kind_of(context.data) != "annotated" and settings.crop:
            raise ValueError(f"{context.data}: crop needs frames in the layout of DAVIS, YouTube-VOS or YouTube-VIS")
        return {}

    def to_device(self, batch: ClipBatch, device: torch.device) -> ClipBatch:
        tensors = {name: getattr(batch, name) for name in ("features", "video", "counted")}
        return batch._replace(**{name: x.to(device, non_blocking=True) for name, x in tensors.items() if x is not None})

    def loss(self, batch: ClipBatch, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        features = self._features(batch)
        slots = self._slots(features)
        losses = {"features": self.model.feature_loss(slots, features, batch.counted)}
        if not self.settings.contrast_weight:
            return losses["features"], losses
        losses["contrast"] = self._contrast(slots, _Part(features, batch.counted))
        return losses["features"] + self.settings.contrast_weight * losses["contrast"], losses

    def default_metric(self, data: str) -> str:
        return segmentation_metric(data)

    def pictures(self, batch: ClipBatch) -> dict[str, Tensor]:
        video = batch.first_video.to(self.context.device)
        return {"masks": filmstrip(video, self.model.labels(self.model.track(video[None]))[0])}

    def _slots(self, features: Tensor) -> Tensor:
        return self.model.track_features(features).slots

    def _features(self, batch: ClipBatch) -> Tensor:
        """Those of every clip, [B, T, P, F]. The ones that had to be computed go to the cache."""
        if self._writer is not None:
            self._writer.poll()
        if batch.video is None:
            assert batch.features is not None
            return batch.features
        encoded = self._encoded(batch.video, len(batch.is_cached))
        if self._writer is not None:
            self._writer.add(batch.entries, encoded)
        if batch.features is None:
            return encoded
        sources = {True: iter(batch.features), False: iter(encoded)}
        return torch.stack([next(sources[is_cached]) for is_cached in batch.is_cached])

    def _encoded(self, video: Tensor, batch_size: int) -> Tensor:
        backbone = self.model.encoder.backbone
        if video.is_cpu:
            return backbone(video).float()
        # A GPU's rounding depends on a call's shape, so that must not depend on how many clips were cached.
        per_call = max(count for count in range(1, _CLIPS_PER_CALL + 1) if batch_size % count == 0)
        parts = []
        for clips in video.split(per_call):
            padding = clips[:1].expand(per_call - len(clips), -1, -1, -1, -1)
            parts.append(backbone(torch.cat([clips, padding]))[: len(clips)])
        return torch.cat(parts).float()

    def _contrast(self, slots: Tensor, part: _Part) -> Tensor:
        """This part's term of the contrastive loss. The terms' mean is the loss of the whole batch, on all ranks.

        Negatives come from every part. So the last one carries it all, and tracks the earlier ones again, which is
        cheap beside decoding.
        """
        ranks = distributed.get_world_size() if distributed.is_initialized() else 1
        parts = self.settings.batch_size // (ranks * len(slots))
        if len(self._earlier_parts) + 1 < parts:
            self._earlier_parts.append(part)
            return slots.new_zeros((), dtype=torch.float32)
        earlier = self._earlier_parts
        self._earlier_parts = []
        slots = torch.cat([*(checkpoint(self._slots, each.features, use_reentrant=False) for each in earlier), slots])
        counted = torch.cat([each.counted for each in (*earlier, part)])
        if ranks > 1:
            slots = _from_all_ranks(slots)
            counted = _from_all_ranks(counted)
        loss = contrast_loss(slots, self.settings.temperature, counted)
        # A rank differentiates only its own slots, so the ranks' gradients should be added, and DDP averages them.
        return parts * (loss.detach() + ranks * (loss - loss.detach()))


def _from_all_ranks(own: Tensor) -> Tensor:
    """Every rank's tensor, joined along the first axis. Only this rank's own has a gradient."""
    gathered = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    distributed.all_gather(gathered, own.detach())
    gathered[distributed.get_rank()] = own
    return torch.cat(gathered)

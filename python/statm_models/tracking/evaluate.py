"""Scoring a tracker's segmentations, with the frames of each video or clip pooled."""

from functools import partial
from itertools import chain
from typing import NamedTuple

from torch import Tensor
from torch.utils.data import default_collate

from statm_kernels.toolkit import expect_choice
from statm_models.data.clevrer import Clevrer
from statm_models.data.clip import Videos
from statm_models.data.sources import data_set
from statm_models.metrics.ari import rand_index
from statm_models.metrics.iou import mean_iou
from statm_models.metrics.overlaps import overlaps
from statm_models.tracking.inputs import conditioning, conditioning_fields, model_inputs
from statm_models.tracking.tracker import Tracker, TrackerConfig
from statm_models.training.scoring import Batches, Scores, Session, defined_mean, map_batches

_Example = dict[str, Tensor]


class _ClipScores(NamedTuple):
    ari: float
    fg_ari: float
    miou: float


class _BatchScores(NamedTuple):
    clips: list[_ClipScores]
    slots: int
    has_memory: bool


def evaluate(
    model: Tracker, session: Session, *, split: str = "validation", frames: int | None = None, skip_first: bool = False
) -> Scores:
    """ARI, FG-ARI and mIoU over the first `frames` of each video, or all. `skip_first` leaves frame 0 unscored."""
    return score_segmentations(model, session, split, frames, skip_first, clip_frames=None)


def score_segmentations(
    model: Tracker, session: Session, split: str, frames: int | None, skip_first: bool, clip_frames: int | None
) -> Scores:
    """As `evaluate`, with the model started afresh every `clip_frames` frames. None is once for each video."""
    config = model.config
    videos = data_set(session.data, split, config.size)
    if isinstance(videos, Clevrer):
        raise ValueError(
            "CLEVRER's masks have no identities across frames, so only its own extractors are scored on it"
        )
    first = int(skip_first)
    frames = videos.frames if frames is None else frames
    expect_choice("frames", frames, range(1 + first, (videos.most_frames or videos.frames) + 1))
    clip_frames = frames if clip_frames is None else min(clip_frames, frames)
    divisors = [length for length in range(1 + first, frames + 1) if frames % length == 0]
    expect_choice("clip_frames", clip_frames, divisors)

    def score(batch: _Example, _: list[int]) -> _BatchScores:
        padded = not batch["counted"].all()
        batch = {name: x.to(session.device, non_blocking=True) for name, x in batch.items()}
        tracks = model.track(batch["video"], **conditioning(batch, config))
        predicted = model.labels(tracks)[:, first:]
        true = batch["labels"][:, first:]
        counted = batch["counted"][:, first:, None, None].expand_as(true) if padded else None
        # Which objects the model was conditioned on. Slot 0, like row 0 of a table, is the background.
        shown = ~tracks.state.absent[:, 1:].cpu().numpy() if config.conditioned else [None] * len(true)
        clips = [
            _ClipScores(ari=rand_index(table), fg_ari=rand_index(table[1:]), miou=mean_iou(table, objects))
            for table, objects in zip(overlaps(true, predicted, counted), shown, strict=True)
        ]
        return _BatchScores(clips, slots=tracks.slots.shape[2], has_memory=tracks.state.memory is not None)

    batch_size = session.batch_size or (32 if session.device.type == "cuda" else 4)
    read = partial(_clips_of_video, videos, config, frames, clip_frames)
    batches = Batches(range(len(videos)), read, _collate, batch_size)
    results = map_batches(score, batches, device=session.device, workers=session.workers)

    clips = [clip for result in results for clip in result.clips]
    metrics = {name: defined_mean(getattr(clip, name) for clip in clips) for name in _ClipScores._fields}
    clips_per_video = frames // clip_frames
    pooled = "each video" if clips_per_video == 1 else f"each of a video's {clips_per_video} clips, which start afresh"
    matching = "those with a hint, each against its own slot" if config.conditioned else "best matching"
    protocol = {
        "data": videos.description,
        "frames": f"{first + 1} to {clip_frames}, pooled in {pooled}",
        **model_protocol(config, results[-1].slots, results[-1].has_memory),
        "miou": f"objects only; {matching}",
    }
    return Scores({"videos": len(clips) // clips_per_video}, metrics, protocol)


def model_protocol(config: TrackerConfig, slots: int, has_memory: bool) -> dict[str, object]:
    """The settings of a tracker that its scores depend on."""
    return {
        "size": config.size,
        "first_slots": config.first_slots,
        "slots": slots,
        "capacity": (config.capacity or "unlimited") if has_memory else "no memory",
        "iterations": config.iterations,
    }


def _clips_of_video(videos: Videos, config: TrackerConfig, frames: int, clip_frames: int, index: int) -> list[_Example]:
    whole = videos.read(index, frames, conditioning_fields(config) | {"labels"}).resized(config.size)
    examples = []
    for start in range(0, frames, clip_frames):
        clip = whole.between(start, start + clip_frames)
        assert clip.labels is not None
        examples.append(model_inputs(clip, config) | {"labels": clip.labels})
    return examples


def _collate(clips_by_video: list[list[_Example]]) -> _Example:
    return default_collate(list(chain.from_iterable(clips_by_video)))

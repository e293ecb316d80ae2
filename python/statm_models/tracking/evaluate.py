"""Scoring a tracker's segmentations, with the frames of each video or clip pooled."""

from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from statm_kernels.toolkit import expect_choice
from statm_models.data.clevrer import Clevrer
from statm_models.data.clip import ResizeMode, Videos
from statm_models.data.sources import data_set, kind_of
from statm_models.metrics.overlaps import frame_overlaps
from statm_models.metrics.video_scores import VideoScorer, VideoScores
from statm_models.tracking.evaluate_annotated import score_annotated
from statm_models.tracking.inputs import conditioning, conditioning_fields, model_inputs
from statm_models.tracking.protocol import model_protocol
from statm_models.tracking.tracker import Tracker, TrackerConfig
from statm_models.training.scoring import Batches, Scores, Session, defined_mean, map_batches

_Example = dict[str, Tensor]


class _BatchScores(NamedTuple):
    clips: list[VideoScores]
    slots: int
    has_memory: bool


def evaluate(
    model: Tracker,
    session: Session,
    *,
    split: str | None = None,
    frames: int | None = None,
    skip_first: bool = False,
    central_square: bool = False,
) -> Scores:
    """ARI, FG-ARI, mIoU, mBO and per-frame FG-ARI.

    Args:
        split: None is the validation split.
        frames: score only the first so many of each video.
        skip_first: leave frame 0 unscored.
        central_square: on real videos, see and score only that, at the model's size, as SlotContrast's authors do.
    """
    return score_segmentations(
        model, session, split, frames, skip_first, clip_frames=None, central_square=central_square
    )


def score_segmentations(
    model: Tracker,
    session: Session,
    split: str | None,
    frames: int | None,
    skip_first: bool,
    clip_frames: int | None,
    central_square: bool = False,
) -> Scores:
    """As `evaluate`, with the model started afresh every `clip_frames` frames. None is once for each video."""
    if kind_of(session.data) == "annotated":
        return score_annotated(model, session, split, frames, skip_first, clip_frames, central_square)
    if central_square:
        raise ValueError("central_square applies only to the layouts of DAVIS, YouTube-VOS and YouTube-VIS")
    config = model.config
    videos = data_set(session.data, split or "validation", config.size)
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
            _clip_scores(true[clip], predicted[clip], None if counted is None else counted[clip], objects)
            for clip, objects in enumerate(shown)
        ]
        return _BatchScores(clips, slots=tracks.slots.shape[2], has_memory=tracks.state.memory is not None)

    batch_size = session.batch_size or (32 if session.device.type == "cuda" else 4)
    read = partial(_clips_of_video, videos, config, model.resize_mode, frames, clip_frames)
    batches = Batches(range(len(videos)), read, _collate, batch_size)
    results = map_batches(score, batches, device=session.device, workers=session.workers)

    clips = [clip for result in results for clip in result.clips]
    metrics = {name: defined_mean(getattr(clip, name) for clip in clips) for name in VideoScores._fields}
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


def _clip_scores(true: Tensor, predicted: Tensor, counted: Tensor | None, hinted: np.ndarray | None) -> VideoScores:
    scorer = VideoScorer()
    for table in frame_overlaps(true, predicted, counted):
        scorer.add_table(table)
    return scorer.scores(hinted)


def _clips_of_video(
    videos: Videos, config: TrackerConfig, resize_mode: ResizeMode, frames: int, clip_frames: int, index: int
) -> list[_Example]:
    whole = videos.read(index, frames, conditioning_fields(config) | {"labels"}).resized(config.size, resize_mode)
    examples = []
    for start in range(0, frames, clip_frames):
        clip = whole.between(start, start + clip_frames)
        assert clip.labels is not None
        examples.append(model_inputs(clip, config) | {"labels": clip.labels})
    return examples


def _collate(clips_by_video: list[list[_Example]]) -> _Example:
    return default_collate(list(chain.from_iterable(clips_by_video)))


def segmentation_metric(data: str) -> str:
    """The score that best tells models apart on `data`. Real videos often have one object, where FG-ARI cannot."""
    return "mbo" if kind_of(data) == "annotated" else "fg_ari"

"""Scoring a tracker on real videos of any length and size, a few frames at a time."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice, tee
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.toolkit import expect_choice
from statm_models.data.annotated.splits import annotated_split
from statm_models.data.annotated.video import AnnotatedVideo
from statm_models.data.labels import VOID
from statm_models.data.video import Frame
from statm_models.metrics.video_scores import VideoScorer, VideoScores
from statm_models.tracking.first_masks import Entrances, entrances, first_sights
from statm_models.tracking.outputs import expect_few_slots
from statm_models.tracking.protocol import model_protocol
from statm_models.tracking.streaming import enlarged_labels, track_frames
from statm_models.tracking.tracker import Tracker, Tracks
from statm_models.training.scoring import Scores, Session, defined_mean
from statm_models.util.devices import reseed
from statm_models.util.prefetch import read_ahead
from statm_models.util.progress import log, with_progress

_FRAMES_PER_READ = 4
_MAX_FRAMES = 2**31


class _LabelledFrame(NamedTuple):
    frame: Frame
    labels: Tensor | None  # None if it is not scored


class _Result(NamedTuple):
    scores: VideoScores
    slots: int
    has_memory: bool


@dataclass(frozen=True)
class _Clip:
    """The frames of a video that the model sees without starting afresh."""

    video: AnnotatedVideo
    frames: range
    scored: frozenset[int]
    square: int | None  # if only the central square counts, the side that it is scored at

    def labels(self, index: int) -> Tensor:
        labels = self.video.labels(index)
        assert labels is not None
        if self.square is None:
            return labels
        return functional.interpolate(_central_square(labels)[None, None], self.square, mode="nearest-exact")[0, 0]

    def read(self, start: int) -> list[_LabelledFrame]:
        """The next few frames from `start`."""
        stop = min(start + _FRAMES_PER_READ, self.frames.stop)
        read = []
        for index, frame in enumerate(self.video.iter_frames(start, stop), start):
            pixels = frame.pixels if self.square is None else _central_square(frame.pixels)
            read.append(_LabelledFrame(Frame(pixels, None), self.labels(index) if index in self.scored else None))
        return read


def score_annotated(
    model: Tracker,
    session: Session,
    split: str | None,
    frames: int | None,
    skip_first: bool,
    clip_frames: int | None,
    central_square: bool,
) -> Scores:
    """`score_segmentations` for the layouts of DAVIS, YouTube-VOS and YouTube-VIS."""
    config = model.config
    first = int(skip_first)
    for name, length in (("frames", frames), ("clip_frames", clip_frames)):
        expect_choice(name, _MAX_FRAMES if length is None else length, range(1 + first, _MAX_FRAMES + 1))
    description, videos = annotated_split(session.data, split)
    square = config.size if central_square else None
    clips = [clip for video in videos for clip in _clips(video, frames, clip_frames, first, square)]
    if not clips:
        raise ValueError(f"{description}: has no masks to score against; choose a split that has them")
    if config.conditioned and all(len(clip.video.annotated) == 1 for clip in clips):
        raise ValueError(f"{description}: has no masks but those that this model starts from; choose another split")
    scored_videos = {clip.video.name for clip in clips}
    if skipped := [video.name for video in videos if video.name not in scored_videos]:
        log.warning(f"left out {len(skipped):,} of {len(videos):,} videos, with no masks: {', '.join(skipped[:10])}")

    reads = [(clip, start) for clip in clips for start in clip.frames[::_FRAMES_PER_READ]]
    with closing(read_ahead(_Reads(reads), len(reads), session.workers, session.device)) as parts:
        labelled = chain.from_iterable(parts)
        results = [
            _score(model, clip, islice(labelled, len(clip.frames)), session.device)
            for clip in with_progress(clips, "Evaluating", len(clips))
        ]

    metrics = {name: defined_mean(getattr(each.scores, name) for each in results) for name in VideoScores._fields}
    span = f"{first + 1} to {frames or 'the last'}"
    pooled = "each video" if clip_frames is None else f"clips of up to {clip_frames} frames, which start afresh"
    region = f"the central square at {square}x{square}" if square else "whole frames at their own size"
    protocol = {
        "data": f"{description}, {len(videos):,} videos",
        "frames": f"the annotated ones from {span}, pooled in {pooled}",
        "pixels": f"{region}, less void ones; masks are enlarged bilinearly before the argmax",
        **model_protocol(config, max(each.slots for each in results), results[-1].has_memory),
        "miou": "objects only; best matching",
    }
    if config.conditioned:
        protocol["miou"] = "objects only; each against its own slot, which starts at its first annotated frame"
    counts = {
        "videos": len(scored_videos),
        "skipped": len(skipped),
        "scored_frames": sum(len(clip.scored) for clip in clips),
    }
    return Scores(counts, metrics, protocol)


@dataclass(frozen=True)
class _Reads:
    """Loader workers get a copy, so this is no closure."""

    reads: list[tuple[_Clip, int]]

    def __call__(self, number: int) -> list[_LabelledFrame]:
        clip, start = self.reads[number]
        return clip.read(start)


def _clips(
    video: AnnotatedVideo, frames: int | None, clip_frames: int | None, first: int, square: int | None
) -> Iterator[_Clip]:
    """The video's clips that have a frame to score. Each ends with its last such frame."""
    if video.first_masks_only:
        raise ValueError(
            f"video {video.name} has only each object's first mask, by its meta.json, so it cannot be scored; "
            "choose a split with all its masks, or write masks for the official server with statm segment"
        )
    seen = range(len(video.frames))[:frames]
    annotated = set(video.annotated)
    step = clip_frames or len(seen)
    for start in seen[::step]:
        if scored := annotated.intersection(seen[start + first : start + step]):
            yield _Clip(video, range(start, max(scored) + 1), frozenset(scored), square)


def _score(model: Tracker, clip: _Clip, labelled: Iterator[_LabelledFrame], device: torch.device) -> _Result:
    config = model.config
    objects, conditioning = _entrances(model, clip) if config.conditioned else Entrances([], {})
    slot_objects = torch.tensor(objects, dtype=torch.uint8, device=device)
    for_model, for_scores = tee(labelled)
    scorer = VideoScorer()
    reseed(0, device)  # so that a video's random first slots do not depend on the videos before it
    for chunk, tracks in track_frames(model, (each.frame for each in for_model), conditioning):
        expect_few_slots(tracks.slots.shape[2])
        true = {index: each.labels for index, each in enumerate(islice(for_scores, len(chunk)))}
        scored = {index: labels.to(device) for index, labels in true.items() if labels is not None}
        if not scored:
            continue
        masks = model.native_masks(_at_frames(tracks, list(scored)))[0]
        for labels, frame_masks in zip(scored.values(), masks, strict=True):
            predicted = enlarged_labels(frame_masks, *labels.shape)
            if config.conditioned:
                predicted = slot_objects[predicted.int()]
            scorer.add(labels, predicted, labels != VOID)
    hinted = np.ones(VOID, bool) if config.conditioned else None
    return _Result(scorer.scores(hinted), tracks.slots.shape[2], has_memory=tracks.state.memory is not None)


def _entrances(model: Tracker, clip: _Clip) -> Entrances:
    annotated = [index for index in clip.video.annotated if index in clip.frames]
    labelled_frames = ((index - clip.frames.start, clip.labels(index)) for index in annotated)
    return entrances(first_sights(labelled_frames, model.config.size), model.config)


def _at_frames(tracks: Tracks, frames: list[int]) -> Tracks:
    attention = None if tracks.attention is None else tracks.attention[:, frames]
    return tracks._replace(slots=tracks.slots[:, frames], predicted=tracks.predicted[:, frames], attention=attention)


def _central_square(image: Tensor) -> Tensor:
    height, width = image.shape[-2:]
    side = min(height, width)
    top = (height - side) // 2
    left = (width - side) // 2
    return image[..., top : top + side, left : left + side]

"""Scoring an extractor frame by frame, as CLEVRER is scored."""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.toolkit import expect_choice
from statm_models.data.clip import Clip, Videos
from statm_models.data.sources import data_set, kind_of
from statm_models.families.extractor.model import Extractor
from statm_models.metrics.frames import image_scores, mask_scores
from statm_models.tracking.evaluate import score_segmentations
from statm_models.tracking.protocol import model_protocol
from statm_models.training.scoring import Batches, Scores, Session, defined_mean, map_batches


class _VideoScores(NamedTuple):
    by_frame: dict[str, Tensor]
    has_memory: bool


def evaluate(model: Extractor, session: Session, *, split: str | None = None, frames: int | None = None) -> Scores:
    """The scores of the reconstructed frames and of the masks, over the first `frames` of each video, or all.

    On annotated real videos it is scored as every tracker is.
    """
    if kind_of(session.data) == "annotated":
        return score_segmentations(model, session, split, frames, skip_first=False, clip_frames=None)
    split = split or "validation"
    config = model.config
    videos = data_set(session.data, split, config.size)
    frames = videos.frames if frames is None else frames
    expect_choice("frames", frames, range(1, videos.frames + 1))

    def score(clip: Clip, _: list[int]) -> _VideoScores:
        assert clip.labels is not None
        video = clip.video.to(session.device)
        output = model(video[None])
        by_frame = image_scores(video, output.targets["rgb"][0]) | mask_scores(clip.labels, output.masks[0])
        return _VideoScores(by_frame, has_memory=output.state.memory is not None)

    # One video's frames are already a large batch for the decoder.
    read = partial(_read, videos, frames, config.size)
    batches = Batches(range(len(videos)), read, itemgetter(0), batch_size=1, skip_unreadable=videos.skips_unreadable)
    results = map_batches(score, batches, device=session.device, workers=session.workers)
    if not results:
        raise ValueError(f"{session.data}: no video of its {split} split could be read with its masks")

    metrics = {
        name: defined_mean(torch.cat([result.by_frame[name] for result in results]).tolist())
        for name in results[0].by_frame
    }
    protocol = {
        "data": videos.description,
        "frames": f"1 to {frames}, each scored alone",
        **model_protocol(config, config.slots, results[0].has_memory),
    }
    return Scores({"videos": len(results), "skipped": len(videos) - len(results)}, metrics, protocol)


def _read(videos: Videos, frames: int, size: int, index: int) -> Clip:
    return videos.read(index, frames, {"labels"}).resized(size)

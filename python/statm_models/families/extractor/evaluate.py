"""Scoring an extractor frame by frame, as CLEVRER is scored."""

from contextlib import closing
from functools import partial

import torch

from statm_kernels.toolkit import expect_choice
from statm_models.commands.evaluate import Scores, Session, defined_mean
from statm_models.data.clevrer import report_skipped
from statm_models.data.clip import Clip, Videos
from statm_models.data.sources import data_set
from statm_models.families.extractor.model import Extractor
from statm_models.metrics.frames import image_scores, mask_scores
from statm_models.tracking.evaluate import described
from statm_models.util.prefetch import read_ahead
from statm_models.util.progress import tracked


def evaluate(model: Extractor, session: Session, *, split: str = "validation", frames: int | None = None) -> Scores:
    videos, found = data_set(session.data, split, model.config.size), []
    frames = videos.frames if frames is None else frames
    expect_choice("frames", frames, range(1, videos.frames + 1))
    read = partial(_readable, videos, frames, model.config.size)
    with closing(read_ahead(read, len(videos), session.workers, session.device)) as clips:
        for clip in tracked(clips, "Evaluating", len(videos)):
            if isinstance(clip, str):
                report_skipped(ValueError(clip))
                continue
            assert clip.labels is not None
            video = clip.video.to(session.device)
            out = model(video[None])
            found.append(image_scores(video, out.targets["rgb"][0]) | mask_scores(clip.labels, out.masks[0]))
    if not found:
        raise ValueError(f"{session.data}: no video of its {split} split could be read with its masks")
    metrics = {name: defined_mean(torch.cat([each[name] for each in found]).tolist()) for name in found[0]}
    protocol = {"data": videos.description, "frames": f"1 to {frames}, each scored alone"}
    protocol |= described(model, model.config.slots, out.state.memory)
    return Scores({"videos": len(found), "skipped": len(videos) - len(found)}, metrics, protocol)


def _readable(videos: Videos, frames: int, size: int, index: int) -> Clip | str:
    try:
        return videos.read(index, frames, {"labels"}).resized(size)
    except ValueError as error:
        if not videos.skips_unreadable:
            raise
        return str(error)

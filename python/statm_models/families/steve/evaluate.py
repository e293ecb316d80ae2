"""Scoring STEVE's segmentations in short clips, as its authors do."""

from statm_models.data.sources import kind_of
from statm_models.families.steve.model import STEVE
from statm_models.tracking.evaluate import score_segmentations
from statm_models.training.scoring import Scores, Session


def evaluate(
    model: STEVE,
    session: Session,
    *,
    split: str | None = None,
    frames: int | None = None,
    skip_first: bool = False,
    clip_frames: int | None = None,
    central_square: bool = False,
) -> Scores:
    """A tracker's scores, with the model started afresh every `clip_frames` frames.

    None is the authors' 6; but annotated real videos are scored whole, as for every other tracker.
    """
    if clip_frames is None and kind_of(session.data) != "annotated":
        clip_frames = 6
    return score_segmentations(model, session, split, frames, skip_first, clip_frames, central_square)

"""Scoring STEVE's segmentations in short clips, as its authors do."""

from statm_models.families.steve.model import STEVE
from statm_models.tracking.evaluate import score_segmentations
from statm_models.training.scoring import Scores, Session


def evaluate(
    model: STEVE,
    session: Session,
    *,
    split: str = "validation",
    frames: int | None = None,
    skip_first: bool = False,
    clip_frames: int = 6,
) -> Scores:
    """ARI, FG-ARI and mIoU, with the model started afresh every `clip_frames` frames."""
    return score_segmentations(model, session, split, frames, skip_first, clip_frames)

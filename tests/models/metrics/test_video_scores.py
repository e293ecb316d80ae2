import math

import pytest
import torch

from statm_models import fg_ari, mbo
from statm_models.metrics.video_scores import VideoScorer
from tests.support.recorded import load_case


def test_recorded_scores_whole_and_frame_by_frame():
    case = load_case("slotcontrast", "scores")
    true, predicted = case.tensor("true"), case.tensor("predicted")
    case.assert_matches("mbo", mbo(true, predicted), 1e-12)
    case.assert_matches("fg_ari", fg_ari(true, predicted), 1e-12)
    scorers = [VideoScorer() for _ in true]
    for scorer, video, guess in zip(scorers, true, predicted, strict=True):
        for frame in zip(video, guess, strict=True):
            scorer.add(*frame)
    for name in ("mbo", "fg_ari"):
        scores = [getattr(scorer.scores(), name) for scorer in scorers]
        case.assert_matches(name, torch.tensor(scores, dtype=torch.float64), 1e-12)


def test_objects_may_share_a_slot_and_void_pixels_are_in_no_union():
    true, predicted = torch.tensor([[1, 2, 2, 0, 255], [0, 0, 0, 0, 255]]), torch.full((2, 5), 3)
    shared, empty = mbo(true, predicted, true != 255).tolist()
    assert shared == pytest.approx((1 / 4 + 2 / 4) / 2)
    assert math.isnan(empty)


def test_a_swap_costs_the_video_and_not_its_frames():
    scorer = VideoScorer()
    true = torch.tensor([[1, 1, 2, 2]])
    scorer.add(true, true)
    scorer.add(true, 3 - true)
    scores = scorer.scores()
    assert (scores.frame_fg_ari, scores.fg_ari) == (1, pytest.approx(-1 / 6))

import numpy as np
import pytest

from statm_models.metrics.recall import CONSTRAINTS, Graph, Recall
from tests.support.recorded import load_case


@pytest.mark.parametrize("protocol", ["predcls", "sgcls", "sgdet"])
def test_recall_is_the_authors(protocol):
    case, recall = load_case("stket", "evaluator"), Recall()
    for number in range(4):
        truth, predicted = (case.under(f"{side}/video{number}/") for side in ("truth", protocol))
        shared = ("boxes", "box_frame", "labels", "pairs")
        scores = predicted["scores"].copy()
        recall.add(
            Graph(*map(truth.get, (*shared, "targets"))),
            Graph(*map(predicted.get, (*shared, "scores", "object_scores"))),
        )
        assert np.array_equal(scores, predicted["scores"])
    assert recall.counts.tolist() == case.arrays["truth/counts"].tolist()
    for index, constraint in enumerate(CONSTRAINTS):
        recorded, summary = case.under(f"{protocol}/{constraint}/"), recall.summary()
        assert recall.hits[index].tolist() == recorded["hits"].tolist()
        assert recall.by_frame[index] == pytest.approx(recorded["frame_recall"], abs=1e-6)
        for name, key in (("R", "recall"), ("mR", "mean_recall")):
            assert [summary[f"{constraint}/{name}@{k}"] for k in (10, 20, 50, 100)] == pytest.approx(
                recorded[key], abs=1e-6
            )

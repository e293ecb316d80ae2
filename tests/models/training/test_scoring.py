"""The loop that runs a model over a split in batches."""

import pytest
import torch

from statm_models.data.clevrer import SkippedVideoWarning
from statm_models.training.scoring import Batches, map_batches

CPU = torch.device("cpu")


def square_unless_2_to_4(index):
    if 2 <= index <= 4:
        raise ValueError(f"video {index} is damaged")
    return index**2


@pytest.mark.parametrize("workers", [0, 1])
def test_unreadable_examples_are_reported_and_the_rest_come_in_order(workers):
    batches = Batches(range(7), square_unless_2_to_4, list, batch_size=2, skip_unreadable=True)
    unreadable = []
    with pytest.warns(SkippedVideoWarning, match="is damaged") as reports:
        results = map_batches(
            lambda batch, indices: (indices, batch),
            batches,
            device=CPU,
            workers=workers,
            on_unreadable=unreadable.append,
        )
    assert results == [([0, 1], [0, 1]), ([5], [25]), ([6], [36])]
    assert unreadable == [[2, 3], [4]]
    assert sum(report.category is SkippedVideoWarning for report in reports) == 3


def test_an_unreadable_example_is_otherwise_an_error():
    batches = Batches(range(7), square_unless_2_to_4, list, batch_size=2)
    with pytest.raises(ValueError, match="video 2 is damaged"):
        map_batches(lambda batch, _: batch, batches, device=CPU, workers=0)

import pytest
import torch

from tests.support.recorded import CLEVRER, load_case


def test_the_clips_and_their_masks():
    pytest.importorskip("safetensors")
    from statm_models.data.clevrer import _runs, entrances, part_of, true_ids
    from statm_models.families.dynamics.clips import valid_starts

    case = load_case("slotformer", "clips")
    train = [[number, start] for number in (0, 1) for start in valid_starts(entrances(CLEVRER, number), 128, 16, 6, 2)]
    assert train == case.arrays["out/train_clips"].tolist()
    assert [[10_000, valid_starts(entrances(CLEVRER, 10_000), 128, 48, 6, 2)[0]]] == case.arrays[
        "out/eval_clips"
    ].tolist()
    assert torch.equal(true_ids(part_of(CLEVRER, "proposal", 10_000), 7, 95, 64)[::2], case.tensor("out/eval_ids"))
    assert _runs("5220003") == [5, 2, 2, 2, 2, 2, 5]

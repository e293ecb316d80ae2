import pytest
import torch

pytest.importorskip("lightning")
from statm_models.training.order import Order
from statm_models.training.task import Examples

pytestmark = pytest.mark.usefixtures("_one_thread")


class Numbers(Examples):
    def __len__(self):
        return 10

    def example(self, index, rng):
        return index, rng.integers(2**40)


def test_ranks_and_parts_take_each_example_once_an_epoch():
    def read(**options):
        order = Order(Numbers(), seed=3, batch_size=6, **options)
        return [torch.stack(order.batch(part), 1) for part in range((5 - order.first_step) * order.accumulate)]

    whole = torch.cat(read())
    assert whole[:, 0].view(3, 10).sort().values.tolist() == [list(range(10))] * 3
    assert len({tuple(epoch) for epoch in whole[:, 0].view(3, 10).tolist()}) == 3
    assert len(whole[:, 1].unique()) == 30
    ranks = [read(first_step=2, accumulate=2, rank=rank, ranks=3) for rank in range(3)]
    assert torch.equal(torch.cat([part for parts in zip(*ranks, strict=True) for part in parts]), whole[12:])

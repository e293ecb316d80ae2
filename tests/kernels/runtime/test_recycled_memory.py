"""A large gradient's memory is used again only once nothing can see it."""

import pytest
import torch

from statm_kernels import time_space_attention, use_backend
from statm_kernels.diagnostics.machine import peak_bytes
from statm_kernels.ops.time_space.op import OP
from statm_kernels.runtime import recycled_memory

pytestmark = pytest.mark.skipif(not recycled_memory.AVAILABLE, reason="needs Linux's madvise")


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(OP, "min_recycled_bytes", 4096)
    monkeypatch.setattr(recycled_memory, "LARGE_BYTES", 4096)
    monkeypatch.setattr(recycled_memory, "_KEPT_BYTES", 30_000)
    monkeypatch.setattr(recycled_memory, "_idle", [])


def ring_grads(seed, frames=19):
    torch.manual_seed(seed)
    q = torch.randn(2, 5, 3, 8)
    keys, values = (torch.randn(2, frames, 5, 3, 8, requires_grad=True) for _ in range(2))
    time_space_attention(q, keys, values, q, q, q, count=torch.tensor([seed + 1, frames])).square().sum().backward()
    return keys.grad, values.grad


def test_a_view_keeps_its_memory_and_a_freed_block_is_filled_whole():
    kept = ring_grads(seed=12)[0][1]
    before = kept.clone()
    (freed,) = recycled_memory._idle
    again = ring_grads(seed=1)
    assert not recycled_memory._idle
    assert torch.equal(kept, before)
    with use_backend("reference"):
        torch.testing.assert_close(again, ring_grads(seed=1))
    del again
    assert any(block is freed for block in recycled_memory._idle)


def test_idle_memory_does_not_pile_up():
    for frames in range(20, 30):
        ring_grads(seed=0, frames=frames)
    largest = 2 * 29 * 5 * 3 * 8 * 4
    assert 2 * largest <= sum(map(len, recycled_memory._idle)) <= 30_000 + 2 * largest


@pytest.mark.private_api
def test_the_profiler_still_counts_the_gradients():
    ring_bytes = ring_grads(seed=0)[0].nbytes
    assert peak_bytes(lambda: ring_grads(seed=0), torch.device("cpu")) > 4 * ring_bytes

"""Reading ahead in workers."""

import multiprocessing
import os
import shutil
import sys
from dataclasses import dataclass

import pytest
import torch

pytest.importorskip("rich")
from statm_models.util.prefetch import read_ahead

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and measures /dev/shm"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create"),
]

CPU = torch.device("cpu")


@dataclass
class Batch:
    data: torch.Tensor
    process: int
    parent: int


def read(index):
    return Batch(torch.full((1000,), index, dtype=torch.uint8), os.getpid(), os.getppid())


@pytest.mark.parametrize(("free_bytes", "workers"), [(10**6, 3), (6000, 2), (3000, 0)])
def test_workers_are_bounded_by_shared_memory(free_bytes, workers, monkeypatch, caplog):
    usage = shutil.disk_usage("/dev/shm")._replace(free=free_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    batches = list(read_ahead(read, 7, 3, CPU))
    assert [int(batch.data[0]) for batch in batches] == list(range(7))
    assert len({batch.process for batch in batches} - {os.getpid()}) == workers
    assert ("--shm-size" in caplog.text) == (workers < 3)


def test_full_shared_memory_is_named(monkeypatch):
    def full(tensor):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    with pytest.raises(OSError, match="shared memory is full"):
        list(read_ahead(read, 3, 1, CPU))


def test_no_fork_server_stands_between_us_and_the_workers():
    default = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        _, batch = read_ahead(read, 2, 1, CPU)
    finally:
        multiprocessing.set_start_method(default, force=True)
    assert batch.parent == os.getpid()

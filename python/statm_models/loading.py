"""Reading ahead in worker processes."""

import os
import signal
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def default_workers(device: torch.device, ranks: int = 1) -> int:
    """Beside a model on the CPU, workers would only take its cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores // ranks, 16) if device.type == "cuda" else 0


def read_ahead(
    read: Callable[[int], Any], count: int, workers: int, device: torch.device
) -> Generator[Any, None, None]:
    """`read(0)`, `read(1)` and so on. Close the generator to end its workers."""
    pinned, own_stream = device.type == "cuda", torch.Generator()
    options: dict[str, Any] = {"collate_fn": _unchanged, "worker_init_fn": _ignore_stops, "generator": own_stream}
    items = iter(DataLoader(_Items(read, count), None, num_workers=min(workers, count), pin_memory=pinned, **options))
    try:
        for item in items:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        del items  # ends the workers, which a traceback would otherwise keep alive


class _Items(Dataset):
    def __init__(self, read: Callable[[int], Any], count: int) -> None:
        self._read, self._count = read, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        try:
            return self._read(index)
        except (ValueError, OSError) as error:  # as a value, since the loader would put a traceback in its message
            return error


def _unchanged(item: Any) -> Any:
    return item


def _ignore_stops(worker: int) -> None:
    """Schedulers and Ctrl-C signal every process. Workers must last until the main one has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

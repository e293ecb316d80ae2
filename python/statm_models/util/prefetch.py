"""Reading ahead in worker processes."""

import io
import os
import pickle
import shutil
import signal
import sys
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from statm_models.util.progress import log

Item = TypeVar("Item")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
MAX_PREFETCH_BYTES = 4 * 2**30
# Not forkserver, Python 3.14's default: a signal to the process group kills that server, and the workers with it.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_MORE_SHARED_MEMORY = "enlarge /dev/shm (Docker's --shm-size)"


def default_workers(device: torch.device, ranks: int = 1) -> int:
    """How many loader processes each of `ranks` gets. None for a model on the CPU, whose cores they would take."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores // ranks, 16) if device.type == "cuda" else 0


def read_ahead(
    read: Callable[[int], Item], count: int, workers: int, device: torch.device
) -> Generator[Item, None, None]:
    """`read(0)`, `read(1)` and so on, up to `count`. Close the generator to end its workers.

    Workers hand tensors over in shared memory. The first item is read here, and its size sets how many are read ahead.
    """
    if count == 0:
        return
    first = read(0)
    workers, prefetch_factor = _within_budget(first, min(workers, count - 1))
    items = iter(
        DataLoader(
            _Items(read, range(1, count)),
            batch_size=None,
            num_workers=workers,
            prefetch_factor=prefetch_factor,
            multiprocessing_context=_START_METHOD if workers else None,
            pin_memory=device.type == "cuda",
            collate_fn=_unchanged,
            worker_init_fn=_ignore_stops,
            generator=torch.Generator(),  # leaves the global random stream alone
        )
    )
    try:
        yield first
        del first
        for item in items:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        del items  # ends the workers, which a traceback would otherwise keep alive


def _within_budget(item: object, workers: int) -> tuple[int, int | None]:
    """How many of the workers to start, and how many items like this one each may read ahead."""
    if workers == 0:
        return 0, None
    size = sum(tensor.untyped_storage().nbytes() for tensor in _tensors_in(item))
    budget = MAX_PREFETCH_BYTES
    if sys.platform == "linux":
        # Half, as items differ in size. The node's ranks share it.
        free = shutil.disk_usage("/dev/shm").free
        budget = min(budget, free // (2 * int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    ahead = max(budget // max(size, 1) - 1, 0)  # one more is in use
    if ahead < workers:
        remedy = f"; for more, {_MORE_SHARED_MEMORY}" if budget < MAX_PREFETCH_BYTES else ""
        log.warning(
            f"loading with {ahead} of {workers} workers, as a batch takes {size / 1e6:,.0f} MB "
            f"of the {budget / 1e6:,.0f} MB of shared memory that they may use{remedy}"
        )
        workers = ahead
    prefetch_factor = min(ahead // workers, 2) if workers else None
    return workers, prefetch_factor


def _tensors_in(item: object) -> list[Tensor]:
    """Those that pickling would send, in containers of any type."""
    found: list[Tensor] = []

    class Finder(pickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            if not isinstance(obj, Tensor):
                return None
            found.append(obj)
            return len(found)

    Finder(io.BytesIO()).dump(item)
    return found


class _Items(Dataset[Item | Exception], Generic[Item]):
    """An error comes as a value, since the loader would put a traceback in its message."""

    def __init__(self, read: Callable[[int], Item], indices: range) -> None:
        self._read = read
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Item | Exception:
        try:
            item = self._read(self._indices[index])
        except (ValueError, OSError) as error:
            return error
        if get_worker_info() is not None:
            # Left to the queue's thread, a failure would drop the item, and the loader would wait for ever.
            try:
                for tensor in _tensors_in(item):
                    tensor.share_memory_()
            except RuntimeError as error:
                return OSError(f"shared memory is full; use fewer --workers, or {_MORE_SHARED_MEMORY} ({error})")
        return item


def _unchanged(item: Item) -> Item:
    return item


def _ignore_stops(worker: int) -> None:
    """Schedulers and Ctrl-C signal every process. Workers must last until the main one has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

"""Processes that compile at once, so that they can then be timed one after another."""

import math
import multiprocessing
import os
import queue
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")
_GPU_BYTES_PER_WORKER = 5 << 30


def gpu_worker_count(device: torch.device) -> int:
    """As many as the cores and the GPU's free memory allow."""
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(1, min(os.cpu_count() or 1, free_bytes // _GPU_BYTES_PER_WORKER))


class _Outcome(NamedTuple):
    worker: int | None  # None if time ran out
    warm_process: ProcessPoolExecutor | None = None  # None if the call did not succeed


class Workers:
    """`count` processes, each of which first calls `configure`. All calls are pickled. It is a context manager."""

    def __init__(self, count: int, configure: Callable[[], object]) -> None:
        self._start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), configure)
        self._processes = [self._start() for _ in range(count)]

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *error: object) -> None:
        with ThreadPoolExecutor(len(self._processes)) as threads:  # a process takes seconds to end
            for process in self._processes:
                threads.submit(process.shutdown, cancel_futures=True)

    def call(self, worker: int, call: Callable[[], T], deadline: float = math.inf) -> T:
        """Run `call` on that worker, and wait for it. Past `deadline`, a `time.time()`, it raises `TimeoutError`."""
        process = self._processes[worker]
        try:
            pid = process.submit(os.getpid).result()
            future = process.submit(call)
            if deadline < math.inf and not wait([future], deadline - time.time()).done:
                os.kill(pid, signal.SIGTERM)
                raise TimeoutError
            return future.result()
        except Exception:
            # A crash, or an error of CUDA's, would spoil every later call in that process.
            process.shutdown()
            self._processes[worker] = self._start()
            raise

    def warm_up(self, calls: Sequence[Callable[[], object]], deadline: float = math.inf) -> list[int | None]:
        """Run each call on whichever worker is free, and ignore its errors.

        Returns the worker of each call, or None for a call that had not finished by `deadline`.
        """
        outcomes = self._spread(calls, deadline)
        # What a replaced process had compiled is still on disk, so another loads it in a fraction of the time.
        lost = [index for index, outcome in enumerate(outcomes) if self._is_lost(outcome)]
        for index, outcome in zip(lost, self._spread([calls[index] for index in lost], math.inf), strict=True):
            outcomes[index] = outcome
        return [outcome.worker for outcome in outcomes]

    def _is_lost(self, outcome: _Outcome) -> bool:
        return outcome.warm_process is not None and outcome.warm_process not in self._processes

    def _spread(self, calls: Sequence[Callable[[], object]], deadline: float) -> list[_Outcome]:
        idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for worker in range(len(self._processes)):
            idle.put(worker)

        def on_a_free_worker(call: Callable[[], object]) -> _Outcome:
            if time.time() > deadline:
                return _Outcome(worker=None)
            worker = idle.get()
            try:
                self.call(worker, call, deadline)
                return _Outcome(worker, self._processes[worker])
            except TimeoutError:
                return _Outcome(worker=None)
            except Exception:  # such as for memory, which the call will have to itself later
                return _Outcome(worker)
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(len(self._processes))
        try:
            return list(threads.map(on_a_free_worker, calls))
        finally:
            threads.shutdown(cancel_futures=True)

"""Processes that compile at once, so that they can then be timed one after another."""

import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

T = TypeVar("T")
_GPU_BYTES_PER_WORKER = 5 << 30


def gpu_worker_count(device: torch.device) -> int:
    """As many as the cores and the GPU's free memory allow."""
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(1, min(os.cpu_count() or 1, free_bytes // _GPU_BYTES_PER_WORKER))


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

    def call(self, worker: int, call: Callable[[], T]) -> T:
        """Run `call` on that worker, and wait for it."""
        try:
            return self._processes[worker].submit(call).result()
        except TimeoutError:
            raise
        except Exception:
            # A crash, or an error of CUDA's, would spoil every later call in that process.
            self._processes[worker].shutdown()
            self._processes[worker] = self._start()
            raise

    def warm_up(self, calls: Sequence[Callable[[], object]], deadline: float) -> list[int | None]:
        """Run each call on whichever worker is free, and ignore its errors.

        Returns the worker of each call, or None for a call that had not finished by `deadline`, a `time.time()`.
        """
        idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for worker in range(len(self._processes)):
            idle.put(worker)

        def on_a_free_worker(call: Callable[[], object]) -> int | None:
            worker = idle.get()
            try:
                self.call(worker, partial(_call_until, deadline, call))
            except TimeoutError:
                return None
            except Exception:  # such as for memory, which the call will have to itself later
                pass
            finally:
                idle.put(worker)
            return worker

        threads = ThreadPoolExecutor(len(self._processes))
        try:
            return list(threads.map(on_a_free_worker, calls))
        finally:
            threads.shutdown(cancel_futures=True)


def _call_until(deadline: float, call: Callable[[], object]) -> None:
    """Compiling one model can take minutes, so it is interrupted."""
    seconds = min(deadline - time.time(), threading.TIMEOUT_MAX)
    if seconds <= 0:
        raise TimeoutError
    # The compiler catches and wraps every exception but an interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    alarm = threading.Timer(seconds, signal.raise_signal, [signal.SIGINT])
    alarm.start()
    try:
        call()
    except KeyboardInterrupt:
        raise TimeoutError from None
    finally:
        alarm.cancel()

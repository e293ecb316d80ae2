"""Checks each compiled kernel against the reference, on the user's GPU, before it first sees the user's tensors.

The assembler and the GPU can be wrong in ways that no test on another machine shows. So:

1. Before a call, an op or the fused block asks for the `Check` of a `SmallCase`: that call, made small.
2. The check rehearses the case, launching nothing, to learn which binaries it takes.
3. Unless `verdicts` knows them, it runs them, and compares with the reference.
4. `Launch` loads no binary that has not passed. One that a case does not take by itself, such as that for misaligned
   tensors, is put in its relative's place in another run of the case.

A check has a thread of its own, which none of the caller's modes reach: autograd's, autocast, tracers and hooks.
"""

import functools
import importlib
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from statm_kernels.runtime import compat, paths, tuning, verdicts
from statm_kernels.runtime.small_case import Results, SmallCase, disagreement, to_cpu

if TYPE_CHECKING:
    from statm_kernels.runtime.triton_launch import Variant


class KernelRefusedError(RuntimeError):
    """A kernel was not launched, because it has failed its check or cannot have one now."""


@dataclass
class Trial:
    """One run of a small case. `Launch` notes here which binaries it takes."""

    is_rehearsal: bool  # nothing is launched
    stand_in: "Variant | None"  # is launched in place of its better aligned relatives
    thread: int = field(default_factory=threading.get_ident)
    fingerprints: "dict[Variant, str]" = field(default_factory=dict)


# The one that is running. Only launches from its thread belong to it.
trial: Trial | None = None
_one_at_a_time = threading.RLock()
# Both by the GPU's index, and then by a variant or by `Variant.family`.
_passed: "set[tuple[int, Variant]]" = set()
_checks_by_family: "defaultdict[tuple[int, Variant], list[Check]]" = defaultdict(list)


class Check:
    """The check of one small case on one GPU. While `passed` is False, callers call `require` before each launch."""

    def __init__(self, case: SmallCase, device: torch.device) -> None:
        self.passed = not _runs_binaries(device)
        self._case = case
        self._device = device
        self._refusal: str | None = None

    def require(self) -> None:
        """Run the check if it has not been run. Raises `KernelRefusedError` unless the kernels may be used."""
        if current_trial() is not None:  # this call is itself being checked
            return
        with _one_at_a_time:
            if not self.passed and self._refusal is None:
                self._refusal = self._run(stand_in=None)
                self.passed = self._refusal is None
        if self._refusal is not None:
            raise KernelRefusedError(self._refusal)

    def try_with(self, stand_in: "Variant") -> None:
        """Check one more binary on this case. If it fails, so do from now on all checks that take a relative of it."""
        refusal = self._run(stand_in)
        if refusal is None:
            return
        for check in _checks_by_family[self._device.index, stand_in.family]:
            check.refuse(refusal)
        raise KernelRefusedError(refusal)

    def refuse(self, reason: str) -> None:
        """Have `require` raise from now on."""
        self._refusal = reason
        self.passed = False

    def _run(self, stand_in: "Variant | None") -> str | None:
        """Why the kernels must not be used, if they fail."""
        name = f"{self._case.name} in {str(self._case.dtype).removeprefix('torch.')}"
        if torch.cuda.is_current_stream_capturing():
            # A check allocates and waits for the GPU, which would end the capture. This is no verdict, so none is kept.
            raise KernelRefusedError(
                f"the kernels of {name} cannot be checked during a CUDA graph's capture; make the call once before it"
            )
        with paths.unrecorded(), ThreadPoolExecutor(1, thread_name_prefix="statm-check") as thread:
            failure = thread.submit(self._judge, stand_in).result()
        if failure is None:
            return None
        gpu_model = torch.cuda.get_device_name(self._device)
        return f"the compiled kernels of {name} failed their check against the reference on the {gpu_model}: {failure}"

    def _judge(self, stand_in: "Variant | None") -> str | None:
        gpu = self._device.index
        # Autograd's own thread may be the one that is waiting for this check.
        with torch.cuda.device(gpu), torch.autograd.set_multithreading_enabled(False):
            _, binaries = self._on_kernels(Trial(is_rehearsal=True, stand_in=stand_in))
            if stand_in is None:
                for family in {variant.family for variant in binaries}:
                    _checks_by_family[gpu, family].append(self)
            fingerprints = set(binaries.values())
            failure = verdicts.known_failure(fingerprints)
            if failure is None and not verdicts.have_passed(self._case.name, fingerprints):
                tf32 = compat.matmul_uses_tf32()
                results, binaries = self._on_kernels(Trial(is_rehearsal=False, stand_in=stand_in))
                failure = disagreement(self._case, to_cpu(results), tf32 or compat.matmul_uses_tf32())
                verdicts.record(self._case.name, set(binaries.values()), failure)
        if failure is None:
            _passed.update((gpu, variant) for variant in binaries)
        return failure

    def _on_kernels(self, new_trial: Trial) -> "tuple[Results, dict[Variant, str]]":
        global trial
        trial = new_trial
        try:
            return self._case.on_kernels(self._device), new_trial.fingerprints
        finally:
            trial = None


def check_for(case: SmallCase, device: torch.device) -> Check:
    """The check that all calls with this small case share, under the current TF32 setting."""
    return _shared_check(case, device, compat.matmul_uses_tf32())


def current_trial() -> Trial | None:
    """The trial that this thread is running, if any."""
    running = trial
    return running if running is not None and running.thread == threading.get_ident() else None


def expect_passed(gpu: int, variant: "Variant") -> None:
    """Check this binary if it has not been. Raises `KernelRefusedError` unless it passes."""
    if (gpu, variant) in _passed:
        return
    with _one_at_a_time:
        checks = _checks_by_family[gpu, variant.family]
        if checks and (gpu, variant) not in _passed:
            checks[-1].try_with(variant)
    if (gpu, variant) not in _passed:
        kernel = f"{variant.kernel.__module__}.{variant.kernel.__name__}"
        raise KernelRefusedError(f"no small case checks {kernel} with {variant.settings}")


@functools.lru_cache(1024)
def _shared_check(case: SmallCase, device: torch.device, tf32: bool) -> Check:
    return Check(case, device)


def _runs_binaries(device: torch.device) -> bool:
    """Triton's interpreter compiles nothing."""
    return device.type == "cuda" and not importlib.import_module("triton").knobs.runtime.interpret


tuning.on_change(_shared_check.cache_clear)

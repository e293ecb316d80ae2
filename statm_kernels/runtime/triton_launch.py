"""Compiles and launches Triton kernels.

Triton's own launcher inspects every argument on every call, which takes longer than these kernels run, and it compiles
again when an integer becomes 1 or a multiple of 16. Here only a kernel's settings and the alignment of its data choose
a binary, which `first_use.py` checks before it is used. That is fastest with private names of Triton, so an untested
version compiles and launches by Triton's public calls.
"""

import math
import numbers
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget

from statm_kernels.runtime import compat, first_use, verdicts
from statm_kernels.runtime.layout_cache import Tensors

# Each kernel has a frozen dataclass of its own; `Launch` says which fields it reads.
Settings = Any

INTERPRETED = triton.knobs.runtime.interpret
# Three TF32 matmuls make one of float32 accuracy. It is how torch's own fused attention multiplies float32.
FULL_PRECISION = "tf32x3"
OPERAND_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

_LAUNCHES_DIRECTLY = compat.can_launch_directly()
# On Hopper and Blackwell, Triton miscompiles some kernels that have several warpgroup matmuls, depending on their
# shapes (triton-lang/triton issues 10486, 10821 and 11366). So every GPU gets Ampere's instruction.
_WARPGROUP_SWITCHES = ("DISABLE_MMA_V3", "DISABLE_MMA_V5")
_VECTOR_BYTES = 16
# Triton's public compiler knows one alignment: an address or integer is a multiple of this, or of nothing.
_PUBLIC_DIVISOR = 16
_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.bool: "*i1",
}

# Guards the environment, `binaries`, and the interpreter, which keeps its state in globals.
_lock = threading.RLock()


def padded(size: int) -> int:
    """Round up to a power of two, at least 16, as `tl.dot` requires."""
    return max(16, triton.next_power_of_2(size))


@contextmanager
def _without_warpgroup_matmuls() -> Iterator[None]:
    """Triton reads these switches from the environment. No other variable is touched: other threads may read it."""
    with _lock:
        previous = {name: os.environ.get(name) for name in _WARPGROUP_SWITCHES}
        os.environ.update(dict.fromkeys(_WARPGROUP_SWITCHES, "1"))
        try:
            yield
        finally:
            for name, value in previous.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


class _Constants:
    """Settings whose fields are constexprs. Triton 3.6 takes no bare integer in a shape."""

    def __init__(self, settings: Settings) -> None:
        self.__dict__ = {name: tl.constexpr(value) for name, value in vars(settings).items()}

    # Triton's caches are keyed on these three.
    def __repr__(self) -> str:
        return "_".join(f"{name}_{constant.value}" for name, constant in vars(self).items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constants) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def _compiler_options(settings: Settings) -> dict[str, int | None]:
    return {
        "num_warps": settings.warps,
        "num_stages": 1,  # loops that gain from pipelining ask for it themselves
        "maxnreg": getattr(settings, "registers", None),
        "enable_fp_fusion": getattr(settings, "fuses", True),
    }


@dataclass(frozen=True)
class Variant:
    """All that decides a binary.

    A kernel's parameters are its pointers, then tuples of strides, then scalars, then one constexpr, its settings.
    """

    kernel: triton.JITFunction
    pointers: tuple[torch.dtype, ...]
    stride_counts: tuple[int, ...]
    scalars: tuple[type, ...]
    settings: Settings
    alignment: int  # in elements, of floating-point pointers and of strides
    is_direct: bool = True  # compiled and launched by Triton's private names

    @property
    def family(self) -> "Variant":
        """What it shares with its relatives: the binaries that one `Launch` may take from call to call."""
        settings = replace(self.settings, precision="") if hasattr(self.settings, "precision") else self.settings
        return replace(self, settings=settings, alignment=1, is_direct=True)

    def compile(self, target: GPUTarget | None = None) -> "triton.compiler.CompiledKernel":
        """The binary for `target`, by default the current GPU."""
        if target is None and not self.is_direct:
            return self._compile_publicly()
        types: list[object] = [_POINTER_TYPES[dtype] for dtype in self.pointers]
        types += [("i64",) * count for count in self.stride_counts]
        types += ["fp32" if kind is float else "i32" for kind in self.scalars]
        names = self.kernel.arg_names
        source = compat.triton_source(
            self.kernel,
            signature=dict(zip(names, [*types, "constexpr"], strict=True)),
            constexprs={names[-1]: _Constants(self.settings)},
            divisors=self._divisors(),
        )
        with _without_warpgroup_matmuls():
            return triton.compile(source, target=target, options=_compiler_options(self.settings))

    def _compile_publicly(self) -> "triton.compiler.CompiledKernel":
        """Triton specialises on the arguments that it is shown. These have only what all of this variant's have."""
        is_aligned = self.alignment == _PUBLIC_DIVISOR
        pairs = [torch.empty(2, dtype=dtype, device="cpu") for dtype in self.pointers]
        pointers = [pair if is_aligned and pair.is_floating_point() else pair[1:] for pair in pairs]
        stride = 2**32 if is_aligned else 2**32 + 1  # an int64
        strides = [(stride,) * count for count in self.stride_counts]
        scalars = [kind(3) for kind in self.scalars]
        arguments = (*pointers, *strides, *scalars, _Constants(self.settings))
        with _without_warpgroup_matmuls():
            return self.kernel.warmup(*arguments, grid=(1,), **_compiler_options(self.settings))

    def _divisors(self) -> dict[tuple[int, ...], int]:
        """What the compiler may assume to divide each address and stride, so that it can vectorise."""
        divisors: dict[tuple[int, ...], int] = {
            (index,): min(self.alignment * dtype.itemsize, _VECTOR_BYTES)
            for index, dtype in enumerate(self.pointers)
            if dtype.is_floating_point
        }
        for index, count in enumerate(self.stride_counts, start=len(self.pointers)):
            divisors |= {(index, axis): self.alignment for axis in range(count)}
        return divisors

    def resources(self, target: GPUTarget) -> dict[str, int]:
        """Bytes of shared memory, registers used and spilled, and warpgroup matmuls. It needs no GPU."""
        binary = self.compile(target)
        cubin = binary.metadata_group[f"{binary.name}.cubin"]
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        registers, stack_bytes = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
        return {
            "shared": binary.metadata.shared,
            "registers": int(registers),
            "spilled": int(stack_bytes) // 4,
            "warpgroup": binary.asm["ptx"].count("wgmma"),
        }


# One loaded binary for each GPU and variant, for the life of the process: captured CUDA graphs point into them.
binaries: dict[tuple[int, Variant], "triton.compiler.CompiledKernel"] = {}


class _Ready(NamedTuple):
    """A loaded binary, with all its arguments but the stream and the addresses."""

    run: Callable[..., None]
    gpu: int
    handles: tuple[object, ...]
    constants: tuple[object, ...]


class Launch:
    """A kernel with everything fixed but the addresses of its tensors.

    Args:
        programs: the size of its one-dimensional grid.
        pointers: the dtype of each tensor. A tensor may be None at launch if the settings keep the kernel off it.
        strides: tuples of strides, in elements.
        scalars: integers, which the kernel gets as int32, and floats, which it gets as float32.
        settings: the kernel's constexpr, a frozen dataclass with at least `warps`, `width` (of a row) and, if it has
            matmuls, `precision`. `registers` caps a thread's registers, and `fuses=False` forbids fused multiply-adds.
    """

    def __init__(
        self,
        kernel: triton.JITFunction,
        programs: int,
        pointers: Sequence[torch.dtype],
        strides: Sequence[tuple[int, ...]],
        scalars: Sequence[int | float],
        settings: Settings,
    ) -> None:
        self._kernel = kernel
        self._programs = programs
        self._pointers = tuple(pointers)
        self._strides = tuple(strides)
        # Python's own types, since a scalar's type picks the binary, and NumPy's numbers are common in configs.
        self._scalars = tuple(int(x) if isinstance(x, numbers.Integral) else float(x) for x in scalars)
        self._settings = settings
        vector_elements = _VECTOR_BYTES // min(dtype.itemsize for dtype in pointers if dtype.is_floating_point)
        self._divisor = math.gcd(_PUBLIC_DIVISOR, settings.width, *(stride for row in strides for stride in row))
        self._alignment = math.gcd(vector_elements, self._divisor)
        self._follows_tf32 = pointers[0] == torch.float32 and hasattr(settings, "precision")
        self._ready: dict[tuple[int, bool], _Ready] = {}

    def variant(self, tf32: bool = False, alignment: int = _VECTOR_BYTES) -> Variant:
        """What is compiled when torch allows TF32 or not, for addresses that are multiples of `alignment` elements."""
        if _LAUNCHES_DIRECTLY:
            alignment = min(alignment, self._alignment)
        elif min(alignment, self._divisor) < _PUBLIC_DIVISOR:
            alignment = 1
        return Variant(
            kernel=self._kernel,
            pointers=self._pointers,
            stride_counts=tuple(map(len, self._strides)),
            scalars=tuple(map(type, self._scalars)),
            settings=replace(self._settings, precision="tf32") if tf32 and self._follows_tf32 else self._settings,
            alignment=alignment,
            is_direct=_LAUNCHES_DIRECTLY,
        )

    def __call__(self, tensors: Tensors) -> None:
        """Run on the current stream of the current device, which must be that of the tensors.

        Raises `KernelRefusedError`, and launches nothing, unless the binary has passed its check.
        """
        if not self._programs:
            return
        if INTERPRETED:
            return self._interpret(tensors)
        tf32 = self._follows_tf32 and compat.matmul_uses_tf32()
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        fully_aligned = math.gcd(_VECTOR_BYTES, *addresses) == _VECTOR_BYTES
        alignment = _VECTOR_BYTES if fully_aligned else self._alignment_of(addresses)
        if first_use.trial is not None and (trial := first_use.current_trial()):
            return self._run_in_trial(trial, self.variant(tf32, alignment), tensors, addresses)
        run, gpu, handles, constants = self._ready.get((alignment, tf32)) or self._load_checked(alignment, tf32)
        run(self._programs, 1, 1, compat.current_cuda_stream(gpu), *handles, *addresses, *constants)

    def _alignment_of(self, addresses: list[int]) -> int:
        """In elements."""
        misaligned = (
            address // dtype.itemsize
            for address, dtype in zip(addresses, self._pointers, strict=True)
            if dtype.is_floating_point and address % _VECTOR_BYTES
        )
        return math.gcd(_VECTOR_BYTES, *misaligned)

    def _load_checked(self, alignment: int, tf32: bool) -> _Ready:
        variant = self.variant(tf32, alignment)
        first_use.expect_passed(torch.cuda.current_device(), variant)
        ready = self._ready[alignment, tf32] = self._load(variant)
        return ready

    def _run_in_trial(self, trial: first_use.Trial, variant: Variant, tensors: Tensors, addresses: list[int]) -> None:
        stand_in = trial.stand_in
        if stand_in and stand_in == replace(variant, alignment=min(variant.alignment, stand_in.alignment)):
            variant = stand_in
        run, gpu, handles, constants = self._load(variant)
        if variant not in trial.fingerprints:
            code = binaries[gpu, variant].asm
            trial.fingerprints[variant] = verdicts.fingerprint(code["cubin"], code["ptx"], torch.cuda.get_device_name())
        if not trial.is_rehearsal:
            run(self._programs, 1, 1, compat.current_cuda_stream(gpu), *handles, *addresses, *constants)
        elif torch.is_anomaly_enabled():  # it would raise on a NaN in a buffer that nothing has written
            for x in tensors:
                if x is not None and x.is_floating_point():
                    x.data.zero_()

    def _load(self, variant: Variant) -> _Ready:
        gpu = torch.cuda.current_device()
        with _lock:
            binary = binaries[gpu, variant] if (gpu, variant) in binaries else variant.compile()
            loaded = compat.load_kernel(binary) if variant.is_direct else _load_publicly(binary)
            # Only now, since a binary whose load has failed, say for lack of memory, stays unusable.
            binaries[gpu, variant] = binary
        return _Ready(loaded.run, gpu, loaded.handles, constants=(*self._strides, *self._scalars, variant.settings))

    def _interpret(self, tensors: Tensors) -> None:
        with _lock:
            self._kernel[(self._programs,)](*self._filled(tensors), *self._strides, *self._scalars, self._settings)

    def _filled(self, tensors: Tensors) -> list[Tensor]:
        """`tensors`, with a dummy of the right dtype for each None."""
        pairs = zip(tensors, self._pointers, strict=True)
        return [torch.empty(1, dtype=dtype, device="cpu") if x is None else x.detach() for x, dtype in pairs]


def _load_publicly(binary: "triton.compiler.CompiledKernel") -> compat.LoadedKernel:
    """As `compat.load_kernel`, through the launcher that indexing a binary by a grid gives."""
    binary[1, 1, 1]  # this loads it

    def run(x: int, y: int, z: int, stream: int, *arguments: object) -> None:
        binary[x, y, z](*arguments, stream=stream)

    return compat.LoadedKernel(run, handles=())

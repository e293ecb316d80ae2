"""Compiles and launches Triton kernels.

Triton's own launcher inspects every argument on every call, which takes longer than these kernels run, and it compiles
again when an integer becomes 1 or a multiple of 16. Here only a kernel's settings and the alignment of its data choose
a binary. That takes private names of Triton, so an untested version gets Triton's own launcher.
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

from statm_kernels.runtime import compat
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
_MAX_INT32 = 2**31 - 1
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

    def compile(self, target: GPUTarget | None = None) -> "triton.compiler.CompiledKernel":
        """The binary for `target`, by default the current GPU."""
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
        self._alignment = math.gcd(vector_elements, settings.width, *(stride for row in strides for stride in row))
        self._follows_tf32 = pointers[0] == torch.float32 and hasattr(settings, "precision")
        self._ready: dict[tuple[int, bool], _Ready] = {}

    def variant(self, tf32: bool = False, alignment: int = _VECTOR_BYTES) -> Variant:
        """What is compiled when torch allows TF32 or not, for addresses that are multiples of `alignment` elements."""
        return Variant(
            kernel=self._kernel,
            pointers=self._pointers,
            stride_counts=tuple(map(len, self._strides)),
            scalars=tuple(map(type, self._scalars)),
            settings=replace(self._settings, precision="tf32") if tf32 and self._follows_tf32 else self._settings,
            alignment=min(alignment, self._alignment),
        )

    def __call__(self, tensors: Tensors) -> None:
        """Run on the current stream of the current device, which must be that of the tensors."""
        if not self._programs:
            return
        if INTERPRETED:
            return self._interpret(tensors)
        tf32 = self._follows_tf32 and compat.matmul_uses_tf32()
        if not _LAUNCHES_DIRECTLY:
            return self._launch_through_triton(tensors, tf32)
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        fully_aligned = math.gcd(_VECTOR_BYTES, *addresses) == _VECTOR_BYTES
        alignment = _VECTOR_BYTES if fully_aligned else self._alignment_of(addresses)
        run, gpu, handles, constants = self._ready.get((alignment, tf32)) or self._load(alignment, tf32)
        run(self._programs, 1, 1, compat.current_cuda_stream(gpu), *handles, *addresses, *constants)

    def _alignment_of(self, addresses: list[int]) -> int:
        """In elements."""
        misaligned = (
            address // dtype.itemsize
            for address, dtype in zip(addresses, self._pointers, strict=True)
            if dtype.is_floating_point and address % _VECTOR_BYTES
        )
        return math.gcd(_VECTOR_BYTES, *misaligned)

    def _load(self, alignment: int, tf32: bool) -> _Ready:
        gpu = torch.cuda.current_device()
        variant = self.variant(tf32, alignment)
        with _lock:
            binary = binaries[gpu, variant] if (gpu, variant) in binaries else variant.compile()
            loaded = compat.load_kernel(binary)
            # Only now, since a binary whose load has failed, say for lack of memory, stays unusable.
            binaries[gpu, variant] = binary
        ready = _Ready(loaded.run, gpu, loaded.handles, constants=(*self._strides, *self._scalars, variant.settings))
        self._ready[alignment, tf32] = ready
        return ready

    def _launch_through_triton(self, tensors: Tensors, tf32: bool) -> None:
        # Triton's launcher passes small strides as int32, in which an offset into so large a tensor would overflow.
        if any(x is not None and _last_offset(x) > _MAX_INT32 for x in tensors):
            raise NotImplementedError(
                "Triton's own launcher, which is in use, cannot run these kernels on tensors of over 2**31 elements; "
                'split the batch, or call this under use_backend("reference")'
            )
        settings = self.variant(tf32).settings
        arguments = (*self._filled(tensors, "cuda"), *self._strides, *self._scalars, _Constants(settings))
        with _without_warpgroup_matmuls():  # any launch may compile
            self._kernel[(self._programs,)](*arguments, **_compiler_options(settings))

    def _interpret(self, tensors: Tensors) -> None:
        with _lock:
            self._kernel[(self._programs,)](
                *self._filled(tensors, "cpu"), *self._strides, *self._scalars, self._settings
            )

    def _filled(self, tensors: Tensors, device: str) -> list[Tensor]:
        """`tensors`, with a dummy of the right dtype for each None."""
        pairs = zip(tensors, self._pointers, strict=True)
        return [torch.empty(1, dtype=dtype, device=device) if x is None else x.detach() for x, dtype in pairs]


def _last_offset(x: Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))

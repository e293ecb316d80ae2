"""Compiles and launches Triton kernels.

Triton's own launcher inspects every argument on every call, which takes longer than these kernels run, and it compiles
again when an integer becomes 1 or a multiple of 16. Here only a kernel's settings and the alignment of its data choose
a binary.
"""

import math
import os
import re
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from statm_kernels.runtime.layout_cache import Tensors

INTERPRETED = triton.knobs.runtime.interpret
# Three TF32 products make one of float32 accuracy. It is how torch's own fused attention multiplies float32.
FULL_PRECISION = "tf32x3"
OPERAND_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
# On Hopper and Blackwell, Triton miscompiles some kernels that have several warpgroup products, depending on their
# shapes (triton-lang/triton issues 10486, 10821 and 11366). So every card gets Ampere's instruction.
_WARP_LEVEL_PRODUCTS = {"DISABLE_MMA_V3": "1", "DISABLE_MMA_V5": "1"}
_VECTOR_BYTES = 16
_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.bool: "*i1",
}


def padded(size: int) -> int:
    """To what a matrix product takes."""
    return max(16, triton.next_power_of_2(size))


class _Constants:
    """Settings whose fields are constexprs. Triton 3.6 takes no bare integer in a shape."""

    def __init__(self, settings: Any) -> None:
        self.__dict__ = {name: tl.constexpr(value) for name, value in vars(settings).items()}

    def __repr__(self) -> str:  # Triton's cache is keyed on this
        return "_".join(f"{name}_{constant.value}" for name, constant in vars(self).items())


@dataclass(frozen=True)
class Variant:
    """All that decides a binary.

    A kernel's parameters are its pointers, then tuples of strides, then scalars, then one constexpr, its settings.
    """

    kernel: Any
    pointers: tuple[torch.dtype, ...]
    stride_counts: tuple[int, ...]
    scalars: tuple[type, ...]
    settings: Any
    alignment: int  # in elements, of floating-point pointers and of strides

    def compile(self, target: GPUTarget | None = None) -> Any:
        kinds: list[Any] = [_POINTERS[dtype] for dtype in self.pointers]
        kinds += [("i64",) * count for count in self.stride_counts]
        kinds += ["fp32" if kind is float else "i32" for kind in self.scalars]
        names = self.kernel.arg_names
        divisors: dict[tuple[int, ...], int] = {
            (index,): min(self.alignment * dtype.itemsize, _VECTOR_BYTES)
            for index, dtype in enumerate(self.pointers)
            if dtype.is_floating_point
        }
        for index, count in enumerate(self.stride_counts, start=len(self.pointers)):
            divisors |= {(index, axis): self.alignment for axis in range(count)}
        source = ASTSource(
            self.kernel,
            signature=dict(zip(names, [*kinds, "constexpr"], strict=True)),
            constexprs={names[-1]: _Constants(self.settings)},
            attrs={path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()},
        )
        # Loops that gain from pipelining ask for it themselves.
        options = {
            "num_warps": self.settings.warps,
            "num_stages": 1,
            "maxnreg": getattr(self.settings, "registers", None),
            "enable_fp_fusion": getattr(self.settings, "fuses", True),
        }
        with patch.dict(os.environ, _WARP_LEVEL_PRODUCTS):
            return triton.compile(source, target=target, options=options)

    def resources(self, target: GPUTarget) -> dict[str, int]:
        """Bytes of shared memory, registers used and spilled, and warpgroup products. It needs no card."""
        binary = self.compile(target)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.metadata_group[f"{binary.name}.cubin"]]
        registers, stack = map(
            int, re.findall(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))[0]
        )
        return {
            "shared": binary.metadata.shared,
            "registers": registers,
            "spilled": stack // 4,
            "warpgroup": binary.asm["ptx"].count("wgmma"),
        }


# One binary per card and variant, for the life of the process: captured CUDA graphs point into them.
binaries: dict[tuple[int, Variant], Any] = {}
_compiling = threading.Lock()


class Launch:
    """A kernel with everything fixed but the addresses of its tensors.

    Args:
        pointers: the dtype of each tensor. A tensor may be None at launch if the settings keep the kernel off it.
        settings: the kernel's constexpr, a frozen dataclass with at least `warps`, `width` (of a row) and, if it has
            matrix products, `precision`.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        pointers: Sequence[torch.dtype],
        strides: Sequence[tuple[int, ...]],
        scalars: Sequence[int | float],
        settings: Any,
    ) -> None:
        self._kernel, self._programs, self._pointers, self._settings = kernel, programs, tuple(pointers), settings
        self._strides, self._scalars = tuple(strides), tuple(scalars)
        widest = _VECTOR_BYTES // min(dtype.itemsize for dtype in pointers if dtype.is_floating_point)
        self._alignment = math.gcd(widest, settings.width, *(stride for row in strides for stride in row))
        self._follows_tf32 = pointers[0] == torch.float32 and hasattr(settings, "precision")
        self._ready: dict[tuple[int, bool], tuple] = {}

    def variant(self, tf32: bool = False, alignment: int = _VECTOR_BYTES) -> Variant:
        settings = replace(self._settings, precision="tf32") if tf32 and self._follows_tf32 else self._settings
        stride_counts, scalars = tuple(map(len, self._strides)), tuple(map(type, self._scalars))
        return Variant(self._kernel, self._pointers, stride_counts, scalars, settings, min(alignment, self._alignment))

    def __call__(self, tensors: Tensors) -> None:
        """Run on the current stream of the current device, which must be that of the tensors."""
        if not self._programs:
            return
        if INTERPRETED:
            return self._interpret(tensors)
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        tf32 = self._follows_tf32 and torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
        alignment = _VECTOR_BYTES if math.gcd(_VECTOR_BYTES, *addresses) == _VECTOR_BYTES else self._align(addresses)
        run, card, handles, constants = self._ready.get((alignment, tf32)) or self._load(alignment, tf32)
        run(self._programs, 1, 1, torch._C._cuda_getCurrentRawStream(card), *handles, *addresses, *constants)

    def _align(self, addresses: list[int]) -> int:
        pairs = zip(addresses, self._pointers, strict=True)
        return math.gcd(
            _VECTOR_BYTES,
            *(at // dtype.itemsize for at, dtype in pairs if dtype.is_floating_point and at % _VECTOR_BYTES),
        )

    def _load(self, alignment: int, tf32: bool) -> tuple:
        card, variant = torch.cuda.current_device(), self.variant(tf32, alignment)
        with _compiling:
            if (card, variant) not in binaries:
                binaries[card, variant] = variant.compile()
            binary = binaries[card, variant]
            run = binary.run  # loads the binary, which sets `function`
        handles = (binary.function, binary.packed_metadata, None, None, None)
        self._ready[alignment, tf32] = (run, card, handles, (*self._strides, *self._scalars, variant.settings))
        return self._ready[alignment, tf32]

    def _interpret(self, tensors: Tensors) -> None:
        pairs = zip(tensors, self._pointers, strict=True)
        pointers = [torch.empty(1, dtype=dtype) if x is None else x.detach() for x, dtype in pairs]
        with _compiling:  # the interpreter keeps its state in globals
            self._kernel[(self._programs,)](*pointers, *self._strides, *self._scalars, self.variant().settings)

"""What `cpp_backend` and `triton_backend` each provide. Their kernels write into tensors that the caller allocates."""

import importlib
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

from torch import Tensor

from statm_kernels.ops.block.problem import Problem
from statm_kernels.runtime.layout_cache import Tensors


class Ring(NamedTuple):
    """The tensors of a `RingMemory`. All are None if there is no ring yet."""

    keys: Tensor | None = None  # [B, L, N, H, E]
    values: Tensor | None = None
    counts: Tensor | None = None  # [B], the frames ever written


class RingGrads(NamedTuple):
    """The gradients of a ring. None stands for zeros."""

    keys: Tensor | None = None
    values: Tensor | None = None


class Attended(NamedTuple):
    """The outputs of the two attentions, or their gradients: [rows, H E] each."""

    space: Tensor
    time: Tensor


class RolloutKernel(Protocol):
    """The whole block for inference: observe some frames, then predict some steps, each from the one before."""

    def __call__(self, clip: Tensor, ring: Tensors, slot_mask: Tensor | None, weights: Tensors, out: Tensor) -> None:
        """Write the predictions to `out`, and update `ring`, which is keys, values and counts, in place.

        For more than one step, the ring must start empty.
        """


class StepKernels(Protocol):
    """A training step's attention. `packed` is the input projection's output, [B N, 6 H E]."""

    def forward(
        self, packed: Tensor, old: Ring, slot_mask: Tensor | None, new: Ring, attended: Attended
    ) -> Tensor | None:
        """Write `old` plus this frame's key and value to `new`, and attend. Returns what `backward` needs, if any."""

    def backward(
        self,
        packed: Tensor,
        new: Ring,
        slot_mask: Tensor | None,
        saved: Tensor | None,
        grad_attended: Attended,
        grad_new: RingGrads,
        grad_packed: Tensor,
        grad_old: RingGrads,
    ) -> None:
        """Write `grad_packed` and `grad_old`, which is as long as the new ring."""


class NormKernels(Protocol):
    """The kernels of `ResidualNorm`, which lists their tensors."""

    @property
    def parts(self) -> int:
        """The number of partial sums that `backward` writes for each parameter's gradient."""

    def forward(self, tensors: Tensors) -> None:
        """Write the output."""

    def backward(self, tensors: Tensors) -> None:
        """Write the inputs' gradients, and the partial sums."""


class Backend(Protocol):
    """A backend's module."""

    Rollout: Callable[[Problem, tuple[int, ...], int, int, int], RolloutKernel]  # clip strides, frames, steps, length
    Step: Callable[[Problem, int, int], StepKernels]  # the lengths of the old ring and the new
    Norm: Callable[[Problem, int, bool], NormKernels]  # rows, and whether there are two branches

    def fuses_inference(self, problem: Problem, /) -> bool:
        """Whether `Rollout` should take this problem."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
        """`x @ weight.T + bias`, and then the ReLU if asked."""

    def input_grad(self, grad_output: Tensor, weight: Tensor, /, accumulate_into: Tensor | None = None) -> Tensor:
        """`grad_output @ weight`, added in place to `accumulate_into` if there is one."""

    def weight_grad(self, grad_output: Tensor, x: Tensor, /) -> Tensor:
        """`grad_output.T @ x`, in float32."""


def load_backend(name: str) -> Backend:
    """Import the "cpp" or the "triton" backend. It waits until now, as a machine may lack the other."""
    return cast(Backend, importlib.import_module(f"statm_kernels.ops.block.{name}_backend"))

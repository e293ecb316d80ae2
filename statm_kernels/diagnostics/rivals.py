"""Time-space attention as a user could write it in PyTorch, to measure the kernels against.

The rivals get the layout that suits them, heads first with each slot's frames side by side: q, k and v are
[B, H, N, E], and the ring is [B, H, N, L, E]. They also get a full ring, and so need no mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from statm_kernels.diagnostics.timing import Call
from statm_kernels.ops.time_space import time_space_attention


def _matmul(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v


def _broadcast(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Slow in eager mode, but the form that the compiler fuses best."""
    weights = ((q.unsqueeze(-2) * k).sum(-1) * q.shape[-1] ** -0.5).softmax(-1)
    return (weights.unsqueeze(-1) * v).sum(-2)


def _join(time: Tensor, space: Tensor, separate: bool) -> tuple[Tensor, ...]:
    return (time, space) if separate else (time + space,)


def einsum(q_time: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, separate: bool) -> tuple:
    """Written as the batched products that einsum comes down to, which saves its parsing."""
    return _join(_matmul(q_time.unsqueeze(-2), keys, values).squeeze(-2), _matmul(q, k, v), separate)


def sdpa(q_time: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, separate: bool) -> tuple:
    queries = q_time.reshape(-1, q.shape[2], 1, q.shape[3])
    time = scaled_dot_product_attention(queries, keys.flatten(0, 1), values.flatten(0, 1)).reshape(q.shape)
    return _join(time, scaled_dot_product_attention(q, k, v), separate)


def broadcast(q_time: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, separate: bool) -> tuple:
    return _join(_broadcast(q_time, keys, values), _broadcast(q, k.unsqueeze(2), v.unsqueeze(2)), separate)


def mixed(q_time: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, separate: bool) -> tuple:
    return _join(_broadcast(q_time, keys, values), scaled_dot_product_attention(q, k, v), separate)


EAGER = (einsum, sdpa)
COMPILED = (einsum, broadcast, mixed)


def heads_first(x: Tensor) -> Tensor:
    return (x.transpose(1, 2) if x.ndim == 4 else x.transpose(1, 3)).contiguous()


def with_backward(forward: Callable[[], Sequence[Tensor]], leaves: Sequence[Tensor]) -> Call:
    cotangents = [torch.randn_like(out) for out in forward()]
    return lambda: torch.autograd.grad(forward(), leaves, cotangents)


@dataclass(frozen=True)
class Workload:
    """One call of the op, on a full ring."""

    batch: int
    slots: int
    memory: int
    heads: int
    width: int
    dtype: str = "float32"
    separate: bool = False
    backward: bool = False
    # Ours gets slices of one projection and of one ring, at an odd offset. The rivals keep their own layout.
    views: bool = False

    def inputs(self, device: torch.device) -> list[Tensor]:
        frame = (self.batch, self.slots, self.heads, self.width)
        ring = (self.batch, self.memory, *frame[1:])
        generator, dtype = torch.Generator(device).manual_seed(0), getattr(torch, self.dtype)
        shapes = (frame, ring, ring, frame, frame, frame)
        inputs = [torch.randn(shape, generator=generator, dtype=dtype, device=device) for shape in shapes]
        if self.views:
            for group in ((0, 3, 4, 5), (1, 2)):
                packed = torch.stack([inputs[i] for i in group], dim=-3)
                shifted = torch.nn.functional.pad(packed.flatten(), (1, 0))[1:].view_as(packed)
                for i, view in zip(group, shifted.unbind(-3), strict=True):
                    inputs[i] = view.detach()
        return inputs

    def calls(self, device: torch.device, compiled: bool) -> dict[str, Call]:
        """Ours, then each rival."""
        inputs, separate = self.inputs(device), self.separate
        arranged = [heads_first(x).clone().requires_grad_(self.backward) for x in inputs]
        q_time, keys, values, q, k, v = (x.requires_grad_(self.backward) for x in inputs)
        count = torch.full((self.batch,), self.memory + 1, device=device)

        def ours() -> tuple:
            out = time_space_attention(q_time, keys, values, q, k, v, count=count, separate=separate)
            return out if separate else (out,)

        def bound(rival: Callable) -> Call:
            return (
                with_backward(lambda: rival(*arranged, separate), arranged)
                if self.backward
                else lambda: rival(*arranged, separate)
            )

        rivals: dict[str, Callable] = {rival.__name__: rival for rival in EAGER}
        if compiled:
            rivals |= {
                f"compiled {rival.__name__}": torch.compile(rival, fullgraph=True, dynamic=False) for rival in COMPILED
            }
        return {"ours": with_backward(ours, inputs) if self.backward else ours} | {
            name: bound(rival) for name, rival in rivals.items()
        }

    @property
    def ring_bytes(self) -> int:
        return 2 * self.memory * self._frame_bytes

    @property
    def necessary_bytes(self) -> int:
        """Each input read and each output written once; with backward, the inputs again and their gradients."""
        inputs, outputs = self.ring_bytes + 4 * self._frame_bytes, (1 + self.separate) * self._frame_bytes
        return 3 * inputs + 2 * outputs if self.backward else inputs + outputs

    @property
    def _frame_bytes(self) -> int:
        return self.batch * self.slots * self.heads * self.width * getattr(torch, self.dtype).itemsize

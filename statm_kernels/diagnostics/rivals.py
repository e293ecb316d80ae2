"""Time-space attention as a user could write it in PyTorch, to measure the kernels against.

The rivals get the layout that suits them, heads first with each slot's frames side by side: q, k and v are
[B, H, N, E], and the ring is [B, H, N, L, E]. They also get a full ring, and so need no mask. Each returns
`(time, space)` if `separate`, and otherwise `(time + space,)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from statm_kernels.diagnostics.timing import Call
from statm_kernels.ops.time_space import time_space_attention

Outputs: TypeAlias = tuple[Tensor, ...]
Rival: TypeAlias = Callable[..., Outputs]


def _by_matmul(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    logits = (q * q.shape[-1] ** -0.5) @ k.mT
    return logits.softmax(-1) @ v


def _by_broadcast(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Slow in eager mode, but the form that the compiler fuses best."""
    logits = (q.unsqueeze(-2) * k).sum(-1) * q.shape[-1] ** -0.5
    return (logits.softmax(-1).unsqueeze(-1) * v).sum(-2)


def _outputs(time: Tensor, space: Tensor, separate: bool) -> Outputs:
    return (time, space) if separate else (time + space,)


def einsum(q_time: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, separate: bool) -> Outputs:
    """Both branches as the batched matmuls that einsum comes down to, which saves its parsing."""
    time = _by_matmul(q_time.unsqueeze(-2), keys, values).squeeze(-2)
    return _outputs(time, _by_matmul(q, k, v), separate)


def sdpa(q_time: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, separate: bool) -> Outputs:
    """Both branches on torch's fused attention. In time, each slot is a head with one query."""
    _, _, slots, head_dim = q.shape
    queries = q_time.reshape(-1, slots, 1, head_dim)
    time = scaled_dot_product_attention(queries, keys.flatten(0, 1), values.flatten(0, 1)).reshape(q.shape)
    return _outputs(time, scaled_dot_product_attention(q, k, v), separate)


def broadcast(q_time: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, separate: bool) -> Outputs:
    """Both branches as elementwise multiplications and sums."""
    time = _by_broadcast(q_time, keys, values)
    return _outputs(time, _by_broadcast(q, k.unsqueeze(2), v.unsqueeze(2)), separate)


def mixed(q_time: Tensor, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, separate: bool) -> Outputs:
    """Time as in `broadcast`, and space as in `sdpa`."""
    time = _by_broadcast(q_time, keys, values)
    return _outputs(time, scaled_dot_product_attention(q, k, v), separate)


EAGER = (einsum, sdpa)
COMPILED = (einsum, broadcast, mixed)


def heads_first(x: Tensor) -> Tensor:
    """A frame, [B, N, H, E], or a ring, [B, L, N, H, E], in the rivals' layout."""
    return (x.transpose(1, 2) if x.ndim == 4 else x.transpose(1, 3)).contiguous()


def with_backward(forward: Callable[[], Sequence[Tensor]], leaves: Sequence[Tensor]) -> Call:
    """A call that runs `forward`, and then takes the gradients of `leaves`."""
    grad_outputs = [torch.randn_like(out) for out in forward()]
    return lambda: torch.autograd.grad(forward(), leaves, grad_outputs)


def _as_packed_views(*tensors: Tensor) -> list[Tensor]:
    """The same values as slices of one tensor, which starts at an odd address."""
    packed = torch.stack(tensors, dim=-3)
    shifted = pad(packed.flatten(), (1, 0))[1:].view_as(packed)
    return [view.detach() for view in shifted.unbind(-3)]


@dataclass(frozen=True)
class Workload:
    """One call of the op, on a full ring. Benchmark results store these fields."""

    batch: int
    slots: int
    memory: int  # L, the frames in the ring
    heads: int
    width: int  # E, the head_dim
    dtype: str = "float32"
    separate: bool = False
    backward: bool = False
    # Ours gets slices of one projection and of one ring, at an odd offset. The rivals keep their own layout.
    views: bool = False

    def inputs(self, device: torch.device) -> list[Tensor]:
        """The op's q_time, keys, values, q, k and v, drawn from a fixed seed."""
        frame = (self.batch, self.slots, self.heads, self.width)
        ring = (self.batch, self.memory, self.slots, self.heads, self.width)
        generator = torch.Generator(device).manual_seed(0)
        draw = partial(torch.randn, generator=generator, dtype=getattr(torch, self.dtype), device=device)
        q_time, keys, values, q, k, v = (draw(shape) for shape in (frame, ring, ring, frame, frame, frame))
        if self.views:
            q_time, q, k, v = _as_packed_views(q_time, q, k, v)
            keys, values = _as_packed_views(keys, values)
        return [q_time, keys, values, q, k, v]

    def calls(self, device: torch.device, compiled: bool) -> dict[str, Call]:
        """What to time, by name: "ours", the eager rivals, and the compiled ones if asked for."""
        inputs = self.inputs(device)
        rival_inputs = [heads_first(x).clone().requires_grad_(self.backward) for x in inputs]
        q_time, keys, values, q, k, v = (x.requires_grad_(self.backward) for x in inputs)
        count = torch.full((self.batch,), self.memory + 1, device=device)
        separate = self.separate

        def ours() -> Outputs:
            out = time_space_attention(q_time, keys, values, q, k, v, count=count, separate=separate)
            return out if separate else (out,)

        rivals: dict[str, Rival] = {rival.__name__: rival for rival in EAGER}
        if compiled:
            for rival in COMPILED:
                rivals[f"compiled {rival.__name__}"] = torch.compile(rival, fullgraph=True, dynamic=False)
        calls = {"ours": self._timed(ours, inputs)}
        for name, function in rivals.items():
            calls[name] = self._timed(partial(function, *rival_inputs, separate), rival_inputs)
        return calls

    @property
    def ring_bytes(self) -> int:
        """Of the keys and values together."""
        return 2 * self.memory * self._frame_bytes

    @property
    def necessary_bytes(self) -> int:
        """Each input read and each output written once; with backward, the inputs again and the gradients of both."""
        inputs = self.ring_bytes + 4 * self._frame_bytes
        outputs = (2 if self.separate else 1) * self._frame_bytes
        return 3 * inputs + 2 * outputs if self.backward else inputs + outputs

    @property
    def _frame_bytes(self) -> int:
        return self.batch * self.slots * self.heads * self.width * getattr(torch, self.dtype).itemsize

    def _timed(self, forward: Callable[[], Outputs], leaves: Sequence[Tensor]) -> Call:
        return with_backward(forward, leaves) if self.backward else forward

"""`TimeSpaceAttention`: projections, memory and op, as `nn.MultiheadAttention` is for plain attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.initializers import dense
from statm_kernels.memory import RingMemory
from statm_kernels.ops.checks import expect_choice, expect_mask, expect_positive, expect_probability, expect_shape
from statm_kernels.ops.fused_op import autocast_dtype
from statm_kernels.ops.time_space import time_space_attention

# The blocks of rows in `in_proj`. They are stored packed, so that a step is one matrix product.
_Q, _K, _V, _Q_TIME, _K_TIME, _V_TIME, _END = range(7)


class TimeSpaceAttention(nn.Module):
    """Multi-head attention across a frame's slots and over their past, each with weights of its own.

    Args:
        dim: the slot width D.
        heads: the number of heads H, which must divide `qkv_dim`.
        qkv_dim: H * E; `dim` by default.
        capacity: the frames remembered, the current one included; None keeps all.
        temporal: "cs" (a slot sees its own past), "as" (the past of all slots) or None (space alone, and no memory).
        bias: whether the projections have biases.
        dropout: on the attention weights, in training.
    """

    def __init__(
        self,
        dim: int = 128,
        heads: int = 4,
        qkv_dim: int | None = None,
        capacity: int | None = 24,
        temporal: str | None = "cs",
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        qkv_dim = dim if qkv_dim is None else qkv_dim
        expect_positive(dim=dim, heads=heads, qkv_dim=qkv_dim, capacity=1 if capacity is None else capacity)
        expect_choice("temporal", temporal, ("cs", "as", None))
        expect_probability("dropout", dropout)
        if qkv_dim % heads:
            raise ValueError(f"heads ({heads}) must divide qkv_dim ({qkv_dim})")
        self.dim, self.heads, self.qkv_dim, self.head_dim = dim, heads, qkv_dim, qkv_dim // heads
        self.capacity, self.temporal, self.dropout = capacity, temporal, dropout
        self.in_proj = dense(dim, qkv_dim * (_END if temporal else _Q_TIME), bias)
        self.space_out = dense(qkv_dim, dim, bias)
        if temporal:
            self.time_out = dense(qkv_dim, dim, bias)

    def forward(
        self,
        slots: Tensor,
        memory: RingMemory | None = None,
        *,
        time_query: Tensor | None = None,
        entry: Tensor | None = None,
        slot_mask: Tensor | None = None,
        age_codes: Tensor | None = None,
        separate: bool = False,
    ) -> tuple[Any, RingMemory | None]:
        """Remember the frame, then attend. Returns `(time + space, memory)`, or `((time, space), memory)`.

        Args:
            slots: [B, N, D].
            memory: None starts a clip.
            time_query, entry: [B, N, D], what asks the memory and what goes into it, if that is not `slots`.
            slot_mask: bool [B, N]; False hides a slot from the others.
            age_codes: [capacity, D], added to each entry by its age, 0 being the newest, before its projections.
            separate: do not add the branches.
        """
        if self.temporal is None:
            if separate or any(x is not None for x in (memory, time_query, entry, age_codes)):
                raise ValueError("this layer has no temporal attention, so it takes only slots and slot_mask")
            return self.space(slots, slot_mask=slot_mask), None
        options = self._options(slots, slot_mask, age_codes)
        if time_query is None and entry is None:
            q, k, v, q_time, k_time, v_time = self._project("slots", slots, _Q, _END)
        else:
            q, k, v = self._project("slots", slots, _Q, _Q_TIME)
            q_time, k_time, v_time = self._project_time(
                slots if time_query is None else time_query, slots if entry is None else entry
            )
        memory = self._remember(memory, k_time, v_time)
        keys, values, count = memory.tensors()
        time, space = time_space_attention(q_time, keys, values, q, k, v, count=count, separate=True, **options)
        time, space = self.time_out(time.flatten(2)), self.space_out(space.flatten(2))
        return ((time, space) if separate else time + space), memory

    def space(self, slots: Tensor, *, slot_mask: Tensor | None = None) -> Tensor:
        """The spatial branch alone."""
        q, k, v = self._project("slots", slots, _Q, _Q_TIME)
        out = time_space_attention(None, None, None, q, k, v, **self._options(slots, slot_mask, None))
        return self.space_out(out.flatten(2))

    def time(
        self,
        slots: Tensor,
        memory: RingMemory | None = None,
        *,
        entry: Tensor | None = None,
        slot_mask: Tensor | None = None,
        age_codes: Tensor | None = None,
    ) -> tuple[Tensor, RingMemory]:
        """The temporal branch alone."""
        if self.temporal is None:
            raise ValueError("this layer has no temporal attention")
        options = self._options(slots, slot_mask, age_codes)
        q_time, k_time, v_time = self._project_time(slots, slots if entry is None else entry)
        memory = self._remember(memory, k_time, v_time)
        keys, values, count = memory.tensors()
        out = time_space_attention(q_time, keys, values, None, None, None, count=count, **options)
        return self.time_out(out.flatten(2)), memory

    def empty_memory(self, slots: Tensor) -> RingMemory:
        """A memory shaped for frames like `slots`. Starting from it, not from None, saves a compiled step one graph."""
        dtype = slots.dtype if slots.dtype == torch.float64 else autocast_dtype(slots.device.type) or slots.dtype
        batch, count, _ = slots.shape
        return RingMemory.empty(
            batch, count, self.heads, self.head_dim, self.capacity, dtype=dtype, device=slots.device
        )

    def extra_repr(self) -> str:
        return f"heads={self.heads}, capacity={self.capacity}, temporal={self.temporal!r}, dropout={self.dropout}"

    def _project(self, name: str, x: Tensor, first: int, end: int) -> tuple[Tensor, ...]:
        expect_shape(name, x, "BND", (None, None, self.dim))
        if (end - first) * self.qkv_dim == self.in_proj.out_features:
            packed = self.in_proj(x)
        else:
            rows, bias = slice(first * self.qkv_dim, end * self.qkv_dim), self.in_proj.bias
            packed = functional.linear(x, self.in_proj.weight[rows], None if bias is None else bias[rows])
        return packed.unflatten(-1, (end - first, self.heads, self.head_dim)).unbind(-3)

    def _project_time(self, query: Tensor, entry: Tensor) -> tuple[Tensor, ...]:
        if query is entry:
            return self._project("slots", query, _Q_TIME, _END)
        expect_shape("entry", entry, "BND", query.shape)
        return *self._project("time_query", query, _Q_TIME, _K_TIME), *self._project("entry", entry, _K_TIME, _END)

    def _remember(self, memory: RingMemory | None, k_time: Tensor, v_time: Tensor) -> RingMemory:
        if not isinstance(memory, RingMemory | None):
            raise TypeError(f"memory must be a RingMemory or None, got {type(memory).__name__}")
        return (RingMemory(self.capacity) if memory is None else memory).append(k_time, v_time)

    def _options(self, slots: Tensor, slot_mask: Tensor | None, age_codes: Tensor | None) -> dict[str, Any]:
        """The op's keywords. They are checked here, before a stream is written."""
        options: dict[str, Any] = {
            "temporal": self.temporal or "cs",
            "dropout_p": self.dropout if self.training else 0.0,
        }
        if slot_mask is not None:
            expect_mask("slot_mask", slot_mask, "BN", slots)
            options["slot_mask"] = slot_mask
        if age_codes is not None:
            if self.capacity is None:
                raise ValueError("age_codes need a finite capacity")
            expect_shape("age_codes", age_codes, "LD", (self.capacity, self.dim))
            tables = functional.linear(age_codes, self.in_proj.weight[_K_TIME * self.qkv_dim :])
            options["age_keys"], options["age_values"] = tables.unflatten(-1, (2, self.heads, self.head_dim)).unbind(1)
        return options

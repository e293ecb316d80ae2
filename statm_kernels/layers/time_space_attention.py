"""`TimeSpaceAttention`: projections, memory and op, as `nn.MultiheadAttention` is for plain attention."""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.clips import WholeClip, over_clip
from statm_kernels.layers.linear import LINEAR_TYPES, Linear, is_unmodified_linear
from statm_kernels.memory import RingMemory, memory_or_new
from statm_kernels.ops.linear.op import linear
from statm_kernels.ops.time_space import time_space_attention
from statm_kernels.ops.time_space.clip import clip_attention
from statm_kernels.runtime.checks import expect_choice, expect_mask, expect_positive, expect_probability, expect_shape
from statm_kernels.runtime.layout_cache import autocast_dtype
from statm_kernels.runtime.unmodified import expect_readable, expect_writable

# `in_proj` packs six projections, so that a step is one matmul: q, k and v for space, and then for time.
# These say which of the six to compute.
_ALL = slice(0, 6)
_SPACE = slice(0, 3)
_TIME = slice(3, 6)
_TIME_QUERY = slice(3, 4)
_TIME_KEY_VALUE = slice(4, 6)


class _QKV(NamedTuple):
    """One branch's projections, each [B, N, H, E]."""

    q: Tensor
    k: Tensor
    v: Tensor


class _Options(TypedDict):
    """The op's keywords that both branches share."""

    temporal: str
    dropout_p: float
    slot_mask: Tensor | None


class _AgeTables(TypedDict, total=False):
    """The op's keywords for the entries' ages. Empty without age codes."""

    age_keys: Tensor
    age_values: Tensor


class TimeSpaceAttention(nn.Module):
    """Multi-head attention across a frame's slots (space) and over their past (time), each with weights of its own.

    Args:
        dim: the slot size D.
        heads: the number of heads H, which must divide `qkv_dim`.
        qkv_dim: H * E, for heads of size E; `dim` by default.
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
        self.dim = dim
        self.heads = heads
        self.qkv_dim = qkv_dim
        self.capacity = capacity
        self.temporal = temporal
        self.dropout = dropout
        self.in_proj = Linear(dim, qkv_dim * self._projections.stop, bias, init="lecun")
        self.space_out = Linear(qkv_dim, dim, bias, init="lecun")
        if temporal:
            self.time_out = Linear(qkv_dim, dim, bias, init="lecun")

    @property
    def head_dim(self) -> int:
        """The size E of one head."""
        return self.qkv_dim // self.heads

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
        branch: str | None = None,
    ) -> tuple[Tensor | tuple[Tensor, Tensor], RingMemory | None]:
        """Add the frame to the memory, then attend.

        Args:
            slots: [B, N, D].
            memory: None starts a clip.
            time_query: [B, N, D], the source of the temporal queries; `slots` by default.
            entry: [B, N, D], the source of the keys and values that are remembered; `slots` by default.
            slot_mask: bool [B, N]; False hides a slot from the others.
            age_codes: [capacity, D], added to each entry by its age, 0 being the newest, before its projections.
            separate: do not add the branches.
            branch: "space" or "time" runs the method of that name, within this call and its hooks.

        Returns:
            `(time + space, memory)`, or `((time, space), memory)` if `separate`. Each branch is [B, N, D].
        """
        if branch is not None:
            expect_choice("branch", branch, ("space", "time"))
            if separate or time_query is not None:
                raise ValueError("separate and time_query are for both branches together, not for one branch")
            if branch == "space":
                return self.space(slots, slot_mask=slot_mask), memory
            return self.time(slots, memory, entry=entry, slot_mask=slot_mask, age_codes=age_codes)
        if self.temporal is None:
            if separate or isinstance(memory, RingMemory) or any(x is not None for x in (time_query, entry, age_codes)):
                raise ValueError("this layer has no temporal attention, so it takes only slots and slot_mask")
            return self.space(slots, slot_mask=slot_mask), None

        options = self._options(slots, slot_mask)
        ages = self._ages(age_codes)
        if time_query is None and entry is None:
            q, k, v, q_time, k_time, v_time = self._project("slots", slots, _ALL)
            for_space = _QKV(q, k, v)
            for_time = _QKV(q_time, k_time, v_time)
        else:
            for_space = _QKV(*self._project("slots", slots, _SPACE))
            for_time = self._project_time(
                slots if time_query is None else time_query, slots if entry is None else entry
            )

        if isinstance(memory, WholeClip):
            space = time_space_attention(None, None, None, *for_space, **options)
            time = clip_attention(*for_time, memory.frames, self.capacity, **options, **ages)
        else:
            memory = self._append(memory, for_time, has_ages=bool(ages))
            ring = memory.stored()
            time, space = time_space_attention(
                for_time.q, ring.keys, ring.values, *for_space, count=ring.counts, separate=True, **options, **ages
            )
        time = self.time_out(time.flatten(2))
        space = self.space_out(space.flatten(2))
        return ((time, space) if separate else time + space), memory

    def space(self, slots: Tensor, *, slot_mask: Tensor | None = None) -> Tensor:
        """The spatial branch alone, [B, N, D]. Arguments are as for `forward`."""
        q, k, v = self._project("slots", slots, _SPACE)
        out = time_space_attention(None, None, None, q, k, v, **self._options(slots, slot_mask))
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
        """The temporal branch alone, [B, N, D], and the memory with this frame. Arguments are as for `forward`."""
        self._expect_temporal()
        options = self._options(slots, slot_mask)
        ages = self._ages(age_codes)
        qkv = self._project_time(slots, slots if entry is None else entry)
        if isinstance(memory, WholeClip):
            out = clip_attention(*qkv, memory.frames, self.capacity, **options, **ages)
        else:
            memory = self._append(memory, qkv, has_ages=bool(ages))
            ring = memory.stored()
            out = time_space_attention(
                qkv.q, ring.keys, ring.values, None, None, None, count=ring.counts, **options, **ages
            )
        return self.time_out(out.flatten(2)), memory

    def remember(self, entry: Tensor, memory: RingMemory | None = None) -> RingMemory:
        """Add a frame, [B, N, D], to the memory, and attend to nothing."""
        self._expect_temporal()
        memory = memory_or_new(memory, self.capacity)
        k, v = self._project("entry", entry, _TIME_KEY_VALUE)
        return memory.append(k, v)

    def age_tables(self, age_codes: Tensor) -> tuple[Tensor, Tensor]:
        """What `age_codes`, [L, D], add to keys and to values: the op's `age_keys` and `age_values`, [L, H, E]."""
        if self.capacity is None:
            raise ValueError("age_codes need a finite capacity")
        expect_shape("age_codes", age_codes, "LD", (self.capacity, self.dim))
        # The entries already carry the bias. A last row of zeros is projected to it, and is then subtracted.
        padded = functional.pad(age_codes, (0, 0, 0, 1))
        keys, values = self._project("age_codes", padded[None], _TIME_KEY_VALUE)
        return keys[0, :-1] - keys[0, -1], values[0, :-1] - values[0, -1]

    def sequence(self, clip: Tensor, *, slot_mask: Tensor | None = None, age_codes: Tensor | None = None) -> Tensor:
        """All frames of `clip`, [B, T, N, D], at once: the same as T steps from an empty memory."""
        return over_clip(self, clip, self.dim, slot_mask, age_codes=age_codes)

    @torch.no_grad()
    def load_multihead(self, source: nn.MultiheadAttention, branch: str = "space") -> None:
        """Copy the weights of an ordinary self-attention layer into the "space" or the "time" branch."""
        expect_choice("branch", branch, ("space", "time") if self.temporal else ("space",))
        expect_readable(source, nn.MultiheadAttention)
        expect_readable(source.out_proj, *LINEAR_TYPES)
        if source.in_proj_weight is None or source.bias_k is not None or source.add_zero_attn:
            raise ValueError("kdim, vdim, add_bias_kv and add_zero_attn have no counterpart in this layer")
        if (source.embed_dim, source.embed_dim, source.num_heads) != (self.dim, self.qkv_dim, self.heads):
            raise ValueError(
                f"the source has width {source.embed_dim} and {source.num_heads} heads, "
                f"but this layer has dim={self.dim}, qkv_dim={self.qkv_dim} and heads={self.heads}"
            )
        has_biases = source.in_proj_bias is not None
        if has_biases and self.in_proj.bias is None:
            raise ValueError("the source has biases, but this layer was built with bias=False")
        rows = self._rows(_SPACE if branch == "space" else _TIME)
        out_proj = self.space_out if branch == "space" else self.time_out
        expect_writable(self.in_proj, *LINEAR_TYPES)
        expect_writable(out_proj, *LINEAR_TYPES)
        self.in_proj.weight[rows] = source.in_proj_weight
        out_proj.weight[:] = source.out_proj.weight
        if self.in_proj.bias is not None:
            self.in_proj.bias[rows] = source.in_proj_bias if has_biases else 0
            out_proj.bias[:] = source.out_proj.bias if has_biases else 0

    def empty_memory(self, slots: Tensor) -> RingMemory:
        """A memory shaped for frames like `slots`. Starting from it, not from None, saves a compiled step one graph."""
        dtype = slots.dtype
        if dtype != torch.float64:  # which autocast leaves alone
            dtype = autocast_dtype(slots.device.type) or dtype
        batch, slot_count, _ = slots.shape
        return RingMemory.empty(
            batch, slot_count, self.heads, self.head_dim, self.capacity, dtype=dtype, device=slots.device
        )

    def extra_repr(self) -> str:
        return f"heads={self.heads}, capacity={self.capacity}, temporal={self.temporal!r}, dropout={self.dropout}"

    @property
    def _projections(self) -> slice:
        """Those that `in_proj` holds."""
        return _ALL if self.temporal else _SPACE

    def _rows(self, projections: slice) -> slice:
        """Their rows in the weight of `in_proj`."""
        return slice(projections.start * self.qkv_dim, projections.stop * self.qkv_dim)

    def _project(self, name: str, x: Tensor, projections: slice) -> tuple[Tensor, ...]:
        """Those projections of `x`, [B, N, D], each [B, N, H, E]. `name` is what errors call `x`."""
        expect_shape(name, x, "BND", (None, None, self.dim))
        count = projections.stop - projections.start
        in_proj = self.in_proj
        if count == self._projections.stop:
            packed = in_proj(x)
        elif is_unmodified_linear(in_proj):
            rows = self._rows(projections)
            packed = linear(x, in_proj.weight[rows], None if in_proj.bias is None else in_proj.bias[rows])
        else:
            packed = in_proj(x)[..., self._rows(projections)]
        return packed.unflatten(-1, (count, self.heads, self.head_dim)).unbind(-3)

    def _project_time(self, query: Tensor, entry: Tensor) -> _QKV:
        if query is entry:
            return _QKV(*self._project("slots", query, _TIME))
        expect_shape("entry", entry, "BND", query.shape)
        (q,) = self._project("time_query", query, _TIME_QUERY)
        k, v = self._project("entry", entry, _TIME_KEY_VALUE)
        return _QKV(q, k, v)

    def _append(self, memory: RingMemory | None, qkv: _QKV, has_ages: bool) -> RingMemory:
        memory = memory_or_new(memory, self.capacity)
        if has_ages and memory.capacity != self.capacity:
            raise ValueError(f"age_codes are for a capacity of {self.capacity}, but the memory's is {memory.capacity}")
        # The age tables have a row for every position, so with them the ring has to have its full length.
        return memory.append(qkv.k, qkv.v, compact=not has_ages)

    def _options(self, slots: Tensor, slot_mask: Tensor | None) -> _Options:
        if slot_mask is not None:
            # The op checks it too, but only after a stream has been written.
            expect_mask("slot_mask", slot_mask, "BN", slots)
        dropout = self.dropout if self.training else 0.0
        return {"temporal": self.temporal or "cs", "dropout_p": dropout, "slot_mask": slot_mask}

    def _ages(self, age_codes: Tensor | None) -> _AgeTables:
        if age_codes is None:
            return {}
        keys, values = self.age_tables(age_codes)
        return {"age_keys": keys, "age_values": values}

    def _expect_temporal(self) -> None:
        if self.temporal is None:
            raise ValueError("this layer has no temporal attention")

"""`TimeSpaceAttention`: projections, memory and op, as `nn.MultiheadAttention` is for plain attention."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.initializers import lecun_linear
from statm_kernels.memory import RingMemory, given_or_new
from statm_kernels.ops.linear.op import linear, through
from statm_kernels.ops.time_space import time_space_attention
from statm_kernels.ops.time_space.clip import clip_attention
from statm_kernels.runtime.checks import expect_choice, expect_mask, expect_positive, expect_probability, expect_shape
from statm_kernels.runtime.layout_cache import autocast_dtype
from statm_kernels.runtime.unmodified import expect_readable, expect_writable, is_unmodified

# The blocks of rows in `in_proj`. They are stored packed, so that a step is one matrix product.
_Q, _K, _V, _Q_TIME, _K_TIME, _V_TIME, _END = range(7)


class _Clip(NamedTuple):
    """Takes the place of the memory when the batch is a whole clip, [T * B, N, D], frame by frame."""

    frames: int


def over_clip(step: Callable[..., tuple], clip: Tensor, dim: int, slot_mask: Tensor | None, **keywords: Any) -> Tensor:
    """Run `step`, a layer built on `TimeSpaceAttention`, on all frames of `clip` at once."""
    expect_clip(clip, dim)
    if slot_mask is not None:
        expect_mask("slot_mask", slot_mask, "BN", clip[:, 0])
    memory = _Clip(clip.shape[1])
    return frame_by_frame(lambda slots, mask: step(slots, memory, slot_mask=mask, **keywords)[0], clip, slot_mask)


def frame_by_frame(run: Callable[[Tensor, Tensor | None], Tensor], clip: Tensor, slot_mask: Tensor | None) -> Tensor:
    """Call `run` with the clip as one batch, [T * B, N, D], and the mask to match."""
    batch, frames = clip.shape[:2]
    out = run(clip.transpose(0, 1).flatten(0, 1), None if slot_mask is None else slot_mask.repeat(frames, 1))
    return out.unflatten(0, (frames, batch)).transpose(0, 1).contiguous()


def expect_clip(clip: Tensor, dim: int) -> None:
    expect_shape("clip", clip, "BTND", (None, None, None, dim))
    if clip.shape[1] == 0:
        raise ValueError("clip must have at least one frame")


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
        self.dim, self.heads, self.qkv_dim = dim, heads, qkv_dim
        self.capacity, self.temporal, self.dropout = capacity, temporal, dropout
        self.in_proj = lecun_linear(dim, qkv_dim * (_END if temporal else _Q_TIME), bias)
        self.space_out = lecun_linear(qkv_dim, dim, bias)
        if temporal:
            self.time_out = lecun_linear(qkv_dim, dim, bias)

    @property
    def head_dim(self) -> int:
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
    ) -> tuple[Any, RingMemory | None]:
        """Remember the frame, then attend. Returns `(time + space, memory)`, or `((time, space), memory)`.

        Args:
            slots: [B, N, D].
            memory: None starts a clip.
            time_query, entry: [B, N, D], what asks the memory and what goes into it, if that is not `slots`.
            slot_mask: bool [B, N]; False hides a slot from the others.
            age_codes: [capacity, D], added to each entry by its age, 0 being the newest, before its projections.
            separate: do not add the branches.
            branch: "space" or "time" runs the method of that name, within this call and its hooks.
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
        options = self._options(slots, slot_mask, age_codes)
        if time_query is None and entry is None:
            q, k, v, q_time, k_time, v_time = self._project("slots", slots, _Q, _END)
        else:
            q, k, v = self._project("slots", slots, _Q, _Q_TIME)
            q_time, k_time, v_time = self._project_time(
                slots if time_query is None else time_query, slots if entry is None else entry
            )
        (time, space), memory = self._attend(memory, (q_time, k_time, v_time), (q, k, v), options)
        time, space = through(self.time_out, time.flatten(2)), through(self.space_out, space.flatten(2))
        return ((time, space) if separate else time + space), memory

    def space(self, slots: Tensor, *, slot_mask: Tensor | None = None) -> Tensor:
        """The spatial branch alone."""
        q, k, v = self._project("slots", slots, _Q, _Q_TIME)
        out = time_space_attention(None, None, None, q, k, v, **self._options(slots, slot_mask, None))
        return through(self.space_out, out.flatten(2))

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
        (out, _), memory = self._attend(
            memory, self._project_time(slots, slots if entry is None else entry), None, options
        )
        return through(self.time_out, out.flatten(2)), memory

    def remember(self, entry: Tensor, memory: RingMemory | None = None) -> RingMemory:
        """Add a frame to the memory, and attend to nothing."""
        if self.temporal is None:
            raise ValueError("this layer has no temporal attention")
        return given_or_new(memory, self.capacity).append(*self._project("entry", entry, _K_TIME, _END))

    def age_tables(self, age_codes: Tensor) -> tuple[Tensor, Tensor]:
        """What those codes add to keys and to values: the op's `age_keys` and `age_values`."""
        if self.capacity is None:
            raise ValueError("age_codes need a finite capacity")
        expect_shape("age_codes", age_codes, "LD", (self.capacity, self.dim))
        # Less the projection of zeros, since the entries already carry the bias.
        keys, values = self._project("age_codes", functional.pad(age_codes, (0, 0, 0, 1))[None], _K_TIME, _END)
        return keys[0, :-1] - keys[0, -1], values[0, :-1] - values[0, -1]

    def sequence(self, clip: Tensor, *, slot_mask: Tensor | None = None, age_codes: Tensor | None = None) -> Tensor:
        """All frames of `clip`, [B, T, N, D], at once: the same as T steps from an empty memory."""
        return over_clip(self, clip, self.dim, slot_mask, age_codes=age_codes)

    @torch.no_grad()
    def load_multihead(self, source: nn.MultiheadAttention, branch: str = "space") -> None:
        """Copy the weights of an ordinary self-attention layer into the "space" or the "time" branch."""
        expect_choice("branch", branch, ("space", "time") if self.temporal else ("space",))
        expect_readable(source, nn.MultiheadAttention)
        expect_readable(source.out_proj, nn.Linear)
        if source.in_proj_weight is None or source.bias_k is not None or source.add_zero_attn:
            raise ValueError("kdim, vdim, add_bias_kv and add_zero_attn have no counterpart in this layer")
        if (source.embed_dim, source.embed_dim, source.num_heads) != (self.dim, self.qkv_dim, self.heads):
            raise ValueError(
                f"the source has width {source.embed_dim} and {source.num_heads} heads, "
                f"but this layer has dim={self.dim}, qkv_dim={self.qkv_dim} and heads={self.heads}"
            )
        if source.in_proj_bias is not None and self.in_proj.bias is None:
            raise ValueError("the source has biases, but this layer was built with bias=False")
        first, out = (_Q, self.space_out) if branch == "space" else (_Q_TIME, self.time_out)
        expect_writable(self.in_proj, nn.Linear)
        expect_writable(out, nn.Linear)
        rows = slice(first * self.qkv_dim, (first + 3) * self.qkv_dim)
        self.in_proj.weight[rows], out.weight[:] = source.in_proj_weight, source.out_proj.weight
        if self.in_proj.bias is not None:
            self.in_proj.bias[rows], out.bias[:] = (
                (0, 0) if source.in_proj_bias is None else (source.in_proj_bias, source.out_proj.bias)
            )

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
        rows = slice(first * self.qkv_dim, end * self.qkv_dim)
        if end - first == (_END if self.temporal else _Q_TIME):
            packed = through(self.in_proj, x)
        elif is_unmodified(self.in_proj, nn.Linear):
            bias = self.in_proj.bias
            packed = linear(x, self.in_proj.weight[rows], None if bias is None else bias[rows])
        else:
            packed = self.in_proj(x)[..., rows]
        return packed.unflatten(-1, (end - first, self.heads, self.head_dim)).unbind(-3)

    def _project_time(self, query: Tensor, entry: Tensor) -> tuple[Tensor, ...]:
        if query is entry:
            return self._project("slots", query, _Q_TIME, _END)
        expect_shape("entry", entry, "BND", query.shape)
        return *self._project("time_query", query, _Q_TIME, _K_TIME), *self._project("entry", entry, _K_TIME, _END)

    def _attend(self, memory: Any, time: tuple, space: tuple | None, options: dict[str, Any]) -> tuple[tuple, Any]:
        """Both branches from their q, k and v, before the output projections; and the next memory."""
        if isinstance(memory, _Clip):
            in_space = {name: value for name, value in options.items() if not name.startswith("age_")}
            across = None if space is None else time_space_attention(None, None, None, *space, **in_space)
            q, k, v = time
            return (clip_attention(q, k, v, memory.frames, self.capacity, **options), across), memory
        memory = given_or_new(memory, self.capacity)
        aged = "age_keys" in options
        if aged and memory.capacity != self.capacity:
            raise ValueError(f"age_codes are for a capacity of {self.capacity}, but the memory's is {memory.capacity}")
        memory = memory.append(*time[1:], compact=not aged)
        keys, values, count = memory.stored()
        if space is None:
            return (time_space_attention(time[0], keys, values, None, None, None, count=count, **options), None), memory
        return time_space_attention(time[0], keys, values, *space, count=count, separate=True, **options), memory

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
            options["age_keys"], options["age_values"] = self.age_tables(age_codes)
        return options

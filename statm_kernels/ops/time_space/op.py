"""`time_space_attention`: the public function and its registered op."""

from typing import Any

import torch
from torch import Tensor

from statm_kernels.ops.time_space.arguments import Inputs, Options, check
from statm_kernels.ops.time_space.reference import time_space_reference
from statm_kernels.ops.time_space.small_call import small_call
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.dropout import draw_seed
from statm_kernels.runtime.fused_op import FusedOp
from statm_kernels.runtime.recycled_memory import SMALL_BYTES

MAX_SLOTS = 64
MAX_HEAD_DIM = 256


class TimeSpaceOp(FusedOp[Inputs, Options]):
    """The op behind `time_space_attention`."""

    name = "time_space_attention"
    min_recycled_bytes = SMALL_BYTES
    inputs_type = Inputs
    options_type = Options
    small_call = staticmethod(small_call)
    check = staticmethod(check)
    reference = staticmethod(time_space_reference)

    def unsupported_reason(self, inputs: Inputs, options: Options) -> str | None:
        _, slots, _, head_dim = inputs.query.shape
        if slots > MAX_SLOTS:
            return f"time_space_attention's kernels take at most {MAX_SLOTS} slots"
        if head_dim > MAX_HEAD_DIM:
            return f"time_space_attention's kernels take a head_dim of up to {MAX_HEAD_DIM}"
        return None

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        return [Buffer(inputs.query.shape, inputs.query.dtype)] * (2 if options.separate else 1)

    def saved(self, inputs: Inputs, options: Options, backend_name: str) -> list[Buffer]:
        # With the temporal output and its log-sum-exp at hand, the GPU's backward pass reads the ring only once.
        if backend_name != "triton" or inputs.q_time is None:
            return []
        return [saved_by_triton(*inputs.q_time.shape)]


def saved_by_triton(batch: int, slots: int, heads: int, head_dim: int) -> Buffer:
    """The flat buffer in which Triton's forward kernel saves the temporal output and its log-sum-exp."""
    return Buffer((batch * slots * heads * (head_dim + 1),), torch.float32)


OP = TimeSpaceOp()


def time_space_attention(
    q_time: Tensor | None,
    keys: Tensor | None,
    values: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    *,
    count: Tensor | int | None = None,
    temporal: str = "cs",
    scale: float | None = None,
    dropout_p: float = 0.0,
    slot_mask: Tensor | None = None,
    age_keys: Tensor | None = None,
    age_values: Tensor | None = None,
    separate: bool = False,
) -> Any:
    """Attention of each slot over the memory, plus attention across the frame's slots, in one pass.

    Args:
        q_time: [B, N, H, E], the temporal queries. Pass None, also for keys and values, to attend in space alone.
        keys, values: [B, L, N, H, E], a ring with frame f at f % L. It should already hold the current frame.
        q, k, v: [B, N, H, E], for the spatial attention. Pass None for all three to attend in time alone.
        count: [B] or an int, the frames ever written. Positions from `count` on are never read. The default, L,
            is a full ring with the oldest frame first.
        temporal: "cs" lets a slot see its own past, and "as" the past of all slots.
        scale: multiplies the logits; E ** -0.5 by default.
        dropout_p: drops attention weights whenever it is above 0, so pass 0 to evaluate.
        slot_mask: bool [B, N]. A slot marked False is no key, in space or for "as"; with "cs" it keeps its own past.
        age_keys, age_values: [L, H, E], added to each entry by its age, 0 being the newest.
        separate: return `(time, space)` instead of their sum.

    Returns:
        [B, N, H, E], or two of them. A branch with nothing to attend to gives zeros.
    """
    query = q if q_time is None else q_time
    if query is None:
        count = None  # the op's check names what is missing
    elif isinstance(count, int):
        if count < 0:
            raise ValueError(f"count must not be negative, got {count}")
        count = torch.full(query.shape[:1], count, device=query.device)
    seed = draw_seed(query.device) if dropout_p > 0 and query is not None else None
    window = 0
    outputs = OP(
        (q_time, keys, values, q, k, v, age_keys, age_values, count, slot_mask, seed),
        (temporal, scale, dropout_p, separate, window),
    )
    return tuple(outputs) if separate else outputs[0]

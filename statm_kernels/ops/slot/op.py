"""`slot_attention`: the public function and its registered op."""

from typing import Any

import torch
from torch import Tensor

from statm_kernels.ops.slot.arguments import Inputs, Options, check
from statm_kernels.ops.slot.reference import slot_reference
from statm_kernels.ops.slot.small_call import small_call
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.fused_op import FusedOp
from statm_kernels.runtime.recycled_memory import SMALL_BYTES

MAX_SLOTS = 64
MAX_WIDTH = 4096  # of queries and keys


def row_pitch(width: int) -> int:
    """The floats in a row of `width` sums and their total, on a GPU. Rows then start on its 32-byte sectors."""
    return (width // 8 + 1) * 8


class SlotOp(FusedOp[Inputs, Options]):
    """The op behind `slot_attention`."""

    name = "slot_attention"
    min_recycled_bytes = SMALL_BYTES
    inputs_type = Inputs
    options_type = Options
    small_call = staticmethod(small_call)
    check = staticmethod(check)
    reference = staticmethod(slot_reference)

    def unsupported_reason(self, inputs: Inputs, options: Options) -> str | None:
        _, slots, dim = inputs.q.shape
        if slots > MAX_SLOTS:
            return f"slot_attention's kernels take at most {MAX_SLOTS} slots"
        if dim > MAX_WIDTH:
            return f"slot_attention's kernels take widths up to {MAX_WIDTH}"
        return None

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        masks = [Buffer((*inputs.q.shape[:2], inputs.k.shape[1]), inputs.q.dtype)] if options.return_masks else []
        return [Buffer(inputs.q.shape, inputs.q.dtype), *masks]

    def saved(self, inputs: Inputs, options: Options, backend_name: str) -> list[Buffer]:
        """Each slot's mean, before the norm's weight and bias, and then the total of its weights."""
        batch, slots, dim = inputs.q.shape
        return [Buffer((batch, slots, row_pitch(dim) if backend_name == "triton" else dim + 1), torch.float32)]


OP = SlotOp()


def slot_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    scale: float | None = None,
    epsilon: float = 1e-8,
    epsilon_on: str = "total",
    slot_mask: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    norm_eps: float = 1e-5,
    return_masks: bool = False,
) -> Any:
    """Slots compete for each position by a softmax over slots, and each gets the weighted mean of what it won.

    Args:
        q: [B, N, E].
        k, v: [B, P, E]. With `v=None` the keys are also the values, and are read once.
        scale: multiplies the logits; E ** -0.5 by default.
        epsilon, epsilon_on: added to each slot's "total" weight, as in SAVi, or to all its "weights", as in most
            PyTorch code. A slot that wins nothing gets zeros in the first case and the plain mean in the second.
        slot_mask: bool [B, N]. A slot marked False does not compete, and gets zeros.
        norm_weight, norm_bias, norm_eps: [E], with `v=None`: a layer norm that `k` passes through as it is read.
        return_masks: also return the softmax, [B, N, P], which is differentiable. Otherwise it is never stored.

    Returns:
        The updates, [B, N, E], or `(updates, masks)`.
    """
    outputs = OP((q, k, v, norm_weight, norm_bias, slot_mask), (scale, epsilon, epsilon_on, norm_eps, return_masks))
    return tuple(outputs) if return_masks else outputs[0]

"""`ragged_attention`: the public function and its registered op."""

import torch
from torch import Tensor

from statm_kernels.ops.ragged.arguments import Inputs, Options, check
from statm_kernels.ops.ragged.reference import ragged_reference
from statm_kernels.ops.ragged.small_call import small_call
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.dropout import draw_seed
from statm_kernels.runtime.fused_op import FusedOp


class RaggedOp(FusedOp[Inputs, Options]):
    """The op behind `ragged_attention`."""

    name = "ragged_attention"
    inputs_type = Inputs
    options_type = Options
    small_call = staticmethod(small_call)
    check = staticmethod(check)
    reference = staticmethod(ragged_reference)

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        return [Buffer(inputs.q.shape, inputs.q.dtype)]

    def saved(self, inputs: Inputs, options: Options, backend_name: str) -> list[Buffer]:
        """Each query's log-sum-exp."""
        return [Buffer(inputs.q.shape[:2], torch.float32)] if backend_name == "triton" else []


OP = RaggedOp()


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Each group's queries attend to all of that group's keys. Groups may have any size, 0 included.

    Args:
        q: [query rows, H, E].
        k, v: [key rows, H, E].
        q_offsets, k_offsets: int32 or int64 [groups + 1], rising from 0 to the number of rows. Group g has the rows
            from offsets[g] up to offsets[g + 1]. On a GPU they are not read back, so wrong ones cannot raise; they
            never lead outside the tensors.
        scale: multiplies the logits; E ** -0.5 by default.
        dropout_p: drops attention weights whenever it is above 0, so pass 0 to evaluate.

    Returns:
        [query rows, H, E]. A group with no keys gives zeros.
    """
    seed = draw_seed(q.device) if dropout_p > 0 and isinstance(q, Tensor) else None
    (out,) = OP((q, k, v, q_offsets, k_offsets, seed), (scale, dropout_p))
    return out

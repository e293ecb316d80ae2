"""The registered op of a round."""

import torch

from statm_kernels.ops.slot.op import OP as ATTENTION
from statm_kernels.ops.slot_round.arguments import Inputs, Options
from statm_kernels.ops.slot_round.reference import round_reference
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.fused_op import FusedOp
from statm_kernels.runtime.recycled_memory import SMALL_BYTES


class RoundOp(FusedOp[Inputs, Options]):
    """One round in float32: a norm and a projection of the slots, attention over the features, and the GRU."""

    name = "slot_round"
    min_recycled_bytes = SMALL_BYTES
    inputs_type = Inputs
    options_type = Options
    kernels = ("cpp",)
    reference = staticmethod(round_reference)

    def check(self, inputs: Inputs, options: Options) -> None:
        ATTENTION.check(inputs.attention(), options.attention)

    def unsupported_reason(self, inputs: Inputs, options: Options) -> str | None:
        return ATTENTION.unsupported_reason(inputs.attention(), options.attention)

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        _, *masks = ATTENTION.outputs(inputs.attention(), options.attention)
        return [Buffer(inputs.slots.shape, torch.float32), *masks]

    def saved(self, inputs: Inputs, options: Options, backend_name: str) -> list[Buffer]:
        """The fields of the backend's `_Saved`."""
        batch, slots, dim = inputs.slots.shape
        qkv_dim, feature_dim = inputs.key.shape
        columns = (qkv_dim, feature_dim, feature_dim, qkv_dim, 3 * dim, 3 * dim)
        activations = [Buffer((batch * slots, count), torch.float32) for count in columns]
        return activations + ATTENTION.saved(inputs.attention(), options.attention, backend_name)


OP = RoundOp()

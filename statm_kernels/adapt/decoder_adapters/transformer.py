"""The adapter for transformer decoders, which we only report."""

import inspect

from torch import nn

from statm_kernels.adapt.adapter import (
    Adapter,
    Call,
    LeftAloneError,
    Replacement,
)
from statm_kernels.adapt.installed import host_class

# For self-attention, cross-attention and the MLP.
_NORMS_IN_DECODER_BLOCK = 3


class TransformerDecoderAdapter(Adapter):
    """A stack of blocks that attend to their own tokens and to slots, as in STEVE. It only says why it is left."""

    kind = "decoder"

    def resembles(self, module: nn.Module) -> bool:
        blocks = [child[0] for child in module.children() if isinstance(child, nn.ModuleList) and len(child)]
        norm_counts = [sum(isinstance(layer, nn.LayerNorm) for layer in block.children()) for block in blocks]
        if _NORMS_IN_DECODER_BLOCK not in norm_counts:
            return False
        _, *arguments = inspect.signature(host_class(module).forward).parameters.values()
        return sum(argument.default is argument.empty for argument in arguments) > 1

    def propose(self, module: nn.Module, call: Call) -> Replacement | None:
        if len(call.tensors()) < 2:
            return None
        raise LeftAloneError("it is a transformer, which decodes all slots together, so there is nothing to fold")

"""The rollout on a GPU. Whatever is the same at every step is computed once for each call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels.ops.dynamics_rollout.activations import Activations
from statm_kernels.ops.dynamics_rollout.arguments import Inputs, Options
from statm_kernels.ops.dynamics_rollout.composed import ComposedRollout
from statm_kernels.ops.dynamics_rollout.folded_weights import fold_weights
from statm_kernels.ops.dynamics_rollout.fused import FusedRollout, prefers_fused
from statm_kernels.ops.dynamics_rollout.sizes import sizes_of
from statm_kernels.runtime import compat
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    """The kernels of `RolloutOp`; see `runtime.op.Kernels`."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        sizes = sizes_of(inputs, options)
        self._dtype = sizes.dtype
        layer_options = options.layers[0]
        self._rollout: FusedRollout | ComposedRollout
        if not training and prefers_fused(sizes, layer_options):
            self._rollout = FusedRollout(sizes, layer_options)
        else:
            self._rollout = ComposedRollout(sizes, layer_options, training)

    def forward(self, tensors: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        inputs = Inputs(*tensors)
        ends = inputs.ends
        (out,) = outputs
        with torch.no_grad(), compat.autocast_disabled():
            weights = fold_weights(inputs)
            if isinstance(self._rollout, FusedRollout):
                self._rollout.infer(ends.clip, weights, out)
            elif saved:
                self._rollout.forward(ends.clip, weights.cast(self._dtype), ends.seeds, out, Activations(*saved))
            else:
                self._rollout.infer(ends.clip, weights.cast(self._dtype), ends.seeds, out)

    def backward(
        self, tensors: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        assert isinstance(self._rollout, ComposedRollout)
        # Aliases, so that a weight that two layers share gets each layer's gradient once.
        pairs = list(zip(tensors, grad_inputs, strict=True))
        inputs = Inputs(*(None if x is None else x.detach().requires_grad_(grad is not None) for x, grad in pairs))
        # Saved-tensor hooks may hand these back in another layout.
        activations = Activations._make(x.contiguous() for x in saved)
        (grad_out,) = grad_outputs
        with torch.no_grad(), compat.autocast_disabled():
            with torch.enable_grad():
                weights = fold_weights(inputs)
            cast = weights.cast(self._dtype)
            grad_clip, grad_weights = self._rollout.backward(cast, inputs.ends.seeds, activations, grad_out)
            _write_input_grads(inputs, [inputs.ends.clip, *weights], [grad_clip, *grad_weights], grad_inputs)


def _write_input_grads(inputs: Inputs, derived: list[Tensor], grads: list[Tensor], grad_inputs: Tensors) -> None:
    """Fill `grad_inputs`, given the `grads` of tensors that autograd has seen `derived` from the inputs."""
    followed = [index for index, x in enumerate(derived) if x.requires_grad]
    computed = torch.autograd.grad(
        [derived[index] for index in followed],
        [x for x in inputs if x is not None and x.requires_grad],
        [grads[index].to(derived[index].dtype) for index in followed],
    )
    compat.foreach_copy_([grad for grad in grad_inputs if grad is not None], [grad.contiguous() for grad in computed])

"""All steps of `STATMDynamics.rollout` as one op.

Called layer by layer, a rollout costs what its Python and its launches cost. A CPU has kernels for inference, and a GPU
for training too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from statm_kernels.ops.dynamics_rollout.activations import activation_buffers
from statm_kernels.ops.dynamics_rollout.arguments import Inputs, Options, output_dtype
from statm_kernels.ops.dynamics_rollout.reference import rollout_reference
from statm_kernels.ops.dynamics_rollout.sizes import sizes_of
from statm_kernels.ops.dynamics_rollout.small_call import small_call
from statm_kernels.ops.time_space.op import MAX_SLOTS
from statm_kernels.runtime import backend, compat
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.fused_op import KERNEL_DTYPES
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.op import any_needs_grad, beyond_kernels
from statm_kernels.runtime.shortcut import Shortcut

# A GPU's norm holds a whole row in registers.
_MAX_GPU_DIM = 8192
# With more slots in a batch, a CPU's half-precision matmuls save more time than the layers' Python takes.
_MAX_WIDENED_ROWS = 96


class RolloutOp(Shortcut[Inputs, Options]):
    """From a clip to the frames after it, each prediction being fed back: [B, steps, N, D].

    It reads only weights, so the caller has to prove that all the layers are unmodified. Like any shortcut it is not
    registered, and compilers and tracers see the layers.
    """

    name = "dynamics_rollout"
    inputs_type = Inputs
    options_type = Options
    small_call = staticmethod(small_call)
    kernels = backend.KERNEL_BACKENDS
    reference = staticmethod(rollout_reference)

    def no_kernels_reason(self, clip: Tensor) -> str | None:
        """What the clip alone says of `reference_reason`, which spares a caller gathering the weights."""
        if torch.compiler.is_compiling() or not compat.may_skip_dispatcher():
            return backend.TRACED if compat.PRIVATE_API else backend.PUBLIC_API_ONLY
        return backend.reference_reason(clip.device) if backend.select_backend(clip.device) == "reference" else None

    def reference_reason(self, inputs: Inputs, options: Options) -> str | None:
        """Why this call would run no kernels, if so. Calling the layers is then faster than the reference."""
        clip = inputs.ends.clip
        if reason := self.no_kernels_reason(clip) or self.unsupported_reason(inputs, options):
            return reason
        floats = [x for x in inputs if x is not None and x.is_floating_point()]
        if backend.select_backend(clip.device) == "triton":
            suits = _suits_triton(floats, inputs, options)
            return None if suits else "the layers differ, are too wide, or are not plain tensors of one dtype"
        if any_needs_grad(floats) or options.drops:
            return "a CPU fuses only rollouts without gradients and dropout"
        if backend.runs_cpu_kernels(*floats) or _is_faster_in_float32(floats, inputs, options):
            return None
        return "a CPU fuses only float32 and small batches in half precision, without autocast"

    def select_backend(self, inputs: Inputs, options: Options, request: str | None = None) -> str:
        if self.reference_reason(inputs, options) is not None:
            return "reference"
        return backend.select_backend(inputs.ends.clip.device)

    def unsupported_reason(self, inputs: Inputs, options: Options) -> str | None:
        _, frames, slots, _ = inputs.ends.clip.shape
        if slots > MAX_SLOTS:
            return f"the rollout's kernels take at most {MAX_SLOTS} slots"
        if frames > options.capacity:
            return "the clip has frames that no step remembers"
        is_dense = all(x is None or x.is_contiguous() for x in inputs[1:])
        return None if is_dense else "a weight would have to be copied"

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        batch, _, slots, slot_dim = inputs.ends.clip.shape
        return [Buffer((batch, options.steps, slots, slot_dim), output_dtype(inputs, options))]

    def saved(self, inputs: Inputs, options: Options, backend_name: str) -> list[Buffer]:
        sizes = sizes_of(inputs, options)
        return activation_buffers(sizes, positions=sizes.burn_in + sizes.steps, kept_steps=sizes.steps)

    def run_reference(self, inputs: Tensors, options: Options) -> list[Tensor]:
        """The reference, accumulating in float32 or better as the kernels do."""
        dtype = output_dtype(Inputs(*inputs), options)
        accumulate_dtype = torch.promote_types(dtype, torch.float32)
        with compat.autocast_disabled():
            precise = (x.to(accumulate_dtype) if x is not None and x.is_floating_point() else x for x in inputs)
            return [out.to(dtype) for out in self.reference(Inputs(*precise), options)]

    def needs_reference_grads(self, grad_outputs: Sequence[Tensor]) -> bool:
        if torch.compiler.is_compiling():
            return True
        if not beyond_kernels(grad_outputs):
            return False
        backend.announce_fallback("the rollout's kernels have no second derivatives and no batched gradients")
        return True


def _suits_triton(floats: list[Tensor], inputs: Inputs, options: Options) -> bool:
    """Whether the layers are all alike, and the tensors are plain ones that torch's own layers would take together."""
    clip = inputs.ends.clip
    dtypes = {x.dtype for x in floats}
    return (
        len(set(options.layers)) == 1
        and len(inputs.ends.embed_weight) <= _MAX_GPU_DIM
        and dtypes <= set(KERNEL_DTYPES)
        and (len(dtypes) == 1 or options.autocast is not None)
        and _are_plain(floats, clip.device)
    )


def _is_faster_in_float32(floats: list[Tensor], inputs: Inputs, options: Options) -> bool:
    """Whether the CPU's kernels should run a half-precision call on float32 copies."""
    clip = inputs.ends.clip
    batch, _, slots, _ = clip.shape
    return (
        {x.dtype for x in floats} in ({torch.float16}, {torch.bfloat16})
        and options.autocast is None
        and batch * slots <= _MAX_WIDENED_ROWS
        and _are_plain(floats, clip.device)
        and not backend.has_amx()
    )


def _are_plain(tensors: list[Tensor], device: torch.device) -> bool:
    return all(type(x) in (Tensor, nn.Parameter) and x.device == device and x.numel() > 0 for x in tensors)


OP = RolloutOp()

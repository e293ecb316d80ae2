"""All steps of `STATMDynamics.rollout` as one op, for inference on a CPU.

At a batch of one, the layers' own Python would take three times as long as their arithmetic.
"""

import torch

from statm_kernels.ops.dynamics_rollout.arguments import Inputs, Options
from statm_kernels.ops.dynamics_rollout.reference import rollout_reference
from statm_kernels.ops.time_space.op import MAX_SLOTS
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.cpu_shortcut import CpuShortcut
from statm_kernels.runtime.op import any_needs_grad


class RolloutOp(CpuShortcut[Inputs, Options]):
    """From a clip to the frames after it, each prediction being fed back: [B, steps, N, D].

    It reads only weights, so the caller has to prove that all the layers are unmodified.
    """

    name = "dynamics_rollout"
    inputs_type = Inputs
    options_type = Options
    reference = staticmethod(rollout_reference)

    def unsupported_reason(self, inputs: Inputs, options: Options) -> str | None:
        if any_needs_grad(inputs):
            return "the rollout's kernels have no backward pass"
        _, _, slots, _ = inputs.ends.clip.shape
        return f"the rollout's kernels take at most {MAX_SLOTS} slots" if slots > MAX_SLOTS else None

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        batch, _, slots, slot_dim = inputs.ends.clip.shape
        return [Buffer((batch, options.steps, slots, slot_dim), torch.float32)]


OP = RolloutOp()

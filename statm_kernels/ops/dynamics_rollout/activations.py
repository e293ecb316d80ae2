"""What the composed rollout writes, and in training keeps for its backward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.ops.dynamics_rollout.sizes import Sizes
from statm_kernels.ops.time_space.op import saved_by_triton
from statm_kernels.runtime.buffers import Buffer


class Activations(NamedTuple):
    """With the steps side by side, one batched matmul gives a weight's gradient for all steps and layers."""

    slots: Tensor  # [frames + steps, rows, D], the clip and then the predictions
    entries: Tensor  # [positions, rows, entry_dim], the remembered keys and values
    burn_in_normed: Tensor  # [burn_in * rows, dim]
    burn_in_rstd: Tensor
    # From here on, [layers, steps, ...].
    normed: Tensor  # each layer's standardised input; and after those, the last one's output as it is
    rstd: Tensor
    packed: Tensor  # q, k, v and q_time
    attended: Tensor  # time and space
    attention: Tensor  # what its kernel saves
    mlp_normed: Tensor
    mlp_rstd: Tensor
    hidden: Tensor

    def of_step(self, layer: int, step: int) -> "Activations":
        """These activations, with the fields that have axes for the layer and the step indexed."""
        first = self._fields.index("normed")
        kept_steps = self.normed.shape[1]
        return Activations._make([*self[:first], *(x[layer, step % kept_steps] for x in self[first:])])


def activation_buffers(sizes: Sizes, positions: int, kept_steps: int) -> list[Buffer]:
    """The fields of `Activations`. `kept_steps` is 1 if each step may overwrite the one before."""
    rows, dim, dtype = sizes.rows, sizes.dim, sizes.dtype
    each = (sizes.layers, kept_steps)
    (attention_size,) = saved_by_triton(sizes.batch, sizes.slots, sizes.heads, sizes.head_dim).shape
    buffers = {
        "slots": Buffer((sizes.frames + sizes.steps, rows, sizes.slot_dim), dtype),
        "entries": Buffer((positions, rows, sizes.entry_dim), dtype),
        "burn_in_normed": Buffer((sizes.burn_in * rows, dim), dtype),
        "burn_in_rstd": Buffer((sizes.burn_in * rows,), torch.float32),
        "normed": Buffer((sizes.layers + 1, kept_steps, rows, dim), dtype),
        "rstd": Buffer((*each, _aligned(rows)), torch.float32),
        "packed": Buffer((*each, rows, 4 * dim), dtype),
        "attended": Buffer((*each, rows, 2 * dim), dtype),
        "attention": Buffer((*each, _aligned(attention_size)), torch.float32),
        "mlp_normed": Buffer((*each, rows, dim), dtype),
        "mlp_rstd": Buffer((*each, _aligned(rows)), torch.float32),
        "hidden": Buffer((*each, rows, sizes.mlp_dim), dtype),
    }
    return [buffers[name] for name in Activations._fields]


def _aligned(floats: int) -> int:
    """Rounded up to 16 bytes, since an address that is less aligned would choose another binary."""
    return -(-floats // 4) * 4

"""The time-space kernels, on a window of the rollout's remembered frames that they read where it lies."""

import torch
from torch import Tensor

from statm_kernels.ops.dynamics_rollout.activations import Activations
from statm_kernels.ops.dynamics_rollout.sizes import Sizes
from statm_kernels.ops.time_space import arguments as attention
from statm_kernels.ops.time_space.triton_backend import Kernels


class WindowAttention:
    """One layer's attention in one step. Its `window` is [window, rows, entry_dim], a slice of the entries."""

    def __init__(self, sizes: Sizes, dropout_p: float, training: bool) -> None:
        self._sizes = sizes
        like = torch.empty(0, dtype=sizes.dtype, device="meta").new_empty
        self._has_dropout = dropout_p > 0
        packed = like(sizes.rows, 4 * sizes.dim)
        inputs = self.inputs(
            layer=0,
            packed=packed,
            window=like(sizes.window, sizes.rows, sizes.entry_dim),
            ages=like(sizes.layers, sizes.window, 2 * sizes.dim),
            counts=like(sizes.batch, dtype=torch.int64),
            seed=like(2, dtype=torch.int64),
        )
        options = attention.Options(dropout_p=dropout_p, separate=True)
        out_like, _ = self._by_head(like(sizes.rows, 2 * sizes.dim))
        self._kernels = Kernels(inputs, options, training, out_like=out_like, grad_like=inputs.q)

    def inputs(
        self, layer: int, packed: Tensor, window: Tensor, ages: Tensor, counts: Tensor, seed: Tensor | None
    ) -> attention.Inputs:
        """The kernels' inputs, as views. `ages` is as in `FoldedWeights`, and `counts` is [B]."""
        sizes = self._sizes
        head_shape = (sizes.heads, sizes.head_dim)
        q, k, v, q_time = self._by_head(packed)
        by_layer = window.view(sizes.window, sizes.batch, sizes.slots, sizes.layers, 2, *head_shape)
        keys, values = by_layer.select(3, layer).transpose(0, 1).unbind(3)
        tables = ages[layer, : sizes.window].view(-1, 2, *head_shape).unbind(1) if sizes.has_ages else ()
        inputs = attention.Inputs(q_time, keys, values, q, k, v, *tables)
        return inputs._replace(counts=counts, seed=seed if self._has_dropout else None)

    def forward(self, inputs: attention.Inputs, step: Activations) -> None:
        """Write `step.attended`, and in training `step.attention`."""
        self._kernels.forward(inputs, list(self._by_head(step.attended)), [step.attention])

    def backward(
        self,
        inputs: attention.Inputs,
        step: Activations,
        grad_attended: Tensor,
        grad_packed: Tensor,
        grad_window: Tensor,
        grad_ages: Tensor,
    ) -> None:
        """Write the last three: [rows, 4 dim], [2, B, window, N, dim] and [2, window, dim], keys before values."""
        grad_q, grad_k, grad_v, grad_q_time = self._by_head(grad_packed)
        grad_keys, grad_values = grad_window.unbind()
        grad_age_keys, grad_age_values = grad_ages.unbind()
        grads = attention.Inputs(
            grad_q_time, grad_keys, grad_values, grad_q, grad_k, grad_v, grad_age_keys, grad_age_values
        )
        self._kernels.backward(inputs, [step.attention], list(self._by_head(grad_attended)), grads)

    def _by_head(self, rows: Tensor) -> tuple[Tensor, ...]:
        """From [rows, parts * dim] to that many views of [B, N, H, E]."""
        sizes = self._sizes
        return rows.view(sizes.batch, sizes.slots, -1, sizes.heads, sizes.head_dim).unbind(2)

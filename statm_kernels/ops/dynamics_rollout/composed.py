"""The rollout on a GPU from torch's matmuls and small kernels, with a backward pass written out by hand.

With the norms' weights folded into the matmuls, and `x` the residual stream, a step is:

    x = embed(slots)
    entries[now] = memory(standardise(x))                 the keys and values of all layers
    for each layer:
        attended = attention(step(standardise(x)), the last entries)
        x += dropout(merge(attended))
        x += dropout(down(dropout(relu(up(standardise(x))))))
    slots = out(x)

One kernel adds a branch to `x` and standardises the sum. In training the entries of all frames lie end to end, and a
step reads a window of them, so nothing is copied. The backward pass goes through the steps for the activations'
gradients alone. Those of the weights are computed after it, for all steps at once.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from statm_kernels.ops.dynamics_rollout.activations import Activations, activation_buffers
from statm_kernels.ops.dynamics_rollout.arguments import LayerOptions, LayerSeeds, layer_seeds
from statm_kernels.ops.dynamics_rollout.folded_weights import FoldedWeights
from statm_kernels.ops.dynamics_rollout.sizes import Sizes
from statm_kernels.ops.dynamics_rollout.triton_rowwise import (
    RowwiseSettings,
    relu_kernel,
    residual_backward_kernel,
    residual_kernel,
)
from statm_kernels.ops.dynamics_rollout.window_attention import WindowAttention
from statm_kernels.runtime import tuning
from statm_kernels.runtime.dropout import dropout_threshold_and_scale
from statm_kernels.runtime.triton_launch import Launch, padded

_RELU_COLUMNS = 512


class Residual:
    """The launches that add a branch to the residual stream, forward and backward. Flags are `RowwiseSettings`'."""

    def __init__(self, sizes: Sizes, rows: int, eps: float, dropout_p: float, **flags: bool) -> None:
        settings = replace(_rowwise_settings(sizes.dim, padded(sizes.dim), dropout_p), **flags)
        programs = cdiv(rows, settings.rows)
        dropout = dropout_threshold_and_scale(dropout_p)
        dtype, seed, precise = sizes.dtype, torch.int64, torch.float32
        pointers = [dtype, seed, precise, dtype, precise]
        self.forward = Launch(residual_kernel, programs, pointers, [], [rows, float(eps), *dropout], settings)
        pointers = [dtype, seed, dtype, precise, precise, dtype]
        self.backward = Launch(residual_backward_kernel, programs, pointers, [], [rows, *dropout], settings)


def _rowwise_settings(width: int, columns: int, dropout_p: float) -> RowwiseSettings:
    tiling = tuning.lookup("dynamics_rowwise", columns=columns)
    return RowwiseSettings(width=width, columns=columns, has_dropout=dropout_p > 0, **tiling)


class _Window(NamedTuple):
    """Where the entries of one step are."""

    newest: int  # the position that it writes
    positions: slice  # those that it reads
    frames: int  # the count, as the time-space kernels take it


class _Grads(NamedTuple):
    """The gradient of each matmul's output, for all steps."""

    slots: Tensor  # as in `Activations`
    entries: Tensor
    embedded: Tensor  # [burn_in + steps, rows, dim]
    ages: Tensor  # [layers, steps, 2, window, dim]
    # [layers, steps, rows, outputs]
    packed: Tensor
    merged: Tensor
    up: Tensor
    down: Tensor


class ComposedRollout:
    """The launches for one layout of the inputs."""

    def __init__(self, sizes: Sizes, options: LayerOptions, training: bool) -> None:
        self._sizes = sizes
        # Dropout numbers the keys by position, so a ring would give other masks than training does.
        self._in_ring = not training and not options.drops
        rows, dropout_p = sizes.rows, options.dropout
        self._attention = WindowAttention(sizes, options.attention_dropout, training)
        self._start_burn_in = Residual(sizes, sizes.burn_in * rows, options.norm_eps, 0.0, adds=False)
        self._start = Residual(sizes, rows, options.norm_eps, 0.0, adds=False)
        self._add_attention = Residual(sizes, rows, options.mlp_norm_eps, dropout_p)
        self._add_mlp = Residual(sizes, rows, options.norm_eps, dropout_p)
        self._add_last_mlp = Residual(sizes, rows, options.norm_eps, dropout_p, normalises=False)

        settings = _rowwise_settings(sizes.mlp_dim, min(padded(sizes.mlp_dim), _RELU_COLUMNS), dropout_p)
        threshold, self._dropout_scale = dropout_threshold_and_scale(dropout_p)
        pointers = [sizes.dtype, torch.int64, sizes.dtype]
        scalars = [rows, threshold, self._dropout_scale]
        self._relu = Launch(relu_kernel, cdiv(rows, settings.rows), pointers, [], scalars, settings)

    def infer(self, clip: Tensor, weights: FoldedWeights, seeds: Tensor | None, out: Tensor) -> None:
        """`forward`, keeping only what the next step needs."""
        sizes = self._sizes
        positions = sizes.window if self._in_ring else sizes.burn_in + sizes.steps
        buffers = activation_buffers(sizes, positions, kept_steps=1)
        saved = Activations._make(clip.new_empty(buffer.shape, dtype=buffer.dtype) for buffer in buffers)
        self.forward(clip, weights, seeds, out, saved)

    def forward(
        self, clip: Tensor, weights: FoldedWeights, seeds: Tensor | None, out: Tensor, saved: Activations
    ) -> None:
        """Write the predictions to `out`, [B, steps, N, D], and fill `saved`."""
        sizes = self._sizes
        clip_slots, predicted = self._by_sample(saved.slots)
        clip_slots.copy_(clip)
        self._remember_burn_in(weights, saved)
        counts = self._counts(clip.device)
        x = clip.new_empty(sizes.rows, sizes.dim, dtype=torch.float32)
        for step in range(sizes.steps):
            time = sizes.burn_in + step
            window = self._window(time)
            now = saved.of_step(0, step)
            embedded = functional.linear(saved.slots[time], weights.embed_weight, weights.embed_bias)
            self._start.forward((embedded, None, x, now.normed, now.rstd))
            torch.addmm(weights.memory_bias, now.normed, weights.memory_weight.T, out=saved.entries[window.newest])
            for layer in range(sizes.layers):
                own_seeds = layer_seeds(seeds, step, layer)
                down = self._layer(x, layer, now, weights, window, counts, own_seeds)
                if layer + 1 < sizes.layers:
                    now = saved.of_step(layer + 1, step)
                    self._add_mlp.forward((down, own_seeds.mlp, x, now.normed, now.rstd))
            final = saved.normed[-1, step % saved.normed.shape[1]]
            self._add_last_mlp.forward((down, own_seeds.mlp, x, final, None))
            torch.addmm(weights.out_bias, final, weights.out_weight.T, out=saved.slots[time + 1])
        out.copy_(predicted)

    def _remember_burn_in(self, weights: FoldedWeights, saved: Activations) -> None:
        frames = slice(self._sizes.burn_in)
        embedded = functional.linear(saved.slots[frames].flatten(0, 1), weights.embed_weight, weights.embed_bias)
        x = torch.empty_like(embedded, dtype=torch.float32)
        self._start_burn_in.forward((embedded, None, x, saved.burn_in_normed, saved.burn_in_rstd))
        entries = saved.entries[frames].flatten(0, 1)
        torch.addmm(weights.memory_bias, saved.burn_in_normed, weights.memory_weight.T, out=entries)

    def _layer(
        self,
        x: Tensor,
        layer: int,
        now: Activations,
        weights: FoldedWeights,
        window: _Window,
        counts: Tensor,
        seeds: LayerSeeds,
    ) -> Tensor:
        """Add the attention to `x`, and return the MLP's output."""
        torch.addmm(weights.step_bias[layer], now.normed, weights.step_weight[layer].T, out=now.packed)
        inputs = self._attention.inputs(
            layer, now.packed, now.entries[window.positions], weights.ages, counts[window.frames], seeds.weights
        )
        self._attention.forward(inputs, now)
        merged = functional.linear(now.attended, weights.merge_weight[layer], weights.merge_bias[layer])
        self._add_attention.forward((merged, seeds.attention, x, now.mlp_normed, now.mlp_rstd))
        up = functional.linear(now.mlp_normed, weights.up_weight[layer], weights.up_bias[layer])
        self._relu((up, seeds.hidden, now.hidden))
        return functional.linear(now.hidden, weights.down_weight[layer], weights.down_bias[layer])

    def backward(
        self, weights: FoldedWeights, seeds: Tensor | None, saved: Activations, grad_out: Tensor
    ) -> tuple[Tensor, FoldedWeights]:
        """The gradients of the clip and of the weights."""
        sizes = self._sizes
        grads = self._new_grads(saved)
        grad_clip, grad_predicted = self._by_sample(grads.slots)
        grad_predicted.copy_(grad_out)
        counts = self._counts(grad_out.device)
        grad_x = grad_out.new_empty(sizes.rows, sizes.dim, dtype=torch.float32)
        grad_window = grad_out.new_empty(sizes.layers, 2, sizes.batch, sizes.window, sizes.slots, sizes.dim)
        grad_window_by_position = grad_window.permute(3, 2, 4, 0, 1, 5)
        for step in reversed(range(sizes.steps)):
            time = sizes.burn_in + step
            window = self._window(time)
            grad_normed = grads.slots[time + 1] @ weights.out_weight
            add_mlp, normed, rstd = self._add_last_mlp, None, None
            for layer in reversed(range(sizes.layers)):
                now = saved.of_step(layer, step)
                own_seeds = layer_seeds(seeds, step, layer)
                add_mlp.backward((grad_normed, own_seeds.mlp, normed, rstd, grad_x, grads.down[layer, step]))
                grad_attended = self._mlp_and_merge_backward(grad_x, layer, step, now, weights, own_seeds, grads)
                inputs = self._attention.inputs(
                    layer,
                    now.packed,
                    now.entries[window.positions],
                    weights.ages,
                    counts[window.frames],
                    own_seeds.weights,
                )
                grad_packed = grads.packed[layer, step]
                self._attention.backward(
                    inputs, now, grad_attended, grad_packed, grad_window[layer], grads.ages[layer, step]
                )
                grad_normed = grad_packed @ weights.step_weight[layer]
                add_mlp, normed, rstd = self._add_mlp, now.normed, now.rstd
            grads.entries[window.positions].view_as(grad_window_by_position).add_(grad_window_by_position)
            # Every step that reads this frame's entries has now been through.
            grad_normed.addmm_(grads.entries[time], weights.memory_weight)
            self._start.backward((grad_normed, None, normed, rstd, grad_x, grads.embedded[time]))
            grads.slots[time].addmm_(grads.embedded[time], weights.embed_weight)
        self._burn_in_backward(weights, saved, grads)
        return grad_clip, self._weight_grads(weights, saved, grads)

    def _mlp_and_merge_backward(
        self,
        grad_x: Tensor,
        layer: int,
        step: int,
        now: Activations,
        weights: FoldedWeights,
        seeds: LayerSeeds,
        grads: _Grads,
    ) -> Tensor:
        """From `grads.down` to the gradient of `now.attended`, adding the MLP's share to `grad_x`."""
        grad_up = grads.up[layer, step]
        grad_merged = grads.merged[layer, step]
        grad_up.addmm_(grads.down[layer, step], weights.down_weight[layer], beta=0, alpha=self._dropout_scale)
        # A unit is above zero only if both the ReLU and dropout let it through.
        torch.ops.aten.threshold_backward.grad_input(grad_up, now.hidden, 0, grad_input=grad_up)
        grad_normed = grad_up @ weights.up_weight[layer]
        self._add_attention.backward((grad_normed, seeds.attention, now.mlp_normed, now.mlp_rstd, grad_x, grad_merged))
        return grad_merged @ weights.merge_weight[layer]

    def _burn_in_backward(self, weights: FoldedWeights, saved: Activations, grads: _Grads) -> None:
        frames = slice(self._sizes.burn_in)
        grad_normed = grads.entries[frames].flatten(0, 1) @ weights.memory_weight
        grad_embedded = grads.embedded[frames].flatten(0, 1)
        grad_x = torch.zeros_like(grad_normed, dtype=torch.float32)
        self._start_burn_in.backward(
            (grad_normed, None, saved.burn_in_normed, saved.burn_in_rstd, grad_x, grad_embedded)
        )
        torch.mm(grad_embedded, weights.embed_weight, out=grads.slots[frames].flatten(0, 1))

    def _weight_grads(self, weights: FoldedWeights, saved: Activations, grads: _Grads) -> FoldedWeights:
        sizes = self._sizes
        normed_frames = torch.cat([saved.burn_in_normed.view(-1, sizes.rows, sizes.dim), saved.normed[0]])
        grad_ages = torch.zeros_like(weights.ages, dtype=torch.float32)
        if sizes.has_ages:
            grad_ages[:, : sizes.window] = grads.ages.sum(1, dtype=torch.float32).transpose(1, 2).flatten(2)
        return FoldedWeights(
            *_linear_grads(grads.embedded, saved.slots[:-1]),
            *_linear_grads(grads.entries, normed_frames),
            grad_ages,
            *_linear_grads(grads.packed, saved.normed[:-1]),
            *_linear_grads(grads.merged, saved.attended),
            *_linear_grads(grads.up, saved.mlp_normed),
            *_linear_grads(grads.down, saved.hidden),
            *_linear_grads(grads.slots[sizes.frames :], saved.normed[-1]),
        )

    def _new_grads(self, saved: Activations) -> _Grads:
        sizes = self._sizes
        new = saved.slots.new_empty
        return _Grads(
            slots=torch.zeros_like(saved.slots),
            entries=torch.zeros_like(saved.entries),
            embedded=new(sizes.burn_in + sizes.steps, sizes.rows, sizes.dim),
            ages=new(sizes.layers, sizes.steps, 2, sizes.window, sizes.dim),
            packed=new(saved.packed.shape),
            merged=new(saved.mlp_normed.shape),
            up=new(saved.hidden.shape),
            down=new(saved.mlp_normed.shape),
        )

    def _window(self, time: int) -> _Window:
        """For the step whose newest frame has this number."""
        length = self._sizes.window
        if self._in_ring:
            return _Window(newest=time % length, positions=slice(length), frames=time + 1)
        count = min(time + 1, length)
        first = time + 1 - count
        return _Window(newest=time, positions=slice(first, first + length), frames=count)

    def _counts(self, device: torch.device) -> Tensor:
        """Row i holds the count i for each sample."""
        sizes = self._sizes
        return torch.arange(sizes.frames + sizes.steps, device=device)[:, None].repeat(1, sizes.batch)

    def _by_sample(self, slots: Tensor) -> tuple[Tensor, ...]:
        """Views of the clip and of the predictions in `Activations.slots`, each [B, frames, N, D]."""
        sizes = self._sizes
        return slots.unflatten(1, (sizes.batch, sizes.slots)).transpose(0, 1).split([sizes.frames, sizes.steps], dim=1)


def _linear_grads(grad_output: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of a weight and a bias, from [..., frames, rows, outputs] and [..., frames, rows, inputs]."""
    grad_output = grad_output.flatten(-3, -2)
    return grad_output.mT @ x.flatten(-3, -2), grad_output.sum(-2, dtype=torch.float32)

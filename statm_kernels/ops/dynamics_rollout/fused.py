"""The rollout on a GPU for inference without dropout, in four launches for each layer and two more for each step.

    entries[now] = memory(standardise(x))                 the keys and values of all layers
    for each layer:
        attended = attention(step(standardise(x)), entries)
        x += merge(attended)
        hidden = relu(up(standardise(x)))
        x += down(hidden)
    x = embed(out(x))                                     as one matmul, by the product of their weights

Each step's last `x` is kept, and one matmul at the end turns them all into slots.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from statm_kernels.ops.dynamics_rollout.arguments import LayerOptions
from statm_kernels.ops.dynamics_rollout.folded_weights import FoldedWeights
from statm_kernels.ops.dynamics_rollout.sizes import Sizes
from statm_kernels.ops.dynamics_rollout.triton_inference import (
    AttentionSettings,
    LinearSettings,
    attention_kernel,
    linear_kernel,
)
from statm_kernels.runtime import compat, tuning
from statm_kernels.runtime.triton_launch import OPERAND_TYPES, Launch, padded

# Beyond these, the attention's tile would not fit a program's registers.
_MAX_HEAD_DIM = 64
_MAX_TILE = 64 * 32


def prefers_fused(sizes: Sizes, options: LayerOptions) -> bool:
    """Whether inference of these sizes runs a `FusedRollout`."""
    if options.drops or sizes.head_dim > _MAX_HEAD_DIM or padded(sizes.slots) * padded(sizes.head_dim) > _MAX_TILE:
        return False
    return bool(tuning.lookup("dynamics_rollout", **_case(sizes), dim=sizes.dim)["fused"])


class _Affine(NamedTuple):
    """The first two tensors of either kernel."""

    weight: Tensor
    bias: Tensor


class _Layer(NamedTuple):
    """One layer's views. Indexing a tensor costs about as much as a launch, so they are made once."""

    step: _Affine
    merge: _Affine
    up: _Affine
    down: _Affine
    entries: Tensor
    ages: Tensor | None


class FusedRollout:
    """The launches for one layout of the inputs."""

    def __init__(self, sizes: Sizes, options: LayerOptions) -> None:
        self._sizes = sizes
        rows, dim, mlp_dim = sizes.rows, sizes.dim, sizes.mlp_dim
        clip_rows = sizes.frames * rows
        self._stream_tiles = _shared_settings(sizes)["padded_stream_tiles"]
        self.embed_clip = _linear(sizes, clip_rows, sizes.slot_dim, dim, writes_stream=True)
        self.remember_clip = _linear(sizes, clip_rows, dim, sizes.entry_dim, options.norm_eps, normalises=True)
        self.feed_back = _linear(sizes, rows, dim, dim, writes_stream=True)
        self.remember = _linear(sizes, rows, dim, sizes.entry_dim, options.norm_eps, normalises=True)
        self.attend = _attention(sizes, options.norm_eps)
        self.merge = _linear(sizes, rows, 2 * dim, dim, writes_stream=True, adds=True)
        self.up = _linear(sizes, rows, dim, mlp_dim, options.mlp_norm_eps, normalises=True, relu=True)
        self.down = _linear(sizes, rows, mlp_dim, dim, writes_stream=True, adds=True)

    def infer(self, clip: Tensor, folded: FoldedWeights, out: Tensor) -> None:
        """Write the predictions to `out`, [B, steps, N, D]. `folded` is in float32, and is changed."""
        sizes = self._sizes
        for weight in (folded.memory_weight, folded.step_weight, folded.up_weight):
            weight -= weight.mean(-1, keepdim=True)  # the same as centring the rows that it multiplies
        weights = folded.cast(sizes.dtype)
        memory = _Affine(weights.memory_weight, weights.memory_bias)
        feed_back = _Affine(
            (folded.embed_weight @ folded.out_weight).to(sizes.dtype),
            torch.addmv(folded.embed_bias, folded.embed_weight, folded.out_bias).to(sizes.dtype),
        )
        streams = out.new_empty(sizes.burn_in + sizes.steps, sizes.rows, sizes.dim)
        clip_moments = out.new_empty(sizes.frames, sizes.rows, self._stream_tiles, 2, dtype=torch.float32)
        entries = out.new_empty(sizes.window, sizes.rows, sizes.entry_dim)
        attended = out.new_empty(sizes.rows, 2 * sizes.dim)
        hidden = out.new_empty(sizes.rows, sizes.mlp_dim)
        counts = torch.arange(sizes.frames, sizes.frames + sizes.steps, device=out.device)
        layers = [self._layer(weights, entries, layer) for layer in range(sizes.layers)]

        by_frame = out.new_empty(sizes.frames, sizes.batch, sizes.slots, sizes.slot_dim).copy_(clip.transpose(0, 1))
        self.embed_clip((weights.embed_weight, weights.embed_bias, by_frame, streams, clip_moments))
        self.remember_clip((*memory, streams, entries, clip_moments))
        moments = clip_moments[-1]
        for time, count in enumerate(counts, start=sizes.burn_in):
            x = streams[time]
            if time >= sizes.frames:
                self.feed_back((*feed_back, streams[time - 1], x, moments))
                self.remember((*memory, x, entries[time % sizes.window], moments))
            for layer in layers:
                self.attend((*layer.step, x, moments, layer.entries, layer.ages, count, attended))
                self.merge((*layer.merge, attended, x, moments))
                self.up((*layer.up, x, hidden, moments))
                self.down((*layer.down, hidden, x, moments))

        predicted = functional.linear(streams[sizes.burn_in :], weights.out_weight, weights.out_bias)
        out.copy_(predicted.unflatten(1, (sizes.batch, sizes.slots)).transpose(0, 1))

    def _layer(self, weights: FoldedWeights, entries: Tensor, layer: int) -> _Layer:
        return _Layer(
            step=_Affine(weights.step_weight[layer], weights.step_bias[layer]),
            merge=_Affine(weights.merge_weight[layer], weights.merge_bias[layer]),
            up=_Affine(weights.up_weight[layer], weights.up_bias[layer]),
            down=_Affine(weights.down_weight[layer], weights.down_bias[layer]),
            entries=entries[..., layer * 2 * self._sizes.dim :],
            ages=weights.ages[layer] if self._sizes.has_ages else None,
        )


def _case(sizes: Sizes) -> dict[str, Any]:
    """What every look-up depends on."""
    tf32 = sizes.dtype == torch.float32 and compat.matmul_uses_tf32()
    return {"dtype": sizes.dtype, "tf32": tf32, "slots": sizes.slots}


def _shared_settings(sizes: Sizes) -> dict[str, Any]:
    """The fields of `MatmulSettings` on which the kernels have to agree."""
    stream_columns = tuning.lookup("dynamics_linear", **_case(sizes), normalises=False)["columns"]
    return {
        "dim": sizes.dim,
        "stream_columns": stream_columns,
        # At least two, so that every row of the moments starts at a multiple of 16 bytes.
        "padded_stream_tiles": max(2, next_power_of_2(cdiv(sizes.dim, stream_columns))),
        "operand": OPERAND_TYPES[sizes.dtype],
    }


def _linear(sizes: Sizes, rows: int, inputs: int, outputs: int, eps: float = 0.0, **flags: bool) -> Launch:
    """`flags` are those of `LinearSettings`."""
    tiling = tuning.lookup("dynamics_linear", **_case(sizes), normalises=flags.get("normalises", False))
    fields = {**_shared_settings(sizes), **tiling, **flags}
    settings = LinearSettings(inputs=inputs, outputs=outputs, width=math.gcd(inputs, outputs), **fields)
    programs = cdiv(rows, settings.rows) * cdiv(outputs, settings.columns)
    return Launch(linear_kernel, programs, [*[sizes.dtype] * 4, torch.float32], [], [rows, float(eps)], settings)


def _attention(sizes: Sizes, eps: float) -> Launch:
    tiling = tuning.lookup("dynamics_attention", **_case(sizes), head_dim=sizes.head_dim)
    settings = AttentionSettings(
        inputs=sizes.dim,
        width=sizes.head_dim,
        columns=padded(sizes.head_dim),
        slots=sizes.slots,
        heads=sizes.heads,
        head_dim=sizes.head_dim,
        entry_dim=sizes.entry_dim,
        has_ages=sizes.has_ages,
        **_shared_settings(sizes),
        **{**tiling, "rows": max(tiling["rows"], padded(sizes.slots))},
    )
    programs = cdiv(sizes.batch, settings.rows // sizes.slots) * sizes.heads
    dtype = sizes.dtype
    pointers = [dtype, dtype, dtype, torch.float32, dtype, dtype, torch.int64, dtype]
    scalars = [sizes.rows, sizes.window, float(eps), sizes.head_dim**-0.5]
    return Launch(attention_kernel, programs, pointers, [], scalars, settings)

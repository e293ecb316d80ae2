"""Binds ragged attention's Triton kernels to inputs of one layout.

There are two sets of binaries, for groups that are small and large on average. No count causes another compile.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import triton.language as tl
from torch import Tensor
from triton import JITFunction, cdiv

from statm_kernels.ops.ragged.arguments import Inputs, Options
from statm_kernels.ops.ragged.triton_backward import backward_kernel, delta_kernel
from statm_kernels.ops.ragged.triton_forward import forward_kernel
from statm_kernels.runtime import compat, tuning
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.dropout import dropout_threshold_and_scale
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_common import leading_strides
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, Launch, padded


@dataclass(frozen=True)
class Settings:
    """The kernels' `s`. The fields from `tile` to `registers` come from the launch table."""

    heads: int
    head_dim: int
    has_dropout: bool
    training: bool
    operand: tl.dtype
    holds_rows: bool  # a program's own rows stay in registers, which pays on the long walks of large groups
    spans: int  # programs that share a head's columns
    tile: int  # rows of a program
    step: int  # rows of the other side that it takes at a time
    probes: int  # offsets that a row reads in each round of the search for its group
    band: int  # columns of one row that neighbouring threads read
    inner: int  # columns in one matmul of queries and keys
    stages: int  # how many of those matmuls have their loads in flight
    chunk: int  # columns that a program writes at a time
    span: int  # columns that it writes in all
    warps: int
    by_group: bool = False  # no tile has rows of two groups
    walk_stages: int = 1  # how many steps have their loads in flight
    splits_bands: bool = False  # warps share out the bands of `inner`, and not its rows
    kept_keys: int = 0  # keys of each group whose weights the backward pass stores, rather than computing them again
    registers: int | None = None  # the most that a thread may use
    precision: str = FULL_PRECISION

    @property
    def width(self) -> int:
        """The length of a row in memory, from which the launcher works out alignment."""
        return self.head_dim

    def programs(self, rows: int, groups: int) -> int:
        """How many programs cover so many queries or keys."""
        tiles = cdiv(rows, self.tile) + (groups if self.by_group else 0)
        return tiles * self.heads * self.spans


def _tiling(kernel: str, inputs: Inputs) -> tuning.Settings:
    """The launch table's settings for the "forward", "delta" or "backward" kernel."""
    head_dim = inputs.q.shape[2]
    tf32 = inputs.q.dtype == torch.float32 and compat.matmul_uses_tf32()
    lookup = partial(tuning.lookup, dtype="tf32" if tf32 else inputs.q.dtype, head_dim=head_dim)
    if not inputs.has_large_groups:
        return lookup(f"ragged_{kernel}")
    tiling = lookup("ragged_large_forward" if kernel == "forward" else "ragged_large_backward")
    return {"by_group": True, "probes": 8, "band": tiling["inner"], "stages": 1, **tiling}


def settings_for(kernel: str, inputs: Inputs, options: Options, training: bool) -> Settings:
    """The settings of the "forward", "delta" or "backward" kernel."""
    _, heads, head_dim = inputs.q.shape
    tiling = dict(_tiling(kernel, inputs))
    whole_head = padded(head_dim)
    tiling["inner"] = min(tiling["inner"], whole_head)
    tiling["chunk"] = min(tiling.get("chunk", whole_head), whole_head)
    tiling["span"] = min(tiling.get("span", tiling["chunk"]), whole_head)
    tiling["band"] = min(tiling["band"], tiling["chunk"])
    return Settings(
        heads=heads,
        head_dim=head_dim,
        has_dropout=bool(options.dropout_p),
        training=training,
        operand=OPERAND_TYPES[inputs.q.dtype],
        holds_rows=inputs.has_large_groups and head_dim <= tiling["inner"],
        spans=cdiv(head_dim, tiling["span"]),
        **tiling,
    )


class Kernels:
    """The launches for one layout of the inputs."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        queries, heads, head_dim = inputs.q.shape
        keys = len(inputs.k)
        groups = len(inputs.q_offsets) - 1
        dtype = inputs.q.dtype
        input_pointers = [dtype, dtype, dtype, inputs.q_offsets.dtype, inputs.k_offsets.dtype, torch.int64]
        strides = [leading_strides(x, 2) for x in (inputs.q, inputs.k, inputs.v)]
        scalars = [queries, keys, groups, options.scale_for(head_dim), *dropout_threshold_and_scale(options.dropout_p)]

        def launch(kernel: JITFunction, programs: int, more_pointers: list[torch.dtype], settings: Settings) -> Launch:
            return Launch(kernel, programs, input_pointers + more_pointers, strides, scalars, settings)

        forward = settings_for("forward", inputs, options, training)
        self.forward_launch = launch(forward_kernel, forward.programs(queries, groups), [dtype, torch.float32], forward)
        if not training:
            return
        backward = settings_for("backward", inputs, options, training)
        delta = replace(settings_for("delta", inputs, options, training), kept_keys=backward.kept_keys)
        common = [dtype, torch.float32, torch.float32, torch.float32]  # grad_output, logsumexps, deltas, kept
        self.delta_launch = launch(delta_kernel, delta.programs(queries, groups), [*common, dtype], delta)
        query_programs = 0 if backward.holds_rows else backward.programs(queries, groups)
        programs = backward.programs(keys, groups) + query_programs
        self.backward_launch = launch(backward_kernel, programs, [*common, dtype, dtype, dtype], backward)
        self._new_kept = Buffer((queries, heads, 2, backward.kept_keys), torch.float32).allocator(inputs.q.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        """Write the output, and in training the log-sum-exps."""
        self.forward_launch((*inputs, outputs[0], saved[0] if saved else None))

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        """Write `grad_inputs`, which are in the order of `Inputs`."""
        (grad_output,) = grad_outputs
        (logsumexps,) = saved
        grads = Inputs._make(grad_inputs)
        deltas = torch.empty_like(logsumexps)
        common = (*inputs, grad_output, logsumexps, deltas, self._new_kept())
        self.delta_launch((*common, grads.q))
        self.backward_launch((*common, grads.q, grads.k, grads.v))

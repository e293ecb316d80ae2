"""The sizes of a rollout on a GPU."""

from typing import NamedTuple

import torch

from statm_kernels.ops.dynamics_rollout.arguments import Inputs, Options, output_dtype


class Sizes(NamedTuple):
    """The sizes of one call, whose layers are all alike."""

    batch: int
    frames: int  # of the clip
    slots: int
    slot_dim: int
    dim: int
    mlp_dim: int
    layers: int
    heads: int
    steps: int
    window: int  # the most frames that a step attends to
    has_ages: bool
    dtype: torch.dtype  # of the matmuls

    @property
    def rows(self) -> int:
        """Those of a frame: one for each slot of each sample."""
        return self.batch * self.slots

    @property
    def head_dim(self) -> int:
        """The size E of one head."""
        return self.dim // self.heads

    @property
    def burn_in(self) -> int:
        """The clip's frames that are only remembered: all but the last."""
        return self.frames - 1

    @property
    def entry_dim(self) -> int:
        """The width of what is remembered of a row: a key and a value for each layer."""
        return self.layers * 2 * self.dim


def sizes_of(inputs: Inputs, options: Options) -> Sizes:
    """The sizes of this call."""
    batch, frames, slots, slot_dim = inputs.ends.clip.shape
    mlp_dim, dim = inputs.layers[0].up_weight.shape
    return Sizes(
        batch=batch,
        frames=frames,
        slots=slots,
        slot_dim=slot_dim,
        dim=dim,
        mlp_dim=mlp_dim,
        layers=len(options.layers),
        heads=options.layers[0].heads,
        steps=options.steps,
        window=min(options.capacity, frames - 1 + options.steps),
        has_ages=inputs.ends.codes is not None,
        dtype=output_dtype(inputs, options),
    )

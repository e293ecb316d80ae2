"""The call on which the rollout's compiled kernels are checked."""

from functools import partial

from torch import Tensor

from statm_kernels.ops.dynamics_rollout.arguments import Inputs, LayerSeeds, LayerWeights, Options
from statm_kernels.runtime.op import any_needs_grad
from statm_kernels.runtime.small_case import DROPOUT_SEED, Fixed, SmallInput, like

_BATCH = 2
_FRAMES = 3
_STEPS = 2
_CAPACITY = 3  # so that the last step has forgotten a frame
_SEED_WORDS = (*DROPOUT_SEED, 11, 23, 37)


def small_call(inputs: Inputs, options: Options) -> tuple[tuple[SmallInput, ...], Options]:
    """A short rollout of two samples."""
    ends = inputs.ends
    layers = inputs.layers
    seeds_shape = (_STEPS, len(layers), len(LayerSeeds._fields), 2)
    weight = partial(_weight, clear_of_kink=any_needs_grad(inputs))
    small = [
        like(ends.clip, _BATCH, _FRAMES),
        like(ends.codes, _CAPACITY),
        None if ends.seeds is None else Fixed(seeds_shape, ends.seeds.dtype, _SEED_WORDS),
        *(weight(name, getattr(ends, name)) for name in ("embed_weight", "embed_bias", "out_weight", "out_bias")),
        *(weight(name, x) for layer in layers for name, x in zip(LayerWeights._fields, layer, strict=True)),
    ]
    # The user's numbers choose no binary, and a dropout of 1 would hide its faults.
    layer_options = tuple(
        layer._replace(attention_dropout=0.25 * bool(layer.attention_dropout), dropout=0.25 * bool(layer.dropout))
        for layer in options.layers
    )
    return tuple(small), options._replace(steps=_STEPS, capacity=_CAPACITY, layers=layer_options)


def _weight(name: str, x: Tensor, clear_of_kink: bool) -> SmallInput:
    """If `clear_of_kink`, each unit of the MLP is well on or well off, by a bias that its input cannot outweigh."""
    if x.ndim == 2:
        return like(x, scale=x.shape[1] ** -0.5 * (0.25 if clear_of_kink and name == "up_weight" else 1.0))
    if name.endswith("norm_weight"):
        return like(x, scale=0.2, mean=1.0)
    return like(x, scale=0.2, gap=2.0 if clear_of_kink and name == "up_bias" else 0.0)

"""The STATM authors' Flax parameter trees: the config that their shapes imply. `flax_layout` places each array."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np

from statm_kernels import STATM, SlotAttention
from statm_models.families.record import PublishedWeights
from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.flax_layout import canonical_path, flax_layout
from statm_models.storage.published_arrays import Array

_Arrays = Mapping[str, Array]
_ENCODER = "FrameEncoder_0/"
_DECODER = "SpatialBroadcastDecoder_0/"


class _Block(NamedTuple):
    """The predictor that a Flax class stands for."""

    fusion: str = "t+s"
    temporal: str = "cs"
    residual: str = "per_branch"
    # How many norms its pre-norm form has. None if the post-norm form has as many, so that a file does not tell.
    pre_norms: int | None = 4


_BLOCKS = {
    "TransformerBlock": _Block(fusion="none", pre_norms=None),
    "TimeSpaceTransformerBlock": _Block(fusion="st", pre_norms=None),
    "TimeSpaceTransformerBlock2": _Block(),
    "TimeSpaceTransformerBlock3": _Block(fusion="ts"),
    "TimeSpaceTransformerBlock4": _Block(residual="single"),
    "TimeSpaceTransformerBlock5": _Block(temporal="as"),
}


def normalized(arrays: _Arrays) -> dict[str, Array]:
    """The arrays under the names and in the shapes that `flax_layout` has."""
    result = {}
    for name, array in arrays.items():
        # Flax 0.3.5 stores a group norm's weight and bias as [1, 1, 1, C].
        is_padded = "/ResNet_0/" in name and not name.endswith("kernel") and np.shape(array)[:-1] == (1, 1, 1)
        result[canonical_path(name)] = array[0][0][0] if is_padded else array
    return result


def implied_config(arrays: _Arrays) -> SAViConfig:
    """A file does not hold the iterations, the capacity or the strides. They are taken to be the paper's."""
    arrays = normalized(arrays)
    try:
        coordinates, box_mlp_dim = arrays["CoordinateEncoderStateInit_0/MLP_0/dense_mlp_0/kernel"].shape
        dim, _, corrector_qkv_dim = arrays["SlotAttention_0/general_dense_q_0/kernel"].shape
        config = SAViConfig(
            dim=dim,
            first_slots="centres" if coordinates == 2 else "boxes",
            box_mlp_dim=box_mlp_dim,
            corrector_qkv_dim=corrector_qkv_dim,
        )
        for with_part in (_with_backbone, _with_transformer, _with_predictor, _with_decoder):
            config = with_part(config, arrays)
        return config
    except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"holds no SAVi or STATM-SAVi model: {cause}") from None


def unrecorded(config: SAViConfig) -> list[str]:
    """The settings that a file with this implied config could as well have been trained with otherwise."""
    names = []
    # The paper trains SAVi++ with 2 iterations, and its configs with 1.
    if config.transformer_layers:
        names.append("iterations")
    if any(block.fusion == config.fusion and block.pre_norms is None for block in _BLOCKS.values()):
        names.append("norm")
    return names


def _shapes(arrays: _Arrays, pattern: str, first: int = 0) -> list[tuple[int, ...]]:
    """The shapes of the arrays whose names are `pattern` with consecutive numbers."""
    names = takewhile(arrays.__contains__, map(pattern.format, count(first)))
    return [arrays[name].shape for name in names]


def _with_backbone(config: SAViConfig, arrays: _Arrays) -> SAViConfig:
    mlp_dim = arrays[f"{_ENCODER}PositionEmbedding_0/MLP_0/dense_mlp_0/kernel"].shape[1]
    feature_side = arrays[f"{_ENCODER}PositionEmbedding_0/pos_embedding"].shape[1]
    config = replace(config, encoder_mlp_dim=mlp_dim)
    # A Flax kernel is [side, side, in, out].
    if kernels := _shapes(arrays, _ENCODER + "CNN_0/conv_{}/kernel"):
        is_medium = kernels[0][3] == 64
        strides = [2 if is_medium else 1] + [1] * (len(kernels) - 1)
        layers = tuple((out, side, stride) for (side, _, _, out), stride in zip(kernels, strides, strict=True))
        return replace(config, encoder_layers=layers, size=strides[0] * feature_side)
    stages: list[int] = []
    while blocks := _shapes(arrays, f"{_ENCODER}ResNet_0/stage{len(stages) + 1}/block{{}}/conv1/kernel", first=1):
        stages.append(len(blocks))
    stride = 2 ** max(len(stages) - 1, 0)
    return replace(config, backbone="resnet", resnet_stages=tuple(stages), size=stride * feature_side)


def _with_transformer(config: SAViConfig, arrays: _Arrays) -> SAViConfig:
    block = _ENCODER + "Transformer_0/TransformerBlock{}/"
    queries = _shapes(arrays, block + "MultiHeadDotProductAttention_0/query/kernel")
    if not queries:
        return config
    dim, heads, _ = queries[0]
    return replace(
        config,
        transformer_layers=len(queries),
        transformer_dim=dim,
        transformer_heads=heads,
        transformer_mlp_dim=arrays[block.format(0) + "MLP_0/dense_mlp_0/kernel"].shape[1],
    )


def _with_predictor(config: SAViConfig, arrays: _Arrays) -> SAViConfig:
    classes = {re.sub(r"_0/.*", "", name) for name in arrays} & _BLOCKS.keys()
    if len(classes) != 1:
        raise ValueError("its predictor is of no known class")
    (flax_class,) = classes
    block = _BLOCKS[flax_class]
    path = f"{flax_class}_0/"
    _, heads, head_dim = arrays[f"{path}MultiHeadDotProductAttention_0/query/kernel"].shape
    norms = len(_shapes(arrays, path + "LayerNorm_{}/scale"))
    return replace(
        config,
        fusion=block.fusion,
        temporal=block.temporal,
        residual=block.residual,
        norm="pre" if norms == block.pre_norms else "post",
        heads=heads,
        qkv_dim=heads * head_dim,
        mlp_dim=len(arrays[f"{path}MLP_0/dense_mlp_0/bias"]),
    )


def _with_decoder(config: SAViConfig, arrays: _Arrays) -> SAViConfig:
    kernels = _shapes(arrays, _DECODER + "CNN_0/conv_{}/kernel")
    grid_side = arrays[f"{_DECODER}PositionEmbedding_0/pos_embedding"].shape[1]
    doublings = round(math.log2(config.size / grid_side))
    readout_channels = [shape[1] for shape in _shapes(arrays, _DECODER + "Readout_0/Dense_{}/Dense_0/kernel")]
    return replace(
        config,
        decoder_dim=kernels[0][3],
        decoder_strides=tuple(2 if layer < doublings else 1 for layer in range(len(kernels))),
        targets=("depth",) * readout_channels.count(1) + ("flow", "rgb")[: readout_channels.count(3)],
    )


PUBLISHED = PublishedWeights(
    title="SAVi",
    prefix="",  # no other family has Flax files, and `implied_config` says what one lacks
    layout=flax_layout,
    implied_config=implied_config,
    unrecorded=unrecorded,
    normalized=normalized,
    layers=(STATM, SlotAttention),
    file_format="flax",
)

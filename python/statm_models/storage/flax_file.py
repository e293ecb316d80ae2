"""The STATM authors' `.flax` checkpoints, which are MessagePack, and the config that their shapes imply."""

import math
import re
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.flax_layout import canonical_path
from statm_models.util.files import errors_named

Arrays = dict[str, np.ndarray]
_ENCODER, _DECODER = "FrameEncoder_0/", "SpatialBroadcastDecoder_0/"
# By Flax class: the variant, and how many norms it has if it is pre-norm. Where that is None, both forms have as many.
_BLOCKS: dict[str, tuple[dict[str, Any], int | None]] = {
    "TransformerBlock": ({"fusion": "none"}, None),
    "TimeSpaceTransformerBlock": ({"fusion": "st"}, None),
    "TimeSpaceTransformerBlock2": ({}, 4),
    "TimeSpaceTransformerBlock3": ({"fusion": "ts"}, 4),
    "TimeSpaceTransformerBlock4": ({"residual": "single"}, 4),
    "TimeSpaceTransformerBlock5": ({"temporal": "as"}, 4),
}


def read_flax(path: Path, subtree: str = "optimizer/target/") -> Arrays:
    """The arrays below `subtree`, by path. The default is the model's weights."""
    with errors_named(path, "not a readable Flax checkpoint ({})", msgpack.UnpackException):
        leaves = _leaves(msgpack.unpackb(path.read_bytes()), "")
        arrays = {name.removeprefix(subtree): _array(leaf) for name, leaf in leaves if name.startswith(subtree)}
    if not arrays:
        raise ValueError(f"{path}: has no {subtree}, so the STATM authors' trainer did not write it")
    return {canonical_path(name): array for name, array in arrays.items()}


def _leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for key, branch in tree.items():
            yield from _leaves(branch, f"{path}{key}/")
    else:
        yield path[:-1], tree


def _array(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, msgpack.ExtType) or leaf.code not in (1, 3):
        raise ValueError("a weight is not an array")
    shape, dtype, data = msgpack.unpackb(leaf.data)
    if dtype not in ("float16", "float32", "float64"):
        raise ValueError(f"a weight has the type {dtype!r:.30}")
    if not data:  # its other sides could claim any size
        raise ValueError("a weight is empty")
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).reshape(shape)


def implied_config(arrays: Arrays) -> SAViConfig:
    """A file does not hold the iterations, the capacity or the strides. They are taken to be the paper's."""
    try:
        hints, hidden = arrays["CoordinateEncoderStateInit_0/MLP_0/dense_mlp_0/kernel"].shape
        dim, _, corrector_qkv_dim = arrays["SlotAttention_0/general_dense_q_0/kernel"].shape
        encoder = _encoder(arrays)
        return SAViConfig(
            dim=dim,
            first_slots="centres" if hints == 2 else "boxes",
            box_mlp_dim=hidden,
            corrector_qkv_dim=corrector_qkv_dim,
            **encoder,
            **_predictor(arrays),
            **_decoder(arrays, encoder["size"]),
        )
    except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"holds no SAVi or STATM-SAVi model: {cause}") from None


def unrecorded(config: SAViConfig) -> list[str]:
    """The settings that a file with this implied config could as well have been trained with otherwise."""
    # The paper trains SAVi++ with 2 iterations, and its configs with 1.
    names = ["iterations"] if config.transformer_layers else []
    ambiguous = [variant["fusion"] for variant, pre_norms in _BLOCKS.values() if pre_norms is None]
    return [*names, "norm"] if config.fusion in ambiguous else names


def _series(arrays: Arrays, pattern: str, first: int = 0) -> list[tuple[int, ...]]:
    """The shapes of the arrays whose names are `pattern` with consecutive numbers."""
    return [arrays[name].shape for name in takewhile(arrays.__contains__, map(pattern.format, count(first)))]


def _encoder(arrays: Arrays) -> dict[str, Any]:
    found: dict[str, Any] = {
        "encoder_mlp_dim": arrays[f"{_ENCODER}PositionEmbedding_0/MLP_0/dense_mlp_0/kernel"].shape[1]
    }
    if kernels := _series(arrays, _ENCODER + "CNN_0/conv_{}/kernel"):
        stride = 2 if kernels[0][3] == 64 else 1  # the medium model's
        strides = [stride] + [1] * (len(kernels) - 1)
        found["encoder_layers"] = tuple(
            (shape[3], shape[0], step) for shape, step in zip(kernels, strides, strict=True)
        )
    else:
        stages = (len(_series(arrays, f"{_ENCODER}ResNet_0/stage{n}/block{{}}/conv1/kernel", 1)) for n in count(1))
        found |= {"backbone": "resnet", "resnet_stages": tuple(takewhile(bool, stages))}
        stride = 2 ** max(len(found["resnet_stages"]) - 1, 0)
    block = _ENCODER + "Transformer_0/TransformerBlock{}/"
    if queries := _series(arrays, block + "MultiHeadDotProductAttention_0/query/kernel"):
        found |= {"transformer_layers": len(queries), "transformer_dim": queries[0][0]}
        found["transformer_heads"] = queries[0][1]
        found["transformer_mlp_dim"] = arrays[block.format(0) + "MLP_0/dense_mlp_0/kernel"].shape[1]
    return found | {"size": stride * arrays[f"{_ENCODER}PositionEmbedding_0/pos_embedding"].shape[1]}


def _predictor(arrays: Arrays) -> dict[str, Any]:
    classes = {re.sub(r"_0/.*", "", name) for name in arrays} & _BLOCKS.keys()
    if len(classes) != 1:
        raise ValueError("its predictor is of no known class")
    (variant, pre_norms), path = _BLOCKS[min(classes)], f"{min(classes)}_0/"
    _, heads, width = arrays[f"{path}MultiHeadDotProductAttention_0/query/kernel"].shape
    if len(_series(arrays, path + "LayerNorm_{}/scale")) == pre_norms:
        variant = variant | {"norm": "pre"}
    return variant | {"heads": heads, "qkv_dim": heads * width, "mlp_dim": len(arrays[f"{path}MLP_0/dense_mlp_0/bias"])}


def _decoder(arrays: Arrays, size: int) -> dict[str, Any]:
    kernels = _series(arrays, _DECODER + "CNN_0/conv_{}/kernel")
    doublings = round(math.log2(size / arrays[f"{_DECODER}PositionEmbedding_0/pos_embedding"].shape[1]))
    readouts = [shape[1] for shape in _series(arrays, _DECODER + "Readout_0/Dense_{}/Dense_0/kernel")]
    return {
        "decoder_dim": kernels[0][3],
        "decoder_strides": tuple(2 if layer < doublings else 1 for layer in range(len(kernels))),
        "targets": ("depth",) * readouts.count(1) + ("flow", "rgb")[: readouts.count(3)],
    }

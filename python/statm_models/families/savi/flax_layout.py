"""Where each array of the published Flax parameter trees lives in our modules."""

import re
from collections.abc import Iterable
from typing import NamedTuple, cast

from torch import Tensor, nn

from statm_kernels import STATM, BroadcastDecoder, SlotAttention
from statm_kernels.toolkit import Conv, PositionEmbedding
from statm_models.families.savi.encoder import Encoder
from statm_models.families.savi.initial_slots import BoxSlots
from statm_models.families.savi.model import SAVi
from statm_models.families.savi.resnet import Block, ResNet
from statm_models.storage.place import Place, Places, with_batch_axis


class _Projection(NamedTuple):
    """The weights of a linear layer that is no module of its own."""

    weight: Tensor
    bias: Tensor


def flax_layout(module: SAVi | STATM | SlotAttention) -> dict[str, Place]:
    """Every Flax path of a model, a STATM block or a SlotAttention layer."""
    if isinstance(module, SAVi):
        return dict(_savi(module))
    if isinstance(module, STATM):
        return dict(_block("", module))
    return dict(_slot_attention("", module))


def canonical_path(path: str) -> str:
    """SAVi++ mixes the slots before its readout and not after. That gives the same values, under other names."""
    return re.sub(r"Readout_0/MLP_(\d+)/dense_mlp_0/", r"Readout_0/Dense_\1/Dense_0/", path)


def _savi(model: SAVi) -> Places:
    if not (
        isinstance(model.initial_slots, BoxSlots)
        and isinstance(model.predictor, STATM)
        and isinstance(model.decoder, BroadcastDecoder)
    ):
        raise ValueError(
            "only models with boxes or centres, the block and a convolutional decoder have a published form to load"
        )
    yield from _mlp("CoordinateEncoderStateInit_0/MLP_0/", model.initial_slots.mlp)
    yield from _encoder("FrameEncoder_0/", model.encoder)
    yield from _slot_attention("SlotAttention_0/", model.corrector)
    yield from _block(f"{_block_class(model.predictor)}_0/", model.predictor)
    yield from _decoder("SpatialBroadcastDecoder_0/", model.decoder, model.targets)


def _encoder(path: str, encoder: Encoder) -> Places:
    if isinstance(encoder.backbone, ResNet):
        yield from _resnet(f"{path}ResNet_0/", encoder.backbone)
    else:
        yield from _cnn(f"{path}CNN_0/", encoder.backbone)
    yield from _position(f"{path}PositionEmbedding_0/", encoder.position)
    yield from _mlp(f"{path}PositionEmbedding_0/MLP_0/", encoder.mlp)
    if encoder.transformer is not None:
        projection, _, *layers = encoder.transformer
        yield from _dense(f"{path}Dense_0/", cast(nn.Linear, projection))
        for index, layer in enumerate(cast(list[nn.TransformerEncoderLayer], layers)):
            yield from _transformer_layer(f"{path}Transformer_0/TransformerBlock{index}/", layer)


def _resnet(path: str, resnet: ResNet) -> Places:
    # Each name has a gap, which "conv" fills for the convolution and "bn" for its norm.
    normed = {f"{path}init_{{}}": resnet.stem}
    for stage, blocks in enumerate(cast(Iterable[Iterable[Block]], resnet.stages), 1):
        for number, block in enumerate(blocks, 1):
            parts = {"{}1": block.first, "{}2": block.second, "proj_{}": block.skip}
            normed |= {f"{path}stage{stage}/block{number}/{name}": part for name, part in parts.items() if part}
    for name, layer in normed.items():
        yield from _conv(name.format("conv") + "/", layer.conv)
        yield from _norm(name.format("bn") + "/", layer.norm)


def _transformer_layer(path: str, layer: nn.TransformerEncoderLayer) -> Places:
    attention = layer.self_attn
    packed = _Projection(weight=attention.in_proj_weight, bias=attention.in_proj_bias)
    yield from _attention(f"{path}MultiHeadDotProductAttention_0/", packed, 0, attention.out_proj, attention.num_heads)
    yield from _norm(f"{path}LayerNorm_0/", layer.norm1)
    yield from _norm(f"{path}LayerNorm_1/", layer.norm2)
    yield from _mlp(f"{path}MLP_0/", nn.Sequential(layer.linear1, layer.linear2))


def _decoder(path: str, decoder: BroadcastDecoder, targets: dict[str, int]) -> Places:
    yield from _position(f"{path}PositionEmbedding_0/", decoder.position)
    yield from _cnn(f"{path}CNN_0/", decoder.convs)
    yield from _dense(f"{path}alpha_logits/", decoder.readout, slice(0, 1))
    row = 1
    for index, channels in enumerate(targets.values()):
        yield from _dense(f"{path}Readout_0/Dense_{index}/Dense_0/", decoder.readout, slice(row, row + channels))
        row += channels


def _block_class(block: STATM) -> str:
    """The published code has a class for each variant."""
    if block.fusion == "none":
        return "TransformerBlock"
    if block.fusion == "st":
        return "TimeSpaceTransformerBlock"
    if block.fusion == "ts":
        return "TimeSpaceTransformerBlock3"
    if block.residual == "single":
        return "TimeSpaceTransformerBlock4"
    return "TimeSpaceTransformerBlock5" if block.temporal == "as" else "TimeSpaceTransformerBlock2"


def _block(path: str, block: STATM) -> Places:
    # Flax numbers layers in the order in which they run.
    attention = block.attention
    # Each branch's q, k and v are three consecutive parts of the packed projection, from the one given here.
    branches = [(0, attention.space_out)]
    if block.fusion != "none":
        branches.append((3, attention.time_out))
    norms = [block.space_norm, block.time_norm, block.memory_norm, block.mlp_norm]
    if block.fusion == "ts":
        branches.reverse()
        norms = [block.time_norm, block.memory_norm, block.space_norm, block.mlp_norm]
    for index, norm in enumerate(norm for norm in norms if norm is not None):
        yield from _norm(f"{path}LayerNorm_{index}/", norm)
    for index, (first, out) in enumerate(branches):
        yield from _attention(
            f"{path}MultiHeadDotProductAttention_{index}/", attention.in_proj, first, out, block.heads
        )
    yield from _mlp(f"{path}MLP_0/", block.mlp)


def _attention(path: str, packed: nn.Linear | _Projection, first: int, out: nn.Linear, heads: int) -> Places:
    for part, name in enumerate(("query", "key", "value"), first):
        yield from _dense(f"{path}{name}/", packed, _rows(part, out.in_features), heads)
    yield f"{path}out/kernel", Place(out.weight, lambda weight: weight.T.unflatten(0, (heads, -1)))
    yield f"{path}out/bias", Place(out.bias)


def _slot_attention(path: str, layer: SlotAttention) -> Places:
    yield from _norm(f"{path}LayerNorm_0/", layer.slot_norm)
    yield from _norm(f"{path}LayerNorm_1/", layer.feature_norm)
    for name, projection in (("q", layer.query), ("k", layer.key), ("v", layer.value)):
        yield from _dense(f"{path}general_dense_{name}_0/", projection, heads=1)
    cell = f"{path}GRU_0/GRUCell_0/"
    for index, gate in enumerate("rzn"):
        yield from _dense(f"{cell}i{gate}/", layer.gru.from_input, _rows(index, layer.dim))
        yield from _dense(f"{cell}h{gate}/", layer.gru.from_state, _rows(index, layer.dim))
    if layer.gru.state_bias is not None:
        yield f"{cell}hn/bias", Place(layer.gru.state_bias)
    if isinstance(layer.mlp, nn.Sequential):
        yield from _mlp(f"{path}MLP_0/", layer.mlp)


def _rows(index: int, count: int) -> slice:
    return slice(index * count, (index + 1) * count)


def _dense(path: str, layer: nn.Linear | _Projection, rows: slice = slice(None), heads: int | None = None) -> Places:
    outputs = (-1,) if heads is None else (heads, -1)
    yield f"{path}kernel", Place(layer.weight, lambda weight: weight[rows].T.unflatten(1, outputs))
    if layer.bias is not None:
        yield f"{path}bias", Place(layer.bias, lambda bias: bias[rows].unflatten(0, outputs))


def _norm(path: str, norm: nn.LayerNorm | nn.GroupNorm) -> Places:
    yield f"{path}scale", Place(norm.weight)
    yield f"{path}bias", Place(norm.bias)


def _mlp(path: str, mlp: nn.Sequential) -> Places:
    if isinstance(mlp[0], nn.LayerNorm):
        yield from _norm(f"{path}LayerNorm_0/", mlp[0])
    for index, layer in enumerate(layer for layer in mlp if isinstance(layer, nn.Linear)):
        yield from _dense(f"{path}dense_mlp_{index}/", layer)


def _cnn(path: str, cnn: Iterable[nn.Module]) -> Places:
    for index, conv in enumerate(cnn):
        yield from _conv(f"{path}conv_{index}/", cast(Conv, conv))


def _conv(path: str, conv: Conv) -> Places:
    yield f"{path}kernel", Place(conv.weight, lambda weight: weight.permute(2, 3, 1, 0))
    if conv.bias is not None:
        yield f"{path}bias", Place(conv.bias)


def _position(path: str, position: PositionEmbedding) -> Places:
    yield from _dense(f"{path}dense_pe_0/", position.project)
    yield f"{path}pos_embedding", Place(position.grid, with_batch_axis, fixed=True)

"""Where the weights in the authors' Lightning checkpoints live in our model, and the config that their shapes imply."""

import math
from collections.abc import Mapping
from itertools import count, takewhile
from typing import cast

from torch import nn

from statm_models.families.record import PublishedWeights
from statm_models.families.slotcontrast.config import SlotContrastConfig
from statm_models.families.slotcontrast.model import SlotContrast
from statm_models.families.slotcontrast.predictors import SlotTransformer
from statm_models.storage.place import Place, Places, layer_places, with_batch_axis
from statm_models.storage.state_dicts import StateDict, has_prefix
from statm_models.tracking.published_gru import gru_places

_BACKBONE = "encoder.module.backbone.model."
_PROJECTION = "encoder.module.output_transform.layers."
_CORRECTOR = "processor.module.corrector."
_PREDICTOR = "processor.module.predictor.blocks.0."
_DECODER = "decoder.module.mlp.layers."
_POSITIONS = "decoder.module.pos_emb"

# The backbones of the authors' configs, by their features' width and their patch size.
_BACKBONES = {
    (384, 14): "vit_small_patch14_dinov2.lvd142m",
    (768, 14): "vit_base_patch14_dinov2.lvd142m",
    (1024, 14): "vit_large_patch14_dinov2.lvd142m",
    (384, 8): "vit_small_patch8_224.dino",
    (384, 16): "vit_small_patch16_224.dino",
    (768, 8): "vit_base_patch8_224.dino",
    (768, 16): "vit_base_patch16_224.dino",
}
_DINOV2_PATCH_SIZE = 14


def slotcontrast_layout(model: SlotContrast) -> dict[str, Place]:
    """The place of each entry of the published state dict. The backbone's are only compared with ours."""
    if model.config.predictor == "statm":
        raise ValueError("SlotContrast with STATM has no published weights")
    corrector = model.corrector
    layers: dict[str, nn.Module] = {
        f"{_CORRECTOR}to_q": corrector.query,
        f"{_CORRECTOR}to_k": corrector.key,
        f"{_CORRECTOR}to_v": corrector.value,
        f"{_CORRECTOR}norm_features": corrector.feature_norm,
        f"{_CORRECTOR}norm_slots": corrector.slot_norm,
        f"{_CORRECTOR}mlp.layers": cast(nn.Module, corrector.mlp),
    }
    # Their ReLUs take numbers too.
    for number, layer in zip((0, 1, 3), model.encoder.projection, strict=True):
        layers[f"{_PROJECTION}{number}"] = layer
    for number, layer in enumerate(model.decoder.layers):
        layers[f"{_DECODER}{2 * number}"] = layer
    places = dict(layer_places("", layers))
    places["initializer.slots"] = Place(model.initial_slots.slots, with_batch_axis)
    places[_POSITIONS] = Place(model.decoder.position, lambda position: position[None, None])
    places.update(gru_places(_CORRECTOR, corrector))
    if isinstance(model.predictor, SlotTransformer):
        places.update(_predictor_places(model.predictor))
    backbone = model.encoder.backbone
    mismatch = f"is not as in {backbone.name}; set backbone to the one that these weights were trained with"
    for name, weight in backbone.vit.state_dict().items():
        places[_BACKBONE + name] = Place(weight, fixed=True, mismatch=mismatch)
    return places


def _predictor_places(predictor: SlotTransformer) -> Places:
    layers: Mapping[str, nn.Module] = {
        "norm1": predictor.attention_norm,
        "self_attn.qkv": predictor.qkv,
        "self_attn.out_proj": predictor.output,
        "norm2": predictor.mlp_norm,
        "linear1": predictor.mlp[0],
        "linear2": predictor.mlp[1],
    }
    return layer_places(_PREDICTOR, layers)


def implied_config(weights: StateDict) -> SlotContrastConfig:
    """What no shape tells is left at the config's default, which is the published value."""
    if "initializer.log_std" in weights or has_prefix(weights, "decoder.module.allocator."):
        raise ValueError("holds VideoSAUR, with random first slots or a Mixer decoder; we read only SlotContrast")
    _, slots, dim = weights["initializer.slots"].shape
    projection_dim, width = weights[f"{_PROJECTION}1.weight"].shape
    patch_embedding = weights.get(f"{_BACKBONE}patch_embed.proj.weight")
    patch_size = _DINOV2_PATCH_SIZE if patch_embedding is None else patch_embedding.shape[-1]
    decoder_biases = takewhile(weights.__contains__, (f"{_DECODER}{number}.bias" for number in count(0, 2)))
    mlp_dim = len(weights[f"{_CORRECTOR}mlp.layers.1.weight"])
    return SlotContrastConfig(
        # Unless the user names the backbone, the error that it is not found shows this description.
        backbone=_BACKBONES.get((width, patch_size), f"a ViT of width {width} with patches of {patch_size}"),
        size=math.isqrt(weights[_POSITIONS].shape[2]) * patch_size,
        slots=slots,
        dim=dim,
        projection_dim=None if projection_dim == 2 * width else projection_dim,
        mlp_dim=None if mlp_dim == 4 * dim else mlp_dim,
        predictor="transformer" if has_prefix(weights, _PREDICTOR) else "none",
        decoder_dims=tuple(len(weights[name]) for name in decoder_biases)[:-1],
    )


PUBLISHED = PublishedWeights(
    title="SlotContrast",
    prefix=_CORRECTOR,
    layout=slotcontrast_layout,
    implied_config=implied_config,
    unrecorded=lambda _: ("first_iterations", "iterations", "heads"),
)

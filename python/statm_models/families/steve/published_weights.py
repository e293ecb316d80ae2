"""Where the published STEVE's weights live in our model, and the config that their shapes imply."""

import math
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, cast

import torch
from torch import nn

from statm_kernels import SlotAttention
from statm_models.families.record import PublishedWeights
from statm_models.families.steve.config import PATCH, STEVEConfig
from statm_models.families.steve.dvae import DVAE
from statm_models.families.steve.model import STEVE
from statm_models.families.steve.predictor import Predictor
from statm_models.families.steve.token_decoder import TokenDecoder
from statm_models.storage.place import Place, Places, layer_places, with_batch_axis
from statm_models.storage.state_dicts import StateDict, count_layers
from statm_models.tracking.plain_encoder import PlainEncoder
from statm_models.tracking.published_gru import gru_places
from statm_models.tracking.unconditioned import GaussianSlots

_ENCODER = "steve_encoder."
_SAVI = "steve_encoder.savi."
_DECODER = "steve_decoder."


def steve_layout(model: STEVE) -> dict[str, Place]:
    """The place of each entry of the published state dict."""
    places = dict(_dvae(model.dvae))
    places.update(_encoder(cast(PlainEncoder, model.encoder)))
    places[f"{_ENCODER}slot_proj.weight"] = Place(model.to_context.weight)
    places.update(_slot_attention(model.initial_slots, model.corrector))
    places.update(_predictor(model.predictor))
    places.update(_token_decoder(model.decoder))
    return places


def _dvae(dvae: DVAE) -> Places:
    first, *doublings, last = _items(dvae.decoder)
    layers = {"encoder.0.m": dvae.patches, "encoder.7": dvae.encoder[6], "decoder.0.m": first, "decoder.11": last}
    for number, layer in enumerate(list(dvae.encoder)[:6], 1):
        layers[f"encoder.{number}.m"] = layer
    for start, doubling in zip((1, 6), doublings, strict=True):
        for number, layer in enumerate((doubling.conv, *doubling.mlp), start):
            layers[f"decoder.{number}.m"] = layer
    yield from layer_places("dvae.", layers, as_convolutions=True)


def _encoder(encoder: PlainEncoder) -> Places:
    convs = dict(zip(("cnn.0.m", "cnn.1.m", "cnn.2.m", "cnn.3"), encoder.convs, strict=True))
    convs["pos.projection"] = encoder.position.project
    yield from layer_places(_ENCODER, convs, as_convolutions=True)
    yield from layer_places(_ENCODER, dict(zip(("layer_norm", "mlp.0", "mlp.2"), encoder.mlp, strict=True)))
    yield f"{_ENCODER}pos.pe", Place(encoder.position.grid.movedim(2, 0)[None], fixed=True)


def _slot_attention(initial_slots: GaussianSlots, corrector: SlotAttention) -> Places:
    yield f"{_SAVI}slot_mu", Place(initial_slots.mean, with_batch_axis)
    yield f"{_SAVI}slot_log_sigma", Place(initial_slots.log_deviation, with_batch_axis)
    mlp = cast(nn.Sequential, corrector.mlp)
    layers = {
        "norm_inputs": corrector.feature_norm,
        "norm_slots": corrector.slot_norm,
        "norm_mlp": mlp[0],
        "project_q": corrector.query,
        "project_k": corrector.key,
        "project_v": corrector.value,
        "mlp.0": mlp[1],
        "mlp.2": mlp[3],
    }
    yield from layer_places(_SAVI, layers)
    yield from gru_places(_SAVI, corrector)


def _predictor(predictor: Predictor) -> Places:
    yield from layer_places(_SAVI, {"predictor.layer_norm": predictor.norm})
    for number, block in enumerate(_items(predictor.blocks)):
        path = f"{_SAVI}predictor.blocks.{number}."
        attention = block.attention
        if attention.temporal:
            raise ValueError("STATM-STEVE has no published weights")
        yield from layer_places(path, {"attn_layer_norm": block.norm, "attn.proj_o": attention.space_out})
        yield from _feed_forward(path, block.mlp)
        for part, letter in enumerate("qkv"):
            rows = slice(part * attention.dim, (part + 1) * attention.dim)
            yield f"{path}attn.proj_{letter}.weight", Place(attention.in_proj.weight, itemgetter(rows))


def _token_decoder(decoder: TokenDecoder) -> Places:
    yield f"{_DECODER}bos", Place(decoder.start, lambda start: start[None, None])
    yield f"{_DECODER}pos.pe", Place(decoder.positions, with_batch_axis)
    layers = {"dict.dictionary": decoder.embedding, "tf.layer_norm": decoder.norm, "head": decoder.head}
    yield from layer_places(_DECODER, layers)
    tokens = len(decoder.positions) - 1
    causal_mask = torch.ones(tokens, tokens).triu(1)
    for number, block in enumerate(decoder.blocks):
        path = f"{_DECODER}tf.blocks.{number}."
        yield f"{path}self_attn_mask", Place(causal_mask, fixed=True)
        yield from _feed_forward(path, block.mlp)
        for name, attention in (("self_attn", block.own), ("encoder_decoder_attn", block.cross)):
            layers = {
                f"{name}_layer_norm": attention.norm,
                f"{name}.proj_q": attention.query,
                f"{name}.proj_k": attention.key,
                f"{name}.proj_v": attention.value,
                f"{name}.proj_o": attention.out,
            }
            yield from layer_places(path, layers)


def _items(container: Iterable[nn.Module]) -> list[Any]:
    """torch does not type the layers in a ModuleList or a Sequential."""
    return list(container)


def _feed_forward(path: str, mlp: nn.Sequential) -> Places:
    return layer_places(path, {"ffn_layer_norm": mlp[0], "ffn.0": mlp[1], "ffn.2": mlp[2]})


def implied_config(weights: StateDict) -> STEVEConfig:
    """What no shape tells is left at the config's default, which is the published value."""
    vocabulary, model_dim = weights[f"{_DECODER}head.weight"].shape
    slot_mlp_dim, dim = weights[f"{_SAVI}mlp.0.weight"].shape
    tokens = weights[f"{_DECODER}pos.pe"].shape[1] - 1
    return STEVEConfig(
        size=PATCH * math.isqrt(tokens),
        dim=dim,
        slot_mlp_dim=slot_mlp_dim,
        cnn_dim=len(weights[f"{_ENCODER}cnn.0.m.weight"]),
        model_dim=model_dim,
        predictor_blocks=count_layers(weights, _SAVI + "predictor.blocks.{}.ffn.0.weight"),
        vocabulary=vocabulary,
        decoder_blocks=count_layers(weights, _DECODER + "tf.blocks.{}.ffn.0.weight"),
    )


PUBLISHED = PublishedWeights(
    title="STEVE",
    prefix=_ENCODER,
    layout=steve_layout,
    implied_config=implied_config,
    unrecorded=lambda _: ("slots", "iterations", "heads", "decoder_heads"),
)

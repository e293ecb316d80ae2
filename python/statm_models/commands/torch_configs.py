"""The configs that the state dicts of the published STEVE, SlotFormer and Aloe imply.

What no shape tells is left at the config's default, which is the published value.
"""

import math
from collections.abc import Mapping
from itertools import count

from torch import Tensor

from statm_models.families.aloe.config import AloeConfig
from statm_models.families.dynamics.config import DynamicsConfig
from statm_models.families.extractor.config import ExtractorConfig
from statm_models.families.steve.config import PATCH, STEVEConfig

Weights = Mapping[str, Tensor]


def steve_config(weights: Weights) -> STEVEConfig:
    savi = "steve_encoder.savi."
    vocabulary, model_dim = weights["steve_decoder.head.weight"].shape
    slot_mlp_dim, dim = weights[f"{savi}mlp.0.weight"].shape
    tokens = weights["steve_decoder.pos.pe"].shape[1] - 1
    return STEVEConfig(
        size=PATCH * math.isqrt(tokens),
        dim=dim,
        slot_mlp_dim=slot_mlp_dim,
        cnn_dim=len(weights["steve_encoder.cnn.0.m.weight"]),
        model_dim=model_dim,
        predictor_blocks=_count(weights, savi + "predictor.blocks.{}.ffn.0.weight"),
        vocabulary=vocabulary,
        decoder_blocks=_count(weights, "steve_decoder.tf.blocks.{}.ffn.0.weight"),
    )


def extractor_config(weights: Weights) -> ExtractorConfig:
    _, slots, dim = weights["init_latents"].shape
    size, decoder_strides = _decoder_size_and_strides(weights)
    return ExtractorConfig(
        size=size,
        slots=slots,
        dim=dim,
        cnn_dim=len(weights["encoder.0.0.weight"]),
        feature_dim=len(weights["slot_attention.norm_inputs.weight"]),
        slot_mlp_dim=len(weights["slot_attention.mlp.1.weight"]),
        decoder_dim=len(weights["decoder.0.0.bias"]),
        decoder_strides=decoder_strides,
    )


def dynamics_config(weights: Weights) -> DynamicsConfig:
    layer = "rollouter.transformer_encoder.layers.{}.linear1.weight"
    dim, slot_dim = weights["rollouter.in_proj.weight"].shape
    size, decoder_strides = _decoder_size_and_strides(weights)
    return DynamicsConfig(
        kind="slotformer",
        slot_dim=slot_dim,
        dim=dim,
        mlp_dim=len(weights[layer.format(0)]),
        layers=_count(weights, layer),
        capacity=weights["rollouter.enc_t_pe"].shape[1],
        size=size,
        decoder_dim=len(weights["decoder.0.0.bias"]),
        decoder_strides=decoder_strides,
    )


def aloe_config(weights: Weights) -> AloeConfig:
    path, usual = "transformer_model.", AloeConfig()
    layer = path + "transformer_encoder.layers.{}.linear1.weight"
    _, tokens, dim = weights[f"{path}transformer_encoder.pos_embedding"].shape
    embedding_dim = weights[f"{path}q_embedding.weight"].shape[1]
    slot_tokens = tokens - 1 - usual.question_words - usual.choice_words
    return AloeConfig(
        slot_count=max(slot_tokens // usual.frames, 1),
        slot_dim=weights[f"{path}vision_in_proj.weight"].shape[1] - 2,
        embedding_dim=embedding_dim,
        heads=dim // (embedding_dim + 4),
        mlp_dim=len(weights[layer.format(0)]),
        layers=_count(weights, layer),
        answer_dim=len(weights[f"{path}cls_answer_mlp.0.weight"]),
    )


def _decoder_size_and_strides(weights: Weights) -> tuple[int, tuple[int, ...]]:
    """In the published configs, every transposed convolution but the last doubles the side."""
    doublings = max(_count(weights, "decoder.{}.0.weight") - 1, 0)
    return weights["decoder_pos_embedding.grid"].shape[1] * 2**doublings, (2,) * doublings + (1,)


def _count(weights: Weights, pattern: str) -> int:
    """How many names are `pattern` with consecutive numbers from 0."""
    return next(number for number in count() if pattern.format(number) not in weights)

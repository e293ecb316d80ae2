"""Where the published SlotFormer's weights live in our model, and the config that their shapes imply."""

import torch

from statm_kernels.toolkit import age_codes
from statm_models.families.dynamics.config import DynamicsConfig
from statm_models.families.dynamics.model import Dynamics
from statm_models.families.extractor.published_weights import decoder_places, implied_decoder
from statm_models.families.record import PublishedWeights
from statm_models.storage.place import Place, layer_places
from statm_models.storage.state_dicts import StateDict, count_layers


def dynamics_layout(model: Dynamics) -> dict[str, Place]:
    """The place of each entry of the published state dict."""
    config = model.config
    if config.kind != "slotformer":
        raise ValueError("the STATM dynamics model has no published weights")
    places = dict(layer_places("", {"rollouter": model.predictor}))
    if config.ages:
        codes = age_codes(config.capacity, config.dim, next(model.parameters()))
        # Their angles were computed in float32, whose error grows with the age.
        tolerance = config.capacity * torch.finfo(torch.float32).eps
        places["rollouter.enc_t_pe"] = Place(codes.flip(0)[None], fixed=True, tolerance=tolerance)
    if model.decoder is not None:
        places.update(decoder_places(model.decoder))
    return places


def implied_config(weights: StateDict) -> DynamicsConfig:
    """What no shape tells is left at the config's default, which is the published value."""
    layer = "rollouter.transformer_encoder.layers.{}.linear1.weight"
    dim, slot_dim = weights["rollouter.in_proj.weight"].shape
    decoder = implied_decoder(weights)
    return DynamicsConfig(
        kind="slotformer",
        slot_dim=slot_dim,
        dim=dim,
        mlp_dim=len(weights[layer.format(0)]),
        layers=count_layers(weights, layer),
        capacity=weights["rollouter.enc_t_pe"].shape[1],
        size=decoder.size,
        decoder_dim=decoder.dim,
        decoder_strides=decoder.strides,
    )


PUBLISHED = PublishedWeights(
    title="SlotFormer",
    prefix="rollouter.",
    layout=dynamics_layout,
    implied_config=implied_config,
    unrecorded=lambda _: ("heads", "stride", "size"),
)

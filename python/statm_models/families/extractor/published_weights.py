"""Where the weights of SlotFormer's published SAVi live in our extractor, and the config that their shapes imply."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

from torch import Tensor, nn

from statm_kernels import BroadcastDecoder
from statm_kernels.toolkit import Conv
from statm_models.families.extractor.config import ExtractorConfig
from statm_models.families.extractor.model import Extractor, SlotMLP
from statm_models.families.record import PublishedWeights
from statm_models.storage.place import Place, Places, as_1x1_kernel, layer_places, with_batch_axis
from statm_models.storage.published_arrays import Array
from statm_models.storage.state_dicts import StateDict, count_layers
from statm_models.tracking.published_gru import gru_places
from statm_models.tracking.unconditioned import LearnedSlots


def extractor_layout(model: Extractor) -> dict[str, Place]:
    """The place of each entry of the published state dict."""
    if model.config.predictor != "mlp":
        raise ValueError("the extractor with STATM has no published weights")
    encoder = model.encoder
    corrector = model.corrector
    predictor = cast(SlotMLP, model.predictor)
    layers: dict[str, nn.Module] = {
        "encoder_pos_embedding.dense": encoder.position.project,
        "kernel_dist_layer.0": model.sampler,
        "predictor.ln": predictor.norm,
        "predictor.mlp": predictor.mlp,
        "slot_attention.norm_inputs": corrector.feature_norm,
        "slot_attention.project_q.0": corrector.slot_norm,
        "slot_attention.project_q.1": corrector.query,
        "slot_attention.project_k": corrector.key,
        "slot_attention.project_v": corrector.value,
        "slot_attention.mlp": cast(nn.Module, corrector.mlp),
    }
    for number, conv in enumerate(encoder.convs):
        layers[f"encoder.{number}.0"] = conv
    # Their number 2 is the ReLU.
    for number, layer in zip((0, 1, 3), encoder.mlp, strict=True):
        layers[f"encoder_out_layer.{number}"] = layer
    places = dict(layer_places("", layers))
    places["encoder_pos_embedding.grid"] = Place(encoder.position.grid[None], fixed=True)
    places["init_latents"] = Place(cast(LearnedSlots, model.initial_slots).slots, with_batch_axis)
    places.update(gru_places("slot_attention.", corrector))
    places.update(decoder_places(model.decoder))
    return places


def decoder_places(decoder: BroadcastDecoder) -> Places:
    """Those of the decoder, of which the published SlotFormer holds a copy."""
    yield from layer_places("", {"decoder_pos_embedding.dense": decoder.position.project})
    yield "decoder_pos_embedding.grid", Place(decoder.position.grid[None], fixed=True)
    for number, conv in enumerate(cast(Iterable[Conv], decoder.convs)):
        # Theirs are transposed convolutions, whose kernels are [in, out, ...] and mirrored.
        kernel = Place(conv.weight, lambda weight: weight.transpose(0, 1), convert=lambda array: array.flip(2, 3))
        yield f"decoder.{number}.0.weight", kernel
        yield f"decoder.{number}.0.bias", Place(cast(Tensor, conv.bias))
    readout = f"decoder.{len(decoder.convs)}"
    yield f"{readout}.weight", Place(decoder.readout.weight, as_1x1_kernel, convert=_mask_logit_first)
    yield f"{readout}.bias", Place(decoder.readout.bias, convert=_mask_logit_first)


def _mask_logit_first(array: Tensor) -> Tensor:
    """Theirs comes last."""
    return array.roll(1, 0)


class DecoderSizes(NamedTuple):
    """The fields of a config that describe the decoder."""

    size: int
    dim: int
    strides: tuple[int, ...]


def implied_decoder(weights: StateDict) -> DecoderSizes:
    """In the published configs, every transposed convolution but the last doubles the side."""
    doublings = max(count_layers(weights, "decoder.{}.0.weight") - 1, 0)
    return DecoderSizes(
        size=weights["decoder_pos_embedding.grid"].shape[1] * 2**doublings,
        dim=len(weights["decoder.0.0.bias"]),
        strides=(2,) * doublings + (1,),
    )


def implied_config(weights: StateDict) -> ExtractorConfig:
    """What no shape tells is left at the config's default, which is the published value."""
    _, slots, dim = weights["init_latents"].shape
    decoder = implied_decoder(weights)
    return ExtractorConfig(
        size=decoder.size,
        slots=slots,
        dim=dim,
        cnn_dim=len(weights["encoder.0.0.weight"]),
        feature_dim=len(weights["slot_attention.norm_inputs.weight"]),
        slot_mlp_dim=len(weights["slot_attention.mlp.1.weight"]),
        decoder_dim=decoder.dim,
        decoder_strides=decoder.strides,
    )


def _without_unused(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The published model has a layer that it never calls."""
    return {name: array for name, array in arrays.items() if not name.startswith("prior_slot_layer.")}


PUBLISHED = PublishedWeights(
    title="SlotFormer's SAVi",
    prefix="init_latents",
    layout=extractor_layout,
    implied_config=implied_config,
    unrecorded=lambda _: ("iterations",),
    normalized=_without_unused,
)

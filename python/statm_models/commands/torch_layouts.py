"""Where the weights of the published STEVE, SlotFormer and Aloe live in our models."""

from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from statm_kernels.toolkit import age_codes
from statm_models.storage.place import Place

_Places = Iterator[tuple[str, Place]]
# The published Aloe appends one of these to each token, to tell its kind.
_ALOE_TAGS = {
    "text": (1.0, 0.0),
    "vision": (0.0, 1.0),
    "cls": (0.0, 1.0),
    "mc_question": (1.0, 0.0),
    "mc_choice": (0.0, 1.0),
}


def is_unused(name: str) -> bool:
    """SlotFormer's SAVi has a layer that it never calls."""
    return name.startswith("prior_slot_layer.")


def _as_1x1(weight: Tensor) -> Tensor:
    return weight[:, :, None, None]


def _layers(prefix: str, layers: Mapping[str, Any], view: Any = None) -> _Places:
    """`view` applies to the weights of linear layers."""
    for name, layer in layers.items():
        for key, tensor in layer.named_parameters():
            yield f"{prefix}{name}.{key}", Place(tensor, view) if view and tensor.ndim == 2 else Place(tensor)


def _gru(prefix: str, gru: Any) -> _Places:
    tensors = gru.from_input.weight, gru.from_state.weight, gru.from_input.bias, gru.state_bias
    for name, tensor in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), tensors, strict=True):
        yield f"{prefix}gru.{name}", Place(tensor)


def _feed_forward(mlp: Any) -> dict[str, Any]:
    return {"ffn_layer_norm": mlp[0], "ffn.0": mlp[1], "ffn.2": mlp[2]}


def steve_layout(model: Any) -> _Places:
    dvae, encoder, corrector, savi = model.dvae, model.encoder, model.corrector, "steve_encoder.savi."
    first, *doublings, last = dvae.decoder
    convs = {"encoder.0.m": dvae.patches, "encoder.7": dvae.encoder[6], "decoder.0.m": first, "decoder.11": last}
    convs |= {f"encoder.{number}.m": layer for number, layer in enumerate(dvae.encoder[:6], 1)}
    for start, doubling in zip((1, 6), doublings, strict=True):
        convs |= {f"decoder.{number}.m": layer for number, layer in enumerate((doubling.conv, *doubling.mlp), start)}
    yield from _layers("dvae.", convs, _as_1x1)
    cnn = dict(zip(("cnn.0.m", "cnn.1.m", "cnn.2.m", "cnn.3"), encoder.convs, strict=True))
    yield from _layers("steve_encoder.", cnn | {"pos.projection": encoder.position.project}, _as_1x1)
    yield from _layers("steve_encoder.", dict(zip(("layer_norm", "mlp.0", "mlp.2"), encoder.mlp, strict=True)))
    yield "steve_encoder.pos.pe", Place(encoder.position.grid.movedim(2, 0)[None], fixed=True)
    yield "steve_encoder.slot_proj.weight", Place(model.to_context.weight)
    yield f"{savi}slot_mu", Place(model.initial_slots.mean, itemgetter(None))
    yield f"{savi}slot_log_sigma", Place(model.initial_slots.log_deviation, itemgetter(None))
    parts = {"norm_inputs": corrector.feature_norm, "norm_slots": corrector.slot_norm, "norm_mlp": corrector.mlp[0]}
    parts |= {"project_q": corrector.query, "project_k": corrector.key, "project_v": corrector.value}
    parts |= {"mlp.0": corrector.mlp[1], "mlp.2": corrector.mlp[3], "predictor.layer_norm": model.predictor.norm}
    yield from (*_layers(savi, parts), *_gru(savi, corrector.gru))
    for number, block in enumerate(model.predictor.blocks):
        path, attention = f"{savi}predictor.blocks.{number}.", block.attention
        if attention.temporal:
            raise ValueError("STATM-STEVE has no published weights")
        yield from _layers(
            path, {"attn_layer_norm": block.norm, "attn.proj_o": attention.space_out} | _feed_forward(block.mlp)
        )
        for part, letter in enumerate("qkv"):
            rows = slice(part * attention.dim, (part + 1) * attention.dim)
            yield f"{path}attn.proj_{letter}.weight", Place(attention.in_proj.weight, itemgetter(rows))
    yield from _token_decoder("steve_decoder.", model.decoder)


def _token_decoder(path: str, decoder: Any) -> _Places:
    yield f"{path}bos", Place(decoder.start, itemgetter((None, None)))
    yield f"{path}pos.pe", Place(decoder.positions, itemgetter(None))
    yield from _layers(
        path, {"dict.dictionary": decoder.embedding, "tf.layer_norm": decoder.norm, "head": decoder.head}
    )
    tokens = len(decoder.positions) - 1
    future = torch.ones(tokens, tokens).triu(1)
    for number, block in enumerate(decoder.blocks):
        yield f"{path}tf.blocks.{number}.self_attn_mask", Place(future, fixed=True)
        parts = _feed_forward(block.mlp)
        for name, each in (("self_attn", block.own), ("encoder_decoder_attn", block.cross)):
            projections = zip("qkvo", (each.query, each.key, each.value, each.out), strict=True)
            parts |= {f"{name}_layer_norm": each.norm} | {
                f"{name}.proj_{letter}": layer for letter, layer in projections
            }
        yield from _layers(f"{path}tf.blocks.{number}.", parts)


def extractor_layout(model: Any) -> _Places:
    encoder, corrector, predictor = model.encoder, model.corrector, model.predictor
    if model.config.predictor != "mlp":
        raise ValueError("the extractor with STATM has no published weights")
    yield "encoder_pos_embedding.grid", Place(encoder.position.grid[None], fixed=True)
    yield "init_latents", Place(model.initial_slots.slots, itemgetter(None))
    parts = {f"encoder.{number}.0": conv for number, conv in enumerate(encoder.convs)}
    parts |= dict(zip(("encoder_out_layer.0", "encoder_out_layer.1", "encoder_out_layer.3"), encoder.mlp, strict=True))
    parts |= {"encoder_pos_embedding.dense": encoder.position.project, "kernel_dist_layer.0": model.sampler}
    yield from _layers("", parts | {"predictor.ln": predictor.norm, "predictor.mlp": predictor.mlp})
    parts = {"norm_inputs": corrector.feature_norm, "project_q.0": corrector.slot_norm, "project_q.1": corrector.query}
    parts |= {"project_k": corrector.key, "project_v": corrector.value, "mlp": corrector.mlp}
    yield from (*_layers("slot_attention.", parts), *_gru("slot_attention.", corrector.gru), *_decoder(model.decoder))


def _decoder(decoder: Any) -> _Places:
    yield from _layers("", {"decoder_pos_embedding.dense": decoder.position.project})
    yield "decoder_pos_embedding.grid", Place(decoder.position.grid[None], fixed=True)
    for number, conv in enumerate(decoder.convs):
        yield (
            f"decoder.{number}.0.weight",
            Place(conv.weight, lambda x: x.transpose(0, 1), convert=lambda x: x.flip(2, 3)),
        )
        yield f"decoder.{number}.0.bias", Place(conv.bias)
    # Their mask logit comes last, and ours first.
    last = f"decoder.{len(decoder.convs)}"
    yield f"{last}.weight", Place(decoder.readout.weight, _as_1x1, convert=lambda x: x.roll(1, 0))
    yield f"{last}.bias", Place(decoder.readout.bias, convert=lambda x: x.roll(1, 0))


def dynamics_layout(model: Any) -> _Places:
    if model.config.kind != "slotformer":
        raise ValueError("the STATM dynamics model has no published weights")
    yield from _layers("", {"rollouter": model.predictor})
    if model.config.ages:
        codes = age_codes(model.config.capacity, model.config.dim, next(model.parameters()))
        yield "rollouter.enc_t_pe", Place(codes.flip(0)[None], fixed=True)
    if model.decoder is not None:
        yield from _decoder(model.decoder)


def aloe_layout(model: Any) -> _Places:
    for kind, tag in _ALOE_TAGS.items():
        yield f"transformer_model.{kind}_token", Place(torch.tensor(tag), fixed=True)
    yield "transformer_model.CLS", Place(model.summary)
    yield "transformer_model.transformer_encoder.pos_embedding", Place(model.positions)
    parts = {"q_embedding": model.embedding, "q_in_proj": model.from_word, "vision_in_proj": model.from_slot}
    parts |= {
        "transformer_encoder": model.encoder,
        "cls_answer_mlp": model.to_answer,
        "mc_answer_mlp": model.to_verdict,
    }
    yield from _layers("transformer_model.", parts)

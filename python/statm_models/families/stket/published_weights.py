"""Where each entry of the released STKET's state dict lives in our model, and the config that its shapes imply."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from operator import itemgetter
from typing import TYPE_CHECKING

import torch
from torch import nn

from statm_models.families.record import FrozenModel, PublishedWeights
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.knowledge import Knowledge
from statm_models.families.stket.layers import Layer, Stack
from statm_models.families.stket.model import STKET
from statm_models.families.stket.projections import FoldedProjection
from statm_models.storage.place import Place, Places
from statm_models.storage.published_arrays import Array
from statm_models.storage.state_dicts import StateDict, expect_fit

if TYPE_CHECKING:
    from statm_models.families.stket.detector import Detector

_STACKS = {"skel": "spatial_encoder.encoder", "tkel": "temporal_decoder.decoder", "sta": "ensemble_decoder.decoder"}
_HEADS = {"skel": "spa", "tkel": "tem", "sta": "ens"}


def _is_unused(name: str) -> bool:
    """The release has heads that no loss trains, and its norms count batches to no effect."""
    return name.endswith("num_batches_tracked") or name.startswith(
        ("a_rel_compress.", "s_rel_compress.", "c_rel_compress.")
    )


def unpacked(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Without what is unused, and with each packed projection as three arrays."""
    result: dict[str, Array] = {}
    for name, array in arrays.items():
        if ".in_proj_" in name and len(array) % 3 == 0:
            third = len(array) // 3
            result |= {f"{name}[{part}]": array[i * third : (i + 1) * third] for i, part in enumerate("qkv")}
        elif not _is_unused(name):
            result[name] = array
    return result


def stket_layout(model: STKET) -> dict[str, Place]:
    """The place of each entry of the released state dict, once that is `unpacked`."""
    if model.config.sta_input != "mean":
        raise ValueError("only the released form of STKET has published names for its weights")
    if any(isinstance(module, FoldedProjection) for module in model.modules()):
        raise ValueError("a folded model takes no weights; load them first, and then fold")
    pairs = model.pairs
    classifier = model.classifier
    layers = {
        "subj_fc": pairs.person,
        "obj_fc": pairs.object,
        "vr_fc": pairs.visual,
        "union_func1": pairs.union,
        "conv.0": pairs.mask_convs[0],
        "conv.2": pairs.mask_norms[0],
        "conv.4": pairs.mask_convs[1],
        "conv.6": pairs.mask_norms[1],
        "obj_embed": pairs.person_embedding,
        "obj_embed2": pairs.object_embedding,
        "object_classifier.pos_embed.0": classifier.box_norm,
        "object_classifier.pos_embed.1": classifier.box,
        "object_classifier.decoder_lin.0": classifier.hidden,
        "object_classifier.decoder_lin.1": classifier.norm,
        "object_classifier.decoder_lin.3": classifier.out,
    }
    places = {key: place for name, layer in layers.items() for key, place in _layer(name, layer)}
    places["object_classifier.obj_embed.weight"] = Place(classifier.embedding)
    for name, head in model.heads.items():
        places |= _stack(_STACKS[name], getattr(model, name))
        places |= _heads(_HEADS[name], head, model.config)
        if name != "sta":
            places |= _knowledge(_STACKS[name].partition(".")[0], getattr(model, f"{name}_knowledge"))
    return places


def _layer(path: str, layer: nn.Module | None) -> Places:
    for name, tensor in ({} if layer is None else layer.state_dict(keep_vars=True)).items():
        if not _is_unused(name):
            yield f"{path}.{name}", Place(tensor)


def _stack(path: str, stack: Stack) -> Places:
    if stack.codes is not None:
        yield f"{path.partition('.')[0]}.position_embedding.weight", Place(stack.codes)
    for index, layer in enumerate(stack.layers):
        if not isinstance(layer, Layer):
            raise TypeError(f"{path}: layer {index} is a {type(layer).__name__}; load the weights before replacing it")
        prefix = f"{path}.layers.{index}"
        for part, projection in zip("qkv", (layer.query, layer.key, layer.value), strict=True):
            for kind in ("weight", "bias"):
                yield f"{prefix}.W_{part}.{kind}", Place(getattr(projection, f"first_{kind}"))
                yield f"{prefix}.self_attn.in_proj_{kind}[{part}]", Place(getattr(projection, kind))
        parts = {
            "self_attn.out_proj": layer.out,
            "linear1": layer.up,
            "linear2": layer.down,
            "norm2": layer.closing_norm,
        }
        for name, each in (parts | {"norm1" if stack.codes is None else "norm3": layer.norm}).items():
            yield from _layer(f"{prefix}.{name}", each)


def _heads(prefix: str, head: nn.Module, config: STKETConfig) -> Places:
    for group, letter in enumerate("asc"):
        for kind in ("weight", "bias"):
            rows = slice(sum(config.predicates[:group]), sum(config.predicates[: group + 1]))
            yield f"{prefix}_{letter}_rel_compress.{kind}", Place(getattr(head, kind), itemgetter(rows))


def _knowledge(path: str, knowledge: Knowledge) -> Places:
    yield f"{path}.initialPrior", Place(knowledge.spatial)
    if hasattr(knowledge, "temporal"):
        yield f"{path}.specificPrior", Place(knowledge.temporal)
    for index, layer in enumerate(knowledge.maps):
        yield from _layer(f"{path}.state_fc.{index}", layer)


def _expect_trained(model: STKET, weights: StateDict) -> None:
    """PredCls never calls the object classifier, so its batch norm's statistics stay as they started."""
    if not weights["object_classifier.decoder_lin.1.running_mean"].any():
        model.config.expect_weights_fit(replace(model.config, protocol="predcls"))


def implied_config(weights: StateDict) -> STKETConfig:
    """A file does not hold the protocol, the threshold or the switches. They are taken from the authors' scripts."""

    def series(pattern: str) -> list[int]:
        return [len(weights[name]) for name in takewhile(weights.__contains__, map(pattern.format, count()))]

    if "spatial_encoder.initialPrior" not in weights:
        raise ValueError("holds another model than STKET, such as STTran")
    try:
        sizes = {name: x.shape for name, x in weights.items()}
        predicates = (
            sizes["spa_a_rel_compress.bias"][0],
            sizes["spa_s_rel_compress.bias"][0],
            sizes["spa_c_rel_compress.bias"][0],
        )
        layers = {name: len(series(path + ".layers.{}.W_q.bias")) for name, path in _STACKS.items()}
        return STKETConfig(
            object_classes=sizes["obj_embed.weight"][0],
            predicates=predicates,
            not_contacting=8 if predicates[2] > 8 else None,
            feature_dim=sizes["subj_fc.weight"][1],
            union_channels=sizes["union_func1.weight"][1],
            part_dim=sizes["subj_fc.weight"][0],
            embedding_dim=sizes["obj_embed.weight"][1],
            mask_channels=(sizes["conv.0.bias"][0], sizes["conv.4.bias"][0]),
            classifier_dims=(
                sizes["object_classifier.pos_embed.1.bias"][0],
                sizes["object_classifier.decoder_lin.0.bias"][0],
            ),
            knowledge_dims=tuple(series("spatial_encoder.state_fc.{}.bias")[:-1]),
            ffn_dim=sizes["spatial_encoder.encoder.layers.0.linear1.bias"][0],
            window=sizes.get("ensemble_decoder.position_embedding.weight", (4,))[0],
            skel_layers=layers["skel"],
            tkel_layers=layers["tkel"],
            sta_layers=layers["sta"],
        )
    except (KeyError, IndexError) as error:
        raise ValueError(f"holds no whole STKET model: it lacks {error}") from None


def detector_from(weights: StateDict) -> "Detector":
    """The frozen detector with STTran's published weights."""
    from statm_models.families.stket.detector import Detector  # needs torchvision, which is an extra

    with torch.device("meta"):
        detector = Detector()
    counters = {name: torch.tensor(0) for name in detector.state_dict() if name.endswith("num_batches_tracked")}
    weights = {name: tensor.float() for name, tensor in weights.items()} | counters
    expect_fit(detector, weights)
    detector.load_state_dict(weights, assign=True)
    return detector.freeze()


PUBLISHED = PublishedWeights(
    title="STKET",
    prefix="subj_fc.",
    layout=stket_layout,
    implied_config=implied_config,
    unrecorded=lambda _: ("spatial_knowledge", "temporal_knowledge", "contact_threshold"),
    normalized=unpacked,
    expect_trained=_expect_trained,
)
DETECTOR = FrozenModel(title="detector", prefix="RCNN_", build=detector_from)

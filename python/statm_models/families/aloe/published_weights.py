"""Where the weights of SlotFormer's published Aloe live in our model, and the config that their shapes imply."""

import torch

from statm_models.families.aloe.config import AloeConfig
from statm_models.families.aloe.model import Aloe
from statm_models.families.record import PublishedWeights
from statm_models.storage.place import Place, layer_places
from statm_models.storage.state_dicts import StateDict, count_layers

_PREFIX = "transformer_model."
# The published model appends a tag to each token, to tell its kind: one to a slot, and two to a word.
_TAG_DIM = 2
_TAGS = {
    "text": (1.0, 0.0),
    "vision": (0.0, 1.0),
    "cls": (0.0, 1.0),
    "mc_question": (1.0, 0.0),
    "mc_choice": (0.0, 1.0),
}


def aloe_layout(model: Aloe) -> dict[str, Place]:
    """The place of each entry of the published state dict."""
    places = {f"{_PREFIX}{kind}_token": Place(torch.tensor(tag), fixed=True) for kind, tag in _TAGS.items()}
    places[f"{_PREFIX}CLS"] = Place(model.summary)
    places[f"{_PREFIX}transformer_encoder.pos_embedding"] = Place(model.positions)
    layers = {
        "q_embedding": model.embedding,
        "q_in_proj": model.from_word,
        "vision_in_proj": model.from_slot,
        "transformer_encoder": model.encoder,
        "cls_answer_mlp": model.to_answer,
        "mc_answer_mlp": model.to_verdict,
    }
    places.update(layer_places(_PREFIX, layers))
    return places


def implied_config(weights: StateDict) -> AloeConfig:
    """What no shape tells is left at the config's default, which is the published value."""
    default = AloeConfig()
    layer = _PREFIX + "transformer_encoder.layers.{}.linear1.weight"
    _, tokens, dim = weights[f"{_PREFIX}transformer_encoder.pos_embedding"].shape
    embedding_dim = weights[f"{_PREFIX}q_embedding.weight"].shape[1]
    slot_tokens = tokens - 1 - default.question_words - default.choice_words
    return AloeConfig(
        slot_count=max(slot_tokens // default.frames, 1),
        slot_dim=weights[f"{_PREFIX}vision_in_proj.weight"].shape[1] - _TAG_DIM,
        embedding_dim=embedding_dim,
        heads=dim // (embedding_dim + 2 * _TAG_DIM),
        mlp_dim=len(weights[layer.format(0)]),
        layers=count_layers(weights, layer),
        answer_dim=len(weights[f"{_PREFIX}cls_answer_mlp.0.weight"]),
    )


PUBLISHED = PublishedWeights(
    title="Aloe",
    prefix=_PREFIX,
    layout=aloe_layout,
    implied_config=implied_config,
    unrecorded=lambda _: ("frames", "stride", "question_words", "choice_words"),
)

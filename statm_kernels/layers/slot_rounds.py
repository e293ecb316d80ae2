"""The rounds of `SlotAttention`, in three forms: as published, with the projections folded, and as one op.

Shapes: B batch, N slots, D slot size, P positions, C feature size.
"""

from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.folded_projections import FoldedProjections, fold_projections
from statm_kernels.layers.gru import GRUWeights, gru_step, merging_is_cheaper, read_gru
from statm_kernels.layers.linear import is_unmodified_linear
from statm_kernels.ops.slot.op import MAX_WIDTH, slot_attention
from statm_kernels.ops.slot_round.arguments import Inputs as RoundInputs
from statm_kernels.ops.slot_round.arguments import Options as RoundOptions
from statm_kernels.ops.slot_round.op import OP as ROUND
from statm_kernels.runtime import paths
from statm_kernels.runtime.backend import runs_cpu_kernels
from statm_kernels.runtime.layout_cache import autocast_dtype
from statm_kernels.runtime.unmodified import is_unmodified, is_unmodified_with_bias

GRU_STATES = ("raw", "normed")
# Past this width, a multiply-add of the CPU's attention kernel costs about `_FOLDED_COST` of a projection's.
_WIDE_FEATURES = 512
_FOLDED_COST = 1.5


class SlotParts(NamedTuple):
    """The layers of a slot attention. Any that is hooked, adapted or of another type is called, and not read."""

    slot_norm: nn.LayerNorm
    feature_norm: nn.LayerNorm
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    gru: nn.Module
    mlp: nn.Module | None  # with its norm; its result is added to the slots


class SlotSettings(NamedTuple):
    """What the layers do not show. `SlotAttention` describes them."""

    iterations: int
    scale: float
    epsilon: float
    epsilon_on: str
    gru_state: str
    mlp_on_last: bool
    implicit: bool


class SlotUpdate(NamedTuple):
    """The result of a round."""

    slots: Tensor  # [B, N, D]
    masks: Tensor | None = None  # the softmax over slots, before epsilon: [B, N, P]


class _Round(Protocol):
    """One round of attention and the GRU's step, on features that it already holds."""

    def __call__(self, slots: Tensor, return_masks: bool) -> SlotUpdate: ...


def run_slot_rounds(
    owner: nn.Module,
    parts: SlotParts,
    settings: SlotSettings,
    slots: Tensor,
    features: Tensor,
    return_masks: bool = False,
    slot_mask: Tensor | None = None,
) -> SlotUpdate:
    """Update `slots`, [B, N, D], from `features`, [B, P, C], as `SlotAttention.forward` does.

    `owner` is the module that `explain` names.
    """
    run_round = _choose_round(owner, parts, settings, slots, features, slot_mask)
    initial_slots = slots
    for iteration in range(settings.iterations):
        last = iteration == settings.iterations - 1
        if settings.implicit:
            # Not `no_grad` around the early rounds: autocast would cache their casts of the weights, without a graph.
            slots = slots.detach()
        slots, masks = run_round(slots, return_masks and last)
        if parts.mlp is not None and (settings.mlp_on_last or not last):
            slots = slots + parts.mlp(slots)
    if slot_mask is not None:
        slots = torch.where(slot_mask[:, :, None], slots, initial_slots)
    return SlotUpdate(slots, masks)


def _choose_round(
    owner: nn.Module,
    parts: SlotParts,
    settings: SlotSettings,
    slots: Tensor,
    features: Tensor,
    slot_mask: Tensor | None,
) -> _Round:
    reason = _why_not_folded(parts, settings, slots, features)
    if reason is not None:
        paths.note(owner, "keys and values", reason)
        return _plain_round(parts, settings, features, slot_mask)
    folded = fold_projections(parts.feature_norm, parts.key, parts.value)
    gru = read_gru(parts.gru)
    # One op for the round pays on CPUs only: on a GPU, torch's GRU is fused.
    if runs_cpu_kernels(slots):
        if gru is not None and _fits_fused_round(parts):
            paths.note(owner, "fused round")
            return _fused_round(parts, settings, folded, gru, features, slot_mask)
        reason = "the fused round needs an unmodified GRU and slot norm, and keys as wide as the values"
    paths.note(owner, "folded", reason)
    return _folded_round(parts, settings, folded, gru, features, slot_mask)


def _why_not_folded(parts: SlotParts, settings: SlotSettings, slots: Tensor, features: Tensor) -> str | None:
    """Why keys and values have to be formed for every position, or None if they don't."""
    for name, layer in (("query", parts.query), ("key", parts.key), ("value", parts.value)):
        if not is_unmodified_linear(layer):
            return f"its {name} projection is hooked, adapted or no nn.Linear"
    if not is_unmodified(parts.feature_norm, nn.LayerNorm) or len(parts.feature_norm.normalized_shape) != 1:
        return "its feature norm is hooked or no nn.LayerNorm over the last axis"
    feature_dim = features.shape[-1]
    if feature_dim > MAX_WIDTH:
        return f"its features are wider than {MAX_WIDTH}"
    queries = settings.iterations * slots.shape[1]
    if not folding_is_cheaper(queries, feature_dim, parts.query.out_features, on_cpu=slots.is_cpu):
        return "this many slots and iterations cost more than projecting the features once"
    return None


def folding_is_cheaper(queries: int, feature_dim: int, key_dim: int, *, on_cpu: bool) -> bool:
    """Whether this many `queries`, over all rounds, cost less than forming keys and values first."""
    if not on_cpu or feature_dim <= _WIDE_FEATURES:
        return True
    return _FOLDED_COST * queries * feature_dim <= (feature_dim + queries) * key_dim


def _fits_fused_round(parts: SlotParts) -> bool:
    return (
        is_unmodified_with_bias(parts.slot_norm, nn.LayerNorm)
        and len(parts.slot_norm.normalized_shape) == 1
        and parts.key.out_features == parts.value.out_features
    )


def _plain_round(parts: SlotParts, settings: SlotSettings, features: Tensor, slot_mask: Tensor | None) -> _Round:
    """The round as it is published, which calls every layer."""
    features = parts.feature_norm(features)
    keys = parts.key(features)
    values = parts.value(features)
    attend = _attention(settings, slot_mask)
    gru = read_gru(parts.gru)

    def run(slots: Tensor, return_masks: bool) -> SlotUpdate:
        normed = parts.slot_norm(slots)
        queries = parts.query(normed)
        attended = attend(queries, keys, values, return_masks=return_masks)
        updates, masks = attended if return_masks else (attended, None)
        state = normed if settings.gru_state == "normed" else slots
        return SlotUpdate(_update_state(parts, gru, state, updates), masks)

    return run


def _folded_round(
    parts: SlotParts,
    settings: SlotSettings,
    folded: FoldedProjections,
    gru: GRUWeights | None,
    features: Tensor,
    slot_mask: Tensor | None,
) -> _Round:
    """The round without keys and values."""
    if features.dtype == torch.float32:  # cast once, and not in every round
        features = features.to(autocast_dtype(features.device.type) or torch.float32)
    attend = partial(
        _attention(settings, slot_mask),
        norm_weight=folded.norm_weight,
        norm_bias=folded.norm_bias,
        norm_eps=parts.feature_norm.eps,
    )
    query = parts.query

    def run(slots: Tensor, return_masks: bool) -> SlotUpdate:
        normed = parts.slot_norm(slots)
        batch, slot_count, _ = slots.shape
        if query.bias is None and merging_is_cheaper(batch * slot_count, query.weight, folded.key.t()):
            queries = normed @ (query.weight.t() @ folded.key)
        else:
            queries = query(normed) @ folded.key
        attended = attend(queries, features, return_masks=return_masks)
        means, masks = attended if return_masks else (attended, None)
        state = normed if settings.gru_state == "normed" else slots
        return SlotUpdate(_update_state(parts, gru, state, means, folded.value), masks)

    return run


def _fused_round(
    parts: SlotParts,
    settings: SlotSettings,
    folded: FoldedProjections,
    gru: GRUWeights,
    features: Tensor,
    slot_mask: Tensor | None,
) -> _Round:
    """The folded round as one op."""
    input_bias, candidate_bias = gru.merged_biases()

    def run(slots: Tensor, return_masks: bool) -> SlotUpdate:
        inputs = RoundInputs(
            slots=slots,
            features=features,
            slot_mask=slot_mask,
            slot_norm_weight=parts.slot_norm.weight,
            slot_norm_bias=parts.slot_norm.bias,
            feature_norm_weight=folded.norm_weight,
            feature_norm_bias=folded.norm_bias,
            query=parts.query.weight,
            query_bias=parts.query.bias,
            key=folded.key,
            value=folded.value,
            from_input=gru.input_weight,
            input_bias=input_bias,
            from_state=gru.state_weight,
            candidate_bias=candidate_bias,
        )
        options = RoundOptions(
            scale=settings.scale,
            epsilon=settings.epsilon,
            epsilon_on=settings.epsilon_on,
            feature_eps=parts.feature_norm.eps,
            return_masks=return_masks,
            slot_eps=parts.slot_norm.eps,
            normed_state=settings.gru_state == "normed",
        )
        return SlotUpdate(*ROUND(inputs, options))

    return run


def _attention(settings: SlotSettings, slot_mask: Tensor | None) -> partial:
    """The op, with these settings."""
    return partial(
        slot_attention,
        scale=settings.scale,
        epsilon=settings.epsilon,
        epsilon_on=settings.epsilon_on,
        slot_mask=slot_mask,
    )


def _update_state(
    parts: SlotParts, gru: GRUWeights | None, state: Tensor, updates: Tensor, value_weight: Tensor | None = None
) -> Tensor:
    """The new slots. `value_weight` is passed if `updates` are means of features, and have yet to be projected."""
    if gru is not None:
        return gru_step(gru, updates.flatten(0, 1), state.flatten(0, 1), value_weight).view(state.shape)
    if value_weight is not None:
        updates = functional.linear(updates, value_weight)
    return parts.gru(updates.flatten(0, 1), state.flatten(0, 1)).view(state.shape)

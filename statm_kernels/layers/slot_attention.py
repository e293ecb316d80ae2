"""`SlotAttention`, the corrector of SAVi (Locatello et al., 2020; Kipf et al., 2022).

Shapes: B batch, N slots, D slot size, P positions, C feature size.
"""

import copy
from functools import partial
from typing import NamedTuple, Protocol, TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.gru import GRU, merging_is_cheaper
from statm_kernels.layers.linear import Linear, is_unmodified_linear
from statm_kernels.ops.slot.op import MAX_WIDTH, slot_attention
from statm_kernels.ops.slot_round.arguments import Inputs as RoundInputs
from statm_kernels.ops.slot_round.arguments import Options as RoundOptions
from statm_kernels.ops.slot_round.op import OP as ROUND
from statm_kernels.runtime.backend import runs_cpu_kernels
from statm_kernels.runtime.checks import expect_choice, expect_positive, expect_shape
from statm_kernels.runtime.layout_cache import autocast_dtype
from statm_kernels.runtime.unmodified import expect_readable, is_unmodified, is_unmodified_with_bias

# Past this width, a multiply-add of the CPU's attention kernel costs about `_FOLDED_COST` of a projection's.
_WIDE_FEATURES = 512
_FOLDED_COST = 1.5


class _Update(NamedTuple):
    slots: Tensor  # [B, N, D]
    masks: Tensor | None = None  # [B, N, P], if they were asked for


class _Round(Protocol):
    """One round of attention and the GRU's step, on features that it already holds."""

    def __call__(self, slots: Tensor, return_masks: bool) -> _Update: ...


class _Options(TypedDict, total=False):
    """The constructor's keywords that `from_layers` cannot read from the parts."""

    mlp_on_last: bool
    epsilon: float
    scale: float | None


class SlotAttention(nn.Module):
    """Slots compete for features, and a GRU updates each slot with the mean of what it won.

    Keys and values are not formed: the key projection is folded into the N queries, the value projection follows the
    weighted mean, and the op normalises the features as it reads them. Only projections with biases, and features
    wider than the op's kernels take, run over the P positions.

    Args:
        dim: the slot size D.
        input_dim: the feature size C.
        iterations: rounds of attention, with shared weights.
        qkv_dim: the size of the single head; `dim` by default.
        mlp_dim: the hidden size of a residual MLP after the GRU; none by default.
        mlp_on_last: whether that MLP also follows the last round. In STEVE it does not.
        epsilon, epsilon_on, scale: as in `slot_attention`. The scale is `qkv_dim ** -0.5` by default.
        bias: whether the query, key and value projections have biases.
        gate_biases: whether the GRU has all the biases of `nn.GRUCell`, and not only those of Flax's.
        norm_eps: of the layer norms.
    """

    def __init__(
        self,
        dim: int,
        input_dim: int,
        iterations: int = 1,
        qkv_dim: int | None = None,
        mlp_dim: int | None = None,
        *,
        mlp_on_last: bool = True,
        epsilon: float = 1e-8,
        epsilon_on: str = "total",
        scale: float | None = None,
        bias: bool = False,
        gate_biases: bool = False,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        qkv_dim = dim if qkv_dim is None else qkv_dim
        expect_positive(dim=dim, input_dim=input_dim, iterations=iterations, qkv_dim=qkv_dim)
        expect_choice("epsilon_on", epsilon_on, ("total", "weights"))
        self.dim = dim
        self.input_dim = input_dim
        self.iterations = iterations
        self.qkv_dim = qkv_dim
        self.mlp_on_last = mlp_on_last
        self.epsilon = epsilon
        self.epsilon_on = epsilon_on
        self.scale = qkv_dim**-0.5 if scale is None else scale
        self.slot_norm = nn.LayerNorm(dim, norm_eps)
        self.feature_norm = nn.LayerNorm(input_dim, norm_eps)
        self.query: nn.Linear = Linear(dim, qkv_dim, bias, init="lecun")
        self.key: nn.Linear = Linear(input_dim, qkv_dim, bias, init="lecun")
        self.value: nn.Linear = Linear(input_dim, qkv_dim, bias, init="lecun")
        self.gru = GRU(qkv_dim, dim, gate_biases)
        self.mlp: nn.Module | None = None
        if mlp_dim is not None:
            expect_positive(mlp_dim=mlp_dim)
            self.mlp = nn.Sequential(
                nn.LayerNorm(dim, norm_eps),
                Linear(dim, mlp_dim, init="lecun"),
                nn.ReLU(),
                Linear(mlp_dim, dim, init="lecun"),
            )

    @classmethod
    def from_layers(
        cls,
        *,
        slot_norm: nn.LayerNorm,
        feature_norm: nn.LayerNorm,
        query: nn.Linear,
        key: nn.Linear,
        value: nn.Linear,
        gru: nn.GRUCell,
        mlp: nn.Module | None = None,
        iterations: int,
        epsilon_on: str,
        **options: Unpack[_Options],
    ) -> "SlotAttention":
        """A layer with copies of the parts of an ordinary slot attention layer. `mlp` includes its norm.

        Code bases differ in `iterations`, `epsilon_on` and the `options` (`mlp_on_last`, `epsilon` and `scale`), and
        weights do not show them.
        """
        if options.keys() & {"mlp_dim", "bias", "gate_biases", "norm_eps"}:
            raise TypeError("mlp_dim, the biases and norm_eps follow from the parts; pass the MLP itself as mlp")
        expect_readable(gru, nn.GRUCell)
        dim = query.in_features
        input_dim = key.in_features
        qkv_dim = query.out_features
        layer = cls(dim, input_dim, iterations, qkv_dim, epsilon_on=epsilon_on, gate_biases=True, **options)
        fits = (
            key.out_features == value.out_features == gru.input_size == qkv_dim
            and value.in_features == input_dim
            and gru.hidden_size == dim
        )
        if not fits:
            raise ValueError(
                f"the widths of these parts do not fit: query {query}, key {key}, value {value}, gru {gru}"
            )
        layer.slot_norm = copy.deepcopy(slot_norm)
        layer.feature_norm = copy.deepcopy(feature_norm)
        layer.query = copy.deepcopy(query)
        layer.key = copy.deepcopy(key)
        layer.value = copy.deepcopy(value)
        layer.mlp = None if mlp is None else _copy_onto_our_matmul(mlp)
        layer.gru.load_cell(gru)
        return layer

    def forward(
        self, slots: Tensor, features: Tensor, return_masks: bool = False, *, slot_mask: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Update slots, [B, N, D], from features, [B, P, C].

        Args:
            return_masks: also return the last round's softmax over slots, [B, N, P].
            slot_mask: bool [B, N]. A slot marked False does not compete, and comes back unchanged.
        """
        expect_shape("slots", slots, "BND", (None, None, self.dim))
        expect_shape("features", features, "BPC", (len(slots), None, self.input_dim))
        if not (self._can_fold() and self._gains_by_folding(slots)):
            run_round = self._plain_round(features, slot_mask)
        elif self._can_fuse(slots):
            run_round = self._fused_round(features, slot_mask)
        else:
            run_round = self._folded_round(features, slot_mask)

        initial_slots = slots
        mlp = self.mlp
        for iteration in range(self.iterations):
            last = iteration == self.iterations - 1
            slots, masks = run_round(slots, return_masks and last)
            if mlp is not None and (self.mlp_on_last or not last):
                slots = slots + mlp(slots)
        if slot_mask is not None:
            slots = torch.where(slot_mask[:, :, None], slots, initial_slots)
        return slots if masks is None else (slots, masks)

    def extra_repr(self) -> str:
        return f"iterations={self.iterations}, epsilon_on={self.epsilon_on!r}"

    def _can_fold(self) -> bool:
        """Folding reads the weights of these layers and does not call them, so they must be unmodified."""
        return (
            all(is_unmodified_linear(layer, bias=False) for layer in (self.query, self.key, self.value))
            and _is_unmodified_norm(self.feature_norm)
            and self.input_dim <= MAX_WIDTH
        )

    def _gains_by_folding(self, slots: Tensor) -> bool:
        """On a CPU, many rounds of many slots over wide features cost more than projecting those features once."""
        if not slots.is_cpu or self.input_dim <= _WIDE_FEATURES:
            return True
        queries = self.iterations * slots.shape[1]
        folded = queries * self.input_dim
        projected = (self.input_dim + queries) * self.qkv_dim
        return _FOLDED_COST * folded <= projected

    def _can_fuse(self, slots: Tensor) -> bool:
        """Whether a round that can be folded can also be one op. That is for CPUs: on a GPU, torch's GRU is fused."""
        return (
            runs_cpu_kernels(slots)
            and _is_unmodified_norm(self.slot_norm)
            and self._has_unmodified_gru()
            and self.key.out_features == self.value.out_features
        )

    def _has_unmodified_gru(self) -> bool:
        return is_unmodified(self.gru, GRU) and self.gru.has_unmodified_layers()

    def _plain_round(self, features: Tensor, slot_mask: Tensor | None) -> _Round:
        """The round as it is published, which calls every layer."""
        features = self.feature_norm(features)
        keys = self.key(features)
        values = self.value(features)
        attend = self._attention(slot_mask)

        def run(slots: Tensor, return_masks: bool) -> _Update:
            queries = self.query(self.slot_norm(slots))
            attended = attend(queries, keys, values, return_masks=return_masks)
            means, masks = attended if return_masks else (attended, None)
            return _Update(self._gru_step(slots, means, value_weight=None), masks)

        return run

    def _folded_round(self, features: Tensor, slot_mask: Tensor | None) -> _Round:
        """The round without keys and values."""
        if features.dtype == torch.float32:  # cast once, and not in every round
            features = features.to(autocast_dtype(features.device.type) or torch.float32)
        norm = self.feature_norm
        attend = partial(self._attention(slot_mask), norm_weight=norm.weight, norm_bias=norm.bias, norm_eps=norm.eps)
        query_weight = self.query.weight
        key_weight = self.key.weight

        def run(slots: Tensor, return_masks: bool) -> _Update:
            normed = self.slot_norm(slots)
            batch, slot_count, _ = slots.shape
            if merging_is_cheaper(batch * slot_count, query_weight, key_weight.t()):
                queries = normed @ (query_weight.t() @ key_weight)
            else:
                queries = self.query(normed) @ key_weight
            attended = attend(queries, features, return_masks=return_masks)
            means, masks = attended if return_masks else (attended, None)
            return _Update(self._gru_step(slots, means, self.value.weight), masks)

        return run

    def _fused_round(self, features: Tensor, slot_mask: Tensor | None) -> _Round:
        """The folded round as one op."""
        slot_norm = self.slot_norm
        feature_norm = self.feature_norm
        gru = self.gru.merged_weights()

        def run(slots: Tensor, return_masks: bool) -> _Update:
            inputs = RoundInputs(
                slots=slots,
                features=features,
                slot_mask=slot_mask,
                slot_norm_weight=slot_norm.weight,
                slot_norm_bias=slot_norm.bias,
                feature_norm_weight=feature_norm.weight,
                feature_norm_bias=feature_norm.bias,
                query=self.query.weight,
                key=self.key.weight,
                value=self.value.weight,
                from_input=gru.input_weight,
                input_bias=gru.input_bias,
                from_state=gru.state_weight,
                candidate_bias=gru.candidate_bias,
            )
            options = RoundOptions(
                scale=self.scale,
                epsilon=self.epsilon,
                epsilon_on=self.epsilon_on,
                feature_eps=feature_norm.eps,
                return_masks=return_masks,
                slot_eps=slot_norm.eps,
            )
            return _Update(*ROUND(inputs, options))

        return run

    def _attention(self, slot_mask: Tensor | None) -> partial:
        """The op, with this layer's settings."""
        return partial(
            slot_attention, scale=self.scale, epsilon=self.epsilon, epsilon_on=self.epsilon_on, slot_mask=slot_mask
        )

    def _gru_step(self, slots: Tensor, means: Tensor, value_weight: Tensor | None) -> Tensor:
        """`value_weight` is passed if `means` are of features, [B, N, C], and have yet to be projected."""
        inputs = means.flatten(0, 1)
        state = slots.flatten(0, 1)
        if self._has_unmodified_gru():
            return self.gru.fused_step(inputs, state, value_weight).view(slots.shape)
        if value_weight is not None:
            inputs = functional.linear(inputs, value_weight)
        return self.gru(inputs, state).view(slots.shape)


def _is_unmodified_norm(norm: nn.Module) -> bool:
    """Whether it is the norm that the kernels compute: over the last axis, with a weight and a bias."""
    return (
        isinstance(norm, nn.LayerNorm)
        and is_unmodified_with_bias(norm, nn.LayerNorm)
        and len(norm.normalized_shape) == 1
    )


def _copy_onto_our_matmul(module: nn.Module) -> nn.Module:
    """A copy in which every `nn.Linear` is a `Linear`, with the weights and hooks that it had."""
    module = copy.deepcopy(module)
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
    return module

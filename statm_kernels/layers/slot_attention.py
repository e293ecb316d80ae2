"""Slot attention, the corrector of SAVi (Locatello et al., 2020; Kipf et al., 2022).

Shapes: B batch, N slots, D slot width, P positions, C feature width.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.initializers import lecun_linear
from statm_kernels.ops.linear.op import through
from statm_kernels.ops.slot.op import MAX_WIDTH, slot_attention
from statm_kernels.ops.slot_round.op import OP as ROUND
from statm_kernels.runtime import backend
from statm_kernels.runtime.checks import expect_choice, expect_positive, expect_shape
from statm_kernels.runtime.layout_cache import autocast_dtype
from statm_kernels.runtime.unmodified import expect_readable, is_unmodified, is_unmodified_with_bias

# From slots, and whether masks are wanted, to the updated slots and then the masks.
_Round = Callable[[Tensor, bool], Sequence[Tensor]]


class _GRU(nn.Module):
    """`nn.GRUCell`, whose state biases on the reset and update gates are redundant and optional. Gates are r, z, n."""

    def __init__(self, input_dim: int, dim: int, gate_biases: bool) -> None:
        super().__init__()
        self.from_input = lecun_linear(input_dim, 3 * dim)
        self.from_state = nn.Linear(dim, 3 * dim, bias=False)
        self.state_bias = nn.Parameter(torch.zeros(3 * dim if gate_biases else dim))
        for gate in self.from_state.weight.detach().chunk(3):
            nn.init.orthogonal_(gate)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        """The next state, [..., dim], from `inputs`, [..., input_dim]."""
        if self.has_unmodified_layers():
            return self.after_projection(inputs.flatten(0, -2), state.flatten(0, -2), None).view(state.shape)
        given = self.from_input(inputs).chunk(3, -1)
        held = (self.from_state(state) + self._padded_state_bias(state)).chunk(3, -1)
        candidate = (given[2] + (given[0] + held[0]).sigmoid() * held[2]).tanh()
        return candidate + (given[1] + held[1]).sigmoid() * (state - candidate)

    def after_projection(self, inputs: Tensor, state: Tensor, projection: Tensor | None) -> Tensor:
        """`forward` on stock layers, for 2-D tensors. `inputs` are first multiplied by the weight `projection`."""
        weight = self.from_input.weight
        if projection is not None and _merges(len(inputs), projection, weight):
            weight = weight @ projection
        elif projection is not None:
            inputs = functional.linear(inputs, projection)
        biases = self.from_input.bias, self._padded_state_bias(state)
        return torch.gru_cell(inputs, state, weight, self.from_state.weight, *biases)

    def has_unmodified_layers(self) -> bool:
        return is_unmodified_with_bias(self.from_input, nn.Linear) and _is_bare_matmul(self.from_state)

    def _padded_state_bias(self, state: Tensor) -> Tensor:
        return functional.pad(self.state_bias, (3 * state.shape[-1] - len(self.state_bias), 0))

    def fewest_weights(self) -> tuple[Tensor, ...]:
        """The input's weight and bias, the state's weight, and the candidate's bias."""
        bias, state_bias, dim = self.from_input.bias, self.state_bias, self.from_state.in_features
        if len(state_bias) > dim:
            merged = bias + functional.pad(state_bias[:-dim], (0, dim))
            return self.from_input.weight, merged, self.from_state.weight, state_bias[-dim:]
        return self.from_input.weight, bias, self.from_state.weight, state_bias


def _is_bare_matmul(layer: nn.Module) -> bool:
    return is_unmodified(layer, nn.Linear) and layer.bias is None


def _is_stock_norm(norm: nn.Module) -> bool:
    """Whether it is the norm that the kernels compute: over the last axis, with a weight and a bias."""
    return (
        isinstance(norm, nn.LayerNorm)
        and is_unmodified_with_bias(norm, nn.LayerNorm)
        and len(norm.normalized_shape) == 1
    )


def _merges(rows: int, first: Tensor, second: Tensor) -> bool:
    """Whether two linear layers in a row take less arithmetic with their weights multiplied first."""
    return (rows + len(first)) * first.shape[1] * len(second) < rows * (first.numel() + second.numel())


class SlotAttention(nn.Module):
    """Slots compete for features, and a GRU updates each slot with the mean of what it won.

    Keys and values are not formed: the key projection is folded into the N queries, the value projection follows the
    weighted mean, and the op normalises the features as it reads them. Only projections with biases, and features
    wider than the op's kernels take, run over the P positions.

    Args:
        dim: slot width D.
        input_dim: feature width C.
        iterations: rounds of attention, with shared weights.
        qkv_dim: width of the single head; `dim` by default.
        mlp_dim: hidden width of a residual MLP after the GRU; none by default.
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
        self.dim, self.input_dim, self.iterations, self.qkv_dim = dim, input_dim, iterations, qkv_dim
        self.mlp_on_last, self.epsilon, self.epsilon_on = mlp_on_last, epsilon, epsilon_on
        self.scale = qkv_dim**-0.5 if scale is None else scale
        self.slot_norm = nn.LayerNorm(dim, norm_eps)
        self.feature_norm = nn.LayerNorm(input_dim, norm_eps)
        self.query = lecun_linear(dim, qkv_dim, bias)
        self.key = lecun_linear(input_dim, qkv_dim, bias)
        self.value = lecun_linear(input_dim, qkv_dim, bias)
        self.gru = _GRU(qkv_dim, dim, gate_biases)
        self.mlp: nn.Module | None = None
        if mlp_dim is not None:
            expect_positive(mlp_dim=mlp_dim)
            self.mlp = nn.Sequential(
                nn.LayerNorm(dim, norm_eps), lecun_linear(dim, mlp_dim), nn.ReLU(), lecun_linear(mlp_dim, dim)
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
        **options: Any,
    ) -> "SlotAttention":
        """A layer with copies of the parts of an ordinary slot attention layer. `mlp` includes its norm.

        Code bases differ in `iterations`, `epsilon_on` and the other `options`, and weights do not show them.
        """
        if options.keys() & {"mlp_dim", "bias", "gate_biases", "norm_eps"}:
            raise TypeError("mlp_dim, the biases and norm_eps follow from the parts; pass the MLP itself as mlp")
        expect_readable(gru, nn.GRUCell)
        layer = cls(
            query.in_features,
            key.in_features,
            iterations,
            query.out_features,
            epsilon_on=epsilon_on,
            gate_biases=True,
            **options,
        )
        expected = (query.out_features, query.out_features, key.in_features, query.out_features, query.in_features)
        if (key.out_features, value.out_features, value.in_features, gru.input_size, gru.hidden_size) != expected:
            raise ValueError(
                f"the widths of these parts do not fit: query {query}, key {key}, value {value}, gru {gru}"
            )
        parts = {
            "slot_norm": slot_norm,
            "feature_norm": feature_norm,
            "query": query,
            "key": key,
            "value": value,
            "mlp": mlp,
        }
        for name, part in parts.items():
            setattr(layer, name, copy.deepcopy(part))
        biases = (gru.bias_ih, gru.bias_hh) if gru.bias else gru.weight_ih.new_zeros(2, 3 * layer.dim)
        weights = {"from_input.weight": gru.weight_ih, "from_state.weight": gru.weight_hh}
        layer.gru.to(gru.weight_ih).load_state_dict(weights | {"from_input.bias": biases[0], "state_bias": biases[1]})
        return layer

    def forward(
        self, slots: Tensor, features: Tensor, return_masks: bool = False, *, slot_mask: Tensor | None = None
    ) -> Any:
        """Update slots [B, N, D] from features [B, P, C].

        Args:
            return_masks: also return the last round's softmax over slots, [B, N, P].
            slot_mask: bool [B, N]. A slot marked False does not compete, and comes back unchanged.
        """
        expect_shape("slots", slots, "BND", (None, None, self.dim))
        expect_shape("features", features, "BPC", (len(slots), None, self.input_dim))
        attend = self._fused_round(slots, features, slot_mask) or self._composed_round(slots, features, slot_mask)
        given, mlp = slots, self.mlp
        for iteration in range(self.iterations):
            last = iteration == self.iterations - 1
            slots, *masks = attend(slots, return_masks and last)
            if mlp is not None and (self.mlp_on_last or not last):
                slots = slots + through(mlp, slots)
        if slot_mask is not None:
            slots = torch.where(slot_mask[:, :, None], slots, given)
        return (slots, masks[0]) if return_masks else slots

    def _fused_round(self, slots: Tensor, features: Tensor, slot_mask: Tensor | None) -> _Round | None:
        """In float32 on a CPU. On a GPU, torch's own GRU is fused."""
        if torch.compiler.is_compiling() or not slots.is_cpu or backend.requested not in ("auto", "cpp"):
            return None
        if slots.dtype != torch.float32 or autocast_dtype("cpu") or not slots.numel() or not self._folds():
            return None
        norm, feature_norm, gru = self.slot_norm, self.feature_norm, self.gru
        if not (_is_stock_norm(norm) and self._has_stock_gru() and self.key.out_features == self.value.out_features):
            return None
        weights = (
            *(norm.weight, norm.bias, feature_norm.weight, feature_norm.bias),
            *(self.query.weight, self.key.weight, self.value.weight),
            *gru.fewest_weights(),
        )
        options = self.scale, self.epsilon, self.epsilon_on, feature_norm.eps
        return lambda slots, masks: ROUND((slots, features, slot_mask, *weights), (*options, masks, norm.eps))

    def _composed_round(self, slots: Tensor, features: Tensor, slot_mask: Tensor | None) -> _Round:
        norm, query, key, value, folds = self.feature_norm, self.query, self.key, self.value, self._folds()
        options: dict[str, Any] = {"scale": self.scale, "epsilon": self.epsilon, "epsilon_on": self.epsilon_on}
        if folds:
            if features.dtype == torch.float32:  # narrowed once, and not in every round
                features = features.to(autocast_dtype(features.device.type) or torch.float32)
            options |= {"k": features, "norm_weight": norm.weight, "norm_bias": norm.bias, "norm_eps": norm.eps}
        else:
            features = norm(features)
            options |= {"k": key(features), "v": value(features)}
        merges = folds and _merges(slots.shape[0] * slots.shape[1], query.weight, key.weight.t())

        def attend(slots: Tensor, return_masks: bool) -> Sequence[Tensor]:
            normed = self.slot_norm(slots)
            if merges:
                queries = normed @ (query.weight.t() @ key.weight)
            else:
                queries = query(normed) @ key.weight if folds else query(normed)
            found = slot_attention(queries, slot_mask=slot_mask, return_masks=return_masks, **options)
            means, *masks = found if return_masks else [found]
            return self._update(slots, means, value.weight if folds else None), *masks

        return attend

    def _update(self, slots: Tensor, means: Tensor, value_weight: Tensor | None) -> Tensor:
        """The GRU's step. `value_weight` is given if `means` are of features, and have yet to be projected."""
        inputs, state = means.flatten(0, 1), slots.flatten(0, 1)
        if self._has_stock_gru():
            return self.gru.after_projection(inputs, state, value_weight).view(slots.shape)
        inputs = inputs if value_weight is None else functional.linear(inputs, value_weight)
        return self.gru(inputs, state).view(slots.shape)

    def _has_stock_gru(self) -> bool:
        return is_unmodified(self.gru, _GRU) and self.gru.has_unmodified_layers()

    def _folds(self) -> bool:
        """Folding reads the weights of these layers and does not call them, so they must be stock ones."""
        bare = all(_is_bare_matmul(layer) for layer in (self.query, self.key, self.value))
        return bare and _is_stock_norm(self.feature_norm) and self.input_dim <= MAX_WIDTH

    def extra_repr(self) -> str:
        return f"iterations={self.iterations}, epsilon_on={self.epsilon_on!r}"

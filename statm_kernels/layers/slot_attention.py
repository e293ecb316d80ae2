"""`SlotAttention`, the corrector of SAVi (Locatello et al., 2020; Kipf et al., 2022).

Shapes: B batch, N slots, D slot size, P positions, C feature size.
"""

import copy
from typing import TypedDict, Unpack

from torch import Tensor, nn

from statm_kernels.layers.gru import GRU
from statm_kernels.layers.linear import Linear
from statm_kernels.layers.slot_rounds import GRU_STATES, SlotParts, SlotSettings, run_slot_rounds
from statm_kernels.runtime.checks import expect_choice, expect_positive, expect_shape
from statm_kernels.runtime.unmodified import expect_readable


class _Options(TypedDict, total=False):
    """The constructor's keywords that `from_layers` cannot read from the parts."""

    mlp_on_last: bool
    epsilon: float
    scale: float | None
    gru_state: str
    implicit: bool


class SlotAttention(nn.Module):
    """Slots compete for features, and a GRU updates each slot with the mean of what it won.

    Keys and values are not formed: the key projection is folded into the N queries, the value projection follows the
    weighted mean, and the op normalises the features as it reads them. Only projections that are hooked or adapted,
    and very wide features, run over the P positions.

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
        gru_state: the state that the GRU updates: the "raw" slots, or the "normed" ones from which the queries are
            made, as in DINOSAUR, VideoSAUR and SlotContrast.
        implicit: differentiate only the last round, as if its input were a fixed point (Chang et al., 2022). The
            result is the same, and the initial slots get no gradient.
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
        gru_state: str = "raw",
        implicit: bool = False,
    ) -> None:
        super().__init__()
        qkv_dim = dim if qkv_dim is None else qkv_dim
        expect_positive(dim=dim, input_dim=input_dim, iterations=iterations, qkv_dim=qkv_dim)
        expect_choice("epsilon_on", epsilon_on, ("total", "weights"))
        expect_choice("gru_state", gru_state, GRU_STATES)
        self.dim = dim
        self.input_dim = input_dim
        self.iterations = iterations
        self.qkv_dim = qkv_dim
        self.mlp_on_last = mlp_on_last
        self.epsilon = epsilon
        self.epsilon_on = epsilon_on
        self.gru_state = gru_state
        self.implicit = implicit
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

        Parameters that are frozen, tied to one another or absent stay so. Code bases differ in `iterations`,
        `epsilon_on` and the `options` (`gru_state`, `implicit`, `mlp_on_last`, `epsilon` and `scale`), and weights
        do not show them.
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
        # One copy of them all, so that what they share is still shared.
        parts = copy.deepcopy((slot_norm, feature_norm, query, key, value, gru, mlp))
        layer.slot_norm, layer.feature_norm, layer.query, layer.key, layer.value, cell, layer.mlp = parts
        layer.gru.take_parameters(cell)
        if layer.mlp is not None:
            _move_onto_our_matmul(layer.mlp)
        return layer

    def forward(
        self,
        slots: Tensor,
        features: Tensor,
        return_masks: bool = False,
        *,
        slot_mask: Tensor | None = None,
        iterations: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Update slots, [B, N, D], from features, [B, P, C].

        Args:
            return_masks: also return the last round's softmax over slots, [B, N, P].
            slot_mask: bool [B, N]. A slot marked False does not compete, and comes back unchanged.
            iterations: the rounds of this call, in place of the layer's own number.
        """
        iterations = self.iterations if iterations is None else iterations
        expect_positive(iterations=iterations)
        expect_shape("slots", slots, "BND", (None, None, self.dim))
        expect_shape("features", features, "BPC", (slots.shape[0], None, self.input_dim))
        parts = SlotParts(
            slot_norm=self.slot_norm,
            feature_norm=self.feature_norm,
            query=self.query,
            key=self.key,
            value=self.value,
            gru=self.gru,
            mlp=self.mlp,
        )
        settings = SlotSettings(
            iterations=iterations,
            scale=self.scale,
            epsilon=self.epsilon,
            epsilon_on=self.epsilon_on,
            gru_state=self.gru_state,
            mlp_on_last=self.mlp_on_last,
            implicit=self.implicit,
        )
        slots, masks = run_slot_rounds(self, parts, settings, slots, features, return_masks, slot_mask)
        return slots if masks is None else (slots, masks)

    def extra_repr(self) -> str:
        return (
            f"iterations={self.iterations}, epsilon_on={self.epsilon_on!r}, "
            f"gru_state={self.gru_state!r}, implicit={self.implicit}"
        )


def _move_onto_our_matmul(module: nn.Module) -> None:
    """Make every `nn.Linear` in `module` a `Linear`, with the weights and hooks that it had."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear

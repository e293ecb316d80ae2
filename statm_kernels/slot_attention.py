"""Slot attention, the corrector of SAVi (Locatello et al., 2020; Kipf et al., 2022).

Shapes: B batch, N slots, D slot width, P positions, C feature width.
"""

from typing import Literal, overload

import torch
from torch import Tensor, nn

from statm_kernels.initializers import dense, layer_norm
from statm_kernels.ops.checks import expect_positive, expect_shape

_EPSILON = 1e-8


def _compete(queries: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax over slots, then each slot's weighted mean: [B, N, C], [B, P, C] -> [B, N, C], [B, N, P]."""
    # The epsilon, and the total of a slot that wins nothing, are below the range of fp16.
    dtype = torch.promote_types(features.dtype, torch.float32)
    masks = (queries @ features.mT).softmax(dim=1, dtype=dtype)
    weights = masks / (masks.sum(dim=2, keepdim=True) + _EPSILON)
    return weights.to(features.dtype) @ features, masks.to(features.dtype)


class _GRU(nn.Module):
    """`nn.GRUCell` without its redundant state biases on the reset and update gates. Gate order is r, z, n."""

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__()
        self.from_input = dense(input_dim, 3 * dim)
        self.from_state = nn.Linear(dim, 3 * dim, bias=False)
        self.candidate_bias = nn.Parameter(torch.zeros(dim))
        for gate in self.from_state.weight.detach().chunk(3):
            nn.init.orthogonal_(gate)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        widths = [2 * state.shape[-1], state.shape[-1]]
        input_gates, input_candidate = self.from_input(inputs).split(widths, dim=-1)
        state_gates, state_candidate = self.from_state(state).split(widths, dim=-1)
        reset, keep = (input_gates + state_gates).sigmoid().chunk(2, dim=-1)
        candidate = (input_candidate + reset * (state_candidate + self.candidate_bias)).tanh()
        return candidate + keep * (state - candidate)


class SlotAttention(nn.Module):
    """Slots compete for features, and a GRU updates each slot with the mean of what it won.

    Keys and values are never formed: the key projection is folded into the N queries and the value projection follows
    the weighted mean, so neither runs over the P positions.

    Args:
        dim: slot width D.
        input_dim: feature width C.
        iterations: rounds of attention, with shared weights.
        qkv_dim: width of the single head; `dim` by default.
        mlp_dim: hidden width of a residual MLP after the GRU in every round; none by default.
    """

    def __init__(
        self, dim: int, input_dim: int, iterations: int = 1, qkv_dim: int | None = None, mlp_dim: int | None = None
    ) -> None:
        super().__init__()
        qkv_dim = dim if qkv_dim is None else qkv_dim
        expect_positive(dim=dim, input_dim=input_dim, iterations=iterations, qkv_dim=qkv_dim)
        self.dim, self.input_dim, self.iterations, self.qkv_dim = dim, input_dim, iterations, qkv_dim
        self.slot_norm = layer_norm(dim)
        self.feature_norm = layer_norm(input_dim)
        self.query = dense(dim, qkv_dim, bias=False)
        self.key = dense(input_dim, qkv_dim, bias=False)
        self.value = dense(input_dim, qkv_dim, bias=False)
        self.gru = _GRU(qkv_dim, dim)
        self.mlp = None
        if mlp_dim is not None:
            expect_positive(mlp_dim=mlp_dim)
            self.mlp = nn.Sequential(layer_norm(dim), dense(dim, mlp_dim), nn.ReLU(), dense(mlp_dim, dim))

    def normalize(self, features: Tensor) -> Tensor:
        """Normalise features [..., C], such as a whole clip's, for later calls with `normalized=True`."""
        if features.shape[-1:] != (self.input_dim,):
            raise ValueError(f"features must have shape [..., {self.input_dim}], got {list(features.shape)}")
        return self.feature_norm(features)

    @overload
    def forward(
        self, slots: Tensor, features: Tensor, return_masks: Literal[False] = False, *, normalized: bool = False
    ) -> Tensor: ...

    @overload
    def forward(
        self, slots: Tensor, features: Tensor, return_masks: Literal[True], *, normalized: bool = False
    ) -> tuple[Tensor, Tensor]: ...

    def forward(
        self, slots: Tensor, features: Tensor, return_masks: bool = False, *, normalized: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Update slots [B, N, D] from features [B, P, C].

        Args:
            return_masks: also return the last round's softmax over slots, [B, N, P].
            normalized: the features come from `normalize`.
        """
        expect_shape("slots", slots, "BND", (None, None, self.dim))
        expect_shape("features", features, "BPC", (slots.shape[0], None, self.input_dim))
        if not normalized:
            features = self.normalize(features)
        for _ in range(self.iterations):
            queries = self.query(self.slot_norm(slots)) @ self.key.weight * self.qkv_dim**-0.5
            means, masks = _compete(queries, features)
            slots = self.gru(self.value(means), slots)
            if self.mlp is not None:
                slots = slots + self.mlp(slots)
        return (slots, masks) if return_masks else slots

    def extra_repr(self) -> str:
        return f"iterations={self.iterations}"

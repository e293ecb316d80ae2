"""The arguments of a round, as its reference and its backend receive them."""

from typing import NamedTuple

from torch import Tensor

from statm_kernels.ops.slot import arguments as slot


class Inputs(NamedTuple):
    """Slots [B, N, D], features [B, P, C], the mask [B, N], and the weights of a `SlotAttention` layer."""

    slots: Tensor
    features: Tensor
    slot_mask: Tensor | None
    # The layer norms' weights and biases.
    slot_norm_weight: Tensor
    slot_norm_bias: Tensor
    feature_norm_weight: Tensor
    feature_norm_bias: Tensor
    # The projections' weights: [E, D] with a bias of [E], [E, C] and [E, C].
    query: Tensor
    query_bias: Tensor | None
    key: Tensor
    value: Tensor
    # The GRU's: [3D, E], [3D], [3D, D], and the bias inside the reset gate, [D].
    from_input: Tensor
    input_bias: Tensor
    from_state: Tensor
    candidate_bias: Tensor

    def attention(self, queries: Tensor | None = None) -> slot.Inputs:
        """The inputs of `slot_attention`, with `queries` of [B, N, C]. Without them, only the shapes are right."""
        if queries is None:
            queries = self.slots.new_empty(()).expand(*self.slots.shape[:2], self.key.shape[1])
        return slot.Inputs(
            q=queries,
            k=self.features,
            v=None,
            norm_weight=self.feature_norm_weight,
            norm_bias=self.feature_norm_bias,
            slot_mask=self.slot_mask,
        )


class Options(NamedTuple):
    """Those of `slot_attention`, and the epsilons of the two layer norms."""

    scale: float
    epsilon: float
    epsilon_on: str
    feature_eps: float
    return_masks: bool
    slot_eps: float
    normed_state: bool  # whether the GRU's state is the slots after their norm

    @property
    def attention(self) -> slot.Options:
        """The options of `slot_attention`."""
        return slot.Options(self.scale, self.epsilon, self.epsilon_on, self.feature_eps, self.return_masks)

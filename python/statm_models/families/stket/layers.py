"""The attention layers of SKEL, TKEL and STA, on packed rows."""

import copy

import torch
from torch import Tensor, nn

from statm_kernels import ragged_attention
from statm_kernels.toolkit import Linear, is_unmodified, linear, then_relu
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.groups import Groups
from statm_models.families.stket.projections import FoldedProjection, Maps, Projection, select_rows


class Layer(nn.Module):
    """Attention within groups and a norm; then optionally a feed-forward block and a closing norm."""

    def __init__(self, config: STKETConfig, feed_forward: bool, closing_norm: bool) -> None:
        super().__init__()
        dim = config.dim
        self.heads = config.heads
        self.query = Projection(dim)
        self.key = Projection(dim)
        self.value = Projection(dim)
        self.out = Linear(dim, dim)
        self.norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(config.dropout)
        nn.init.zeros_(self.out.bias)
        self.up = Linear(dim, config.ffn_dim) if feed_forward else None
        self.down = Linear(config.ffn_dim, dim) if feed_forward else None
        self.closing_norm = nn.LayerNorm(dim) if closing_norm else nn.Identity()

    def forward(self, x: Tensor, groups: Groups, knowledge: Tensor | None, codes: Tensor | None) -> Tensor:
        """The tokens are x[groups.members]. Only those in `groups.wanted` are queries, and get an output.

        Args:
            x: [rows, dim].
            knowledge: [tokens, dim], added to the queries' and keys' input.
            codes: [window, dim], the stack's position embedding.
        """
        offsets, members, positions, wanted, wanted_offsets = groups
        tokens = select_rows(x, members)
        # Queries and keys are projected from qk_input[qk_index]. Without knowledge, a row's tokens share the work.
        qk_input = x if knowledge is None else tokens + knowledge
        qk_index = members if knowledge is None else None
        if wanted is None or wanted_offsets is None:
            q = self.query(qk_input, qk_index, codes, positions)
            q_offsets = offsets
        else:
            q_positions = None if positions is None else select_rows(positions, wanted)
            q_input = select_rows(select_rows(qk_input, qk_index), wanted)
            q = self.query(q_input, None, codes, q_positions)
            q_offsets = wanted_offsets
        drops = self.dropout.training and not isinstance(self.dropout, nn.Identity)
        dropout_p = self.dropout.p if drops else 0.0
        single_queries = wanted is not None and members is None and knowledge is None and len(q_offsets) == len(q) + 1
        if single_queries and _is_unmodified_projection(self.key) and _is_unmodified_projection(self.value):
            attended = self._for_single_queries(q, x, groups, self.key.maps(codes), self.value.maps(None), dropout_p)
        else:
            k = self.key(qk_input, qk_index, codes, positions)
            v = self.value(x, members)
            q, k, v = (each.unflatten(1, (self.heads, -1)) for each in (q, k, v))
            attended = ragged_attention(q, k, v, q_offsets, offsets, dropout_p=dropout_p).flatten(1)
        x = self.norm(select_rows(tokens, wanted) + self.dropout(self.out(attended)))
        if self.up is not None and self.down is not None:
            x = x + self.dropout(self.down(self.dropout(then_relu(self.up, x))))
        return self.closing_norm(x)

    def _for_single_queries(
        self, q: Tensor, x: Tensor, groups: Groups, key: Maps, value: Maps, dropout_p: float
    ) -> Tensor:
        """Attention with one query to a group, [groups, dim], with no keys or values projected for the tokens.

        The last key map is applied to the query instead, and the last value map to the weighted mean. So each head of
        a query becomes a query of its own, as wide as a token. Extra columns hold a token's one-hot position: in a key
        they pick the position's term of the logit, and in a value they add up the attention weights, which scale the
        value's bias.
        """
        assert key.codes is not None
        assert groups.wanted_offsets is not None
        heads = self.heads
        dim = x.shape[1]
        window = len(key.codes)

        q_by_head = q.unflatten(1, (heads, -1)).transpose(0, 1)  # [heads, groups, head_dim]
        projected_codes = key.codes if key.first is None else linear(key.codes, key.weight)
        key_weight = key.weight.view(heads, -1, dim)
        position_keys = (projected_codes + key.bias).T.unflatten(0, (heads, -1))
        queries = torch.cat([q_by_head @ key_weight, q_by_head @ position_keys], dim=2)
        queries = queries.transpose(0, 1).flatten(0, 1)  # [groups * heads, dim + window]

        one_hot = select_rows(torch.eye(window, dtype=x.dtype, device=x.device), groups.positions)
        keys = torch.cat([key.apply_first(x), one_hot], dim=1)[:, None]
        values = torch.cat([value.apply_first(x), one_hot], dim=1)[:, None]
        attended = ragged_attention(
            queries[:, None],
            keys,
            values,
            heads * groups.wanted_offsets,
            groups.offsets,
            dropout_p=dropout_p,
            scale=(dim // heads) ** -0.5,
        )

        means, weights = attended.view(-1, heads, dim + window).transpose(0, 1).split([dim, window], dim=2)
        projected = means @ value.weight.view(heads, -1, dim).mT
        bias = weights.sum(2, keepdim=True) * value.bias.view(heads, 1, -1)  # with dropout, the sum is not 1
        return (projected + bias).transpose(0, 1).flatten(1)


def _is_unmodified_projection(module: nn.Module) -> bool:
    return is_unmodified(module, Projection) or is_unmodified(module, FoldedProjection)


class Stack(nn.Module):
    """Layers that share groups, knowledge and positions. They start as copies of one another.

    Args:
        layers: how many.
        positions: the length of the position embedding. With 0 there is none, and each layer ends in a norm.
        feed_forward: whether the layers have a feed-forward block.
    """

    def __init__(self, config: STKETConfig, layers: int, positions: int = 0, feed_forward: bool = True) -> None:
        super().__init__()
        layer = Layer(config, feed_forward, closing_norm=not positions)
        self.layers = nn.ModuleList([layer, *(copy.deepcopy(layer) for _ in range(layers - 1))])
        self.codes = nn.Parameter(torch.rand(positions, config.dim)) if positions else None

    def forward(self, x: Tensor, groups: Groups, knowledge: Tensor | None = None) -> Tensor:
        """From [rows, dim] to [rows, dim]. `knowledge` is [tokens, dim]."""
        for number, layer in enumerate(self.layers, 1):
            # The first layer turns rows into tokens, and the last turns tokens back into rows.
            is_last = number == len(self.layers)
            x = layer(x, groups if is_last else groups._replace(wanted=None), knowledge, self.codes)
            groups = groups._replace(members=None)
        return x


def batch_norm_by_video(norm: nn.Module, x: Tensor, counts: list[int]) -> Tensor:
    """Apply a batch norm to `x`, which packs `counts` rows of each video.

    In training the norm's batch is one video. A video with a single value per channel takes the running statistics.
    """
    if not len(x):
        return x
    if not norm.training and getattr(norm, "track_running_stats", True):
        return norm(x)
    parts = [part for part in x.split(counts) if len(part)]
    lone = {number: _in_eval_mode(norm, part) for number, part in enumerate(parts) if part[:, 0].numel() == 1}
    return torch.cat([lone[number] if number in lone else norm(part) for number, part in enumerate(parts)])


def _in_eval_mode(norm: nn.Module, x: Tensor) -> Tensor:
    """On copies of the running statistics, which the other videos update before the backward pass reads them."""
    statistics = {name: buffer.clone() for name, buffer in norm.named_buffers()}
    training = norm.training
    try:
        return torch.func.functional_call(norm.eval(), statistics, x)
    finally:
        norm.train(training)

"""The attention layers of SKEL, TKEL and STA, on packed rows."""

import copy

import torch
from torch import Tensor, nn

from statm_kernels import ragged_attention
from statm_kernels.toolkit import Linear, is_unmodified, linear, then_relu
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.groups import Groups
from statm_models.families.stket.projections import FoldedProjection, Maps, Projection, taken


class Layer(nn.Module):
    def __init__(self, config: STKETConfig, feed_forward: bool, closing_norm: bool) -> None:
        super().__init__()
        dim, self.heads = config.dim, config.heads
        self.query, self.key, self.value = (Projection(dim) for _ in range(3))
        self.out, self.norm, self.dropout = Linear(dim, dim), nn.LayerNorm(dim), nn.Dropout(config.dropout)
        nn.init.zeros_(self.out.bias)
        self.up = Linear(dim, config.ffn_dim) if feed_forward else None
        self.down = Linear(config.ffn_dim, dim) if feed_forward else None
        self.closing_norm = nn.LayerNorm(dim) if closing_norm else nn.Identity()

    def forward(self, x: Tensor, groups: Groups, knowledge: Tensor | None, codes: Tensor | None) -> Tensor:
        """The tokens are x[groups.members]. Only those in `groups.wanted` ask, and get an output.

        Args:
            x: [rows, dim].
            knowledge: [tokens, dim], added to the queries' and keys' input.
            codes: [window, dim], the stack's position embedding.
        """
        offsets, members, positions, wanted, wanted_offsets = groups
        tokens = taken(x, members)
        keyed, index = (x, members) if knowledge is None else (tokens + knowledge, None)
        if wanted is None or wanted_offsets is None:
            q, q_offsets = self.query(keyed, index, codes, positions), offsets
        else:
            q_positions = None if positions is None else taken(positions, wanted)
            q, q_offsets = self.query(taken(taken(keyed, index), wanted), None, codes, q_positions), wanted_offsets
        drops = self.dropout.training and not isinstance(self.dropout, nn.Identity)
        dropout_p = self.dropout.p if drops else 0.0
        single_queries = wanted is not None and members is None and knowledge is None and len(q_offsets) == len(q) + 1
        if single_queries and _is_stock_projection(self.key) and _is_stock_projection(self.value):
            attended = self._for_single_queries(q, x, groups, self.key.maps(codes), self.value.maps(None), dropout_p)
        else:
            k = self.key(keyed, index, codes, positions)
            v = self.value(x, members)
            q, k, v = (each.unflatten(1, (self.heads, -1)) for each in (q, k, v))
            attended = ragged_attention(q, k, v, q_offsets, offsets, dropout_p=dropout_p).flatten(1)
        x = self.norm(taken(tokens, wanted) + self.dropout(self.out(attended)))
        if self.up is not None and self.down is not None:
            x = x + self.dropout(self.down(self.dropout(then_relu(self.up, x))))
        return self.closing_norm(x)

    def _for_single_queries(
        self, q: Tensor, x: Tensor, groups: Groups, key: Maps, value: Maps, dropout_p: float
    ) -> Tensor:
        """With one query to a group, the last key and value maps cost less on its side than on all the tokens.

        Each head of a query becomes a row as wide as the tokens. Extra columns mark a token's position: in a key they
        pick its code, and in a value they add up the weights, which the bias is due. The key's bias cancels.
        """
        assert key.codes is not None
        assert groups.wanted_offsets is not None
        heads, dim = self.heads, x.shape[1]
        by_head = q.unflatten(1, (heads, -1)).transpose(0, 1)
        codes = key.codes if key.first is None else linear(key.codes, key.weight)
        factors = key.weight.view(heads, -1, dim), (codes + key.bias).T.unflatten(0, (heads, -1))
        queries = torch.cat([by_head @ factor for factor in factors], dim=2).transpose(0, 1).flatten(0, 1)
        marks = taken(torch.eye(len(codes), dtype=x.dtype, device=x.device), groups.positions)
        keys, values = (torch.cat([maps.inner(x), marks], dim=1)[:, None] for maps in (key, value))
        offsets, options = (heads * groups.wanted_offsets, groups.offsets), {"scale": (dim // heads) ** -0.5}
        means = ragged_attention(queries[:, None], keys, values, *offsets, dropout_p=dropout_p, **options)
        means, weights = means.view(-1, heads, dim + len(codes)).transpose(0, 1).split([dim, len(codes)], dim=2)
        out = means @ value.weight.view(heads, -1, dim).mT + weights.sum(2, keepdim=True) * value.bias.view(
            heads, 1, -1
        )
        return out.transpose(0, 1).flatten(1)


def _is_stock_projection(module: nn.Module) -> bool:
    return is_unmodified(module, Projection) or is_unmodified(module, FoldedProjection)


class Stack(nn.Module):
    """Layers that share groups, knowledge and positions. They start as copies of one another."""

    def __init__(self, config: STKETConfig, layers: int, positions: int = 0, feed_forward: bool = True) -> None:
        super().__init__()
        layer = Layer(config, feed_forward, closing_norm=not positions)
        self.layers = nn.ModuleList([layer, *(copy.deepcopy(layer) for _ in range(layers - 1))])
        self.codes = nn.Parameter(torch.rand(positions, config.dim)) if positions else None

    def forward(self, x: Tensor, groups: Groups, knowledge: Tensor | None = None) -> Tensor:
        """From rows to rows. `knowledge` is by token."""
        for number, layer in enumerate(self.layers, 1):
            x = layer(x, groups if number == len(self.layers) else groups._replace(wanted=None), knowledge, self.codes)
            groups = groups._replace(members=None)
        return x


def batch_norm_by_video(norm: nn.Module, x: Tensor, counts: list[int]) -> Tensor:
    """In training a norm's batch is one video, however many are packed. A lone value takes the running statistics."""
    if not len(x):
        return x
    if not norm.training and getattr(norm, "track_running_stats", True):
        return norm(x)
    parts = [part for part in x.split(counts) if len(part)]
    lone = {number: _evaluated(norm, part) for number, part in enumerate(parts) if part[:, 0].numel() == 1}
    return torch.cat([lone[number] if number in lone else norm(part) for number, part in enumerate(parts)])


def _evaluated(norm: nn.Module, x: Tensor) -> Tensor:
    """On copies of the running statistics, which the other videos update before the backward pass reads them."""
    statistics = {name: buffer.clone() for name, buffer in norm.named_buffers()}
    training = norm.training
    try:
        return torch.func.functional_call(norm.eval(), statistics, x)
    finally:
        norm.train(training)

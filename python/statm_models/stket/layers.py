"""The attention layers of SKEL, TKEL and STA, on packed rows."""

import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels import ragged_attention
from statm_kernels.ops.linear import Linear, linear
from statm_models.stket.config import STKETConfig
from statm_models.stket.groups import Groups
from statm_models.stket.write_watch import WriteWatch, can_watch


class Maps(NamedTuple):
    """second(first(x) + codes[position]); or, folded, second(x) + codes[position]."""

    first: tuple[Tensor, Tensor] | None
    weight: Tensor
    bias: Tensor
    codes: Tensor | None

    def folded(self) -> "Maps":
        assert self.first is not None
        codes = None if self.codes is None else linear(self.codes, self.weight)
        return Maps(
            None,
            linear(self.weight, self.first[0].T.contiguous()),
            linear(self.first[1], self.weight, self.bias),
            codes,
        )

    def inner(self, x: Tensor) -> Tensor:
        return x if self.first is None else linear(x, *self.first)

    def __call__(self, x: Tensor, index: Tensor | None, positions: Tensor | None) -> Tensor:
        """For the tokens x[index]. Each row of x is projected once, however many tokens copy it."""
        if self.codes is None or positions is None:
            return _taken(linear(self.inner(x), self.weight, self.bias), index)
        if self.first is None:
            return _taken(linear(x, self.weight, self.bias), index) + _taken(self.codes, positions)
        rows, codes = linear(torch.cat([self.inner(x), self.codes]), self.weight).split([len(x), len(self.codes)])
        return _taken(rows, index) + _taken(codes + self.bias, positions)


def _taken(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(0, index)


class Projection(nn.Module):
    """Two affine maps in a row, with the position added between them."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        first, bound = nn.Linear(dim, dim), (1.5 / dim) ** 0.5  # that of `nn.MultiheadAttention`'s packed weight
        self.first_weight, self.first_bias = first.weight, first.bias
        self.weight, self.bias = (
            nn.Parameter(torch.empty(dim, dim).uniform_(-bound, bound)),
            nn.Parameter(torch.zeros(dim)),
        )

    def maps(self, codes: Tensor | None) -> Maps:
        return Maps((self.first_weight, self.first_bias), self.weight, self.bias, codes)


class Layer(nn.Module):
    def __init__(self, config: STKETConfig, feed_forward: bool, closing_norm: bool) -> None:
        super().__init__()
        dim, self.heads = config.dim, config.heads
        self.query, self.key, self.value = (Projection(dim) for _ in range(3))
        self.out, self.norm, self.dropout = Linear(dim, dim), nn.LayerNorm(dim), nn.Dropout(config.dropout)
        nn.init.zeros_(self.out.bias)
        self.up = Linear(dim, config.ffn_dim, relu=True) if feed_forward else None
        self.down = Linear(config.ffn_dim, dim) if feed_forward else None
        self.closing_norm = nn.LayerNorm(dim) if closing_norm else nn.Identity()

    def forward(self, x: Tensor, groups: Groups, knowledge: Tensor | None, maps: list[Maps]) -> Tensor:
        """The tokens are x[groups.members]. Only those in `groups.wanted` ask, and get an output."""
        (query, key, value), (offsets, members, positions, wanted, wanted_offsets) = maps, groups
        tokens = _taken(x, members)
        keyed, index = (x, members) if knowledge is None else (tokens + knowledge, None)
        if wanted is None or wanted_offsets is None:
            q, q_offsets = query(keyed, index, positions), offsets
        else:
            q_positions = None if positions is None else _taken(positions, wanted)
            q, q_offsets = query(_taken(_taken(keyed, index), wanted), None, q_positions), wanted_offsets
        dropout_p = self.dropout.p if self.training else 0.0
        if wanted is not None and members is None and knowledge is None and len(q_offsets) == len(q) + 1:
            attended = self._for_single_queries(q, x, groups, key, value, dropout_p)
        else:
            k, v = key(keyed, index, positions), value(x, members, None)
            q, k, v = (each.unflatten(1, (self.heads, -1)) for each in (q, k, v))
            attended = ragged_attention(q, k, v, q_offsets, offsets, dropout_p=dropout_p).flatten(1)
        x = self.norm(_taken(tokens, wanted) + self.dropout(self.out(attended)))
        if self.up is not None and self.down is not None:
            x = x + self.dropout(self.down(self.dropout(self.up(x))))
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
        marks = _taken(torch.eye(len(codes), dtype=x.dtype, device=x.device), groups.positions)
        keys, values = (torch.cat([maps.inner(x), marks], dim=1)[:, None] for maps in (key, value))
        offsets, options = (heads * groups.wanted_offsets, groups.offsets), {"scale": (dim // heads) ** -0.5}
        means = ragged_attention(queries[:, None], keys, values, *offsets, dropout_p=dropout_p, **options)
        means, weights = means.view(-1, heads, dim + len(codes)).transpose(0, 1).split([dim, len(codes)], dim=2)
        out = means @ value.weight.view(heads, -1, dim).mT + weights.sum(2, keepdim=True) * value.bias.view(
            heads, 1, -1
        )
        return out.transpose(0, 1).flatten(1)


class Stack(nn.Module):
    """Layers that share groups, knowledge and positions. They start as copies of one another.

    In evaluation without gradients, each projection's two maps are multiplied into one. That is kept until a weight
    is written to, or training resumes.
    """

    def __init__(self, config: STKETConfig, layers: int, positions: int = 0, feed_forward: bool = True) -> None:
        super().__init__()
        layer = Layer(config, feed_forward, closing_norm=not positions)
        self.layers: Any = nn.ModuleList([layer, *(copy.deepcopy(layer) for _ in range(layers - 1))])
        self.codes = nn.Parameter(torch.rand(positions, config.dim)) if positions else None
        self._folded: tuple[WriteWatch, list[list[Maps]]] | None = None

    def forward(self, x: Tensor, groups: Groups, knowledge: Tensor | None = None) -> Tensor:
        """From rows to rows. `knowledge` is by token."""
        for number, (layer, maps) in enumerate(zip(self.layers, self._maps(), strict=True), 1):
            x = layer(x, groups if number == len(self.layers) else groups._replace(wanted=None), knowledge, maps)
            groups = groups._replace(members=None)
        return x

    def train(self, mode: bool = True) -> Self:
        self._folded = None if mode else self._folded
        return super().train(mode)

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:
        moved = super()._apply(*arguments, **keywords)
        if self._folded is not None and not self._folded[0].unchanged(self._factors()):
            self._folded = None  # it would hold memory on the device that was left
        return moved

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_folded": None}

    def _factors(self) -> list[Tensor]:
        projections = [each for layer in self.layers for each in (layer.query, layer.key, layer.value)]
        factors = [
            getattr(each, name) for each in projections for name in ("first_weight", "first_bias", "weight", "bias")
        ]
        return factors if self.codes is None else [*factors, self.codes]

    def _maps(self) -> list[list[Maps]]:
        maps = [[each.query.maps(self.codes), each.key.maps(self.codes), each.value.maps(None)] for each in self.layers]
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return maps
        factors = self._factors()
        if self._folded is None or not self._folded[0].unchanged(factors):
            self._folded = None
            if not can_watch(factors):
                return maps
            with torch._C._DisableAutocast():
                folded = [[each.folded() for each in layer] for layer in maps]
            self._folded = WriteWatch(factors), folded
        return self._folded[1]


def batch_norm_by_video(norm: Any, x: Tensor, counts: list[int]) -> Tensor:
    """In training a norm's batch is one video, however many are packed. A lone value takes the running statistics."""
    if not norm.training or not len(x):
        return norm(x) if len(x) else x
    lone = norm.running_mean.clone(), norm.running_var.clone(), norm.weight, norm.bias
    parts = (part for part in x.split(counts) if len(part))
    return torch.cat([norm(part) if part[:, 0].numel() > 1 else functional.batch_norm(part, *lone) for part in parts])

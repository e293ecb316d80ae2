"""The transformer that predicts a frame's tokens, one after another, from its slots."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.toolkit import Linear, ReLUSequential
from statm_models.families.steve.config import PATCH, STEVEConfig
from statm_models.families.steve.predictor import feed_forward


class _Attention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)
        self.query = Linear(dim, dim, bias=False)
        self.key = Linear(dim, dim, bias=False)
        self.value = Linear(dim, dim, bias=False)
        self.out = Linear(dim, dim, bias=False)

    def keys_values(self, context: Tensor) -> Tensor:
        """Of `context` [F, length, dim], stacked: [2, F, heads, length, head_dim]."""
        return torch.stack([self._by_head(self.key(context)), self._by_head(self.value(context))])

    def forward(self, normed: Tensor, keys_values: Tensor, causal: bool) -> Tensor:
        keys, values = keys_values
        drops = isinstance(self.dropout, nn.Dropout) and self.dropout.training
        dropout_p = self.dropout.p if drops else 0.0
        query = self._by_head(self.query(normed))
        attended = functional.scaled_dot_product_attention(query, keys, values, dropout_p=dropout_p, is_causal=causal)
        return self.dropout(self.out(attended.transpose(1, 2).flatten(2)))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)


class _Block(nn.Module):
    def __init__(self, config: STEVEConfig, first: bool) -> None:
        super().__init__()
        self.first = first
        self.mlp = feed_forward(config.model_dim)
        self.dropout = nn.Dropout(config.dropout)
        self.own = _Attention(config.model_dim, config.decoder_heads, config.dropout)
        self.cross = _Attention(config.model_dim, config.decoder_heads, config.dropout)

    def forward(self, x: Tensor, slots: Tensor, cache: Tensor | None = None) -> Tensor:
        """Self-attention, attention to the slots, and an MLP.

        Args:
            x: [F, L, dim]; or with a `cache`, the newest token alone.
            slots: their keys and values, from `cross`.
            cache: the keys and values of the tokens so far. Those of `x` are written to its last place.
        """
        normed = self.own.norm(x)
        keys_values = self.own.keys_values(normed)
        if cache is not None:
            cache[..., -1:, :] = keys_values
            keys_values = cache
        if self.first:  # in STEVE, the first block's residual is its normed input
            x = normed
        x = x + self.own(normed, keys_values, causal=cache is None)
        x = x + self.cross(self.cross.norm(x), slots, causal=False)
        return x + self.dropout(self.mlp(x))


class TokenDecoder(nn.Module):
    """A causal transformer over a frame's L tokens. Its `context` is the projected slots, [F, N, model_dim]."""

    def __init__(self, config: STEVEConfig) -> None:
        super().__init__()
        dim = config.model_dim
        self.length = (config.size // PATCH) ** 2
        bound = (3 / dim) ** 0.5
        self.start = nn.Parameter(torch.empty(dim).uniform_(-bound, bound))
        self.embedding = nn.Embedding(config.vocabulary, dim)
        # STEVE's table has a spare row.
        self.positions = nn.Parameter(nn.init.trunc_normal_(torch.empty(self.length + 1, dim)))
        blocks = nn.ModuleList(_Block(config, first=number == 0) for number in range(config.decoder_blocks))
        self.blocks = cast(Sequence[_Block], blocks)
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(dim)
        self.head = Linear(dim, config.vocabulary, bias=False)

    def forward(self, context: Tensor, tokens: Tensor) -> Tensor:
        """Logits [F, L, V] for each of `tokens`, [F, L], from those before it and the projected slots."""
        x = torch.cat([self.start.expand(len(tokens), 1, -1), self.embedding(tokens[:, :-1])], dim=1)
        x = self.dropout(x + self.positions[:-1])
        for block in self.blocks:
            x = block(x, block.cross.keys_values(context))
        return self.head(self.norm(x))

    @torch.no_grad()
    def greedy(self, context: Tensor) -> Tensor:
        """The likeliest token at each place in turn, [F, L]."""
        if {"start", "positions"} & vars(self).keys():  # a hook computes them, and only `forward` runs it
            raise ValueError("greedy decoding would read a stale start or positions; call prune.remove on them first")
        slots = [block.cross.keys_values(context) for block in self.blocks]
        caches = [each.new_empty(*each.shape[:3], self.length, each.shape[4]) for each in slots]
        x = self.start.expand(len(context), 1, -1)
        tokens = []
        for place in range(self.length):
            x = x + self.positions[place]
            for block, keys_values, cache in zip(self.blocks, slots, caches, strict=True):
                x = block(x, keys_values, cache[..., : place + 1, :])
            tokens.append(self.head(self.norm(x)).argmax(dim=2))
            x = self.embedding(tokens[-1])
        return torch.cat(tokens, dim=1)


# The classes that a token decoder is built of.
TOKEN_DECODER_LAYERS = (
    TokenDecoder,
    _Block,
    _Attention,
    ReLUSequential,
    Linear,
    nn.ModuleList,
    nn.Embedding,
    nn.LayerNorm,
    nn.Dropout,
)

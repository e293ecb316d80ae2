"""The transformer that predicts a frame's tokens, one after another, from its slots."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.toolkit import Linear, ReLUSequential
from statm_models.families.steve.config import PATCH, STEVEConfig
from statm_models.families.steve.predictor import feed_forward


class _Attention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.norm, self.dropout = heads, nn.LayerNorm(dim), nn.Dropout(dropout)
        self.query, self.key, self.value, self.out = (Linear(dim, dim, bias=False) for _ in range(4))

    def entries(self, context: Tensor) -> Tensor:
        """Keys and values, [2, F, heads, length, width]."""
        return torch.stack([self._by_head(self.key(context)), self._by_head(self.value(context))])

    def forward(self, normed: Tensor, entries: Tensor, causal: bool) -> Tensor:
        keys, values = entries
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
        self.first, self.mlp, self.dropout = first, feed_forward(config.model_dim), nn.Dropout(config.dropout)
        self.own, self.cross = (_Attention(config.model_dim, config.decoder_heads, config.dropout) for _ in range(2))

    def forward(self, x: Tensor, slots: Tensor, cache: Tensor | None = None) -> Tensor:
        """`slots` are the cross-attention's entries. With a `cache`, x is one token, whose entries go last in it."""
        normed = self.own.norm(x)
        entries = self.own.entries(normed)
        if cache is not None:
            cache[..., -1:, :] = entries
        x = (normed if self.first else x) + self.own(normed, entries if cache is None else cache, cache is None)
        x = x + self.cross(self.cross.norm(x), slots, False)
        return x + self.dropout(self.mlp(x))


class TokenDecoder(nn.Module):
    def __init__(self, config: STEVEConfig) -> None:
        super().__init__()
        dim, self.length = config.model_dim, (config.size // PATCH) ** 2
        self.start = nn.Parameter(torch.empty(dim).uniform_(-((3 / dim) ** 0.5), (3 / dim) ** 0.5))
        self.embedding = nn.Embedding(config.vocabulary, dim)
        self.positions = nn.Parameter(
            nn.init.trunc_normal_(torch.empty(self.length + 1, dim))
        )  # STEVE's has a spare row
        self.blocks: Any = nn.ModuleList(_Block(config, number == 0) for number in range(config.decoder_blocks))
        self.dropout, self.norm, self.head = (
            nn.Dropout(config.dropout),
            nn.LayerNorm(dim),
            Linear(dim, config.vocabulary, bias=False),
        )

    def forward(self, context: Tensor, tokens: Tensor) -> Tensor:
        """Logits [F, L, V] for each of `tokens`, [F, L], from those before it and the projected slots."""
        x = torch.cat([self.start.expand(len(tokens), 1, -1), self.embedding(tokens[:, :-1])], dim=1)
        x = self.dropout(x + self.positions[:-1])
        for block in self.blocks:
            x = block(x, block.cross.entries(context))
        return self.head(self.norm(x))

    @torch.no_grad()
    def greedy(self, context: Tensor) -> Tensor:
        """The likeliest token at each place in turn, [F, L]."""
        if {"start", "positions"} & vars(self).keys():  # a hook computes them, and only `forward` runs it
            raise ValueError("greedy decoding would read a stale start or positions; call prune.remove on them first")
        slots = [block.cross.entries(context) for block in self.blocks]
        caches = [each.new_empty(*each.shape[:3], self.length, each.shape[4]) for each in slots]
        x, tokens = self.start.expand(len(context), 1, -1), []
        for place in range(self.length):
            x = x + self.positions[place]
            for block, entries, cache in zip(self.blocks, slots, caches, strict=True):
                x = block(x, entries, cache[..., : place + 1, :])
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

"""torch's pre-norm transformer layer, made to call a sublayer that has been edited.

torch's own reads weights: always those of the attention's `out_proj`, and in inference all of them. It would skip an
adapter.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from statm_kernels.toolkit import is_unmodified, is_unmodified_with_bias


class SelfAttention(nn.MultiheadAttention):
    """Batch-first attention, with the arguments and results of `nn.MultiheadAttention`."""

    def has_unmodified_layers(self) -> bool:
        """Whether `out_proj` is as torch built it, so that reading its weights is the same as calling it."""
        return self.in_proj_bias is not None and is_unmodified_with_bias(self.out_proj, NonDynamicallyQuantizableLinear)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if self.has_unmodified_layers():
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        # An identity stands in for the output projection, which is called afterwards.
        attended, weights = functional.multi_head_attention_forward(
            query.transpose(0, 1),
            key.transpose(0, 1),
            value.transpose(0, 1),
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            out_proj_weight=torch.eye(self.embed_dim, dtype=query.dtype, device=query.device),
            out_proj_bias=None,
            training=self.training,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return self.out_proj(attended.transpose(0, 1)), weights


class EncoderLayer(nn.TransformerEncoderLayer):
    """A pre-norm layer on [B, L, dim], with a ReLU."""

    def __init__(self, dim: int, heads: int, mlp_dim: int, dropout: float, norm_eps: float = 1e-5) -> None:
        super().__init__(dim, heads, mlp_dim, dropout, layer_norm_eps=norm_eps, batch_first=True, norm_first=True)
        self.self_attn.__class__ = SelfAttention  # building another would draw other weights from a seed

    def has_unmodified_layers(self) -> bool:
        """Whether its weights and its dropout rates say all that it computes."""
        attention = self.self_attn
        dropouts = (self.dropout, self.dropout1, self.dropout2)
        return (
            self.norm_first
            and self.activation is functional.relu
            and isinstance(attention, SelfAttention)
            and is_unmodified(attention, SelfAttention)
            and attention.has_unmodified_layers()
            and not attention.add_zero_attn
            and all(is_unmodified_with_bias(layer, nn.Linear) for layer in (self.linear1, self.linear2))
            and all(is_unmodified_with_bias(norm, nn.LayerNorm) for norm in (self.norm1, self.norm2))
            and all(is_unmodified(layer, nn.Dropout) for layer in dropouts)
            and all(layer.training == self.training for layer in (attention, *dropouts))
        )

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if self.training or self.has_unmodified_layers():  # in training, torch calls the sublayers
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)

        def attend(x: Tensor) -> Tensor:
            attended, _ = self.self_attn(
                x,
                x,
                x,
                attn_mask=src_mask,
                key_padding_mask=src_key_padding_mask,
                need_weights=False,
                is_causal=is_causal,
            )
            return self.dropout1(attended)

        if self.norm_first:
            x = src + attend(self.norm1(src))
            return x + self._feed_forward(self.norm2(x))
        x = self.norm1(src + attend(src))
        return self.norm2(x + self._feed_forward(x))

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(self.activation(self.linear1(x)))
        return self.dropout2(self.linear2(hidden))

"""`DynamicsLayer`, one layer of `STATMDynamics`."""

from torch import Tensor, nn

from statm_kernels.layers.linear import Linear, is_unmodified_linear
from statm_kernels.layers.relu_sequential import then_relu
from statm_kernels.layers.time_space_attention import TimeSpaceAttention
from statm_kernels.memory import RingMemory
from statm_kernels.ops.dynamics_rollout.arguments import LayerOptions, LayerWeights
from statm_kernels.ops.time_space.op import MAX_HEAD_DIM
from statm_kernels.runtime.unmodified import is_unmodified, is_unmodified_with_bias


class DynamicsLayer(nn.Module):
    """A pre-norm transformer layer with time-space attention. Arguments are as for `STATMDynamics`."""

    def __init__(self, dim: int, heads: int, mlp_dim: int, capacity: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.attention = TimeSpaceAttention(dim, heads, capacity=capacity, dropout=dropout)
        self.mlp_norm = nn.LayerNorm(dim)
        self.up = Linear(dim, mlp_dim)
        self.down = Linear(mlp_dim, dim)
        self.dropout = nn.Dropout(dropout)
        # The initial weights of `nn.TransformerEncoderLayer`.
        in_bound = (1.5 / dim) ** 0.5
        out_bound = dim**-0.5
        nn.init.uniform_(self.attention.in_proj.weight, -in_bound, in_bound)
        nn.init.uniform_(self.attention.space_out.weight, -out_bound, out_bound)
        nn.init.uniform_(self.attention.time_out.weight, -out_bound, out_bound)

    def forward(
        self, x: Tensor, frame: Tensor, memory: RingMemory | None, codes: Tensor | None
    ) -> tuple[Tensor, RingMemory]:
        """The layer's output, [B, N, dim], and its memory with `frame` in it.

        Args:
            x: [B, N, dim], the output of the layer before.
            frame: [B, N, dim], the embedded slots, which every layer remembers.
            codes: [capacity, dim], the code of each age.
        """
        attended, updated = self.attention(self.norm(x), memory, entry=self.norm(frame), age_codes=codes)
        x = x + self.dropout(attended)
        hidden = self.dropout(then_relu(self.up, self.mlp_norm(x)))
        return x + self.dropout(self.down(hidden)), updated

    def remember(self, frame: Tensor, memory: RingMemory | None) -> RingMemory:
        """The memory that `forward` would return, without computing its output."""
        return self.attention.remember(self.norm(frame), memory)

    def is_fusable(self, dim: int, mlp_dim: int) -> bool:
        """Whether its parts are unmodified, and have these sizes."""
        attention = self.attention
        return (
            is_unmodified(self.dropout, nn.Dropout)
            and 0 <= self.dropout.p <= 1
            and 0 <= attention.dropout <= 1
            and attention.temporal == "cs"
            and attention.head_dim <= MAX_HEAD_DIM
            and is_fusable_linear(attention.in_proj, dim, 6 * dim)
            and is_fusable_linear(attention.space_out, dim, dim)
            and is_fusable_linear(attention.time_out, dim, dim)
            and is_fusable_linear(self.up, dim, mlp_dim)
            and is_fusable_linear(self.down, mlp_dim, dim)
            and _is_fusable_norm(self.norm, dim)
            and _is_fusable_norm(self.mlp_norm, dim)
        )

    def fused_weights(self) -> LayerWeights:
        """The tensors of a layer that `is_fusable`, as the rollout op takes them."""
        attention = self.attention
        return LayerWeights(
            norm_weight=self.norm.weight,
            norm_bias=self.norm.bias,
            in_weight=attention.in_proj.weight,
            in_bias=attention.in_proj.bias,
            time_weight=attention.time_out.weight,
            time_bias=attention.time_out.bias,
            space_weight=attention.space_out.weight,
            space_bias=attention.space_out.bias,
            mlp_norm_weight=self.mlp_norm.weight,
            mlp_norm_bias=self.mlp_norm.bias,
            up_weight=self.up.weight,
            up_bias=self.up.bias,
            down_weight=self.down.weight,
            down_bias=self.down.bias,
        )

    def fused_options(self) -> LayerOptions:
        """What the rollout op needs beside `fused_weights`."""
        return LayerOptions(
            heads=self.attention.heads,
            norm_eps=self.norm.eps,
            mlp_norm_eps=self.mlp_norm.eps,
            attention_dropout=float(self.attention.dropout) if self.attention.training else 0.0,
            dropout=float(self.dropout.p) if self.dropout.training else 0.0,
        )


def is_fusable_linear(layer: nn.Module, inputs: int, outputs: int) -> bool:
    """Whether `layer` is an unmodified linear layer of these sizes, with a bias."""
    return is_unmodified_linear(layer, bias=True) and layer.weight.shape == (outputs, inputs)


def _is_fusable_norm(norm: nn.LayerNorm, dim: int) -> bool:
    return is_unmodified_with_bias(norm, nn.LayerNorm) and norm.weight.shape == (dim,)

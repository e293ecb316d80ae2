"""The matmuls of a chunk on our C++ kernels, in float32.

Each of a hidden layer's three has a left operand that a ReLU has half emptied, or more, and skips its zeros.
"""

from functools import cached_property

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.linear import cpp_backend as dense
from statm_kernels.ops.mlp_mixture.torch_matmuls import TorchMatmuls
from statm_kernels.ops.mlp_mixture.totals import Total


class CppMatmuls(TorchMatmuls):
    """`TorchMatmuls` documents the methods."""

    backend_name = "cpp"

    def hidden(self, index: int, x: Tensor) -> Tensor:
        bias = self.folded.hidden[index].bias
        return sparse_matmul(x, self._transposed_weights[index], bias=bias, relu=True)

    def hidden_input_grad(self, index: int, grad_output: Tensor, gate: Tensor) -> Tensor:
        return sparse_matmul(grad_output, self.folded.hidden[index].weight, gate=gate)

    def add_hidden_weight_grad(self, total: Total, grad_output: Tensor, x: Tensor) -> None:
        total.value = sparse_matmul(grad_output, x, a_transposed=True, accumulate_into=total.value)

    def output(self, x: Tensor, out: Tensor) -> None:
        dense.linear(x, self.folded.output_weight, self.folded.output_bias, out=out)

    def output_input_grad(self, grad_output: Tensor) -> Tensor:
        return dense.input_grad(grad_output, self.folded.output_weight)

    def add_output_weight_grad(self, total: Total, grad_output: Tensor, x: Tensor) -> None:
        total.value = dense.weight_grad(grad_output, x, accumulate_into=total.value)

    @cached_property
    def _transposed_weights(self) -> list[Tensor]:
        transposed = [layer.weight.new_empty(layer.weight.T.shape) for layer in self.folded.hidden]
        for layer, out in zip(self.folded.hidden, transposed, strict=True):
            _cpu.transpose_matrix((layer.weight, out), torch.get_num_threads())
        return transposed


def sparse_matmul(
    a: Tensor,
    b: Tensor,
    *,
    a_transposed: bool = False,
    bias: Tensor | None = None,
    relu: bool = False,
    gate: Tensor | None = None,
    accumulate_into: Tensor | None = None,
) -> Tensor:
    """`a @ b + bias`, in a time that falls with the share of zeros in `a`.

    Args:
        a_transposed: take `a.T` for `a`.
        gate: of the result's shape. The result is zero where this is zero or less.
        accumulate_into: a tensor to add the result to, in place.
    """
    accumulate = accumulate_into is not None
    rows = a.shape[1 if a_transposed else 0]
    out = a.new_empty(rows, b.shape[1]) if accumulate_into is None else accumulate_into
    _cpu.sparse_matmul((a, b, bias, gate, out), a_transposed, accumulate, relu, torch.get_num_threads())
    return out

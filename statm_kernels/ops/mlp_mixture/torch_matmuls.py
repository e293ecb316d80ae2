"""The matmuls of a chunk on torch's own kernels: for GPUs, and for dtypes other than float32."""

import torch
from torch import Tensor

from statm_kernels.ops.mlp_mixture.folded import Folded
from statm_kernels.ops.mlp_mixture.totals import Total
from statm_kernels.runtime import compat


class TorchMatmuls:
    """Every tensor is a matrix with a row for each sample. A hidden layer is named by its index in `folded.hidden`."""

    backend_name = "torch"

    def __init__(self, folded: Folded) -> None:
        self.folded = folded

    def hidden(self, index: int, x: Tensor) -> Tensor:
        """A hidden layer and its ReLU."""
        layer = self.folded.hidden[index]
        return compat.addmm_relu(layer.bias, x, layer.weight.T)

    def hidden_input_grad(self, index: int, grad_output: Tensor, gate: Tensor) -> Tensor:
        """The gradient of that layer's input, taken back through the ReLU before it, whose `relu_gate` this is."""
        return relu_backward_(grad_output @ self.folded.hidden[index].weight, gate)

    def add_hidden_weight_grad(self, total: Total, grad_output: Tensor, x: Tensor) -> None:
        """Add `grad_output.T @ x` to `total`."""
        total.add(grad_output.T @ x)

    def output(self, x: Tensor, out: Tensor) -> None:
        """Write the output layer's result into `out`."""
        torch.addmm(self.folded.output_bias, x, self.folded.output_weight.T, out=out)

    def output_input_grad(self, grad_output: Tensor) -> Tensor:
        """The gradient of the output layer's input."""
        return grad_output @ self.folded.output_weight

    def add_output_weight_grad(self, total: Total, grad_output: Tensor, x: Tensor) -> None:
        """Add `grad_output.T @ x` to `total`."""
        total.add(grad_output.T @ x)


def relu_gate(out: Tensor) -> Tensor:
    """What `relu_backward_` needs of a ReLU's output.

    A GPU's chunk is large, so there it is a bool tensor, and the output can be freed before its gradient is allocated.
    """
    return out if out.is_cpu else out <= 0


def relu_backward_(grad: Tensor, gate: Tensor) -> Tensor:
    """Zero `grad`, in place, where the ReLU was off."""
    if gate.dtype == torch.bool:
        return grad.masked_fill_(gate, 0)
    return torch.ops.aten.threshold_backward.grad_input(grad, gate, 0, grad_input=grad)

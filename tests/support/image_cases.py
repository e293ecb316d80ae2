"""The convolution, readout and group norm ops against float64."""

import copy
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from statm_kernels import use_backend
from statm_kernels.ops.convolution.op import conv, doubling_conv
from statm_kernels.ops.group_norm.op import group_norm
from statm_kernels.ops.readout import rectified_readout
from tests.support.compare import TOLERANCE, assert_agree, evaluate, evaluate_exactly


@dataclass(frozen=True)
class Convolution:
    form: str = "5x5"
    height: int = 9
    width: int = 14
    inputs: int = 16
    outputs: int = 32
    relu: bool = True
    frozen: tuple = ()

    def arguments(self):
        kernel, images = 3 if self.form == "3x3" else 5, 1 + 300 // (self.height * self.width)
        weight = torch.randn(self.outputs, self.inputs, kernel, kernel) / (kernel * self.inputs**0.5)
        # Far from the ReLU's kink, where rounding would flip a unit.
        bias = 9.0 * torch.randn(self.outputs).sign()
        tensors = {"x": torch.randn(images, self.inputs, self.height, self.width), "weight": weight, "bias": bias}
        return {name: x.requires_grad_(name not in self.frozen) for name, x in tensors.items()} | {"relu": self.relu}

    def op(self, **arguments):
        return (
            conv(**arguments) if self.form in ("3x3", "5x5") else doubling_conv(**arguments, late=self.form == "late")
        )

    def assert_matches_float64(self):
        arguments = self.arguments()
        assert "Winograd" in self.op(**arguments).grad_fn.name()
        assert_agree(evaluate(arguments, self.op), evaluate_exactly(arguments, self.op), 1e-4)


convolutions = st.builds(
    Convolution,
    form=st.sampled_from(["3x3", "5x5", "late", "early"]),
    height=st.sampled_from([1, 4, 6, 13, 50]),
    width=st.sampled_from([2, 7, 12, 41]),
    inputs=st.sampled_from([16, 48, 64]),
    outputs=st.sampled_from([16, 32, 48, 128]),
    relu=st.booleans(),
    frozen=st.sampled_from([(), ("x",), ("weight", "bias")]),
)


def assert_readout_matches_float64(images, positions, width, outputs, dtype, device):
    shapes = {"x": (images, positions, width), "shift": (width,), "weight": (outputs, width), "bias": (outputs,)}
    arguments = {name: torch.randn(shape, device=device).to(dtype).requires_grad_() for name, shape in shapes.items()}
    assert_agree(
        evaluate(arguments, rectified_readout), evaluate_exactly(arguments, rectified_readout), TOLERANCE[dtype]
    )


def assert_group_norm_matches_float64(channels, groups, side, joins, order):
    norm = torch.nn.GroupNorm(groups, channels)
    norm.weight.data.normal_(), norm.bias.data.normal_()
    x, residual, cotangent = torch.randn(3, 2, side, side, channels).movedim(4, 2)
    results = []
    for dtype in (torch.float32, torch.float64):
        layer = copy.deepcopy(norm).to(dtype)
        leaves = [each.to(dtype).requires_grad_() for each in (x + 30 * (not joins), residual.clone())] + [
            *layer.parameters()
        ]
        with use_backend("cpp" if dtype == torch.float32 else "reference"):
            out = group_norm(layer, leaves[0], leaves[1] if joins else None, joins)
        grads = torch.autograd.grad(out, leaves, cotangent.to(dtype), create_graph=order == 2, materialize_grads=True)
        if order == 2:
            grads = torch.autograd.grad(grads[0].square().sum(), leaves, materialize_grads=True)
        results.append(dict(enumerate([out, *grads])))
    assert_agree(*results, 2e-5 if order == 1 else 1e-3)

"""Running an op or a module forward and backward, and comparing the results."""

import torch

from statm_kernels import time_space_attention, use_backend

# Relative to a tensor's largest value: a few roundings of the output's dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


def differentiable(arguments):
    """The arguments that require gradients, by name."""
    return {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.requires_grad}


def evaluate(arguments, op=time_space_attention):
    """Return the op's outputs and gradients by name. The dropout mask and grad_outputs are the same on every call."""
    torch.manual_seed(1)
    outputs = op(**arguments)
    if not isinstance(outputs, tuple):
        outputs = (outputs,)
    generator = torch.Generator().manual_seed(2)
    # Rounded to bfloat16, so that a call in low precision and one in float64 get the same numbers.
    grad_outputs = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    leaves = differentiable(arguments)
    grads = torch.autograd.grad(outputs, list(leaves.values()), grad_outputs)
    named_outputs = {f"out {index}": out.detach() for index, out in enumerate(outputs)}
    return named_outputs | dict(zip(leaves, grads, strict=True))


def evaluate_exactly(arguments, op=time_space_attention):
    """Like `evaluate`, on the reference backend in float64."""
    floats = {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
    doubles = {name: x.detach().double().requires_grad_(x.requires_grad) for name, x in floats.items()}
    with use_backend("reference"):
        return evaluate(arguments | doubles, op)


def error(got, expected):
    """The largest difference, relative to the largest expected value, or to 1 if that is less."""
    assert got.shape == expected.shape
    if not got.numel():
        return 0.0
    difference = (got.double() - expected).abs().max()
    return (difference / expected.abs().max().clamp(min=1)).item()


def assert_agree(got, expected, tolerance):
    """Check that two dicts of tensors have the same keys, and that no `error` exceeds the tolerance."""
    assert got.keys() == expected.keys()
    errors = {name: error(got[name], expected[name]) for name in got}
    assert all(value <= tolerance for value in errors.values()), errors


def gradients(out, module, *leaves):
    """Run a seeded backward pass. Return `out`, then the gradients of `leaves` and of the parameters, by number."""
    grad_output = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
    module.zero_grad()
    for leaf in leaves:
        leaf.grad = None
    out.backward(grad_output)
    grads = [x.grad for x in (*leaves, *module.parameters())]
    return dict(enumerate([out.detach(), *grads]))

"""Running an op or a module forward and backward, and comparing the results."""

import torch

from statm_kernels import time_space_attention, use_backend

# Of an array's largest value: a few roundings of the output's dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


def differentiable(arguments):
    return {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.requires_grad}


def evaluate(arguments, op=time_space_attention):
    """Outputs and gradients by name. The dropout mask and the cotangents are the same on every call."""
    torch.manual_seed(1)
    outputs = op(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(2)
    cotangents = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    leaves = differentiable(arguments)
    grads = torch.autograd.grad(outputs, list(leaves.values()), cotangents)
    return {f"out {i}": out.detach() for i, out in enumerate(outputs)} | dict(zip(leaves, grads, strict=True))


def evaluate_exactly(arguments, op=time_space_attention):
    floats = {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
    wide = {name: x.detach().double().requires_grad_(x.requires_grad) for name, x in floats.items()}
    with use_backend("reference"):
        return evaluate(arguments | wide, op)


def error(got, expected):
    assert got.shape == expected.shape
    return ((got.double() - expected).abs().max() / expected.abs().max().clamp(min=1)).item() if got.numel() else 0.0


def assert_agree(got, expected, tolerance):
    assert got.keys() == expected.keys()
    errors = {name: error(got[name], expected[name]) for name in got}
    assert all(value <= tolerance for value in errors.values()), errors


def gradients(out, module, *leaves):
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
    module.zero_grad()
    for leaf in leaves:
        leaf.grad = None
    out.backward(cotangent)
    return dict(enumerate([out.detach(), *(x.grad for x in (*leaves, *module.parameters()))]))

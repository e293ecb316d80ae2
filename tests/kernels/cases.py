"""Random calls of `time_space_attention`, and their comparison with float64."""

from dataclasses import dataclass

import torch

from statm_kernels import time_space_attention, use_backend

TIME, SPACE = ("q_time", "keys", "values"), ("q", "k", "v")
# Of an array's largest value: a few roundings of the output's dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


@dataclass(frozen=True)
class Case:
    batch: int = 2
    length: int = 5
    slots: int = 7
    heads: int = 2
    width: int = 32
    dtype: torch.dtype = torch.float32
    branches: tuple = TIME + SPACE
    counts: tuple | None = None
    ages: tuple = ()
    masked: bool = False
    layout: str = "dense"
    temporal: str = "cs"
    scale: float | None = None
    dropout_p: float = 0.0
    separate: bool = False

    def arguments(self, device):
        """Keywords for the op. Positions of the ring that were never written hold NaN."""
        frame = (self.batch, self.slots, self.heads, self.width)
        shapes = dict.fromkeys(self.branches, frame)
        if "keys" in shapes:
            shapes |= dict.fromkeys(("keys", "values"), (self.batch, self.length, *frame[1:]))
            shapes |= dict.fromkeys(self.ages, (self.length, *frame[2:]))
        arguments = dict.fromkeys(TIME + SPACE) | {name: self.draw(shape, device) for name, shape in shapes.items()}
        if self.counts is not None and "keys" in shapes:
            arguments["count"] = torch.tensor(self.counts, dtype=torch.int64, device=device)
            if self.layout != "expanded":
                for sample, count in enumerate(self.counts):
                    arguments["keys"][sample, count:] = arguments["values"][sample, count:] = torch.nan
        for name in shapes:
            arguments[name].requires_grad_()
        if self.masked:
            arguments["slot_mask"] = torch.rand(self.batch, self.slots + 1, device=device)[:, 1:] < 0.6
        options = ("temporal", "scale", "dropout_p", "separate")
        return arguments | {name: getattr(self, name) for name in options}

    def draw(self, shape, device):
        def randn(*sizes):
            return torch.randn(sizes, device=device).to(self.dtype)

        match self.layout:
            case "dense":
                return randn(*shape)
            case "packed":  # one of several projections made together
                return randn(*shape[:-2], 3, *shape[-2:]).select(-3, 1)
            case "odd offset":
                return randn(torch.Size(shape).numel() + 1)[1:].view(shape)
            case "heads first":
                return randn(shape[-2], *shape[:-2], shape[-1]).movedim(0, -2)
            case "expanded":
                return randn(1, *shape[1:]).expand(shape)
            case "strided columns":
                return randn(*shape[:-1], 2 * shape[-1])[..., ::2]


LAYOUTS = ("dense", "packed", "odd offset", "heads first", "expanded", "strided columns")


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


def assert_matches_float64(case, device):
    arguments = case.arguments(device)
    got = evaluate(arguments)
    assert {x.dtype for x in got.values()} == {case.dtype}
    assert_agree(got, evaluate_exactly(arguments), TOLERANCE[case.dtype])

"""Small decoders written as other code bases write them, and a comparison with their accelerated copies."""

import copy

import torch
from torch import nn

from statm_kernels import accelerate

DIM = 16
PATCHES = 12
CHANNELS = 5


def conv_stack(*, first=None, middle=None, activation=nn.ReLU, norm=nn.Identity, hidden=16):
    """From [S, DIM, 8, 8] to [S, 4, 16, 16], in nested blocks."""
    first = first or nn.ConvTranspose2d(DIM, hidden, 5, stride=2, padding=2, output_padding=1)
    middle = middle or nn.ConvTranspose2d(hidden, hidden, 5, padding=2)
    blocks = (nn.Sequential(conv, norm(), activation()) for conv in (first, middle))
    return nn.Sequential(*blocks, nn.Conv2d(hidden, 4, 1))


class ImageModel(nn.Module):
    """Decoding is a part of the whole model, which also returns each slot's image."""

    def __init__(self, stack):
        super().__init__()
        self.position = nn.Parameter(torch.randn(DIM, 8, 8))
        self.stack = stack

    def forward(self, slots):
        tiled = slots.reshape(-1, DIM, 1, 1).repeat(1, 1, 8, 8)
        decoded = self.stack(tiled + self.position)
        decoded = decoded.view(*slots.shape[:2], *decoded.shape[1:])
        masks = decoded[:, :, 3:].softmax(dim=1)
        return {"image": (masks * decoded[:, :, :3]).sum(1), "parts": decoded[:, :, :3], "masks": masks}


class PatchDecoder(nn.Module):
    """An MLP broadcast decoder, with a method for each part that a fork may change."""

    def __init__(self, activation=nn.ReLU, bias=True):
        super().__init__()
        self.table = nn.Parameter(torch.randn(1, 1, PATCHES, DIM))
        self.net = nn.Sequential(
            nn.Linear(DIM, 32, bias), activation(), nn.Linear(32, 24), activation(), nn.Linear(24, CHANNELS + 1, bias)
        )

    def tile(self, slots):
        return slots.unsqueeze(2).expand(-1, -1, PATCHES, -1) + self.table

    def separate(self, decoded):
        return decoded.split([CHANNELS, 1], dim=-1)

    def normalise(self, logits):
        return torch.softmax(logits, dim=1)

    def mix(self, features, masks):
        return torch.sum(features * masks, dim=1)

    def forward(self, slots):
        features, logits = self.separate(self.net(self.tile(slots)))
        masks = self.normalise(logits)
        return {"features": self.mix(features, masks), "masks": masks.squeeze(-1)}


class LowRank(nn.Module):
    """A LoRA wrapper for a linear layer or a convolution of stride 1."""

    def __init__(self, base, extra):
        super().__init__()
        self.base = base
        self.extra = extra

    def forward(self, x):
        return self.base(x) + self.extra(x)


def some_slots(frames=3, count=4, device="cpu"):
    return torch.randn(frames, count, DIM, generator=torch.Generator().manual_seed(0)).to(device)


def accelerated_copy(model, x):
    fast = copy.deepcopy(model)
    return fast, accelerate(fast, lambda: fast(x))


def results(model, x):
    """The outputs, and the gradients of a random mixture of them, by name."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    outputs = model(x)
    outputs = outputs if isinstance(outputs, dict) else {"output": outputs}
    loss = sum((out * torch.randn(out.shape).to(out.device)).sum() for out in outputs.values())
    sources = {"input": x, **{name: p for name, p in model.named_parameters() if p.requires_grad}}
    grads = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
    return outputs | {f"gradient of {name}": grad for name, grad in zip(sources, grads, strict=True)}


def assert_same(fast, model, x, tolerance=2e-3):
    """In relative L2 error, since rounding may move a value across a ReLU's kink."""
    got, expected = results(fast, x), results(model, x)
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert (type(got[name]), got[name].shape, got[name].dtype) == (torch.Tensor, value.shape, value.dtype), name
        assert (got[name] - value).float().norm() <= tolerance * max(value.float().norm(), 0.1), name

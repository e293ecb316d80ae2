"""Small slot attention layers in the styles that other code bases use, and a comparison of two models."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from statm_kernels import accelerate, explain
from statm_kernels.adapt import slot_adapter

DIM, FEATURES, SLOTS, POSITIONS = 16, 12, 4, 21


@pytest.fixture
def small_calls_gain(monkeypatch):
    """Calls as small as these would otherwise keep their own code."""
    monkeypatch.setattr(slot_adapter, "_MIN_VALUES_PER_ROUND_CPU", 0)
    monkeypatch.setattr(slot_adapter, "_MIN_VALUES_PER_ROUND_GPU", 0)


class Grouper(nn.Module):
    """Slots first, by einsum. Each stage is a method, so that a subclass can differ in one."""

    def __init__(self, bias=False, iterations=2):
        super().__init__()
        self.rounds = iterations
        self.temperature = 1.0
        self.tiny = 1e-8
        self.a = nn.LayerNorm(FEATURES)
        self.b = nn.LayerNorm(DIM)
        self.q = nn.Linear(DIM, DIM, bias)
        self.k = nn.Linear(FEATURES, DIM, bias)
        self.v = nn.Linear(FEATURES, DIM, bias)
        self.cell = nn.GRUCell(DIM, DIM)
        self.mlp = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 24), nn.GELU(), nn.Linear(24, DIM))

    def project(self, features):
        features = self.a(features)
        return self.k(features), self.v(features)

    def logits(self, queries, keys):
        return torch.einsum("bsd, bpd -> bsp", queries, keys) * DIM**-0.5 / self.temperature

    def compete(self, logits):
        return logits.softmax(1)

    def normalise(self, masks):
        weights = masks + self.tiny
        return weights / weights.sum(-1, keepdim=True)

    def update(self, updates, slots):
        slots = self.cell(updates.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
        return slots + self.mlp(slots)

    def step(self, slots, keys, values):
        masks = self.compete(self.logits(self.q(self.b(slots)), keys))
        return self.update(self.normalise(masks) @ values, slots), masks

    def forward(self, slots, features, iterations=None):
        keys, values = self.project(features)
        for _ in range(iterations or self.rounds):
            slots, masks = self.step(slots, keys, values)
        return {"slots": slots, "masks": masks}


class VideoGrouper(Grouper):
    """Positions first, by bmm. It samples its slots, projects all frames at once and holds its predictor."""

    def __init__(self):
        super().__init__()
        self.predictor = nn.TransformerEncoderLayer(DIM, 2, 24, dropout=0.2, batch_first=True)

    def forward(self, video):
        slots = video.new_empty(len(video), SLOTS, DIM).normal_()
        keys, values = self.project(video)
        keys = 0.25 * keys
        tracks = []
        for frame in range(video.shape[1]):
            for _ in range(self.rounds):
                masks = functional.softmax(torch.bmm(keys[:, frame], self.q(self.b(slots)).transpose(1, 2)), dim=-1)
                weights = masks + self.tiny
                weights = weights / torch.sum(weights, dim=-2, keepdim=True)
                slots = self.update(torch.bmm(weights.transpose(-1, -2), values[:, frame]), slots)
            tracks.append((slots, masks))
            slots = self.predictor(slots)
        return tuple(torch.stack(parts, 1) for parts in zip(*tracks, strict=True))


class Tracker(nn.Module):
    """Calls its corrector on each frame, with more iterations on the first."""

    def __init__(self, corrector):
        super().__init__()
        self.first = nn.Parameter(torch.randn(1, SLOTS, DIM))
        self.encoder = nn.Linear(FEATURES, FEATURES)
        self.corrector = corrector

    def forward(self, video):
        features = self.encoder(video)
        if isinstance(self.corrector, VideoGrouper):
            return list(self.corrector(features))
        outputs = list(self.corrector(self.first.expand(len(video), -1, -1), features[:, 0], iterations=3).values())
        return outputs + list(self.corrector(outputs[0], features[:, 1]).values())


def video(batch=3, device="cpu"):
    return torch.randn(batch, 2, POSITIONS, FEATURES, generator=torch.Generator().manual_seed(batch)).to(device)


def loss(outputs):
    """Weighted unevenly, since masks sum to a constant."""
    return sum((x.float().flatten() * torch.arange(x.numel(), device=x.device).sin()).sum() for x in outputs)


def accelerated_pair(corrector, device="cpu"):
    """A tracker, an accelerated copy and the report."""
    original = Tracker(corrector).to(device)
    model = copy.deepcopy(original)
    return original, model, accelerate(model, lambda: model(video(device=device)))


def behaviour(model, x):
    """The outputs, the next random number and the gradients."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = model(x)
    if torch.is_grad_enabled():
        loss(outputs).backward()
    return [outputs, torch.rand((), device=x.device), [parameter.grad for parameter in model.parameters()]]


def assert_same(model, original, x=None, tolerance=1e-3):
    x = video(5) if x is None else x
    torch.testing.assert_close(behaviour(model, x), behaviour(original, x), rtol=tolerance, atol=tolerance)


def kernel_calls(model, x=None):
    """How often one call runs the slot attention op."""
    layers = explain(lambda: model(video() if x is None else x)).layers
    return sum(count for layer in layers for op, count in layer.ops.items() if op.startswith("slot_attention"))

"""Decoders that call their convolutions one by one run on our ops, and their forks keep their results."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from statm_kernels import explain
from tests.support.decoder_hosts import DIM, ImageModel, LowRank, accelerated_copy, assert_same, some_slots

pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("small_convolutions_count")]


def usual(self, x):
    for conv in self.hidden:
        x = functional.relu(conv(x))
    return self.last(x)


class Decoder(nn.Module):
    """Runs `unusual` in calls larger than those of a proof."""

    def __init__(self, code=usual, unusual=None):
        super().__init__()
        self.code = code
        self.unusual = unusual or code
        doubling = nn.ConvTranspose2d(DIM, 16, 5, stride=2, padding=2, output_padding=1)
        self.hidden = nn.ModuleList([doubling, nn.Conv2d(16, 16, 5, padding=2)])
        self.last = nn.Conv2d(16, 4, 1)

    def forward(self, x):
        return (self.unusual if len(x) > 12 else self.code)(self, x)


def in_place(self, x):
    for conv in self.hidden:
        x = conv(x)
        x.relu_()
    return self.last(x)


def residual(self, x):
    x = self.hidden[0](x).relu()
    return self.last(x + self.hidden[1](x).relu())


def kept(self, x):
    self.kept = self.hidden[0](x).relu()
    self.kept_too = self.hidden[1](self.kept).relu()
    return self.last(self.kept_too)


def write_to_input(self, x):
    x = x.clone()
    hidden = self.hidden[0](x)
    x.data.zero_()
    return self.last(self.hidden[1](hidden))


def hook_after_use(self, x):
    x = self.hidden[0](x)
    later = self.hidden[1](x)
    x.register_hook(torch.neg)
    return self.last(later)


FORKS = {
    "usual": usual,
    "in place": in_place,
    "residual": residual,
    "GELU": lambda self, x: self.last(functional.gelu(self.hidden[1](functional.gelu(self.hidden[0](x))))),
    "kept": kept,
    "write to the input": write_to_input,
    "gradient hook after use": hook_after_use,
    "checkpoint": lambda self, x: checkpoint(usual, self, x, use_reentrant=False),
    "reentrant checkpoint": lambda self, x: checkpoint(usual, self, x, use_reentrant=True),
}


@pytest.mark.parametrize("name", ["usual", "in place", "GELU"])
def test_fork_runs_on_our_kernels(name):
    model = ImageModel(Decoder(FORKS[name]))
    fast, report = accelerated_copy(model, some_slots())
    assert [entry.name for entry in report.replaced] == ["stack"], report
    assert not report.left
    assert "winograd_conv" in str(explain(lambda: fast(some_slots())))
    assert_same(fast, model, some_slots(5, 3))


@pytest.mark.filterwarnings("ignore::statm_kernels.FallbackWarning")
@pytest.mark.parametrize("name", FORKS)
def test_a_branch_that_no_proof_took_keeps_its_results(name):
    model = ImageModel(Decoder(unusual=FORKS[name]))
    fast, report = accelerated_copy(model, some_slots())
    assert report.replaced
    results = []
    for each in (fast, model):
        image = each(some_slots(5, 3))["image"]
        image.square().sum().backward()
        results.append([image, *(x.grad for x in each.parameters())])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= 2e-3 * expected.norm()


def test_a_decoder_that_keeps_its_hidden_layers_is_left():
    _, report = accelerated_copy(ImageModel(Decoder(kept)), some_slots())
    assert "compute twice" in report.left[0].detail


def test_lora_added_later_is_called():
    model = ImageModel(Decoder())
    fast, _ = accelerated_copy(model, some_slots())
    extra = nn.Conv2d(16, 16, 1)
    for each in (fast, model):
        each.stack.hidden[1] = LowRank(each.stack.hidden[1], extra)
    with pytest.warns(match="compute twice"):
        assert_same(fast, model, some_slots())


def test_tiny_call_runs_the_hosts_code(monkeypatch):
    monkeypatch.undo()
    fast, _ = accelerated_copy(ImageModel(Decoder()), some_slots())
    assert "too few images" in str(explain(lambda: fast(some_slots(1, 1))))
    assert "winograd_conv" in str(explain(lambda: fast(some_slots(12, 4))))


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_on_a_gpu(autocast):
    model = ImageModel(Decoder()).cuda()
    slots = some_slots(device="cuda")
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        fast, report = accelerated_copy(model, slots)
        assert report.replaced
        assert_same(fast, model, slots, tolerance=0.3 if autocast else 0.05)

"""A host's convolutions and large linear layers run on our ops, and look-alikes keep their results."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from statm_kernels import explain
from statm_kernels.diagnostics.machine import peak_bytes
from tests.support.decoder_hosts import DIM, ImageModel, LowRank, accelerated_copy, assert_same, conv_stack, some_slots

pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("small_convolutions_count")]


@pytest.fixture
def pair():
    model = ImageModel(conv_stack())
    return accelerated_copy(model, some_slots())[0], model


def test_decoder_runs_on_our_kernels():
    model = ImageModel(conv_stack())
    fast, report = accelerated_copy(model, some_slots())
    assert [entry.name for entry in report.replaced] == ["stack"]
    assert not report.left
    paths = str(explain(lambda: fast(some_slots())))
    assert "winograd_conv" in paths
    assert "rectified_readout" in paths
    assert_same(fast, model, some_slots(5, 3))
    with torch.no_grad():
        torch.testing.assert_close(fast(some_slots(1, 1)), model(some_slots(1, 1)), atol=1e-4, rtol=0)


def test_tiny_call_runs_the_hosts_layers(pair, monkeypatch):
    monkeypatch.undo()
    fast, _ = pair
    assert "too few images" in str(explain(lambda: fast(some_slots(1, 1))))
    assert "winograd_conv" in str(explain(lambda: fast(some_slots(8, 4))))


def test_training_takes_under_half_the_memory(pair):
    slots = some_slots(40, 4)
    fast, plain = (peak_bytes(lambda m=m: m(slots)["image"].sum().backward(), slots.device) for m in pair)
    assert fast < plain / 2


VARIANTS = {
    "plain convolution": lambda: conv_stack(middle=nn.Conv2d(16, 16, 5, padding="same")),
    "no bias": lambda: conv_stack(middle=nn.Conv2d(16, 16, 5, padding=2, bias=False)),
    "in-place ReLU": lambda: conv_stack(activation=partial(nn.ReLU, inplace=True)),
    "leaky ReLU": lambda: conv_stack(activation=nn.LeakyReLU),
    "ReLU6": lambda: conv_stack(activation=nn.ReLU6),
    "batch norm": lambda: conv_stack(norm=partial(nn.BatchNorm2d, 16)),
    "group norm": lambda: conv_stack(norm=partial(nn.GroupNorm, 4, 16)),
    "dropout": lambda: conv_stack(norm=nn.Dropout),
    "3x3 doubling": lambda: conv_stack(first=nn.ConvTranspose2d(DIM, 16, 3, 2, padding=1, output_padding=1)),
    "4x4 doubling": lambda: conv_stack(first=nn.ConvTranspose2d(DIM, 16, 4, 2, padding=1)),
    "odd size": lambda: conv_stack(first=nn.ConvTranspose2d(DIM, 16, 5, 2, padding=2)),
    "rectified output": lambda: conv_stack().append(nn.ReLU()),
    "3x3 output": lambda: conv_stack()[:2].append(nn.Conv2d(16, 4, 3, padding=1)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gains_and_keeps_its_results(name):
    model = ImageModel(VARIANTS[name]())
    fast, report = accelerated_copy(model, some_slots())
    assert [entry.name for entry in report.replaced] == ["stack"]
    for training in (True, False):
        assert_same(fast.train(training), model.train(training), some_slots(), tolerance=1e-2)
    torch.testing.assert_close(fast.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 2, "padding_mode": "reflect"},
        {"padding": 0},
        {"padding": 2, "dilation": 2},
        {"padding": 2, "groups": 2},
    ],
    ids=str,
)
def test_unusual_convolution_is_left_with_a_reason(options):
    model = ImageModel(conv_stack(middle=nn.Conv2d(16, 16, 5, **options)))
    fast, report = accelerated_copy(model, some_slots())
    assert not report.replaced
    assert "unusual padding" in report.left[0].detail
    assert_same(fast, model, some_slots())


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_any_input_and_layout(memory_format):
    """The input is neither square nor the same at each pixel, and large enough for the doubling kernel."""
    stack = conv_stack()
    x = torch.randn(3, DIM, 16, 19).contiguous(memory_format=memory_format)
    fast, _ = accelerated_copy(stack, x)
    assert fast(x).stride() == stack(x).stride()
    assert_same(fast, stack, x, tolerance=1e-2)


EDITS = {
    "LoRA": lambda stack: stack[1].__setitem__(0, LowRank(stack[1][0], nn.Conv2d(16, 16, 1))),
    "activation": lambda stack: stack[1].__setitem__(2, nn.Tanh()),
    "layer's hook": lambda stack: stack[1][0].register_forward_hook(lambda _, __, out: 2 * out),
    "block's hook": lambda stack: stack[1].register_forward_hook(lambda _, __, out: out.view(-1).view_as(out) + 1),
    "identity's hook": lambda stack: stack[0][1].register_forward_pre_hook(lambda _, args: -args[0]),
    "weight norm": lambda stack: parametrizations.weight_norm(stack[2]),
    "pruning": lambda stack: prune.l1_unstructured(stack[1][0], "weight", 0.5),
    "padding": lambda stack: setattr(stack[1][0], "padding", (1, 1)),
    "freezing": lambda stack: stack.requires_grad_(False),
}


@pytest.mark.parametrize("name", EDITS)
def test_later_edit_takes_effect(pair, name):
    for model in pair:
        torch.manual_seed(2)
        EDITS[name](model.stack)
    assert_same(*pair, some_slots())


def test_copies_use_their_own_weights(pair):
    fast, model = pair
    for duplicate in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        other = ImageModel(conv_stack())
        duplicate.load_state_dict(other.state_dict())
        assert_same(duplicate, other, some_slots())
    assert_same(fast, model, some_slots())


@pytest.mark.filterwarnings("ignore:.*no second derivatives")
def test_second_derivatives(pair):
    penalties = []
    for model in pair:
        slots = some_slots().requires_grad_()
        (grad,) = torch.autograd.grad(model(slots)["image"].square().sum(), slots, create_graph=True)
        penalties.append(torch.autograd.grad(grad.square().sum(), model.stack[1][0].weight)[0])
    assert (penalties[0] - penalties[1]).norm() < 1e-2 * penalties[1].norm()


def test_other_precisions_run_the_hosts_layers(pair):
    fast, model = pair
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast(some_slots()), model(some_slots()), atol=0, rtol=0)
    slots = some_slots().double()
    torch.testing.assert_close(fast.double()(slots), model.double()(slots), atol=0, rtol=0)


def test_only_large_linear_layers_are_replaced():
    def mlp(width):
        return nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, width), nn.ReLU(), nn.Linear(width, DIM), nn.GELU())

    x = torch.randn(600, DIM)
    _, report = accelerated_copy(mlp(8), x)
    assert not report.replaced
    assert not report.left
    model = mlp(1024)
    fast, _ = accelerated_copy(model, x)
    assert "cpu_linear" in str(explain(lambda: fast(x)))
    assert_same(fast, model, x)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_on_a_gpu(autocast):
    model = ImageModel(conv_stack()).cuda()
    slots = some_slots(device="cuda")
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        fast, report = accelerated_copy(model, slots)
        assert [entry.detail for entry in report.replaced] == ["channels-last, with fused bias and ReLU"]
        assert_same(fast, model, slots, tolerance=0.2 if autocast else 5e-2)

"""An accelerated model is still the user's model, and `accelerate` leaves no other trace."""

import copy
import inspect
import pickle
import random
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from statm_kernels import STATM, FallbackWarning, StatefulPredictor, accelerate, stream, use_backend
from statm_kernels.adapt.adapter import Adapter, Replacement
from statm_kernels.adapt.installed import MAX_PROOFS
from tests.support.slot_hosts import (
    Grouper,
    Tracker,
    VideoGrouper,
    accelerated_pair,
    assert_same,
    behaviour,
    kernel_calls,
    loss,
    small_calls_gain,  # noqa: F401
    video,
)

pytestmark = pytest.mark.usefixtures("small_calls_gain")


class Noisy(Tracker):
    """Disturbs all that a model can."""

    def __init__(self):
        super().__init__(VideoGrouper())
        self.norm = nn.BatchNorm2d(2)
        self.register_buffer("total", torch.zeros(()))
        self.calls = 0
        self.history = []
        self.steps = torch.zeros(())
        self.recent = {"sizes": deque(maxlen=3)}
        self.register_buffer("previous", None)
        self.generator = torch.Generator()

    def forward(self, x):
        self.calls += 1
        self.history.append(torch.rand((), generator=self.generator))
        self.total = self.total + random.random() + np.random.rand()
        self.steps += 1
        self.recent["sizes"].append(len(x))
        self.previous = x
        self.encoder.requires_grad_(False)
        self.last = super().forward(self.norm(x))
        return self.last


def traces(model):
    return {
        "weights": copy.deepcopy(model.state_dict()),
        "gradients": [copy.deepcopy(x.grad) for x in model.parameters()],
        "modes": [layer.training for layer in model.modules()],
        "attributes": [model.calls, len(model.history), len(vars(model)), model.generator.get_state()],
        "other state": [model.steps.item(), len(model.recent["sizes"]), model.encoder.weight.requires_grad],
        "streams": [torch.get_rng_state(), random.getstate()[1][-1], np.random.get_state()[2]],
    }


@pytest.mark.parametrize("fails", [False, True])
def test_the_run_leaves_no_trace(fails):
    model = Noisy()
    model.corrector.predictor.eval()
    model.first.grad = gradient = torch.ones_like(model.first)
    before = traces(model)

    def run():
        loss(model.train()(video())).backward()
        if fails:
            raise KeyError("the user's")

    if fails:
        with pytest.raises(KeyError, match="the user's"):
            accelerate(model, run)
        assert type(model.corrector) is VideoGrouper
    else:
        assert accelerate(model, run).replaced
    torch.testing.assert_close(traces(model), before, rtol=0, atol=0)
    assert model.first.grad is gradient


@pytest.mark.parametrize("context", [nullcontext, stream])
@torch.no_grad()
def test_the_run_adds_no_frame_to_a_memory(context):
    predictor = StatefulPredictor(STATM(dim=16, heads=2, capacity=4)).eval()
    untouched = copy.deepcopy(predictor)
    first, example, second = torch.randn(3, 2, 4, 16)
    with context(predictor):
        predictor(first)
        accelerate(predictor, lambda: predictor(example))
        untouched(first)
        torch.testing.assert_close(predictor(second), untouched(second))


def test_parameters_and_signatures_stay_and_an_earlier_optimiser_trains_alike():
    original = Tracker(Grouper(bias=True))
    original.corrector.v.weight = original.corrector.k.weight
    original.corrector.a.bias.requires_grad_(False)
    model = copy.deepcopy(original)
    optimizers = {each: torch.optim.SGD(each.parameters(), 1e-3) for each in (original, model)}
    parameters = list(model.named_parameters(remove_duplicate=False))
    assert accelerate(model, lambda: model(video())).replaced

    now = model.named_parameters(remove_duplicate=False)
    assert [(name, id(x)) for name, x in now] == [(name, id(x)) for name, x in parameters]
    assert isinstance(model.corrector, Grouper)
    assert repr(model) == repr(original)
    assert inspect.signature(model.corrector.forward) == inspect.signature(original.corrector.forward)
    for _ in range(3):
        for each, optimizer in optimizers.items():
            behaviour(each, video())
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_uses_its_own_weights(duplicate):
    original, model, _ = accelerated_pair(Grouper())
    twin = duplicate(model)
    other = Tracker(Grouper())
    twin.load_state_dict(other.state_dict())
    assert_same(twin, other)
    assert_same(model, original)
    assert kernel_calls(twin) == 5


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_frozen_model_run_without_gradients_can_be_trained_later(context):
    original = Tracker(Grouper())
    model = copy.deepcopy(original).requires_grad_(False).eval()
    with context():
        assert accelerate(model, lambda: model(video())).replaced
    assert not any(x.requires_grad for x in model.parameters())
    assert_same(model.requires_grad_().train(), original)


def test_a_second_call_changes_nothing():
    original, model, report = accelerated_pair(Grouper())
    kind = type(model.corrector)
    assert accelerate(model, lambda: model(video())) == report
    assert accelerate(model, lambda: None).replaced
    assert type(model.corrector) is kind
    assert_same(model, original)


def test_autocast_and_another_dtype_are_proved_when_they_come():
    original, model, _ = accelerated_pair(Grouper(bias=True))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(video()), original(video()), rtol=0.1, atol=0.1)
        assert kernel_calls(model) == 5
    x = video().bfloat16()
    torch.testing.assert_close(model.to(x.dtype)(x), original.to(x.dtype)(x), rtol=0.1, atol=0.1)
    assert kernel_calls(model, x) == 5


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_inside_a_checkpoint(reentrant):
    original, model, _ = accelerated_pair(VideoGrouper())
    model = pickle.loads(pickle.dumps(model))  # which drops the proofs
    x = video().requires_grad_()
    gradients = []
    for each in (original, model):
        torch.manual_seed(0)
        loss(checkpoint(lambda x, each=each: tuple(each(x)), x, use_reentrant=reentrant)).backward()
        gradients.append(each.corrector.k.weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_compile_export_and_transforms():
    original, model, _ = accelerated_pair(Grouper())
    x = video()
    assert_same(torch.compile(model, backend="eager", fullgraph=True), original)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), original(x))
    gradients = [torch.func.grad(lambda x, each=each: loss(each(x)))(x) for each in (model, original)]
    torch.testing.assert_close(*gradients)


def test_a_model_that_is_already_compiled():
    model = torch.compile(Tracker(Grouper()), backend="eager")
    assert accelerate(model, lambda: model(video())).replaced


def test_distributed_data_parallel(tmp_path):
    original = Tracker(Grouper())
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(original))
        assert accelerate(model, lambda: loss(model(video())).backward()).replaced
        for _ in range(3):
            assert_same(model, original)
    finally:
        distributed.destroy_process_group()


@pytest.mark.gpu
def test_data_parallel_replicas_use_their_own_weights():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    original, model, _ = accelerated_pair(Grouper(), "cuda")
    assert_same(nn.DataParallel(model), original, video(4, "cuda"))


def test_the_reference_backend_gives_second_derivatives():
    original, model, _ = accelerated_pair(Grouper())
    penalties = []
    for each in (model, original):
        x = video().requires_grad_()
        with use_backend("reference"):
            (gradient,) = torch.autograd.grad(loss(each(x)), x, create_graph=True)
        penalties.append(torch.autograd.grad(gradient.square().sum(), each.corrector.k.weight))
    torch.testing.assert_close(*penalties)


def test_the_report_names_what_was_not_called_or_is_hooked():
    model = nn.ModuleDict({"idle": Grouper(), "hooked": Tracker(Grouper())})
    calls = []
    model.hooked.corrector.k.register_forward_hook(lambda *_: calls.append(None))
    idle, hooked = accelerate(model, lambda: model.hooked(video())).left
    assert "idle (Grouper), slot attention: run did not call it" in str(idle)
    assert "has a hook" in hooked.detail
    assert len(calls) == 2


def test_bad_arguments():
    model = Tracker(Grouper())
    with pytest.raises(TypeError, match="run must be a function"):
        accelerate(model, model(video()))
    with pytest.raises(TypeError, match="run must be a function"):
        accelerate(model, model)
    with pytest.raises(TypeError, match="model must be"):
        accelerate(model.state_dict(), lambda: None)


# The proof, against replacements with planted faults


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(4))
        self.register_buffer("calls", torch.zeros(()))
        self.style = "plain"
        self.size = torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.size = x.detach().norm()
        return 2 * x + self.gate * x.sin()


@dataclass
class Planted(Replacement, Adapter):
    """Runs `fault` in place of a `Gated`, and counts the proofs."""

    fault: object
    proofs: int = 0
    kind = summary = "planted"

    def resembles(self, module):
        return isinstance(module, Gated)

    def propose(self, module, call):
        self.proofs += 1
        self.rows = len(call.args[0])
        return self

    def __call__(self, module, original, call):
        return self.fault(module, original, *call.args)


def planted(monkeypatch, fault):
    adapter = Planted(fault)
    monkeypatch.setattr(inspect.getmodule(accelerate), "ADAPTERS", (adapter,))
    model = Gated()
    return model, adapter, accelerate(model, lambda: model(torch.randn(1000, 4)))


FAULTS = {
    "tiny": ("the output differs", lambda m, f, x: f(x) * (1 + 1e-7)),
    "hidden by a zero": ("the output differs", lambda m, f, x: f(x) - m.gate * x.sin()),
    "only in the gradient": ("the gradient of gate", lambda m, f, x: f(x) + m.gate - m.gate.detach()),
    "only without gradients": ("the output differs", lambda m, f, x: f(x) + (not torch.is_grad_enabled())),
    "only in float32": ("the output differs", lambda m, f, x: f(x) + (x.dtype == torch.float32)),
    "a random draw": ("random number", lambda m, f, x: f(x) + 0 * torch.rand(())),
    "a buffer": ("the buffer calls", lambda m, f, x: [f(x), f(x)][0]),
    "an attribute": ("the attribute size", lambda m, f, x: [f(x), delattr(m, "size")][0]),
    "an argument": ("argument[0]", lambda m, f, x: [f(x.clone()), x.zero_()][0]),
    "the structure": ("the output", lambda m, f, x: [f(x)]),
    "an error": ("ZeroDivisionError", lambda m, f, x: 1 / 0),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_proof_finds_a_fault(monkeypatch, name):
    message, fault = FAULTS[name]
    model, _, report = planted(monkeypatch, fault)
    assert not report.replaced
    assert message in report.left[0].detail
    assert type(model) is Gated


def test_the_proof_covers_the_mode_that_the_run_did_not(monkeypatch):
    _, adapter, report = planted(monkeypatch, lambda m, f, x: f(x) + (not m.training))
    assert report.replaced
    assert report.left[0].detail.startswith("in a call in evaluation mode, the proof failed")
    assert adapter.rows == 2


def test_each_new_signature_is_proved_once_up_to_a_limit(monkeypatch):
    model, adapter, _ = planted(monkeypatch, lambda m, f, x: f(x) + (m.style == "other"))
    x = torch.ones(7, 4)
    model.style = "other"
    with pytest.warns(FallbackWarning, match="the proof failed"):
        assert model(x).equal(2 * x)
    assert model(x).equal(2 * x)
    assert adapter.proofs == 3

    def schedule():
        for step in range(2 * MAX_PROOFS):
            model.style = str(step)
            assert model(x).equal(2 * x)

    with pytest.warns(FallbackWarning, match="have changed more than"):
        schedule()
    assert adapter.proofs == MAX_PROOFS

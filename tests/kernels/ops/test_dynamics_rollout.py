"""The rollout's Triton backend. `layers/test_statm_dynamics.py` ties it and the reference to the layers."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from statm_kernels import FallbackWarning, STATMDynamics, use_backend
from statm_kernels.ops.dynamics_rollout.arguments import Inputs, Options, draw_seeds
from statm_kernels.ops.dynamics_rollout.op import OP
from statm_kernels.runtime import tuning
from statm_kernels.runtime.triton_launch import Launch
from tests.support.compare import TOLERANCE, assert_agree, gradients

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.private_api, pytest.mark.triton, *([pytest.mark.gpu] if DEVICE == "cuda" else [])]


@pytest.fixture(autouse=True)
def _on_triton():
    with use_backend("triton"):
        yield


def scrambled(**options):
    model = STATMDynamics(**{"slot_dim": 5, "dim": 12, "heads": 2, "mlp_dim": 20, "layers": 2, "capacity": 3} | options)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) / parameter.shape[-1] ** 0.5
    return model.to(DEVICE).eval()


def random_clip(batch=2, frames=2, slots=3):
    return torch.randn(batch, frames, slots, 5, device=DEVICE)


def by_the_layers(model, clip, steps):
    with use_backend("reference"):
        return copy.deepcopy(model).double().rollout(clip.double(), steps)


def by_the_reference(model, clip, steps):
    """With the dropout masks that the kernels would draw."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(OP), "__call__", lambda _, *call: calls.append(call) or [clip])
        model.rollout(clip, steps)
    ((tensors, options),) = calls
    (out,) = OP.run_reference([x.double() if x is not None and x.is_floating_point() else x for x in tensors], options)
    return out


@contextmanager
def composing(model, clip):
    with tuning.forcing({}) as asked:
        model.rollout(clip, 1)
    (choice,) = (question for question in asked if question.name == "dynamics_rollout")
    with tuning.forcing({choice: {"fused": False}}):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_fused_inference_with_several_tiles_each_way(dtype):
    model = scrambled(dim=72, mlp_dim=70, layers=1, capacity=2)
    clip = random_clip(batch=5, slots=7)
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        got = model.rollout(clip, 2)
    assert got.dtype == dtype
    assert_agree({0: got}, {0: by_the_layers(model, clip, 2)}, TOLERANCE[dtype])


@torch.no_grad()
def test_fused_inference_survives_a_stream_whose_mean_dwarfs_its_spread():
    model = scrambled()
    model.embed.bias += 50
    model.out.weight -= model.out.weight.mean(1, keepdim=True)
    clip = random_clip()
    assert_agree({0: model.rollout(clip, 2)}, {0: by_the_layers(model, clip, 2)}, 1e-4)


@torch.no_grad()
def test_composed_inference_goes_round_its_ring():
    model, clip = scrambled(), random_clip()
    with composing(model, clip):
        assert_agree({0: model.rollout(clip, 4)}, {0: by_the_layers(model, clip, 4)}, 2e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN
@torch.no_grad()
def test_a_sample_that_is_not_finite_spoils_only_itself():
    model, clip = scrambled(), random_clip(batch=3)
    expected = model.rollout(clip, 2)
    clip[1, -1, 0, 0] = torch.inf
    got = model.rollout(clip, 2)
    assert torch.equal(got[[0, 2]], expected[[0, 2]])
    assert got[1].isnan().all()


@torch.no_grad()
def test_a_step_takes_at_most_20_launches_and_new_weights_take_effect(monkeypatch):
    model, clip = scrambled(layers=4), random_clip(batch=1)
    before = model.rollout(clip, 2)
    for parameter in model.parameters():
        parameter.data.mul_(1.1)  # which leaves no trace in its version
    launches = []
    launch = Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda *arguments: launches.append(1) or launch(*arguments))
    after = model.rollout(clip, 2)
    assert len(launches) == 2 * 18
    assert not torch.allclose(after, before)
    assert_agree({0: after}, {0: by_the_layers(model, clip, 2)}, 2e-5)


def test_training_drops_what_the_reference_drops():
    model, clip = scrambled(dropout=0.3).train(), random_clip().requires_grad_()
    torch.manual_seed(1)
    got = gradients(model.rollout(clip, 3), model, clip)
    torch.manual_seed(1)
    assert_agree(got, gradients(by_the_reference(model, clip, 3), model, clip), 2e-5)


def test_a_reentrant_checkpoint_draws_the_same_masks_twice():
    model, clip = scrambled(dropout=0.3, layers=1, capacity=2).train(), random_clip().requires_grad_()
    torch.manual_seed(1)
    expected = gradients(model.rollout(clip, 2), model, clip)
    torch.manual_seed(1)
    assert_agree(gradients(checkpoint(model.rollout, clip, 2, use_reentrant=True), model, clip), expected, 1e-6)


def test_shared_and_frozen_weights_and_second_derivatives():
    model, clip = scrambled(), random_clip(frames=1)
    model.layers[1].up = model.layers[0].up
    model.embed.requires_grad_(False)
    trained = [x for x in model.parameters() if x.requires_grad]

    def derivatives():
        first = torch.autograd.grad(model.rollout(clip, 2).square().sum(), trained)
        again = torch.autograd.grad(model.rollout(clip, 1).square().sum(), trained, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in again), trained)
        return dict(enumerate(first + second))

    with pytest.warns(FallbackWarning, match="no second derivatives"):
        got = derivatives()
    with use_backend("reference"):
        assert_agree(got, derivatives(), 1e-4)


EDITS = {
    "hook": lambda layer: layer.up.register_forward_hook(lambda _, __, out: 2 * out),
    "eps": lambda layer: setattr(layer.norm, "eps", 0.5),
    "heads": lambda layer: setattr(layer.attention, "heads", 1),
    "dropout": lambda layer: setattr(layer.dropout.train(), "p", 1.0),
}


@pytest.mark.parametrize("edited", [[1], [0, 1]])
@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_edits_of_one_layer_or_of_all_take_effect(edit, edited):
    model, clip = scrambled(), random_clip(batch=1)
    before = by_the_layers(model, clip, 1)
    for index in edited:
        EDITS[edit](model.layers[index])
    expected = by_the_layers(model, clip, 1)
    assert not torch.allclose(expected, before, atol=1e-3)
    assert_agree({0: model.rollout(clip, 1)}, {0: expected}, 2e-5)


@pytest.mark.parametrize("dropped", ["attention weights", "activations"])
@torch.no_grad()
def test_the_references_dropout_has_the_mean_and_the_spread_of_the_layers(dropped):
    model = scrambled(dropout=0.4, ages=False).cpu()
    for layer in model.layers:
        (layer.attention if dropped == "attention weights" else layer.dropout).train()
    clip = random_clip(batch=1).cpu().expand(2000, -1, -1, -1)
    options = Options(2, model.capacity, tuple(layer.fused_options() for layer in model.layers))
    ends = (clip, None, draw_seeds(options, clip.device), *model.embed.parameters(), *model.out.parameters())
    (got,) = OP.reference(Inputs(*ends, *(x for layer in model.layers for x in layer.fused_weights())), options)
    expected = by_the_layers(model, clip, 2)
    assert ((got.mean(0) - expected.mean(0)) / expected.std(0)).abs().max() < 0.15
    assert (got.std(0) / expected.std(0) - 1).abs().max() < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [False, True])
@torch.no_grad()
def test_a_graph_replays_on_new_clips_weights_and_masks(dropout):
    model, clip = scrambled().train(dropout), random_clip()
    model.rollout(clip, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model.rollout(clip, 3)
    clip.normal_()
    model.layers[0].norm.weight.mul_(2)
    graph.replay()
    first = out.clone()
    graph.replay()
    if dropout:
        assert not torch.allclose(out, first)
    else:
        assert torch.equal(out, model.rollout(clip, 3))

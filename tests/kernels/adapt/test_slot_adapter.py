"""Forks of slot attention keep their results, whether or not the kernel can take them."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from statm_kernels import FallbackWarning, accelerate, use_backend
from statm_kernels.adapt.installed import MAX_PROOFS
from tests.support.slot_hosts import (
    DIM,
    FEATURES,
    POSITIONS,
    SLOTS,
    Grouper,
    VideoGrouper,
    accelerated_pair,
    assert_same,
    kernel_calls,
    small_calls_gain,  # noqa: F401
    video,
)

pytestmark = pytest.mark.usefixtures("small_calls_gain")


def fork(**members):
    """A `Grouper` with other methods, and with these modules, parameters and values."""
    methods = {name: x for name, x in members.items() if callable(x) and not isinstance(x, nn.Module)}
    layer = type("Fork", (Grouper,), methods)(bias=members.pop("bias", False))
    for name in members.keys() - methods.keys():
        setattr(layer, name, members[name])
    return layer


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def implicit_forward(self, slots, features, iterations=2):
    keys, values = self.project(features)
    with torch.no_grad():
        for _ in range(iterations - 1):
            slots, _ = self.step(slots, keys, values)
    slots, masks = self.step(slots, keys, values)
    return {"slots": slots, "masks": masks}


def keep_masks(self, logits):
    self.kept = logits.softmax(1)
    return self.kept


def copy_masks(self, masks):
    self.kept = masks.detach().clone().permute(0, 2, 1)
    return Grouper.normalise(self, masks)


def write_after_use(self, masks):
    masks = masks * 1
    weights = masks + 0.1
    masks.mul_(3)
    return weights / weights.sum(-1, keepdim=True)


def write_through_view(self, queries, keys):
    logits = queries @ keys.mT
    halved = logits / 2
    logits.flatten(1)[:, :5] = 0
    return halved + logits


def scale_in_place(self, queries, keys):
    logits = queries @ keys.mT
    halved = logits / 2
    logits *= 3
    return halved


def project_grid(self, features):
    grid = self.a(features.unflatten(1, (3, -1)))
    return self.k(grid).flatten(1, 2), self.v(grid).view(len(grid), -1, DIM)


def transposed_step(self, slots, keys, values):
    masks = torch.einsum("...pd,...sd->...ps", keys, self.q(self.b(slots))).softmax(-1)
    weights = functional.normalize(1e-3 + masks, p=1, dim=1)
    return self.update((values.permute(0, 2, 1) @ weights).mT, slots), masks


def halve_gradient(self, logits):
    masks = logits.softmax(1)
    if masks.requires_grad:
        masks.register_hook(lambda grad: grad / 2)
    return masks


FOLDED = {
    "plain": fork,
    "video": VideoGrouper,
    "biases": lambda: fork(bias=True),
    "large epsilon": lambda: fork(tiny=0.05, bias=True),
    "epsilon on the total": lambda: fork(normalise=lambda _, x: x / (x.sum(2, keepdim=True) + 0.5), bias=True),
    "temperature": lambda: fork(temperature=0.3),
    "negative temperature": lambda: fork(temperature=-0.3),
    "learned temperature": lambda: fork(temperature=nn.Parameter(torch.tensor(0.5))),
    "normed state": lambda: fork(update=lambda self, updates, slots: Grouper.update(self, updates, self.b(slots))),
    "no cell": lambda: fork(cell=None, update=lambda _, updates, slots: slots + updates),
    "noisy slots": lambda: fork(update=lambda self, updates, x: Grouper.update(self, updates, x + torch.randn_like(x))),
    "implicit": lambda: fork(forward=implicit_forward),
    "no feature norm": lambda: fork(a=nn.Identity()),
    "bare feature norm": lambda: fork(a=nn.LayerNorm(FEATURES, eps=0.1, elementwise_affine=False)),
    "one projection": lambda: fork(
        k=nn.Linear(FEATURES, 2 * DIM), v=None, project=lambda self, x: self.k(self.a(x)).chunk(2, dim=-1)
    ),
    "features on a grid": lambda: fork(project=project_grid),
    "work before the norm": lambda: fork(project=lambda self, x: Grouper.project(self, x.sin())),
    "transposed": lambda: fork(step=transposed_step),
    "idle casts": lambda: fork(compete=lambda _, x: x.float().softmax(1, dtype=torch.float32).type_as(x)),
    "kept masks": lambda: fork(compete=keep_masks),
    "copied masks": lambda: fork(normalise=copy_masks),
    "idle dropout": lambda: fork(normalise=lambda self, x: functional.dropout(Grouper.normalise(self, x), 0.0)),
}

# Each with what the report has to name.
LOOK_ALIKES = {
    "softmax over positions": ("softmax", {"compete": lambda _, x: x.softmax(2)}),
    "clamp that is never reached": ("clamp", {"compete": lambda _, x: x.clamp(-30, 30).softmax(1)}),
    "noise": ("randn_like", {"compete": lambda _, x: (x + 1e-7 * torch.randn_like(x)).softmax(1)}),
    "detached weights": ("matmul", {"normalise": lambda self, x: Grouper.normalise(self, x.detach())}),
    "detached totals": ("matmul", {"normalise": lambda _, x: x / x.sum(-1, keepdim=True).detach()}),
    "sum, and no mean": ("matmul", {"normalise": lambda _, x: x}),
    "totals over slots": ("matmul", {"normalise": lambda _, x: x / x.sum(1, keepdim=True)}),
    "totals without epsilon": ("matmul", {"normalise": lambda _, x: (x + 0.1) / x.sum(-1, keepdim=True)}),
    "values without the norm": ("matmul", {"project": lambda self, x: (self.k(self.a(x)), self.v(x))}),
    "cosine": ("normalize", {"logits": lambda _, q, k: q @ functional.normalize(k, dim=-1).mT}),
    "custom gradient": ("clone", {"compete": lambda _, x: ReversedGradient.apply(x).softmax(1)}),
    "gradient hook": ("matmul", {"compete": halve_gradient}),
    "write after use": ("matmul", {"normalise": write_after_use}),
    "write through a view": ("flatten", {"logits": write_through_view}),
    "scale in place": ("mul", {"logits": scale_in_place}),
}


@pytest.mark.parametrize("name", FOLDED)
def test_forks_run_on_the_kernel(name):
    original, model, report = accelerated_pair(FOLDED[name]())
    assert [entry.name for entry in report.replaced] == ["corrector"], report
    assert not report.left
    for training in (True, False):
        assert_same(model.train(training), original.train(training))
    assert kernel_calls(model) == {"video": 4}.get(name, 5)
    with torch.inference_mode():
        assert_same(model, original)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone_with_the_reason(name):
    op, members = LOOK_ALIKES[name]
    _, model, report = accelerated_pair(layer := fork(**members))
    assert not report.replaced
    assert f"it applies {op} " in report.left[0].detail
    assert type(model.corrector) is type(layer)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_branch_that_no_proof_took_keeps_its_results(name):
    """Numbers need no new proof, so here the deferred tensors alone have to get it right."""
    ((method, unusual),) = LOOK_ALIKES[name][1].items()

    def branching(self, *args):
        return (unusual if self.epoch > 5 else getattr(Grouper, method))(self, *args)

    original, model, report = accelerated_pair(fork(epoch=0, **{method: branching}))
    assert report.replaced
    original.corrector.epoch = model.corrector.epoch = 6
    with pytest.warns(FallbackWarning, match="its own, slower code: it ") as warnings:
        assert_same(model, original)
    assert len(warnings) == 1


class ScaledGradient(ReversedGradient):
    @staticmethod
    def forward(ctx, x):
        return x * 1.0


def write_to_queries(self, queries, keys):
    logits = queries @ keys.mT
    queries.data.mul_(2)
    return logits


def reuse_features(self, features):
    features = features.clone()
    projected = Grouper.project(self, features)
    features.data[:] = 1
    return projected


def write_to_weights(self, features):
    projected = Grouper.project(self, features)
    nn.init.constant_(self.v.weight.data[0], self.v.weight[0, 0].item() + 1)
    return projected


def hook_logits_after_use(self, logits):
    masks = logits.softmax(1)
    logits.register_hook(torch.neg)
    return masks


def checkpointed(method, reentrant):
    return {method: lambda *args: checkpoint(getattr(Grouper, method), *args, use_reentrant=reentrant)}


BEHIND_OUR_BACK = {
    "write to the queries": {"logits": write_to_queries},
    "write to the features": {"project": reuse_features},
    "write to a weight": {"project": write_to_weights},
    "custom gradient of the keys": {"project": lambda *args: [ScaledGradient.apply(x) for x in Grouper.project(*args)]},
    "gradient hook after use": {"compete": hook_logits_after_use},
    "reentrant projection": checkpointed("project", reentrant=True),
    "reentrant rounds": checkpointed("step", reentrant=True),
    "checkpointed projection": checkpointed("project", reentrant=False),
    "checkpointed rounds": checkpointed("step", reentrant=False),
}


@pytest.mark.private_api
@pytest.mark.filterwarnings("ignore::statm_kernels.FallbackWarning")
@pytest.mark.parametrize("name", BEHIND_OUR_BACK)
def test_writes_and_checkpoints_that_no_proof_saw(name):
    ((method, unusual),) = BEHIND_OUR_BACK[name].items()

    def branching(self, *args):
        return (unusual if self.epoch else getattr(Grouper, method))(self, *args)

    original, model, report = accelerated_pair(fork(epoch=0, **{method: branching}))
    assert report.replaced
    original.corrector.epoch = model.corrector.epoch = 1
    assert_same(model, original)


def test_a_layer_that_retains_the_gradient_of_its_masks_is_left():
    def step(self, *args):
        slots, self.kept = Grouper.step(self, *args)
        if torch.is_grad_enabled():
            self.kept.retain_grad()
        return slots, self.kept

    original, model, report = accelerated_pair(fork(step=step))
    assert "retain_grad" in report.left[0].detail
    assert_same(model, original)
    torch.testing.assert_close(model.corrector.kept.grad, original.corrector.kept.grad)


def test_a_learned_deviation_stays_positive_in_the_proof():
    def forward(self, slots, features, iterations=None):
        return Grouper.forward(self, torch.normal(slots, self.deviation.expand_as(slots)), features, iterations)

    original, model, report = accelerated_pair(fork(forward=forward, deviation=nn.Parameter(torch.rand(DIM) ** 4)))
    assert report.replaced
    assert_same(model, original)


def test_only_calls_that_gain_run_on_the_kernel(monkeypatch):
    monkeypatch.undo()
    _, model, report = accelerated_pair(Grouper())
    assert report.replaced
    assert kernel_calls(model) == 0
    assert kernel_calls(model, torch.randn(2, 2, 10_000, FEATURES)) == 5
    with use_backend("cpp"):
        assert kernel_calls(model) == 5


def test_numbers_may_change_at_every_step():
    original, model, _ = accelerated_pair(Grouper())
    for step in range(MAX_PROOFS + 2):
        for layer in (original.corrector, model.corrector):
            layer.rounds = 1 + step % 3
            layer.temperature = 1 + step / 10
            layer.tiny = step / 100
        assert_same(model, original, video(1 + step % 4))
    assert kernel_calls(model) == 3 + model.corrector.rounds


def test_dropout_in_training_leaves_evaluation_on_the_kernel():
    layer = fork(normalise=lambda self, x: functional.dropout(Grouper.normalise(self, x), 0.5, self.training))
    original, model, report = accelerated_pair(layer)
    assert report.replaced
    assert "in training mode" in report.left[0].detail
    with pytest.warns(FallbackWarning):
        assert_same(model, original)
    assert_same(model.eval(), original.eval())
    assert kernel_calls(model) == 5


def test_what_escapes_is_a_plain_tensor_with_its_graph():
    original, model, _ = accelerated_pair(fork(compete=keep_masks))
    for each in (original, model):
        assert all(type(x) is torch.Tensor for x in each(video()))
        assert type(each.corrector.kept) is torch.Tensor
        each.corrector.kept.square().sum().backward()
    torch.testing.assert_close(model.corrector.k.weight.grad, original.corrector.k.weight.grad, rtol=1e-3, atol=1e-4)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.full((base.in_features, 2), 0.3))
        self.up = nn.Parameter(torch.linspace(-1, 1, 2 * base.out_features).view(2, -1))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def test_an_adapter_added_later_is_called():
    original, model, _ = accelerated_pair(Grouper())
    for each in (original, model):
        each.corrector.q = LowRank(each.corrector.q)
    assert_same(model, original)
    assert kernel_calls(model) == 5
    for each in (original, model):
        each.corrector.k = LowRank(each.corrector.k)
    with pytest.warns(FallbackWarning, match="it applies"):
        assert_same(model, original)


@pytest.mark.filterwarnings("ignore::statm_kernels.FallbackWarning")
def test_hooks_added_later_run_once_on_real_values():
    original, model, _ = accelerated_pair(Grouper())
    seen = {original: [], model: []}
    for each, keys in seen.items():
        each.corrector.k.register_forward_hook(lambda _, args, output, keys=keys: keys.append(output))
        each.corrector.v.register_forward_hook(lambda _, args, output: output.tanh())
        each.corrector.a.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))
    assert_same(model, original)
    assert [type(keys) for keys in seen[model]] == [torch.Tensor] * 2
    torch.testing.assert_close(seen[model], seen[original])


def test_a_switch_to_checkpointed_rounds_keeps_its_results():
    def step(self, *args):
        return checkpoint(Grouper.step, self, *args, use_reentrant=False) if self.lean else Grouper.step(self, *args)

    original, model, _ = accelerated_pair(fork(step=step, lean=False))
    original.corrector.lean = model.corrector.lean = True
    with pytest.warns(FallbackWarning):
        assert_same(model, original)


def test_a_checkpoint_replays_a_layer_that_stores_its_masks():
    original, model, _ = accelerated_pair(fork(compete=keep_masks, kept=None))
    for each in (original, model):
        checkpoint(each, video(), use_reentrant=False)[0].square().sum().backward()
    torch.testing.assert_close(model.first.grad, original.first.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore::statm_kernels.FallbackWarning")
def test_a_profiler_with_global_hooks():
    original, model, _ = accelerated_pair(Grouper())
    with FlopCounterMode(display=False):
        assert_same(model, original)


def test_the_proof_leaves_the_arguments_alone():
    def forward(self, slots, features, log, generator):
        slots = slots + torch.randn(slots.shape, generator=generator)
        log.append(Grouper.forward(self, slots, features)["masks"])
        return slots

    model = fork(forward=forward)
    slots = torch.zeros(3, SLOTS, DIM)
    log = []
    outputs = []
    generator = torch.Generator().manual_seed(3)
    assert accelerate(model, lambda: outputs.append(model(slots, video()[:, 0], log, generator))).replaced
    assert len(log) == 1
    assert outputs[0].equal(torch.randn(slots.shape, generator=generator.manual_seed(3)))


def test_a_wrong_shape_gets_the_error_of_torch():
    _, model, _ = accelerated_pair(Grouper())
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model.corrector(torch.randn(2, SLOTS, DIM), torch.randn(2, POSITIONS, FEATURES + 1))
    assert kernel_calls(model) == 5


def test_ordinary_attention_is_not_reported():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(DIM)
            self.q, self.k, self.v = (nn.Linear(DIM, DIM) for _ in range(3))

        def forward(self, x):
            x = self.norm(x)
            return (self.q(x) @ self.k(x).mT).softmax(-1) @ self.v(x)

    model = Attention()
    report = accelerate(model, lambda: model(torch.randn(2, 5, DIM)))
    assert str(report).startswith("Nothing was replaced")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["biases", "video", "implicit"])
def test_forks_run_on_a_gpu(name, monkeypatch):
    # Only the original would take it, and attention kernels need not agree on drawing a seed that they don't use.
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
    original, model, report = accelerated_pair(FOLDED[name](), "cuda")
    assert not report.left
    x = video(5, "cuda")
    assert_same(model, original, x)
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(model.eval()(x)[1].sum(), original.eval()(x)[1].sum(), rtol=0.01, atol=0)
        assert kernel_calls(model.train(), x) >= 4

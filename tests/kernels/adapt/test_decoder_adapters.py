"""Forks of the MLP broadcast decoder keep their results, whether or not the kernel can take them."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from statm_kernels import FallbackWarning, accelerate, explain
from statm_kernels.adapt import conv_run, mlp_rules
from statm_kernels.adapt.decoder_adapters import mlp
from statm_kernels.runtime import backend
from tests.support.decoder_hosts import (
    CHANNELS,
    DIM,
    PATCHES,
    ImageModel,
    LowRank,
    PatchDecoder,
    accelerated_copy,
    assert_same,
    conv_stack,
    some_slots,
)

pytestmark = pytest.mark.private_api


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    monkeypatch.setattr(mlp, "_MIN_MULTIPLICATIONS_CPU", 0)
    monkeypatch.setattr(mlp, "_MIN_MULTIPLICATIONS_GPU", 0)
    monkeypatch.setattr(mlp, "MIN_CPU_WIDTH", 0)
    calls = []
    kernel = mlp_rules.mlp_mixture
    monkeypatch.setattr(mlp_rules, "mlp_mixture", lambda *args: calls.append(args) or kernel(*args))
    monkeypatch.setattr(backend, "_announced", set())
    torch.manual_seed(0)
    return calls


def fork(*, activation=nn.ReLU, bias=True, extra=None, **methods):
    decoder = type("Fork", (PatchDecoder,), methods)(activation, bias)
    decoder.extra = extra
    return decoder


def flat_forward(self, slots):
    """Frames and slots share an axis in the MLP, whose layers are called one by one."""
    x = self.extra(slots).flatten(0, 1)[:, None].repeat(1, PATCHES, 1) + self.table[0]
    for layer in self.net[:-1:2]:
        x = layer(x)
        x.relu_()
    x = self.net[-1](x).unflatten(0, slots.shape[:2])
    masks = x[..., -1].softmax(dim=-2)
    features = (masks.unsqueeze(-1) * x[..., :-1]).sum(-3)
    features += 1
    return {"features": features, "masks": functional.interpolate(masks, scale_factor=2), "slots": slots}


def resampling_tile(self, slots):
    table = self.table if self.training else functional.interpolate(self.table, (20, DIM), mode="bicubic")
    return table + slots[:, :, None]


def grid_tile(self, slots):
    return slots.view(-1, 4, 1, 1, DIM) + self.table.view(3, 4, DIM)


FAMILIAR = {
    "usual": fork,
    "no bias": partial(fork, bias=False),
    "in-place ReLU": partial(fork, activation=partial(nn.ReLU, inplace=True)),
    "idle dropout": partial(fork, activation=lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.0))),
    "flat": lambda: fork(forward=flat_forward, extra=nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, DIM))),
    "resampled in evaluation": partial(fork, tile=resampling_tile),
    "grid of four slots": partial(fork, tile=grid_tile),
    "logit first": partial(fork, separate=lambda _, x: (x[..., 1:], x[..., :1])),
    "split by size": partial(fork, separate=lambda _, x: torch.split(x, CHANNELS, -1)),
}


@pytest.mark.parametrize("name", FAMILIAR)
def test_fork_runs_on_the_kernel(name, kernel_calls):
    model = FAMILIAR[name]()
    fast, report = accelerated_copy(model, some_slots())
    assert [entry.kind for entry in report.replaced] == ["decoder"]
    assert not report.left
    for training in (True, False):
        kernel_calls.clear()
        assert_same(fast.train(training), model.train(training), some_slots(5))
        assert len(kernel_calls) == 1


def test_tiny_call_runs_the_hosts_code(monkeypatch):
    monkeypatch.undo()
    model = fork()
    assert "narrower than 64" in accelerated_copy(model, some_slots())[1].left[0].detail
    del model.net[2:]
    model.net.extend([nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, CHANNELS + 1)])
    fast, _ = accelerated_copy(model, some_slots())
    assert "too few slots" in str(explain(lambda: fast(some_slots())))
    assert "folded" in str(explain(lambda: fast(some_slots(600))))


def keep_features(self, features, masks):
    self.kept = features
    return PatchDecoder.mix(self, features, masks)


def hooked_logits(self, logits):
    if logits.requires_grad:
        logits.register_hook(lambda grad: -grad)
    return logits.softmax(1)


def write_after_split(self, decoded):
    parts = decoded[..., :-1], decoded[..., -1:]
    decoded.mul_(2)
    return parts


def rectify_after_split(self, decoded):
    parts = decoded[..., :-1], decoded[..., -1:]
    decoded.relu_()
    return parts


LOOK_ALIKES = {
    "write under views": (partial(fork, separate=write_after_split), "mul"),
    "ReLU under views": (partial(fork, separate=rectify_after_split), "relu"),
    "GELU": (partial(fork, activation=nn.GELU), "gelu"),
    "ReLU6, which never clips here": (partial(fork, activation=nn.ReLU6), "hardtanh"),
    "no activation": (partial(fork, activation=nn.Identity), "linear"),
    "norm": (partial(fork, activation=partial(nn.LocalResponseNorm, 2)), "local_response_norm"),
    "softmax over patches": (partial(fork, normalise=lambda _, x: x.softmax(2)), "softmax"),
    "softmax over frames": (partial(fork, normalise=lambda _, x: x.softmax(0)), "softmax"),
    "sigmoid": (partial(fork, normalise=lambda _, x: x.sigmoid()), "sigmoid"),
    "clamp that is never reached": (partial(fork, normalise=lambda _, x: x.clamp(-99, 99).softmax(1)), "clamp"),
    "temperature of one": (partial(fork, normalise=lambda _, x: (x / 1.0).softmax(1)), "div"),
    "scaled masks": (partial(fork, normalise=lambda _, x: 2 * x.softmax(1)), "mul"),
    "gradient hook": (partial(fork, normalise=hooked_logits), "applies"),
    "detached masks": (partial(fork, mix=lambda _, x, masks: (x * masks.detach()).sum(1)), "mul"),
    "sum over patches": (partial(fork, mix=lambda _, x, masks: (x * masks).sum(2)), "sum"),
    "mean": (partial(fork, mix=lambda _, x, masks: (x * masks).mean(1)), "mean"),
    "overlapping channels": (partial(fork, separate=lambda _, x: (x[..., 1:], x[..., -1:])), "mul"),
    "kept features": (partial(fork, mix=keep_features), "keeps"),
    "multiplied positions": (partial(fork, tile=lambda self, x: x[:, :, None] * self.table), "does not add"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_is_left_with_a_reason(name):
    make, word = LOOK_ALIKES[name]
    model = make()
    fast, report = accelerated_copy(model, some_slots())
    assert not report.replaced
    assert word in report.left[0].detail
    assert_same(fast, model, some_slots(), tolerance=0)


def test_dropout_is_folded_only_in_evaluation(kernel_calls):
    model = fork(activation=lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.5)))
    fast, report = accelerated_copy(model, some_slots())
    assert "training mode" in report.left[0].detail
    kernel_calls.clear()
    with pytest.warns(FallbackWarning, match="dropout"):
        assert_same(fast, model, some_slots())
    assert not kernel_calls
    assert_same(fast.eval(), model.eval(), some_slots())
    assert len(kernel_calls) == 1


def annealed(self, logits):
    return (logits if self.temperature == 1 else logits / self.temperature).softmax(1)


def annealed_mix(self, features, masks):
    return ((features if self.gain == 1 else features * self.gain) * masks).sum(1)


EDITS = {
    "LoRA": lambda model: model.net.__setitem__(2, LowRank(model.net[2], nn.Linear(32, 24))),
    "activation": lambda model: model.net.__setitem__(1, nn.Tanh()),
    "hook": lambda model: model.net[2].register_forward_hook(lambda _, __, out: 2 * out),
    "backward hook": lambda model: model.net[2].register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
    "number before the kernel": lambda model: setattr(model, "temperature", 0.5),
    "number after the kernel": lambda model: setattr(model, "gain", 3),
}


@pytest.mark.parametrize("name", EDITS)
def test_later_edit_takes_effect(name):
    model = fork(activation=partial(nn.ReLU, inplace=name != "backward hook"), normalise=annealed, mix=annealed_mix)
    model.temperature = model.gain = 1
    fast, report = accelerated_copy(model, some_slots())
    assert report.replaced
    for decoder in (fast, model):
        torch.manual_seed(2)
        EDITS[name](decoder)
    with pytest.warns(FallbackWarning):
        assert_same(fast, model, some_slots())


def in_checkpoint(reentrant, self, slots):
    features, logits = self.separate(checkpoint(self.net, self.tile(slots), use_reentrant=reentrant))
    return (features * logits.softmax(1)).sum(1)


def rectified_then_checkpointed(self, slots):
    x = self.net[0](self.tile(slots))
    x.relu_()
    return checkpoint(self.net[2:], x, use_reentrant=True)


def table_edited_after_use(self, slots):
    table = self.table.clone()
    x = slots[:, :, None] + table
    table.zero_()
    features, logits = self.separate(self.net(x))
    return (features * logits.softmax(1)).sum(1)


@pytest.mark.parametrize(
    "unusual",
    [partial(in_checkpoint, True), partial(in_checkpoint, False), rectified_then_checkpointed, table_edited_after_use],
)
def test_a_branch_that_no_proof_took_keeps_its_gradients(unusual):
    model = fork(forward=lambda self, x: unusual(self, x) if len(x) > 4 else PatchDecoder.forward(self, x))
    fast, report = accelerated_copy(model, some_slots())
    assert report.replaced
    with pytest.warns(FallbackWarning):
        fast(some_slots(5).requires_grad_()).square().sum().backward()
    model(some_slots(5).requires_grad_()).square().sum().backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (fast, model)), rtol=1e-3, atol=1e-4)


def test_outputs_are_freed_without_the_garbage_collector():
    fast, _ = accelerated_copy(fork(), some_slots())
    gc.disable()
    try:
        storages = [weakref.ref(x.untyped_storage()) for x in fast(some_slots()).values()]
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [fork, lambda: ImageModel(conv_stack())], ids=["MLP", "convolutions"])
def test_inside_the_hosts_checkpoint_and_inference_mode(make, reentrant, monkeypatch):
    monkeypatch.setattr(conv_run, "_CHUNK_VALUES", 0)
    model = make()
    fast, _ = accelerated_copy(model, some_slots())
    grads = []
    for decoder in (fast, model):
        slots = some_slots().requires_grad_()
        outputs = checkpoint(lambda x, decoder=decoder: tuple(decoder(x).values()), slots, use_reentrant=reentrant)
        sum(x.square().sum() for x in outputs).backward()
        grads.append(slots.grad)
    assert (grads[0] - grads[1]).norm() < 2e-3 * grads[1].norm()
    with torch.inference_mode():
        torch.testing.assert_close(fast(some_slots()), model(some_slots()), atol=1e-4, rtol=0)


class OverTime(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, slots):
        return self.decoder(slots.flatten(0, 1))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_report_names_the_decoder_and_not_its_wrapper(activation):
    _, report = accelerated_copy(OverTime(fork(activation=activation)), some_slots()[None])
    assert [entry.name for entry in report.replaced + report.left] == ["decoder"]


def test_mixing_outside_the_module_with_the_layers(kernel_calls):
    class Outer(OverTime):
        def forward(self, slots):
            features, logits = self.decoder(slots)
            return (features * logits.softmax(1)).sum(1)

    model = Outer(fork(forward=lambda self, slots: self.separate(self.net(self.tile(slots)))))
    fast, report = accelerated_copy(model, some_slots())
    assert [entry.name for entry in report.replaced + report.left] == [""]
    kernel_calls.clear()
    assert_same(fast, model, some_slots())
    assert len(kernel_calls) == 1


def test_transformer_decoder_is_left_with_a_reason():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(DIM, 2, 8, batch_first=True), 2)
    report = accelerate(model, lambda: model(torch.randn(3, PATCHES, DIM), some_slots()))
    assert not report.replaced
    assert "transformer" in report.left[0].detail


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("autocast", [False, True])
def test_devices_and_precisions(device, autocast):
    model = fork().to(device)
    slots = some_slots(device=device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        fast, report = accelerated_copy(model, slots)
        assert report.replaced
        assert_same(fast, model, slots, tolerance=0.3 if autocast else 2e-3)

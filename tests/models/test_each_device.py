"""Every family's losses and gradients on each device, against the reference in float64 on a CPU; and the trainer."""

import copy

import pytest
import torch

import statm_models
from statm_kernels import use_backend
from statm_models.families.aloe.model import Sequences
from tests.support.compare import assert_agree

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
NARROW = {"dim": 32, "heads": 2, "mlp_dim": 16, "layers": 2, "dropout": 0, "size": None}


def steve(model, given):
    out = model.track(given(2, 3, 3, 16, 16))
    tokens = torch.arange(32, device=out.slots.device).view(2, 16)
    return model.decoder(model.to_context(out.slots[:, -1]), tokens).square().mean() + out.attention.square().mean()


def extractor(model, given):
    return sum(model.losses(given(2, 3, 3, 16, 16), noise=given(2, 3, 7, 128)).values())


def dynamics(model, given):
    return model.losses(given(2, 9, 5, 128))["slots"]


def aloe(model, given):
    slots = given(2, 25, 7, 128)
    question = torch.tensor([0, 1, 1], device=slots.device)
    words = torch.arange(32, device=slots.device).flip(0).add(-9 * question[:, None] - 3).clamp(min=0)
    return sum(model.losses(Sequences(slots, words, question, question > 0), question).values())


@DEVICES
@pytest.mark.parametrize(
    ("preset", "settings", "loss"),
    [
        ("statm_steve", {"size": 16, "decoder_blocks": 1, "dropout": 0}, steve),
        ("statm_savi_clevrer", {"size": 16}, extractor),
        ("statm_dynamics", NARROW, dynamics),
        ("aloe", {"layers": 2, "dropout": 0}, aloe),
    ],
    ids=["steve", "extractor", "dynamics", "aloe"],
)
def test_losses_and_gradients(preset, settings, loss, device, monkeypatch):
    model = statm_models.create(preset, **settings)

    def results(device, dtype):
        def given(*shape, **_):
            return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)

        monkeypatch.setattr(torch, "randn", given)  # STEVE's first slots
        moved = copy.deepcopy(model).to(device, dtype)
        total = loss(moved, given)
        grads = torch.autograd.grad(total, [*moved.parameters()], materialize_grads=True)
        return {"loss": total.cpu(), "gradients": torch.cat([x.flatten() for x in grads]).cpu()}

    with use_backend("reference"):
        exact = results("cpu", torch.float64)
    assert_agree(results(device, torch.float32), exact, 1e-3)


@DEVICES
def test_a_run_in_mixed_precision_learns(device, tmp_path):
    pytest.importorskip("lightning")
    how = {"device": device, "workers": 0, "precision": "bfloat16", "size": 16, "batch_size": 2, "frames": 2}
    runs = [
        statm_models.train("statm_savi_small", "builtin:shapes", tmp_path / str(n), steps=n, **how) for n in (1, 15)
    ]
    assert runs[1].loss < runs[0].loss

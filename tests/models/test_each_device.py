"""Every family's losses and gradients on each device, against the reference in float64 on a CPU; and the trainer."""

import copy

import pytest
import torch

import statm_models
from statm_kernels import use_backend
from statm_models.families.aloe.model import Sequences
from tests.support.backbones import shared_tiny_vit
from tests.support.compare import assert_agree
from tests.support.small_models import SMALL_SLOTCONTRAST

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SMALL_DYNAMICS = {"dim": 32, "heads": 2, "mlp_dim": 16, "layers": 2, "dropout": 0, "size": None}
SLOTCONTRAST = SMALL_SLOTCONTRAST | {"backbone": shared_tiny_vit()}


def steve_loss(model, seeded_rand):
    out = model.track(seeded_rand(2, 3, 3, 16, 16))
    tokens = torch.arange(32, device=out.slots.device).view(2, 16)
    return model.decoder(model.to_context(out.slots[:, -1]), tokens).square().mean() + out.attention.square().mean()


def extractor_loss(model, seeded_rand):
    return sum(model.losses(seeded_rand(2, 3, 3, 16, 16), noise=seeded_rand(2, 3, 7, 128)).values())


def slotcontrast_loss(model, seeded_rand):
    return sum(model.losses(seeded_rand(2, 3, 3, 32, 32)).values())


def dynamics_loss(model, seeded_rand):
    return model.losses(seeded_rand(2, 9, 5, 128))["slots"]


def aloe_loss(model, seeded_rand):
    slots = seeded_rand(2, 25, 7, 128)
    question = torch.tensor([0, 1, 1], device=slots.device)
    words = torch.arange(32, device=slots.device).flip(0).add(-9 * question[:, None] - 3).clamp(min=0)
    return sum(model.losses(Sequences(slots, words, question, question > 0), question).values())


@DEVICES
@pytest.mark.parametrize(
    ("preset", "settings", "loss"),
    [
        ("statm_steve", {"size": 16, "decoder_blocks": 1, "dropout": 0}, steve_loss),
        ("statm_savi_clevrer", {"size": 16}, extractor_loss),
        ("slotcontrast", SLOTCONTRAST, slotcontrast_loss),
        ("statm_slotcontrast", SLOTCONTRAST, slotcontrast_loss),
        ("statm_dynamics", SMALL_DYNAMICS, dynamics_loss),
        ("aloe", {"layers": 2, "dropout": 0}, aloe_loss),
    ],
    ids=["steve", "extractor", "slotcontrast", "statm_slotcontrast", "dynamics", "aloe"],
)
def test_losses_and_gradients(preset, settings, loss, device, monkeypatch):
    model = statm_models.create(preset, **settings)

    def results(device, dtype):
        def seeded_rand(*shape, **_):
            return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)

        monkeypatch.setattr(torch, "randn", seeded_rand)  # STEVE's first slots
        moved = copy.deepcopy(model).to(device, dtype)
        total = loss(moved, seeded_rand)
        trainable = [parameter for parameter in moved.parameters() if parameter.requires_grad]
        grads = torch.autograd.grad(total, trainable, materialize_grads=True)
        return {"loss": total.cpu(), "gradients": torch.cat([x.flatten() for x in grads]).cpu()}

    with use_backend("reference"):
        exact = results("cpu", torch.float64)
    assert_agree(results(device, torch.float32), exact, 1e-3)


@DEVICES
def test_a_run_in_mixed_precision_learns(device, tmp_path):
    pytest.importorskip("lightning")
    settings = {"device": device, "workers": 0, "precision": "bfloat16", "size": 16, "batch_size": 2, "frames": 2}

    def last_loss(steps):
        out = tmp_path / str(steps)
        return statm_models.train("statm_savi_small", "builtin:shapes", out, steps=steps, **settings).loss

    at_the_start = last_loss(1)
    assert last_loss(15) < at_the_start

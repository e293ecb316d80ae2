import pytest
import torch

from statm_kernels import STATMDynamics, use_backend
from statm_kernels.layers.statm_dynamics import age_codes
from tests.support.compare import assert_agree, gradients


def scrambled(**options):
    model = STATMDynamics(**{"slot_dim": 5, "dim": 12, "heads": 2, "mlp_dim": 20, "layers": 2, "capacity": 3} | options)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) / parameter.shape[-1] ** 0.5
    return model.eval()


def by_the_formula(model, clip, steps):
    """Projects the whole history again at every step."""

    def attend(queries, keys, values):
        by_head = (x.unflatten(-1, (2, -1)).transpose(-2, -3) for x in (queries, keys, values))
        return torch.nn.functional.scaled_dot_product_attention(*by_head).transpose(-2, -3).flatten(-2)

    history = list(clip.unbind(1))
    for _ in range(steps):
        past = model.embed(torch.stack(history[::-1][: model.capacity], 2))
        x, codes = past[:, :, 0], model.ages * age_codes(past.shape[2], model.dim, past)
        for layer in model.layers:
            q, k, v, q_time, _, _ = layer.attention.in_proj(layer.norm(x)).chunk(6, -1)
            *_, keys, values = layer.attention.in_proj(layer.norm(past) + codes).chunk(6, -1)
            time = attend(q_time[:, :, None], keys, values)[:, :, 0]
            x = x + layer.attention.space_out(attend(q, k, v)) + layer.attention.time_out(time)
            x = x + layer.down(layer.up(layer.mlp_norm(x)).relu())
        history.append(model.out(x))
    return torch.stack(history[-steps:], 1)


@pytest.mark.parametrize(("frames", "ages"), [(1, True), (5, True), (2, False)])
def test_rollouts_and_steps_follow_the_formula(backend, device, frames, ages):
    model, clip = scrambled(ages=ages).to(device), torch.randn(2, frames, 3, 5, device=device, requires_grad=True)
    with use_backend("reference"):
        expected = gradients(by_the_formula(model, clip, 4), model, clip)
    assert_agree(gradients(model.rollout(clip, 4), model, clip), expected, 2e-5)
    with torch.no_grad():
        memory = None
        for slots in clip.unbind(1):
            predicted, memory = model(slots, memory)
        assert_agree({0: model.rollout(clip, 4), 1: predicted}, {0: expected[0], 1: expected[0][:, 0]}, 2e-5)


@pytest.mark.parametrize(("batch", "slots"), [(1, 7), (1, 24), (9, 5)])
@torch.no_grad()
@pytest.mark.private_api
def test_the_fused_rollout_at_wider_sizes(batch, slots):
    model, clip = scrambled(slot_dim=70, dim=66, mlp_dim=131), torch.randn(batch, 4, slots, 70)
    assert model._fused_rollout(clip[:, 1:], 1, None) is not None
    assert_agree({0: model.rollout(clip, 5)}, {0: by_the_formula(model.double(), clip.double(), 5)}, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
@pytest.mark.private_api
def test_a_small_batch_in_half_precision_is_rounded_once(dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # no AMX
    model, clip = scrambled().to(dtype), torch.randn(2, 3, 3, 5).to(dtype)
    got = model.rollout(clip, 5)
    assert got.dtype == dtype
    assert model._fused_rollout(clip.repeat(20, 1, 1, 1), 1, None) is None
    assert_agree({0: got}, {0: by_the_formula(model.double(), clip.double(), 5)}, torch.finfo(dtype).eps)


@torch.no_grad()
def test_hooks_and_dropout_are_not_skipped():
    model, clip = scrambled(), torch.randn(1, 3, 2, 5)
    plain = model.rollout(clip, 2)
    assert not torch.allclose(model.train().rollout(clip, 2), plain)
    model.eval().layers[1].up.register_forward_hook(lambda _, __, out: 2 * out)
    assert not torch.allclose(model.rollout(clip, 2), plain)

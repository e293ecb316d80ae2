"""The whole-block kernels against the composed block in float64."""

import pytest
import torch
from torch import nn
from torch._dynamo import compiled_autograd

from statm_kernels import STATM, RingMemory, use_backend
from statm_kernels.layers.statm_fusion import plan_for
from statm_kernels.runtime import tuning
from tests.support.blocks import (
    ODD_SIZES,
    assert_inference_matches,
    assert_training_matches,
    in_float64,
    run_steps,
    scrambled_block,
)
from tests.support.compare import assert_agree, gradients

SMALL = {"dim": 16, "heads": 2, "qkv_dim": 16, "mlp_dim": 32}
TRITON_MARKS = [pytest.mark.triton, pytest.mark.private_api, *[pytest.mark.gpu] * torch.cuda.is_available()]
on_triton = pytest.mark.parametrize("backend", [pytest.param("triton", marks=TRITON_MARKS)], indirect=True)


def with_settings(run, **changes):
    """`run()`, with changes to the launch table's rows of these names."""
    with tuning.forcing({}) as asked:
        run()
    questions = [question for question in asked if question.name in changes]
    assert {question.name for question in questions} == set(changes)
    with tuning.forcing({x: {**tuning.alternatives(x)[0], **changes[x.name]} for x in questions}):
        return run()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.private_api
def test_a_cpu_takes_a_large_batch_of_clips_in_parts(masked, monkeypatch):
    monkeypatch.setattr("statm_kernels.layers.statm_fusion._CPU_ROWS_AT_ONCE", 40)
    block, clip = scrambled_block("cpu", capacity=3, **SMALL), torch.randn(7, 4, 5, 16)
    slot_mask = torch.arange(5) <= torch.arange(7)[:, None] if masked else None
    assert plan_for(block, clip, slot_mask)[0].sequence_parts() == 4
    assert_training_matches(block, clip, 1e-5, slot_mask)


@pytest.mark.parametrize("norm", ["post", "pre"])
@pytest.mark.parametrize("residual", ["per_branch", "single"])
@pytest.mark.private_api
def test_inference_in_each_variant(backend, device, norm, residual):
    block = scrambled_block(device, **ODD_SIZES, capacity=3, norm=norm, residual=residual)
    clip = torch.randn(4, 2, 5, 20, device=device).transpose(0, 1)
    assert (plan_for(block, clip, None) is None) == (backend == "reference")
    mask = torch.tensor([[1, 0, 1, 1, 0], [0] * 5], device=device).bool() if residual == "single" else None
    assert_inference_matches(block, clip, 1e-5, mask)


@pytest.mark.parametrize(
    ("settings", "slots"), [({"capacity": None}, 11), ({"qkv_dim": 256, "mlp_dim": 1024, "capacity": 2}, 24)]
)
def test_inference_at_the_papers_sizes(backend, device, settings, slots):
    batch = 1 if backend == "triton" and device == "cpu" else 13
    assert_inference_matches(
        scrambled_block(device, **settings), torch.randn(batch, 2, slots, 128, device=device), 1e-5
    )


@on_triton
@torch.no_grad()
def test_a_program_may_take_several_heads_and_parts(backend, device):
    """As it does in a large batch. The MLP's last part is a short one."""
    block = scrambled_block(device, **ODD_SIZES, capacity=3)
    clip = torch.randn(1, 2, 5, 20, device=device)
    one = {"programs": 1}
    grouped = with_settings(lambda: block.rollout(clip, 2), block_attention=one, block_mlp=one)
    assert torch.equal(grouped, block.rollout(clip, 2))


@on_triton
@pytest.mark.parametrize("capacity", [1, 3])
@torch.no_grad()
def test_a_rollout_equals_its_steps(backend, device, capacity):
    # Only full rows show a difference in rounding, and the interpreter would be slow on them.
    sizes, batch = ({}, 4) if device == "cuda" else (SMALL, 1)
    block = scrambled_block(device, **sizes, capacity=capacity)
    clip = torch.randn(batch, 4, 11, block.attention.dim, device=device)
    predictions, stream = run_steps(block, clip, RingMemory(capacity).stream())
    first = predictions[:, -1]
    second, _ = block(first, stream)
    assert torch.equal(block.rollout(clip, 2), torch.stack([first, second], 1))


@on_triton
@torch.no_grad()
def test_the_launch_table_says_which_blocks_are_composed(backend, device):
    def is_fused(block, slots):
        clip = torch.randn(1, 1, slots, block.attention.dim, device=device)
        fused, weights = plan_for(block.to(device), clip, None)
        return fused.rollout(clip, 1, block.capacity, None, weights) is not None

    small = STATM(**SMALL)
    assert is_fused(small, slots=3)
    assert not with_settings(lambda: is_fused(small, slots=3), block_inference={"fused": False})
    assert not is_fused(small, slots=33)
    assert not is_fused(STATM(heads=1, qkv_dim=256), slots=24)


@on_triton
def test_training_follows_a_changed_launch_table(backend, device):
    block = scrambled_block(device, **SMALL)
    clip = torch.randn(1, 1, 3, 16, device=device)
    assert_training_matches(block, clip, 1e-5)
    # This fails unless the norms are planned, and so looked up, anew.
    with_settings(lambda: assert_training_matches(block, clip, 1e-5), block_norm_backward={"rows": 1})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "slots"),
    [({"norm": "pre"}, 24), ({"dim": 192, "qkv_dim": 192, "mlp_dim": 200}, 7), ({"heads": 2, "qkv_dim": 200}, 3)],
)
def test_inference_on_several_tiles(settings, slots):
    block = scrambled_block("cuda", capacity=2, **settings)
    assert_inference_matches(block, torch.randn(1, 2, slots, block.attention.dim, device="cuda"), 1e-5)


@pytest.mark.parametrize(
    ("sizes", "capacity", "masked"), [(ODD_SIZES, 2, True), (SMALL, None, False), (SMALL, 1, False)]
)
@pytest.mark.real_tiles
def test_training(backend, device, sizes, capacity, masked):
    mask = torch.tensor([[1, 0, 1], [0, 0, 0]], device=device).bool() if masked else None
    clip = torch.randn(2, 4, 3, sizes["dim"], device=device)
    assert_training_matches(scrambled_block(device, **sizes, capacity=capacity), clip, 1e-5, mask)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("batch", "frames", "slots"), [(9, 7, 11), (1, 70, 2), (2, 40, 40)])
def test_larger_clips(device, batch, frames, slots):
    block, clip = scrambled_block(device, capacity=5), torch.randn(batch, frames, slots, 128, device=device)
    block.mlp[0].bias.data += 20 * (torch.arange(256, device=device) % 2 - 0.5)  # no unit sits on ReLU's kink
    assert_training_matches(block, clip, 2e-5)
    assert_inference_matches(block, clip, 2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", ["weights", "autocast", "autocast, half slots"])
def test_half_precision(dtype, mode):
    block, clip = scrambled_block("cuda", capacity=3), torch.randn(40, 5, 11, 128, device="cuda")
    block.mlp[0].bias.data += 20 * (torch.arange(256, device="cuda") % 2 - 0.5)
    block, clip = block.to(dtype) if mode == "weights" else block, clip if mode == "autocast" else clip.to(dtype)
    with torch.autocast("cuda", dtype, enabled=mode != "weights"):
        assert plan_for(block, clip, None) is not None
        assert_inference_matches(block, clip, 4 * torch.finfo(dtype).eps)
        assert_training_matches(block, clip, 4 * torch.finfo(dtype).eps)


@pytest.mark.gpu
def test_with_tf32():
    block, clip = scrambled_block("cuda", capacity=3), torch.randn(4, 5, 11, 128, device="cuda")
    block.mlp[0].bias.data += 20 * (torch.arange(256, device="cuda") % 2 - 0.5)
    torch.set_float32_matmul_precision("high")
    try:
        assert_inference_matches(block, clip, 5e-3)
        assert_training_matches(block, clip, 5e-3)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_weight_gradients_belong_to_their_own_backward_pass(backend, device):
    """Passes that skip the weights, stop part of the way, or end in the memory alone, over one graph."""

    def passes(block, clip):
        out, memory = run_steps(block, clip)
        weights, found = list(block.parameters()), []
        for loss, leaves in [
            (out.sin().sum(), [clip]),
            (out[:, 1].sin().sum(), weights),
            (memory.keys.sin().sum(), [clip, *weights]),
            (out.sin().sum(), weights[:1]),
        ]:
            found += torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
        return dict(enumerate(found))

    block, clip = (
        scrambled_block(device, **SMALL, capacity=2),
        torch.randn(1, 3, 2, 16, device=device, requires_grad=True),
    )
    assert_agree(passes(block, clip), in_float64(passes, block, clip), 1e-5)


def test_a_memory_may_pass_between_blocks_and_weights_may_freeze():
    def alternate(blocks, clip):
        memory, total = None, 0
        for t, slots in enumerate(clip.unbind(1)):
            blocks[1].requires_grad_(t > 3)
            out, memory = blocks[t // 2 % 2](slots, memory)
            total = total + out
        blocks.requires_grad_()
        return gradients(total, blocks, clip)

    blocks = nn.ModuleList(scrambled_block("cpu", **SMALL, capacity=3) for _ in range(2))
    clip = torch.randn(2, 8, 3, 16, requires_grad=True)
    assert_agree(alternate(blocks, clip), in_float64(alternate, blocks, clip), 1e-5)


@torch.no_grad()
def test_weights_are_read_afresh_at_every_step(backend, device):
    block, slots = scrambled_block(device, **SMALL), torch.randn(1, 3, 16, device=device)
    block(slots)
    for parameter in block.parameters():
        parameter.data.mul_(0.5)
    torch.testing.assert_close(block(slots)[0], in_float64(lambda block, slots: block(slots)[0], block, slots).float())


CHANGES = {
    "activation": lambda block: block.mlp.__setitem__(1, nn.GELU()),
    "extra layer": lambda block: block.mlp.append(nn.Tanh()),
    "hook": lambda block: block.attention.time_out.register_forward_hook(lambda _, __, out: 2 * out),
    "pre-hook": lambda block: block.mlp.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 1,)),
    "parametrization": lambda block: nn.utils.parametrize.register_parametrization(block.mlp[0], "weight", nn.Tanh()),
    "epsilon": lambda block: setattr(block.time_norm, "eps", 0.5),
    "other norm": lambda block: setattr(block, "mlp_norm", nn.RMSNorm(16, eps=1e-6)),
    "no bias": lambda block: setattr(block.mlp[2], "bias", None),
    "transposed weight": lambda block: setattr(block.mlp[0].weight, "data", torch.randn(16, 32).T / 4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_layers_are_honoured(change):
    block, clip = scrambled_block("cpu", **SMALL, capacity=3), torch.randn(2, 4, 3, 16)
    assert_inference_matches(block, clip, 1e-5)
    CHANGES[change](block)
    assert_inference_matches(block, clip, 1e-5)
    assert_training_matches(block, clip, 1e-5)


@pytest.mark.private_api
def test_second_derivatives_are_refused_by_name():
    block, slots = STATM(**SMALL), torch.randn(2, 3, 16, requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"second derivatives .* use_backend"):
        torch.autograd.grad(block(slots)[0].sin().sum(), slots, create_graph=True)
    with pytest.raises(NotImplementedError, match="batched gradients"):
        torch.autograd.functional.jacobian(lambda x: block(x)[0], slots, vectorize=True)
    out, _ = block(slots)
    with pytest.raises(NotImplementedError, match="compiled autograd"), compiled_autograd._enable(lambda graph: graph):
        out.sum().backward()
    with use_backend("reference"):
        out, _ = block(slots)
    assert torch.autograd.grad(out.sin().sum(), slots, create_graph=True)[0].requires_grad


def test_training_follows_the_same_loss_curve():
    def curve():
        torch.manual_seed(0)
        block, losses = STATM(**SMALL, capacity=3), []
        optimizer = torch.optim.Adam(block.parameters(), lr=3e-3, fused=True)
        for step in range(40):
            clip = torch.randn(8, 5, 3, 16)
            predicted = block.sequence(clip) if step % 2 else run_steps(block, clip)[0]
            losses.append((predicted - 0.1 * clip.cumsum(1)).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    fused = curve()
    with use_backend("reference"):
        torch.testing.assert_close(fused, curve(), rtol=1e-3, atol=0)
    assert fused[-1] < 0.8 * fused[0]

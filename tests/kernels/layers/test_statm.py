"""`STATM` and `TimeSpaceAttention`. The cases in test_statm_recorded.py pin each variant to the published code."""

import pytest
import torch
from torch.nn.utils import prune

from statm_kernels import STATM, TimeSpaceAttention, use_backend
from tests.support.blocks import run_steps, small_block
from tests.support.compare import assert_agree, gradients

VARIANTS = [
    {"fusion": fusion, "residual": residual, "norm": norm, "temporal": temporal}
    for fusion, residual in [
        ("t+s", "per_branch"),
        ("t+s", "single"),
        ("st", "per_branch"),
        ("ts", "per_branch"),
        ("none", "per_branch"),
    ]
    for norm in ("post", "pre")
    for temporal in (("cs",) if fusion == "none" else ("cs", "as"))
]
variants = pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(variant.values()))


@variants
@pytest.mark.parametrize("capacity", [3, None])
def test_sequence_and_rollout_equal_steps(variant, capacity):
    block, clip = small_block(capacity, **variant), torch.randn(2, 5, 3, 16, requires_grad=True)

    def stepped_future():
        predicted, memory = run_steps(block, clip)
        future = [predicted[:, -1]]
        for _ in range(3):
            out, memory = block(future[-1], memory)
            future.append(out)
        return torch.stack(future, 1)

    assert_agree(gradients(block.sequence(clip), block, clip), gradients(run_steps(block, clip)[0], block, clip), 1e-5)
    expected = gradients(stepped_future(), block, clip)
    assert_agree(gradients(block.rollout(clip, 4), block, clip), expected, 2e-5)
    with torch.no_grad():
        assert_agree({0: block.rollout(clip, 4)}, {0: expected[0]}, 1e-5)


@variants
def test_hidden_slots_change_nothing_for_the_others(variant):
    block, clip = small_block(**variant), torch.randn(2, 5, 4, 16)
    mask = torch.tensor([True, False, True, True]).expand(2, -1)
    clip[:, :, 1] = torch.nan
    got = block.rollout(clip, 2, slot_mask=mask)
    torch.testing.assert_close(got[:, :, mask[0]], block.rollout(clip[:, :, mask[0]], 2))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast(backend, device, bias, dtype, half_input):
    layer = TimeSpaceAttention(16, 2, capacity=2, bias=bias).to(device)
    clip = torch.randn(1, 3, 2, 16, device=device).to(dtype)
    with use_backend("reference"):
        expected = gradients(run_steps(layer, clip.float())[0], layer)
    with torch.autocast(device, dtype):
        out, memory = run_steps(layer, clip if half_input else clip.float(), layer.empty_memory(clip[:, 0].float()))
    assert out.dtype == memory.keys.dtype == dtype
    assert_agree(gradients(out.float(), layer), expected, 5 * torch.finfo(dtype).eps)
    assert {parameter.grad.dtype for parameter in layer.parameters()} == {torch.float32}


def test_dropout_is_for_training_only():
    layer, slots = TimeSpaceAttention(16, 2, dropout=0.5), torch.randn(2, 5, 16)
    assert not torch.equal(layer(slots)[0], layer(slots)[0])
    assert torch.equal(layer.eval()(slots)[0], layer(slots)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 3}, r"heads \(3\) must divide qkv_dim \(128\)"),
        ({"fusion": "s+t"}, "fusion must be one of"),
        ({"temporal": None}, "temporal must be one of 'cs', 'as', got None"),
        ({"norm": "both"}, "norm must be one of"),
        ({"fusion": "st", "residual": "single"}, "residual must be one of 'per_branch'"),
        ({"capacity": 0}, "capacity must be a positive integer"),
        ({"dim": 0}, "dim must be a positive integer"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        STATM(**settings)


def test_bad_calls_are_named():
    block = small_block()
    with pytest.raises(ValueError, match=r"slots must have shape \[B, N, D=16\], got \[2, 4, 3, 16\]"):
        block(torch.zeros(2, 4, 3, 16))
    with pytest.raises(ValueError, match=r"clip must have shape \[B, T, N, D=16\]"):
        block.sequence(torch.zeros(2, 3, 16))
    with pytest.raises(ValueError, match="at least one frame"):
        block.rollout(torch.zeros(2, 0, 3, 16), 2)
    with pytest.raises(ValueError, match="steps must be a positive integer"):
        block.rollout(torch.zeros(2, 1, 3, 16), 0)
    with pytest.raises(TypeError, match="memory must be a RingMemory or None, got Tensor"):
        block(torch.zeros(2, 3, 16), torch.zeros(2, 1, 3, 16))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@torch.no_grad()
def test_a_broken_frame_spoils_only_the_frames_that_remember_it(backend, device, bad):
    block, clip = small_block(2).to(device), torch.randn(1, 6, 2, 16, device=device)
    clip[:, 2, 0] = bad
    got = block.sequence(clip)
    assert got.isfinite().flatten(2).all(2).tolist() == [[True, True, False, False, True, True]]
    torch.testing.assert_close(got, run_steps(block, clip)[0], equal_nan=True)


@variants
def test_an_adapter_on_the_projection_is_called(variant):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    block, clip = small_block(**variant), torch.randn(2, 4, 3, 16)
    expected, layer = block.sequence(clip), block.attention.in_proj
    layer.__class__ = Doubled
    layer.weight.data /= 2
    torch.testing.assert_close(run_steps(block, clip)[0], expected)


def test_rollout_is_the_same_with_and_without_grad_on_a_hooked_block():
    block, clip = small_block(), torch.randn(2, 4, 3, 16)
    block.register_forward_hook(lambda _, __, out: (out[0] + 1, out[1]))
    torch.testing.assert_close(block.rollout(clip, 3), torch.no_grad()(block.rollout)(clip, 3))


@pytest.mark.parametrize(("dim", "heads", "qkv_dim"), [(192, 6, 192), (192, 4, 128), (64, 8, 128)])
def test_the_default_qkv_dim_is_the_papers_where_the_heads_divide_it(dim, heads, qkv_dim):
    block = STATM(dim=dim, heads=heads)
    assert block.attention.in_proj.weight.shape == (6 * qkv_dim, dim)
    assert block(torch.randn(2, 3, dim))[0].shape == (2, 3, dim)


@pytest.mark.parametrize("fusion", ["t+s", "st", "none"])
def test_a_hook_on_the_block_sees_every_step_of_a_sequence_and_a_rollout(fusion):
    block, clip = STATM(8, 2, 8, 8, 2, fusion), torch.randn(2, 3, 4, 8)
    block.register_forward_hook(lambda _, __, out: (2 * out[0], out[1]))
    memory, steps = None, []
    for frame in range(4):
        predicted, memory = block(clip[:, frame] if frame < 3 else steps[-1], memory)
        steps.append(predicted)
    torch.testing.assert_close(block.sequence(clip), torch.stack(steps[:3], 1))
    torch.testing.assert_close(block.rollout(clip, 2), torch.stack(steps[2:], 1))


def test_weights_are_not_copied_from_or_into_a_pruned_layer():
    block, source = STATM(8, 2, 8, 8), torch.nn.MultiheadAttention(8, 2)
    prune.identity(block.attention.space_out, "weight")
    with pytest.raises(ValueError, match="load them first"):
        block.attention.load_multihead(source)
    prune.identity(source.out_proj, "weight")
    with pytest.raises(ValueError, match="remove its pruning"):
        block.attention.load_multihead(source, "time")

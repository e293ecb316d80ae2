import pytest
import torch
from torch import nn

from statm_kernels import FallbackWarning, use_backend
from statm_kernels.ops.group_norm.fused import fused_group_norm
from statm_kernels.ops.group_norm.op import group_norm
from statm_kernels.runtime.compat import PRIVATE_API
from tests.support.compare import TOLERANCE, assert_agree, evaluate, evaluate_exactly
from tests.support.image_cases import assert_group_norm_matches_float64, on_triton

needs_kernel = pytest.mark.skipif(not PRIVATE_API, reason="the public path leaves this to torch, which is less exact")


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("channels", "groups", "side", "joins"),
    [pytest.param(64, 32, 128, False, marks=needs_kernel), (21, 3, 5, True), (6, 1, 1, True)],
)
def test_the_group_norm_keeps_its_digits_on_a_flat_image(channels, groups, side, joins, order):
    assert_group_norm_matches_float64(channels, groups, side, joins, order)


def fused_arguments(shape, groups, dtype, device, residual=False, relu=False, mean=0):
    def image():
        return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)

    weight, bias = torch.randn(2, shape[1], device=device)
    tensors = {"x": (image() + mean).to(dtype), "weight": weight.clone(), "bias": bias.clone()}
    if residual:
        tensors["residual"] = image().to(dtype)
    leaves = {name: x.requires_grad_() for name, x in tensors.items()}
    return {"residual": None, "groups": groups, "eps": 1e-6, "relu": relu} | leaves


@on_triton
@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "options"),
    [
        ((2, 64, 17, 19), 32, torch.bfloat16, {"relu": True}),
        ((2, 128, 3, 5), 2, torch.bfloat16, {"residual": True, "relu": True}),
        ((1, 72, 23, 25), 9, torch.float32, {"mean": 30}),
        ((3, 6, 2, 1), 3, torch.float16, {"residual": True}),
        ((0, 64, 2, 2), 32, torch.float32, {}),
    ],
    ids=str,
)
def test_the_fused_norm_matches_float64(device, shape, groups, dtype, options):
    arguments = fused_arguments(shape, groups, dtype, device, **options)
    got = evaluate(arguments, fused_group_norm)
    assert_agree(got, evaluate_exactly(arguments, fused_group_norm), TOLERANCE[dtype])
    assert got["out 0"].dtype == dtype
    assert got["weight"].dtype == torch.float32


@on_triton
def test_a_nan_stays_in_its_group(device):
    arguments = fused_arguments((2, 64, 3, 3), 32, torch.bfloat16, device, relu=True)
    arguments["x"].data[1, 5, 0, 0] = torch.nan
    spoiled = fused_group_norm(**arguments).isnan().flatten(2).any(2)
    assert spoiled.nonzero().tolist() == [[1, 4], [1, 5]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"groups": 3}, ValueError, "groups must divide the 8 channels"),
        ({"bias": torch.zeros(7)}, ValueError, "bias must have shape"),
        ({"weight": torch.zeros(8).double()}, TypeError, "weight is torch.float64"),
        ({"weight": torch.zeros(8, device="meta")}, ValueError, "weight is on meta"),
    ],
)
def test_bad_arguments_of_the_fused_norm_are_named(change, error, message):
    with pytest.raises(error, match=message):
        fused_group_norm(**fused_arguments((1, 8, 2, 2), 2, torch.bfloat16, "cpu") | change)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_keeps_the_norm_narrow_and_channels_last(compiled):
    norm = nn.GroupNorm(32, 64).cuda()
    x = fused_arguments((2, 64, 4, 4), 32, torch.bfloat16, "cuda")["x"]

    def run(x):
        with torch.autocast("cuda", torch.bfloat16):
            return group_norm(norm, x, relu=True)

    got = evaluate({"x": x}, torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)
    assert got["out 0"].dtype == torch.bfloat16
    assert got["out 0"].is_contiguous(memory_format=torch.channels_last)
    with use_backend("reference"):
        assert_agree(got, evaluate({"x": x}, run), TOLERANCE[torch.bfloat16])


@pytest.mark.gpu
def test_groups_of_another_size_fall_back():
    norm, x = nn.GroupNorm(3, 21).cuda(), torch.randn(2, 21, 4, 4, device="cuda")
    with pytest.warns(FallbackWarning, match="groups whose size divides 64"):
        torch.testing.assert_close(group_norm(norm, x), norm(x))

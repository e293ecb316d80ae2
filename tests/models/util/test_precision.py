"""A precision holds whatever the user has told torch, and torch is then left as the user had it."""

from functools import partial

import pytest
import torch
from torch import backends
from torch.nn import functional

from statm_kernels.runtime.precision import float32_math
from statm_models.util.devices import inference

USERS_SETTINGS = {
    "nothing": lambda: None,
    "high": partial(torch.set_float32_matmul_precision, "high"),
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "older cuDNN flag": partial(setattr, backends.cudnn, "allow_tf32", True),
    "newer matmul flag": partial(setattr, backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer convolution flag": partial(setattr, backends.cudnn.conv, "fp32_precision", "tf32"),
    "CPU convolutions": partial(setattr, backends.mkldnn.conv, "fp32_precision", "bf16"),
}


@pytest.fixture(autouse=True)
def _flags_put_back():
    with float32_math(tf32=False):
        yield


def flags():
    """All that torch says of float32. An older flag that disagrees with a newer one cannot be read."""
    ops = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv)
    values = [op.fp32_precision for op in ops]
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            values.append(read())
        except RuntimeError:
            values.append("unreadable")
    return values


@pytest.mark.parametrize("setting", USERS_SETTINGS)
@pytest.mark.parametrize(
    ("tf32", "expected"),
    [(False, ["ieee"] * 5 + ["highest", False]), (True, ["tf32"] * 3 + ["ieee"] * 2 + ["high", True])],
)
def test_the_users_settings_come_back_even_after_an_error(setting, tf32, expected):
    USERS_SETTINGS[setting]()
    before = flags()
    inside = []

    @float32_math(tf32=tf32)
    def fail():
        inside.extend(flags())
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert inside == expected
    assert flags() == before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("product", "shapes"),
    [(torch.matmul, [(128, 128), (128, 128)]), (functional.conv2d, [(8, 64, 16, 16), (64, 64, 3, 3)])],
    ids=["matmul", "convolution"],
)
def test_only_tf32_on_a_gpu_rounds(product, shapes, device):
    torch.set_float32_matmul_precision("medium")
    backends.cudnn.allow_tf32 = True
    operands = [torch.randn(shape, device=device) for shape in shapes]
    exact = product(*(x.double() for x in operands))

    def error(precision):
        with inference(torch.device(device), precision):
            return ((product(*operands) - exact).abs().max() / exact.abs().max()).item()

    assert error("float32") < 2e-5
    if device == "cpu":
        assert error("tf32") == error("float32")
    elif torch.cuda.get_device_capability() >= (8, 0):
        assert 2e-5 < error("tf32") < 2e-3

"""The comparison with the reference accepts rounding, and little more."""

import importlib
import pkgutil

import pytest
import torch

from statm_kernels import ops
from statm_kernels.ops.slot.arguments import Inputs, Options
from statm_kernels.ops.slot.op import OP
from statm_kernels.runtime.op import Op
from statm_kernels.runtime.op_case import OpCase
from statm_kernels.runtime.small_case import disagreement

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def slot_case(dtype, slots=7):
    inputs = Inputs(torch.empty(1, slots, 32, dtype=dtype), torch.empty(1, 9, 32, dtype=dtype), *[None] * 4)
    return OpCase(OP, *OP.small_call(inputs, Options()), dtype, training=True)


def rounded_results(case):
    return {name: x.to(case.dtype) for name, x in case.on_reference(torch.float32).items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rounding_passes(dtype):
    case = slot_case(dtype)
    assert disagreement(case, rounded_results(case), tf32=False) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_gradient_that_cancels_to_zero_may_have_rounding_errors(dtype):
    case = slot_case(dtype, slots=1)
    results = rounded_results(case)
    assert not results["the gradient of q"].any()
    results["the gradient of q"] += torch.finfo(dtype).eps * results["output 0"].std()
    assert disagreement(case, results, tf32=False) is None


@pytest.mark.parametrize(("dtype", "factor"), list(zip(DTYPES, [1.0001, 1.01, 1.05], strict=True)), ids=str)
def test_a_small_error_everywhere_fails(dtype, factor):
    case = slot_case(dtype)
    results = rounded_results(case)
    results["output 0"] *= factor
    assert "output 0 is off" in disagreement(case, results, tf32=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("error", [0.05, torch.nan, torch.inf])
def test_one_wrong_number_fails(dtype, error):
    case = slot_case(dtype)
    results = rounded_results(case)
    results["the gradient of k"][-1, -1, -1] += error
    assert "the gradient of k is off" in disagreement(case, results, tf32=False)


def test_float32_has_the_tolerance_of_tf32_only_if_that_is_on():
    case = slot_case(torch.float32)
    results = {name: x.half().float() for name, x in rounded_results(case).items()}
    assert disagreement(case, results, tf32=True) is None
    assert disagreement(case, results, tf32=False) is not None


def test_every_op_with_triton_kernels_has_a_small_call():
    names = [module.name for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")]
    modules = [importlib.import_module(name) for name in names if "_backend" not in name and "triton" not in name]
    found = {x for module in modules for x in vars(module).values() if isinstance(x, Op) and "triton" in x.kernels}
    assert OP in found
    assert [op.name for op in found if type(op).small_call is Op.small_call] == []

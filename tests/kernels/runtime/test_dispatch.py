"""How a call reaches a backend."""

import pytest
import torch

from statm_kernels import time_space_attention, use_backend
from tests.support.compare import assert_agree, evaluate, evaluate_exactly
from tests.support.time_space_cases import Case


def test_a_remembered_route_serves_only_its_own_kind_of_call(backend, device):
    """The same shapes come again with other strides, dtypes and needs for gradients."""
    for _ in range(2):
        for case in (Case(), Case(layout="packed"), Case(dtype=torch.float16), Case(layout="odd offset")):
            arguments = case.arguments(device)
            with torch.no_grad():
                assert not time_space_attention(**arguments).requires_grad
            assert_agree(evaluate(arguments), evaluate_exactly(arguments), 3e-3)
    with torch.inference_mode():
        assert time_space_attention(**arguments).is_inference()


def test_dispatch_modes_see_the_op():
    seen = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    arguments = Case().arguments("cpu")
    expected = evaluate(arguments)
    with Recorder():
        assert_agree(evaluate(arguments), expected, 0)
    assert {f"statm.time_space_attention_{way}.default" for way in ("forward", "backward")} <= set(seen)


def test_unknown_backend():
    with pytest.raises(ValueError, match="unknown backend 'cuda'"), use_backend("cuda"):
        pass

import dataclasses
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined. The offline compilation tests start processes without it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from statm_kernels import use_backend
from statm_kernels.runtime import backend as backends
from statm_kernels.runtime import buffers
from statm_kernels.runtime.compat import PRIVATE_API

pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("private_api") and not PRIVATE_API:
        pytest.skip("is about a path that needs private names of torch or Triton")


_TRITON_MARKS = [pytest.mark.triton, pytest.mark.gpu] if torch.cuda.is_available() else [pytest.mark.triton]


@pytest.fixture(params=["reference", "cpp", pytest.param("triton", marks=_TRITON_MARKS)])
def backend(request):
    """Run the test on each backend."""
    with use_backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    """The device that the current backend runs on."""
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    backends._announced.clear()


@pytest.fixture(autouse=True, scope="session")
def _poisoned_buffers():
    """Every buffer handed to a kernel starts as NaN, so a cell left unwritten fails whichever test meets it."""

    def poisoned(allocate):
        return lambda *buffer: allocate(*buffer).fill_(torch.nan if buffer[2].is_floating_point else -1)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("_empty_strided_cpu", "_empty_strided_cuda"):
            patch.setattr(buffers, name, poisoned(getattr(buffers, name)))
        yield


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    """Triton's interpreter patches the language again at each call of a device function. Once per launch is enough."""
    from triton.runtime import interpreter

    patched = set()
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*arguments):
        patched.clear()
        return launch(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", patch_once)
        # It also works out overflow checks, which it then ignores.
        builder = interpreter.interpreter_builder
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


@pytest.fixture(autouse=True)
def _fewer_interpreted_programs(request, monkeypatch):
    """The interpreter's time grows with the number of programs, so tests that are not about tiles use few."""
    if request.node.get_closest_marker("real_tiles") or torch.cuda.is_available():
        return
    from statm_kernels.ops.time_space import triton_settings

    def one_program(slots, width, dtype, streams, backward):
        return triton_settings.Tiling(triton_settings.padded(slots), 1, 2 * triton_settings.padded(slots))

    monkeypatch.setattr(triton_settings, "choose_tiling", one_program)

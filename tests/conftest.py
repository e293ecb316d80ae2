import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined. The offline compilation tests start processes without it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from statm_kernels import backend as backends
from statm_kernels import use_backend
from statm_kernels.ops import buffers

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


_TRITON = pytest.param("triton", marks=[pytest.mark.triton, *([pytest.mark.gpu] if torch.cuda.is_available() else [])])


@pytest.fixture(params=["reference", "cpp", _TRITON])
def backend(request):
    """Runs the test on each backend."""
    with use_backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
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

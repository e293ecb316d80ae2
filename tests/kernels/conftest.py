from importlib import import_module
from importlib.util import find_spec

import pytest

# A GPU check runs from a bare checkout, where the C++ extension is not built.
_cpu = import_module("statm_kernels._cpu") if find_spec("statm_kernels._cpu") else None


@pytest.fixture(params=_cpu.instruction_sets() if _cpu else [])
def instruction_set(request):
    """Run the test on each instruction set that this CPU has."""
    previous = _cpu.instruction_set()
    _cpu.use_instruction_set(request.param)
    yield request.param
    _cpu.use_instruction_set(previous)

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.offline_compile import GROUPS

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
SPILLED_REGISTERS = 8


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_launch_fits_the_card(capability, group, pytestconfig):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.offline_compile", str(capability), group],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    binaries = [json.loads(line) for line in printed.splitlines()]
    assert binaries
    assert not any(b["warpgroup"] for b in binaries)
    assert [b for b in binaries if b["shared"] > SHARED_BYTES[capability] or b["spilled"] > SPILLED_REGISTERS] == []

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.offline_compile import GROUPS

pytestmark = pytest.mark.private_api  # compiling for a GPU that is not there has no public form
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
# A few cost less than the smaller tiles that would avoid them.
SPILLED_REGISTERS = 40


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_launch_fits_the_gpu(capability, group, pytestconfig):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.offline_compile", str(capability), group],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    binaries = [json.loads(line) for line in printed.splitlines()]
    assert binaries
    assert not any(b["warpgroup"] for b in binaries)
    assert [b for b in binaries if b["shared"] > SHARED_BYTES[capability] or b["spilled"] > SPILLED_REGISTERS] == []


def test_ranks_share_a_cold_cache(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.kernels.offline_compile", "80", "readout"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    ranks = [
        subprocess.Popen(command, env=environment, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) for _ in "ab"
    ]
    printed = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert printed[0] == printed[1]
    assert len(list(tmp_path.glob("*/*.cubin"))) == len(printed[0].splitlines())

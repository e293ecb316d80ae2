"""The rivals are plain PyTorch, although they run on our modules' weights."""

import pytest
import torch

from bench.suites import SUITES

_cpu = pytest.importorskip("statm_kernels._cpu")
CPU = torch.device("cpu")


@pytest.mark.parametrize("suite", ["block", "slot_attention", "ragged", "model", "families", "dynamics"])
def test_no_rival_calls_our_matmul(suite, monkeypatch):
    contests = [SUITES[suite].contest(case, CPU, False) for case in SUITES[suite].cases(CPU, "toy")]
    matmuls = []
    monkeypatch.setattr(_cpu, "matmul", lambda *arguments: matmuls.append(arguments))
    for contest in contests:
        for name in contest.calls.keys() - {"ours"}:
            contest.calls[name]()
            assert len(matmuls) == 0, name

import pytest

from statm_kernels import use_backend
from statm_kernels.diagnostics import check


def test_check_reports_the_backend_in_use():
    assert check(2, 3, 2, device="cpu").backend == "cpp"
    with use_backend("reference"):
        found = check(2, 3, 2, dtype="bfloat16", device="cpu")
    assert (found.backend, found.passed, len(found.speeds)) == ("reference", True, 2)


def test_check_fails_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr("statm_kernels.ops.time_space.cpp_backend.Kernels.backward", lambda *arguments: None)
    found = check(2, 3, 2, device="cpu")
    assert not found.passed
    assert "FAILED" in found.lines()[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slots": 0}, "slots"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "tpu"}, "device"),
        ({"batch": 10**9}, "at most"),
    ],
)
def test_check_refuses_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        check(**arguments)

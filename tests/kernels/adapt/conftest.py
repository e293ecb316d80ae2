import pytest

from statm_kernels.adapt import conv_run


@pytest.fixture
def small_convolutions_count(monkeypatch):
    for name in ("_CHUNK_VALUES", "_MIN_MULTIPLICATIONS_CPU", "_MIN_VALUES_GPU"):
        monkeypatch.setattr(conv_run, name, 0)

import shutil
import tarfile

import pytest
import torch

from tests.recorded import DATA


@pytest.fixture(scope="session")
def movi(tmp_path_factory):
    """The folder above `movi_a`."""
    pytest.importorskip("google_crc32c")
    root = tmp_path_factory.mktemp("tfds")
    with tarfile.open(DATA / "movi_a.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture
def own_shards(movi, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(movi / "movi_a/128x128/1.0.0", tmp_path / "shards")


@pytest.fixture
def _one_thread():
    """As the commands that tests start have. Convolutions round by how their work is split."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

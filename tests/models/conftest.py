import shutil
import tarfile

import pytest
import torch

import statm_models
from tests.support.recorded import DATA, load_case
from tests.support.small_models import SMALL_EXTRACTOR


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
    """Use one thread, as the commands that tests start do. A convolution's rounding depends on the thread count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def extractor(tmp_path):
    """The checkpoint of an untrained small slot extractor."""
    statm_models.save(statm_models.create("savi_clevrer", **SMALL_EXTRACTOR), tmp_path / "extractor.safetensors")
    return tmp_path / "extractor.safetensors"


@pytest.fixture(scope="module")
def detector_case():
    """The published detector's recorded weights and outputs."""
    return load_case("stket", "detector")


@pytest.fixture(scope="module")
def detector_file(detector_case, tmp_path_factory):
    """Its checkpoint, in the old format that PyTorch 1.1 wrote."""
    path = tmp_path_factory.mktemp("detector") / "faster_rcnn_ag.pth"
    weights = {name: torch.from_numpy(x) for name, x in detector_case.weights.items()}
    torch.save({"model": weights, "epoch": 3, "pooling_mode": "align"}, path, _use_new_zipfile_serialization=False)
    return path


@pytest.fixture
def _few_proposals(monkeypatch):
    """Keep only a few of the detector's region proposals, for speed."""
    monkeypatch.setattr("statm_models.families.stket.detector._MAX_PROPOSALS", 4)

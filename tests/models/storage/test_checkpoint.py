import pytest
import torch

import statm_models
from statm_models import create
from tests.support.checkpoints import with_header
from tests.support.small_models import SMALL_SAVI

msgpack = pytest.importorskip("msgpack")
safetensors = pytest.importorskip("safetensors.torch")


@pytest.fixture
def saved(tmp_path):
    model = create("statm_savi_small", **SMALL_SAVI, capacity=3, first_slots="gaussian")
    statm_models.save(model, tmp_path / "model.safetensors")
    return model, tmp_path / "model.safetensors"


def test_our_files_hold_the_config_and_the_weights(saved):
    model, path = saved
    state = torch.get_rng_state()
    loaded = statm_models.load(path)
    assert loaded.config == model.config
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert statm_models.load(path.parent, capacity=None, slots=4).config.slots == 4
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_a_capacity_set_later_is_saved(saved):
    model, path = saved
    model.predictor.capacity = 9
    statm_models.save(model, path)
    assert statm_models.load(path).predictor.capacity == 9


def test_a_failed_save_leaves_the_file(saved):
    model, path = saved
    before = path.read_bytes()
    model.corrector.key.weight.data[0, 0] = torch.inf
    with pytest.raises(FloatingPointError, match=r"corrector\.key\.weight"):
        statm_models.save(model, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda path: path.read_bytes()[:-9], "not a readable checkpoint"),
        (lambda path: b"", "not a readable checkpoint"),
        (lambda path: path.read_bytes()[:-1] + b"\7", "checksum"),
        (lambda path: safetensors.save({"x": torch.ones(1)}), "another program's"),
        (lambda path: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda path: with_header(path, signed=False, config={"capacity": 2}), "checksum"),
        (lambda path: with_header(path, format_version=2), "version 2"),
        (lambda path: with_header(path, family="os.system"), "unknown family"),
        (lambda path: with_header(path, config={"mlp_dim": 9}), "must have shape"),
        (lambda path: with_header(path, config={"mlp_dim": 10**12}), "far larger than the file"),
        (lambda path: with_header(path, config={"dim": "wide"}), "dim: input should be a valid integer"),
        (lambda path: with_header(path, config={"size": 2**20}), "size"),
    ],
)
def test_a_bad_file_is_named(content, message, saved):
    _, path = saved
    path.write_bytes(content(path))
    with pytest.raises(ValueError, match=f"model.safetensors: .*{message}"):
        statm_models.load(path)

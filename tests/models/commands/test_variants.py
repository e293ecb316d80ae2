"""Only runs that differ in nothing but their seed are averaged."""

import json

import pytest

import statm_models

pytest.importorskip("lightning")
from statm_models.commands.variants import variants_of

SIZES = {"dim": 16, "heads": 1, "mlp_dim": 16, "layers": 1, "horizon": 1, "batch_size": 2, "steps": 2, "capacity": 2}


def train(out, **changes):
    return statm_models.train("statm_dynamics", "builtin:collisions", out, device="cpu", **SIZES | changes).folder


def variants(*sources, **overrides):
    return variants_of(sources, [statm_models.load(source, **overrides) for source in sources])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"), checkpoint_every=1)


def test_an_override_at_test_time_does_not_merge_variants(base, tmp_path):
    other = train(tmp_path, capacity=3, seed=1)
    assert variants(base, other, capacity=2) == {"capacity=2": [0], "capacity=3": [1]}


def test_an_unfinished_checkpoint_is_not_a_seed(base, tmp_path):
    early = base / "checkpoint-0000001.safetensors"
    assert variants(base, early, train(tmp_path, seed=1)) == {"step=final": [0, 2], "step=1": [1]}


def test_runs_that_share_a_seed_are_told_apart_by_their_starting_weights(base, tmp_path):
    starts = [base / "checkpoint-0000001.safetensors", base]
    runs = [train(tmp_path / f"{i}-{seed}", weights=x, seed=seed) for i, x in enumerate(starts) for seed in (0, 1)]
    assert variants(*runs) == {f"weights={starts[0]}": [0, 1], f"weights={starts[1]}": [2, 3]}


def test_a_checkpoint_is_not_counted_twice(base):
    with pytest.raises(ValueError, match="is given twice"):
        variants(base, base / "model.safetensors")


def test_a_run_from_before_a_setting_existed_has_its_default(base, tmp_path):
    old = train(tmp_path / "old", seed=1)
    record = json.loads((old / "run.json").read_text())
    del record["validate_every"], record["own_task"]
    (old / "run.json").write_text(json.dumps(record))
    validating = train(tmp_path / "validating", seed=2, validate_every=2)
    assert variants(base, old, validating) == {"validate_every=null": [0, 1], "validate_every=2": [2]}

import pytest

import statm_models
from tests.support.small_models import SMALL_DYNAMICS

pytest.importorskip("lightning")
pytest.importorskip("av")


def test_dynamics_learn_the_built_in_collisions(tmp_path):
    data, sizes = "builtin:collisions", SMALL_DYNAMICS | {"dim": 16, "dropout": 0, "horizon": 2, "learning_rate": 0.01}
    errors = [
        statm_models.evaluate(
            statm_models.train("statm_dynamics", data, tmp_path / str(steps), **sizes, steps=steps).checkpoint,
            data,
            horizon=2,
        )
        for steps in (1, 100)
    ]
    assert errors[1]["slot_mse"] < errors[0]["slot_mse"] / 5
    assert errors[1]["constant_velocity_mse_after_collision"] > errors[1]["constant_velocity_mse"] > 0

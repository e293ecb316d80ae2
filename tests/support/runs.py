"""Training runs of a few steps on a small model."""

import statm_models
from tests.support.cli import as_options
from tests.support.small_models import SMALL_SAVI

SHAPES = "builtin:shapes"
TOY = SMALL_SAVI | {"batch_size": 4, "frames": 3, "steps": 4, "learning_rate": 1e-3}


def train(out, preset="statm_savi_small", data=SHAPES, **changes):
    """Train through the Python API, with `TOY` and `changes` as overrides."""
    return statm_models.train(preset, data, out, device="cpu", **TOY | changes)


def train_command(out, preset="statm_savi_small", data=SHAPES, **changes):
    """The command-line arguments for the run that `train` makes."""
    return ["train", preset, "--data", str(data), "--out", str(out), "--device", "cpu", *as_options(TOY | changes)]


def load_state_dict(run):
    """The weights of a run's latest checkpoint."""
    return statm_models.load(run).state_dict()

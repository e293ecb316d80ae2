"""Cases recorded from the published implementations.

NAME.npz holds outputs and small inputs. NAME.json holds the config, and a shape and range for each weight and large
input, which are drawn again from a seed.
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from statm_models.commands.load_weights import published_layout
from statm_models.families.savi.flax_layout import canonical_path

DATA = Path(__file__).parent.parent / "data"
ACTION_GENOME = DATA / "action_genome"
CLEVRER = DATA / "clevrer"
SMALL_FLAX = DATA / "flax/small_flax035/checkpoints-0/ckpt-2.flax"


@dataclass
class Case:
    """One recorded call: its config, and its inputs, weights and outputs by name."""

    config: dict
    arrays: dict

    def tensor(self, name, device="cpu"):
        return torch.tensor(self.arrays[name], device=device)

    def under(self, prefix):
        """The arrays whose names start with `prefix`, named without it."""
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}

    @property
    def weights(self):
        return self.under("params/")

    def assert_matches(self, name, got, tolerance):
        """Check the largest error, relative to the largest recorded value, or to 1 if that is less."""
        recorded = self.tensor(name).double()
        assert got.shape == recorded.shape, name
        error = (got.detach().cpu().double() - recorded).abs().max() / recorded.abs().max().clamp(min=1)
        assert error <= tolerance, f"{name} is off by {error:.2e}"

    def assert_weight_gradients_match(self, module, tolerance, prefix="grad/params/"):
        layout = published_layout(module)
        names = self.under(prefix)
        assert names
        for name in names:
            place = layout[canonical_path(name)]
            self.assert_matches(prefix + name, place.view(place.tensor.grad), tolerance)


def case_names(folder):
    names = sorted(path.stem for path in (DATA / "recorded" / folder).glob("*.json"))
    assert names, f"no cases in {folder}"
    return names


def load_case(folder, name, weights=True):
    """Load a case. With `weights=False`, the weights that would be drawn from the seed are left out."""
    path = DATA / "recorded" / folder / f"{name}.json"
    manifest = json.loads(path.read_text())
    with np.load(path.with_suffix(".npz")) as stored:
        arrays = dict(stored)
    for key, (shape, low, high) in manifest["tensors"].items():
        if not weights and key.startswith("params/"):
            continue
        generator = np.random.RandomState(zlib.crc32(f"{manifest['seed']}/{key}".encode()))
        arrays.setdefault(key, generator.uniform(low, high, shape).astype(np.float32))
    return Case(manifest["config"], arrays)


def assert_all_match(case, outputs):
    """Check that `outputs` has every recorded output and no other, and that each matches."""
    assert outputs.keys() == case.under("out/").keys()
    for name, got in outputs.items():
        case.assert_matches(f"out/{name}", got, 1e-4)

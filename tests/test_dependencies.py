"""requirements.txt and pyproject.toml agree."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def requirements(*lists):
    parsed = [Requirement(line) for lines in lists for line in lines if line and not line.startswith("#")]
    return {each.name: each.specifier for each in parsed if each.name != "statm-kernels"}


def test_every_direct_dependency_is_pinned_within_its_range():
    project = PYPROJECT["project"]
    ranges = requirements(
        PYPROJECT["build-system"]["requires"], project["dependencies"], *project["optional-dependencies"].values()
    )
    pins = requirements((ROOT / "requirements.txt").read_text().splitlines())
    assert pins.keys() == ranges.keys()
    for name, (pin,) in pins.items():
        assert pin.operator == "=="
        assert pin.version in ranges[name], name


def test_everything_that_users_install_has_a_lower_bound():
    project = PYPROJECT["project"]
    extras = project["optional-dependencies"]
    for name, specifiers in requirements(project["dependencies"], extras["train"], extras["detector"]).items():
        assert ">=" in {specifier.operator for specifier in specifiers}, name

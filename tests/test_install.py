"""The package as a stranger installs it, used outside the checkout and with no network."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.backbones import tiny_vit

pytestmark = pytest.mark.install
ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text(encoding="utf-8")
EXAMPLE = re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0]
NO_NETWORK = """import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"it went to the network: {arguments}")
sys.addaudithook(refuse)
"""


def run(*command, cwd=None, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


class Environment:
    """A new virtual environment that links to every package of the one at `source`, except ours."""

    def __init__(self, folder, source):
        venv.create(folder / "venv", symlinks=True)
        self.folder = folder
        self.bin = folder / "venv/bin"
        (self.packages,) = folder.glob("venv/lib/*/site-packages")
        for entry in source.glob("lib/*/site-packages/*"):
            if "statm" not in entry.name and entry.suffix != ".pth" and entry.name != "__pycache__":
                (self.packages / entry.name).symlink_to(entry)

    def install(self, *arguments, **variables):
        run(self.bin / "python", "-m", "pip", "install", *arguments, cwd=self.folder, **variables)
        assert all(entry.is_symlink() for entry in self.packages.glob("torch*")), "torch was replaced"
        (self.packages / "no_network.py").write_text(NO_NETWORK)
        (self.packages / "no_network.pth").write_text("import no_network")

    def run(self, program, *arguments):
        return run(self.bin / program, *arguments, cwd=self.folder)

    def run_example(self):
        """Run the README's first example on the installed package, and return its warnings."""
        code = f"{EXAMPLE}\nimport statm_kernels\nassert 'venv' in statm_kernels.__file__"
        return self.run("python", "-c", code).stderr


class Distributions(NamedTuple):
    sdist: Path
    wheel: Path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return Distributions(sdist=next(folder.glob("*.tar.gz")), wheel=next(folder.glob("*.whl")))


def test_the_wheel_ships_types_and_the_licence(built):
    names = zipfile.ZipFile(built.wheel).namelist()
    assert {"statm_kernels/py.typed", "statm_kernels/_cpu.pyi", "statm_models/py.typed"} < set(names)
    assert "statm_kernels/runtime/launch_table/time_space.toml" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_wheel_serves_the_oldest_torch(built, tmp_path):
    environment = Environment(tmp_path, ROOT / ".venv-oldest")
    environment.install("--no-index", built.wheel)
    assert environment.run_example() == ""
    assert environment.run("python", "-c", "import torch; print(torch.__version__)").stdout.startswith("2.11")


def test_the_wheel_takes_a_users_clip_through_the_readme(built, tmp_path):
    environment = Environment(tmp_path, Path(sys.prefix))
    environment.install("--no-index", f"{built.wheel}[backbone]")
    assert environment.run_example() == ""
    assert "backend: cpp" in environment.run("statm", "demo", "--steps", "3").stdout
    shutil.copy(ROOT / "tests/data/videos/h264.mp4", tmp_path / "clip.mp4")
    for line in re.findall(r"^statm (.*)", README, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        if name == "train":
            arguments += ["--steps", "2"]
        if name == "discover":  # in place of the download
            arguments += ["--backbone", tiny_vit(tmp_path / "vit")]
        environment.run("statm", name, *arguments)
    for line in re.findall(r"^python (-m statm_kernels .*)", README, re.MULTILINE):
        environment.run("python", *shlex.split(line, comments=True))
    assert (tmp_path / "results/eager/time_space.tex").stat().st_size
    assert (tmp_path / "clip-discovered/overlay.mp4").stat().st_size
    assert (tmp_path / "clip-segmented/overlay.mp4").stat().st_size


def test_a_git_url(tmp_path):
    environment = Environment(tmp_path, Path(sys.prefix))
    environment.install(f"statm-kernels[train] @ git+file://localhost{ROOT.as_posix()}")
    assert environment.run_example() == ""
    assert "backend: cpp" in environment.run("statm", "demo", "--steps", "3").stdout


def test_without_a_compiler_it_installs_and_says_what_is_slower(built, tmp_path):
    environment = Environment(tmp_path, Path(sys.prefix))
    environment.install("--no-cache-dir", built.sdist, CXX="/bin/false")
    assert environment.run_example().count("slows every op, layer and model on a CPU") == 1

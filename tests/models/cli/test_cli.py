import dataclasses
import json
import os
import re
import shutil
import sys

import pytest

from statm_kernels import diagnostics
from tests.support.cli import assert_refused, python, statm
from tests.support.recorded import DATA

pytest.importorskip("typer")
Image = pytest.importorskip("PIL.Image")

VIDEOS = DATA / "videos"
TOY = ("--batch", 2, "--slots", 3, "--memory", 2, "--heads", 1, "--width", 8)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def report():
    return diagnostics.check(batch=1, slots=2, memory=2, heads=1, width=8)


@pytest.fixture
def _checked_once(report, monkeypatch):
    monkeypatch.setattr(diagnostics, "check", lambda **_: report)


def test_help_needs_no_torch():
    result = python(
        "import runpy, sys; sys.modules['torch'] = None; sys.argv[1:] = ['--help']; runpy.run_module('statm_models')"
    )
    assert result.returncode == 0, result.stderr
    assert all(command in result.stdout for command in ("demo", "check", "train", "eval", "segment"))


def test_models_need_no_extra_and_the_command_names_it():
    result = python(
        "import sys; extra = ['av', 'typer', 'rich', 'PIL', 'lightning', 'pydantic', 'safetensors', 'torchvision']\n"
        "sys.modules.update(dict.fromkeys(extra))\n"
        "from statm_models import *\n"
        "print(type(create('statm_savi_tiny')).__name__)\n"
        "import statm_models.cli"
    )
    assert (result.returncode, result.stdout) == (2, "SAVi\n")
    assert result.stderr == "statm: typer is not installed; it comes with the extra statm-kernels[train]\n"


def test_a_missing_decoder_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert_refused(statm("demo", VIDEOS / "h264.mp4"), "av is not installed")


def test_check_prints_one_json_object():
    result = statm("check", *TOY, "--dtype", "bfloat16", "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["passed"] is True
    assert report["shape"] == "batch 2, 3 slots, memory 2, 1 heads of 8, bfloat16"


@pytest.mark.usefixtures("_checked_once")
def test_check_prints_the_environment_and_the_report(report):
    result = statm("check")
    assert result.exit_code == 0
    assert all(text in result.stdout for text in (*report.environment.values(), *report.lines()))


@pytest.mark.parametrize("command", ["check", "demo"])
def test_failed_parity_exits_with_1(command, report, monkeypatch):
    monkeypatch.setattr(diagnostics, "check", lambda **_: dataclasses.replace(report, passed=False))
    result = statm(command)
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert not os.listdir()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("check", "--dtype", "int8"), "dtype"),
        (("check", "--slots", 0), "slots"),
        (("demo", "[red]gone.mp4"), "[red]gone.mp4: no such file"),
        (("demo", "--out", "nowhere/demo.gif"), "nowhere/demo.gif: No such file"),
        (("demo", "--out", "demo.mp4"), ".gif"),
        (("demo", "--slots", 4), "--slots"),
    ],
)
def test_bad_arguments_get_one_line(arguments, cause):
    assert_refused(statm(*arguments), cause)
    assert not os.listdir()


def test_the_clip_is_never_overwritten(tmp_path):
    clip = shutil.copy(VIDEOS / "animated.gif", tmp_path / "statm-demo.gif")
    (tmp_path / "link.gif").symlink_to(clip)
    assert_refused(statm("demo", clip), "is the clip itself")
    assert_refused(statm("demo", clip, "--out", "link.gif"), "is the clip itself")
    assert_refused(statm("demo", tmp_path), "among the clip's frames")
    assert clip.read_bytes() == (VIDEOS / "animated.gif").read_bytes()


@pytest.mark.usefixtures("_checked_once")
def test_demo_on_the_built_in_scenes(report, monkeypatch):
    monkeypatch.setattr("statm_models.commands.demo.scenes._TEST_CLIPS", 2)
    result = statm("demo", "--steps", 3)
    assert result.exit_code == 0, result.output
    assert report.lines()[0] in result.stdout
    assert re.search(r"Video FG-ARI -?[01]\.\d{3}.*\n  2 unseen scenes", result.stdout)
    assert Image.open("statm-demo.gif").n_frames == 24


@pytest.mark.usefixtures("_checked_once")
@pytest.mark.parametrize(
    ("name", "frames", "height"),
    [("portrait_rotated.mp4", 12, 256), ("one_frame.mp4", 1, 171), ("truncated_midway.mp4", 7, 171)],
)
def test_demo_on_a_clip(name, frames, height):
    pytest.importorskip("av")
    result = statm("demo", VIDEOS / name, "--steps", 3, "--slots", 3, "--out", "[bold]out.gif")
    assert result.exit_code == 0, result.output
    assert "Wrote [bold]out.gif" in result.stdout
    assert ("cut short" in result.stderr) == name.startswith("truncated")
    animation = Image.open("[bold]out.gif")
    assert (animation.n_frames, animation.height) == (frames, height)

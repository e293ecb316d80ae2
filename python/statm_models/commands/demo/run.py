"""The demo from start to end."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from statm_kernels import diagnostics
from statm_models.commands.demo.animation import write_animation
from statm_models.commands.demo.clip import segment_clip
from statm_models.commands.demo.scenes import score_scenes
from statm_models.commands.load import load_kind
from statm_models.commands.overrides import Overrides
from statm_models.commands.train import train
from statm_models.data.sources import SHAPES
from statm_models.data.video import iter_frames
from statm_models.families.savi.model import SAVi
from statm_models.util.devices import device_named, inference


def run_demo(clip: Path | None, out: Path, overrides: Overrides, say: Callable[[str], None]) -> int:
    """Check the kernels, train a tiny STATM-SAVi on `clip` or on built-in scenes, and write the GIF `out`.

    Args:
        say: is given each piece of the report as soon as it is known.

    Returns:
        The exit code: 1 if the kernels fail their check, 128 plus the signal if training was stopped, and otherwise 0.
    """
    if clip is not None:
        next(iter_frames(clip))  # it has to be one video, where training would take a folder of many
    device = device_named(None)
    report = diagnostics.check(device=device.type)
    say("\n".join(report.lines()))
    if not report.passed:
        return 1

    started = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="statm-demo-") as folder:
        run = train("statm_savi_tiny", clip or SHAPES, folder, overrides=overrides)
        if run.stop_signal:
            return 128 + run.stop_signal
        model = load_kind(run.checkpoint, SAVi).to(device)
    say(f"Trained for {run.steps:,} steps in {time.perf_counter() - started:.0f} s on {device.type}")

    with inference(device, "float32"):
        result = score_scenes(model, device) if clip is None else segment_clip(model, clip)
    say(result.summary)
    write_animation(out, result.video, result.labels, result.seconds_per_frame)
    say(f"Wrote {out}")
    return 0

"""`statm demo`."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from statm_models.cli.options import given


def demo(
    clip: Annotated[
        Path | None, typer.Argument(help="A video, or a folder of frames, to fit in place of the built-in scenes.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The GIF to write.")] = Path("statm-demo.gif"),
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps.", show_default="1,800")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="For the weights and the training data.")] = 0,
    slots: Annotated[int | None, typer.Option(min=2, max=16, help="Slots for CLIP.", show_default="10")] = None,
) -> None:
    """Check the kernels, train a tiny STATM-SAVi, and write an animation of video beside masks."""
    if slots is not None and clip is None:
        raise ValueError("--slots is for a CLIP; the built-in scenes have one slot per box")
    _check_output(out, clip)

    from statm_kernels import diagnostics
    from statm_models.commands.demo.animation import write_animation
    from statm_models.commands.demo.clip import segment_clip
    from statm_models.commands.demo.scenes import score_scenes
    from statm_models.commands.load import load
    from statm_models.commands.train import train
    from statm_models.data.sources import SHAPES
    from statm_models.data.video import iter_frames
    from statm_models.util.devices import device_named, inference

    if clip is not None:
        next(iter_frames(clip))  # it has to be one video, where training would take a folder of many
    device = device_named(None)
    report = diagnostics.check(device=device.type)
    print(*report.lines(), sep="\n", flush=True)
    if not report.passed:
        raise typer.Exit(1)

    started = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="statm-demo-") as folder:
        run = train("statm_savi_tiny", clip or SHAPES, folder, **given(seed=seed, steps=steps, slots=slots))
        if run.stop_signal:
            raise typer.Exit(128 + run.stop_signal)
        model = load(run.checkpoint).to(device)
    print(f"Trained for {run.steps:,} steps in {time.perf_counter() - started:.0f} s on {device.type}")
    with inference(device, "float32"):
        result = score_scenes(model, device) if clip is None else segment_clip(model, clip)
    print(result.summary)
    write_animation(out, result.video, result.labels, result.seconds_per_frame)
    print(f"Wrote {out}")


def _check_output(out: Path, clip: Path | None) -> None:
    """Fail now, and not after training, leaving any file that is there as it is."""
    if out.suffix.lower() != ".gif":
        raise ValueError(f"{out}: --out must end in .gif")
    if clip is not None and clip.exists():
        if out.exists() and out.samefile(clip):
            raise ValueError(f"{out}: is the clip itself; choose another --out")
        if clip.is_dir() and out.parent.exists() and out.parent.samefile(clip):
            raise ValueError(f"{out}: would be among the clip's frames; choose an --out in another folder")
    existed = out.exists() or out.is_symlink()
    out.open("ab").close()
    if not existed:
        out.unlink()

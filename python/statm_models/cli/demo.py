"""`statm demo`."""

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track


def demo(
    clip: Annotated[
        Path | None, typer.Argument(help="A video, or a folder of frames, to fit in place of the built-in scenes.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The GIF to write.")] = Path("statm-demo.gif"),
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps.", show_default="about 90 s' worth")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="For the weights and the training data.")] = 0,
    slots: Annotated[int | None, typer.Option(min=2, max=16, help="Slots for CLIP.", show_default="10")] = None,
) -> None:
    """Check the kernels, train a tiny STATM-SAVi, and write an animation of video beside masks."""
    if slots is not None and clip is None:
        raise ValueError("--slots is for a CLIP; the built-in scenes have one slot per box")
    _check_output(out, clip)

    import torch

    from statm_kernels import diagnostics
    from statm_models.demo.animation import write_animation
    from statm_models.demo.clip_task import ClipTask
    from statm_models.demo.scenes_task import ScenesTask
    from statm_models.demo.train import train

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    task = ScenesTask(device) if clip is None else ClipTask(clip, slots or 10, device)
    with torch.random.fork_rng(devices=[]):  # training draws only on the CPU
        report = diagnostics.check(device=device)
    print(*report.lines(), sep="\n")
    if not report.passed:
        raise typer.Exit(1)

    steps = steps or task.steps
    print(f"Training statm_savi_tiny on {task.description}", flush=True)
    started = time.perf_counter()
    for _ in track(train(task.model, task.loss, steps), "Training", total=steps, console=Console(stderr=True)):
        pass
    print(f"Trained for {steps:,} steps in {time.perf_counter() - started:.0f} s on {device}")
    result = task.evaluate()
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

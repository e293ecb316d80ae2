"""Times a training step of SlotContrast at its MOVi-C settings against the authors' code, on the CPU in float32.

    python -m bench.slotcontrast CLONE

Ours is the trainer's step, and a cached one includes looking its clips up and reading their features from disk. Peak
memory is that of the tensors which a step allocates, so it leaves out the weights and Adam's state on both sides.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench.slotcontrast_authors import AuthorsTrainer
from statm_kernels.diagnostics.machine import environment, peak_bytes
from statm_models.backbone.feature_cache import FeatureCache
from statm_models.commands.load import load_model
from statm_models.families.slotcontrast.clips import Clips
from statm_models.families.slotcontrast.config import SlotContrastSettings
from statm_models.families.slotcontrast.model import SlotContrast
from statm_models.families.slotcontrast.task import SlotContrastTask
from statm_models.training.task import Examples, TaskContext

CPU = torch.device("cpu")


class _GivenClips(Examples[dict[str, Tensor]]):
    """Clips in memory, since neither side's time includes decoding videos."""

    description = fingerprint = "random clips"

    def __init__(self, video: Tensor) -> None:
        self._video = video

    def __len__(self) -> int:
        return len(self._video)

    def example(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        return {"video": self._video[index], "counted": torch.ones(self._video.shape[1], dtype=torch.bool)}


def our_step(model: SlotContrast, video: Tensor, cache: Path | None) -> Callable[[], Tensor]:
    """One update on `video`. With a `cache` folder, every call after the first reads the features from there."""
    settings = SlotContrastSettings(batch_size=len(video), flip=0)
    if cache is None:
        settings = replace(settings, feature_cache_gb=0)
    task = SlotContrastTask(
        model, settings, TaskContext("slotcontrast", "builtin:shapes", cache or Path(), CPU, load_model)
    )
    clips = Clips(
        _GivenClips(video), flip=0, cache=None if cache is None else FeatureCache(cache / "features", "bench")
    )
    optimizer = task.optimizer()
    optimizer.param_groups[0]["lr"] = 0.0  # as at the start of the authors' warm-up
    rng = np.random.default_rng(0)

    def step() -> Tensor:
        batch = clips.collate([clips.example(index, rng) for index in range(len(clips))])
        loss, _ = task.loss(batch, step=0)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def main() -> None:
    """Print each side's first loss, median time and peak memory."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path, help="a clone of martius-lab/slotcontrast")
    parser.add_argument("--clips", type=int, default=2, help="of 4 frames, in a batch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for one thread on a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    torch.manual_seed(0)
    video = torch.rand(arguments.clips, 4, 3, 336, 336)
    authors = AuthorsTrainer(arguments.clone)
    with tempfile.TemporaryDirectory() as cache:
        steps = {
            "authors' code": lambda: authors.step(video),
            "ours, uncached": our_step(authors.as_ours(), video, None),
            "ours, cached": our_step(authors.as_ours(), video, Path(cache)),
        }
        losses = {name: step().item() for name, step in steps.items()}
        samples: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(arguments.rounds):
            for name, step in steps.items():
                start = clock()
                step()
                samples[name].append(clock() - start)
        peaks = {name: peak_bytes(step, CPU) for name, step in steps.items()}

    seconds = {name: statistics.median(times) for name, times in samples.items()}
    print(environment(CPU))
    print(f"\n| {arguments.clips} clips | First loss | Seconds | Speed-up | Peak MB | Share of theirs |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in steps:
        speed_up = seconds["authors' code"] / seconds[name]
        share = peaks[name] / peaks["authors' code"]
        cells = f"{losses[name]:.5f} | {seconds[name]:.2f} | {speed_up:.2f}x | {peaks[name] / 1e6:,.0f} | {share:.2f}"
        print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()

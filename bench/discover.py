"""Scores `statm discover` on DAVIS beside k-means, or times it on a video."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from statm_models.data.inputs_to_segment import NamedVideo, videos_to_segment
from statm_models.families.discovery.clustering import kmeans
from statm_models.families.discovery.config import DiscoveryConfig
from statm_models.families.discovery.edges import labels_along_edges
from statm_models.families.discovery.model import TEMPERATURE, Discovery
from statm_models.families.discovery.passes import fit_to_video, frames_with_features
from statm_models.metrics.overlaps import VOID
from statm_models.metrics.video_scores import VideoScorer
from statm_models.tracking.streaming import enlarged_labels
from statm_models.util.devices import device_named, inference


def score_video(model: Discovery, video: NamedVideo) -> dict[str, float]:
    """Each method's mBO over all of the video's pixels. They share the features, and the frames to fit on."""
    assert video.annotated is not None
    sample = fit_to_video(model, video)
    centres = kmeans(torch.stack(list(sample.features.values())).flatten(0, 2), model.config.slots)
    scorers: dict[str, VideoScorer] = defaultdict(VideoScorer)
    state = None
    for index, (frame, features) in enumerate(frames_with_features(model, video, sample)):
        output = model.step(frame.pixels, features, state)
        state = output.state
        true = video.annotated.labels(index)
        if true is None:
            continue
        clusters = (features @ centres.T / TEMPERATURE).softmax(dim=2).movedim(2, 0)
        methods: dict[str, Tensor] = {
            "discover": output.labels,
            "without memory": model.step(frame.pixels, features, None).labels,
            "k-means, our edges": labels_along_edges(clusters, frame.pixels),
            "k-means, bilinear": enlarged_labels(clusters, *frame.pixels.shape[1:]),
        }
        for name, labels in methods.items():
            scorers[name].add(true, labels.cpu(), true != VOID)
    return {name: scorer.scores().mbo for name, scorer in scorers.items()}


def print_scores(data: Path, split: str | None, config: DiscoveryConfig, device: torch.device) -> None:
    """A Markdown table, with a row for each video and one for their mean."""
    rows: list[dict[str, float]] = []
    with inference(device, "float32"):
        model = Discovery(config).to(device).eval()
        for video in videos_to_segment(data, split).videos:
            scores = score_video(model, video)
            if not rows:
                _print_row("Video", *scores)
                _print_row(*["---"] * (1 + len(scores)))
            _print_row(video.name, *(f"{score:.3f}" for score in scores.values()))
            rows.append(scores)
    _print_row("Mean", *(f"{statistics.fmean(row[name] for row in rows):.3f}" for name in rows[0]))


def print_time(video: Path, config: DiscoveryConfig, device: torch.device) -> None:
    """The whole command in a new process, as a user waits for it."""
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--slots={config.slots}", f"--backbone={config.backbone}", f"--device={device}"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "statm_models", "discover", video, f"--out={folder}/out", *options], check=True
        )
        print(f"{time.perf_counter() - start:.1f} s")


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments: list[str] | None = None) -> None:
    """Parse the command line, and score or time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data set in DAVIS's layout; with --time, a video")
    parser.add_argument("--time", action="store_true", help="time the command, and score nothing")
    parser.add_argument("--split", help="by default the validation split")
    parser.add_argument("--slots", type=int, default=DiscoveryConfig.slots)
    parser.add_argument("--backbone", default=DiscoveryConfig.backbone)
    parser.add_argument("--device")
    options = parser.parse_args(arguments)
    config = DiscoveryConfig(slots=options.slots, backbone=options.backbone)
    if options.time:
        print_time(options.data, config, device_named(options.device))
    else:
        print_scores(options.data, options.split, config, device_named(options.device))


if __name__ == "__main__":
    main()

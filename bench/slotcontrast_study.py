"""Trains a small SlotContrast on DAVIS's training videos with each predictor, and scores it beside k-means.

    python -m bench.slotcontrast_study DAVIS OUT

The runs go under OUT, where the same command resumes them. It prints the table of docs/slotcontrast.md.
"""

import argparse
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_models import load, mbo, train
from statm_models.backbone.frozen import Backbone
from statm_models.data.annotated.splits import annotated_split
from statm_models.data.annotated.video import AnnotatedVideo
from statm_models.data.labels import VOID
from statm_models.data.video import model_frames

SIZE = 168
SLOTS = 7
SEEDS = (0, 1, 2)
PREDICTORS = ("statm", "transformer", "none")
# Sized for two cores. Mirroring would double the backbone's share of the time.
RECIPE: dict[str, Any] = {
    "size": SIZE,
    "slots": SLOTS,
    "projection_dim": 128,
    "decoder_dims": [128, 128],
    "batch_size": 8,
    "steps": 400,
    "learning_rate": 2e-3,
    "flip": 0,
}
K_MEANS_ROUNDS = 20


class Video(NamedTuple):
    """All that scoring needs of a video."""

    features: Tensor  # [T, P, F]
    labels: Tensor  # [T, SIZE, SIZE]


def prepared(video: AnnotatedVideo, backbone: Backbone) -> Video:
    """With frames and labels squeezed to the model's size."""
    features = [backbone(model_frames(frame.pixels[None], SIZE, "bicubic")) for frame in video.iter_frames()]
    labels = [video.labels(frame) for frame in range(len(video.frames))]
    masks = torch.stack([mask for mask in labels if mask is not None])
    if len(masks) != len(labels):
        raise ValueError(f"{video.name}: this study needs a mask for every frame")
    return Video(torch.cat(features), functional.interpolate(masks[None], SIZE, mode="nearest-exact")[0])


def score(masks: Tensor, video: Video) -> float:
    """The video mBO of soft masks [T, N, rows, columns], enlarged bilinearly."""
    predicted = functional.interpolate(masks, SIZE, mode="bilinear").max(dim=1).indices
    return float(mbo(video.labels[None], predicted[None], video.labels[None] != VOID)[0])


def k_means(features: Tensor, seed: int) -> Tensor:
    """Spherical k-means over a whole video. Gives each patch's cosine with each centre, [T, SLOTS, rows, columns]."""
    points = functional.normalize(features.flatten(0, 1), dim=1)
    centres = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))[:SLOTS]]
    for _ in range(K_MEANS_ROUNDS):
        members = functional.one_hot((points @ centres.T).argmax(dim=1), SLOTS).float()
        centres = functional.normalize(members.T @ points, dim=1)
    side = math.isqrt(features.shape[1])
    return (points @ centres.T).view(len(features), side, side, SLOTS).movedim(3, 1)


def fixed_grid(frames: int) -> Tensor:
    """Masks of 2 x 4 cells, which look at no pixel."""
    return functional.interpolate(torch.eye(8).view(1, 8, 2, 4), SIZE).expand(frames, -1, -1, -1)


@torch.no_grad()
def model_scores(checkpoint: Path, videos: Iterable[Video]) -> dict[str, float]:
    """The mean mBO of the decoder's masks, and of slot attention's. Each video is tracked whole."""
    model = load(checkpoint)
    scores = defaultdict(list)
    for video in videos:
        tracks = model.track_features(video.features[None], return_attention=True)
        scores["decoder"].append(score(model.native_masks(tracks)[0], video))
        scores["attention"].append(score(tracks.attention[0], video))
    return {masks: statistics.mean(values) for masks, values in scores.items()}


def summary(by_seed: list[float]) -> str:
    """The mean and its standard error, and then each seed's score."""
    error = statistics.stdev(by_seed) / math.sqrt(len(by_seed))
    return f"{statistics.mean(by_seed):.3f} ± {error:.3f} | {', '.join(f'{value:.3f}' for value in by_seed)}"


def main() -> None:
    """Train what is missing, and print every score."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("davis", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", default="val", help="the videos to score; choose settings on train")
    arguments = parser.parse_args()

    backbone = Backbone()
    videos = [prepared(video, backbone) for video in annotated_split(arguments.davis, arguments.split).videos]
    rows = defaultdict(list)
    for seed in SEEDS:
        rows["k-means"].append(statistics.mean(score(k_means(each.features, seed), each) for each in videos))
        for predictor in PREDICTORS:
            folder = arguments.out / f"{predictor}-{seed}"
            overrides = RECIPE | {"predictor": predictor, "seed": seed}
            run = train("slotcontrast", arguments.davis, folder, cache=arguments.out / "cache", overrides=overrides)
            if run.stop_signal:
                raise SystemExit("stopped; the same command resumes the study")
            for masks, value in model_scores(run.checkpoint, videos).items():
                rows[f"{predictor}, {masks}"].append(value)
            (arguments.out / f"scores-{arguments.split}.json").write_text(json.dumps(rows, indent=1))

    print("| Masks | mBO | By seed |\n| --- | --- | --- |")
    for name, by_seed in rows.items():
        print(f"| {name} | {summary(by_seed)} |")
    grid = statistics.mean(score(fixed_grid(len(each.labels)), each) for each in videos)
    print(f"| a fixed grid | {grid:.3f} | |")


if __name__ == "__main__":
    main()

"""An ablation of three variants and two seeds, without editing the package.

    python examples/ablation.py --out runs/ablation --steps 600

Run it again to resume, or with more steps to lengthen every run. `statm eval runs/ablation/* --data builtin:shapes`
prints the same table.
"""

import argparse
from pathlib import Path

import statm_models

DATA = "builtin:shapes"
VARIANTS: dict[str, dict[str, object]] = {
    "memory": {},
    "short-memory": {"capacity": 2},
    "no-memory": {"fusion": "none"},
}
SEEDS = (0, 1)


def main() -> None:
    """Train every variant with every seed, and print the means over seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--size", type=int, default=32, help="the side of a frame")
    parser.add_argument("--frames", type=int, default=24, help="of each scene, to score")
    arguments = parser.parse_args()

    folders = []
    for name, changes in VARIANTS.items():
        for seed in SEEDS:
            run = statm_models.train(
                "statm_savi_tiny",
                DATA,
                arguments.out / f"{name}-{seed}",
                logger="csv",
                overrides={"steps": arguments.steps, "size": arguments.size, "seed": seed, **changes},
            )
            if run.stop_signal:
                raise SystemExit(128 + run.stop_signal)
            folders.append(run.folder)

    scores = statm_models.evaluate(folders, DATA, frames=arguments.frames)
    for label, variant in scores["variants"].items():
        print(f"{label:32} FG-ARI {variant['fg_ari']:.3f} +- {variant['standard_error']['fg_ari']:.3f}")


if __name__ == "__main__":
    main()

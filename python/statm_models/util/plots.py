"""Scores by step, as a picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from statm_models.util.files import atomic


def plot_by_step(curves: Sequence[Mapping[str, Sequence[float | None]]], path: Path) -> None:
    """A panel for each score, with a line for each checkpoint."""
    rows = -(-len(curves[0]) // 4)
    figure = Figure(figsize=(13, 2.8 * rows), layout="constrained")
    for number, name in enumerate(curves[0], 1):
        axes = figure.add_subplot(rows, 4, number, title=name, xlabel="step")
        for each in curves:
            axes.plot(range(1, len(each[name]) + 1), [float("nan") if x is None else x for x in each[name]])
        axes.grid(alpha=0.3)
    with atomic(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)

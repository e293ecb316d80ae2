"""Scores by step, as a picture."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from statm_models.util.files import atomic

_COLUMNS = 4


def plot_by_step(curves: Sequence[Mapping[str, Sequence[float | None]]], path: Path) -> None:
    """Save a picture with a panel for each score, and in it a line for each checkpoint.

    Args:
        curves: for each checkpoint, each score's values by step. None leaves a gap.
        path: its suffix chooses the format.
    """
    rows = math.ceil(len(curves[0]) / _COLUMNS)
    figure = Figure(figsize=(13, 2.8 * rows), layout="constrained")
    for number, name in enumerate(curves[0], 1):
        axes = figure.add_subplot(rows, _COLUMNS, number, title=name, xlabel="step")
        for scores in curves:
            values = [math.nan if value is None else value for value in scores[name]]
            axes.plot(range(1, len(values) + 1), values)
        axes.grid(alpha=0.3)
    with atomic(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)

"""Writes a suite's tables and its plot beside its results."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from statm_kernels.diagnostics.bench import tables
from statm_kernels.diagnostics.bench.formats import as_csv, as_latex, as_markdown, markdown_text
from statm_kernels.diagnostics.bench.rows import Row


def write(rows: list[Row], groups: Sequence[str], results: Path) -> str:
    """Write Markdown, CSV, LaTeX and, if matplotlib is installed, a plot. Returns the summary.

    Args:
        groups: the keys of a case by which results are averaged.
        results: the file of the rows, whose name the others take.
    """
    measured = [row for row in rows if "error" not in row]
    failures = [markdown_text(f"Failed: {row['case']}: {row['error']}") for row in rows if "error" in row]
    summary = [f"# {results.stem}", *failures]
    details = []
    if measured:
        conditions = _conditions(measured[0])
        summary += [markdown_text(conditions), "Geometric means, with the worst case in brackets."]
        summary += [as_markdown(tables.summary(measured, groups))]
        details = [as_markdown(tables.details(measured))]
        _write(results, ".csv", as_csv(tables.records(measured)))
        _write(results, ".tex", as_latex(tables.for_a_paper(measured), f"{results.stem}. {conditions}"))
        if importlib.util.find_spec("matplotlib") is not None:
            _plot(measured, groups, results.with_suffix(".png"))
    _write(results, ".md", "\n\n".join(summary + details) + "\n")
    return "\n\n".join(summary)


def _conditions(row: Row) -> str:
    machine = ", ".join(f"{key} {value}" for key, value in row["machine"].items())
    rivals = "is" if row["compiled"] else "was not"
    return (
        f"{machine}. Copy bandwidth {row['copy_bytes_per_second'] / 1e9:,.0f} GB/s. "
        f"torch.compile {rivals} among the rivals."
    )


def _write(results: Path, suffix: str, text: str) -> None:
    results.with_suffix(suffix).write_text(text, encoding="utf-8")


def _plot(rows: list[Row], groups: Sequence[str], path: Path) -> None:
    """Save a scatter plot of speed-up against size to `path`, with a panel for each mode."""
    from matplotlib.figure import Figure

    modes = list(rows[0]["microseconds"])
    figure = Figure(figsize=(1 + 4.5 * len(modes), 3.6), layout="constrained")
    (panels,) = figure.subplots(1, len(modes), sharey=True, squeeze=False)
    for axes, mode in zip(panels, modes, strict=True):
        for label, members in tables.grouped(rows, groups).items():
            sizes = [row["necessary_bytes"] / 1e6 for row in members]
            axes.scatter(sizes, [tables.speedup(row, mode) for row in members], s=14, label=label)
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(xscale="log", xlabel="necessary megabytes", title=mode)
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="speed-up over the best rival", ylim=(0, None))
    figure.axes[0].legend(fontsize="x-small")
    figure.suptitle(f"{path.stem} on {rows[0]['machine']['device']}", parse_math=False)
    figure.savefig(path, dpi=110)

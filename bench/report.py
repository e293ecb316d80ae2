"""Turns result rows into Markdown tables and a plot."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from matplotlib.figure import Figure

from bench.rows import Row

TableLine = dict[str, object]  # cells, by the heading of their column


class Rival(NamedTuple):
    """A form other than ours, and its time."""

    name: str
    microseconds: float


def best_rival(row: Row, mode: str, shown: bool = False) -> Rival:
    """The fastest rival or, with `shown`, the fastest version of the form that is only shown beside them."""
    rivals = [
        Rival(name, microseconds)
        for name, microseconds in row["microseconds"][mode].items()
        if name != "ours" and _is_shown(row, name) == shown
    ]
    return min(rivals, key=lambda rival: rival.microseconds)


def _is_shown(row: Row, name: str) -> bool:
    return name.removeprefix("compiled ") == row["shown"]


def speedup(row: Row, mode: str, shown: bool = False) -> float:
    """The time of `best_rival` over ours."""
    return best_rival(row, mode, shown).microseconds / row["microseconds"][mode]["ours"]


def memory_share(row: Row) -> float:
    """Our peak memory over that of the shown form or, if there is none, of the leanest rival."""
    peaks = row["peak_bytes"]
    others = [name for name in peaks if name != "ours" and _is_shown(row, name) == bool(row["shown"])]
    return peaks["ours"] / min(peaks[name] for name in others)


def _per_second(row: Row, amount: float) -> float:
    """By our best time, which leaves the host's time out where graphs were timed."""
    microseconds = min(times["ours"] for times in row["microseconds"].values())
    return amount / microseconds * 1e6


def copy_share(row: Row) -> float:
    """The bandwidth that we reach on the necessary bytes, over that of a plain copy."""
    return _per_second(row, row["necessary_bytes"]) / row["copy_bytes_per_second"]


def _describe(key: str, value: object) -> str:
    """A case's setting as a label: "with backward", "float32" or "batch 32"."""
    if isinstance(value, bool):
        return f"with {key}" if value else f"no {key}"
    return value if isinstance(value, str) else f"{key} {value}"


def _grouped(rows: list[Row], groups: Sequence[str]) -> dict[str, list[Row]]:
    by_label = defaultdict(list)
    for row in rows:
        label = ", ".join(_describe(key, row["case"][key]) for key in groups)
        by_label[label].append(row)
    return dict(sorted(by_label.items()))


def _table(lines: list[TableLine]) -> str:
    headings = list(lines[0])
    cells = (headings, ["---"] * len(headings), *(line.values() for line in lines))
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in cells)


def summary(rows: list[Row], groups: Sequence[str]) -> str:
    """A Markdown table of geometric means and worst cases, for each value of the case keys `groups` and for all."""
    first = rows[0]
    shown_form = first["shown"]
    lines = []
    for label, members in [*_grouped(rows, groups).items(), ("all", rows)]:
        line: TableLine = {"Work": label, "Cases": len(members)}
        for shown in (False, True) if shown_form else (False,):
            against = f"the {shown_form} form" if shown else "the best rival"
            for mode in first["microseconds"]:
                ratios = [speedup(row, mode, shown) for row in members]
                line[f"Over {against}, {mode}"] = f"{geometric_mean(ratios):.2f}x ({min(ratios):.2f}x)"
        if first["cache_bytes"] and first["resident_bytes"]:
            shares = [copy_share(row) for row in members if row["resident_bytes"] > first["cache_bytes"]]
            cell = f"{geometric_mean(shares):.0%} ({min(shares):.0%})" if shares else "-"
            line["Of copy bandwidth, beyond L2"] = cell
        if first["tracks_memory"]:
            shares = [memory_share(row) for row in members]
            whose = f"the {shown_form} form's" if shown_form else "the leanest rival's"
            line[f"Of {whose} peak memory"] = f"{geometric_mean(shares):.0%} ({max(shares):.0%})"
        lines.append(line)
    return _table(lines)


def details(rows: list[Row]) -> str:
    """A Markdown table with a line for each case."""
    lines = []
    for row in rows:
        line: TableLine = dict(row["case"])
        for mode, times in row["microseconds"].items():
            rival = best_rival(row, mode)
            line[f"{mode}: ours, µs"] = f"{times['ours']:,.1f}"
            line[f"{mode}: best rival, µs"] = f"{rival.microseconds:,.1f} ({rival.name})"
            line[f"{mode}: speed-up"] = f"{speedup(row, mode):.2f}"
            if row["shown"]:
                line[f"{mode}: {row['shown']}, µs"] = f"{best_rival(row, mode, shown=True).microseconds:,.1f}"
        bandwidth = _per_second(row, row["necessary_bytes"])
        line["GB/s (of copy)"] = f"{bandwidth / 1e9:,.0f} ({copy_share(row):.0%})"
        if row["flops"]:
            rate = _per_second(row, row["flops"])
            peak_rate = row["matmul_flops_per_second"][row["case"]["dtype"]]
            line["GFLOP/s (of a large matmul)"] = f"{rate / 1e9:,.0f} ({rate / peak_rate:.0%})"
        lines.append(line)
    return _table(lines)


def plot(rows: list[Row], groups: Sequence[str], path: Path) -> None:
    """Save a scatter plot of speed-up against size to `path`, with a panel for each mode."""
    modes = list(rows[0]["microseconds"])
    figure = Figure(figsize=(1 + 4.5 * len(modes), 3.6), layout="constrained")
    (panels,) = figure.subplots(1, len(modes), sharey=True, squeeze=False)
    for axes, mode in zip(panels, modes, strict=True):
        for label, members in _grouped(rows, groups).items():
            sizes = [row["necessary_bytes"] / 1e6 for row in members]
            axes.scatter(sizes, [speedup(row, mode) for row in members], s=14, label=label)
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(xscale="log", xlabel="necessary megabytes", title=mode)
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="speed-up over the best rival", ylim=(0, None))
    figure.axes[0].legend(fontsize="x-small")
    figure.suptitle(f"{path.stem} on {rows[0]['machine']['device']}", parse_math=False)
    figure.savefig(path, dpi=110)


def write(rows: list[Row], groups: Sequence[str], results: Path) -> str:
    """Write the tables and the plot beside the `results` file, and return the summary."""
    measured = [row for row in rows if "error" not in row]
    head = [f"# {results.stem}", *(f"Failed: {row['case']}: {row['error']!r}" for row in rows if "error" in row)]
    tail = []
    if measured:
        machine = ", ".join(f"{key} {value}" for key, value in measured[0]["machine"].items())
        head += [f"{machine}. Copy bandwidth {measured[0]['copy_bytes_per_second'] / 1e9:,.0f} GB/s."]
        head += ["Geometric means, with the worst case in brackets.", summary(measured, groups)]
        tail = [details(measured)]
        plot(measured, groups, results.with_suffix(".png"))
    results.with_suffix(".md").write_text("\n\n".join(head + tail) + "\n", encoding="utf-8")
    return "\n\n".join(head)

"""Turns result rows into Markdown tables and a plot."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from bench.harness import Row


def best_rival(row: Row, mode: str, shown: bool = False) -> tuple[str, float]:
    """The fastest rival or, with `shown`, the fastest version of the form that is only shown."""
    others = [(who, time) for who, time in row["microseconds"][mode].items() if who != "ours"]
    return min((pair for pair in others if _is_shown(row, pair[0]) == shown), key=lambda pair: pair[1])


def _is_shown(row: Row, who: str) -> bool:
    return who.removeprefix("compiled ") == row["shown"]


def speedup(row: Row, mode: str, shown: bool = False) -> float:
    return best_rival(row, mode, shown)[1] / row["microseconds"][mode]["ours"]


def memory_share(row: Row) -> float:
    return row["peak_bytes"]["ours"] / min(
        peak for who, peak in row["peak_bytes"].items() if who != "ours" and _is_shown(row, who) == bool(row["shown"])
    )


def _rate(row: Row, amount: str) -> float:
    """Per second, with host time left out where graphs were timed."""
    return row[amount] / min(times["ours"] for times in row["microseconds"].values()) * 1e6


def copy_share(row: Row) -> float:
    return _rate(row, "necessary_bytes") / row["copy_bytes_per_second"]


def _grouped(rows: list[Row], groups: Sequence[str]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        parts = ((key, row["case"][key]) for key in groups)
        words = [
            (f"with {key}" if value else f"no {key}")
            if isinstance(value, bool)
            else value
            if isinstance(value, str)
            else f"{key} {value}"
            for key, value in parts
        ]
        found[", ".join(words)].append(row)
    return dict(sorted(found.items()))


def _table(lines: list[dict]) -> str:
    cells = (lines[0], ["---"] * len(lines[0]), *(line.values() for line in lines))
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in cells)


def summary(rows: list[Row], groups: Sequence[str]) -> str:
    lines = []
    for label, members in [*_grouped(rows, groups).items(), ("all", rows)]:
        line: dict[str, object] = {"Work": label, "Cases": len(members)}
        for shown, mode in product((False, True) if rows[0]["shown"] else (False,), rows[0]["microseconds"]):
            ratios = [speedup(row, mode, shown) for row in members]
            against = f"the {rows[0]['shown']} form" if shown else "the best rival"
            line[f"Over {against}, {mode}"] = f"{geometric_mean(ratios):.2f}x ({min(ratios):.2f}x)"
        if rows[0]["cache_bytes"] and rows[0]["resident_bytes"]:
            shares = [copy_share(row) for row in members if row["resident_bytes"] > row["cache_bytes"]]
            line["Of copy bandwidth, beyond L2"] = (
                f"{geometric_mean(shares):.0%} ({min(shares):.0%})" if shares else "-"
            )
        if rows[0]["tracks_memory"]:
            shares = [memory_share(row) for row in members]
            whose = f"the {rows[0]['shown']} form's" if rows[0]["shown"] else "the leanest rival's"
            line[f"Of {whose} peak memory"] = f"{geometric_mean(shares):.0%} ({max(shares):.0%})"
        lines.append(line)
    return _table(lines)


def details(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        line = dict(row["case"])
        for mode, times in row["microseconds"].items():
            rival, time = best_rival(row, mode)
            line[f"{mode}: ours, µs"], line[f"{mode}: best rival, µs"] = (
                f"{times['ours']:,.1f}",
                f"{time:,.1f} ({rival})",
            )
            line[f"{mode}: speed-up"] = f"{speedup(row, mode):.2f}"
            if row["shown"]:
                line[f"{mode}: {row['shown']}, µs"] = f"{best_rival(row, mode, shown=True)[1]:,.1f}"
        line["GB/s (of copy)"] = f"{_rate(row, 'necessary_bytes') / 1e9:,.0f} ({copy_share(row):.0%})"
        if row["flops"]:
            rate, peak = _rate(row, "flops"), row["matmul_flops_per_second"][row["case"]["dtype"]]
            line["GFLOP/s (of a large product)"] = f"{rate / 1e9:,.0f} ({rate / peak:.0%})"
        lines.append(line)
    return _table(lines)


def plot(rows: list[Row], groups: Sequence[str], path: Path) -> None:
    modes = list(rows[0]["microseconds"])
    figure = Figure(figsize=(1 + 4.5 * len(modes), 3.6), layout="constrained")
    for axes, mode in zip(figure.subplots(1, len(modes), sharey=True, squeeze=False)[0], modes, strict=True):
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

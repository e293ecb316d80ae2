"""Turns result rows into Markdown tables and a plot."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from bench.harness import Row


def best_rival(row: Row, mode: str) -> tuple[str, float]:
    times = row["microseconds"][mode]
    return min(
        ((who, times[who]) for who in times if who not in ("ours", *row["not_rivals"])), key=lambda pair: pair[1]
    )


def speedup(row: Row, mode: str) -> float:
    return best_rival(row, mode)[1] / row["microseconds"][mode]["ours"]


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
            (f"with {key}" if value else f"no {key}") if isinstance(value, bool) else str(value) for key, value in parts
        ]
        found[", ".join(words)].append(row)
    return dict(sorted(found.items()))


def _table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in (header, ["---"] * len(header), *lines))


def summary(rows: list[Row], groups: Sequence[str]) -> str:
    modes = list(rows[0]["microseconds"])
    lines = []
    for label, members in [*_grouped(rows, groups).items(), ("all", rows)]:
        ratios = [[speedup(row, mode) for row in members] for mode in modes]
        shares = [
            copy_share(row) for row in members if row["cache_bytes"] and row["resident_bytes"] > row["cache_bytes"]
        ]
        beyond = f"{geometric_mean(shares):.0%} ({min(shares):.0%})" if shares else "-"
        lines.append(
            [label, len(members), *(f"{geometric_mean(each):.2f}x ({min(each):.2f}x)" for each in ratios), beyond]
        )
    return _table(["Work", "Cases", *(f"Speed-up, {mode}" for mode in modes), "Of copy bandwidth, beyond L2"], lines)


def details(rows: list[Row]) -> str:
    modes = list(rows[0]["microseconds"])
    header = list(rows[0]["case"])
    for mode in modes:
        header += [f"{mode}: ours, µs", "best rival, µs", "speed-up", *(f"{who}, µs" for who in rows[0]["not_rivals"])]
    lines = []
    for row in rows:
        line = list(row["case"].values())
        for mode in modes:
            times, (rival, time) = row["microseconds"][mode], best_rival(row, mode)
            line += [f"{times['ours']:,.1f}", f"{time:,.1f} ({rival})", f"{speedup(row, mode):.2f}"]
            line += [f"{times[who]:,.1f}" for who in row["not_rivals"]]
        flops = f"{_rate(row, 'flops') / 1e9:,.0f}" if row["flops"] else "-"
        lines.append([*line, f"{_rate(row, 'necessary_bytes') / 1e9:,.0f} ({copy_share(row):.0%})", flops])
    return _table([*header, "GB/s (of copy)", "GFLOP/s"], lines)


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

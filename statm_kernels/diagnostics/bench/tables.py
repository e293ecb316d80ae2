"""Turns result rows into the lines of tables."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from statm_kernels.diagnostics.bench.formats import TableLine
from statm_kernels.diagnostics.bench.rows import Row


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
    return max(peaks["ours"], 1) / max(min(peaks[name] for name in others), 1)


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


def grouped(rows: list[Row], groups: Sequence[str]) -> dict[str, list[Row]]:
    """The rows, by a label for their values of the case keys `groups`."""
    by_label = defaultdict(list)
    for row in rows:
        label = ", ".join(_describe(key, row["case"][key]) for key in groups)
        by_label[label].append(row)
    return dict(sorted(by_label.items()))


def summary(rows: list[Row], groups: Sequence[str]) -> list[TableLine]:
    """Geometric means and worst cases, for each value of the case keys `groups` and for all."""
    first = rows[0]
    shown_form = first["shown"]
    lines: list[TableLine] = []
    by_label = grouped(rows, groups)
    for label, members in (by_label | {"all": rows} if len(by_label) > 1 else by_label).items():
        line: dict[str, object] = {"Work": label, "Cases": len(members)}
        for shown in (False, True) if shown_form else (False,):
            against = f"the {shown_form} form" if shown else "the best rival"
            for mode in first["microseconds"]:
                ratios = [speedup(row, mode, shown) for row in members]
                line[f"Over {against}, {mode}"] = f"{geometric_mean(ratios):.2f}x ({min(ratios):.2f}x)"
        if first["cache_bytes"] and first["resident_bytes"]:
            shares = [copy_share(row) for row in members if row["resident_bytes"] > first["cache_bytes"]]
            cell = f"{geometric_mean(shares):.0%} ({min(shares):.0%})" if shares else "-"
            line["Of copy bandwidth, beyond the cache"] = cell
        if all("peak_bytes" in row for row in rows):
            shares = [memory_share(row) for row in members]
            whose = f"the {shown_form} form's" if shown_form else "the leanest rival's"
            line[f"Of {whose} peak memory"] = f"{geometric_mean(shares):.0%} ({max(shares):.0%})"
        lines.append(line)
    return lines


def details(rows: list[Row]) -> list[TableLine]:
    """A line for each case."""
    lines: list[TableLine] = []
    for row in rows:
        line: dict[str, object] = dict(row["case"])
        for mode, times in row["microseconds"].items():
            rival = best_rival(row, mode)
            line[f"{mode}: ours, µs"] = f"{times['ours']:,.1f}"
            line[f"{mode}: best rival, µs"] = f"{rival.microseconds:,.1f} ({rival.name})"
            line[f"{mode}: speed-up"] = f"{speedup(row, mode):.2f}"
            if row["shown"]:
                line[f"{mode}: {row['shown']}, µs"] = f"{best_rival(row, mode, shown=True).microseconds:,.1f}"
        if "peak_bytes" in row:
            line["peak MB (best rival's)"] = f"{_peak_megabytes(row, 'ours'):,.2f} ({_rival_megabytes(row):,.2f})"
        bandwidth = _per_second(row, row["necessary_bytes"])
        line["GB/s (of copy)"] = f"{bandwidth / 1e9:,.0f} ({copy_share(row):.0%})"
        if row["flops"]:
            rate = _per_second(row, row["flops"])
            peak_rate = row["matmul_flops_per_second"][row["case"]["dtype"]]
            line["GFLOP/s (of a large matmul)"] = f"{rate / 1e9:,.0f} ({rate / peak_rate:.0%})"
        lines.append(line)
    return lines


def _peak_megabytes(row: Row, form: str) -> float:
    return row["peak_bytes"][form] / 1e6


def _rival_megabytes(row: Row) -> float:
    return _peak_megabytes(row, best_rival(row, "eager").name)


def for_a_paper(rows: list[Row]) -> list[TableLine]:
    """A line for each case, in few enough columns for a page."""
    lines: list[TableLine] = []
    for row in rows:
        line: dict[str, object] = {key: value for key, value in row["case"].items() if _tells_apart(key, rows)}
        for mode, times in row["microseconds"].items():
            line[f"{mode}, µs"] = f"{times['ours']:,.1f}"
            line[f"{mode}, speed-up"] = f"{speedup(row, mode):.2f}"
        if "peak_bytes" in row:
            line["MB"] = f"{_peak_megabytes(row, 'ours'):,.2f}"
            line["rival's MB"] = f"{_rival_megabytes(row):,.2f}"
        lines.append(line)
    return lines


def _tells_apart(key: str, rows: list[Row]) -> bool:
    """False for an option that is off in every case."""
    return any(row["case"].get(key, False) is not False for row in rows)


def records(rows: list[Row]) -> list[TableLine]:
    """Plain numbers for each case, mode and form, with the machine and its versions."""
    return [
        {
            **row["case"],
            "mode": mode,
            "form": form,
            "microseconds": microseconds,
            "speedup_of_ours": round(microseconds / times["ours"], 3),
            "peak_bytes": row.get("peak_bytes", {}).get(form, ""),
            **row["machine"],
            "date": row["date"],
        }
        for row in rows
        for mode, times in row["microseconds"].items()
        for form, microseconds in times.items()
    ]

"""A table as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

TableLine = Mapping[str, object]  # cells, by the heading of their column

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "µ": r"$\mu$",
    "\n": " ",
}


def _cells(lines: Sequence[TableLine]) -> list[list[str]]:
    """The headings, and then each line's cells. A line may lack a column."""
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    return [headings, *([str(line.get(heading, "")) for heading in headings] for line in lines)]


def as_csv(lines: Sequence[TableLine]) -> str:
    """With a line of headings."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(_cells(lines))
    return text.getvalue()


def as_markdown(lines: Sequence[TableLine]) -> str:
    """With its columns aligned, so that it also reads well in a terminal."""
    headings, *body = ([markdown_text(cell) for cell in row] for row in _cells(lines))
    widths = [max(3, *map(len, column)) for column in zip(headings, *body, strict=True)]
    rows = (headings, ["-" * width for width in widths], *body)
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def markdown_text(text: str) -> str:
    """`text` on one line, without the power to end a cell or to start a link or a tag."""
    return re.sub(r"([\\|<\[`*])", r"\\\1", " ".join(text.splitlines()))


def as_latex(lines: Sequence[TableLine], caption: str) -> str:
    """A `table` environment that needs no package."""
    headings, *body = (" & ".join(map(_latex_text, row)) + r" \\" for row in _cells(lines))
    columns = len(_cells(lines)[0])
    parts = [
        r"\begin{table}",
        r"\centering\scriptsize",
        rf"\caption{{{_latex_text(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}",
        *(r"\hline", headings, r"\hline", *body, r"\hline"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(parts) + "\n"


def _latex_text(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))

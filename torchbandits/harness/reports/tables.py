"""Rows of figures as Markdown, LaTeX and CSV. A column that no row fills is left out."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from torchbandits.harness.escape import for_csv, for_latex
from torchbandits.harness.jobs.records import FORMAT

Row = dict[str, Any]
Columns = dict[str, str]  # each column's heading, and the template of its cells

NAME_COLUMNS = ("problem", "policy")


def markdown_table(columns: Columns, rows: Sequence[Row], escape: Callable[[str], str]) -> str:
    padded = []
    for heading, cells in _cells(columns, rows).items():
        cells = list(map(escape, cells))
        width = max(map(len, [heading, *cells]))
        padded.append([text.ljust(width) for text in (heading, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def latex_table(columns: Columns, rows: Sequence[Row]) -> str:
    """A `tabular` to `\\input`. A rule sets each problem apart, and its name stands once."""
    cells, lines, last = _cells(columns, rows), [], None
    for row, texts in zip(rows, zip(*cells.values(), strict=True), strict=True):
        line = {name: _latex_cell(name, text) for name, text in zip(cells, texts, strict=True)}
        if row.get("problem", "") != last:
            lines.append(r"\midrule")
        elif "problem" in line:
            line["problem"] = ""
        last = row.get("problem", "")
        lines.append(" & ".join(line.values()) + r" \\")
    alignment = "".join("l" if heading in NAME_COLUMNS else "r" for heading in cells)
    headings = " & ".join(for_latex(heading[0].upper() + heading[1:]) for heading in cells)
    top = [
        rf"% format {FORMAT}; needs \usepackage{{booktabs}}",
        rf"\begin{{tabular}}{{{alignment}}}",
    ]
    body = [r"\toprule", rf"{headings} \\", *lines, r"\bottomrule"]
    return "\n".join([*top, *body, r"\end{tabular}", ""])


def csv_table(names: Sequence[str], rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, names)
    writer.writeheader()
    for row in rows:
        texts = {key: for_csv(value) for key, value in row.items() if isinstance(value, str)}
        writer.writerow(row | texts | {"format": FORMAT})
    return text.getvalue()


def _cells(columns: Columns, rows: Sequence[Row]) -> dict[str, list[str]]:
    cells = {name: [_fill(template, row) for row in rows] for name, template in columns.items()}
    return {name: column for name, column in cells.items() if any(column)}


def _fill(template: str, row: Row) -> str:
    try:
        return template.format_map(row)
    except KeyError:
        return ""


def _latex_cell(heading: str, text: str) -> str:
    return for_latex(text if heading in NAME_COLUMNS else re.sub("^-", "−", text))

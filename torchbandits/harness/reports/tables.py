"""Tables as Markdown, LaTeX and CSV. In the first two, a column that no row fills is left out."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchbandits.files import replacing
from torchbandits.harness.escape import for_csv, for_latex
from torchbandits.harness.records import FORMAT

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


def markdown_page(paragraphs: Iterable[str], figures: Iterable[str]) -> str:
    pictures = (f"![{name}.png]({name}.png)" for name in figures)
    return "\n\n".join([f"<!-- format {FORMAT} -->", *paragraphs, *pictures]) + "\n"


def latex_table(columns: Columns, rows: Sequence[Row]) -> str:
    """A `tabular` to `\\input`. A rule sets each problem apart, and its name stands once."""
    cells, lines, last = _cells(columns, rows), [], None
    for texts in zip(*cells.values(), strict=True):
        line = {name: _latex_cell(name, text) for name, text in zip(cells, texts, strict=True)}
        if (problem := line.get("problem", "")) != last:
            lines.append(r"\midrule")
        elif problem:
            line["problem"] = ""
        lines.append(" & ".join(line.values()) + r" \\")
        last = problem
    alignment = "".join("l" if heading in NAME_COLUMNS else "r" for heading in cells)
    headings = " & ".join(for_latex(heading.capitalize()) for heading in cells)
    note = rf"% format {FORMAT}; needs \usepackage{{booktabs}}"
    top = [note, rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", rf"{headings} \\"]
    return "\n".join([*top, *lines, r"\bottomrule", r"\end{tabular}", ""])


def csv_table(names: Sequence[str], rows: Sequence[Row]) -> str:
    """The column `format` is filled in."""
    text = io.StringIO()
    writer = csv.DictWriter(text, names, extrasaction="ignore")
    writer.writeheader()
    for row in rows:
        texts = {key: for_csv(value) for key, value in row.items() if isinstance(value, str)}
        writer.writerow(row | texts | {"format": FORMAT})
    return text.getvalue()


def write_files(folder: Path, contents: Mapping[str, str]) -> None:
    for name, content in contents.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content.encode())


def _cells(columns: Columns, rows: Sequence[Row]) -> dict[str, list[str]]:
    cells = {name: [_fill(template, row) for row in rows] for name, template in columns.items()}
    return {name: column for name, column in cells.items() if any(column)}


def _fill(template: str, row: Row) -> str:
    try:
        return template.format_map({key: value for key, value in row.items() if value is not None})
    except KeyError:
        return ""


def _latex_cell(heading: str, text: str) -> str:
    return for_latex(text if heading in NAME_COLUMNS else re.sub("^-", "−", text))

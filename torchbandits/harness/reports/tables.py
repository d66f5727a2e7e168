"""A report's tables as Markdown, LaTeX and CSV. A column that no row fills is left out."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from statistics import fmean, geometric_mean
from typing import Any

from torchbandits.harness.escape import for_csv, for_latex
from torchbandits.harness.records import FORMAT
from torchbandits.harness.reports.results import Problems, Result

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


def ranks(jobs: dict[str, Result]) -> dict[str, float]:
    """1 is the least regret. Policies that tie share the mean of their ranks."""
    regrets = sorted(job.regret for job in jobs.values())
    return {
        policy: regrets.index(job.regret) + (regrets.count(job.regret) + 1) / 2
        for policy, job in jobs.items()
    }


def standings(problems: Problems) -> list[dict[str, Any]]:
    """A row for each policy, best first, over the problems that every policy finished.

    A regret of 0 would decide a geometric mean alone, so that leaves out the problems with one.
    """
    policies = list(dict.fromkeys(policy for jobs in problems.values() for policy in jobs))
    complete = [jobs for jobs in problems.values() if len(jobs) == len(policies)]
    if min(len(policies), len(complete)) < 2:
        return []
    positive = [jobs for jobs in complete if all(job.regret > 0 for job in jobs.values())]
    ranked, rows = [ranks(jobs) for jobs in complete], []
    for policy in policies:
        own = [each[policy] for each in ranked]
        row = {"policy": policy, "problems": len(complete), "mean_rank": fmean(own)}
        row |= {"wins": own.count(1), "geometric_mean_problems": len(positive)}
        if positive:
            row["geometric_mean"] = geometric_mean(jobs[policy].regret for jobs in positive)
        rows.append(row)
    return sorted(rows, key=lambda row: (row["mean_rank"], row.get("geometric_mean", 0)))


def explanation(row: dict[str, Any], problems: int) -> str:
    text = f"Ranks are over the {row['problems']} problems"
    if row["problems"] < problems:
        text += f" of {problems} that every policy finished"
    if left_out := row["problems"] - row["geometric_mean_problems"]:
        return f"{text}. The geometric mean leaves out {left_out} with a regret of 0 or less."
    return f"{text}, and so is the geometric mean of the regret."

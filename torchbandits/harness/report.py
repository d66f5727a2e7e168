"""The `torchbandits-report` command: a sweep as one table and a few figures."""

import argparse
import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from torchbandits.files import replacing
from torchbandits.harness.errors import one_line_errors
from torchbandits.harness.escape import for_csv, for_markdown
from torchbandits.harness.jobs.curves import standard_error
from torchbandits.harness.jobs.records import FORMAT
from torchbandits.harness.reports.results import Problems, Result, read_jobs

WEIGHTS_ROUND = 20

EXAMPLES = """examples:
  torchbandits-report multirun/2025-03-01/09-30-00.123456
  torchbandits-report my_sweep --baseline oracle --output paper/figures
"""

# The printed table: each column's heading, and the template of its cells.
COLUMNS = {
    "problem": "{problem}",
    "policy": "{policy}",
    "regret": "{regret_mean:.2f} ± {regret_stderr:.2f}",
    "median": "{regret_median:.2f}",
    "paired difference": "{difference_mean:+.2f} ± {difference_stderr:.2f} to {baseline}",
    "against best map": "{hindsight_regret_mean:.2f} ± {hindsight_regret_stderr:.2f}",
    "best fixed arm": "{best_fixed_arm_regret:.2f}",
    "covered": "{covered:.1%}",
    "seconds": "{loop_seconds:.2f}",
}
FROM_SUMMARY = (
    "runs",
    "horizon",
    "maps",
    "regret_mean",
    "regret_stderr",
    "regret_median",
    "loop_seconds",
    "covered",
    "hindsight_regret_mean",
    "hindsight_regret_stderr",
)
FROM_FACTS = ("best_fixed_arm_regret",)

Row = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="torchbandits-report",
        description="Write report.md, report.csv and figures for the jobs in a folder.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="%(prog)s FOLDER [options]",
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a sweep, finished or not")
    parser.add_argument("--output", type=Path, help="where to write (default: FOLDER)")
    parser.add_argument("--baseline", help="the policy to pair the others with (default: the best)")
    parser.add_argument("--round", type=int, default=WEIGHTS_ROUND, help="at which to draw q")
    options = parser.parse_args()
    with one_line_errors(parser.prog):
        print(write_report(options.folder, options.output, options.baseline, options.round))


def write_report(
    folder: Path,
    output: Path | None = None,
    baseline: str | None = None,
    weights_round: int = WEIGHTS_ROUND,
) -> str:
    """Write the report's files, and return its text for a terminal."""
    problems, others = read_jobs(folder)
    if not problems:
        states = "".join(f"; {title} ({state})" for title, state in others.items())
        raise ValueError(f"{folder} holds no finished job{states}")
    rows = _rows(problems, baseline)
    output = output or folder
    output.mkdir(parents=True, exist_ok=True)

    from torchbandits.harness.reports.figures import save_figures

    figures = save_figures(problems, output, weights_round)
    _write_csv(output / "report.csv", rows, others)
    pictures = [f"![{name}]({name})" for name in figures]
    markdown = [f"<!-- format {FORMAT} -->", *_text(rows, others, for_markdown), *pictures]
    with replacing(output / "report.md") as scratch:
        scratch.write_text("\n\n".join(markdown) + "\n", encoding="utf-8")
    return "\n\n".join([*_text(rows, others, str), f"With figures: {output / 'report.md'}"])


def _rows(problems: Problems, baseline: str | None) -> list[Row]:
    known = dict.fromkeys(policy for policies in problems.values() for policy in policies)
    if baseline is not None and baseline not in known:
        raise ValueError(f"--baseline must be one of {', '.join(known)}, not {baseline!r}")
    rows = []
    for problem, policies in problems.items():
        base = baseline or next(iter(policies))
        for policy, result in policies.items():
            row = {"problem": problem, "policy": policy, "status": "finished"}
            row |= {key: result.summary[key] for key in FROM_SUMMARY if key in result.summary}
            row |= {k: v for k, v in result.summary.get("facts", {}).items() if k in FROM_FACTS}
            if policy != base and base in policies:
                row |= {"baseline": base, **_paired_difference(result, policies[base])}
            rows.append(row)
    return rows


def _paired_difference(result: Result, baseline: Result) -> Row:
    """Differences are taken run by run, since both jobs met the same problems and noise."""
    gaps = np.subtract(result.summary["regret"], baseline.summary["regret"])
    return {"difference_mean": gaps.mean(), "difference_stderr": standard_error(gaps)}


def _text(rows: list[Row], others: dict[str, str], escape: Callable[[str], str]) -> list[str]:
    paragraphs = [_table(rows, escape), "Regret is the mean over runs ± its standard error."]
    if others:
        states = (f"- {escape(title)}: {escape(state)}" for title, state in others.items())
        paragraphs += ["Left out of the table:", "\n".join(states)]
    return paragraphs


def _table(rows: list[Row], escape: Callable[[str], str]) -> str:
    columns = []
    for heading, template in COLUMNS.items():
        cells = [escape(_fill(template, row)) for row in rows]
        if any(cells):
            width = max(map(len, [heading, *cells]))
            columns.append([text.ljust(width) for text in (heading, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _fill(template: str, row: Row) -> str:
    try:
        return template.format_map(row)
    except KeyError:
        return ""


def _write_csv(path: Path, rows: list[Row], others: dict[str, str]) -> None:
    rows = rows + [{"policy": title, "status": state} for title, state in others.items()]
    names = ["problem", "policy", "status", *FROM_SUMMARY]
    names += ["baseline", "difference_mean", "difference_stderr", "format", *FROM_FACTS]
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, names)
        writer.writeheader()
        for row in rows:
            texts = {key: for_csv(value) for key, value in row.items() if isinstance(value, str)}
            writer.writerow(row | texts | {"format": FORMAT})

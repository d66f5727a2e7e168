"""The `torchbandits-report` command: a sweep as tables and figures."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from torchbandits.files import replacing
from torchbandits.harness.curves import standard_error
from torchbandits.harness.errors import one_line_errors
from torchbandits.harness.escape import for_markdown
from torchbandits.harness.records import FORMAT
from torchbandits.harness.reports.results import (
    Captions,
    Problems,
    Result,
    picked,
    read_jobs,
    with_map_names,
)
from torchbandits.harness.reports.tables import (
    Row,
    csv_table,
    explanation,
    latex_table,
    markdown_table,
    ranks,
    standings,
)

EXAMPLES = """examples:
  torchbandits-report multirun/2025-03-01/09-30-00.123456
  torchbandits-report my_sweep --baseline oracle --output paper/figures
  torchbandits-report my_sweep --only 'alexp*' --only mine --rename mine 'Our method'
"""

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
# The baseline's row is the one without a difference, so a page's width need not go to its name.
LATEX_COLUMNS = COLUMNS | {"paired difference": "{difference_mean:+.2f} ± {difference_stderr:.2f}"}
RANK_COLUMNS = {
    "policy": "{policy}",
    "mean rank": "{mean_rank:.2f}",
    "wins": "{wins}",
    "geometric mean": "{geometric_mean:.2f}",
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
FROM_FACTS = ("best_fixed_arm_regret", "kappa")
CSV_NAMES = (
    *("problem", "policy", "status", *FROM_SUMMARY),
    *("baseline", "difference_mean", "difference_stderr", "format", *FROM_FACTS, "rank", "seeds"),
)
RANK_CSV_NAMES = (
    *("policy", "problems", "mean_rank", "wins"),
    *("geometric_mean", "geometric_mean_problems", "format"),
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="torchbandits-report",
        description="Write tables (Markdown, CSV, LaTeX) and figures (PNG, PDF) of a sweep's jobs.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="%(prog)s FOLDER [options]",
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a sweep, finished or not")
    parser.add_argument("--output", type=Path, help="where to write (default: FOLDER)")
    parser.add_argument("--baseline", help="the policy to pair the others with (default: the best)")
    parser.add_argument("--round", type=int, help="at which to draw q (default: the last)")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep the policies, jobs or problems that fit; may be repeated",
    )
    parser.add_argument(
        "--rename",
        action="append",
        default=[],
        nargs=2,
        metavar=("OLD", "NEW"),
        help="another name for a policy, a job, a problem or a map; may be repeated",
    )
    options = parser.parse_args()
    with one_line_errors(parser.prog):
        given = options.folder, options.output, options.baseline, options.round
        print(write_report(*given, options.only, dict(options.rename)))


def write_report(
    folder: Path,
    output: Path | None = None,
    baseline: str | None = None,
    weights_round: int | None = None,
    only: Sequence[str] = (),
    names: Mapping[str, str] | None = None,
) -> str:
    """Write the report's files, and return its text for a terminal."""
    problems, others = read_jobs(folder)
    if not problems:
        states = "".join(f"; {title} ({state})" for title, state in others.items())
        raise ValueError(f"{folder} holds no finished job{states}")
    if weights_round is not None and weights_round < 1:
        raise ValueError(f"--round must be at least 1, not {weights_round}")
    problems = picked(with_map_names(problems, names or {}), only)
    rows, ranked, captions = (
        _rows(problems, baseline),
        standings(problems),
        Captions(problems, names),
    )
    files = _tables(rows, ranked, others, captions)
    rows, ranked = _renamed(rows, captions), _renamed(ranked, captions)
    output = output or folder
    output.mkdir(parents=True, exist_ok=True)

    from torchbandits.harness.reports.figures import save_figures

    drawn = save_figures(problems, output, weights_round, names)
    pictures = [f"![{name}]({name})" for name in drawn]
    text = _text(rows, ranked, others, for_markdown)
    files["report.md"] = "\n\n".join([f"<!-- format {FORMAT} -->", *text, *pictures]) + "\n"
    for name, content in files.items():
        with replacing(output / name) as scratch:
            scratch.write_bytes(content.encode())
    return "\n\n".join([*_text(rows, ranked, others, str), f"With figures: {output / 'report.md'}"])


def _rows(problems: Problems, baseline: str | None) -> list[Row]:
    known = dict.fromkeys(policy for policies in problems.values() for policy in policies)
    if baseline is not None and baseline not in known:
        raise ValueError(f"--baseline must be one of {', '.join(known)}, not {baseline!r}")
    rows = []
    for problem, policies in problems.items():
        base, rank = baseline or next(iter(policies)), ranks(policies)
        for policy, result in policies.items():
            row = {"problem": problem, "policy": policy, "status": "finished", "rank": rank[policy]}
            row |= {key: result.summary[key] for key in FROM_SUMMARY if key in result.summary}
            row |= {k: v for k, v in result.summary.get("facts", {}).items() if k in FROM_FACTS}
            row["seeds"] = len(result.by_seed)
            if policy != base and base in policies:
                row |= {"baseline": base, **_paired_difference(result, policies[base])}
            rows.append(row)
    return rows


def _paired_difference(result: Result, baseline: Result) -> Row:
    """Run by run, since under one seed both jobs met the same problems and noise."""
    if not (seeds := sorted(result.by_seed.keys() & baseline.by_seed.keys())):
        return {}
    gaps = np.concatenate([np.subtract(result.by_seed[s], baseline.by_seed[s]) for s in seeds])
    return {"difference_mean": gaps.mean(), "difference_stderr": standard_error(gaps)}


def _renamed(rows: list[Row], captions: Captions) -> list[Row]:
    labels = ("problem", "policy", "baseline")
    return [row | {key: captions.label(row[key]) for key in labels if key in row} for row in rows]


def _text(
    rows: list[Row], ranked: list[Row], others: dict[str, str], escape: Callable[[str], str]
) -> list[str]:
    seeds = {row["seeds"] for row in rows}
    paragraphs = [markdown_table(COLUMNS | _seeds_column(rows), rows, escape)]
    paragraphs.append("Regret is the mean over runs ± its standard error.")
    if len(seeds) > 1:
        paragraphs[-1] += " Seeds are pooled, and a difference is over those that both jobs have."
    elif max(seeds) > 1:
        paragraphs[-1] += f" The runs of {max(seeds)} seeds are pooled."
    if ranked:
        note = explanation(ranked[0], len({row["problem"] for row in rows}))
        paragraphs += [markdown_table(RANK_COLUMNS, ranked, escape), note]
    if others:
        states = (f"- {escape(title)}: {escape(state)}" for title, state in others.items())
        paragraphs += ["Left out of the table:", "\n".join(states)]
    return paragraphs


def _seeds_column(rows: list[Row]) -> dict[str, str]:
    return {"seeds": "{seeds}"} if len({row["seeds"] for row in rows}) > 1 else {}


def _tables(
    rows: list[Row], ranked: list[Row], others: dict[str, str], captions: Captions
) -> dict[str, str]:
    """The content of each CSV and LaTeX file, by its name."""

    def in_words(row: Row) -> Row:
        problem = captions.problems.get(row.get("problem", ""), "")
        return row | {"problem": problem, "policy": captions.policies[row["policy"]]}

    unfinished = [{"policy": title, "status": state} for title, state in others.items()]
    files = {"report.csv": csv_table(CSV_NAMES, _renamed(rows, captions) + unfinished)}
    files["report.tex"] = latex_table(
        LATEX_COLUMNS | _seeds_column(rows), list(map(in_words, rows))
    )
    if ranked:
        files["ranks.csv"] = csv_table(RANK_CSV_NAMES, _renamed(ranked, captions))
        files["ranks.tex"] = latex_table(RANK_COLUMNS, list(map(in_words, ranked)))
    return files

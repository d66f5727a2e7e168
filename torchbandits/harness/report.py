"""The `torchbandits-report` command: a sweep as tables and figures."""

import argparse
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np

from torchbandits.harness.curves import standard_error
from torchbandits.harness.errors import one_line_errors
from torchbandits.harness.escape import for_markdown
from torchbandits.harness.reports import figures, tables
from torchbandits.harness.reports.captions import Captions
from torchbandits.harness.reports.results import (
    FIGURES,
    SIZES,
    Result,
    grouped,
    picked,
    read_jobs,
    rename_maps,
)
from torchbandits.harness.reports.tables import Row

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
FACTS = ("best_fixed_arm_regret", "kappa")
CSV_NAMES = (
    *("problem", "policy", "status", *SIZES, *FIGURES, "covered"),
    *("hindsight_regret_mean", "hindsight_regret_stderr"),
    *("baseline", "difference_mean", "difference_stderr", "format", *FACTS, "rank", "seeds"),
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
    results, others = read_jobs(folder)
    if not results:
        states = "".join(f"; {title} ({state})" for title, state in others.items())
        raise ValueError(f"{folder} holds no finished job{states}")
    if weights_round is not None and weights_round < 1:
        raise ValueError(f"--round must be at least 1, not {weights_round}")
    rename_maps(results, names := names or {})
    results = picked(results, only)
    captions, rows = Captions(results, names), _rows(results, baseline)
    ranked = _standings(rows)
    seeds = {"seeds": "{seeds}"} if len({row["seeds"] for row in rows}) > 1 else {}
    files = {"report.tex": tables.latex_table(LATEX_COLUMNS | seeds, _in_words(rows, captions))}
    if ranked:
        files["ranks.tex"] = tables.latex_table(RANK_COLUMNS, _in_words(ranked, captions))
        files["ranks.csv"] = tables.csv_table([*ranked[0], "format"], _renamed(ranked, captions))
    rows, ranked = _renamed(rows, captions), _renamed(ranked, captions)
    unfinished = [{"policy": title, "status": state} for title, state in others.items()]
    files["report.csv"] = tables.csv_table(CSV_NAMES, rows + unfinished)
    output = output or folder
    output.mkdir(parents=True, exist_ok=True)
    drawn = figures.save_figures(results, output, weights_round, names)
    text = partial(_paragraphs, COLUMNS | seeds, rows, ranked, others)
    tables.write_files(
        output, files | {"report.md": tables.markdown_page(text(for_markdown), drawn)}
    )
    return "\n\n".join([*text(str), f"With figures: {output / 'report.md'}"])


def _rows(results: list[Result], baseline: str | None) -> list[Row]:
    known = dict.fromkeys(job.label for job in results)
    if baseline is not None and baseline not in known:
        raise ValueError(f"--baseline must be one of {', '.join(known)}, not {baseline!r}")
    rows = []
    for jobs in grouped(results, lambda job: job.problem).values():
        base = {job.label: job for job in jobs}.get(baseline or jobs[0].label)
        regrets = [job.regret for job in jobs]  # the least comes first
        for job in jobs:
            rank = regrets.index(job.regret) + (regrets.count(job.regret) + 1) / 2  # ties share one
            row = {k: v for k, v in job.summary.get("facts", {}).items() if k in FACTS}
            row |= job.summary | {"status": "finished", "rank": rank}
            row |= {"problem": job.problem, "policy": job.label, "seeds": len(job.by_seed)}
            rows.append(row if base is None or base is job else row | _difference(job, base))
    return rows


def _difference(job: Result, base: Result) -> Row:
    """Run by run, since under one seed both jobs met the same problems and noise."""
    if not (seeds := sorted(job.by_seed.keys() & base.by_seed.keys())):
        return {"baseline": base.label}
    gaps = np.concatenate([np.subtract(job.by_seed[seed], base.by_seed[seed]) for seed in seeds])
    mean, error = gaps.mean(), standard_error(gaps)
    return {"baseline": base.label, "difference_mean": mean, "difference_stderr": error}


def _standings(rows: list[Row]) -> list[Row]:
    """A row for each policy, best first, over the problems that every policy finished.

    A regret of 0 would decide a geometric mean alone, so that leaves out the problems with one.
    """
    policies, jobs = (Counter(row[key] for row in rows) for key in ("policy", "problem"))
    complete = {problem for problem, count in jobs.items() if count == len(policies)}
    positive = complete - {row["problem"] for row in rows if row["regret_mean"] <= 0}
    ranked = []
    for policy in policies if min(len(policies), len(complete)) > 1 else ():
        own = {row["problem"]: row for row in rows if row["policy"] == policy}
        ranks, regrets = (
            [own[p]["rank"] for p in complete],
            [own[p]["regret_mean"] for p in positive],
        )
        row = {"policy": policy, "problems": len(ranks), "mean_rank": fmean(ranks)}
        row |= {
            "wins": ranks.count(1),
            "geometric_mean": geometric_mean(regrets) if regrets else None,
        }
        ranked.append(row | {"geometric_mean_problems": len(regrets)})
    return sorted(ranked, key=lambda row: (row["mean_rank"], row["geometric_mean"] or 0))


def _renamed(rows: list[Row], captions: Captions) -> list[Row]:
    labels = ("problem", "policy", "baseline")
    return [row | {key: captions.label(row[key]) for key in labels if key in row} for row in rows]


def _in_words(rows: list[Row], captions: Captions) -> list[Row]:
    words = {"problem": captions.problems, "policy": captions.policies}
    return [row | {key: words[key][row[key]] for key in words if key in row} for row in rows]


def _paragraphs(
    columns: tables.Columns,
    rows: list[Row],
    ranked: list[Row],
    others: dict[str, str],
    escape: Callable[[str], str],
) -> list[str]:
    seeds, note = (
        {row["seeds"] for row in rows},
        "Regret is the mean over runs ± its standard error.",
    )
    if len(seeds) > 1:
        note += " Seeds are pooled, and a difference is over those that both jobs have."
    elif max(seeds) > 1:
        note += f" The runs of {max(seeds)} seeds are pooled."
    paragraphs = [tables.markdown_table(columns, rows, escape), note]
    if ranked:
        used, every = ranked[0]["problems"], len({row["problem"] for row in rows})
        note = f"Ranks are over the {used} problems"
        note += f" of {every} that every policy finished" * (used < every)
        if left_out := used - ranked[0]["geometric_mean_problems"]:
            note += f". The geometric mean leaves out {left_out} with a regret of 0 or less."
        else:
            note += ", and so is the geometric mean of the regret."
        paragraphs += [tables.markdown_table(RANK_COLUMNS, ranked, escape), note]
    if others:
        states = (f"- {escape(title)}: {escape(state)}" for title, state in others.items())
        paragraphs += ["Left out of the table:", "\n".join(states)]
    return paragraphs

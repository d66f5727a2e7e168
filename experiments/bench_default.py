"""Regret of `Bandit` with its defaults, beside peers that are tuned to each problem."""

import argparse
import time
from collections import Counter
from functools import partial
from pathlib import Path

import default_contenders as contenders
import default_problems
import numpy as np
import timing
import torch
from regret import cell
from results import Results

LEVEL_ERRORS, LEVEL_SHARE = 2, 0.02

# Each contender's heading and function.
OURS = {
    "default": ("`Bandit`", contenders.through_bandit),
    "evidence": ("`evidence`", partial(contenders.through_bandit, policy="evidence")),
}
PEERS = {
    "squarecb": ("VW SquareCB", partial(contenders.vowpal_wabbit, "squarecb")),
    "regcb": ("VW RegCB", partial(contenders.vowpal_wabbit, "regcb")),
    "cover": ("VW Cover", partial(contenders.vowpal_wabbit, "cover")),
    "epsilon": ("VW ε-greedy", partial(contenders.vowpal_wabbit, "epsilon")),
    "linucb": ("LinUCB", contenders.linucb),
    "mabwiser": ("MABWiser", contenders.mabwiser),
    "thompson": ("Thompson", contenders.thompson),
}
CONTENDERS = OURS | PEERS | {"fixed": ("Best fixed arm", contenders.best_fixed_arm)}
USUAL = [name for name in CONTENDERS if name not in ("evidence", "epsilon", "mabwiser")]

Row = dict[str, dict]  # one problem's cells, by contender


def measure(name: str, results: Results, arguments: argparse.Namespace) -> None:
    kept = results.row(name).keys() - set(arguments.again)
    if missing := [contender for contender in arguments.contenders if contender not in kept]:
        problem = default_problems.available(arguments.data)[name](arguments.seed)
        for contender in missing:
            start = time.process_time()
            result = CONTENDERS[contender][1](problem)
            results.add(
                name, contender, result._asdict() | {"seconds": time.process_time() - start}
            )


def against_best_peer(row: Row, ours: str) -> tuple[str, float] | None:
    """Ahead, level or behind, and the ratio of mean regrets."""
    peers = [np.array(row[peer]["regrets"]) for peer in PEERS if peer in row]
    if ours not in row or not peers:
        return None
    best = min(peers, key=np.mean)
    gaps = np.array(row[ours]["regrets"]) - best
    margin = max(LEVEL_ERRORS * gaps.std(ddof=1) / len(gaps) ** 0.5, LEVEL_SHARE * best.mean())
    word = "level" if abs(gaps.mean()) <= margin else "ahead" if gaps.mean() < 0 else "behind"
    return word, 1 + gaps.mean() / best.mean()


def table(rows: dict[str, Row]) -> str:
    shown = [name for name in CONTENDERS if any(name in row for row in rows.values())]
    lines = []
    for problem, row in rows.items():
        cells = [cell(torch.tensor(row[name]["regrets"])) if name in row else "" for name in shown]
        verdict = against_best_peer(row, "default")
        lines.append([problem, *cells, "{}, × {:.2f}".format(*verdict) if verdict else ""])
    header = ["Problem", *(CONTENDERS[name][0] for name in shown), "Against the best peer"]
    return timing.markdown_table(header, lines)


def summary(rows: dict[str, Row]) -> str:
    lines = [
        f"Level means that the mean difference to the best peer, run by run, is within "
        f"{LEVEL_ERRORS} standard errors or within {LEVEL_SHARE:.0%} of that peer's regret."
    ]
    for ours in reversed(OURS):
        if verdicts := [one for row in rows.values() if (one := against_best_peer(row, ours))]:
            words, ratios = zip(*verdicts, strict=True)
            count = Counter(words)
            lines.append(
                f"{OURS[ours][0]} is ahead on {count['ahead']} of {len(words)} problems, level on "
                f"{count['level']} and behind on {count['behind']}. Its regret is "
                f"{np.exp(np.log(ratios).mean()):.2f} times the best peer's, as a geometric mean."
            )
    return "\n".join(lines)


def main() -> None:
    options = timing.parser(__doc__)
    options.add_argument(
        "--data", type=Path, help="the folder of data sets; see docs/benchmarks.md"
    )
    options.add_argument("--seed", type=int, default=0, help="tune on others than the reported 0")
    options.add_argument("--only", nargs="+", metavar="PROBLEM", help="`tables` names the twelve")
    options.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=USUAL)
    options.add_argument("--results", type=Path, help="a JSON file that keeps each measured cell")
    options.add_argument("--again", nargs="+", choices=CONTENDERS, default=[], help="though kept")
    arguments = timing.parse(options)
    known, groups = default_problems.available(arguments.data), {"tables": default_problems.TABLES}
    names = [name for word in arguments.only or known for name in groups.get(word, [word])]
    if unknown := [name for name in names if name not in known]:
        options.error(f"no problem {unknown[0]}: with this --data there are {', '.join(known)}")
    results = Results(arguments.results, arguments.seed)
    for name in names:
        measure(name, results, arguments)
    rows = {name: results.row(name) for name in names}
    print(table(rows), summary(rows), sep="\n\n")


if __name__ == "__main__":
    main()

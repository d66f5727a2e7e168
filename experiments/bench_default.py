"""Regret of `Bandit` with its defaults, beside peers that are tuned to each problem."""

from functools import lru_cache, partial
from statistics import geometric_mean, mean

import default_contenders as contenders
import default_problems
import real_data
import results
import timing
from regret import cell

CONTENDERS = {
    "default": contenders.through_bandit,
    **{name: partial(contenders.vowpal_wabbit, name) for name in contenders.VOWPAL_EXPLORERS},
    "linucb": contenders.linucb,
    "thompson": contenders.thompson,
}
COLUMNS = {  # each shows the best of these contenders
    "`Bandit`": ["default"],
    "Vowpal Wabbit": list(contenders.VOWPAL_EXPLORERS),
    "LinUCB": ["linucb"],
    "Thompson": ["thompson"],
}


def table(rows: dict[str, results.Row]) -> str:
    lines, ratios = [], {}
    for problem, row in rows.items():
        ours, *peers = columns = [
            min((row[name]["regrets"] for name in names if name in row), key=mean, default=[])
            for names in COLUMNS.values()
        ]
        if ours and any(peers):
            ratios[problem] = mean(ours) / min(mean(peer) for peer in peers if peer)
        ratio = f"{ratios[problem]:.2f}" if problem in ratios else ""
        lines.append([problem, *map(cell, columns), ratio])
    if ratios:
        blanks = [""] * len(COLUMNS)
        lines.append(["Geometric mean", *blanks, f"{geometric_mean(ratios.values()):.2f}"])
    return timing.markdown_table(["Problem", *COLUMNS, "Ratio to the best peer"], lines)


def main() -> None:
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    results.add_options(options, CONTENDERS)
    options.add_argument("--seed", type=int, default=0, help="tune on others than the reported 0")
    arguments = timing.parse(options)
    problems = default_problems.available(arguments.data)
    draw = lru_cache(1)(lambda name: problems[name](arguments.seed))

    def measure(problem: str, contender: str) -> dict:
        return CONTENDERS[contender](draw(problem))._asdict()

    print(table(results.measured(problems, measure, arguments)))


if __name__ == "__main__":
    main()

"""A table of problems by contenders, whose cells can be kept and measured in parts."""

import argparse
import json
from collections.abc import Callable, Collection
from pathlib import Path

Row = dict[str, dict]  # by contender: each run's `regrets`, and the `setting` that gave them


def add_options(options: argparse.ArgumentParser, contenders: Collection[str]) -> None:
    options.add_argument("--only", nargs="+", metavar="PROBLEM")
    options.add_argument(
        "--contenders", nargs="*", choices=contenders, default=list(contenders), help="to measure"
    )
    options.add_argument(
        "--results", type=Path, help="a JSON file that keeps each cell, and supplies the others"
    )


def measured(
    problems: Collection[str], measure: Callable[[str, str], dict], arguments: argparse.Namespace
) -> dict[str, Row]:
    """Each problem's row, after `measure(problem, contender)` for the cells that were asked for."""
    names, path = arguments.only or problems, arguments.results
    if unknown := [name for name in names if name not in problems]:
        raise SystemExit(f"no problem {unknown[0]}: with this --data there are {list(problems)}")
    seeds = json.loads(path.read_text(encoding="utf-8")) if path and path.exists() else {}
    rows = seeds.setdefault(str(arguments.seed), {})
    for name in names:
        for contender in arguments.contenders:
            rows.setdefault(name, {})[contender] = measure(name, contender)
            if path:
                path.write_text(json.dumps(seeds), encoding="utf-8")
    return {name: rows[name] for name in names if name in rows}

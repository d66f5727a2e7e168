"""Reading a folder of jobs: the finished ones by problem, and what became of the rest."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from torchbandits.harness.errors import describe
from torchbandits.harness.jobs.curves import Arrays, load_curves
from torchbandits.harness.jobs.records import (
    CURVES,
    FAILURE,
    JOB,
    PLAN,
    SUMMARY,
    SWEEP,
    Job,
    job_title,
    read_json,
    split_override,
)
from torchbandits.harness.sweeps.plan import Plan

SUMMARY_KEYS = (
    "regret",
    "regret_mean",
    "regret_stderr",
    "regret_median",
    "loop_seconds",
    "horizon",
    "runs",
    "seed",
    "maps",
)
PROBLEM_KEYS = ("env", "features", "horizon", "runs", "seed", "dtype")


@dataclass(frozen=True)
class Result:
    folder: Path
    job: Job
    summary: dict[str, Any]
    curves: Arrays

    @property
    def problem(self) -> str:
        """Equal for jobs whose runs met the same problems and noise, so they can be paired."""
        facts = self.job.config | {key: self.summary[key] for key in ("horizon", "runs")}
        # A policy that brings maps of its own still plays the problem that the command named.
        maps = {key: value for key, value in self.typed.items() if key.startswith("features")}
        facts["features"] = maps | {"features": self.job.choices.get("features")}
        return json.dumps([facts.get(key) for key in PROBLEM_KEYS], sort_keys=True)

    @property
    def policy(self) -> str:
        return self.typed.get("policy", "")

    @property
    def regret(self) -> float:
        return self.summary["regret_mean"]

    @property
    def settings(self) -> dict[str, str]:
        return self.typed | {"horizon": str(self.summary["horizon"])}

    @cached_property
    def typed(self) -> dict[str, str]:
        """What the command line set, and what a resumed job may have changed since."""
        given = dict(map(split_override, self.job.overrides))
        given.pop("resume", None)
        chosen = {
            key: self.job.choices[key] for key in ("env", "policy") if key in self.job.choices
        }
        grown = {"horizon": str(self.summary["horizon"])} if "horizon" in given else {}
        return chosen | given | grown


Problems = dict[str, dict[str, Result]]  # by the problem's label, then by the policy's


def read_jobs(folder: Path) -> tuple[Problems, dict[str, str]]:
    """The finished jobs below `folder`, and the state of each other job by its title."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder; give the folder of a sweep")
    results, others, launched = [], {}, set()
    for place in sorted({file.parent for name in (JOB, FAILURE) for file in folder.rglob(name)}):
        title = str(place.relative_to(folder))
        try:
            record = FAILURE if (place / FAILURE).exists() else JOB
            title = job_title(read_json(place / record, ("overrides",))["overrides"])
            if (place / SUMMARY).exists():
                results.append(_read_result(place))
            else:
                others[title] = _state(place)
        except (ValueError, OSError) as error:
            others[title] = f"unreadable: {describe(error)}"
        launched.add(title)
    planned = (job_title(overrides) for overrides in _planned(folder))
    others |= {job: "not started" for job in planned if job not in launched}
    return _label(results), others


def varying_keys(settings: list[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    return [key for key in keys if len({one.get(key) for one in settings}) > 1]


def is_of_problem(key: str) -> bool:
    return key.partition(".")[0] in PROBLEM_KEYS


def natural_order(label: str) -> list[str | float]:
    """A key for sorting that puts 2.5 before 10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", label.casefold())
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _read_result(folder: Path) -> Result:
    summary = read_json(folder / SUMMARY, SUMMARY_KEYS)
    return Result(folder, Job.load(folder), summary, load_curves(folder / CURVES))


def _state(folder: Path) -> str:
    if (folder / FAILURE).exists():
        return f"failed: {read_json(folder / FAILURE, ('error',))['error']}"
    return "not finished: still running, or stopped"


def _planned(sweep: Path) -> list[list[str]]:
    """The overrides of each job that the sweep was to run, where its grid can be read back."""
    try:
        if (sweep / PLAN).exists() and (jobs := Plan.load(sweep).jobs):
            return jobs
        hydra = yaml.safe_load((sweep / SWEEP).read_bytes())["hydra"]
        grid = [f"{key}={value}" for key, value in (hydra["sweeper"].get("params") or {}).items()]
        parsed = OverridesParser.create().parse_overrides(grid + hydra["overrides"]["task"])
        return BasicSweeper.split_arguments(parsed, max_batch_size=None)[0]
    except (OSError, ValueError, yaml.YAMLError, KeyError, TypeError, HydraException):
        return []  # not a sweep, or one by glob(…) or by a sweeper with a syntax of its own


def _label(results: list[Result]) -> Problems:
    """Labels name only the settings that differ among the jobs."""
    varying = varying_keys([result.settings for result in results])
    of_problem = list(filter(is_of_problem, varying))
    of_policy = [key for key in varying if key not in (*of_problem, "policy")]
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[result.problem].append(result)
    problems: Problems = {}
    for group in sorted(groups.values(), key=lambda g: natural_order(_words(g[0], of_problem))):
        policies = problems[_unused(_words(group[0], of_problem), problems)] = {}
        for result in sorted(group, key=lambda result: result.regret):
            name = f"{result.policy} {_words(result, of_policy)}".strip()
            policies[_unused(name, policies)] = result
    return problems


def _words(result: Result, keys: list[str]) -> str:
    return " ".join(f"{key}={result.settings[key]}" for key in keys if key in result.settings)


def _unused(label: str, taken: dict[str, Any]) -> str:
    numbered = (f"{label} ({number})".strip() for number in range(2, len(taken) + 3))
    return next(option for option in (label, *numbered) if option not in taken)

"""Reading a folder of jobs: the finished ones, labelled and with their seeds pooled."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchbandits.harness import records
from torchbandits.harness.curves import Arrays, load_curves, regret_figures, standard_error
from torchbandits.harness.errors import describe, listed
from torchbandits.harness.escape import natural_order
from torchbandits.harness.records import Job, flatten, job_title, read_file, split_override
from torchbandits.harness.sweeps import planned_jobs, varying

Item = TypeVar("Item")

SIZES = ("runs", "horizon", "maps")
FIGURES = ("regret_mean", "regret_stderr", "regret_median", "loop_seconds")
PROBLEM_KEYS = ("env", "features", "horizon", "runs", "dtype", "delay", "batch")
NAMES_SHOWN = 40


@dataclass
class Result:
    """A finished job, or several that differ only in their seed, with their runs pooled.

    `problem` and `label` name just the settings that differ among the jobs of a report.
    """

    job: Job
    summary: dict[str, Any]
    curves: Arrays
    by_seed: dict[int, list[float]]  # each run's regret
    typed: dict[str, str]  # what the command line set, and what a resumed job has changed since
    problem: str = ""
    label: str = ""

    @property
    def policy(self) -> str:
        return self.typed.get("policy", "")

    @property
    def regret(self) -> float:
        return self.summary["regret_mean"]

    @property
    def settings(self) -> dict[str, str]:
        return self.typed | {"horizon": str(self.summary["horizon"])}


def read_jobs(folder: Path) -> tuple[list[Result], dict[str, str]]:
    """The finished jobs below `folder`, by problem and then by regret; and each other's state."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder; give the folder of a sweep")
    results, others, launched = [], {}, set()
    files = (*folder.rglob(records.JOB), *folder.rglob(records.FAILURE))
    for place in sorted({file.parent for file in files}):
        title, failed = str(place.relative_to(folder)), (place / records.FAILURE).exists()
        try:
            record = read_file(place / (records.FAILURE if failed else records.JOB), ("overrides",))
            title = job_title(record["overrides"])
            if failed:
                others[title] = f"failed: {record.get('error')}"
            elif (place / records.SUMMARY).exists():
                results.append(_read_result(place))
            else:
                others[title] = "not finished: still running, or stopped"
        except (ValueError, OSError) as error:
            others[title] = f"unreadable: {describe(error)}"
        launched.add(title)
    planned = map(job_title, planned_jobs(folder))
    _note_versions(results)
    return _labelled(results), others | {
        job: "not started" for job in planned if job not in launched
    }


def _read_result(folder: Path) -> Result:
    job, curves = Job.load(folder), load_curves(folder / records.CURVES)
    summary = read_file(folder / records.SUMMARY, (*SIZES, *FIGURES, "regret", "seed"))
    typed = {k: v for k, v in map(split_override, job.overrides) if k not in ("resume", "seed")}
    typed |= {key: job.choices[key] for key in records.GROUPS if key in job.choices}
    if "horizon" in typed:
        typed["horizon"] = str(summary["horizon"])
    if (infinite := curves.get("lasso/radius_bound_share_infinite")) is not None:
        curves["lasso/radius_bound"][infinite > 0] = np.inf  # the others' mean would flatter it
    return Result(job, summary, curves, {summary["seed"]: summary["regret"]}, typed)


def _note_versions(results: list[Result]) -> None:
    """Jobs that read one file before and after it changed did not play the same problem."""
    readers = defaultdict(list)
    for result in results:
        texts = dict(flatten(result.job.config, lists=True))
        for key in result.job.inputs:
            readers[key, str(texts.get(key))].append(result)
    for (key, _), jobs in readers.items():
        if len({result.job.inputs[key] for result in jobs}) > 1:
            for result in jobs:
                result.typed[f"{key}.version"] = f"#{result.job.inputs[key][:6]}"


def _labelled(results: list[Result]) -> list[Result]:
    keys = varying([result.settings for result in results])
    of_problem = list(filter(is_of_problem, keys))
    of_policy = [key for key in keys if key not in (*of_problem, "policy")]
    # The configs of an earlier version have other keys, also for the same problem.
    by_config = len({result.job.converted_from for result in results}) == 1
    groups = grouped(results, lambda result: _problem_played(result, by_config)).values()
    labelled: list[Result] = []
    for group in sorted(groups, key=lambda group: natural_order(_words(group[0], of_problem))):
        problem = _unused(_words(group[0], of_problem), [each.problem for each in labelled])
        for result in sorted(_pool_seeds(group), key=lambda result: result.regret):
            label = f"{result.policy} {_words(result, of_policy)}".strip()
            taken = [each.label for each in labelled if each.problem == problem]
            labelled.append(replace(result, problem=problem, label=_unused(label, taken)))
    return labelled


def _problem_played(result: Result, by_config: bool) -> str:
    """Equal for jobs that meet the same problems and noise under one seed.

    It goes by the command and, if `by_config`, by the environment's config too. That of the
    features is left aside: a policy that brings maps still plays the problem that was named.
    """
    config, summary = result.job.config, result.summary
    facts = {key: config.get(key) for key in ("dtype", "delay", "batch")}
    facts |= {key: summary[key] for key in ("horizon", "runs")}
    for key, value in result.typed.items():
        is_in_config = by_config and key.startswith("env") and not key.endswith(".version")
        if key.startswith(("features", "env")) and not is_in_config:
            facts[key] = value
    for key, value in flatten({"env": config.get("env")} if by_config else {}):
        facts[key] = "the job's" if key.endswith(".seed") and value == summary["seed"] else value
    return json.dumps(facts, sort_keys=True)


def _words(result: Result, keys: list[str]) -> str:
    return " ".join(f"{key}={result.settings[key]}" for key in keys if key in result.settings)


def _unused(label: str, taken: list[str]) -> str:
    numbered = (f"{label} ({number})".strip() for number in range(2, len(taken) + 3))
    return next(option for option in (label, *numbered) if option not in taken)


def _pool_seeds(results: list[Result]) -> list[Result]:
    """`results` are of one problem. A job that was played twice with one seed stays apart."""
    pools, plays = defaultdict(list), Counter[tuple[str, int]]()
    for job in sorted(results, key=lambda job: job.summary["seed"]):
        kind = json.dumps([job.typed, job.summary.get("models")], sort_keys=True)
        plays[kind, job.summary["seed"]] += 1
        pools[kind, plays[kind, job.summary["seed"]]].append(job)
    return [pool[0] if len(pool) == 1 else _pooled(pool) for pool in pools.values()]


def _pooled(results: list[Result]) -> Result:
    """What a report shows, as if the jobs had been one. Their times are summed."""
    summaries = [result.summary for result in results]
    summary = {k: v for k, v in summaries[0].items() if all(k in each for each in summaries)}
    for key in list(summary):
        values = [each[key] for each in summaries]
        if key in ("regret", "hindsight_regret"):
            summary |= regret_figures(key, np.concatenate(values))
        elif key in ("runs", "loop_seconds", "covered"):
            summary[key] = sum(values) / len(values) if key == "covered" else sum(values)
        elif key in ("facts", "single_map_regret"):
            named = {name: [each.get(name) for each in values] for name in values[0]}
            summary[key] = {k: None if None in v else float(np.mean(v)) for k, v in named.items()}
    curves = _pooled_curves([result.curves for result in results])
    by_seed = {seed: runs for result in results for seed, runs in result.by_seed.items()}
    return replace(results[0], summary=summary, curves=curves, by_seed=by_seed)


def _pooled_curves(jobs: list[Arrays]) -> Arrays:
    def stacked(name: str, rounds: str = "sample_rounds", axis: int = 0) -> NDArray:
        """The jobs' curves of that name, at the `rounds` that all have."""
        common = reduce(np.intersect1d, (job[rounds] for job in jobs))
        return np.stack([job[name].compress(np.isin(job[rounds], common), axis) for job in jobs])

    shared = set.intersection(*map(set, jobs))
    pooled = {name: stacked(name).mean(0) for name in shared if "/" in name or name == "q"}
    pooled |= {name: stacked(name)[0] for name in shared & {"sample_rounds", "q_first_run"}}
    pooled |= {name: np.concatenate(stacked(name, axis=1)) for name in shared & {"q_by_run"}}
    pooled["loop_seconds"] = stacked("loop_seconds").sum(0)
    regret = np.concatenate(stacked("regret", "regret_rounds", axis=1)).T
    pooled["rounds"] = stacked("regret_rounds", "regret_rounds")[0]
    return pooled | {"regret_mean": regret.mean(-1), "regret_stderr": standard_error(regret)}


def picked(results: list[Result], patterns: Sequence[str]) -> list[Result]:
    """The jobs whose policy or label fits a pattern, in the problems whose label fits one."""
    known, fitting = _labels(results), set[str]()
    for pattern in patterns:
        if not (found := {name for name in known if fnmatchcase(name, pattern)}):
            raise ValueError(
                f"--only {pattern} fits none of {listed(map(repr, known), NAMES_SHOWN)}"
            )
        fitting |= found
    jobs = [job for job in results if fitting & {job.policy, job.label}] or results
    problems = fitting & {job.problem for job in results}
    if kept := [job for job in jobs if job.problem in problems or not problems]:
        return kept
    raise ValueError("--only leaves no job: those policies did not play those problems")


def rename_maps(results: list[Result], names: Mapping[str, str]) -> None:
    """Each of `names` must be that of a map, or else of a policy, a job or a problem."""
    known = _labels(results)
    for summary in (job.summary for job in results):
        maps, alone = summary.get("models", []), summary.get("single_map_regret", {})
        known += [*maps, *alone]
        summary["models"] = [names.get(name, name) for name in maps]
        summary["single_map_regret"] = {names.get(k, k): regret for k, regret in alone.items()}
    if unknown := names.keys() - set(known):
        choices = listed(map(repr, known), NAMES_SHOWN)
        raise ValueError(f"--rename {min(unknown)} names none of {choices}")


def _labels(results: list[Result]) -> list[str]:
    return [name for job in results for name in (job.policy, job.label, job.problem) if name]


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def is_of_problem(key: str) -> bool:
    return key.partition(".")[0] in PROBLEM_KEYS

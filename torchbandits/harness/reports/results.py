"""Reading a folder of jobs: the finished ones by problem, and what a paper would call them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from torchbandits.harness.curves import Arrays, load_curves, pooled_curves, regret_figures
from torchbandits.harness.errors import describe
from torchbandits.harness.records import (
    CURVES,
    FAILURE,
    GROUPS,
    JOB,
    PLAN,
    SUMMARY,
    SWEEP,
    Job,
    flatten,
    job_title,
    named_texts,
    read_json,
    split_override,
)
from torchbandits.harness.sweeps import SELF_EXPLAINING, Plan, rounded, short_keys, short_value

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
PROBLEM_KEYS = ("env", "features", "horizon", "runs", "dtype", "delay", "batch")

POLICIES = {
    "alexp": "ALEXP",
    "alexp_paper": "ALEXP as printed",
    "corral": "Corral",
    "ed2rb": "ED²RB",
    "epsilon_greedy": "Neural ε-greedy",
    "equal": "Equal weights",
    "etc": "Explore, then commit",
    "ets": "Explore, then select",
    "evidence": "Evidence weights",
    "glm_ucb": "GLM-UCB",
    "gloc": "GLOC",
    "greedy": "Greedy",
    "log_ucb": "LogUCB",
    "naive": "UCB on all maps",
    "neural_linear": "Neural-linear",
    "neural_ts": "NeuralTS",
    "neural_ucb": "NeuralUCB",
    "ofu_ecolog": "OFU-ECOLog",
    "ofulog_r": "OFULog-r",
    "ol2m": "OL2M",
    "oracle": "UCB on the true map",
    "squarecb": "SquareCB",
    "stacking": "Stacking",
    "thompson": "Thompson sampling",
    "ts_ecolog": "TS-ECOLog",
    "ucb": "UCB",
    "uniform": "Uniform",
}
KEYS = {
    "policy.uniform_rate.power": "decay of γ",
    "env.norm": "‖θ*‖",
    "env.dim": "dimension",
    "delay": "delay in rounds",
    "batch": "rounds in a batch",
}


@dataclass(frozen=True)
class Result:
    """A finished job, or several that differ only in their seed, with their runs pooled."""

    job: Job
    summary: dict[str, Any]
    curves: Arrays
    by_seed: dict[int, list[float]]  # each run's regret
    versions: dict[str, str] = field(default_factory=dict)  # of inputs that changed between jobs

    def problem(self, by_config: bool) -> str:
        """Equal for jobs that meet the same problems and noise under one seed.

        It goes by the command and, if `by_config`, by the environment's config too. That of the
        features is left aside: a policy that brings maps still plays the problem that was named.
        """
        config, seed = self.job.config, self.summary["seed"]
        facts = {key: config.get(key) for key in ("dtype", "delay", "batch")}
        facts |= {key: self.summary[key] for key in ("horizon", "runs_a_seed")}
        typed = ("features",) if by_config else ("features", "env")
        facts |= {key: value for key, value in self.typed.items() if key.startswith(typed)}
        facts |= {key: value for key, value in self.versions.items() if is_of_problem(key)}
        for key, value in flatten({"env": config.get("env")} if by_config else {}):
            facts[key] = "the job's" if key.endswith(".seed") and value == seed else value
        return json.dumps(facts, sort_keys=True)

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
        given = {key: value for key, value in given.items() if key not in ("resume", "seed")}
        chosen = {key: self.job.choices[key] for key in GROUPS if key in self.job.choices}
        grown = {"horizon": str(self.summary["horizon"])} if "horizon" in given else {}
        return given | chosen | grown | self.versions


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
            if record == JOB and (place / SUMMARY).exists():
                results.append(_read_result(place))
            else:
                others[title] = _state(place)
        except (ValueError, OSError) as error:
            others[title] = f"unreadable: {describe(error)}"
        launched.add(title)
    planned = (job_title(overrides) for overrides in _planned(folder))
    others |= {job: "not started" for job in planned if job not in launched}
    return _label(_with_versions(results)), others


def picked(problems: Problems, patterns: Sequence[str]) -> Problems:
    """The jobs whose policy or label fits a pattern, in the problems whose label fits one."""
    jobs = _job_names(problems)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in (*jobs, *problems)):
            raise ValueError(f"--only {pattern} fits none of {_listed([*jobs, *problems])}")

    def fitting(names: Collection[str]) -> Collection[str]:
        return [n for n in names if any(fnmatchcase(n, each) for each in patterns)] or names

    wanted = set(fitting(jobs))
    kept = {
        problem: {k: job for k, job in problems[problem].items() if {k, job.policy} & wanted}
        for problem in fitting([name for name in problems if name]) or problems
    }
    if not any(kept.values()):
        raise ValueError("--only leaves no job: those policies did not play those problems")
    return {problem: jobs for problem, jobs in kept.items() if jobs}


def with_map_names(problems: Problems, names: Mapping[str, str]) -> Problems:
    """Each of `names` must be that of a map, or else of a policy, a job or a problem."""
    results = [job for jobs in problems.values() for job in jobs.values()]
    maps = [name for job in results for name in job.summary.get("models", ())]
    maps += [name for job in results for name in job.summary.get("single_map_regret", ())]
    known = [*_job_names(problems), *problems, *maps]
    if unknown := names.keys() - set(known):
        raise ValueError(f"--rename {min(unknown)} names none of {_listed(known)}")

    def renamed(job: Result) -> Result:
        summary = dict(job.summary)
        if "models" in summary:
            summary["models"] = [names.get(name, name) for name in summary["models"]]
        if alone := summary.get("single_map_regret"):
            summary["single_map_regret"] = {names.get(k, k): v for k, v in alone.items()}
        return replace(job, summary=summary)

    return {name: {k: renamed(job) for k, job in jobs.items()} for name, jobs in problems.items()}


def _job_names(problems: Problems) -> list[str]:
    return [n for jobs in problems.values() for k, job in jobs.items() for n in (job.policy, k)]


def _listed(names: Sequence[str], most: int = 40) -> str:
    names = [repr(name) for name in dict.fromkeys(names) if name]
    return ", ".join(names[:most]) + ", …" * (len(names) > most)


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
    summary["runs_a_seed"], by_seed = summary["runs"], {summary["seed"]: summary["regret"]}
    return Result(Job.load(folder), summary, load_curves(folder / CURVES), by_seed)


def _with_versions(results: list[Result]) -> list[Result]:
    """Jobs that read one file before and after it changed did not play the same problem."""

    def named(result: Result) -> dict[tuple[str, str], str]:
        texts = dict(named_texts(result.job.config))
        return {(key, texts.get(key, "")): digest for key, digest in result.job.inputs.items()}

    seen, inputs = defaultdict(set), [named(result) for result in results]
    for name, digest in (pair for each in inputs for pair in each.items()):
        seen[name].add(digest)
    versions = (
        {
            f"{name[0]}.version": f"#{digest[:6]}"
            for name, digest in each.items()
            if len(seen[name]) > 1
        }
        for each in inputs
    )
    return [replace(result, versions=each) for result, each in zip(results, versions, strict=True)]


def _pool_seeds(results: list[Result]) -> list[Result]:
    """`results` are of one problem. A job that was played twice with one seed stays apart."""
    pools: list[list[Result]] = []
    for result in sorted(results, key=lambda result: result.summary["seed"]):
        for pool in pools:
            is_new_seed = pool[-1].summary["seed"] != result.summary["seed"]
            maps = [each.summary.get("models") for each in (pool[0], result)]
            if is_new_seed and pool[0].settings == result.settings and maps[0] == maps[1]:
                pool.append(result)
                break
        else:
            pools.append([result])
    return [pool[0] if len(pool) == 1 else _pooled(pool) for pool in pools]


def _pooled(results: list[Result]) -> Result:
    summaries = [result.summary for result in results]
    shared = set.intersection(*map(set, summaries))
    summary = {key: value for key, value in summaries[0].items() if key in shared}
    for key in shared & {"regret", "hindsight_regret"}:
        summary |= regret_figures(key, np.concatenate([each[key] for each in summaries]))
    for key in shared & {"runs", "loop_seconds"}:
        summary[key] = sum(each[key] for each in summaries)
    for key in shared & {"covered", "mean_cost", "q"}:
        summary[key] = np.mean([each[key] for each in summaries], 0).tolist()
    for key in shared & {"facts", "single_map_regret"}:
        values = {name: [each[key].get(name) for each in summaries] for name in summary[key]}
        summary[key] = {k: None if None in v else float(np.mean(v)) for k, v in values.items()}
    curves = pooled_curves([result.curves for result in results], summary["runs_a_seed"])
    by_seed = {seed: runs for result in results for seed, runs in result.by_seed.items()}
    return replace(results[0], summary=summary, curves=curves, by_seed=by_seed)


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
    # The configs of an earlier version have other keys, also for the same problem.
    by_config = len({result.job.converted_from for result in results}) == 1
    for result in results:
        groups[result.problem(by_config)].append(result)
    problems: Problems = {}
    for group in sorted(groups.values(), key=lambda g: natural_order(_words(g[0], of_problem))):
        policies = problems[_unused(_words(group[0], of_problem), problems)] = {}
        for result in sorted(_pool_seeds(group), key=lambda result: result.regret):
            name = f"{result.policy} {_words(result, of_policy)}".strip()
            policies[_unused(name, policies)] = result
    return problems


def _words(result: Result, keys: list[str]) -> str:
    return " ".join(f"{key}={result.settings[key]}" for key in keys if key in result.settings)


def _unused(label: str, taken: dict[str, Any]) -> str:
    numbered = (f"{label} ({number})".strip() for number in range(2, len(taken) + 3))
    return next(option for option in (label, *numbered) if option not in taken)


class Captions:
    """Names only what differs: among the problems, or among the jobs of one policy.

    `names` holds the user's own for a policy, or for the label of a job or a problem.
    """

    def __init__(self, problems: Problems, names: Mapping[str, str] | None = None) -> None:
        self.names = names or {}
        self.results = [result for jobs in problems.values() for result in jobs.values()]
        self.swept = varying_keys([result.typed for result in self.results])
        self._short = short_keys(self.swept)
        by_policy = defaultdict(list)
        for result in self.results:
            by_policy[result.policy].append(result.typed)
        self._of_policy = {policy: varying_keys(typed) for policy, typed in by_policy.items()}
        self._values = {
            key: {result.typed[key] for result in self.results if key in result.typed}
            for key in self.swept
        }
        labelled = [pair for jobs in problems.values() for pair in jobs.items()]
        self.policies = _distinct({label: self.policy(result) for label, result in labelled})
        self.problems = _distinct(
            {label: self.problem(next(iter(jobs.values()))) for label, jobs in problems.items()}
        )
        self.policies |= {
            k: v for k, v in self.names.items() if k in self.policies.keys() - by_policy
        }
        self.problems |= {k: v for k, v in self.names.items() if k in self.problems}

    def label(self, label: str) -> str:
        """That of a job or a problem, with the user's name for it or for its policy."""
        policy, space, settings = label.partition(" ")
        return self.names.get(label, self.names.get(policy, policy) + space + settings)

    def policy(self, result: Result, without: Collection[str] = ()) -> str:
        keys = [key for key in self._of_policy[result.policy] if not is_of_problem(key)]
        name = (POLICIES | dict(self.names)).get(result.policy, result.policy)
        return ", ".join([name, *self._settings(result, keys, without)])

    def problem(self, result: Result, without: Collection[str] = ()) -> str:
        return ", ".join(self._settings(result, list(filter(is_of_problem, self.swept)), without))

    def key(self, key: str) -> str:
        return KEYS.get(key, self._short[key].replace(".", " ").replace("_", " "))

    def _settings(self, result: Result, keys: list[str], without: Collection[str]) -> list[str]:
        typed, phrases = result.typed, []
        for key in (key for key in keys if key in typed and key not in without):
            value = rounded(short_value(typed[key], self._values[key]))
            phrases.append(value if key in SELF_EXPLAINING else f"{self.key(key)} = {value}")
        return phrases


def _distinct(words: dict[str, str]) -> dict[str, str]:
    """Labels that would get the same words stay as they are."""
    said = list(words.values())
    return {label: text if said.count(text) == 1 else label for label, text in words.items()}

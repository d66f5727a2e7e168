"""Which jobs a sweep runs, and what their folders are called.

TensorBoard lists jobs by those names, in a narrow column.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Self

from hydra.core.config_loader import ConfigLoader
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, OmegaConf

from torchbandits.harness.escape import for_folder
from torchbandits.harness.records import (
    FAILURE,
    JOB,
    PLAN,
    job_title,
    read_json,
    split_override,
    write_json,
)

Overrides = tuple[str, ...]

_NESTED_KEY = re.compile(r"\w+(\.\w+)+=")

SELF_EXPLAINING = ("policy", "env", "env.path")  # their values stand first, without the key


@dataclass(frozen=True)
class Plan:
    """`swept` has the values of each key that differs among the jobs, and `jobs` their overrides.

    A sweeper that picks its jobs as it goes, such as Optuna's, leaves all of these lists empty.
    """

    swept: dict[str, list[str]]
    jobs: list[list[str]]

    @classmethod
    def of_grid(cls, jobs: list[list[str]]) -> Self:
        values = defaultdict(set)
        for key, value in (split_override(override) for job in jobs for override in job):
            values[key].add(value)
        return cls({key: sorted(each) for key, each in values.items() if len(each) > 1}, jobs)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / PLAN, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        content = read_json(folder / PLAN, ("swept", "jobs"))
        return cls(content["swept"], content["jobs"])


def plan_grid(grid: list[list[str]], config: DictConfig, loader: ConfigLoader) -> list[list[str]]:
    """The overrides of each job, which are also written to the sweep's folder."""
    jobs = distinct_jobs(grid, lambda overrides: loader.load_sweep_config(config, list(overrides)))
    Plan.of_grid(jobs).save(Path(str(config.hydra.sweep.dir)))
    return jobs


def distinct_jobs(
    grid: list[list[str]], compose: Callable[[Overrides], DictConfig]
) -> list[list[str]]:
    """Each job keeps the keys that its config has. A key that no job has is an error.

    Composing is slow, so once a choice of groups has lacked a key, its config is kept to look in.
    """
    configs: dict[Overrides, DictConfig] = {}
    dropped: dict[str, Overrides] = {}  # for each key, a job that would be refused for it

    @cache
    def applicable(overrides: Overrides) -> Overrides:
        groups = tuple(item for item in overrides if not _NESTED_KEY.match(item))
        lacking = [item for item in overrides if _lacks(configs.get(groups), item, overrides)]
        if not lacking:
            try:
                compose(overrides)
                return overrides
            except ConfigCompositionException as error:
                if (refused := _refused(error, overrides)) is None:
                    raise
            lacking = [refused]
            if refused not in groups and groups not in configs:
                with suppress(ConfigCompositionException):  # a group is lacking too
                    configs[groups] = compose(groups)
        kept = tuple(item for item in overrides if item not in lacking)
        dropped.update({_key(item): (item, *kept) for item in lacking})
        return applicable(kept)

    jobs: list[Overrides] = []
    for overrides in grid:
        # The values of the keys that a job lacks make no other job.
        if not any(set(job) <= set(overrides) for job in jobs):
            jobs.append(applicable(tuple(overrides)))
    used = {_key(override) for job in jobs for override in job}
    for key, (item, *others) in dropped.items():
        if key not in used:
            compose((*applicable(tuple(others)), item))  # Hydra says what is wrong
    return [list(job) for job in jobs]


def _lacks(config: DictConfig | None, override: str, overrides: Overrides) -> bool:
    """Whether `config` surely has no place for `override`, whatever the others put in it."""
    key, node = _key(override), config
    parents = (f"{_key(item)}." for item in overrides if _NESTED_KEY.match(item))
    if not _NESTED_KEY.match(override) or key.startswith(tuple(parents)):
        return False
    for part in key.split("."):
        if not isinstance(node, DictConfig):
            return False
        if part not in node.keys():  # noqa: SIM118, as `in` passes over a value that is missing
            return True
        is_plain = not (OmegaConf.is_missing(node, part) or OmegaConf.is_interpolation(node, part))
        node = node[part] if is_plain else None
    return False


def _refused(error: BaseException, overrides: Sequence[str]) -> str | None:
    """The override whose key Hydra did not find in the config, if that is what `error` says."""
    named = (item for item in overrides if f"Could not override '{_key(item)}'" in str(error))
    return next(named, None)


def _key(override: str) -> str:
    return override.partition("=")[0]


def job_folder(sweep: Path, overrides: list[str], number: int) -> str:
    """The folder that this job has from an earlier launch, or else a short name that is free."""
    plan, title = Plan.load(sweep), job_title(overrides)
    taken = dict(_earlier_jobs(sweep))
    full = for_folder(job_title(overrides, separator=","))
    words = _words(dict(map(split_override, overrides)), plan)
    if plan.jobs:
        short = for_folder(",".join(words) or "job")
        earlier = list(taken)
    else:  # a search may try the same values twice, even at the same time
        short = for_folder(",".join([f"{number:03}", *words]))
        earlier = [name for name in (short, full) if name in taken]
    for name in earlier:
        if job_title(taken[name]) == title:
            return name
    if short not in taken and not _is_file_name(short):
        return short
    news = [override for override in overrides if override not in taken.get(short, ())]
    longer = for_folder(f"{short},{job_title(news, separator=',')}")
    return full if longer in taken else longer


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """The fewest last parts of each dotted key that no other key ends in."""

    def shortest(key: str) -> str:
        parts = key.split(".")
        endings = (".".join(parts[-count:]) for count in range(1, len(parts)))
        others = [f".{other}" for other in keys if other != key]
        return next((e for e in endings if not any(o.endswith(f".{e}") for o in others)), key)

    return {key: shortest(key) for key in keys}


def short_value(value: str, values: Collection[str]) -> str:
    """A path or a model's name, without the folders and the extension that all `values` share."""
    if value not in values or not any("/" in each or _extension(each) for each in values):
        return value.strip("'\"")
    paths = [each.strip("'\"") for each in values]
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    folders = "".join(f"{level[0]}/" for level in takewhile(lambda x: len(set(x)) == 1, levels))
    extensions = {_extension(path) for path in paths}
    shared = extensions.pop() if len(extensions) == 1 else ""
    return value.strip("'\"").removeprefix(folders).removesuffix(shared) or value


def rounded(value: str) -> str:
    """A search draws numbers of 17 digits."""
    with suppress(ValueError):
        return f"{float(value):.3g}" if "." in value and len(value) > 8 else value
    return value


def _is_file_name(name: str) -> bool:
    """Whether a file of the sweep or of its report may come to have this name."""
    return name.endswith(
        (".json", ".yaml", ".md", ".png", ".pdf", ".tex", "report.csv", "ranks.csv")
    )


def _extension(path: str) -> str:
    found = re.search(r"(\.[A-Za-z]+)+$", path.strip("'\""))
    return found[0] if found else ""


def _words(values: dict[str, str], plan: Plan) -> list[str]:
    keys = short_keys(plan.swept)
    shown = {key: short_value(values[key], plan.swept[key]) for key in keys if key in values}
    if not plan.jobs:
        shown = {key: rounded(value) for key, value in shown.items()}
    first = [shown.pop(key) for key in SELF_EXPLAINING if key in shown]
    return first + [f"{keys[key]}={value}" for key, value in sorted(shown.items())]


def _earlier_jobs(sweep: Path) -> Iterator[tuple[str, list[str]]]:
    """The name of each folder that a job has used, and that job's overrides."""
    for record in (*sorted(sweep.glob(f"*/{FAILURE}")), *sorted(sweep.glob(f"*/{JOB}"))):
        with suppress(ValueError, OSError):  # a job that meets its damaged file will say so
            yield record.parent.name, read_json(record, ("overrides",))["overrides"]

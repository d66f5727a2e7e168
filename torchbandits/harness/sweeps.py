"""Which jobs a sweep runs, and what their folders are called.

TensorBoard lists jobs by those names, in a narrow column.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from os.path import commonprefix
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import DictConfig, OmegaConf

from torchbandits.harness import records
from torchbandits.harness.escape import for_folder
from torchbandits.harness.records import PLAN, job_title, read_file, split_override

Overrides = Sequence[str]

SELF_EXPLAINING = ("policy", "env", "env.path")  # their values stand first, without the key
# A file of the sweep or of its report may come to have a name that ends in one of these.
FILE_ENDINGS = (".json", ".yaml", ".md", ".png", ".pdf", ".tex", "report.csv", "ranks.csv")


def save_plan(sweep: Path, jobs: Sequence[Overrides], searched: Collection[str] = ()) -> None:
    """The overrides of each job, and the values of each key that differs among them.

    A sweeper that picks its jobs as it goes, such as Optuna's, knows only the keys `searched`.
    """
    values = varying([dict(map(split_override, job)) for job in jobs])
    swept = {key: each for key, each in values.items() if len(each) > 1}
    sweep.mkdir(parents=True, exist_ok=True)
    records.write_json(sweep / PLAN, {"swept": swept | {key: [] for key in searched}, "jobs": jobs})


def planned_jobs(sweep: Path) -> list[list[str]]:
    """The overrides of each job that the sweep was to run, where its grid can be read back."""
    try:
        if (sweep / PLAN).exists() and (jobs := read_file(sweep / PLAN)["jobs"]):
            return jobs
        hydra = yaml.safe_load((sweep / records.SWEEP).read_bytes())["hydra"]
        return BasicSweeper.split_arguments(sweep_overrides(hydra), max_batch_size=None)[0]
    except (OSError, ValueError, yaml.YAMLError, KeyError, TypeError, HydraException):
        return []  # not a sweep, or one by glob(…) or by a sweeper with a syntax of its own


def sweep_overrides(hydra: Any) -> list[Override]:
    """Those of the sweeper's config and of the command line. `hydra` is that node, as dicts."""
    listed = [f"{key}={value}" for key, value in (hydra["sweeper"].get("params") or {}).items()]
    return parsed(listed + hydra["overrides"]["task"])


def parsed(overrides: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(overrides)


def varying(settings: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """The values of each key that differs among the `settings`, or that some of them lack."""
    values = {key: {one.get(key) for one in settings} for one in settings for key in one}
    return {
        k: sorted(v for v in each if v is not None) for k, each in values.items() if len(each) > 1
    }


def plan_grid(grid: list[list[str]], config: DictConfig, loader: ConfigLoader) -> list[list[str]]:
    """Each job keeps the keys that its config has. A key that no job has is an error.

    Composing is slow, so it is done for each choice of groups, and values are then looked up.
    """
    groups = loader.list_groups("")

    def sets_value(override: str) -> bool:
        return bool(re.match(r"[\w.]+=", override)) and _key(override) not in groups

    @cache
    def composed(choices: tuple[str, ...]) -> tuple[Overrides, Any]:
        """The choices that apply, and their config."""
        try:
            return choices, OmegaConf.to_container(loader.load_sweep_config(config, list(choices)))
        except ConfigCompositionException as error:
            kept = tuple(c for c in choices if f"Could not override '{_key(c)}'" not in str(error))
            if kept == choices:
                raise
            return composed(kept)

    def applicable(overrides: Overrides) -> tuple[str, ...]:
        choices, its_config = composed(tuple(item for item in overrides if not sets_value(item)))
        values = [item for item in overrides if sets_value(item)]
        kept = [*choices, *(item for item in values if not _lacks(its_config, item, values))]
        return tuple(item for item in overrides if item in kept)

    jobs = [list(job) for job in dict.fromkeys(map(applicable, grid))]
    used = {_key(override) for job in jobs for override in job}
    if unused := [item for item in grid[0] if _key(item) not in used]:
        loader.load_sweep_config(config, [*jobs[0], *unused])  # Hydra says what is wrong
    save_plan(Path(str(config.hydra.sweep.dir)), jobs)
    return jobs


def _lacks(node: Any, override: str, overrides: Overrides) -> bool:
    """Whether a config surely has no place for `override`, whatever the others put in it."""
    if _key(override).startswith(tuple(f"{_key(item)}." for item in overrides)):
        return False
    for part in _key(override).split("."):
        if not isinstance(node, dict):
            return False
        if part not in node:
            return True
        node = node[part]
    return False


def _key(override: str) -> str:
    return override.partition("=")[0]


def job_folder(sweep: Path, overrides: list[str], number: int) -> str:
    """The folder that this job has from an earlier launch, or else a short name that is free."""
    plan, taken = read_file(sweep / PLAN, ("swept", "jobs")), dict(_earlier_jobs(sweep))
    swept, values = plan["swept"], dict(map(split_override, overrides))
    shown = {key: short_value(values[key], swept[key]) for key in swept if key in values}
    words = []
    if not plan["jobs"]:  # a search may try the same values twice, even at the same time
        words, shown = [f"{number:03}"], {key: rounded(value) for key, value in shown.items()}
    words += [shown.pop(key) for key in SELF_EXPLAINING if key in shown]
    words += [f"{short_keys(swept)[key]}={value}" for key, value in sorted(shown.items())]
    short, full = for_folder(",".join(words) or "job"), for_folder(job_title(overrides, ","))
    for name in taken if plan["jobs"] else (short, full):
        if name in taken and job_title(taken[name]) == job_title(overrides):
            return name
    if short not in taken and not short.endswith(FILE_ENDINGS):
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
    folders = re.sub("[^/]*$", "", commonprefix(paths))  # noqa: RUF071, as that cuts a part name off
    extensions = {_extension(path) for path in paths}
    shared = extensions.pop() if len(extensions) == 1 else ""
    return value.strip("'\"").removeprefix(folders).removesuffix(shared) or value


def rounded(value: str) -> str:
    """A search draws numbers of 17 digits."""
    with suppress(ValueError):
        return f"{float(value):.3g}" if "." in value and len(value) > 8 else value
    return value


def _extension(path: str) -> str:
    found = re.search(r"(\.[A-Za-z]+)+$", path.strip("'\""))
    return found[0] if found else ""


def _earlier_jobs(sweep: Path) -> Iterator[tuple[str, list[str]]]:
    """The name of each folder that a job has used, and that job's overrides."""
    for record in (
        *sorted(sweep.glob(f"*/{records.FAILURE}")),
        *sorted(sweep.glob(f"*/{records.JOB}")),
    ):
        with suppress(ValueError, OSError):  # a job that meets its damaged file will say so
            yield record.parent.name, read_file(record, ("overrides",))["overrides"]

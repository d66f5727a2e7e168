"""From every combination of a sweep's values to the jobs that differ."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig

from torchbandits.harness.sweeps.plan import Plan

Overrides = tuple[str, ...]


def plan_grid(grid: list[list[str]], config: DictConfig, loader: ConfigLoader) -> list[list[str]]:
    """The overrides of each job, which are also written to the sweep's folder."""
    jobs = distinct_jobs(grid, lambda overrides: loader.load_sweep_config(config, list(overrides)))
    Plan.of_grid(jobs).save(Path(str(config.hydra.sweep.dir)))
    return jobs


def distinct_jobs(grid: list[list[str]], compose: Callable[[Overrides], object]) -> list[list[str]]:
    """Each job keeps the keys that its config has. A key that no job has is an error."""
    refusals: dict[str, ConfigCompositionException] = {}

    @cache
    def applicable(overrides: Overrides) -> Overrides:
        try:
            compose(overrides)
        except ConfigCompositionException as error:
            if (refused := _refused(error, overrides)) is None:
                raise
            refusals.setdefault(_key(refused), error)
            return applicable(tuple(item for item in overrides if item != refused))
        return overrides

    jobs: list[Overrides] = []
    for overrides in grid:
        # Composing is slow, and the values of the keys that a job lacks make no other job.
        if not any(set(job) <= set(overrides) for job in jobs):
            jobs.append(applicable(tuple(overrides)))
    used = {_key(override) for job in jobs for override in job}
    for key, error in refusals.items():
        if key not in used:
            raise error
    return [list(job) for job in jobs]


def _refused(error: BaseException, overrides: Sequence[str]) -> str | None:
    """The override whose key Hydra did not find in the config, if that is what `error` says."""
    named = (item for item in overrides if f"Could not override '{_key(item)}'" in str(error))
    return next(named, None)


def _key(override: str) -> str:
    return override.partition("=")[0]

"""What a sweep is about to run. It lies in the sweep's folder, for its jobs and its report."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from torchbandits.harness.jobs.records import PLAN, read_json, split_override, write_json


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

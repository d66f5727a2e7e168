"""The files in a job's folder, and the record of what the job was asked to do."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from torchbandits.editions import FIRST_EDITION
from torchbandits.files import replacing

FORMAT = 1

JOB = "job.json"
CHECKPOINT = "last.ckpt"
CURVES = "curves.npz"
SUMMARY = "summary.json"  # written last, so it marks a finished job
FAILURE = "failure.json"
SWEEP = "multirun.yaml"  # Hydra's own record of a grid
PLAN = "sweep.json"
EVENTS = "events.out.tfevents"


@dataclass(frozen=True)
class Job:
    """`config` is resolved. `choices` names the option taken from each config group."""

    config: dict[str, Any]
    choices: dict[str, str]
    overrides: list[str]
    inputs: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file, by its key

    def save(self, folder: Path) -> None:
        write_json(folder / JOB, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        fields = ("config", "choices", "overrides", "inputs")
        content = read_json(folder / JOB, fields)
        content["config"].setdefault("edition", FIRST_EDITION)
        return cls(*(content[name] for name in fields))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False)
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """The content of a file of this format that has all of `keys`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    require_format(path, content, keys)
    return content


def require_format(
    path: Path, content: object, keys: tuple[str, ...] = (), latest: int = FORMAT
) -> None:
    if not isinstance(content, Mapping) or "format" not in content:
        raise ValueError(f"{path} was not written by torchbandits")
    if content["format"] not in range(1, latest + 1):
        raise ValueError(f"{path} has format {content['format']}, and this version is at {latest}")
    if missing := [key for key in keys if key not in content]:
        raise ValueError(f"{path} is damaged: it has no {missing[0]}")


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def split_override(override: str) -> tuple[str, str]:
    """`+policy/estimator=ridge` -> `("policy.estimator", "ridge")`."""
    key, _, value = override.partition("=")
    return key.lstrip("+~").replace("/", "."), value


def job_title(overrides: list[str], separator: str = " ") -> str:
    """The same for every launch of a job, whatever the order of its overrides."""
    kept = [item for item in overrides if split_override(item)[0] != "resume"]
    kept.sort(key=lambda item: (not item.startswith("policy="), item))
    return separator.join(kept) or "default"

"""The files in a job's folder, the record of what it was asked to do, and when it may resume."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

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
FORMATS = {JOB: 2, CHECKPOINT: 3}  # other files are at `FORMAT`

OBJECT = "_object_"  # in a config, it names what was passed to `run` as a Python object

GROUPS = ("env", "features", "policy")
# These leave the rounds played so far valid, so a resumed job may change them.
FREE_KEYS = (
    *("horizon", "hindsight", "checkpoint_seconds"),
    *("device", "compile", "kernels", "tile_megabytes", "threads"),
)
FIXED_KEYS = (
    "runs",
    "seed",
    "delay",
    "batch",
    "dtype",
    "preparation",
    "chart_points",
    "chart_spacing",
)
TOP_LEVEL_KEYS = (*GROUPS, *FREE_KEYS, *FIXED_KEYS, "resume")


@dataclass(frozen=True)
class Job:
    """`config` is resolved. `choices` names the option taken from each config group."""

    config: dict[str, Any]
    choices: dict[str, str]
    overrides: list[str]
    inputs: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each, by its key
    converted_from: int | None = None  # 1 or 2 if it began with version 0.1.0's or 0.2.0's defaults

    def save(self, folder: Path) -> None:
        write_json(folder / JOB, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        fields = ("config", "choices", "overrides", "inputs")
        content = read_file(folder / JOB, fields)
        if content["format"] < FORMATS[JOB]:
            from torchbandits.migrate.jobs import job_record  # it loads torch

            content = job_record(content)
        return cls(*(content[name] for name in fields), content.get("converted_from"))  # type: ignore[call-arg]


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    content = {"format": FORMATS.get(path.name, FORMAT), **content}
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")


def read_file(path: Path, keys: Iterable[str] = (), load: Callable[[Any], Any] = json.load) -> Any:
    """The content of any of a job's files, if it is of a known format and has all of `keys`."""
    with path.open("rb") as file:
        try:
            content = load(file)
        except Exception as error:  # an unpickler's errors are of many kinds
            raise ValueError(
                f"{path} is damaged, or holds more than tensors and plain values"
            ) from error
    latest = FORMATS.get(path.name, FORMAT)
    if not isinstance(content, Mapping) or "format" not in content:
        raise ValueError(f"{path} was not written by torchbandits")
    if content["format"] not in range(1, latest + 1):
        raise ValueError(f"{path} has format {content['format']}, and this version is at {latest}")
    if missing := [key for key in keys if key not in content]:
        raise ValueError(f"{path} is damaged: it has no {missing[0]}")
    return content


def flatten(node: Any, prefix: str = "", lists: bool = False) -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key. With `lists`, an item's place in one counts as a key."""
    for key, value in enumerate(node) if isinstance(node, list) else node.items():
        if isinstance(value, Mapping) or (lists and isinstance(value, list)):
            yield from flatten(value, f"{prefix}{key}.", lists)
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


def resumed(asked: Job, source: Path, whole_config: bool) -> Job:
    """The job saved in `source`, with the free keys that `asked` sets.

    The saved config fills in whatever the command line leaves out, unless `whole_config`.
    """
    if (source / PLAN).is_file() or (source / SWEEP).is_file():
        raise ValueError(f"{source} holds a sweep; add resume={source} to the command that ran it")
    if not (source / JOB).is_file():
        raise FileNotFoundError(f"resume={source} is not a job's folder: it has no {JOB}")
    saved = Job.load(source)
    given = {split_override(override)[0] for override in asked.overrides}
    whole_config = whole_config or "experiment" in given

    def is_given(key: str) -> bool:
        if saved.converted_from is not None:  # the configs' own keys and values have changed since
            return key in given
        return whole_config or any(f"{key}.".startswith(f"{name}.") for name in given)

    _require_same(saved, asked, is_given, source)
    free = {key: asked.config[key] for key in FREE_KEYS if is_given(key) and key in asked.config}
    job = with_inputs(replace(saved, config=saved.config | free, inputs=asked.inputs))
    for key, digest in saved.inputs.items():
        if job.inputs.get(key, digest) != digest:
            raise ValueError(f"what {key} names has changed since the job in {source} began")
    return job


def single_job(
    asked: Job, folder: Path, resume: object, whole_config: bool = False
) -> tuple[Job, Path | None]:
    """The job to play in `folder`, outside a sweep, and the folder that it goes on from.

    It may take the place of a finished job, but not of work that could be resumed.
    """
    source = None if resume is None else Path(str(resume))
    job = with_inputs(asked) if source is None else resumed(asked, source, whole_config)
    is_unfinished = (folder / CHECKPOINT).exists() and not (folder / SUMMARY).exists()
    if is_unfinished and (source is None or not source.samefile(folder)):
        raise ValueError(
            f"{folder} holds an unfinished job; go on with resume={folder}, "
            "or choose another hydra.run.dir"
        )
    return job, source


def with_inputs(job: Job) -> Job:
    """Note the content of every file that the config names, such as data or a map's weights."""
    inputs = dict(job.inputs)
    for key, value in flatten({group: job.config.get(group) for group in GROUPS}, lists=True):
        path = Path(os.path.expanduser(str(value)))  # noqa: PTH111, as any text may stand here
        if isinstance(value, str) and os.path.isfile(path):  # noqa: PTH113
            with path.open("rb") as file:
                inputs[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return replace(job, inputs=inputs)


def _require_same(saved: Job, asked: Job, is_given: Callable[[str], bool], source: Path) -> None:
    """Of a converted job only the typed keys are compared, so the groups' choices count too."""
    before, now = dict(flatten(saved.config)), dict(flatten(asked.config))
    if saved.converted_from is not None:
        before |= {group.replace("/", "."): name for group, name in saved.choices.items()}
        now |= {group.replace("/", "."): name for group, name in asked.choices.items()}
    for key in before | now:
        if key not in FREE_KEYS and is_given(key) and before.get(key) != now.get(key):
            if saved.choices.get(group := key.partition(".")[0]) != asked.choices.get(group):
                key, before, now = group, saved.choices, asked.choices
            was, becomes = f"{key}={before.get(key)}", f"{key}={now.get(key)}"
            raise ValueError(f"cannot resume with {becomes}: the job in {source} has {was}")

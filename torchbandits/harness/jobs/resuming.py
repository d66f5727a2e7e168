"""Deciding whether a job goes on from a folder, and with which config."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torchbandits.editions import CURRENT_EDITION
from torchbandits.harness.jobs.records import (
    CHECKPOINT,
    JOB,
    PLAN,
    SUMMARY,
    SWEEP,
    Job,
    flatten,
    split_override,
)

# These leave the rounds played so far valid, so a resumed job may change them.
FREE_KEYS = (
    "horizon",
    "device",
    "compile",
    "kernels",
    "hindsight",
    "tile_megabytes",
    "threads",
    "checkpoint_seconds",
)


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

    # An older job keeps its edition. It knows nothing of the keys that were added since, and it
    # spells out defaults that a null now stands for.
    unset = {key for key, value in flatten(asked.config) if value is None}
    known = dict(flatten(saved.config)).keys() - {"edition", *unset}
    is_older = saved.config["edition"] != CURRENT_EDITION

    def is_given(key: str) -> bool:
        if is_older and key not in known:
            return key in given
        return whole_config or any(f"{key}.".startswith(f"{name}.") for name in given)

    _require_same(saved, asked, is_given, source)
    free = {key: asked.config[key] for key in FREE_KEYS if is_given(key) and key in asked.config}
    job = with_inputs(replace(saved, config=saved.config | free))
    for key, digest in saved.inputs.items():
        if job.inputs.get(key, digest) != digest:
            raise ValueError(f"the file at {key} has changed since the job in {source} began")
    return job


def require_replaceable(folder: Path) -> None:
    """A new job may take the place of a finished one, but not of work that could be resumed."""
    if (folder / CHECKPOINT).exists() and not (folder / SUMMARY).exists():
        raise ValueError(
            f"{folder} holds an unfinished job; go on with resume={folder}, "
            "or choose another hydra.run.dir"
        )


def with_inputs(job: Job) -> Job:
    """Note the content of the files that the job reads."""
    inputs = {}
    for key, value in flatten(job.config):
        if key.endswith(".path") and isinstance(value, str) and Path(value).is_file():
            with Path(value).open("rb") as file:
                inputs[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return replace(job, inputs=inputs)


def _require_same(saved: Job, asked: Job, is_given: Callable[[str], bool], source: Path) -> None:
    before, now = dict(flatten(saved.config)), dict(flatten(asked.config))
    differing = [
        key
        for key in before | now
        if key not in FREE_KEYS and is_given(key) and before.get(key) != now.get(key)
    ]
    if not differing:
        return
    key = differing[0]
    was, becomes = before.get(key), now.get(key)
    group = key.partition(".")[0]
    if saved.choices.get(group) != asked.choices.get(group):
        key, was, becomes = group, saved.choices.get(group), asked.choices.get(group)
    raise ValueError(f"cannot resume with {key}={becomes}: the job in {source} has {key}={was}")

"""`torchbandits.run`: a job from Python, with its curves as DataFrames."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf.errors import OmegaConfBaseException
from torch import nn

from torchbandits.harness.building import DEFAULT_FEATURES
from torchbandits.harness.configs import asked_job, compose
from torchbandits.harness.curves import Arrays, load_curves
from torchbandits.harness.errors import describe
from torchbandits.harness.job import in_words, run_job
from torchbandits.harness.records import CURVES, OBJECT, Job, flatten, single_job

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ONE_JOB = (
    "run plays one job. For a sweep, call it in a loop with hydra.run.dir=SWEEP/NAME, "
    "and then torchbandits-report SWEEP"
)


@dataclass(frozen=True, repr=False)
class Result:
    """A finished job. `summary` is its `summary.json`, and `folder` is as the command writes it."""

    folder: Path
    summary: dict[str, Any]
    curves: Arrays

    @cached_property
    def regret(self) -> pd.DataFrame:
        """The regret so far: rounds by runs."""
        rounds = pd.Index(self.curves["regret_rounds"], name="round")
        return pd.DataFrame(self.curves["regret"].T, rounds).rename_axis(columns="run")

    @cached_property
    def q(self) -> pd.DataFrame:
        """The weights, as their mean over runs: sampled rounds by maps, if there are any."""
        rounds = pd.Index(self.curves["sample_rounds"], name="round")
        maps = pd.Index(self.summary.get("models", []), name="map")
        return pd.DataFrame(self.curves.get("q"), rounds, maps)

    @cached_property
    def figures(self) -> dict[str, "Figure"]:
        """Those of the job's report by name, such as "regret" and "q". A notebook shows them."""
        from torchbandits.harness.reports.figures import sheets
        from torchbandits.harness.reports.results import read_jobs

        return {sheet.name: sheet.figure() for sheet in sheets(read_jobs(self.folder)[0])}

    def __repr__(self) -> str:
        return f"{in_words(self.summary)}\nin {self.folder}"


def run(
    *overrides: str,
    features: Mapping[str, Any] | None = None,
    env: Callable[..., Any] | None = None,
    policy: Callable[..., Any] | None = None,
    progress: bool = True,
) -> Result:
    """Play one job, as the `torchbandits` command does with the same `overrides`.

    `features` holds modules by name. They replace the default maps, and join any that an override
    names. `env` and `policy` take the place of a config's `_target_`, as in
    `env=partial(Labelled, contexts, labels)`. To resume such a job, pass the same objects again.

        result = run("env=digits", "policy=alexp", "horizon=300", features={"mine": module})
    """
    for override in overrides:
        if not isinstance(override, str):
            raise ValueError(f'an override is a string such as "horizon=300", not {override!r:.60}')
        if override in ("-m", "--multirun"):
            raise ValueError(ONE_JOB)
    try:
        config = compose(overrides)
        if config.hydra.mode == RunMode.MULTIRUN:
            raise ValueError(ONE_JOB)
        asked, folder = asked_job(config, config.hydra), Path(str(config.hydra.run.dir)).absolute()
    except (HydraException, OmegaConfBaseException) as error:
        raise ValueError(ONE_JOB if "--multirun" in str(error) else describe(error)) from None
    objects: dict[str, Any] = {
        k: v for k, v in {"env": env, "policy": policy}.items() if v is not None
    }
    job, source = single_job(_with_objects(asked, features, objects), folder, config.get("resume"))
    if features is not None:
        objects["features"] = {**(job.config["features"] or {}), **features}
    summary = run_job(job, folder, source, objects, progress)
    return Result(folder, summary, load_curves(folder / CURVES))


def _with_objects(job: Job, features: Mapping[str, Any] | None, makers: Mapping[str, Any]) -> Job:
    """The job as its folder is to record it: objects by their names, and weights by a digest."""
    config, choices, overrides = dict(job.config), dict(job.choices), list(job.overrides)
    for group, make in makers.items():
        if isinstance(make, nn.Module) or not callable(make):
            raise ValueError(f"{group} must be a class or a function that builds one: {make!r:.60}")
        if typed := [each for each in overrides if each.lstrip("+~").startswith(group)]:
            raise ValueError(f"{group} is passed as an object, so leave {typed[0]} out")
        choices = {key: name for key, name in choices.items() if not key.startswith(group)}
        choices[group] = _name(make)
        config[group] = {OBJECT: _name(make)}
    inputs = {}
    if features is not None:
        if not (isinstance(features, Mapping) and features):
            raise ValueError('features must name each map, as in features={"mine": module}')
        is_default = config["features"] == DEFAULT_FEATURES and "features=auto" not in overrides
        named = {str(name): {OBJECT: _name(entry)} for name, entry in features.items()}
        config["features"] = named if is_default else {**(config["features"] or {}), **named}
        choices["features"] = ", ".join(config["features"])
        modules = flatten(features, "features.")
        inputs = {key: _digest(each) for key, each in modules if isinstance(each, nn.Module)}
    return replace(job, config=config, choices=choices, inputs=inputs)


def _name(thing: Any) -> str:
    thing = getattr(thing, "func", thing)
    return getattr(thing, "__name__", type(thing).__name__)


def _digest(module: nn.Module) -> str:
    """Of its layers, as they print without any address, and of its weights."""
    digest = hashlib.sha256(re.sub("0x[0-9a-f]+", "", repr(module)).encode())
    for weights in module.state_dict().values():
        if isinstance(weights, torch.Tensor) and not nn.parameter.is_lazy(weights):
            digest.update(weights.to("cpu", torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()

"""One job from its config to its files: the checkpoint, the curves and the summary."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from torchbandits.devices import moved, pick_device
from torchbandits.evaluation import Hindsight
from torchbandits.files import replacing
from torchbandits.harness import building, records
from torchbandits.harness.configs import fast_imports
from torchbandits.harness.curves import regret_figures, save_curves
from torchbandits.harness.recorder import Recorder
from torchbandits.harness.records import CHECKPOINT, CURVES, FORMATS, SUMMARY, Job
from torchbandits.kernels import kernels_enabled, use_kernels
from torchbandits.migrate.jobs import job_checkpoint, old_job
from torchbandits.policies.blocks import set_budget
from torchbandits.recipe import Recipe
from torchbandits.state import restore, stored

COMPILING_ROUNDS = 2  # torch.compile works during these, so they are left out of the timing
SCRATCH_FILES = f".{'[0-9a-f]' * 32}.part.*"
SHOWN_MAPS = 3


def run_job(
    job: Job,
    folder: Path,
    source: Path | None = None,
    objects: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Play `job`, from the checkpoint in `source` if that has one, and return its summary.

    `objects` take the place of groups of the config. With None for `progress`, only a terminal
    gets a bar. The config and the checkpoint are checked before any file is changed.
    """
    config = building.checked({**job.config, **(objects or {})})
    with _process_settings(config):
        recorder, hindsight = _prepare(job, config, source)
        with fast_imports():  # Lightning takes seconds to load, so bad input is refused before it
            from torchbandits.harness.charts import Charts
            from torchbandits.harness.trainer import play_to_horizon
        with _sole_use(
            folder, keep_checkpoint=source is not None and source.resolve() == folder.resolve()
        ):
            job.save(folder)
            if source is not None and recorder.played:
                print(f"going on after round {recorder.played:,}", flush=True)
            save = partial(save_checkpoint, folder / CHECKPOINT, recorder)
            if recorder.finished:
                save()
            shown = {"leave": bool(progress), "disable": None if progress is None else not progress}
            size = {"initial": recorder.played, "total": recorder.horizon, "unit": " rounds"}
            with Charts(folder, recorder, job) as charts:
                with tqdm(desc=job.choices.get("policy"), **shown, **size) as bar:
                    play_to_horizon(recorder, charts, save, config["checkpoint_seconds"], bar)
                charts.write_scalars()
                charts.write_weights()
                charts.write_pictures()
            summary = summarise(job, recorder, hindsight)
            save_curves(folder / CURVES, recorder.curves())
            records.write_json(folder / SUMMARY, summary)
    return summary


def _process_settings(config: building.Config) -> ExitStack:
    """What a job sets for the whole process. It is put back, as the caller may be a notebook."""
    settings, threads, kernels = ExitStack(), torch.get_num_threads(), config["kernels"]
    settings.enter_context(use_kernels(kernels_enabled() if kernels is None else kernels))
    settings.enter_context(torch.random.fork_rng(devices=[]))
    set_budget(config["tile_megabytes"])
    settings.callback(set_budget, None)
    torch.set_num_threads(config["threads"] or threads)
    settings.callback(torch.set_num_threads, threads)
    return settings


def _prepare(
    job: Job, config: building.Config, source: Path | None
) -> tuple[Recorder, Hindsight | None]:
    path = (source or Path()) / CHECKPOINT
    saved = read_checkpoint(path) if source is not None and path.exists() else {}
    is_old = saved and saved["format"] < FORMATS[CHECKPOINT]
    old = old_job(saved, job.config, job.converted_from or 2) if is_old else None
    recipe = Recipe(old.recipe if old else saved.get("recipe"))
    environment, make_policy = building.build_environment(config, recipe)
    if old:
        saved = job_checkpoint(saved, old, environment.problem)
        recipe.sections |= Recipe(saved["recipe"]).sections
    simulation = building.simulation_on(config, environment, make_policy)
    hindsight = building.build_hindsight(config, environment)
    if saved:
        if saved["played"] > (environment.problem.horizon or 0):
            raise ValueError(f"horizon must be at least {saved['played']}, the rounds in {path}")
        try:
            restore(simulation, saved["simulation"])
        except (ValueError, RuntimeError, KeyError) as error:
            raise ValueError(f"{path} does not fit this job: {error}") from error
    simulation = moved(simulation, pick_device(config["device"], simulation.policy))
    recorder = Recorder(simulation, config["chart_points"], config["chart_spacing"])
    if saved:
        recorder.restore(saved)
    if config["compile"]:
        simulation.policy.compile_rounds()
        for _ in range(min(COMPILING_ROUNDS, recorder.horizon - recorder.played)):
            recorder.play(seconds=0, timed=False)
    return recorder, hindsight


@contextmanager
def _sole_use(folder: Path, keep_checkpoint: bool) -> Iterator[None]:
    """Lock the folder, and remove what an earlier job left, its half-written files included."""
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another job is running in {folder}") from None
    with held:
        names = [SUMMARY, CURVES, records.FAILURE, *([] if keep_checkpoint else [CHECKPOINT])]
        for file in (*(folder / name for name in names), *folder.glob(SCRATCH_FILES)):
            file.unlink(missing_ok=True)
        yield


def save_checkpoint(path: Path, recorder: Recorder) -> None:
    """If this fails or is killed, the checkpoint that was there stays whole."""
    simulation = recorder.simulation
    checkpoint = {
        "format": FORMATS[CHECKPOINT],
        "recipe": simulation.environment.problem.recipe.sections,
        "simulation": {key: _compact(tensor) for key, tensor in stored(simulation).items()},
        **recorder.stored(),
    }
    try:
        with replacing(path) as scratch, scratch.open("wb") as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        # torch meets a failed write again as it closes its archive, and raises that instead.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"could not write {path}, so the last one stays: {cause}") from error


def _compact(value: Any) -> Any:
    """Of a slice, torch would write the whole buffer."""
    is_slice = isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() > value.nbytes
    return value.clone() if is_slice else value


def read_checkpoint(path: Path) -> dict[str, Any]:
    """On the CPU. It holds only tensors and plain values, so opening it runs no code."""
    load = partial(torch.load, map_location="cpu", weights_only=True)
    return records.read_file(path, ("played", "seconds", "simulation", "curves"), load)


def summarise(job: Job, recorder: Recorder, hindsight: Hindsight | None) -> dict[str, Any]:
    simulation = recorder.simulation
    problem = simulation.policy.problem
    facts = simulation.environment.facts()
    summary = {
        "env": job.choices.get("env"),
        "policy": job.choices.get("policy"),
        "horizon": recorder.horizon,
        "runs": problem.runs,
        "seed": problem.seed,
        "maps": problem.layout.models,
        "facts": {name: value if math.isfinite(value) else None for name, value in facts.items()},
        "loop_seconds": recorder.seconds,
        **regret_figures("regret", simulation.regret.cpu().numpy()),
    }
    if (weights := simulation.policy.weights()) is not None:
        summary["models"] = list(simulation.policy.candidates)
        summary["q"] = weights.double().mean(0).tolist()
        if (true_model := simulation.environment.true_model()) is not None:
            summary["true_model"] = true_model.tolist()
    if simulation.slates is not None and simulation.slates.pacer is not None:
        summary["mean_cost"] = float(simulation.slates.pacer.mean_cost.mean())
    if recorder.probe is not None and recorder.probe.covered is not None:
        summary["covered"] = recorder.probe.covered
    if hindsight is not None:  # each run's regret less that of the map that did best in it
        alone = hindsight.regrets(recorder.horizon, simulation.regret.device)
        excess = (simulation.regret - alone.amin(-1)).cpu().numpy()
        by_map = dict(zip(hindsight.names, alone.mean(0).tolist(), strict=True))
        summary |= regret_figures("hindsight_regret", excess) | {"single_map_regret": by_map}
    return summary


def headline(summary: dict[str, Any]) -> str:
    return (
        f"regret {summary['regret_mean']:.4g} ± {summary['regret_stderr']:.2g}, "
        f"median {summary['regret_median']:.4g} ({summary['runs']:,} runs of "
        f"{summary['horizon']:,} rounds, {summary['loop_seconds']:.1f} s)"
    )


def in_words(summary: dict[str, Any]) -> str:
    lines = [f"{summary['policy']} on {summary['env']}: {headline(summary)}"]
    if "q" in summary and "true_model" not in summary:
        top = np.argsort(summary["q"])[::-1][:SHOWN_MAPS]
        weights = (f"{summary['models'][j]} {summary['q'][j]:.2f}" for j in top)
        lines.append(f"top maps: {', '.join(weights)}")
    if "mean_cost" in summary:
        lines.append(f"a decision cost {summary['mean_cost']:.4g} on average")
    if "covered" in summary:
        lines.append(f"the confidence set held throughout in {summary['covered']:.1%} of runs")
    if "hindsight_regret" in summary:
        mean, error = summary["hindsight_regret_mean"], summary["hindsight_regret_stderr"]
        lines.append(f"regret against the best single map in hindsight: {mean:.4g} ± {error:.2g}")
    facts = {name: value for name, value in summary["facts"].items() if value is not None}
    if (top := facts.pop("regret_is_shortfall_from_reward", None)) is not None:
        lines.append(f"a log hides the best arm, so regret is the shortfall from {top:g} a round")
    if (fixed := facts.pop("best_fixed_arm_regret", None)) is not None:
        lines.append(f"always playing the arm that is best overall has regret {fixed:.4g}")
    if facts:
        lines.append(", ".join(f"{name}: {value:,.6g}" for name, value in facts.items()))
    return "\n".join(lines)

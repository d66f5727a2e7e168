"""One job from its config to its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from torchbandits.devices import moved, pick_device
from torchbandits.evaluation import Hindsight
from torchbandits.harness.imports import fast_imports
from torchbandits.harness.jobs.building import build_hindsight, build_simulation
from torchbandits.harness.jobs.checkpoints import load_checkpoint, save_checkpoint
from torchbandits.harness.jobs.curves import save_curves
from torchbandits.harness.jobs.recorder import Recorder
from torchbandits.harness.jobs.records import CHECKPOINT, CURVES, FAILURE, SUMMARY, Job, write_json
from torchbandits.harness.jobs.settings import Settings
from torchbandits.harness.jobs.summary import hindsight_figures, summarise
from torchbandits.kernels import kernels_enabled, use_kernels
from torchbandits.policies import tiles

COMPILING_ROUNDS = 2  # torch.compile works during these, so they are left out of the timing


def run_job(job: Job, folder: Path, source: Path | None = None) -> dict[str, Any]:
    """Play `job`, from the checkpoint in `source` if that has one, and return its summary.

    The config and the checkpoint are checked before any file is changed.
    """
    settings = Settings.of(job.config)
    with use_kernels(kernels_enabled() if settings.kernels is None else settings.kernels):
        return _run(job, settings, folder, source)


def _run(job: Job, settings: Settings, folder: Path, source: Path | None) -> dict[str, Any]:
    recorder, hindsight = _prepare(job, settings, source)
    with fast_imports():  # Lightning takes seconds to load, so bad input is refused before it
        from torchbandits.harness.boards.charts import Charts
        from torchbandits.harness.jobs.trainer import play_to_horizon
    with _sole_use(folder):
        _clear(folder, keep_checkpoint=source is not None and source.samefile(folder))
        job.save(folder)
        if source is not None and recorder.played:
            print(f"going on after round {recorder.played:,}", flush=True)
        if recorder.finished:
            save_checkpoint(folder / CHECKPOINT, recorder)
        charts = Charts(folder, recorder, job)
        name = job.choices.get("policy", "")
        play_to_horizon(recorder, charts, folder / CHECKPOINT, settings.checkpoint_seconds, name)
        charts.finish()
        summary = summarise(job, recorder)
        if hindsight is not None:
            summary |= hindsight_figures(hindsight, recorder)
        save_curves(folder / CURVES, recorder.curves())
        write_json(folder / SUMMARY, summary)
    return summary


def _prepare(
    job: Job, settings: Settings, source: Path | None
) -> tuple[Recorder, Hindsight | None]:
    tiles.set_budget(settings.tile_megabytes)
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
    simulation = build_simulation(job.config)
    simulation = moved(simulation, pick_device(settings.device, simulation.policy.problem))
    hindsight = build_hindsight(job.config, simulation.environment)
    recorder = Recorder(simulation, settings.chart_points, settings.chart_spacing)
    if source is not None and (source / CHECKPOINT).exists():
        load_checkpoint(source / CHECKPOINT, recorder)
    if settings.compile:
        simulation.policy.compile_rounds()
        for _ in range(min(COMPILING_ROUNDS, recorder.horizon - recorder.played)):
            recorder.play(seconds=0)
    return recorder, hindsight


@contextmanager
def _sole_use(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(f"another job is running in {folder}") from None
    try:
        yield
    finally:
        lock.release()


def _clear(folder: Path, keep_checkpoint: bool) -> None:
    """Remove what an earlier job left, its half-written files included."""
    for name in (SUMMARY, CURVES, FAILURE, *([] if keep_checkpoint else [CHECKPOINT])):
        (folder / name).unlink(missing_ok=True)
    for scratch in folder.glob(f".{'[0-9a-f]' * 32}.part.*"):
        scratch.unlink()

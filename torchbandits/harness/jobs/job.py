"""One job from its config to its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from torchbandits.evaluation import Hindsight
from torchbandits.harness.building import build_hindsight, build_simulation
from torchbandits.harness.checkpoints import load_checkpoint, save_checkpoint
from torchbandits.harness.curves import save_curves
from torchbandits.harness.imports import swift_imports
from torchbandits.harness.recorder import Recorder
from torchbandits.harness.records import CHECKPOINT, CURVES, FAILURE, SUMMARY, Job, write_json
from torchbandits.harness.settings import Settings, pick_device
from torchbandits.harness.summary import hindsight_figures, summarise
from torchbandits.policies import tiles

COMPILING_ROUNDS = 2  # played before the clock starts


def run_job(job: Job, folder: Path, source: Path | None = None) -> dict[str, Any]:
    """Play `job`, from the checkpoint in `source` if that has one, and return its summary.

    Whatever can be refused is refused before a file is touched.
    """
    settings = Settings.of(job.config)
    recorder, hindsight = _prepare(job, settings, source)
    with swift_imports():  # Lightning takes seconds to load, so refusals come first
        from torchbandits.harness.charts import Charts
        from torchbandits.harness.trainer import play_to_horizon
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
    simulation = build_simulation(job.config).to(pick_device(settings.device))
    hindsight = build_hindsight(job.config, simulation.environment)
    recorder = Recorder(simulation, settings.chart_points)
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

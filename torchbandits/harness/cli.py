"""The `torchbandits` command. Torch loads only once a job starts, so `--help` is quick."""

import math
import shlex
import shutil
import sys
from functools import cache
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from torchbandits.harness import records
from torchbandits.harness.configs import (
    Destination,
    asked_job,
    fast_imports,
    run_with_hydra,
    task_overrides,
)
from torchbandits.harness.errors import describe, one_line_errors
from torchbandits.harness.records import FAILURE, SUMMARY, Job, job_title, read_file

CONFIG_NAME = "config"


def main() -> None:
    with one_line_errors("torchbandits"):
        try:
            run_with_hydra(task, CONFIG_NAME)
        except (KeyboardInterrupt, SystemExit):
            _say_how_to_resume()
            raise
        if Destination.is_sweep and Destination.folder is not None:
            _end_sweep(Destination.folder)


def task(config: DictConfig) -> float:
    """What Hydra calls for each job, in this process or in a launcher's.

    It returns the mean regret, for a sweeper to minimise. That of a failed job is infinite.
    """
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    if hydra.mode != RunMode.MULTIRUN:
        asked, whole_config = asked_job(config, hydra), hydra.job.config_name != CONFIG_NAME
        return _play(*records.single_job(asked, folder, config.get("resume"), whole_config), folder)
    try:
        return _play_in_sweep(asked_job(config, hydra), folder)
    except Exception as error:  # the launcher goes on with the other jobs
        failure = {"overrides": task_overrides(hydra), "error": describe(error)}
        records.write_json(folder / FAILURE, failure)
        return math.inf


def _play_in_sweep(asked: Job, folder: Path) -> float:
    """Skip the job if it has finished, and resume it if it was stopped."""
    title = job_title(asked.overrides)
    if not (folder / records.JOB).exists():
        return _play(records.with_inputs(asked), None, folder, title)
    job = records.resumed(asked, folder, whole_config=True)
    if not (folder / SUMMARY).exists() or job.config != Job.load(folder).config:
        return _play(job, folder, folder, title)
    (folder / FAILURE).unlink(missing_ok=True)
    print(f"{title}: finished before", flush=True)
    return read_file(folder / SUMMARY, ("regret_mean",))["regret_mean"]


def _play(job: Job, source: Path | None, folder: Path, title: str = "") -> float:
    """A job of a sweep has a `title`, and gets only one line."""
    if sys.stderr.isatty() and Destination.folder is not None:  # someone may want to watch
        _say_once(_tensorboard_command(Destination.folder, "To watch"))
    with fast_imports():
        from torchbandits.harness.job import headline, in_words, run_job
    summary = run_job(job, folder, source)
    if title:
        print(f"{title}: {headline(summary)}", flush=True)
    else:
        print(in_words(summary), _tensorboard_command(folder), sep="\n")
    return summary["regret_mean"]


def _end_sweep(folder: Path) -> None:
    """Report on the jobs that finished, and fail if any did not."""
    if any(not file.with_name(FAILURE).exists() for file in folder.glob(f"*/{SUMMARY}")):
        from torchbandits.harness.report import write_report

        print("", write_report(folder, folder), _tensorboard_command(folder), sep="\n")
    if failures := sorted(folder.glob(f"*/{FAILURE}"), key=lambda path: path.stat().st_mtime):
        first = read_file(failures[0], ("overrides", "error"))
        Destination.remove_if_unused()
        cause = f"{job_title(first['overrides'])}: {first['error']}"
        raise ValueError(f"not every job finished; the first to fail was {cause}")


def _say_how_to_resume() -> None:
    folder = Destination.folder
    if folder is None or not folder.exists():
        return
    resume = shlex.quote(f"resume={_shortened(folder)}")
    if Destination.is_sweep:
        print(f"torchbandits: stopped; to go on, add {resume} to this command", file=sys.stderr)
    elif (folder / records.CHECKPOINT).exists():
        print(f"torchbandits: stopped; to go on, run: torchbandits {resume}", file=sys.stderr)


@cache
def _say_once(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _tensorboard_command(folder: Path, purpose: str = "To see the charts") -> str:
    beside = Path(sys.executable).with_name("tensorboard")
    program = "tensorboard" if shutil.which("tensorboard") == str(beside) else _shortened(beside)
    return f"{purpose}: {shlex.join([program, '--logdir', _shortened(folder)])}"


def _shortened(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

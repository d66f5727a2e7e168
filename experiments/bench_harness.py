"""What Lightning, live charts and checkpoints add to a job's rounds."""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
from collections.abc import Callable
from unittest import mock

import timing

from torchbandits.evaluation import Simulation
from torchbandits.harness import cli
from torchbandits.harness.recorder import Recorder

JOBS = (
    "policy=alexp runs=100",
    "policy=evidence runs=100 horizon=1000",
    "policy=evidence env.degree=40 env.terms=3 runs=10",
    "env=logistic policy=ofu_ecolog runs=1000",
)


def words(overrides: str, folder: str, arguments: argparse.Namespace) -> list[str]:
    machine = f"device={arguments.device}", f"threads={arguments.threads}"
    return [*overrides.split(), *machine, f"hydra.run.dir={folder}"]


def timed(method: Callable, spans: list[tuple[float, float]], clock: Callable) -> Callable:
    def call(*given: object) -> object:
        start, result = clock(), method(*given)
        spans.append((start, clock()))
        return result

    return call


def seconds(overrides: str, arguments: argparse.Namespace) -> tuple[float, float]:
    """Of one job: the time inside its rounds, and all the time from the first to after the last."""
    rounds, steps, clock = [], [], timing.CLOCKS[arguments.clock]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(sys, "argv", ["torchbandits", *words(overrides, folder, arguments)]),
        mock.patch.object(Simulation, "advance", timed(Simulation.advance, rounds, clock)),
        mock.patch.object(Recorder, "play", timed(Recorder.play, steps, clock)),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        cli.main()
    return sum(end - start for start, end in rounds), steps[-1][1] - steps[0][0]


def overhead(arguments: argparse.Namespace) -> str:
    rows = []
    for overrides in JOBS:
        seconds(f"{overrides} horizon=8", arguments)  # loads the kernels
        pairs = [seconds(overrides, arguments) for _ in range(arguments.repeats)]
        added = statistics.median(whole / bare - 1 for bare, whole in pairs)
        bare = statistics.median(bare for bare, _ in pairs)
        rows.append([f"`{overrides}`", timing.duration(bare), f"{added:.1%}"])
    return timing.markdown_table(["Job", "Its rounds", "Added"], rows)


if __name__ == "__main__":
    print(overhead(timing.parse(timing.parser(__doc__))))

"""What Lightning and logging add to a job's rounds, and how long the command takes to start."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import timing
from regret import simulation

from torchbandits.environments import Digits, Legendre, Logistic
from torchbandits.policies.logistic import ofu_ecolog
from torchbandits.policies.selection import ALEXP, Evidence

JOBS = {
    "env=legendre env.degree=10 env.terms=2 policy=alexp runs=100": (
        ALEXP,
        partial(Legendre, degree=10, terms=2, runs=100),
    ),
    "env=logistic env.dim=2 env.arms=20 env.norm=5 policy=ofu_ecolog runs=100": (
        ofu_ecolog,
        partial(Logistic, dim=2, arms=20, norm=5, runs=100),
    ),
    "env=digits policy=evidence runs=3": (Evidence, partial(Digits, runs=3)),
}


def command(*words: str) -> None:
    program = Path(sys.executable).with_name("torchbandits")
    subprocess.run([program, *words], check=True, capture_output=True)


def loop_seconds(overrides: str, arguments: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        machine = f"device={arguments.device}", f"threads={arguments.threads}"
        command(*overrides.split(), *machine, f"hydra.run.dir={folder}")
        return json.loads(Path(folder, "summary.json").read_text())["loop_seconds"]


def overhead_row(overrides: str, arguments: argparse.Namespace) -> list[str]:
    policy, make = JOBS[overrides]
    bare, logged = [], []
    for _ in range(arguments.repeats):  # in turn, so that both meet the same load
        playing = simulation(policy, make(), arguments.device)
        work = partial(playing.play, playing.environment.problem.horizon)
        bare.append(timing.measure(work, 1, warmups=0).seconds)
        logged.append(loop_seconds(overrides, arguments))
    times = statistics.median(bare), statistics.median(logged)
    return [f"`{overrides}`", *map(timing.duration, times), f"{times[1] / times[0]:.2f}×"]


def main() -> None:
    arguments = timing.parse(timing.parser(__doc__))
    rows = [overhead_row(overrides, arguments) for overrides in JOBS]
    print(timing.markdown_table(["Job", "Bare loop", "As a job", "Ratio"], rows) + "\n")
    starts = {
        "`import torch`": partial(subprocess.run, [sys.executable, "-c", "import torch"]),
        "`torchbandits --help`": partial(command, "--help"),
        "a job of one round": partial(loop_seconds, "horizon=1", arguments),
    }
    times = [timing.measure(work, arguments.repeats).seconds for work in starts.values()]
    print(timing.markdown_table(list(starts), [list(map(timing.duration, times))]))


if __name__ == "__main__":
    main()

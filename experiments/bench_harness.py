"""What live charts add to a job's rounds, its start-up, and a check of the README's figure."""

import argparse
import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
import timing
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torchbandits.evaluation import Simulation
from torchbandits.features import TextEmbedding
from torchbandits.harness import cli
from torchbandits.harness.recorder import Recorder

ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "google-t5/t5-small")
MANY_MAPS = "env.degree=40 env.terms=3 runs=10"
JOBS = (
    "policy=alexp runs=100",
    "policy=evidence runs=100 horizon=1000",
    f"policy=alexp {MANY_MAPS}",
    f"policy=evidence {MANY_MAPS}",
    "env=logistic policy=ofu_ecolog runs=1000",
    "env=digits policy=evidence horizon=600",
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


def start_up(arguments: argparse.Namespace) -> str:
    program = str(Path(sys.executable).with_name("torchbandits"))
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "`import torch`": [sys.executable, "-c", "import torch"],
            "`torchbandits --help`": [program, "--help"],
            "a job of one round": [program, *words("horizon=1", folder, arguments)],
        }
        run = partial(subprocess.run, check=True, capture_output=True)
        times = [
            timing.measure(partial(run, each), arguments.repeats) for each in commands.values()
        ]
    return timing.markdown_table(list(commands), [[timing.duration(t.seconds) for t in times]])


def encoders(arguments: argparse.Namespace) -> str:
    """Which encoder is the right one, as a classifier finds that is shown the labels."""
    if arguments.data is None:
        return "The encoders need --data."
    rows = pd.read_csv(arguments.data / "banking77" / "test.csv")
    classifier = make_pipeline(StandardScaler(), RidgeClassifierCV([10, 100, 1000]))
    folds, table = StratifiedKFold(3, shuffle=True, random_state=0), []
    for model in ENCODERS:
        features = TextEmbedding(model)(list(rows.text.str.strip())).cpu().numpy()
        accuracy = cross_val_score(classifier, features, rows.category, cv=folds).mean()
        table.append([model, f"{accuracy:.1%}"])
    return timing.markdown_table(["Encoder", "Accuracy with labels"], table)


if __name__ == "__main__":
    options = timing.parser(__doc__)
    options.add_argument("--data", type=Path, help="the folder that holds banking77")
    timing.print_tables(options, {"overhead": overhead, "start": start_up, "encoders": encoders})

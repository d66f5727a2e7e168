"""What a job shows in TensorBoard. Tags are the same for every policy, so a sweep overlays."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter, summary

from torchbandits.harness.curves import Arrays
from torchbandits.harness.escape import for_markdown, for_tag
from torchbandits.harness.pictures import (
    confidence_ellipse,
    leaders_picture,
    leading_maps,
    map_styles,
    weights_heatmap,
)
from torchbandits.harness.recorder import ARRAYS, Recorder
from torchbandits.harness.records import EVENTS, Job, flatten

LISTED_WEIGHTS = 20
HYPERPARAMETERS = ("env", "features", "policy", "seed", "dtype", "delay", "batch")
LAYOUT = {
    "regret": {
        "Mean regret, and the middle 80% of runs": [
            "Margin",
            ["regret/mean", "regret/p10", "regret/p90"],
        ]
    },
    "weights": {"The leading maps together": ["Multiline", ["top_maps.*/.*"]]},
}

LEADERS = 5
LEAST_WEIGHT = 0.02  # among thousands of maps of about equal weight, the leaders change at random
MOST_CHARTS = 20  # beyond these, only a map that comes first gets one


class Charts:
    """Writes from the recorder's curves, so a resumed job shows its earlier rounds too.

    The weights shown are the mean over runs, or the first run's where each has its own true map.
    """

    def __init__(self, folder: Path, recorder: Recorder, job: Job) -> None:
        for old in folder.glob(f"{EVENTS}.*"):
            old.unlink()
        # `purge_step` makes a TensorBoard that is watching forget the events that were there.
        self.events: Any = SummaryWriter(folder, purge_step=0, max_queue=1000)
        self.recorder = recorder
        self.environment = recorder.simulation.environment
        self.names = recorder.simulation.policy.candidates
        true_maps = self.environment.true_model()
        self.true_map = None if true_maps is None else int(true_maps[0])
        self.shown = "q" if true_maps is None else "q_first_run"
        self.section = "top_maps" if true_maps is None else "top_maps_of_first_run"
        self._written = 0  # how many of the sampled rounds are in the event file
        self._charted: list[int] = []  # the maps that have a chart
        self._pictured: dict[int, None] = {}  # those that have had a line, and keep its colour
        self._write_hyperparameters(job)
        self.events.add_custom_scalars(LAYOUT)
        self.events.flush()

    def write_scalars(self) -> None:
        """The samples that were taken since the last call."""
        rounds, values = self.recorder.sampled.until(self.recorder.played)
        if self._written == len(rounds):
            return
        if self.shown in values:
            self._chart_newcomers(values[self.shown][-1])
        seconds = values["loop_seconds"]
        pace = 1e3 * np.diff(seconds, prepend=0) / np.diff(rounds, prepend=0)
        curves = self._by_tag(values) | {"time/milliseconds_per_round": pace}
        self._write_samples(curves, range(self._written, len(rounds)))
        self._written = len(rounds)

    def write_present(self) -> None:
        """Regret and weights as they are now. In a long job, sampled rounds are minutes apart."""
        self.write_scalars()
        rounds, _ = self.recorder.sampled.until(self.recorder.played)
        if rounds[-1] < self.recorder.played:
            present = self.recorder.present()
            if self.shown in present:
                self._chart_newcomers(present[self.shown][0])
            self._write_point(self._by_tag(present), 0, self.recorder.played, time.time())
            self.events.flush()

    def write_weights(self) -> None:
        """The heatmap, and the table of the leading maps."""
        rounds, values = self.recorder.sampled.until(self.recorder.played)
        if self.shown not in values:
            return
        weights = values[self.shown]
        if rounds[-1] < self.recorder.played:
            rounds = np.r_[rounds, self.recorder.played]
            weights = np.vstack([weights, self.recorder.present()[self.shown]])
        heatmap = weights_heatmap(rounds, weights, self.names, self.true_map)
        self._write_picture("q/heatmap", heatmap)
        listed = leaders(weights[-1], LISTED_WEIGHTS)
        rows = [f"| {for_markdown(self.names[j])} | {weights[-1, j]:.3f} |" for j in listed]
        table = "\n".join(["| map | weight |", "| --- | --- |", *rows])
        self.events.add_text(self.section, table, self.recorder.played)
        self.events.flush()

    def write_pictures(self) -> None:
        """Those that are slow to draw."""
        if self.recorder.probe is not None and (ellipse := self.recorder.probe.ellipse()):
            picture = confidence_ellipse(*(part.numpy() for part in ellipse))
            self._write_picture("state/confidence/ellipse", picture)
        rounds, values = self.recorder.sampled.until(self.recorder.played)
        if self.shown in values:
            self._pictured |= dict.fromkeys(leading_maps(values[self.shown], self.true_map))
            looks = map_styles(self.names, [self.names[j] for j in self._pictured])
            picture = leaders_picture(rounds, values[self.shown], self.names, self.true_map, looks)
            self._write_picture("q/leaders", picture)
        self.events.flush()

    def finish(self) -> None:
        self.write_scalars()
        self.write_weights()
        self.write_pictures()

    def close(self) -> None:
        self.events.close()

    def _write_picture(self, tag: str, pixels: NDArray) -> None:
        self.events.add_image(tag, pixels, self.recorder.played, dataformats="HWC")

    def _by_tag(self, values: Arrays) -> Arrays:
        charted = (name for name in values if name not in ("loop_seconds", *ARRAYS))
        return {_tag(name): values[name] for name in charted} | self._named(values, self._charted)

    def _named(self, values: Arrays, maps: list[int]) -> Arrays:
        return {f"{self.section}/{for_tag(self.names[j])}": values[self.shown][:, j] for j in maps}

    def _chart_newcomers(self, weights: NDArray) -> None:
        """A map's chart starts with its weights in the rounds before it came to lead."""
        if new := newcomers(weights, self._charted, self.recorder.finished):
            _, values = self.recorder.sampled.until(self.recorder.played)
            self._write_samples(self._named(values, new), range(self._written))
            self._charted += new

    def _write_samples(self, curves: Arrays, rows: range) -> None:
        rounds, values = self.recorder.sampled.until(self.recorder.played)
        times = time.time() - self.recorder.seconds + values["loop_seconds"]
        for row in rows:
            self._write_point(curves, row, int(rounds[row]), times[row])
        self.events.flush()

    def _write_point(self, curves: Arrays, row: int, step: int, wall_time: float) -> None:
        point = {tag: float(curve[row]) for tag, curve in curves.items()}
        values = [{"tag": tag, "simple_value": v} for tag, v in point.items() if math.isfinite(v)]
        # `add_scalar` would write an event for each, which costs more than a small job's rounds.
        self.events.file_writer.add_summary(Summary(value=values), step, wall_time)

    def _write_hyperparameters(self, job: Job) -> None:
        problem = self.environment.problem
        options = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in flatten(job.config)
            if key.startswith(HYPERPARAMETERS) and value is not None and not key.endswith("_")
        }
        sizes = {"horizon": problem.horizon, "runs": problem.runs}
        values = job.choices | options | sizes | self.environment.facts()
        # The experiment's summary is left out: it would fix the table's columns at this job's,
        # and without it TensorBoard gathers them from all jobs.
        _experiment, start, _end = summary.hparams(values, {})
        self.events.file_writer.add_summary(start)


def _tag(name: str) -> str:
    """TensorBoard opens its first two sections by alphabet, so the others go under `state`."""
    return name if name.startswith(("q/", "regret/")) else f"state/{name}"


def leaders(weights: NDArray, count: int = LEADERS) -> list[int]:
    """The positions of the largest of `weights`, `[models]`, the largest first."""
    return np.argsort(-weights, kind="stable")[:count].tolist()


def newcomers(weights: NDArray, charted: list[int], final: bool) -> list[int]:
    """The leading maps that now get a chart."""
    leading = leaders(weights)
    if not final:
        room = LEADERS if len(charted) < MOST_CHARTS else 1
        notable = [j for j in leading[:room] if weights[j] >= LEAST_WEIGHT]
        leading = notable if notable or charted else leading[:1]
    return [j for j in leading if j not in charted]

"""What a job shows in TensorBoard. Tags are the same for every policy, so a sweep overlays."""

import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter, summary

from torchbandits.evaluation.coverage import Ellipse
from torchbandits.harness.curves import Arrays
from torchbandits.harness.escape import for_markdown, one_line
from torchbandits.harness.recorder import Recorder
from torchbandits.harness.records import EVENTS, Job, flatten
from torchbandits.harness.reports.sheets import legend_below, picture
from torchbandits.harness.reports.tables import markdown_table
from torchbandits.harness.reports.weights import Weights, map_looks

HYPERPARAMETERS = ("env", "features", "policy", "seed", "dtype", "delay", "batch")
SPREAD = ["regret/mean", "regret/p10", "regret/p90"]
LAYOUT = {
    "regret": {"Mean regret, and the middle 80% of runs": ["Margin", SPREAD]},
    "weights": {"The leading maps together": ["Multiline", ["top_maps.*/.*"]]},
}
LEADERS, LISTED_WEIGHTS = 5, 20
LEAST_WEIGHT = 0.02  # among thousands of maps of about equal weight, the leaders change at random
MOST_CHARTS = 20  # beyond these, only a map that comes first gets one


class Charts(SummaryWriter):
    """Writes from the recorder's curves, so a resumed job shows its earlier rounds too."""

    def __init__(self, folder: Path, recorder: Recorder, job: Job) -> None:
        for old in folder.glob(f"{EVENTS}.*"):
            old.unlink()
        # `purge_step` makes a TensorBoard that is watching forget the events that were there.
        super().__init__(folder, purge_step=0, max_queue=1000)
        self.recorder, self.names = recorder, recorder.simulation.policy.candidates
        true_maps = recorder.simulation.environment.true_model()
        self.true_maps = None if true_maps is None else true_maps.tolist()
        self.section = "top_maps" if true_maps is None else "top_maps_of_first_run"
        self._written: dict[str, int] = {}  # the last round of each tag
        self._charted: list[int] = []  # the maps that have a chart
        self._pictured: list[str] = []  # those that have had a line, and keep its colour
        self._write_hyperparameters(job)
        self.add_custom_scalars(LAYOUT)
        self.flush()

    def write_scalars(self) -> None:
        """The points that each chart lacks. So a new map's starts before it came to lead."""
        curves = self.recorder.so_far()
        q, rounds, seconds = (
            self._weights(curves),
            curves.pop("sample_rounds"),
            curves.pop("loop_seconds"),
        )
        by_tag = {_tag(name): curve for name, curve in curves.items() if curve.ndim == 1}
        pace = np.diff(seconds, prepend=0) / np.diff(rounds, prepend=0)
        by_tag["time/milliseconds_per_round"] = 1e3 * pace
        if q is not None:
            self._charted += newcomers(q.values[-1], self._charted, self.recorder.finished)
            for j in self._charted:
                by_tag[f"{self.section}/{one_line(self.names[j])}"] = q.values[:, j]
        points = defaultdict(list)
        for tag, curve in by_tag.items():
            for row in np.flatnonzero((rounds > self._written.get(tag, 0)) & np.isfinite(curve)):
                points[row].append({"tag": tag, "simple_value": float(curve[row])})
            self._written[tag] = rounds[-1]
        began = time.time() - self.recorder.seconds
        # `add_scalar` would write an event for each, which costs more than a small job's rounds.
        for row, values in sorted(points.items()):
            point = Summary(value=values)
            self._get_file_writer().add_summary(point, int(rounds[row]), began + seconds[row])
        self.flush()

    def write_weights(self) -> None:
        """The heatmap, and the table of the leading maps."""
        if q := self._weights(self.recorder.so_far()):
            listed = leaders(q.values[-1], LISTED_WEIGHTS)
            rows = [{"name": self.names[j], "q": q.values[-1, j]} for j in listed]
            table = markdown_table({"map": "{name}", "weight": "{q:.3f}"}, rows, for_markdown)
            self.add_text(self.section, table, self.recorder.played)
            self._write_picture("q/heatmap", q.heatmap())

    def write_pictures(self) -> None:
        """TensorBoard's own charts give one colour to a job, and so to all of its maps."""
        if self.recorder.probe is not None and (ellipse := self.recorder.probe.ellipse()):
            self._write_picture(
                "state/confidence/ellipse", picture(partial(_draw_ellipse, ellipse))
            )
        if q := self._weights(self.recorder.so_far()):
            self._pictured += [self.names[j] for j in q.leaders()]
            looks = map_looks(self.names, self._pictured)
            self._write_picture("q/leaders", picture(partial(q.draw_curves, looks, True)))

    def _weights(self, curves: Arrays) -> Weights | None:
        return Weights(curves, self.names, self.true_maps) if "q" in curves else None

    def _write_picture(self, tag: str, pixels: NDArray) -> None:
        self.add_image(tag, pixels, self.recorder.played, dataformats="HWC")
        self.flush()

    def _write_hyperparameters(self, job: Job) -> None:
        environment = self.recorder.simulation.environment
        options = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in flatten(job.config)
            if key.startswith(HYPERPARAMETERS) and value is not None and not key.endswith("_")
        }
        sizes = {"horizon": self.recorder.horizon, "runs": environment.problem.runs}
        # The experiment's summary is left out: it would fix the table's columns at this job's,
        # and without it TensorBoard gathers them from all jobs.
        _, start, _ = summary.hparams(job.choices | options | sizes | environment.facts(), {})
        self._get_file_writer().add_summary(start)


def _tag(name: str) -> str:
    """TensorBoard opens its first two sections by alphabet, so the others go under `state`."""
    return name if name.startswith(("q/", "regret/")) else f"state/{name}"


def _draw_ellipse(ellipse: Ellipse, axes: Axes) -> None:
    axes.fill(*ellipse.outline.numpy().T, alpha=0.25, label="confidence set")
    axes.plot(*ellipse.estimate.numpy(), "o", label="estimate")
    axes.plot(*ellipse.truth.numpy(), "*", markersize=10, label="θ*")
    axes.set(xlabel="θ₁", ylabel="θ₂", title="Confidence set (first run)")
    axes.set_aspect("equal", adjustable="datalim")
    legend_below(axes)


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

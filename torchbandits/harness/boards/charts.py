"""What a job shows in TensorBoard. Tags are the same for every policy, so a sweep overlays."""

import math
import time
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import summary

from torchbandits.harness.boards.events import EventFile
from torchbandits.harness.escape import for_markdown, for_tag
from torchbandits.harness.jobs.curves import Arrays
from torchbandits.harness.jobs.recorder import Recorder
from torchbandits.harness.jobs.records import Job, flatten

NAMED_WEIGHTS = 5
LISTED_WEIGHTS = 20
UNCHARTED = ("loop_seconds", "q", "q_first_run")
HYPERPARAMETERS = ("env", "features", "policy", "seed", "dtype")


class Charts:
    """Writes from the recorder's curves, so a resumed job shows its earlier rounds too."""

    def __init__(self, folder: Path, recorder: Recorder, job: Job) -> None:
        self.recorder, self.events = recorder, EventFile(folder)
        self.environment = recorder.simulation.environment
        self.names = recorder.simulation.policy.candidates
        self._written = 0  # how many of the sampled rounds are in the event file
        self._write_hyperparameters(job)
        margin = ["Margin", ["regret/mean", "regret/p10", "regret/p90"]]
        layout = {"regret": {"Mean regret, and the middle 80% of runs": margin}}
        self.events.add_summary(summary.custom_scalars(layout))
        self.events.flush()

    def write_scalars(self) -> None:
        """The samples that were taken since the last call."""
        rounds, values = self.recorder.sampled.until(self.recorder.played)
        if self._written == len(rounds):
            return
        seconds = values["loop_seconds"]
        pace = 1e3 * np.diff(seconds, prepend=0) / np.diff(rounds, prepend=0)
        scalars = {_tag(name): curve for name, curve in values.items() if name not in UNCHARTED}
        scalars["time/milliseconds_per_round"] = pace
        self._write_curves(scalars, self._written)
        self._written = len(rounds)

    def write_pictures(self) -> None:
        rounds, values = self.recorder.sampled.until(self.recorder.played)
        if "q" in values:
            from torchbandits.harness.boards.pictures import weights_heatmap

            weights, true_map = self._weights_to_show(values)
            figure = weights_heatmap(rounds, weights, self.names, true_map)
            self.events.add_figure("q/heatmap", figure, self.recorder.played)
        if self.recorder.probe is not None and (ellipse := self.recorder.probe.ellipse()):
            from torchbandits.harness.boards.pictures import confidence_ellipse

            figure = confidence_ellipse(*(part.numpy() for part in ellipse))
            self.events.add_figure("state/confidence/ellipse", figure, self.recorder.played)
        self.events.flush()

    def finish(self) -> None:
        """Write what is left, and a chart for each of the maps that ended with the most weight."""
        self.write_scalars()
        _, values = self.recorder.sampled.until(self.recorder.played)
        if "q" in values:
            weights, true_map = self._weights_to_show(values)
            section = "top_maps" if true_map is None else "top_maps_of_first_run"
            names = self.names
            top = np.argsort(-weights[-1], kind="stable")[:LISTED_WEIGHTS]
            curves = {f"{section}/{for_tag(names[j])}": weights[:, j] for j in top[:NAMED_WEIGHTS]}
            self._write_curves(curves, 0)
            rows = [f"| {for_markdown(names[j])} | {weights[-1, j]:.3f} |" for j in top]
            table = "\n".join(["| map | final weight |", "| --- | --- |", *rows])
            self.events.add_summary(summary.text(section, table), self.recorder.played)
        self.write_pictures()

    def _weights_to_show(self, values: Arrays) -> tuple[np.ndarray, int | None]:
        """The weights, `[samples, models]`, and the position of the true map if there is one.

        They are the mean over runs, or the first run's where each run has its own true map.
        """
        true_model = self.environment.true_model()
        if true_model is None:
            return values["q"], None
        return values["q_first_run"], int(true_model[0])

    def _write_curves(self, curves: Arrays, first: int) -> None:
        rounds, values = self.recorder.sampled.until(self.recorder.played)
        times = time.time() - self.recorder.seconds + values["loop_seconds"]
        for row in range(first, len(rounds)):
            point = {tag: float(curve[row]) for tag, curve in curves.items()}
            finite = {tag: value for tag, value in point.items() if math.isfinite(value)}
            self.events.add_scalars(finite, int(rounds[row]), times[row])
        self.events.flush()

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
        self.events.add_summary(start)


def _tag(name: str) -> str:
    """TensorBoard opens its first two sections by alphabet, so the others go under `state`."""
    return name if name.startswith(("q/", "regret/")) else f"state/{name}"

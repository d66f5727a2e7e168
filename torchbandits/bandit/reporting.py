"""What a bandit writes as it learns: a log of its decisions, and TensorBoard charts."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torchbandits.bandit.decision_log import DecisionLog, Rewarded

Figures = Callable[[], dict[str, float]]

CHART_EVERY = 50  # rewards
CHARTED_MAPS = 16  # those of most weight


class Reports:
    """`step` counts the rewards so far."""

    def __init__(
        self, step: int, log: str | Path | None, tensorboard: str | Path | None, edition: int
    ) -> None:
        self.log: DecisionLog | None = None
        self.charts: Any = None
        self.step = step
        self.window: list[float] = []  # the rewards since the last point of the charts
        if log is not None:
            self.log = DecisionLog(log, edition)
        if tensorboard is not None:
            from torch.utils.tensorboard import SummaryWriter

            # Points after the file that was loaded belong to a run that was lost.
            folder = str(Path(tensorboard).expanduser())
            self.charts = SummaryWriter(folder, purge_step=self.step + 1)

    def write(self, rewarded: Iterable[Rewarded]) -> None:
        if self.log is not None:
            self.log.write(rewarded)

    def count(self, reward: float, weights: Figures, losses: Figures) -> None:
        self.step += 1
        if self.charts is not None:
            self.window.append(reward)
            if self.step % CHART_EVERY == 0:
                self._chart(weights())
                for tag, loss in losses().items():
                    self.charts.add_scalar(tag, loss, self.step)

    def close(self, weights: dict[str, float]) -> None:
        if self.charts is not None:
            self._chart(weights)
            self.charts.close()
        self.log = self.charts = None

    def _chart(self, weights: dict[str, float]) -> None:
        if self.charts is None or not self.window:
            return
        leaders = sorted(weights, key=weights.__getitem__, reverse=True)[:CHARTED_MAPS]
        figures = {f"weights/{name}": weights[name] for name in leaders}
        figures["selection/entropy"] = -sum(q * math.log(q) for q in weights.values() if q)
        figures["reward/mean"] = sum(self.window) / len(self.window)
        for tag, value in figures.items():
            self.charts.add_scalar(tag, value, self.step)
        self.window.clear()

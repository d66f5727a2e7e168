"""What a bandit writes as it learns: a log of its decisions, and TensorBoard charts."""

from collections.abc import Iterable
from pathlib import Path

from torchbandits.bandit.reports.board import Board, Figures
from torchbandits.bandit.reports.decision_log import DecisionLog, Rewarded


class Reports:
    """`step` counts the rewards so far."""

    def __init__(self, step: int, log: str | Path | None, tensorboard: str | Path | None) -> None:
        self.step = step
        self.log = None if log is None else DecisionLog(log)
        self.board = None if tensorboard is None else Board(tensorboard, step)

    def write(self, rewarded: Iterable[Rewarded]) -> None:
        if self.log is not None:
            self.log.write(rewarded)

    def count(self, reward: float, weights: Figures, losses: Figures) -> None:
        self.step += 1
        if self.board is not None:
            self.board.count_reward(self.step, reward, weights, losses)

    def close(self, weights: dict[str, float]) -> None:
        if self.board is not None:
            self.board.close(weights)
        self.log = self.board = None

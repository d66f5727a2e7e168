"""A bandit's TensorBoard charts. The step of each is the number of rewards so far."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from torchbandits.bandit.decisions import Decision
from torchbandits.bandit.inputs import Arm
from torchbandits.bandit.learner import Event, Learner
from torchbandits.bandit.pending import Outcome
from torchbandits.data.journal import CORRECTION

CHART_EVERY = 50  # rewards, or decisions
FLUSH_SECONDS = 5
CHARTED_MAPS = 16  # those of most weight
# The first arms that are played get a chart. A later one needs a large share, while there is room.
FIRST_ARMS, MOST_ARMS, LARGE_SHARE = 16, 64, 0.1


class Board:
    """Decisions are charted apart from rewards, so rewards that stop coming show as pending."""

    def __init__(self, folder: str | Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Points after the file that was loaded belong to a run that was lost.
        place = str(Path(folder).expanduser())
        self.writer = SummaryWriter(place, purge_step=step + 1, flush_secs=FLUSH_SECONDS)
        self.step = step
        self.rewards: list[float] = []  # like the next two, since the last point
        self.played = Counter[Arm]()
        self.seconds: list[float] = []  # of each decision; those of one call share its time
        self.charted_arms: list[Arm] = []

    def count_rewards(self, events: Sequence[Event], learner: Learner) -> None:
        """`learner` has applied the events."""
        outcomes = (
            each for each in events if isinstance(each, Outcome) and each.kind != CORRECTION
        )
        rewards = [each.reward for each in outcomes if each.reward is not None]
        model = learner.source.model
        for step, reward in enumerate(rewards, learner.pending.heard - len(rewards) + 1):
            self.step = step
            self.rewards.append(reward)
            if self.step % CHART_EVERY == 0:
                self._write(self._reward_figures(model.weights()) | model.losses())

    def count_decisions(self, decisions: list[Decision], seconds: float, pending: int) -> None:
        self.played.update(decision.arm for decision in decisions)
        self.seconds += [seconds / len(decisions)] * len(decisions)
        if len(self.seconds) >= CHART_EVERY:
            self._write(self._decision_figures(pending))

    def close(self, learner: Learner) -> None:
        figures = self._reward_figures(learner.source.model.weights())
        self._write(figures | self._decision_figures(len(learner.pending.waiting)))
        self.writer.close()

    def _reward_figures(self, weights: dict[str, float]) -> dict[str, float]:
        if not self.rewards:
            return {}
        leaders = sorted(weights, key=weights.__getitem__, reverse=True)[:CHARTED_MAPS]
        figures = {f"weights/{name}": weights[name] for name in leaders}
        figures["selection/entropy"] = -sum(q * math.log(q) for q in weights.values() if q)
        figures["reward/mean"] = fmean(self.rewards)
        self.rewards.clear()
        return figures

    def _decision_figures(self, pending: int) -> dict[str, float]:
        figures: dict[str, float] = {"decisions/pending": pending}
        if self.seconds:
            figures["decisions/milliseconds_mean"] = 1e3 * fmean(self.seconds)
            figures["decisions/milliseconds_longest"] = 1e3 * max(self.seconds)
            figures |= self._shares()
        self.played.clear()
        self.seconds.clear()
        return figures

    def _shares(self) -> dict[str, float]:
        total, charted = self.played.total(), self.charted_arms
        for arm, count in self.played.most_common():
            room = MOST_ARMS if count / total >= LARGE_SHARE else FIRST_ARMS
            if len(charted) < room and arm not in charted:
                charted.append(arm)
        shares = {f"arms/{arm}": self.played[arm] / total for arm in charted}
        if len(charted) >= FIRST_ARMS:
            others = total - sum(self.played[arm] for arm in charted)
            shares["decisions/share_of_other_arms"] = others / total
        return shares

    def _write(self, figures: dict[str, float]) -> None:
        for tag, value in figures.items():
            self.writer.add_scalar(tag, value, self.step)

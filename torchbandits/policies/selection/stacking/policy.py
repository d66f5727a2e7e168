"""The policy: all agents learn every reward, and their weighted predictions choose the arm."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels
from torchbandits.checks import require_between, require_count
from torchbandits.kernels import constants as c
from torchbandits.policies.base import Answer, Compare, HostAnswer, Policy, Records, Round
from torchbandits.policies.selection.stacking import rule
from torchbandits.policies.selection.stacking.agents import NO_CONTEXT, StackedAgents
from torchbandits.policies.selection.stacking.comparing import ItemComparison
from torchbandits.policies.selection.stacking.fused import FusedRound
from torchbandits.policies.selection.stacking.opening import Opening, centre_and_reach
from torchbandits.policies.selection.stacking.tally import Tally
from torchbandits.policies.selection.stacking.weights import Weights
from torchbandits.problem import Offer, Problem
from torchbandits.reindexing import Change, Reindex
from torchbandits.state import Viewed

RECENTRE_AT = (1, 8, 32)  # rewards after which real ones are learned again, about a new centre
RESCALE_AT = (8, 32, 128, 256, 512, 1024)  # and after which kernels learn again, with new scales
REFIT_GROWTH, SHORTEST_WAIT, LONGEST_WAIT = 0.08, 4, 128  # between refits of q, in rewards
TOTAL_EVERY = 8  # rewards between samples of the sum of the arms' means


class Stacking(Policy, Viewed):
    """Plays the best upper bound of a weighted sum of all agents' predictions.

    Each map has agents of several priors. One more agent has no context, and is weighed after the
    maps. `optimism` scales every bonus. `budget` is the most rows that a kernel agent keeps for
    each arm; None takes fewer for more arms. It carries no regret theorem.
    """

    counters = ("rounds", "last_refit", "next_refit")

    def __init__(self, problem: Problem, optimism: float = 1.0, budget: int | None = None) -> None:
        require_between("optimism", optimism, 0)
        if budget is not None:
            require_count("budget", budget)
        super().__init__(problem)
        self._names = *problem.layout.names, NO_CONTEXT
        self.recentres, self.units = self.units is not None, None  # the tally finds the units
        self.agents, self.tally = StackedAgents(problem, budget), Tally(problem, optimism)
        self.stack = Weights(problem.runs, self.agents.owners(self._names))
        self.samples_total = problem.reward == "binary" and problem.per_arm
        length = max(bool(self.agents.rescaled) * RESCALE_AT[-1], self.recentres * RECENTRE_AT[-1])
        self.opening = Opening(problem, length)
        self.last_refit, self.next_refit = 0, SHORTEST_WAIT

    @property
    def candidates(self) -> tuple[str, ...]:
        return self._names

    @cached_property
    def views(self) -> FusedRound | None:
        """None where no kernel could take the state."""
        on_host = (
            self.opening.columns.is_cpu and self.opening.columns.dtype in kernels.switch.DTYPES
        )
        return FusedRound(self.agents.blocks, self.tally, self.stack) if on_host else None

    def weights(self) -> Tensor:
        return self.stack.by_owner(len(self._names)).to(self.opening.columns.dtype)

    def diagnostics(self) -> dict[str, Tensor]:
        return {"stacking/noise": self.tally.noise, "stacking/no_context": self.weights()[:, -1]}

    def distribution(self, offer: Offer) -> Tensor:
        return self._choose(offer)[0].to(offer.columns.dtype)

    def answer(self, offer: Offer) -> Answer:
        chances, scores, lows, highs = self._choose(offer)
        maps = tuple(self._names[at] for at in self.weights().argmax(-1).tolist())
        return Answer(chances.to(offer.columns.dtype), scores, lows, highs, False, maps)

    def answer_arrays(self, columns: ndarray, available: ndarray | None) -> HostAnswer:
        if not (kernels.kernels_enabled() and (fused := self.views)):
            return super().answer_arrays(columns, available)
        found = fused.choose(columns[None], None if available is None else available[None])
        return HostAnswer(found[0, 0], found[1:, 0], False, self._names[fused.leader])

    def compare(self, columns: ndarray, records: Records) -> Compare:
        shares, items = self.stack.shares, self.offer_of(columns, None).columns
        leader = self._names[int(self.weights().argmax())]
        return ItemComparison(self.agents, shares, self.tally, items, records, leader)

    def preferences(self, offer: Offer) -> Tensor:
        """The upper bounds, without the terms that belong to an arm and not to its features."""
        means, spreads = self.agents.by_features(offer.columns, self.stack.shares)
        bonus = self.tally.known[c.EXPLORATION] * self.tally.noise[:, None] * spreads
        return (means + bonus).unsqueeze(1).to(offer.columns.dtype)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        columns, reward = offer.played(arm).unsqueeze(1), reward.double()
        lesson = self._teach(columns, arm, reward)
        if self.rounds <= len(self.opening.columns):
            self.opening.columns[self.rounds - 1] = columns
            self.opening.outcomes[self.rounds - 1] = torch.cat([lesson, reward[None]])
        if self.samples_total and self.rounds % TOTAL_EVERY == 0:
            shares = self.stack.shares.clone()
            shares[1] = 0
            means = self.agents.predict(columns, shares, self.tally.limits)[0]
            overall = self.tally.overall
            overall[:, c.TOTAL] = self._moved_total(overall[:, c.TOTAL], means.sum(-1))
        self._review()

    def update_arrays(
        self, columns: ndarray, available: ndarray | None, arm: int, reward: float
    ) -> None:
        if kernels.kernels_enabled() and (fused := self.views):
            lessons = np.empty((1, 3, 1))
            lessons[0, 0, 0], lessons[0, 1, 0] = arm, reward
            self._learn_fused(fused, columns[None, None], lessons)
        else:
            super().update_arrays(columns, available, arm, reward)

    def update_block_arrays(self, columns: ndarray, arms: ndarray, rewards: ndarray) -> None:
        if not (kernels.kernels_enabled() and self.views):
            super().update_block_arrays(columns, arms, rewards)
            return
        lessons, start = np.stack([arms, rewards, rewards], 1).astype(float)[..., None], 0
        while start < len(arms) and (fused := self.views):
            part = slice(start, start := start + self._until_due)
            self._learn_fused(fused, columns[part, None], lessons[part])

    @property
    def _until_due(self) -> int:
        """How many rewards can be learned before other work comes between them."""
        if self.rounds < RESCALE_AT[-1]:
            return 1
        return max(min(self.next_refit - self.rounds, TOTAL_EVERY - self.rounds % TOTAL_EVERY), 1)

    def _learn_fused(self, fused: FusedRound, columns: ndarray, lessons: ndarray) -> None:
        """`learn` for one run, and no more rounds than `_until_due`."""
        vars(self)["rounds"] = rounds = self.rounds + len(lessons)  # past a module's slow checks
        reward = lessons.item(1)
        fused.teach(columns, lessons)
        if self.samples_total and rounds % TOTAL_EVERY == 0:
            fused.overall[0, c.TOTAL] = self._moved_total(
                fused.overall.item(c.TOTAL), fused.total(columns[-1])
            )
        if rounds <= RESCALE_AT[-1] and rounds <= len((kept := self.opening.views)[0]):
            kept[0][rounds - 1] = columns[0, 0, min(int(lessons.item(0)), columns.shape[2] - 1)]
            kept[1][rounds - 1, :3], kept[1][rounds - 1, 3, 0] = lessons[0], reward
        if rounds >= self.next_refit or rounds in RESCALE_AT or rounds in RECENTRE_AT:
            self._review()

    def round_of(
        self, columns: ndarray, available: ndarray | None, arm: int, reward: float
    ) -> Round:
        offer, played, _ = super().round_of(columns, available, arm, reward)
        return offer, played, played.new_full((1,), reward, dtype=torch.float64)

    def train_newcomers(self, trainees: Self, rounds: Iterable[Round]) -> None:
        """They learn about this policy's centre, and from rewards that are cut as its own were."""
        if not trainees.rounds:
            trainees.recentres = False
            # No reward that was learned lies further out than all the errors together.
            centre, reach = self.tally.overall[:, : c.REACH + 1].T
            trainees.tally.reset(centre, reach.minimum(self.tally.noise * self.rounds**0.5))
        for past in rounds:
            trainees.update(*past)

    def renew_maps(self, trainees: Self, rounds: Iterable[Round]) -> None:
        self.train_newcomers(trainees, rounds)
        arms = Reindex.unchanged(self.problem.arms)
        self.agents.take_over(trainees.agents, arms, no_context=False)

    def inherit(self, old: Self, change: Change) -> None:
        for name in self.counters:
            setattr(self, name, getattr(old, name))
        self.tally.inherit(old.tally, change)
        self.opening.inherit(old.opening, change)
        for source in (old,) if change.trainees is None else (change.trainees, old):
            self.agents.take_over(source.agents, change.arms)
        if (agents := Reindex.between(old.agents.names, self.agents.names)).changes:
            self.stack.take_over(old.stack, agents)
            self.stack.refit(self.tally.noise.tolist())
            self.next_refit = self.rounds + SHORTEST_WAIT
        else:
            self.stack.load_state_dict(old.stack.state_dict())
        self.drop_views()

    def _choose(self, offer: Offer) -> Tensor:
        if kernels.applies(offer.columns, offer.available) and (fused := self.views):
            available = None if offer.available is None else kernels.array(offer.available)
            return torch.from_numpy(fused.choose(kernels.array(offer.columns), available))
        found = self.agents.predict(offer.columns, self.stack.shares, self.tally.limits)
        return rule.choose(self.tally, found, offer.available)

    def _teach(self, columns: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        """Teach the agents and count their errors. Returns the lesson."""
        if kernels.applies(columns, arm, reward) and (fused := self.views):
            lesson = torch.stack([arm.double(), reward, reward])
            fused.teach(kernels.array(columns)[None], lesson.numpy()[None])
            return lesson
        lesson = self.tally.prepare(arm, reward)
        means, variances = self.agents.learn(columns, lesson)
        errors, weights = lesson[1, :, None] - means.clamp(*self.tally.limits), self.stack.shares[0]
        self.stack.record(errors)
        square, variance = (weights * errors).sum(-1).square(), (weights * variances).sum(-1)
        excess = lesson[1] - (weights * means.clamp_max(self.tally.limits[1])).sum(-1)
        self.tally.record(lesson, square / variance, excess / variance)
        return lesson

    def _moved_total(self, usual: Any, total: Any) -> Any:
        rate = TOTAL_EVERY / min(self.rounds + 20 * self.problem.arms, 400)
        return usual + rate * (total - usual)

    def _review(self) -> None:
        """The work that is done now and then: learning again, forgetting, and refitting q."""
        rounds, opening = self.rounds, self.opening
        if rounds <= len(opening.columns):
            if self.recentres and rounds in RECENTRE_AT:
                self._recentre()
            for block in self.agents.rescaled if rounds in RESCALE_AT else ():
                block.relearn(opening.columns[:rounds], opening.outcomes[:rounds, :3])
            if rounds == len(opening.columns):
                opening.close()
        if rounds >= self.next_refit:
            self._refit()

    def _recentre(self) -> None:
        """Learn the first real rewards again, now that their level and their outliers show."""
        columns, outcomes = self.opening.columns, self.opening.outcomes[: self.rounds]
        if (outcomes[:, 0] < 0).any():  # an arm has been removed
            return
        self.tally.reset(*centre_and_reach(outcomes[:, 3], c.CLIP))
        self.stack.reset()
        for block in self.agents.blocks:
            block.reset()
        self.drop_views()
        for past, outcome in zip(columns, outcomes, strict=False):
            outcome[:3] = self._teach(past, outcome[0].long(), outcome[3])
        self.next_refit = max(self.rounds, SHORTEST_WAIT)

    def _refit(self) -> None:
        if any(self.tally.overall[:, c.CHANGED].tolist()):
            changed = self.tally.overall[:, c.CHANGED] > 0
            self.tally.forget(changed)
            self.stack.forget(changed)
            for block in self.agents.blocks:
                block.forget(changed)
            self.opening.outcomes[: self.rounds, 0, changed] = -1
        self.stack.refit(self.tally.noise.tolist(), max(self.last_refit, 1) / self.rounds)
        wait = min(max(int(REFIT_GROWTH * self.rounds), SHORTEST_WAIT), LONGEST_WAIT)
        self.last_refit, self.next_refit = self.rounds, self.rounds + wait
        if fused := vars(self).get("views"):
            fused.follow_weights()

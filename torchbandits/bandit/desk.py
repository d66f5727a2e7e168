"""The work behind `Bandit`, with no lock and no defaults: from contexts to decisions and back.

Each method checks all of its input before it changes anything.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchbandits.bandit.arms import Arms, Names
from torchbandits.bandit.candidates import Candidates, prepared
from torchbandits.bandit.catalogue import PolicyFactory
from torchbandits.bandit.contexts import Context
from torchbandits.bandit.decisions import Decision, decide
from torchbandits.bandit.errors import unknown
from torchbandits.bandit.examples import Example
from torchbandits.bandit.learner import Learner, problem_of
from torchbandits.bandit.maps import Maps
from torchbandits.bandit.pending import Pending, Ticket
from torchbandits.bandit.reporting import Reports
from torchbandits.bandit.settings import Settings
from torchbandits.features import kind_of
from torchbandits.features.bank import flatten
from torchbandits.features.described import SUFFIX
from torchbandits.features.steps import WARM_UP
from torchbandits.problem import Layout
from torchbandits.randomness import Randomness


class Desk:
    """There is no `learner` before the first context, which gives the maps their widths."""

    def __init__(
        self,
        settings: Settings,
        make: PolicyFactory,
        candidates: Candidates,
        arms: Arms,
        device: torch.device,
    ) -> None:
        self.settings, self.make, self.device = settings, make, device
        self.candidates, self.arms = candidates, arms
        self.learner: Learner | None = None
        self.pending = Pending(settings)
        self.random = Randomness(settings.seed, "arms")
        self.reports = Reports()

    def prepare(self, sample: Sequence[Context] | None) -> None:
        """Start on a sample of contexts. Without one, try the options so that they fail now."""
        if sample is not None:
            if not sample:
                raise ValueError("sample must hold at least one context")
            self.learner, _ = self.start(sample, fit=True)
        elif self.settings.policy is not None:
            layout = Layout.side_by_side([self.settings.options.get("map") or "any"], [1])
            self.make(problem_of(self.settings, self.arms, layout, None))

    def start(self, contexts: Sequence[Context], fit: bool) -> tuple[Learner, Tensor | None]:
        """A learner that has adapted to `contexts`, and their columns; or one fitted to them."""
        first, arms = contexts[0], self.arms
        if arms.descriptions is not None and kind_of(first, self.settings.text) != "texts":
            raise ValueError("descriptions need contexts that are strings, or rows with text=…")
        modules = self.candidates.modules(first, arms, self.settings)
        maps, columns = Maps(modules, first, self.settings, self.device), None
        if fit:
            maps.fit(contexts, arms)
        else:
            columns = maps.columns(contexts, arms, adapt=True)
        return Learner(self.settings, self.make, maps, arms), columns

    def choose(self, contexts: Sequence[Context], offers: Sequence[Names]) -> list[Decision]:
        if self.learner is None:
            self.learner, columns = self.start(contexts, fit=False)
        else:
            columns = self.learner.observe(contexts)
        assert columns is not None
        rows = [columns] if len(contexts) == 1 else [row.clone() for row in columns.split(1)]
        decisions = []
        for context, row, offered in zip(contexts, rows, offers, strict=True):
            self.expire(room=1)
            decisions.append(decide(self.learner, self.pending, self.random, context, row, offered))
        return decisions

    def learn(self, ids: Sequence[str], rewards: Sequence[Any]) -> None:
        tickets = [self.pending.find(id) for id in ids]
        if len(set(ids)) < len(ids):
            raise ValueError("an id occurs twice among the rewards")
        rewards = [self.settings.checked_reward(reward) for reward in rewards]
        for id, ticket, reward in zip(ids, tickets, rewards, strict=True):
            self._settle(id, ticket, reward)

    def expire(self, room: int = 0) -> int:
        expired, reward = self.pending.overdue(room), self.settings.expired_reward
        for id, ticket in expired:
            try:
                if reward is not None:
                    self._settle(id, ticket, float(reward))
            except ValueError as error:  # a newer map cannot read it; it must not block the rest
                warnings.warn(f"the expired decision {id} was dropped: {error}", stacklevel=2)
            self._forget(id)
        return len(expired)

    def warm_start(self, examples: Sequence[Example]) -> None:
        contexts, learner = [example.context for example in examples], self.learner
        if learner is None:
            # A short log must not settle the statistics, so it goes through them as a stream.
            fit = len(contexts) >= WARM_UP
            learner, _ = self.start(contexts, fit)
            learner.teach_all(examples, adapt=False)
        else:
            for block in learner.blocks(examples):
                learner.maps.columns([example.context for example in block], self.arms)
            learner.teach_all(examples, adapt=True)
        self.learner = learner

    def change_arms(self, arms: Arms) -> None:
        if self.learner is not None:
            self.learner.change_arms(arms)
        self.arms = arms

    def add_map(self, name: str, module: Any) -> None:
        added = flatten({name: module})
        if taken := added.keys() & self.map_names():
            raise ValueError(f"there is a feature map {min(taken)!r} already")
        if self.learner is not None:
            self.learner.change_maps(self.learner.maps.modules, prepared(added, self.settings))
        self.candidates = self.candidates.with_maps(added)

    def remove_map(self, name: str) -> None:
        names = self.map_names()
        if name not in names:
            raise unknown("feature map", name, names)
        if len(names) == 1 and not (self.learner is None and self.candidates.defaults):
            raise ValueError(f"{name!r} is the only feature map: add another first")
        if self.learner is not None:
            kept = {other: m for other, m in self.learner.maps.modules.items() if other != name}
            self.learner.change_maps(kept, {})
        self.candidates = self.candidates.without(name)

    def map_names(self) -> list[str]:
        return list(self.candidates.own if self.learner is None else self.learner.maps.bank.names)

    def weights(self) -> dict[str, float]:
        if self.learner is None:
            names = self.map_names()
            names += [name + SUFFIX for name in names if self.arms.descriptions is not None]
        else:
            names = list(self.learner.policy.problem.layout.names)
            if (weights := self.learner.policy.weights()) is not None:
                return dict(zip(names, weights[0].tolist(), strict=True))
        policy = None if self.learner is None else self.learner.policy
        only = getattr(policy, "map", self.settings.options.get("map"))
        return {name: 1 / len(names) if only is None else float(name == only) for name in names}

    def _settle(self, id: str, ticket: Ticket, reward: float) -> None:
        """The reward of an arm that has been removed is logged, and teaches nothing."""
        learner = self.learner
        assert learner is not None
        columns = learner.recall(id, ticket.context) if ticket.arm in self.arms.positions else None
        self.reports.write(id, ticket, reward, learner.context_columns)
        self._forget(id)
        if columns is not None:
            learner.teach(Example(ticket.context, ticket.arm, reward), columns, ticket.offered)
        self.reports.count(reward, self.weights)

    def _forget(self, id: str) -> None:
        self.pending.tickets.pop(id, None)
        if self.learner is not None:
            self.learner.recent.pop(id, None)

"""A bandit's state in one process, and what each call does to it."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from threading import RLock
from typing import Any, Self

import numpy as np

from torchbandits.bandit.decisions import Decision
from torchbandits.bandit.inputs.arms import Arm, Names
from torchbandits.bandit.inputs.contexts import Context, snapshot, snapshots
from torchbandits.bandit.inputs.examples import examples_in
from torchbandits.bandit.inputs.tables import ArmChange, as_name
from torchbandits.bandit.learning.live import Teach
from torchbandits.bandit.learning.newcomers import add_learned_map, add_maps
from torchbandits.bandit.pending import Ticket
from torchbandits.bandit.reports.reporting import Reports
from torchbandits.bandit.reports.unreported import CHECKED_AT, check_for_only_clicks
from torchbandits.bandit.serving.every_arm import Lesson
from torchbandits.bandit.serving.offers import Request
from torchbandits.bandit.storage.saving import State
from torchbandits.checks import require_count
from torchbandits.features.bank import flatten
from torchbandits.features.encoders import uncached
from torchbandits.features.maps.learned import LearnedMap
from torchbandits.policies.base import draw_one


class InMemory:
    """Has `Bandit`'s methods, which are described there. The caller holds the lock."""

    def __init__(self, state: State, log: str | Path | None, board: str | Path | None) -> None:
        self.server, self.pending, self.random, rewards = state
        self.live, self.source = state.live, self.server.source
        self.settings = self.live.settings
        self.reports = Reports(rewards, log, board)
        if self.reports.log is not None:
            self.reports.log.recall(self.pending.tickets)

    @property
    def state(self) -> State:
        return State(self.server, self.pending, self.random, self.reports.step)

    def choose(self, context: Any, available: Iterable[Any] | None, candidates: Any) -> Decision:
        if candidates is not None or not self.server.is_plain:
            return self._serve([Request(snapshot(context), available, candidates)])[0]
        live, context = self.live, snapshot(context)
        offered = live.features.arms.offered(available)
        return self._decide(context, live.observe([context])[0], live.version, offered)

    def choose_slate(
        self, context: Any, size: int, available: Iterable[Any] | None, candidates: Any
    ) -> list[Decision]:
        require_count("size", size)
        return self._serve([Request(snapshot(context), available, candidates, int(size))])

    def choose_batch(self, contexts: Any, available: Sequence[Any] | None) -> list[Decision]:
        contexts = snapshots(contexts)
        available = [None] * len(contexts) if available is None else available
        if len(available) != len(contexts):
            raise ValueError(f"available has {len(available)} entries for {len(contexts)} contexts")
        if not contexts:
            return []
        with uncached():
            if not self.server.is_plain:
                return self._serve(list(map(Request, contexts, available)))
            offers = [self.live.arms.offered(entry) for entry in available]
            columns, version = self.live.observe(contexts), self.live.version
        each = zip(contexts, columns, offers, strict=True)
        return [
            self._decide(context, row.copy(), version, offered) for context, row, offered in each
        ]

    def learn(self, id: str, reward: float, cost: float | None) -> None:
        if cost is not None:
            self.learn_batch([id], [reward], [cost])
            return
        ticket = self.pending.find(id)
        self._settle(id, ticket, self.settings.checked_reward(reward), self.live.teach)

    def learn_batch(self, ids: Sequence[str], rewards: Sequence[Any], costs: Sequence[Any]) -> None:
        tickets = [self.pending.find(id) for id in ids]
        if len(set(ids)) < len(ids):
            raise ValueError("an id occurs twice among the rewards")
        rewards = [self.settings.checked_reward(reward) for reward in rewards]
        costs = list(map(self.server.checked_cost, costs))
        rewarded = list(zip(ids, tickets, rewards, costs, strict=True))
        if self.reports.log is not None:
            for id, ticket, *_ in rewarded:
                self._lesson(id, ticket)  # a map that fails must do so before rows are written
            self.reports.write(
                (id, ticket if cost is None else ticket._replace(cost=cost), reward)
                for id, ticket, reward, cost in rewarded
            )
        with self.live.in_blocks() as teach:
            for id, ticket, reward, cost in rewarded:
                self._apply(id, reward, self._lesson(id, ticket), teach)
                self.server.learn_cost(ticket, cost)

    def warm_start(self, log: Any, columns: dict[str, Any]) -> None:
        pending = self.pending
        if rows := examples_in(log, columns, self.source.arms, self.settings, pending.is_done):
            self.server.warm_start(rows)
            pending.mark_done([row.id for row in rows if row.id is not None])

    def expire(self, room: int = 0) -> int:
        expired, log = self.pending.overdue(room), self.reports.log
        logged = {} if log is None else log.earlier
        for id, ticket in expired:
            try:
                if (reward := logged.get(id, self.settings.expired_reward)) is not None:
                    self._settle(id, ticket, float(reward), self.live.teach)
            except ValueError as error:  # a newer map cannot read it; it must not block the rest
                warnings.warn(f"the expired decision {id} was dropped: {error}", stacklevel=2)
            self.pending.forget(id)
        return len(expired)

    def weights(self) -> dict[str, float]:
        return self.live.weights()

    def add_arm(self, arm: Arm, description: str | None, features: Any, cost: float | None) -> None:
        if (arm := as_name(arm)) in self.source.arms.positions:
            raise ValueError(f"two arms are named {str(arm)!r}")
        change = ArmChange.of({arm: features}, None, None if cost is None else {arm: cost})
        self.server.change(
            change._replace(descriptions=None if description is None else [description])
        )

    def remove_arm(self, arm: Arm) -> None:
        self.server.change(ArmChange(removed=(as_name(arm),)))

    def update_arms(
        self, add: Any, remove: Iterable[Arm] | None, costs: Mapping[Arm, float] | None
    ) -> None:
        described = self.live.arms.descriptions is not None
        self.server.change(ArmChange.of(add, remove, costs, described))

    def add_map(self, name: str, module: Any, lock: RLock) -> None:
        """The one method that takes the lock itself, and only while it must."""
        if isinstance(module, LearnedMap):
            with lock:
                add_learned_map(self.live, name, module)
        else:
            add_maps(self.live, flatten({name: module}), lock)

    def remove_map(self, name: str) -> None:
        self.live.remove_map(name)

    def prune(self, older_than: float) -> int:
        raise ValueError("only a store can be pruned, and this bandit was made without store=…")

    def close(self) -> None:
        self.reports.close(self.live.weights())

    def current(self) -> Self:
        """A `Store` answers this and `local` with its own copy."""
        return self

    local = property(current)

    def _serve(self, requests: Sequence[Request]) -> list[Decision]:
        decisions, pending = [], self.pending
        for request, score in zip(requests, self.source.prepare(requests), strict=True):
            self.expire(room=request.size or 1)
            decisions += self.server.decide(request, score(), pending, self.random)
        return decisions

    def _decide(
        self, context: Context, columns: np.ndarray, version: int, offered: Names
    ) -> Decision:
        """What `_serve` does for a plain bandit, in less time.

        `columns`, `[arms or 1, columns]`, are from that `version` of the features.
        """
        live, pending = self.live, self.pending
        if pending.may_be_overdue():
            self.expire(room=1)
        if live.version != version:  # an expired decision's reward has moved the statistics
            columns = live.features.columns([context])[0]
        answer, names = live.answer(columns, offered), live.features.arms.names
        position = draw_one(answer.probabilities, self.random.next())
        arm, propensity = names[position], min(answer.probabilities.item(position), 1.0)
        id = pending.issue(context, arm, propensity, offered)
        pending.keep(id, columns, live.version)
        return Decision.of(id, arm, propensity, answer, names)

    def _settle(self, id: str, ticket: Ticket, reward: float, teach: Teach) -> None:
        lesson = self._lesson(id, ticket)
        self.reports.write([(id, ticket, reward)])
        self._apply(id, reward, lesson, teach)

    def _lesson(self, id: str, ticket: Ticket) -> Lesson | None:
        return self.source.lesson(ticket, self.pending.valid_columns(self.live.version).get(id))

    def _apply(self, id: str, reward: float, lesson: Lesson | None, teach: Teach) -> None:
        self.pending.forget(id)
        if lesson is not None:
            lesson(reward, teach)
        self.reports.count(reward, self.live.weights, self.live.losses)
        if (step := self.reports.step) in CHECKED_AT:
            check_for_only_clicks(step, self.settings, self.live.history, self.pending)

"""The methods of a `Bandit` that has a store."""

import hashlib
import time
import warnings
from collections.abc import Iterable, Sequence
from functools import partialmethod
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any

from torchbandits.bandit.in_memory import InMemory
from torchbandits.bandit.inputs.tables import Arm
from torchbandits.bandit.pending import Pending, Ticket
from torchbandits.bandit.storage.saving import State
from torchbandits.bandit.store.choosing import OwnChoices
from torchbandits.bandit.store.records import arms_entry, budget_entry, entry_of
from torchbandits.bandit.store.replica import Replica, snapshot_of
from torchbandits.bandit.store.worker import Worker
from torchbandits.checks import require_between
from torchbandits.data.journal.entries import CORRECTION, EXPIRY, REWARD, STATE, Entry
from torchbandits.data.journal.journal import Journal

Tickets = list[tuple[str, Ticket]]


class Store:
    """Has the methods of `InMemory`, and records in a journal what they change.

    `state` begins a new store. One that exists keeps its own.
    """

    def __init__(
        self,
        address: str | PathLike[str],
        state: State,
        maps: Any,
        spares: Any,
        tensorboard: str | Path | None,
    ) -> None:
        worker = Worker(state, maps, spares)
        journal, arms = Journal(address, create=True), _digest(state.server.source.arms.names)
        self.replica, self.worker = Replica(journal, worker, tensorboard), worker
        self.choices, self.deadlines = OwnChoices(), Pending(worker.settings)
        try:
            if journal.first_arms() is None:
                tickets, names = state.pending.tickets.items(), state.live.arms.names
                waiting = [entry_of(id, ticket, names) for id, ticket in tickets]
                journal.create(arms, waiting, snapshot_of(state))
            if arms not in (journal.first_arms(), _digest(self.current().source.arms.names)):
                warnings.warn(
                    f"the store {journal.name} keeps its own arms, which are not those given; "
                    "update_arms changes them",
                    stacklevel=2,
                )
        except BaseException:
            journal.close()
            raise

    def current(self) -> InMemory:
        """This worker's copy, once it has learned all that is committed. Only read it."""
        self.replica.catch_up()
        return self.replica.bandit

    @property
    def local(self) -> InMemory:
        """As `current`, but without asking for news."""
        return self.replica.bandit

    def weights(self) -> dict[str, float]:
        return self.current().weights()

    def _choose(self, method: str, /, *args: Any) -> Any:
        """Only the first choice and a budget change what is shared, and so need the lock."""
        replica, choice = self.replica, None
        if self.current().live.policy is not None and self.worker.settings.budget is None:
            choice = self._drawn(method, args)
        with replica.writing() as entries:
            result, tickets = choice or self._drawn(method, args)
            pending, server = replica.bandit.pending, replica.bandit.server
            entries += [entry_of(id, ticket, server.live.arms.names) for id, ticket in tickets]
            pending.tickets.update(tickets)
            if tickets and tickets[0][0] not in pending.ids:  # a snapshot was loaded meanwhile
                pending.ids.add(id for id, _ in tickets)
            if server.spending is not None:
                entries.append(budget_entry(server.spending.pacer))
            self._expire(entries)
        return result

    def _change_arms(self, method: str, /, *args: Any) -> None:
        self.replica.catch_up()
        with self.replica.writing() as entries:
            bandit = self.replica.bandit
            bandit.server.on_change = lambda change: entries.append(arms_entry(change))
            try:
                getattr(bandit, method)(*args)
            finally:
                bandit.server.on_change = None

    def _change(self, method: str, /, *args: Any) -> Any:
        """Other workers follow by loading the outcome, so they need none of the arguments."""
        self.replica.catch_up()
        with self.replica.writing() as entries:
            result = getattr(self.replica.bandit, method)(*args)
            entries.append(Entry(STATE, time.time()))
        return result

    choose = partialmethod(_choose, "choose")
    choose_batch = partialmethod(_choose, "choose_batch")
    choose_slate = partialmethod(_choose, "choose_slate")
    add_arm = partialmethod(_change_arms, "add_arm")
    remove_arm = partialmethod(_change_arms, "remove_arm")
    update_arms = partialmethod(_change_arms, "update_arms")
    warm_start = partialmethod(_change, "warm_start")
    remove_map = partialmethod(_change, "remove_map")

    def learn(self, id: str, reward: float, cost: float | None) -> None:
        self.learn_batch([id], [reward], [cost])

    def learn_batch(self, ids: Sequence[str], rewards: Sequence[Any], costs: Sequence[Any]) -> None:
        self.expire()
        with self.replica.writing() as entries:
            outcomes = list(map(self._outcome, ids, rewards, costs))
            if len({entry.id for entry in outcomes}) < len(outcomes):
                raise ValueError("an id occurs twice among the rewards")
            self.replica.teach([entry for entry in outcomes if entry.kind == REWARD])
            entries += outcomes

    def expire(self) -> int:
        self.replica.catch_up()
        if not self._overdue():
            return 0
        with self.replica.writing() as entries:
            return self._expire(entries)

    def add_map(self, name: str, module: Any, lock: RLock) -> None:
        with lock:
            self._add_map(name, module, lock)

    def _add_map(self, name: str, module: Any, lock: RLock) -> None:
        """If another worker has added it already, this only supplies the module."""
        spares = self.worker.spares
        self.worker.spares = spares | {name: module}
        self.replica.is_stale |= name in spares  # loading checks this module in place of that
        try:
            self.replica.catch_up()
            with self.replica.writing() as entries:
                names = self.replica.bandit.live.features.candidates.names
                is_added = any(name in (each, each.partition(".")[0]) for each in names)
                if not is_added or name in self.worker.maps:
                    self.replica.bandit.add_map(name, module, lock)
                    entries.append(Entry(STATE, time.time()))
        except ValueError:
            self.worker.spares = spares
            raise

    def prune(self, older_than: float) -> int:
        require_between("older_than", older_than, 0)
        self.replica.catch_up()
        with self.replica.writing() as entries:
            last, now = self.replica.position, time.time()
            entries.append(Entry(STATE, now))
        return self.replica.journal.prune(now - older_than, last)

    def close(self) -> None:
        self.replica.bandit.close()
        self.replica.journal.close()

    def _drawn(self, method: str, args: Any) -> tuple[Any, Tickets]:
        """A choice and its tickets, which are taken out again until the journal has them."""
        bandit = self.replica.bandit
        pending, before = bandit.pending, len(bandit.pending.tickets)
        try:
            with self.choices.of(bandit.live.policy, self.replica.stage) as bandit.random:
                result = getattr(bandit, method)(*args)
        finally:
            tickets = [pending.tickets.popitem() for _ in range(len(pending.tickets) - before)]
        if method == "choose_batch":  # maps round otherwise in a batch than other workers' will
            for id, _ in tickets:
                pending.forget(id)
        return result, tickets[::-1]

    def _outcome(self, id: str, reward: Any, cost: Any) -> Entry:
        kind, cost = self._kind(id), self.replica.bandit.server.checked_cost(cost)
        entry = Entry(kind, time.time(), id, self.worker.settings.checked_reward(reward))
        return entry if cost is None else entry.holding({"cost": cost})

    def _kind(self, id: str) -> str:
        """Of the entry for this decision's reward. Raises `UnknownError` if it can have none."""
        pending = self.replica.bandit.pending
        if isinstance(id, str) and id not in pending.tickets and id in pending.ids:
            earlier = self.replica.journal.rewards_by_kind(id)
            if earlier.get(EXPIRY) is not None and CORRECTION not in earlier:
                return CORRECTION
        pending.find(id)
        return REWARD

    def _overdue(self) -> Tickets:
        self.deadlines.tickets = self.replica.bandit.pending.tickets
        return self.deadlines.overdue()

    def _expire(self, entries: list[Entry]) -> int:
        overdue, reward = self._overdue(), self.worker.settings.expired_reward
        for id, _ in overdue:
            entry = Entry(EXPIRY, time.time(), id, None if reward is None else float(reward))
            try:
                self.replica.teach([] if reward is None else [entry])
            except ValueError as error:  # a newer map cannot read it; it must not block the rest
                warnings.warn(f"the expired decision {id} was dropped: {error}", stacklevel=2)
                entry = entry._replace(reward=None)
            self.replica.bandit.pending.forget(id)
            entries.append(entry)
        return len(overdue)


def _digest(arms: Iterable[Arm]) -> str:
    return hashlib.sha256(ascii(sorted(arms, key=str)).encode()).hexdigest()

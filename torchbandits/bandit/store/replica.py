"""A worker's copy of the bandit, which is always the journal's first entries and nothing else."""

import sys
import time
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torchbandits.bandit.in_memory import InMemory
from torchbandits.bandit.storage import files
from torchbandits.bandit.storage.modules import unpack_module
from torchbandits.bandit.storage.saving import State, pack_state
from torchbandits.bandit.store.records import change_of, ticket_of
from torchbandits.bandit.store.worker import Worker
from torchbandits.data.journal.address import StoreError
from torchbandits.data.journal.entries import ARMS, BUDGET, DECISION, EXPIRY, REWARD, STATE, Entry
from torchbandits.data.journal.journal import PAGE, Journal
from torchbandits.policies.learned import WithLearnedMaps

SNAPSHOT_EVERY = 4_096  # entries, or a multiple while many decisions are pending
ARMS_FOR_AN_ENTRY = 16


class Replica:
    """`bandit` has followed the journal up to `position`.

    A change is made to it first and committed after. If that fails it `is_stale`, and is loaded
    again before its next use. So nothing that cannot be applied ever enters the journal.
    """

    bandit: InMemory = None  # type: ignore[assignment]

    def __init__(self, journal: Journal, worker: Worker, tensorboard: str | Path | None) -> None:
        self.journal, self.worker, self.tensorboard = journal, worker, tensorboard
        self.position, self.is_stale = 0, True

    def catch_up(self) -> None:
        while True:
            if self.is_stale:
                self._load()
            if not (page := self.journal.after(self.position)):
                return
            self.is_stale = True
            if self._can_follow(page):
                self._apply([entry for _, entry in page])
                self.position, self.is_stale = page[-1][0], False
                if len(page) < PAGE:
                    return

    @contextmanager
    def writing(self) -> Iterator[list[Entry]]:
        """Change `bandit` within it, and list the entries that say so. Call `catch_up` first."""
        entries: list[Entry] = []
        before = None
        try:
            with self.journal.locked():
                self.catch_up()
                before, stage = self._marks(), self.stage
                yield entries
                if stage != self.stage:
                    entries.append(Entry(STATE, time.time()))
                self._write(entries)
        except BaseException as error:
            is_refusal = isinstance(error, ValueError) and not entries
            if before is not None and not (is_refusal and before == self._marks()):
                self.is_stale = True
            raise
        start, self.position = self.position, self.position + len(entries)
        self._snapshot_if_due(start)

    @property
    def stage(self) -> tuple[int, ...] | None:
        """Changes with the first context, and whenever a learned map gets new weights."""
        if (policy := self.bandit.live.policy) is None:
            return None
        maps = policy.trained_maps if isinstance(policy, WithLearnedMaps) else ()
        return tuple(each.learned for each in maps)

    def teach(self, entries: Sequence[Entry]) -> None:
        """Learn the rewards and costs of these entries."""
        calls = [(e.id, e.reward, e.record and e.contents()[0]["cost"]) for e in entries]
        if len(calls) == 1:
            self.bandit.learn(*calls[0])  # type: ignore[arg-type]
        elif calls:
            self.bandit.learn_batch(*zip(*calls, strict=True))

    def _load(self) -> None:
        position, snapshot = self.journal.snapshot()
        state = self.worker.open(snapshot, self.journal.name)
        # Workers' clocks differ, so a decision expires only when an entry says so.
        state.pending.settings = replace(
            state.pending.settings, expire_after=None, max_pending=sys.maxsize
        )
        old = self.bandit
        bandit = InMemory(state, None, self.tensorboard if old is None else None)
        if old is not None:  # its charts go on
            bandit.reports, old.reports.step = old.reports, state.rewards
        self.bandit = bandit
        self.position, self.is_stale = position, False

    def _can_follow(self, page: Sequence[tuple[int, Entry]]) -> bool:
        """Otherwise the latest snapshot is needed, or is the shorter way."""
        last, entries = page[-1][0], [entry for _, entry in page]
        if last == self.position + len(page) and all(entry.kind != STATE for entry in entries):
            return len(page) < PAGE or self.journal.snapshot_position() < last + SNAPSHOT_EVERY
        if self.journal.snapshot_position() <= self.position:
            raise ValueError(
                f"the store {self.journal.name} is damaged: it lacks entries after {self.position}"
            )
        return False

    def _apply(self, entries: Sequence[Entry]) -> None:
        """Rewards are learned in blocks, which gives what learning them one by one does."""
        bandit, rewarded = self.bandit, []
        pending, server = bandit.pending, bandit.server
        for entry in entries:
            if entry.kind == DECISION:
                pending.tickets[str(entry.id)] = ticket_of(entry, server.live.arms.names)
            elif entry.kind in (REWARD, EXPIRY) and entry.reward is not None:
                rewarded.append(entry)
            elif entry.kind == EXPIRY:
                pending.forget(str(entry.id))
            elif entry.kind in (ARMS, BUDGET):
                self.teach(rewarded)
                rewarded.clear()
                if entry.kind == ARMS:
                    server.change(change_of(entry))
                elif server.spending is not None:
                    unpack_module(server.spending.pacer, *entry.contents())
        pending.ids.add(str(entry.id) for entry in entries if entry.kind == DECISION)
        self.teach(rewarded)

    def _write(self, entries: Sequence[Entry]) -> None:
        self.journal.append(self.position, entries)
        if entries and entries[-1].kind == STATE:
            self.journal.put_snapshot(self.position + len(entries), self._snapshot())

    def _marks(self) -> tuple[object, ...]:
        """What differs after any change, if a call that raised has made one after all."""
        live, tickets = self.bandit.live, self.bandit.pending.tickets
        return live.features, live.version, len(tickets), self.bandit.reports.step

    def _snapshot(self) -> bytes:
        return snapshot_of(self.bandit.state)

    def _snapshot_if_due(self, start: int) -> None:
        """A snapshot holds all pending decisions and arms, so with many it comes less often."""
        if start // SNAPSHOT_EVERY == self.position // SNAPSHOT_EVERY:
            return
        tickets, arms = self.bandit.pending.tickets, self.bandit.source.arms.positions
        size = len(tickets) + len(arms) // ARMS_FOR_AN_ENTRY
        interval = SNAPSHOT_EVERY << (size // SNAPSHOT_EVERY).bit_length()
        if start // interval == self.position // interval:
            return
        try:
            snapshot = self._snapshot()
            with self.journal.locked():
                self.journal.put_snapshot(self.position, snapshot)
        except (StoreError, ValueError) as error:  # the call itself is committed
            warnings.warn(f"no snapshot was written: {error}", stacklevel=2)


def snapshot_of(state: State) -> bytes:
    """Without the features that this worker has kept for its own decisions."""
    kept, state.pending.columns = state.pending.columns, OrderedDict()
    try:
        return files.to_bytes(pack_state(state))
    finally:
        state.pending.columns = kept

"""One bandit across processes and crashes: each worker follows a journal in a database."""

import hashlib
import json
import math
import secrets
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from torchbandits.bandit import saving
from torchbandits.bandit.decisions import Decision, Request
from torchbandits.bandit.files import from_bytes
from torchbandits.bandit.inputs import Arm, ArmChange, pack_entries, unpack_entries
from torchbandits.bandit.learner import Erasure, Event, Learner, Make, OwnChoices, Resumed
from torchbandits.bandit.pending import Outcome, Ticket
from torchbandits.bandit.settings import FREE_SETTINGS
from torchbandits.bandit.spending import pacer_record
from torchbandits.data.codec import ContextCodec
from torchbandits.data.database import StoreError
from torchbandits.data.journal import (
    ARMS,
    BUDGET,
    DECISION,
    DROP,
    EXPIRY,
    FORMAT,
    PAGE,
    STATE,
    Entry,
    Journal,
)
from torchbandits.migrate.store import upgrade
from torchbandits.policies.budget import Pacer

SNAPSHOT_EVERY = 4_096  # entries, or a multiple while many decisions are pending
FOR_AN_ENTRY = 16  # arms or pending decisions, that add as much to a snapshot's cost as one entry
TIDY_SECONDS = 1.0  # between a worker's tries to expire decisions and to move arrivals
FRESH_SECONDS = 0.02  # since a worker has followed, after which it does so before it locks
MOST_ARRIVALS = 1_000  # that a worker leaves, if no reward comes to move them
# How much longer than a usual call these may hold the lock. Training a learned map is a change.
SECONDS_FOR_A_REWARD, SECONDS_FOR_A_CHANGE = 0.1, 3_600

_REPLAYED = {Ticket, Outcome, ArmChange, Pacer}  # after any other event, workers load the snapshot
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Store:
    """Keeps `learner` at the journal's first `position` entries, whose last is `mark`.

    A change is applied first and committed after. If that fails, the learner `is_stale`, and is
    loaded again before its next use. So nothing that cannot be applied enters the journal.
    `maps` must be the store's, and the `spares` are used once the store has maps of their names.
    """

    def __init__(
        self,
        address: str | PathLike[str],
        learner: Learner,
        maps: Any,
        spares: Mapping[str, Any] | None,
    ) -> None:
        """`learner` begins a new store. One that exists keeps its own state."""
        if not isinstance(spares, Mapping | None):
            raise ValueError("spare_features must map names to torch modules")
        self.maps, self.spares = dict(maps.items()) if maps else {}, dict(spares or {})
        self.learner, self.journal = learner, Journal(address, create=True)
        self.position, self.is_stale = 0, True
        self.mark: tuple[Any, ...] | None = None
        self.unwritten: list[Entry] = []  # of the present transaction
        self.listener: Callable[[Sequence[Event], Learner], None] | None = None
        self.followed, self.tidied, self.arrivals = -math.inf, -math.inf, 0
        self.renew_randomness()
        try:
            self._open(_digest(learner.source.arms.names))
        except BaseException:
            self.journal.close()
            raise

    def _open(self, arms: str) -> None:
        journal, pending = self.journal, self.learner.pending
        if journal.about() is None:
            entries = _entries_of([*pending.tickets(), *pending.rewards()], 0)
            entries.append(Entry(STATE, journal.now()))
            journal.create(arms, entries, saving.snapshot(self.learner))
        format, first_arms = journal.about() or (FORMAT, arms)
        if format < FORMAT:
            upgrade(journal, check=self.current)
        if arms not in (first_arms, _digest(self.current().source.arms.names)):
            warnings.warn(
                f"the store {journal.name} keeps its own arms, which are not those given; "
                "update_arms changes them",
                stacklevel=5,
            )

    def renew_randomness(self) -> None:
        """Workers draw independently, whatever their seed."""
        self.choices = OwnChoices(secrets.randbits(62))

    def current(self, with_arrivals: bool = False) -> Learner:
        """With all that has been committed."""
        self.learner.is_following = True
        while not self._follow():
            pass
        self.followed = time.monotonic()
        if with_arrivals and self.journal.has_arrivals():
            self._commit()
        return self.learner

    def now(self) -> float:
        return self.journal.now()

    def decide(self, requests: Sequence[Request]) -> list[Decision]:
        """Only the first choice and a budget change what is shared, and so draw under the lock."""
        learner, decisions = self.current(), list[Decision]()

        def drawn(learner: Learner, now: float) -> list[Event]:
            with self.choices.of(learner.source.model) as random:
                decisions[:], events = learner.decide(requests, now, random)
            for event in events:  # maps round otherwise in a batch than for other workers
                if len(requests) > 1 and isinstance(event, Ticket):
                    event.kept = None
            return events

        if learner.source.model.policy is None or learner.spending is not None:
            self._commit(Learner.overdue, drawn)
            return decisions
        self._tidy()
        tickets = drawn(self.learner, self.now())
        if self.journal.takes_arrivals:
            self.journal.arrive(_entries_of(tickets, 0))
            self.arrivals += len(tickets)
        else:
            self._commit(Learner.overdue, lambda learner, now: tickets)
        return decisions

    def learn(self, calls: Sequence[tuple[str, Any, Any]], skips_unknown: bool = False) -> int:
        """Decisions expire first, so that a reward that is too late corrects the record."""

        def heard(learner: Learner, now: float) -> list[Outcome]:
            return learner.outcomes(calls, now, skips_unknown, self._is_correction)

        return len(self._commit(Learner.overdue, heard, seconds=SECONDS_FOR_A_REWARD * len(calls)))

    def change(self, make: Make) -> Sequence[Event]:
        return self._commit(make, seconds=SECONDS_FOR_A_CHANGE)

    def has_added(self, name: str, module: Any) -> bool:
        """Supply a map's module, and say whether another worker has added that map already."""
        spares = self.spares
        self.spares = spares | {name: module}
        self.is_stale |= name in spares  # loading checks this module in place of that
        try:
            names = self.current().source.model.features.maps.names
        except ValueError:
            self.spares = spares
            raise
        return name not in self.maps and any(name in (n, n.partition(".")[0]) for n in names)

    def prune(self, erasure: Erasure) -> set[str]:
        """The named decisions go in the same transaction as the old snapshot."""
        named = set[str]()

        def erasing(learner: Learner, now: float) -> Sequence[Event]:
            events = learner.erasing(erasure)
            self._flush()  # arrivals may be among them
            named.update(self.journal.delete(sorted(erasure.ids)))
            return events

        self.change(erasing)
        kept = {ticket.id for ticket in self.learner.pending.tickets()}
        old = self.journal.prune(erasure.before, self.position - 1, kept)
        self.journal.database.scrub()
        return named | old

    def disconnect(self) -> None:
        if not self.journal.database.in_transaction:
            self.journal.close()

    def _is_correction(self, id: str) -> bool:
        """Whether this decision was given `expired_reward`, and has had no reward since."""
        if not (isinstance(id, str) and self.learner.pending.is_done(id)):
            return False
        self._flush()  # this very call may have expired it
        paid = {each.kind for each in self.journal.entries_of([id]) if each.reward is not None}
        return paid in ({EXPIRY}, {DROP})

    def _follow(self) -> bool:
        """Take a step toward the journal's end, and say whether that has been reached."""
        if self.is_stale and not self._load():
            return False
        journal, rows = self.journal, self.journal.read(self.position)
        is_last = len(rows) < PAGE
        # A database that was restored from a backup has no entry here, or another.
        mark = rows.pop(0)[1:4] if rows and rows[0][0] == self.position else None
        if mark != self.mark and self.mark is not None:
            self.is_stale = True
            return False
        if not rows:
            self.mark = mark
            return True
        self.is_stale, last, entries = True, rows[-1][0], [Entry(*row[1:-1]) for row in rows]
        if last > self.position + len(rows) or any(entry.kind == STATE for entry in entries):
            if journal.snapshot_position() <= self.position:
                raise ValueError(
                    f"the store {journal.name} is damaged: it lacks entries after {self.position}"
                )
            return False
        if not is_last and journal.snapshot_position() > last:
            return False
        self._apply([self._event_of(entry) for entry in entries])
        self.position, self.mark, self.is_stale = last, entries[-1][:3], False
        return is_last

    def _load(self) -> bool:
        """False if a newer snapshot has taken this one's place meanwhile."""
        old, name = self.learner, self.journal.name
        position, snapshot = self.journal.snapshot()
        contents = from_bytes(snapshot, f"the snapshot in the store {name}")
        record, ours, model = contents.record, old.settings.record(), old.source.model
        for key, value in ours.items():
            if key not in FREE_SETTINGS and (theirs := record["settings"].get(key)) != value:
                raise ValueError(
                    f"the store {name} was made with {key}={theirs!r}, and this worker has "
                    f"{value!r}. To change it, make a new store and warm_start it from this one"
                )
        record["settings"], own = ours, record["maps"]["own"]
        families = {each.partition(".")[0] for each in own} | {*own}
        maps = self.maps | {key: each for key, each in self.spares.items() if key in families}
        if "serials" not in record or (tickets := self._tickets(record["serials"])) is None:
            if self.journal.snapshot_position() == position:
                raise ValueError(f"the store {name} is damaged: it lacks a pending decision")
            return False
        factory = model.make if old.settings.policy is None else None
        try:
            learner = saving.unpack(contents, maps or None, factory, model.features.device, tickets)
        except ValueError as error:
            raise ValueError(f"this worker does not match the store {name}: {error}") from error
        learner.is_following, learner.heartbeat = True, self.journal.database.heartbeat
        self.learner, self.position, self.mark, self.is_stale = learner, position, None, False
        return True

    def _tickets(self, serials: dict[str, int]) -> list[Ticket] | None:
        """A snapshot only names its decisions. Those that this worker lacks are in the journal."""
        known = {ticket.id: ticket for ticket in self.learner.pending.tickets()}
        lacking = self.journal.entries_of([id for id in serials if id not in known])
        known |= {str(e.id): self._event_of(e) for e in lacking if e.kind == DECISION}
        if not known.keys() >= serials.keys():
            return None
        return [replace(known[id], serial=serial, kept=None) for id, serial in serials.items()]

    def _commit(self, *steps: Make, seconds: float = 0.0, lock: str = "wait") -> Sequence[Event]:
        """Record the arrivals, each step's events in turn, and drops if too many decisions wait.

        Returns the last step's events. The steps before one that is refused are committed too.
        """
        journal, refusal = self.journal, None
        if self.is_stale or time.monotonic() > self.followed + FRESH_SECONDS:
            self.current()  # so that little is left to follow under the lock
        events: Sequence[Event] = ()
        seconds += SECONDS_FOR_A_CHANGE * bool(self.learner.source.model.trained_maps)
        with journal.transaction(lock, seconds) as is_locked:
            if not is_locked:
                return events
            learner, now = self.current(), journal.now()
            start, stage, self.unwritten = self.position, learner.stage, []
            learner.is_following = False
            if journal.takes_arrivals:
                self._record([self._event_of(entry) for entry in journal.take_arrivals()], now)
            try:
                for make in steps:
                    self._record(events := make(learner, now), now)
            except ValueError as error:
                if learner.unfinished is not None:
                    raise
                refusal = error
            if learner.is_crowded():
                self._record(learner.overdue(None), now)
            if stage != learner.stage or not _REPLAYED.issuperset(map(type, events)):
                self.unwritten.append(Entry(STATE, now))
                journal.put_snapshot(self.position + len(self.unwritten), saving.snapshot(learner))
            self._flush()
        self.is_stale, self.arrivals = False, 0
        if refusal is not None:
            raise refusal
        self._snapshot_if_due(start)
        return events

    def _record(self, events: Sequence[Event], now: float) -> None:
        if events:
            self.is_stale = True
            self._apply(events)
            self.unwritten += _entries_of(events, now)

    def _flush(self) -> None:
        if entries := self.unwritten:
            self.journal.append(self.position, entries)
            self.position += len(entries)
            self.mark, self.unwritten = entries[-1][:3], []

    def _apply(self, events: Sequence[Event]) -> None:
        self.learner.apply(events)
        self.learner.inferred.clear()
        if self.listener is not None:
            self.listener(events, self.learner)

    def _tidy(self) -> None:
        """Expire what is overdue before a choice, now and then, and never by waiting for it."""
        now, learner = self.now(), self.learner
        if abs(now - self.tidied) < TIDY_SECONDS:
            return
        self.tidied = now
        are_timed = learner.settings.expire_after is not None or learner.pending.inference.is_on
        if self.arrivals >= (1 if are_timed else MOST_ARRIVALS) or learner.overdue(now):
            self._commit(Learner.overdue, lock="try")

    def _snapshot_if_due(self, start: int) -> None:
        if start // SNAPSHOT_EVERY == self.position // SNAPSHOT_EVERY:
            return
        size = len(self.learner.pending.waiting) + len(self.learner.source.arms.positions)
        interval = SNAPSHOT_EVERY << (size // FOR_AN_ENTRY // SNAPSHOT_EVERY).bit_length()
        if start // interval == self.position // interval:
            return
        try:
            snapshot = saving.snapshot(self.learner)
            with self.journal.transaction():
                if [row[1:4] for row in self.journal.read(self.position)[:1]] == [self.mark]:
                    self.journal.put_snapshot(self.position, snapshot)
        except (StoreError, ValueError) as error:  # the call itself is committed
            warnings.warn(f"no snapshot was written: {error}", stacklevel=2)

    def _event_of(self, entry: Entry) -> Any:
        record, codec = entry.contents()
        if entry.kind == DECISION:
            arms = self.learner.source.model.features.arms.names
            return Ticket.of(record | {"id": entry.id, "time": entry.time}, codec, arms)
        if entry.kind == BUDGET:
            return self.learner.spending.pacer_of(record)  # type: ignore[union-attr]
        if entry.kind != ARMS:
            return Outcome(entry.kind, str(entry.id), entry.time, entry.reward, **record)
        return ArmChange(
            added=tuple(record["added"]),
            features=unpack_entries(record["features"], codec),
            descriptions=record["descriptions"],
            removed=tuple(record["removed"]),
            costs=None if record["costs"] is None else dict(record["costs"]),
        )


def _entries_of(events: Iterable[Event], now: float) -> list[Entry]:
    """The inverse of `Store._event_of`."""
    entries = []
    for event in events:
        codec = ContextCodec()
        if isinstance(event, Ticket):
            entry, record = Entry(DECISION, event.time, event.id), event.record(codec)
        elif isinstance(event, Outcome):
            entry = Entry(event.kind, event.time, event.id, event.reward)
            record = {} if event.cost is None else {"cost": event.cost}
            record |= {"silence_is_a_miss": True} if event.silence_is_a_miss else {}
        elif isinstance(event, ArmChange):
            # JSON keys are strings, and names need not be, so the costs become a list of pairs.
            entry, record = Entry(ARMS, now), event._asdict()
            record["costs"] = None if event.costs is None else list(event.costs.items())
            record["features"] = pack_entries(event.features, codec)
        elif isinstance(event, Pacer):
            entry, record = Entry(BUDGET, now), pacer_record(event)
        else:
            entries += _entries_of(event.tickets, now) if isinstance(event, Resumed) else []
            continue
        if record:
            entry = entry._replace(record=_encode(record), arrays=bytes(codec.blob) or None)
        entries.append(entry)
    return entries


def _digest(arms: Iterable[Arm]) -> str:
    return hashlib.sha256(ascii(sorted(arms, key=str)).encode()).hexdigest()

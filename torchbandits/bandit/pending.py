"""Decisions that wait for their rewards, and the order in which the rewards are learned."""

import re
import secrets
from bisect import bisect_right
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from enum import Enum
from typing import Any

from torchbandits.bandit.inputs import Arm, Names
from torchbandits.bandit.timing import Ages, Patience, Timing
from torchbandits.data.codec import Context, ContextCodec
from torchbandits.data.journal import DROP, EXPIRY, REWARD

MOST_PENDING = 1_000_000  # unless the user has set a window or a limit
KEPT, KEPT_BYTES = 4_096, 2**25  # limits on the latest decisions whose features are kept
INFERRED = "inferred"  # the kind of an outcome that was never reported, and is in no journal
MOST_LISTED = 100  # arms of an offer; more are only counted, so a ticket stays small

Runs = list[tuple[int, int]]  # the starts and stops of sorted ranges that do not touch

_ID = re.compile(r"([0-9]{1,18})-([0-9a-f]{16})")


@dataclass(slots=True, eq=False)
class Ticket:
    """All that is needed to learn from a decision and to log it.

    In a slate, `propensity` and `offered` are those of this slot, given the slots above it.
    """

    id: str
    time: float  # on the wall clock, which a restart does not reset
    arm: Arm
    propensity: float
    offered: Names | int  # a number for all of many arms; from a catalogue, only the shortlist
    context: Context = None
    slate: str | None = None  # the id of the decision in the slate's first slot
    slot: int | None = None  # from 0
    features: Context = None  # the arm's, as they were shown
    cost: float | None = None  # as expected at the choice
    offer_size: int | None = None  # how many arms were on offer, if more than `offered`
    serial: int = -1  # its place among all decisions, once it is recorded
    kept: Any = None  # for a while, the stamp of the `Features` that were used, and their columns

    def record(self, codec: ContextCodec) -> dict[str, Any]:
        """All but the id, the time and the serial, which a journal has elsewhere."""
        found = {name: value for name in _RECORDED if (value := getattr(self, name)) is not None}
        return found | {name: codec.pack(found[name]) for name in _PACKED if name in found}

    @classmethod
    def of(cls, record: dict[str, Any], codec: ContextCodec, arms: Names) -> "Ticket":
        """The tickets that offered all `arms` share that one tuple."""
        ticket = cls(**record | {name: codec.unpack(record.get(name)) for name in _PACKED})
        if not isinstance(ticket.offered, int):
            offered = tuple(ticket.offered)
            ticket.offered = arms if offered == arms else offered
        return ticket


_RECORDED = [each.name for each in fields(Ticket)[2:-2]]
_PACKED = ("context", "features")


@dataclass(slots=True, eq=False)
class Outcome:
    """How a decision ended: the `kind` of its entry in a journal, and what it paid, if known."""

    kind: str
    id: str
    time: float
    reward: float | None = None
    cost: float | None = None
    silence_is_a_miss: bool = False  # the caller has said so, by `expired_reward=0`
    ticket: Ticket = None  # type: ignore[assignment]  # once it is recorded


class Trial(Enum):
    """What the policy learns after one begins is tentative, until it is kept or forgotten."""

    BEGIN, KEEP, FORGET = range(3)


@dataclass
class Counts:
    decisions: int = 0
    rewards: int = 0
    expired: int = 0
    dropped: int = 0
    filled_in: int = 0  # of the two before, with `expired_reward`
    inferred: int = 0


@dataclass
class Inference:
    """A decision before the serial `reached` that is still silent has been counted as a miss."""

    is_on: bool = False
    is_certain: bool = False  # the caller has said that silence is a miss
    reached: int = 0
    # Of the present trial:
    relearn_from: int = 0  # the serial before which it is not undone
    inferred: int = 0
    hits: int = 0
    misses: int = 0
    misses_for_a_hit: float | None = None  # as inferred by the first real miss; `hits` begins anew


class Pending:
    """Puts rewards into `due` in an order that is a fair sample of the decisions.

    What arrives first is no fair sample if one outcome is heard sooner than the other. So a reward
    of the quicker outcome is `held` until the decision before it has ended. It then has the delay
    of the slower outcome, whatever that is, and a caller who rewards in order has no delay at all.

    If only hits are heard, silence past their usual age is inferred to be a miss. The decision
    goes on waiting: a late hit is learned too, and a reported miss is not learned again. That is
    a `Trial`. Should misses be reported after all, and far more rarely than they were inferred,
    the policy forgets the trial, and learns the rewards that were `reported` during it again.
    """

    def __init__(self, patience: Patience, is_binary: bool) -> None:
        self.waiting: OrderedDict[str, Ticket] = OrderedDict()  # the oldest first
        self.by_serial: dict[int, Ticket] = {}
        self.held: OrderedDict[int, Outcome] = OrderedDict()
        self.due: deque[Outcome | Trial] = deque()
        self.reported: deque[Outcome] | None = None  # outside a trial
        self.recent: deque[Ticket] = deque()  # whose features are kept
        self.ids, self.counts, self.is_binary = Ids(), Counts(), is_binary
        self.timing, self.inference = Timing(patience), Inference()

    @property
    def heard(self) -> int:
        """The rewards so far, with those that were given to expired decisions."""
        return self.counts.rewards + self.counts.filled_in

    def is_done(self, id: str) -> bool:
        """Whether this decision was rewarded, has expired, or was learned from a log."""
        return id in self.ids and id not in self.waiting

    def rewards(self) -> list[Outcome]:
        """Those that are held, or may be learned again."""
        return list({h.ticket: h for h in (*self.held.values(), *(self.reported or ()))}.values())

    def tickets(self) -> list[Ticket]:
        return [*self.waiting.values(), *(heard.ticket for heard in self.rewards())]

    # No function is called between the steps of a move below, so Ctrl-C cannot split one.

    def add(self, ticket: Ticket) -> None:
        id, counts, recent = ticket.id, self.counts, self.recent
        if not id.endswith(self.ids.token):
            self.ids.add([id])
        ticket.serial = counts.decisions
        self.waiting[id] = self.by_serial[counts.decisions] = ticket
        counts.decisions += 1
        if ticket.kept is not None:
            while recent and (
                len(recent) >= KEPT or len(recent) * ticket.kept[1].nbytes > KEPT_BYTES
            ):
                recent.popleft().kept = None
            recent.append(ticket)
        if self.timing.jumps or self.inference.is_on:
            if self.timing.run_is_hits and not self.inference.is_on:
                self._consider_inferring()
            if self.inference.is_on:
                self._infer(ticket.time)
            self.timing.end_upload()

    def close(self, outcome: Outcome) -> Ticket:
        counts, inference, reward = self.counts, self.inference, outcome.reward
        outcome.ticket = ticket = self.waiting[outcome.id]
        serial, is_held = ticket.serial, False
        if reward is not None:
            inference.is_certain, jumped = outcome.silence_is_a_miss, serial - 1 in self.by_serial
            self.timing.note(reward != 0, counts.decisions - 1 - serial, jumped, counts.decisions)
            if jumped or self.held:
                is_held = self._must_wait(outcome)
        del self.waiting[outcome.id], self.by_serial[serial]
        if outcome.kind == REWARD:
            counts.rewards += 1
        else:
            counts.expired += outcome.kind == EXPIRY
            counts.dropped += outcome.kind == DROP
            counts.filled_in += reward is not None
        if reward is not None:
            if self.reported is not None:
                self.reported += (outcome,)
            if is_held:
                self.held[serial] = outcome
            elif reward or serial >= inference.reached:
                self.due += (outcome,)
            if self.reported is not None or inference.is_on:
                self._judge(outcome)
        elif inference.is_on and outcome.kind != REWARD and serial >= inference.reached:
            self._count_as_miss(ticket, outcome.time)
        if self.held:
            self._release_after(serial)
        if self.recent and self.recent[-1] is ticket:
            self.recent.pop()
        return ticket

    def learned_elsewhere(self, examples: Sequence[Any]) -> None:
        """A log has taught these, so a reward for one of their ids is refused from now on."""
        hits, known = sum(example.reward != 0 for example in examples), self.timing.known
        self.timing.known = known[0] + len(examples) - hits, known[1] + hits
        self.ids.add(ids := [example.id for example in examples if example.id])
        for id in ids:
            if id in self.waiting:
                self.close(Outcome(REWARD, id, 0.0))

    def resume(self, tickets: Sequence[Ticket], inferred: int) -> None:
        """Let another bandit's decisions wait here. The first `inferred` count as misses."""
        if inferred and not self.waiting:
            self.inference.reached = self.counts.decisions + inferred
        for ticket in tickets:
            self.add(ticket)
        self.waiting = OrderedDict(sorted(self.waiting.items(), key=lambda each: each[1].time))

    def erase(self, is_erased: Callable[[str, float | None], bool]) -> set[str]:
        """Let go of tickets, by their ids and the times at which they ended. Returns those ids.

        A held reward becomes due, so that it is not lost.
        """
        gone = set()
        self.recent.clear()
        for serial, heard in list(self.held.items()):
            if is_erased(heard.id, heard.time):
                self._release(serial)
                gone.add(heard.id)
        for ticket in list(self.waiting.values()):
            if is_erased(ticket.id, ticket.time if self.is_inferred(ticket) else None):
                self.close(Outcome(EXPIRY, ticket.id, ticket.time))
                gone.add(ticket.id)
        if self.reported is not None:
            gone |= {h.id for h in self.reported if is_erased(h.id, h.time)}
            self.reported = deque(h for h in self.reported if h.id not in gone)
        return gone

    def is_inferred(self, ticket: Ticket) -> bool:
        return ticket.serial < self.inference.reached

    def _must_wait(self, heard: Outcome) -> bool:
        before, timing, is_hit = heard.ticket.serial - 1, self.timing, heard.reward != 0
        if before < self.inference.reached or not (before in self.by_serial or before in self.held):
            return False
        if is_hit and self.inference.is_on:
            return True
        # Real rewards need not ever be 0, so a run of hits among them may mean nothing.
        expects_other = (
            self.is_binary or self.inference.is_certain or not is_hit or timing.ages[0].total > 0
        )
        is_quick = timing.comes_sooner(is_hit) or (expects_other and timing.is_one_sided(is_hit))
        return is_quick and not self._is_overdue(heard)

    def _is_overdue(self, heard: Outcome) -> bool:
        """The decision before it may never end."""
        if heard.reward and self.inference.is_on:
            return False
        limit = min(self.timing.usual_age(not heard.reward), MOST_PENDING)
        return self.counts.decisions - 1 - heard.ticket.serial > limit

    def _release(self, serial: int) -> None:
        self.due += (self.held[serial],)
        del self.held[serial]

    def _release_after(self, serial: int) -> None:
        held = self.held
        while True:
            while serial not in held and serial + 1 in held:
                self._release(serial := serial + 1)
            if not held or not self._is_overdue(held[serial := next(iter(held))]):
                return
            self._release(serial)

    def _consider_inferring(self) -> None:
        inference, timing = self.inference, self.timing
        has_enough = timing.ages[1].total >= timing.patience.hits_to_infer
        if inference.is_certain and has_enough and timing.comes_sooner(True):
            inference.is_on = True
        elif self.reported is None and timing.hears_only_hits(
            self.counts.decisions, self.counts.rewards, inference.is_certain
        ):
            inference.is_on = self.is_binary or inference.is_certain
            # Real rewards are learned as they come, but on trial, as their misses may be slow.
            if not inference.is_certain and (
                self.is_binary or timing.run < timing.patience.relearned
            ):
                first = inference.reached
                self.inference = Inference(inference.is_on, reached=first, relearn_from=first)
                self.reported = deque(self.held.values())
                self.due += (Trial.BEGIN,)

    def _infer(self, time: float) -> None:
        """Just after an upload, silence means something sooner than between two."""
        inference, timing = self.inference, self.timing
        follows_upload, wait = timing.youngest is not None, timing.usual_age(True)
        timing.end_upload()
        delay = min(wait, timing.uploads.usual(timing.patience.usual_deviations))
        # The rest of the wait is the time between uploads, and the next may be twice as far off.
        wait = delay if follows_upload else 2 * wait - delay
        for serial in range(inference.reached, self.counts.decisions - 1 - int(wait)):
            if (ticket := self.by_serial.get(serial)) is not None:
                self._count_as_miss(ticket, time)
            elif serial in self.held:
                self._release(serial)
            inference.reached = serial + 1
        if self.held:
            self._release_after(inference.reached - 1)

    def _count_as_miss(self, ticket: Ticket, time: float) -> None:
        self.due += (Outcome(INFERRED, ticket.id, time, 0.0, ticket=ticket),)
        self.counts.inferred += 1
        self.inference.inferred += 1

    def _judge(self, heard: Outcome) -> None:
        """Once misses are reported, decide whether to go on inferring, and how the trial ends."""
        inference, timing, reported = self.inference, self.timing, self.reported
        if not (heard.reward or inference.is_certain or timing.comes_sooner(True)):
            inference.is_on = False
        if reported is None:
            return
        inference.hits += heard.reward != 0
        inference.misses += heard.reward == 0
        if len(reported) > timing.patience.relearned:
            lost = reported.popleft().ticket.serial
            inference.relearn_from = max(inference.relearn_from, lost + 1)
        if inference.is_certain:
            self._end_trial(is_kept=True)
        elif not self.is_binary:
            if inference.misses or len(reported) == timing.patience.relearned:
                self._end_trial(is_kept=not timing.comes_sooner(True))
        elif inference.misses and inference.misses_for_a_hit is None:
            hits = sum(each.reward != 0 for each in reported)
            inference.misses_for_a_hit = inference.inferred / max(hits, inference.hits, 1)
            inference.hits = 0
        elif (
            inference.misses_for_a_hit is not None
            and inference.hits >= timing.patience.hits_to_judge
        ):
            expected = inference.hits * inference.misses_for_a_hit
            self._end_trial(is_kept=inference.misses * timing.patience.fewer_misses >= expected)

    def _end_trial(self, is_kept: bool) -> None:
        inference, reported, self.reported = self.inference, self.reported or deque(), None
        self.due += (Trial.KEEP if is_kept else Trial.FORGET,)
        if is_kept:
            return
        inference.is_on, inference.reached = False, min(inference.reached, inference.relearn_from)
        self.counts.inferred -= inference.inferred
        self.held = OrderedDict()
        for heard in sorted(reported, key=lambda each: each.ticket.serial):
            if heard.ticket.serial < inference.relearn_from:
                continue
            if self._must_wait(heard):
                self.held[heard.ticket.serial] = heard
            else:
                self.due += (heard,)

    def record(self) -> dict[str, Any]:
        """All but the `tickets`. Nothing is due between calls."""

        def listed(rewards: Iterable[Outcome]) -> list[dict[str, Any]]:
            return [{"id": each.id, "time": each.time, "reward": each.reward} for each in rewards]

        timing = {key: value for key, value in asdict(self.timing).items() if key != "patience"}
        return {
            "ids": self.ids.record(),
            "counts": asdict(self.counts),
            "timing": timing,
            "inference": asdict(self.inference),
            "held": listed(self.held.values()),
            "reported": None if self.reported is None else listed(self.reported),
        }

    def restore(self, record: dict[str, Any], tickets: Iterable[Ticket]) -> None:
        by_id = {ticket.id: ticket for ticket in tickets}
        held, reported = (
            [Outcome(REWARD, **each, ticket=by_id[each["id"]]) for each in record[key] or ()]
            for key in ("held", "reported")
        )
        self.held = OrderedDict((heard.ticket.serial, heard) for heard in held)
        self.reported = None if record["reported"] is None else deque(reported)
        ended = {heard.id for heard in held + reported}
        self.waiting = OrderedDict(each for each in by_id.items() if each[0] not in ended)
        self.by_serial = {ticket.serial: ticket for ticket in self.waiting.values()}
        self.ids.restore(record["ids"])
        self.counts, self.inference = Counts(**record["counts"]), Inference(**record["inference"])
        timing = record["timing"]
        ages = tuple(Ages(**each) for each in timing["ages"])
        self.timing = Timing(
            self.timing.patience,
            **timing
            | {"ages": ages, "known": tuple(timing["known"]), "uploads": Ages(**timing["uploads"])},
        )


class Ids:
    """An id is a serial number and a random `token`, which is new after each load or fork.

    `known` holds, by token, the serial numbers that were issued earlier or learned from a log.
    """

    def __init__(self) -> None:
        self.known: dict[str, Runs] = {}
        self.token, self.issued = secrets.token_hex(8), 0

    def new(self) -> str:
        serial, self.issued = self.issued, self.issued + 1
        return f"{serial}-{self.token}"

    def __contains__(self, id: str) -> bool:
        if not (parts := _ID.fullmatch(id)):
            return False
        serial, runs = int(parts[1]), self.known.get(parts[2], [])
        if parts[2] == self.token:
            return serial < self.issued
        before = bisect_right(runs, serial, key=lambda run: run[0])
        return before > 0 and serial < runs[before - 1][1]

    def add(self, ids: Iterable[str]) -> None:
        """Ids of another form cannot be told from those of other logs, and are not kept."""
        added: dict[str, Runs] = defaultdict(list)
        for parts in filter(None, map(_ID.fullmatch, ids)):
            added[parts[2]].append((int(parts[1]), int(parts[1]) + 1))
        for token, runs in added.items():
            self.known[token] = _merged(self.known.get(token, []) + runs)

    def record(self) -> dict[str, Runs]:
        return self.known | ({self.token: [(0, self.issued)]} if self.issued else {})

    def restore(self, record: dict[str, Runs]) -> None:
        self.known = {token: _merged(runs) for token, runs in record.items()}

    def renew(self) -> None:
        self.known, self.token, self.issued = self.record(), secrets.token_hex(8), 0


def _merged(runs: Runs) -> Runs:
    merged: Runs = []
    for start, stop in sorted(runs):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged

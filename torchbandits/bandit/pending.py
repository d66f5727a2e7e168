"""Decisions that wait for their rewards, and the order in which the rewards are learned.

A *miss* is a reward of 0, and a *hit* is any other. A reward's *age* is counted in decisions, so
that every worker of a store finds the same.
"""

import math
import re
import secrets
from bisect import bisect_right
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from torchbandits.bandit.inputs import Arm, Names
from torchbandits.data.codec import Context, ContextCodec
from torchbandits.data.journal.entries import DROP, EXPIRY, REWARD

MOST_PENDING = 1_000_000  # unless the user has set a window or a limit
KEPT, KEPT_BYTES = 4_096, 2**25  # limits on the latest decisions whose features are kept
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


class Outcome(NamedTuple):
    """How a decision ended: the `kind` of its entry in a journal, and what it paid, if known."""

    kind: str
    id: str
    time: float
    reward: float | None = None
    cost: float | None = None
    silence_is_a_miss: bool = False  # the caller has said so, by `expired_reward=0`


class Heard(NamedTuple):
    """A reward that is to be learned. A `tentative` one may have to be forgotten."""

    ticket: Ticket
    reward: float
    time: float
    tentative: bool
    inferred: bool = False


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
    reached: int = 0
    latest_hit: int = 0  # its serial
    misses_for_a_hit: float | None = None  # as inferred, when the first real miss came
    hits_by_then: int = 0
    relearn_from: int = 0  # the serial before which `reported` has lost rewards


@dataclass(frozen=True)
class Patience:
    """How much evidence each conclusion takes."""

    deviations: float = 4.0  # between the mean ages; high, since it is tested at every reward
    usual_deviations: float = 3.0  # above the mean age, by which nearly all rewards have come
    half_life: int = 4_096  # rewards, of the ages
    unlikely: float = 1e-4  # the chance below which a run of one outcome is no luck
    fewest_jumps: int = 4  # rewards of such a run that overtook the decision before theirs
    hits_to_infer: int = 16  # with no miss among them, before silence counts as one
    hits_to_judge: int = 32  # after the first miss, before the inferred misses are judged
    fewer_misses: float = 8.0  # times fewer than were inferred for each hit, which refutes them
    relearned: int = 4_096  # rewards that are kept to be learned again in that case


@dataclass(slots=True)
class Ages:
    """Those of one outcome. `total` counts its rewards, and the other sums fade."""

    total: int = 0
    count: float = 0.0
    sum: float = 0.0
    squares: float = 0.0
    longest: int = 0

    @property
    def mean(self) -> float:
        return self.sum / self.count

    @property
    def scatter(self) -> float:
        """Σ(age − mean)²"""
        return max(self.squares - self.sum * self.mean, 0.0)


@dataclass(slots=True)
class Timing:
    """`ages` has the misses' and then the hits'. `known` counts both in what was learned before.

    `run` counts the latest rewards while they are all hits, or all misses. `jumps` counts those of
    them that came before the reward of the decision just before theirs.
    """

    patience: Patience
    ages: tuple[Ages, Ages] = field(default_factory=lambda: (Ages(), Ages()))
    known: tuple[int, int] = (0, 0)
    run_is_hits: bool = False
    run: int = 0
    jumps: int = 0
    first_heard: int | None = None  # the number of decisions at the first reward

    def note(self, is_hit: bool, age: int, jumped: bool, decisions: int) -> None:
        if is_hit is not self.run_is_hits:
            self.run_is_hits, self.run, self.jumps = is_hit, 0, 0
        if self.first_heard is None:
            self.first_heard = decisions
        self.run += 1
        self.jumps += jumped
        ages = self.ages[is_hit]
        ages.total += 1
        ages.count += 1
        ages.sum += age
        ages.squares += age * age
        if age > ages.longest:
            ages.longest = age
        if (self.ages[0].total + self.ages[1].total) % self.patience.half_life == 0:
            for each in self.ages:
                if each.count > 1:
                    each.count, each.sum, each.squares = (
                        each.count / 2,
                        each.sum / 2,
                        each.squares / 2,
                    )

    def comes_sooner(self, is_hit: bool) -> bool:
        """Welch's test of the mean ages. A few ages borrow the variance of all."""
        ours, theirs = self.ages[is_hit], self.ages[not is_hit]
        if not (ours.total and theirs.total) or (lead := theirs.mean - ours.mean) < 1:
            return False
        pooled = (ours.scatter + theirs.scatter) / (ours.count + theirs.count)
        variance = sum((each.scatter + pooled) / each.count**2 for each in (ours, theirs))
        return lead > self.patience.deviations * math.sqrt(variance)

    def is_one_sided(self, is_hit: bool) -> bool:
        """Whether the present run is of this outcome, too long for luck, and skips decisions.

        A bandit that is always right also has a long run of hits, but few of them jump.
        """
        patience = self.patience
        if is_hit is not self.run_is_hits or self.jumps < patience.fewest_jumps:
            return False
        if is_hit and 3 * self.jumps < self.run:
            return False
        alike = self.known[is_hit] + self.ages[is_hit].total - self.run
        others = self.known[not is_hit] + self.ages[not is_hit].total
        return (alike / (alike + others + 1)) ** self.run < patience.unlikely

    def usual_age(self, is_hit: bool) -> float:
        """By which nearly all of an outcome's rewards have come; infinite if none has."""
        ages = self.ages[is_hit]
        if not ages.total:
            return math.inf
        spread = self.patience.usual_deviations * math.sqrt(ages.scatter / ages.count)
        return min(ages.mean + spread, ages.longest)

    def hits_come_first(self, decisions: int) -> bool:
        """Whether enough of them have come, sooner than the misses or without any.

        One upload shows nothing of the delays, so decisions must have been made since the first.
        """
        return (
            self.ages[1].total >= self.patience.hits_to_infer
            and (self.comes_sooner(True) or self.is_one_sided(True))
            and decisions - (self.first_heard or 0) > self.usual_age(True) / 2
        )


class Pending:
    """Puts rewards into `due` in an order that is a fair sample of the decisions.

    What arrives first is no fair sample if one outcome is heard sooner than the other. So a reward
    of the quicker outcome is `held` until the decision before it has ended. It then has the delay
    of the slower outcome, whatever that is, and a caller who rewards in order has no delay at all.

    If only hits are heard, silence past their usual age is inferred to be a miss. The decision
    goes on waiting: a late hit is learned too, and a reported miss is not learned again. Should
    misses be reported after all, and far more rarely than they were inferred, then None in `due`
    has the policy forget all that was tentative, and the `reported` rewards follow it again.
    """

    def __init__(self, patience: Patience, is_binary: bool) -> None:
        self.waiting: OrderedDict[str, Ticket] = OrderedDict()  # the oldest first
        self.by_serial: dict[int, Ticket] = {}
        self.held: OrderedDict[int, Heard] = OrderedDict()
        self.due: deque[Heard | None] = deque()
        self.reported: deque[Heard] | None = deque()  # until nothing more will be forgotten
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

    def rewards(self) -> list[Heard]:
        """Those that are held, or may be learned again."""
        return list({h.ticket: h for h in (*self.held.values(), *(self.reported or ()))}.values())

    def tickets(self) -> list[Ticket]:
        return [*self.waiting.values(), *(heard.ticket for heard in self.rewards())]

    # No function is called between the steps of a move below, so Ctrl-C cannot split one.

    def add(self, ticket: Ticket) -> None:
        if not ticket.id.endswith(self.ids.token):
            self.ids.add([ticket.id])
        ticket.serial = self.counts.decisions
        self.waiting[ticket.id] = self.by_serial[ticket.serial] = ticket
        self.counts.decisions += 1
        if ticket.kept is not None:
            (recent := self.recent).append(ticket)
            while len(recent) > KEPT or len(recent) * ticket.kept[1].nbytes > KEPT_BYTES:
                (oldest := recent.popleft()).kept = None
                if oldest is ticket:
                    break

    def close(self, outcome: Outcome) -> Ticket:
        kind, id, time, reward, _, silence_is_a_miss = outcome
        ticket, counts, reported = self.waiting[id], self.counts, self.reported
        serial, heard, is_held = ticket.serial, None, False
        if reward is not None:
            jumped = serial - 1 in self.by_serial
            self.timing.note(reward != 0, counts.decisions - 1 - serial, jumped, counts.decisions)
            heard = Heard(ticket, reward, time, reported is not None)
            if jumped or self.held:
                is_held = self._must_wait(heard, silence_is_a_miss)
        del self.waiting[id], self.by_serial[serial]
        if kind == REWARD:
            counts.rewards += 1
        else:
            counts.expired += kind == EXPIRY
            counts.dropped += kind == DROP
            counts.filled_in += heard is not None
        if heard is not None:
            if reported is not None:
                reported += (heard,)
            if is_held:
                self.held[serial] = heard
            elif reward or serial >= self.inference.reached:
                self.due += (heard,)
            if reported is not None or self.inference.is_on or silence_is_a_miss:
                self._infer(heard, silence_is_a_miss)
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

    def erase(self, is_erased: Callable[[str, float | None], bool]) -> set[str]:
        """Let go of tickets, by their ids and the times at which they ended. Returns those ids.

        A held reward becomes due, so that it is not lost.
        """
        gone = set()
        self.recent.clear()
        for serial, heard in list(self.held.items()):
            if is_erased(heard.ticket.id, heard.time):
                self._release(serial)
                gone.add(heard.ticket.id)
        for ticket in list(self.waiting.values()):
            if is_erased(ticket.id, ticket.time if self.is_inferred(ticket) else None):
                self.close(Outcome(EXPIRY, ticket.id, ticket.time))
                gone.add(ticket.id)
        if self.reported is not None:
            gone |= {h.ticket.id for h in self.reported if is_erased(h.ticket.id, h.time)}
            self.reported = deque(h for h in self.reported if h.ticket.id not in gone)
        return gone

    def is_inferred(self, ticket: Ticket) -> bool:
        return ticket.serial < self.inference.reached

    def _must_wait(self, heard: Heard, silence_is_a_miss: bool = False) -> bool:
        before, timing, is_hit = heard.ticket.serial - 1, self.timing, heard.reward != 0
        if before < self.inference.reached or not (before in self.by_serial or before in self.held):
            return False
        if is_hit and self.inference.is_on:
            return True
        # Real rewards need not ever be 0, so a run of hits among them may mean nothing.
        expects_other = (
            self.is_binary or silence_is_a_miss or not is_hit or timing.ages[0].total > 0
        )
        is_quick = timing.comes_sooner(is_hit) or (expects_other and timing.is_one_sided(is_hit))
        return is_quick and not self._is_overdue(heard)

    def _is_overdue(self, heard: Heard) -> bool:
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

    def _infer(self, heard: Heard, silence_is_a_miss: bool) -> None:
        inference, timing, decisions = self.inference, self.timing, self.counts.decisions
        if heard.reward:
            inference.latest_hit = max(inference.latest_hit, heard.ticket.serial)
        if self.reported is not None and len(self.reported) > timing.patience.relearned:
            lost = self.reported.popleft().ticket.serial
            inference.relearn_from = max(inference.relearn_from, lost + 1)
        if silence_is_a_miss:  # so there is nothing to judge
            inference.is_on = inference.is_on or timing.hits_come_first(decisions)
            self.reported = None
        elif timing.ages[0].total:
            inference.is_on = inference.is_on and timing.comes_sooner(True)
            self._judge()
        elif self.is_binary and not inference.is_on:
            inference.is_on = timing.hits_come_first(decisions)
        if not inference.is_on:
            return
        # Silence says nothing past the latest hit: the hits may have stopped coming.
        stop = min(decisions - int(timing.usual_age(True)), inference.latest_hit + 1)
        for serial in range(inference.reached, stop):
            if (ticket := self.by_serial.get(serial)) is not None:
                self.due += (Heard(ticket, 0.0, heard.time, heard.tentative, inferred=True),)
                self.counts.inferred += 1
            elif serial in self.held:
                self._release(serial)
            inference.reached = serial + 1
        self._release_after(inference.reached - 1)

    def _judge(self) -> None:
        """Misses are reported. Decide whether what was learned before the first was fair."""
        inference, timing, (misses, hits) = self.inference, self.timing, self.timing.ages
        if self.reported is None:
            return
        if not self.counts.inferred:
            loses_nothing = not (inference.relearn_from or any(timing.known))
            if (
                loses_nothing
                and hits.total >= timing.patience.hits_to_infer
                and timing.comes_sooner(True)
            ):
                self._start_again()
            self.reported = None
        elif inference.misses_for_a_hit is None:
            inference.misses_for_a_hit = self.counts.inferred / hits.total
            inference.hits_by_then = hits.total
        elif (since := hits.total - inference.hits_by_then) >= timing.patience.hits_to_judge:
            if misses.total * timing.patience.fewer_misses < since * inference.misses_for_a_hit:
                self._start_again()
            self.reported = None

    def _start_again(self) -> None:
        inference, reported = self.inference, self.reported or deque()
        inference.is_on, inference.reached = False, min(inference.reached, inference.relearn_from)
        self.held, self.reported, self.counts.inferred = OrderedDict(), None, 0
        self.due += (None,)
        for heard in sorted(reported, key=lambda each: each.ticket.serial):
            if (serial := heard.ticket.serial) < inference.relearn_from:
                continue
            if self._must_wait(heard):
                self.held[serial] = heard
            else:
                self.due += (heard,)

    def record(self) -> dict[str, Any]:
        """All but the `tickets`. Nothing is due between calls."""

        def listed(rewards: Iterable[Heard]) -> list[dict[str, Any]]:
            return [each._asdict() | {"ticket": each.ticket.id} for each in rewards]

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
            [Heard(**each | {"ticket": by_id[each["ticket"]]}) for each in record[key] or ()]
            for key in ("held", "reported")
        )
        self.held = OrderedDict((heard.ticket.serial, heard) for heard in held)
        self.reported = None if record["reported"] is None else deque(reported)
        ended = {heard.ticket.id for heard in held + reported}
        self.waiting = OrderedDict(each for each in by_id.items() if each[0] not in ended)
        self.by_serial = {ticket.serial: ticket for ticket in self.waiting.values()}
        self.ids.restore(record["ids"])
        self.counts, self.inference = Counts(**record["counts"]), Inference(**record["inference"])
        timing = record["timing"]
        ages = tuple(Ages(**each) for each in timing["ages"])
        self.timing = Timing(
            self.timing.patience, **timing | {"ages": ages, "known": tuple(timing["known"])}
        )


class Ids:
    """An id is a serial number and a random `token`, which is new after each load or fork.

    `known` holds, by token, the serial numbers that were issued earlier or learned from a log.
    """

    def __init__(self) -> None:
        self.known: dict[str, Runs] = {}
        self.token, self.issued = secrets.token_hex(8), 0

    def new(self) -> str:
        self.issued += 1
        return f"{self.issued - 1}-{self.token}"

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

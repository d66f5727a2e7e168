"""All of a bandit's state. Calls are worked out as events, and only `apply` changes anything."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.catalogue.catalogue import Catalogue
from torchbandits.bandit.decisions import Decision, Draws, Offer, Request
from torchbandits.bandit.inputs import ArmChange, UnknownError, as_cost
from torchbandits.bandit.model import Example, Logged, Model
from torchbandits.bandit.pending import MOST_PENDING, Heard, Outcome, Pending, Ticket
from torchbandits.bandit.settings import Settings
from torchbandits.bandit.spending import Spending
from torchbandits.bandit.timing import Patience
from torchbandits.data.codec import Context
from torchbandits.data.journal.entries import CORRECTION, DROP, EXPIRY, REWARD
from torchbandits.policies.budget import Pacer
from torchbandits.randomness import Randomness, UniformNumbers, seeded_generator

KEPT, KEPT_BYTES = 4_096, 2**25  # limits on the latest decisions whose features are kept
NO_BUDGET = "a cost needs a budget: make the bandit with budget=…, the mean cost of a decision"


@dataclass(eq=False)
class EveryArm:
    """The source of offers in which the policy scores every arm. `Catalogue` is the other."""

    model: Model

    @property
    def arms(self) -> Arms:
        return self.model.features.arms

    def fitted(self, sample: Sequence[Context]) -> Self:
        return replace(self, model=self.model.fitted(sample))

    def started(self, request: Request) -> Self:
        return replace(self, model=self.model.started(request.context))

    def warmed(self, rows: Sequence[Logged]) -> Self:
        return replace(self, model=self.model.warmed([row.example for row in rows]))

    def changed(self, change: ArmChange) -> Self:
        if not (change.added or change.removed):
            return self
        features = self.model.features.with_arms(self.arms.changed(change))
        return replace(self, model=self.model.changed(features))

    def erased(self, is_erased: Callable[[Example], bool]) -> Self:
        return replace(self, model=self.model.erased(is_erased))

    def offers(self, requests: Sequence[Request], spending: Spending | None) -> Iterable[Offer]:
        model, features = self.model, self.model.features
        names, shown = features.arms.names, features.arms.features
        features_of = None if shown is None else lambda place: shown[names[place]]
        costs = None if spending is None else spending.expected(names)
        rows, offers = features.columns([request.context for request in requests]), []
        for request, row in zip(requests, rows, strict=True):
            if request.candidates is not None:
                raise ValueError(
                    "candidates=… needs a catalogue: make the bandit with no arms, or with "
                    "arm_features=… and shortlist=32"
                )
            mask = None if request.available is None else features.arms.mask_of(request.available)
            if request.size is not None:
                request.require_room(len(names) if mask is None else int(mask.sum()))
            kept = features.stamp, row.copy() if len(rows) > 1 else row
            offers.append(Offer(names, mask, partial(model.answer, row), features_of, costs, kept))
        return offers

    def scores(self, contexts: Sequence[Context]) -> np.ndarray | None:
        features = self.model.features
        return self.model.run.scores(features.with_appended(features.columns(contexts)))

    def settled(self, ticket: Ticket) -> Self:
        return self

    def read(self, ticket: Ticket) -> tuple[Context, np.ndarray, np.ndarray | None] | None:
        """The context, its columns and the mask to learn from. A removed arm teaches nothing."""
        features, arms = self.model.features, self.model.features.arms
        if ticket.arm not in arms.positions:
            return None
        if ticket.kept is None or ticket.kept[0] is not features.stamp:
            shown = features
            if (
                arms.features
                and ticket.features is not None
                and ticket.features is not arms.features[ticket.arm]
            ):
                then = arms.features | {ticket.arm: ticket.features}
                shown = replace(features, arms=replace(arms, features=then))
            ticket.kept = features.stamp, shown.columns([ticket.context])[0]
        return ticket.context, ticket.kept[1], arms.mask(ticket.offered)

    def note(self, example: Example) -> Example:
        return example

    def renew_costs(self, names: Iterable[Any], spending: Spending) -> None:
        """They are looked up for each request."""


Source = EveryArm | Catalogue


class Rebuilt(NamedTuple):
    """A source with other maps, its first context or a log's rewards, as `learned` lists them."""

    source: Source
    learned: Sequence[Logged] = ()


class Erasure(NamedTuple):
    """Raw contexts are to go: those of `ids`, and of decisions that ended `before` that time."""

    ids: frozenset[str]
    before: float

    def covers(self, id: str | None, ended: float | None) -> bool:
        """An empty id is one that was not stored, and may be any."""
        is_named = id in self.ids or (id == "" and bool(self.ids))
        return is_named or (ended is not None and ended < self.before)


class Resumed(NamedTuple):
    """Another bandit's decisions, which go on waiting here. The first were inferred as misses."""

    tickets: Sequence[Ticket]
    inferred: int


Event = Ticket | Outcome | ArmChange | Pacer | Rebuilt | Erasure | Resumed
# A call, given the learner and the time. Each list of events is applied before the next is made.
Plan = Callable[["Learner", float], Iterable[Sequence[Event]]]


class OwnChoices:
    """Choices that leave a policy as it was, and draw other random numbers than it holds."""

    def __init__(self, seed: int) -> None:
        self.generator, self.uniform = (
            seeded_generator(seed, "choices"),
            UniformNumbers(seed, "arms"),
        )
        self.source: object = None

    @contextmanager
    def of(self, model: Model) -> Iterator[UniformNumbers]:
        """Yields the numbers by which to draw arms."""
        # A learned map's new weights may bring a new policy within the model's.
        if self.source != (source := (model.policy, [m.learned for m in model.trained_maps])):
            parts = [] if model.policy is None else list(model.policy.modules())
            self.streams = [part for part in parts if isinstance(part, Randomness)]
            self.moved = [(p, name) for p in parts for name in getattr(p, "moved_by_choice", ())]
            self.source = source
        before: list[tuple[Any, str, Any]] = [(s, "generator", s.generator) for s in self.streams]
        before += [(part, name, getattr(part, name)) for part, name in self.moved]
        try:
            for part, name, value in before:
                setattr(part, name, self.generator if name == "generator" else copy.deepcopy(value))
            yield self.uniform
        finally:
            for entry in before:
                setattr(*entry)


class Learner:
    """The methods that return events check all that can fail, and record nothing.

    `apply` can be cut short only by an interrupt. It then leaves work `unfinished`, which `finish`
    does at the start of the next call.
    """

    def __init__(self, source: Source, spending: Spending | None) -> None:
        features = source.model.features
        self.source, self.spending = source, spending
        self.settings: Settings = features.settings
        patience = features.recipe.resolve("patience", Patience())
        self.pending = Pending(patience, self.settings.reward == "binary")
        self.random = UniformNumbers(self.settings.seed, "arms")
        self.recent: deque[Ticket] = deque()  # whose features are kept
        self.unfinished: deque[Event] | None = None
        self.inferred: list[Ticket] = []  # by the last `apply`, for the log
        self.erased: set[str] = set()  # by the last erasure
        self.logged: dict[str, float] = {}  # rewards that a crash has left only in the log
        self.failures = 0  # of maps, which were warned of
        self.is_following = False  # then a map's failure raises: the writer met none

    @property
    def stage(self) -> tuple[int, ...]:
        """Changes with what other workers could not work out alike: new weights, or a failure."""
        return self.failures, *(each.learned for each in self.source.model.trained_maps)

    def around(
        self, decide: "Callable[[Learner, float], Sequence[Event]]", now: float
    ) -> Iterator[Sequence[Event]]:
        """A choice learns from what has expired before it, and may leave too many waiting."""
        if self.settings.expire_after is not None:
            yield self.overdue(now)
        yield decide(self, now)
        if ends := self.overdue(None):
            yield ends

    def decide(
        self, requests: Sequence[Request], now: float, random: UniformNumbers
    ) -> tuple[list[Decision], list[Event]]:
        source, spending, decisions, events = self.source, self.spending, [], list[Event]()
        if source.model.policy is None:
            events.append(Rebuilt(source := source.started(requests[0])))
        pacer = None if spending is None else spending.trial_pacer()
        draws = Draws(now, self.settings.floor, self.pending.ids, random, pacer)
        for request, offer in zip(requests, source.offers(requests, spending), strict=True):
            for decision, ticket in draws.fill(request, offer):
                decisions.append(decision)
                events.append(ticket)
        return decisions, events if pacer is None else [*events, pacer]

    def outcomes(
        self,
        calls: Sequence[tuple[str, Any, Any]],
        now: float,
        skips_unknown: bool,
        is_correction: Callable[[str], bool] | None,
    ) -> list[Outcome]:
        """For ids, rewards and costs, in the order of the decisions: the caller's may be sorted."""
        found: dict[str, tuple[int, Outcome]] = {}
        settings, source = self.settings, self.source
        for id, reward, cost in calls:
            try:
                ticket = None if is_correction and is_correction(id) else self._waiting(id, now)
                if id in found:
                    raise UnknownError("an id occurs twice among the rewards")
            except UnknownError:
                if skips_unknown:
                    continue
                raise
            if cost is not None and self.spending is None:
                raise ValueError(NO_BUDGET)
            cost = None if cost is None else as_cost(cost, "a cost")
            paid = settings.checked_reward(reward), cost, settings.expired_reward == 0
            if ticket is None:
                found[id] = -1, Outcome(CORRECTION, id, now, *paid)
            else:
                (source := source.settled(ticket)).read(ticket)  # a map must fail now, if at all
                found[id] = ticket.serial, Outcome(REWARD, id, now, *paid)
        return [outcome for _, outcome in sorted(found.values())]

    def _waiting(self, id: str, now: float) -> Ticket:
        ticket, window = self.pending.find(id), self.settings.expire_after
        if window is not None and now - ticket.time > window:
            raise UnknownError(f"the decision {id!r} expired after {window:g} s (expire_after)")
        return ticket

    def overdue(self, now: float | None) -> list[Outcome]:
        """Ends for the decisions that are too many, or too old `now`."""
        settings, waiting, found = self.settings, self.pending.waiting, []
        window, reward = settings.expire_after, settings.expired_reward
        limit = settings.max_pending or (MOST_PENDING if window is None else len(waiting))
        if len(waiting) <= limit and window is None:
            return []
        for count, ticket in enumerate(waiting.values()):
            is_late = window is not None and now is not None and now - ticket.time > window
            if not is_late and len(waiting) - count <= limit:
                break
            paid = self.logged.get(ticket.id, None if reward is None else float(reward))
            time = next(reversed(waiting.values())).time if now is None else now
            found.append(
                Outcome(EXPIRY if is_late else DROP, ticket.id, time, paid, None, reward == 0)
            )
        return found

    def checked(self, change: ArmChange) -> ArmChange:
        if self.spending is not None:
            self.spending.check(change, self.source.arms.positions)
        elif change.costs is not None:
            raise ValueError(NO_BUDGET)
        return change

    def apply(self, events: Sequence[Event]) -> None:
        self.unfinished = deque(events)
        self.finish()

    def finish(self) -> None:
        """Each step can be taken twice, so it leaves the queue only once it is done."""
        if (events := self.unfinished) is None:
            return
        pending = self.pending
        while events:
            event = events[0]
            if type(event) is Ticket:
                self._open(event)
            elif type(event) is Outcome:
                if event.id in pending.waiting and event.kind != CORRECTION:
                    self._close(event)
            elif isinstance(event, Pacer):
                self.spending.pacer = event  # type: ignore[union-attr]
            else:
                self._teach()
                try:
                    self._change(events.popleft())
                except ValueError:  # the arms were refused, and so are as they were
                    self.unfinished = None
                    raise
                continue
            events.popleft()
        if pending.due or self.source.model.until_review <= 0:
            self._teach()
        self.unfinished = None

    def _open(self, ticket: Ticket) -> None:
        if ticket.id not in self.pending.waiting:
            self.pending.add(ticket)
        if ticket.kept is not None:
            recent = self.recent
            recent.append(ticket)
            room = min(KEPT, KEPT_BYTES // ticket.kept[1].nbytes)
            while len(recent) > room:
                recent.popleft().kept = None

    def _close(self, outcome: Outcome) -> None:
        ticket, spending = self.pending.waiting[outcome.id], self.spending
        self.pending.close(outcome)
        if outcome.cost is not None and spending is not None:
            spending.correct(outcome.cost - (ticket.cost or 0))
            spending.report(ticket.arm, outcome.cost)
            self.source.renew_costs([ticket.arm], spending)

    def _change(self, event: Any) -> None:
        pending, spending = self.pending, self.spending
        if isinstance(event, ArmChange):
            self.source = self.source.changed(event)
            if spending is not None:
                spending.change(event)
                self.source.renew_costs([*event.added, *(event.costs or ())], spending)
        elif isinstance(event, Rebuilt):
            self.source = event.source
            pending.learned_elsewhere([row.example for row in event.learned])
            if spending is not None and event.learned:
                spending.report_logged([(row.example.arm, row.cost) for row in event.learned])
                self.source.renew_costs({row.example.arm for row in event.learned}, spending)
        elif isinstance(event, Resumed):
            pending.resume(event.tickets, event.inferred)
        else:
            self._erase(event)

    def _erase(self, erasure: Erasure) -> None:
        def is_erased(example: Example) -> bool:
            return erasure.covers(example.id, example.time) or example.id in self.erased

        self.erased = self.pending.erase(erasure.covers)
        self._teach()
        self.erased |= {e.id for e in self.source.model.history.memory if e.id and is_erased(e)}
        self.source = self.source.erased(is_erased)
        self.recent.clear()

    def _teach(self) -> None:
        """Learn all that is due, in blocks, which gives what learning one by one does."""
        due = self.pending.due
        while due or self.source.model.until_review <= 0:
            source = self.source
            if source.model.until_review <= 0:
                source.model = source.model.reviewed(self._fail)
            elif due[0] is None:
                source.model = source.model.without_tentative()
                due.popleft()
            else:
                self._teach_block(due)

    def _teach_block(self, due: "deque[Any]") -> None:
        examples, rows, mask, model = list[Example](), [], None, self.source.model
        # Until the agents have columns for slots and records, any example may widen them.
        may_widen = model.features.appended_at is None and isinstance(self.source, Catalogue)
        for heard in islice(due, 1 if may_widen else min(model.until_review, model.block)):
            found = None if heard is None else self._read(heard, is_first=not examples)
            if found is None or (examples and found[2] is not None):
                break
            if examples and heard.ticket.slot and model.features.appended_at is None:
                break
            (context, columns, mask), ticket = found, heard.ticket
            known = ticket.slot or 0, 0.0, ticket.id, heard.time, heard.tentative
            examples.append(self.source.note(Example(context, ticket.arm, heard.reward, *known)))
            rows.append(columns)
            if mask is not None:
                break
        if not examples:
            due.popleft()
            return
        self.source.model = model = self.source.model.with_room_for(examples)
        before = model.policy.rounds
        try:
            model.teach(examples, rows, mask)
            before = model.policy.rounds - len(examples)
        except Exception:  # a policy that cannot learn these must not be asked for ever
            before = model.policy.rounds - len(examples)
            raise
        finally:  # after an interrupt, those that the policy has counted are not taught again
            for _ in range(model.policy.rounds - before):
                if (heard := due.popleft()).inferred:
                    self.inferred.append(heard.ticket)
                heard.ticket.kept = None

    def _read(self, heard: Heard, is_first: bool) -> Any:
        try:
            self.source = self.source.settled(heard.ticket)
            return self.source.read(heard.ticket)
        except ValueError as error:  # a newer map cannot read it; it must not block the rest
            if is_first:
                self._fail(f"the decision {heard.ticket.id} teaches nothing: {error}")
            return None

    def _fail(self, message: str) -> None:
        if self.is_following:
            raise ValueError(message)
        self.failures += 1
        warnings.warn(message, stacklevel=2)

    def status(self) -> dict[str, int]:
        pending, counts = self.pending, self.pending.counts
        return {
            "decisions": counts.decisions,
            "rewards": counts.rewards,
            "pending": len(pending.waiting),
            "expired": counts.expired,
            "dropped": counts.dropped,
            "held": len(pending.held),
            "inferred": counts.inferred,
        }

    def probabilities(self, source: Source, requests: Sequence[Request]) -> Iterator[np.ndarray]:
        spending = self.spending
        for offer in source.offers(requests, spending):
            pacer = None if spending is None else spending.trial_pacer()
            allowed, answer = offer.among(offer.available, pacer)
            found = offer.completed(answer, allowed, self.settings.floor).probabilities
            if offer.names is not source.arms.names:
                chances = dict(zip(offer.names, found.tolist(), strict=True))
                found = np.array([chances.get(name, 0.0) for name in source.arms.names])
            yield found.clip(0, 1)

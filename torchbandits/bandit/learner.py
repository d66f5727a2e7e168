"""All of a bandit's state. Calls are worked out as events, and only `apply` changes anything."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.catalogue.catalogue import Catalogue
from torchbandits.bandit.decisions import Decision, Offer, Request, UniformNumbers
from torchbandits.bandit.inputs import ArmChange, UnknownError, as_cost
from torchbandits.bandit.model import Example, Logged, Model
from torchbandits.bandit.pending import (
    INFERRED,
    MOST_PENDING,
    Outcome,
    Pending,
    Ticket,
    Trial,
)
from torchbandits.bandit.settings import Settings
from torchbandits.bandit.spending import Spending
from torchbandits.bandit.timing import Patience
from torchbandits.data.codec import Context
from torchbandits.data.journal import CORRECTION, DROP, EXPIRY, REWARD
from torchbandits.policies.budget import Pacer
from torchbandits.randomness import Randomness, seeded_generator

LEAST_ROOM, PENDING_BYTES = 100_000, 2**30  # of the ceiling on pending decisions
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

    def in_trial(self, step: Trial) -> Self:
        return replace(self, model=self.model.in_trial(step))

    def erased(self, is_erased: Callable[[Example], bool]) -> Self:
        return replace(self, model=self.model.erased(is_erased))

    def offers(self, requests: Sequence[Request], spending: Spending | None) -> Iterable[Offer]:
        if len(requests) == 1:
            return (
                self._offer(requests[0], self.model.features.row(requests[0].context), spending),
            )
        rows = self.model.features.columns([request.context for request in requests])
        # A ticket that kept a view would keep the whole batch.
        return [self._offer(r, row.copy(), spending) for r, row in zip(requests, rows, strict=True)]

    def _offer(self, request: Request, row: np.ndarray, spending: Spending | None) -> Offer:
        model = self.model
        arms, kept = model.features.arms, (model.features.stamp, row)
        if request.candidates is not None:
            raise ValueError(
                "candidates=… needs a catalogue: make the bandit with no arms, or with "
                "arm_features=… and shortlist=32"
            )
        mask = None if request.available is None else arms.mask_of(request.available)
        if request.size is not None:
            request.require_room(len(arms.names) if mask is None else int(mask.sum()))
        offer = Offer(request, arms.names, mask, lambda left: model.answer(row, left), kept)
        if arms.features is not None:
            offer.features_of = arms.features_at
        if spending is not None:
            offer.costs = spending.expected(arms.names)
        return offer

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
            ticket.kept = features.stamp, shown.row(ticket.context)
        mask = None if ticket.offered is arms.names else arms.mask(ticket.offered)
        return ticket.context, ticket.kept[1], mask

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
Make = Callable[["Learner", float], Sequence[Event]]  # a call, given the learner and the time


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
        self.unfinished: Sequence[Event] | None = None
        self.inferred: list[Ticket] = []  # by the last `apply`, for the log
        self.erased: set[str] = set()  # by the last erasure
        self.logged: dict[str, float] = {}  # rewards that a crash has left only in the log
        self.failures = 0  # of maps, which were warned of
        self.heartbeat: Callable[[], None] = lambda: None  # now and then, in a long lesson
        self.is_following = False  # then a map's failure raises: the writer met none

    @property
    def stage(self) -> tuple[int, ...]:
        """Changes with what other workers could not work out alike: new weights, or a failure."""
        return self.failures, *(each.learned for each in self.source.model.trained_maps)

    def decide(
        self, requests: Sequence[Request], now: float, random: UniformNumbers
    ) -> tuple[list[Decision], list[Event]]:
        source, spending = self.source, self.spending
        decisions: list[Decision] = []
        events: list[Event] = []
        if source.model.policy is None:
            events.append(Rebuilt(source := source.started(requests[0])))
        pacer = None if spending is None else spending.trial_pacer()
        for offer in source.offers(requests, spending):
            while offer.filled < (offer.request.size or 1):
                id = self.pending.ids.new()
                ticket, decision = offer.draw(id, now, self.settings.floor, random, pacer)
                events.append(ticket)
                decisions.append(decision)
        if pacer is not None:
            events.append(pacer)
        return decisions, events

    def outcomes(
        self,
        calls: Sequence[tuple[str, Any, Any]],
        now: float,
        skips_unknown: bool,
        is_correction: Callable[[str], bool] | None = None,
    ) -> list[Outcome]:
        """For ids, rewards and costs, in the order of the decisions: the caller's may be sorted."""
        found: dict[str, Outcome] = {}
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
            reward = settings.checked_reward(reward)
            if cost is not None:
                if self.spending is None:
                    raise ValueError(NO_BUDGET)
                cost = as_cost(cost, "a cost")
            if ticket is not None and (
                not ticket.kept or ticket.kept[0] is not source.model.features.stamp
            ):
                (source := source.settled(ticket)).read(ticket)  # a map must fail now, if at all
            kind = CORRECTION if ticket is None else REWARD
            found[id] = Outcome(kind, id, now, reward, cost, settings.expired_reward == 0)
        if len(found) == 1:
            return [*found.values()]
        waiting = self.pending.waiting
        return sorted(found.values(), key=lambda o: waiting[o.id].serial if o.id in waiting else -1)

    def _waiting(self, id: str, now: float) -> Ticket:
        if not isinstance(id, str) or (ticket := self.pending.waiting.get(id)) is None:
            raise UnknownError(
                f"no decision {id!r:.80} is pending: it was rewarded already, it expired, or "
                "this bandit never made it"
            )
        window = self.settings.expire_after
        if window is not None and now - ticket.time > window:
            raise UnknownError(f"the decision {id!r} expired after {window:g} s (expire_after)")
        return ticket

    def is_crowded(self, ended: int = 0) -> bool:
        """Whether too many decisions wait, once that many have ended."""
        waiting = len(self.pending.waiting) - ended
        if (limit := self.settings.max_pending) is not None:
            return waiting > limit
        return (
            waiting > LEAST_ROOM and self.settings.expire_after is None and waiting > self._room()
        )

    def _room(self) -> int:
        """Less for contexts that are large arrays or images."""
        first = self.source.model.features.first
        size = 0 if isinstance(first, dict | str | None) else np.asarray(first).nbytes
        return min(MOST_PENDING, PENDING_BYTES // max(size, 1))

    def overdue(self, now: float | None) -> list[Outcome]:
        """Ends for the decisions that are too many, or too old `now`."""
        waiting, found = self.pending.waiting, list[Outcome]()
        window, reward = self.settings.expire_after, self.settings.expired_reward
        for ticket in waiting.values():
            is_late = window is not None and now is not None and now - ticket.time > window
            if not (is_late or self.is_crowded(len(found))):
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

    def erasing(self, erasure: Erasure) -> list[Event]:
        self.source.erased(lambda each: erasure.covers(each.id, each.time))  # it may fail
        return [erasure]

    def apply(self, events: Sequence[Event]) -> None:
        """A ticket, an outcome or a pacer can be applied twice. Any other is not tried again."""
        self.unfinished, pending = events, self.pending
        for event in events:
            if type(event) is Ticket:
                if event.id not in pending.waiting:
                    pending.add(event)
            elif type(event) is Outcome:
                if event.id in pending.waiting and event.kind != CORRECTION:
                    ticket = pending.close(event)
                    if event.cost is not None:
                        self._charge(ticket, event.cost)
            elif isinstance(event, Pacer):
                self.spending.pacer = event  # type: ignore[union-attr]
            else:
                done = next(at for at, each in enumerate(events, 1) if each is event)
                self._teach()
                # Arms that are refused leave nothing to finish.
                self.unfinished = None if isinstance(event, ArmChange) else events[done:]
                self._change(event)
                self.unfinished = events[done:]
        if pending.due:
            self._teach()
        self.unfinished = None

    def finish(self) -> None:
        if self.unfinished is not None:
            self._teach()
            self.apply(self.unfinished)

    def _charge(self, ticket: Ticket, cost: float) -> None:
        if (spending := self.spending) is not None:
            spending.correct(cost - (ticket.cost or 0))
            spending.report(ticket.arm, cost)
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

    def _teach(self) -> None:
        due = self.pending.due
        while True:
            if self.source.model.history.until_review <= 0:
                self.source.model = self.source.model.reviewed(self._fail)
                self.heartbeat()
            elif not due:
                return
            elif type(heard := due[0]) is Outcome:
                self._teach_next(heard)
            else:
                self.source = self.source.in_trial(cast(Trial, heard))
                due.popleft()

    def _teach_next(self, heard: Outcome) -> None:
        ticket = heard.ticket
        try:
            self.source = source = self.source.settled(ticket)
            found = source.read(ticket)
        except ValueError as error:  # a newer map cannot read it; it must not block the rest
            self._fail(f"the decision {ticket.id} teaches nothing: {error}")
            found = None
        if found is None:
            self.pending.due.popleft()
            return
        (context, columns, mask), tentative = found, source.model.fallback is not None
        reward, slot = heard.reward or 0.0, ticket.slot or 0
        example = source.note(
            Example(context, ticket.arm, reward, slot, 0.0, ticket.id, heard.time, tentative)
        )
        if example.slot or example.record:
            source.model = source.model.with_room_for([example])
        policy, is_interrupted = source.model.policy, False
        rounds = policy.rounds
        try:
            source.model.teach(example, columns, mask)
        except (KeyboardInterrupt, SystemExit):
            is_interrupted = policy.rounds == rounds  # or it has counted, and is not taught again
            raise
        finally:
            if not is_interrupted:
                self.pending.due.popleft()
        ticket.kept = None
        if heard.kind == INFERRED:
            self.inferred.append(ticket)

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

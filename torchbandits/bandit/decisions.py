"""From the arms on offer to decisions. One decision is a slate of one."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchbandits.bandit.inputs import Arm, Names
from torchbandits.bandit.pending import MOST_LISTED, Ticket
from torchbandits.data.codec import Context
from torchbandits.limits import MAX_ARMS
from torchbandits.policies.base import HostAnswer
from torchbandits.policies.budget import Pacer, values_of
from torchbandits.randomness import seeded_generator

FINER = 2**-24  # a second uniform number fills the gaps between those of float32
UNBOUNDED = np.array([[0.0], [-np.inf], [np.inf]])  # around a retriever's estimate

Mask = np.ndarray | None  # over the arms of an offer; None stands for all


@dataclass(frozen=True)
class Decision:
    """One choice of a bandit: the arm to play, and the `id` under which to report its reward.

    `arm` was drawn from `probabilities`, and `propensity` is its entry there.

    `scores` holds each arm's expected reward and `bounds` an interval for it, by the agent on
    `map`, which has the most weight. They are empty for a policy without agents. `certified`
    says that the bounds hold at all rounds with a proven probability; the others are estimates.
    """

    id: str
    arm: Arm
    propensity: float
    probabilities: dict[Arm, float] = field(repr=False)
    scores: dict[Arm, float] = field(repr=False)
    bounds: dict[Arm, tuple[float, float]] = field(repr=False)
    certified: bool
    map: str | None
    slate: str | None = None  # the id of the decision in the slate's first slot
    slot: int | None = None  # from 0

    @classmethod
    def of(cls, ticket: Ticket, answer: HostAnswer, names: Names) -> Self:
        """The dictionaries are built from `answer` when they are first read."""
        decision = object.__new__(cls)
        fields = decision.__dict__  # the class is frozen
        fields["id"], fields["arm"], fields["propensity"] = ticket.id, ticket.arm, ticket.propensity
        fields["certified"], fields["map"] = answer.certified, answer.map
        fields["_found"] = answer, names
        if ticket.slate is not None:
            fields["slate"], fields["slot"] = ticket.slate, ticket.slot
        return decision

    def __getattr__(self, name: str) -> Any:
        if name not in ("probabilities", "scores", "bounds") or "_found" not in vars(self):
            raise AttributeError(f"a Decision has no attribute {name!r}")
        answer, names = self._found
        scores, lows, highs = (
            ([], [], []) if answer.estimates is None else answer.estimates.tolist()
        )
        vars(self).update(
            probabilities=dict(zip(names, answer.probabilities.clip(0, 1).tolist(), strict=True)),
            scores=dict(zip(names, scores, strict=False)),
            bounds=dict(zip(names, zip(lows, highs, strict=True), strict=False)),
        )
        return vars(self)[name]


@dataclass(slots=True)
class Request:
    """`Bandit.choose_slate` explains each. `size` is None for a single decision."""

    context: Context
    available: Any = None
    candidates: Any = None
    size: int | None = None

    def require_room(self, offered: int) -> None:
        if (self.size or 1) > offered:
            raise ValueError(
                f"a slate of {self.size:,} needs as many arms, and {offered:,} are on offer"
            )


@dataclass(slots=True)
class Offer:
    """The arms that one request may get. `available`, `costs` and `rough` follow `names`.

    `answer` gives the policy's distribution under a mask. Where the policy has seen only the
    positions `scored`, both are about those, and `rough` is a quick estimate for every arm.
    """

    request: Request
    names: Sequence[Arm]
    available: Mask
    answer: Callable[[Any], HostAnswer]
    kept: Any = None  # for the tickets
    features_of: Callable[[int], Context] | None = None
    costs: np.ndarray | None = None
    scored: np.ndarray | None = None
    rough: np.ndarray | None = None
    slate: str | None = None  # the id of its first decision
    filled: int = 0  # slots

    def among(self, left: Mask, pacer: Pacer | None) -> tuple[Mask, HostAnswer]:
        """Those of the arms `left` that can be afforded, and an answer that counts their cost."""
        is_left = left if self.scored is None or left is None else left[self.scored]
        answer = self.answer(is_left)
        if pacer is None or self.costs is None:
            return left, answer
        costs = torch.from_numpy(
            (self.costs if self.scored is None else self.costs[self.scored])[None]
        )
        mask = torch.ones_like(costs).bool() if is_left is None else torch.from_numpy(is_left[None])
        values = torch.zeros_like(costs)
        if answer.estimates is not None:
            scores, lows, highs = torch.from_numpy(answer.estimates[:, None])
            values = values_of(scores, lows, highs, mask)
        limit, worthwhile = pacer.narrow(values, costs, mask)
        if not torch.equal(worthwhile, mask):
            answer = self.answer(worthwhile[0].numpy())
        affordable = self.costs <= limit.item()
        return affordable if left is None else left & affordable, answer

    def completed(
        self, answer: HostAnswer, allowed: Mask, floor: float, places: np.ndarray | None = None
    ) -> HostAnswer:
        """`answer` about all arms, or those at the sorted `places`, and with the floor in it."""
        listed = slice(None) if places is None else places
        if self.scored is not None and self.rough is not None:
            at = self.scored if places is None else places.searchsorted(self.scored)
            estimates = self.rough[listed] + UNBOUNDED
            probabilities = np.zeros(estimates.shape[1])
            probabilities[at] = answer.probabilities
            if answer.estimates is not None:
                estimates[:, at] = answer.estimates
                answer = replace(answer, estimates=estimates)
            answer = replace(answer, probabilities=probabilities)
        if not floor:
            return answer
        even = 1 / len(self.names) if allowed is None else allowed[listed] / allowed.sum()
        chances = (1 - floor) * answer.probabilities + floor * even
        return HostAnswer(chances, answer.estimates, answer.certified, answer.map)

    def draw(
        self, id: str, time: float, floor: float, random: "UniformNumbers", pacer: Pacer | None
    ) -> tuple[Ticket, Decision]:
        """Draw one of the `available` arms, and charge `pacer`. A slate's arm leaves the offer.

        A share `floor` of the draws is uniform over all that can be afforded, scored or not.
        """
        names, scored, allowed = self.names, self.scored, self.available
        if pacer is None and scored is None:
            answer = self.answer(allowed)
        else:
            allowed, answer = self.among(allowed, pacer)
        chances = answer.probabilities.tolist()
        if floor and random.next() < floor:
            among = range(len(names)) if allowed is None else np.flatnonzero(allowed)
            place = int(among[int((random.next() + FINER * random.next()) * len(among))])
        else:  # as `policies.base.draw` does
            cumulative = [*accumulate(chances)]
            place = bisect_left(cumulative, (1 - random.next()) * cumulative[-1])
            place = place if scored is None else scored.item(place)
        if scored is None or len(names) <= MAX_ARMS:
            places, listed, at = None, tuple(names), place
        else:
            places = np.union1d(scored, [place])
            listed, at = _picked(names, places), int(places.searchsorted(place))
        if floor or scored is not None:
            answer = self.completed(answer, allowed, floor, places)
            chances = answer.probabilities.tolist()
        propensity = chances[at] if chances[at] < 1 else 1.0
        offered = listed if len(listed) <= MOST_LISTED else len(listed)
        ticket = Ticket(id, time, names[place], propensity, offered, self.request.context)
        ticket.kept = self.kept
        if allowed is not None:
            _note_offer(ticket, self, allowed, place)
        if self.features_of is not None:
            ticket.features = self.features_of(place)
        if pacer is not None and self.costs is not None:
            ticket.cost = self.costs.item(place)
            pacer.charge(torch.from_numpy(self.costs[place : place + 1]))
        if self.request.size is not None:
            self._fill_slot(ticket, place)
        self.filled += 1
        return ticket, Decision.of(ticket, answer, listed)

    def _fill_slot(self, ticket: Ticket, place: int) -> None:
        self.slate, left = self.slate or ticket.id, self.available
        ticket.slate, ticket.slot = self.slate, self.filled
        self.available = np.ones(len(self.names), bool) if left is None else left.copy()
        self.available[place] = False


class UniformNumbers:
    """The numbers that `Randomness.uniform` would give one by one, drawn many at a time."""

    AHEAD = 256

    def __init__(self, seed: int, stream: str) -> None:
        self.generator, self.ahead = seeded_generator(seed, stream), list[float]()
        self.start = self.generator.get_state()

    def next(self) -> float:
        if not self.ahead:
            self.start = self.generator.get_state()
            self.ahead = _uniform(self.AHEAD, self.generator).tolist()[::-1]
        return self.ahead.pop()

    def get_state(self) -> Tensor:
        """That of a generator that has drawn only the numbers given out."""
        if not self.ahead:
            return self.generator.get_state()
        generator = torch.Generator("cpu").set_state(self.start)
        _uniform(self.AHEAD - len(self.ahead), generator)
        return generator.get_state()

    def set_state(self, state: Tensor) -> None:
        self.generator.set_state(state.cpu().clone())
        self.ahead = []


def _uniform(count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(count, generator=generator, device="cpu", dtype=torch.float32)


def _note_offer(ticket: Ticket, offer: Offer, allowed: np.ndarray, place: int) -> None:
    """List the arms that were scored and could be drawn, and the one that was."""
    scored, size = offer.scored, int(np.count_nonzero(allowed))
    places = (
        np.flatnonzero(allowed) if scored is None else np.union1d(scored[allowed[scored]], place)
    )
    if len(places) < len(offer.names):
        ticket.offered = _picked(offer.names, places)
    ticket.offer_size = size if size > len(places) else None


def _picked(names: Sequence[Arm], places: np.ndarray) -> Names:
    return tuple(names[at] for at in places.tolist())

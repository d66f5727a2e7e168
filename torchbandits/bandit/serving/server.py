"""From requests to decisions and their tickets, for either kind of arms."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from torchbandits.bandit.catalogue.catalogue import Catalogue
from torchbandits.bandit.decisions import Decision
from torchbandits.bandit.inputs.contexts import ContextCodec
from torchbandits.bandit.inputs.examples import Logged
from torchbandits.bandit.inputs.tables import ArmChange, as_cost
from torchbandits.bandit.learning.live import LivePolicy
from torchbandits.bandit.pending import Pending, Ticket
from torchbandits.bandit.serving.every_arm import EveryArm
from torchbandits.bandit.serving.offers import Request, ScoredOffer
from torchbandits.bandit.serving.slates import fill_slots
from torchbandits.bandit.serving.spending import Spending
from torchbandits.randomness import UniformNumbers

NO_BUDGET = "a cost needs a budget: make the bandit with budget=…, the mean cost of a decision"


class Server:
    """`source` offers the arms and teaches `live` their rewards.

    A bandit `is_plain` if a single decision needs nothing from here, and can go straight to `live`.
    """

    on_change: Callable[[ArmChange], None] | None = None  # told of each change that was made

    def __init__(self, live: LivePolicy, costs_are_stated: bool = False) -> None:
        settings, self.live = live.settings, live
        budget = settings.budget
        self.spending = None if budget is None else Spending(budget, costs_are_stated)
        self.source = (Catalogue if settings.shortlist else EveryArm)(live, self.spending)
        self.is_plain = budget is None and live.arms.features is None

    def decide(
        self, request: Request, offer: ScoredOffer, pending: Pending, random: UniformNumbers
    ) -> list[Decision]:
        live, decisions = self.live, list[Decision]()
        slots = fill_slots(offer, request.size or 1, live.settings.floor, random, self.spending)
        for number, slot in enumerate(slots):
            arm = offer.names[slot.place]
            id = pending.issue(request.context, arm, slot.propensity, slot.offered)
            place: dict[str, Any] = {}
            if request.size is not None:
                place = {"slate": decisions[0].id if decisions else id, "slot": number}
            pending.note(
                id,
                features=offer.features_of(slot.place),
                cost=None if offer.costs is None else offer.costs.item(slot.place),
                offer_size=slot.offer_size if slot.offer_size > len(slot.offered) else None,
                **place,
            )
            if offer.columns is not None:
                pending.keep(id, offer.columns, live.version)
            decisions.append(Decision.of(id, arm, slot.propensity, slot.answer, slot.names))
            vars(decisions[-1]).update(place)
        return decisions

    def change(self, change: ArmChange) -> None:
        """All of it is made, or none."""
        if self.spending is not None:
            self.spending.check(change, self.source.arms.positions)
        elif change.costs is not None:
            raise ValueError(NO_BUDGET)
        self.source.change(change)
        if self.spending is not None:
            self.spending.change(change)
            self.source.renew_costs([*change.added, *(change.costs or ())])
        if self.on_change is not None:
            self.on_change(change)

    def warm_start(self, rows: Sequence[Logged]) -> None:
        """Logged costs are not charged to the budget, and leave alone one that was only stated."""
        self.source.warm_start(rows)
        if (spending := self.spending) is not None:
            fixed = spending.stated.keys() - spending.reported.keys()
            for example, _, _, cost in rows:
                if cost is not None and example.arm not in fixed:
                    spending.report(example.arm, cost)
            self.source.renew_costs({row.example.arm for row in rows})

    def checked_cost(self, cost: Any) -> float | None:
        if cost is not None and self.spending is None:
            raise ValueError(NO_BUDGET)
        return None if cost is None else as_cost(cost, "a cost")

    def learn_cost(self, ticket: Ticket, cost: float | None) -> None:
        """`ticket` holds the cost that its choice was charged, and `cost` is the reported one."""
        if cost is not None and self.spending is not None:
            self.spending.correct(cost - (ticket.cost or 0))
            self.spending.report(ticket.arm, cost)
            self.source.renew_costs([ticket.arm])

    def record(self, codec: ContextCodec) -> dict[str, Any]:
        spending = self.spending and self.spending.record(codec)
        return {"spending": spending, "catalogue": self.source.record(codec)}

    @classmethod
    def restore(cls, live: LivePolicy, record: dict[str, Any] | None, codec: ContextCodec) -> Self:
        """`live` has not started yet."""
        server = cls(live)
        if record and server.spending is not None:
            server.spending.restore(record["spending"], codec)
        if record and isinstance(server.source, Catalogue):
            server.source.restore(record["catalogue"], codec)
        return server

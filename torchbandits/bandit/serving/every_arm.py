"""Arms that each have a place in the policy, which scores them all for every request."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchbandits.bandit.inputs.arms import Arms
from torchbandits.bandit.inputs.contexts import Context, ContextCodec
from torchbandits.bandit.inputs.examples import Example, Logged
from torchbandits.bandit.inputs.tables import Arm, ArmChange
from torchbandits.bandit.learning.live import LivePolicy, Teach
from torchbandits.bandit.pending import Ticket
from torchbandits.bandit.serving.offers import Request, ScoredOffer
from torchbandits.bandit.serving.spending import Spending
from torchbandits.policies.base import HostAnswer

Lesson = Callable[[float, Teach], None]  # teaches a reward, and cannot fail on bad input


class EveryArm:
    """`Catalogue` has the same methods."""

    def __init__(self, live: LivePolicy, spending: Spending | None) -> None:
        self.live, self.spending = live, spending

    @property
    def arms(self) -> Arms:
        return self.live.arms

    def fit(self, sample: Sequence[Context]) -> None:
        self.live.fit(sample)

    def warm_start(self, rows: Sequence[Logged]) -> None:
        self.live.warm_start([row.example for row in rows])

    def prepare(self, requests: Sequence[Request]) -> list[Callable[[], ScoredOffer]]:
        """Check all requests and run the maps. Each result scores its arms when it is called."""
        masks = [self._available(request) for request in requests]
        columns = self.live.observe([request.context for request in requests])
        return [
            partial(self._score, request.context, row.copy(), self.live.version, mask)
            for request, row, mask in zip(requests, columns, masks, strict=True)
        ]

    def lesson(self, ticket: Ticket, kept: np.ndarray | None) -> Lesson | None:
        """`kept` are the ticket's columns, if they still hold. A removed arm teaches nothing."""
        features, arms = self.live.features, self.arms
        if ticket.arm not in arms.positions:
            return None
        if kept is None and ticket.features is not None and arms.features is not None:
            shown = arms.features | {ticket.arm: ticket.features}
            if ticket.features is not arms.features[ticket.arm]:
                features = replace(features, arms=replace(arms, features=shown))
        columns = features.columns([ticket.context])[0] if kept is None else kept
        return lambda reward, teach: teach(
            Example(ticket.context, ticket.arm, reward, ticket.slot or 0), columns, ticket.offered
        )

    def change(self, change: ArmChange) -> None:
        if change.added or change.removed:
            self.live.change_arms(self.arms.changed(change))

    def renew_costs(self, names: Iterable[Arm]) -> None:
        """They are looked up for each request."""

    def record(self, codec: ContextCodec) -> Any:
        """The policy's record holds all."""

    def _available(self, request: Request) -> np.ndarray:
        arms = self.arms
        if request.candidates is not None:
            raise ValueError(
                "candidates=… needs a catalogue: make the bandit with no arms, or with "
                "arm_features=… and shortlist=32"
            )
        offered = arms.offered(request.available)
        request.require_room(len(offered))
        return np.ones(len(offered), bool) if (mask := arms.mask(offered)) is None else mask

    def _score(
        self, context: Context, columns: np.ndarray, version: int, available: np.ndarray
    ) -> ScoredOffer:
        live, names, features = self.live, self.arms.names, self.arms.features or {}
        if live.version != version:  # an expired decision's reward has moved the statistics
            columns = live.features.columns([context])[0]

        def compare(mask: np.ndarray) -> HostAnswer:
            return live.answer_among(columns, None if mask.all() else mask)

        return ScoredOffer(
            names,
            available,
            np.arange(len(names)),
            compare,
            lambda place: features.get(names[place]),
            None if self.spending is None else self.spending.expected(names),
            columns=columns,
        )

"""Arms that are known by their features. The policy scores a shortlist of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchbandits.bandit.catalogue.encoding import Embedder, widths_of
from torchbandits.bandit.catalogue.items import Items, require_distinct
from torchbandits.bandit.catalogue.offering import OfferedItems
from torchbandits.bandit.catalogue.pairing import Sides, joined
from torchbandits.bandit.catalogue.places import PLAYED, Places
from torchbandits.bandit.catalogue.records import RecordBook
from torchbandits.bandit.catalogue.retriever import Retriever
from torchbandits.bandit.catalogue.shortlists import (
    seeds_of,
    shortlist,
    shortlist_length,
    within_budget,
)
from torchbandits.bandit.inputs.contexts import Context, ContextCodec
from torchbandits.bandit.inputs.examples import Example, Logged
from torchbandits.bandit.inputs.tables import Arm, ArmChange, named_entries, require_features
from torchbandits.bandit.learning.live import LivePolicy, Teach
from torchbandits.bandit.pending import Ticket
from torchbandits.bandit.serving.every_arm import Lesson
from torchbandits.bandit.serving.offers import Request, ScoredOffer
from torchbandits.bandit.serving.spending import Spending
from torchbandits.features.pipeline import FIT_ROWS


class Catalogue:
    """There is no `retriever` until both a context and an item have shown their forms.

    Until the forms are `settled`, by a sample or a reward, they are those of the first request.
    So what is learned follows from the rewards, whichever request came first.
    """

    retriever: Retriever = None  # type: ignore[assignment]

    def __init__(self, live: LivePolicy, spending: Spending | None) -> None:
        self.live, self.spending, self.settings = live, spending, live.settings
        self.arms = Items()
        self.records, self.settled = RecordBook(self.arms), False
        self.sides = Sides(self.settings, Embedder(str(live.features.device)))
        if spending is not None:
            self.arms.add_table("costs", 1, np.float64)

    def fit(self, sample: Sequence[Context]) -> None:
        if not self.arms.positions:
            raise ValueError("sample needs arms to pair its contexts with")
        sample = sample[:: len(sample) // FIT_ROWS + 1]
        self.sides, contexts = self.sides.contexts(sample)
        items = self.arms.sample().numpy()  # type: ignore[union-attr]
        turns = np.arange(max(len(contexts), len(items)))
        self._start()
        self.live.fit(list(joined(contexts[turns % len(contexts)], items[turns % len(items)])))
        self.settled = True

    def warm_start(self, rows: Sequence[Logged]) -> None:
        examples = [row.example for row in rows]
        with self._undone_on_error():
            items = self._vectors([(row.example.arm, row.shown) for row in rows])
            pairs = joined(self._settle([example.context for example in examples]), items)
            self.live.observe([pairs[0]])  # a map that cannot read the pairs must fail now
        self.live.warm_start([self._note(*each) for each in zip(pairs, examples, strict=True)])

    def prepare(self, requests: Sequence[Request]) -> list[Callable[[], ScoredOffer]]:
        """Check all requests and encode them. Each result scores its items when it is called."""
        with self._undone_on_error():
            offers = [self._offered(request) for request in requests]
            self.sides, contexts = self.sides.contexts([request.context for request in requests])
            if self.retriever is None:
                self._start()
                self.live.observe(list(joined(contexts[:1], offers[0].vectors[:1])))
        each = zip(requests, contexts, offers, strict=True)
        return [partial(self._score, self.sides, *entry) for entry in each]

    def lesson(self, ticket: Ticket, kept: np.ndarray | None) -> Lesson:
        """By the features that were shown, even if the item has changed or gone since."""
        with self._undone_on_error():
            item = self._vectors([(ticket.arm, ticket.features)])
            pair = joined(self._settle([ticket.context]), item)[0]
            columns = self.live.observe([pair])[0]

        def teach_reward(reward: float, teach: Teach) -> None:
            example = self._note(pair, Example(None, ticket.arm, reward, ticket.slot or 0))
            teach(example, columns, self.live.arms.names)

        return teach_reward

    def change(self, change: ArmChange) -> None:
        items, names = self.arms, change.added
        if change.descriptions is not None:
            raise ValueError("this bandit was made without descriptions=…, so no arm can have one")
        items.check(names, change.removed)
        if names:
            entries = require_features(names, change.features)
            self.sides, vectors = self.sides.items(names, entries)
            rows = items.put(names, vectors, self.sides.sources(entries))
            self.records.admit(names)
            if self.retriever is not None:
                self.retriever.renew_keys(rows)
        items.remove(change.removed)

    def renew_costs(self, names: Iterable[Arm]) -> None:
        assert self.spending is not None
        positions = self.arms.positions
        names = [name for name in names if name in positions]
        self.arms["costs"][[positions[name] for name in names], 0] = self.spending.expected(names)

    def record(self, codec: ContextCodec) -> dict[str, Any]:
        return {
            "items": self.arms.record(codec),
            "records": self.records.record(codec),
            "sides": self.sides.record(),
            "settled": self.settled,
            "retriever": self.retriever and self.retriever.record(codec),
        }

    def restore(self, record: dict[str, Any], codec: ContextCodec) -> None:
        self.arms.restore(record["items"], codec)
        self.records.restore(record["records"], codec)
        self.sides, self.settled = self.sides.restored(record["sides"]), record["settled"]
        if record["retriever"] is not None:
            self._start()
            self.retriever.restore(record["retriever"], codec)

    def _start(self) -> None:
        """Begin anew for the forms that the sides have."""
        assert self.sides.context and self.sides.item
        widths, items = widths_of(self.sides.context, self.sides.item), self.arms
        places = Places.for_shortlist(self.settings.shortlist, widths=widths, sample=items.sample)
        self.retriever = Retriever(items, widths, self.settings)
        self.live.restart(replace(self.live.features, arms=places))

    def _vectors(self, shown: Sequence[tuple[Arm, Context]]) -> np.ndarray:
        """`[rewards, width]`, from each one's arm and its features; None takes its present ones."""
        if not (self.settled or self.arms.has_had_items):
            self.sides = self.sides._replace(item=None)
        vectors: list[Any] = [self.arms.vector_of(*each) for each in shown]
        if new := [at for at, vector in enumerate(vectors) if vector is None]:
            names, entries = zip(*(shown[at] for at in new), strict=True)
            self.sides, encoded = self.sides.items(names, entries)
            for at, vector in zip(new, encoded[:, None], strict=True):
                vectors[at] = vector
        return np.concatenate(vectors)

    def _settle(self, contexts: Sequence[Context]) -> np.ndarray:
        """Encode the contexts of rewards. The first of all fix the forms for good."""
        if self.settled:
            return self.sides.contexts(contexts)[1]
        self.sides, vectors = self.sides._replace(context=None).contexts(contexts)
        self._start()
        self.settled = True
        return vectors

    def _note(self, pair: np.ndarray, example: Example) -> Example:
        """Teach the retriever and the item's record, and return what the policy is to learn."""
        records, standing = self.records, self.records.standing(self.records.of([example.arm]))
        records.learn(example.arm, *self.retriever.learn(pair, example.slot, example.reward))
        return Example(pair, PLAYED, example.reward, example.slot, standing.item())

    def _offered(self, request: Request) -> OfferedItems:
        if request.candidates is None:
            offer = OfferedItems.among(self.arms, request.available)  # type: ignore[arg-type]
        elif request.available is not None:
            raise ValueError("pass available=… or candidates=…, not both")
        else:
            names, entries = named_entries(request.candidates, "candidates")
            if not names:
                raise ValueError("candidates must hold at least one arm")
            require_distinct(names)
            self.sides, vectors = self.sides.items(
                names, entries := require_features(names, entries)
            )
            offer = OfferedItems(
                names, np.ones(len(names), bool), vectors, self.sides.sources(entries)
            )
        request.require_room(int(np.count_nonzero(offer.available)))
        return offer

    def _score(
        self, sides: Sides, request: Request, context: np.ndarray, offer: OfferedItems
    ) -> ScoredOffer:
        if sides != self.sides:  # an expired decision's reward has settled the forms
            return self.prepare([request])[0]()
        items, rows, size, rough = self.arms, offer.rows, request.size or 1, None
        records = self.records.of(offer.names) if rows is None else items["records"][rows]
        costs = None
        if self.spending is not None:
            costs = self.spending.expected(offer.names) if rows is None else items["costs"][rows, 0]
        length, scored = shortlist_length(self.settings.shortlist, size), np.arange(len(records))
        if len(records) > length:
            rough = self.retriever.estimates(context, offer) + self.records.offsets(records)
            scored = self._shortlist(rough, offer.available, costs, context, size)
        pairs, records = joined(context[None], offer.vectors[scored]), records[scored]
        compare = self.live.compare(
            pairs, self.records.standing(records), self.records.summary(records)
        )
        features_of = partial(offer.features_of, shape=sides.item.shape if sides.item else None)
        return ScoredOffer(offer.names, offer.available, scored, compare, features_of, costs, rough)

    def _shortlist(
        self, values: np.ndarray, mask: np.ndarray, costs: Any, context: np.ndarray, size: int
    ) -> np.ndarray:
        settings, first = self.settings, np.zeros(0, int)
        if np.count_nonzero(mask) <= (length := shortlist_length(settings.shortlist, size)):
            return np.flatnonzero(mask)
        if self.spending is not None:
            values, first = within_budget(values, mask, costs, self.spending, size)
        seeds = seeds_of(settings.seed, self.retriever.count, context)
        return shortlist(values, mask, length, seeds, first)

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """For a block that may start anew, and teaches nothing."""
        before = dict(vars(self))
        try:
            with self.live.undone_on_error():
                yield
        except BaseException:
            if self.retriever is not before.get("retriever"):
                self.arms.tables.pop("keys", None)
            self.__dict__ = before
            raise

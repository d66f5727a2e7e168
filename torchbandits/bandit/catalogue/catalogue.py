"""Arms that are known by their features. The policy scores a shortlist of them."""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.catalogue.encoding import Embedder, Encoder, joined, widths_of
from torchbandits.bandit.catalogue.items import Items, OfferedItems, require_distinct
from torchbandits.bandit.catalogue.retriever import (
    RecordBook,
    Retrieval,
    Retriever,
    shortlist,
    within_budget,
)
from torchbandits.bandit.decisions import Offer, Request
from torchbandits.bandit.inputs import (
    Arm,
    ArmChange,
    Entries,
    Names,
    named_entries,
    require_features,
)
from torchbandits.bandit.model import Example, Logged, Model
from torchbandits.bandit.pending import Ticket, Trial
from torchbandits.bandit.settings import Settings
from torchbandits.bandit.spending import Spending
from torchbandits.data.codec import Context, ContextCodec
from torchbandits.features.maps.families import DefaultMaps, Family
from torchbandits.features.maps.matching import ItemSample, Widths, matching_maps
from torchbandits.features.pipeline import FIT_ROWS
from torchbandits.recipe import Recipe
from torchbandits.state import uninterrupted

PLAYED = 0  # the arm as which every item is taught
WIDEST_FOR_KERNELS = 48  # numbers in a pair; a few hundred rows cannot cover many more

# Contexts, arms and the features that were shown; None stands for an arm's present ones.
Shown = Sequence[tuple[Context, Arm, Context]]


@dataclass(frozen=True, eq=False)
class Shortlist(Arms):
    """The arms that the policy has in place of the items.

    Each of the policy's contexts is a context joined to an item. `widths` is None until both
    sides are known.
    """

    widths: Widths | None = None
    sample: ItemSample = lambda: None

    @classmethod
    def of_size(cls, size: int, **known: Any) -> "Shortlist":
        return cls(tuple(range(size)), features={}, **known)

    def __post_init__(self) -> None:
        pass

    @property
    def action_columns(self) -> int | None:
        return None if self.widths is None else sum(self.widths.item)

    def inputs(self, context: Context) -> list[Context]:
        return [context]

    def one_input(self, context: Context, turn: int) -> Context:
        return context

    def default_maps(self, settings: Settings, recipe: Recipe) -> dict[str, Family] | None:
        assert self.widths is not None
        maps = {"pairs": matching_maps(self.widths, self.sample, settings.seed, recipe)}
        is_narrow = sum(self.widths.context + self.widths.item) <= WIDEST_FOR_KERNELS
        if is_narrow and settings.policy == "stacking":
            maps["kernel"] = recipe.resolve("maps", DefaultMaps()).kernel(settings.seed)
        return maps


@dataclass(eq=False)
class Catalogue:
    """The source of offers for many items. It has the methods of `EveryArm`.

    There is no `retriever` until both a context and an item have shown their forms. Until those
    are settled, by a sample or a reward, they are the first request's. So what is learned follows
    from the rewards, whichever request came first.
    """

    model: Model
    arms: Items
    records: RecordBook
    of_contexts: Encoder
    of_items: Encoder
    retriever: Retriever = None  # type: ignore[assignment]
    is_settled: bool = False

    @classmethod
    def empty(cls, model: Model) -> Self:
        features, items = model.features, Items()
        if features.settings.budget is not None:
            items.add_table("costs", 1, np.float64)
        records = RecordBook(items, features.recipe.resolve("retrieval", Retrieval()))
        blank = Encoder(features.settings, Embedder(str(features.device)))
        return cls(model, items, records, blank, blank)

    def fitted(self, sample: Sequence[Context]) -> Self:
        if not self.arms.positions:
            raise ValueError("sample needs arms to pair its contexts with")
        sample = sample[:: len(sample) // FIT_ROWS + 1]
        fresh = replace(self, of_contexts=self.of_contexts.formed(sample))._fresh()
        contexts = fresh.of_contexts.encode(sample)
        items = self.arms.sample().numpy()  # type: ignore[union-attr]
        turns = np.arange(max(len(contexts), len(items)))
        pairs = joined(contexts[turns % len(contexts)], items[turns % len(items)])
        return replace(fresh, model=fresh.model.fitted(list(pairs)), is_settled=True)

    def started(self, request: Request) -> Self:
        formed = replace(self, of_contexts=self.of_contexts.formed([request.context]))
        if request.candidates is not None:
            formed.of_items = self.of_items.formed(_candidates(request)[1])
        item = formed._offered(request).vectors[:1]
        pair, fresh = joined(formed.of_contexts.encode([request.context]), item), formed._fresh()
        return replace(fresh, model=fresh.model.started(pair[0]))

    def settled(self, ticket: Ticket) -> Self:
        if self.is_settled:
            return self
        fresh = self._settled_by(shown := [(ticket.context, ticket.arm, ticket.features)])
        return replace(fresh, model=fresh.model.started(fresh._pairs(shown)[0]))

    def warmed(self, rows: Sequence[Logged]) -> Self:
        shown = [(row.example.context, row.example.arm, row.shown) for row in rows]
        other = copy.copy(self) if self.is_settled else self._settled_by(shown)
        other.retriever, other.records = other.retriever.copy(), self.records.copy()
        pairs = other._pairs(shown)
        paired = (replace(row.example, context=x) for row, x in zip(rows, pairs, strict=True))
        return replace(other, model=other.model.warmed(list(map(other.note, paired))))

    def changed(self, change: ArmChange) -> Self:
        """The tables are changed in place, after all that can fail, since they may be huge."""
        items, names = self.arms, change.added
        if change.descriptions is not None:
            raise ValueError("this bandit was made without descriptions=…, so no arm can have one")
        items.check(names, change.removed)
        if names:
            entries = require_features(names, change.features)
            vectors = (encoder := self.of_items.formed(entries)).encode(entries, names)
        with uninterrupted():
            if names:
                self.of_items = encoder
                rows = items.put(names, vectors, None if encoder.shape else entries)
                self.records.admit(names)
                if self.retriever is not None:
                    self.retriever.renew_keys(rows)
            items.remove(change.removed)
        return self

    def in_trial(self, step: Trial) -> Self:
        """The quick model keeps no copy, so it starts again from the remembered examples."""
        other = replace(self, model=self.model.in_trial(step))
        if step is Trial.FORGET:
            other.retriever = self._fresh().retriever
            for example in other.model.history.memory:
                other.retriever.learn(example)
            other.records = RecordBook(self.arms, self.records.defaults)
        return other

    def erased(self, is_erased: Callable[[Example], bool]) -> Self:
        other = replace(self, model=self.model.erased(is_erased))
        if self.retriever is not None:
            other.retriever = copy.copy(self.retriever)
            other.retriever.recent = [e for e in self.retriever.recent if not is_erased(e)]
        self.of_contexts.embedder.recent.clear()
        return other

    def offers(self, requests: Sequence[Request], spending: Spending | None) -> Iterator[Offer]:
        """All requests are checked and encoded before the first is scored."""
        offered = [self._offered(request) for request in requests]
        contexts = self.of_contexts.encode([request.context for request in requests])
        for request, context, items in zip(requests, contexts, offered, strict=True):
            yield self._scored(request, context, items, spending)

    def scores(self, contexts: Sequence[Context]) -> np.ndarray | None:
        rows = []
        for offer in self.offers(list(map(Request, contexts)), None):
            answer = offer.completed(offer.among(offer.available, None)[1], None, 0)
            if answer.estimates is None:
                return None
            rows.append(answer.estimates[0, offer.available])
        return np.array(rows)

    def read(self, ticket: Ticket) -> tuple[Context, np.ndarray, None]:
        """By the features that were shown, even if the item has changed or gone since."""
        features = self.model.features
        if ticket.kept is None or ticket.kept[0] is not features.stamp:
            pair = self._pairs([(ticket.context, ticket.arm, ticket.features)])[0]
            ticket.kept = features.stamp, features.columns([pair])[0], pair
        return ticket.kept[2], ticket.kept[1], None

    def note(self, example: Example) -> Example:
        """Teach the retriever and the item's record, and return what the policy is to learn."""
        records, standing = self.records, self.records.standing(self.records.of([example.arm]))
        records.learn(example.arm, *self.retriever.learn(example))
        return replace(example, arm=PLAYED, record=standing.item())

    def renew_costs(self, names: Iterable[Arm], spending: Spending) -> None:
        positions = self.arms.positions
        names = [name for name in names if name in positions]
        self.arms["costs"][[positions[name] for name in names], 0] = spending.expected(names)

    def record(self, codec: ContextCodec) -> dict[str, Any]:
        return {
            "items": self.arms.record(codec),
            "records": self.records.record(codec),
            "encoders": {"context": self.of_contexts.record(), "item": self.of_items.record()},
            "is_settled": self.is_settled,
            "retriever": self.retriever and self.retriever.record(codec),
        }

    def restored(self, record: dict[str, Any], codec: ContextCodec) -> Self:
        self.arms.restore(record["items"], codec)
        self.records.restore(record["records"], codec)
        self.of_contexts = self.of_contexts.restored(record["encoders"]["context"])
        self.of_items = self.of_items.restored(record["encoders"]["item"])
        if record["retriever"] is None:
            return self
        fresh = self._fresh()
        fresh.retriever.restore(record["retriever"], codec)
        return replace(fresh, is_settled=record["is_settled"])

    def _fresh(self) -> Self:
        """With a new retriever, and a model that has not started, for the encoders' forms."""
        widths, features = widths_of(self.of_contexts, self.of_items), self.model.features
        arms = Shortlist.of_size(
            features.settings.shortlist, widths=widths, sample=self.arms.sample
        )
        retriever = Retriever(self.arms, widths, features)
        return replace(self, model=self.model.unstarted(arms), retriever=retriever)

    def _settled_by(self, shown: Shown) -> Self:
        contexts, _, entries = zip(*shown, strict=True)
        other = replace(
            self, of_contexts=self.of_contexts.blank().formed(contexts), is_settled=True
        )
        if not self.arms.has_had_items:
            other.of_items = self.of_items.blank().formed(entries)
        return other._fresh()

    def _pairs(self, shown: Shown) -> np.ndarray:
        contexts, names, entries = zip(*shown, strict=True)
        vectors: list[Any] = list(map(self.arms.vector_of, names, entries))
        if new := [at for at, vector in enumerate(vectors) if vector is None]:
            found = self.of_items.encode([entries[at] for at in new], [names[at] for at in new])
            for at, vector in zip(new, found, strict=True):
                vectors[at] = vector
        return joined(self.of_contexts.encode(contexts), np.array(vectors))

    def _offered(self, request: Request) -> OfferedItems:
        if request.candidates is None:
            offer = OfferedItems.among(self.arms, request.available)
        else:
            names, entries = _candidates(request)
            vectors = self.of_items.encode(entries, names)
            sources = None if self.of_items.shape else entries
            offer = OfferedItems(names, np.ones(len(names), bool), vectors, sources)
        request.require_room(int(np.count_nonzero(offer.available)))
        return offer

    def _scored(
        self, request: Request, context: np.ndarray, offer: OfferedItems, spending: Spending | None
    ) -> Offer:
        items, book, rows = self.arms, self.records, offer.rows
        settings = self.model.features.settings
        records = book.of(offer.names) if rows is None else items[book.table][rows]
        size, costs, scored, rough = request.size or 1, None, None, None
        if spending is not None:
            costs = spending.expected(offer.names) if rows is None else items["costs"][rows, 0]
        share, mask = book.defaults.random_share, offer.available
        # A long slate must leave the policy a choice.
        length = max(settings.shortlist, size + int(share * settings.shortlist))
        if len(records) > length:
            rough = values = self.retriever.estimates(context, offer) + book.offsets(records)
            if np.count_nonzero(mask) <= length:
                scored = np.flatnonzero(mask)
            else:
                first = np.zeros(0, int)
                if spending is not None and costs is not None:
                    values, first = within_budget(values, mask, costs, spending, size)
                seeds = [settings.seed % 2**64, self.retriever.count, zlib.crc32(context.tobytes())]
                scored = shortlist(values, mask, length, int(share * length), seeds, first)
        seen = slice(None) if scored is None else scored
        pairs, records = joined(context[None], offer.vectors[seen]), records[seen]
        answer = self.model.compare(pairs, book.standing(records), book.summary(records))
        features_of = partial(offer.features_of, shape=self.of_items.shape)
        return Offer(request, offer.names, mask, answer, None, features_of, costs, scored, rough)


def _candidates(request: Request) -> tuple[Names, Entries]:
    if request.available is not None:
        raise ValueError("pass available=… or candidates=…, not both")
    names, entries = named_entries(request.candidates, "candidates")
    if not names:
        raise ValueError("candidates must hold at least one arm")
    require_distinct(names)
    return names, require_features(names, entries)

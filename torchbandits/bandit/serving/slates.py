"""Filling a slate's slots in order, each from the arms that are left."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchbandits.bandit.inputs.tables import Names
from torchbandits.bandit.serving.offers import ScoredOffer
from torchbandits.bandit.serving.spending import Spending
from torchbandits.limits import MAX_ARMS
from torchbandits.policies.base import HostAnswer, draw_one
from torchbandits.randomness import UniformNumbers

FINER = 2**-24  # a second uniform number fills the gaps between those of float32


class Slot(NamedTuple):
    """`place` is the arm's in the offer. `answer`, with the floor in it, is about `names`."""

    place: int
    propensity: float  # given the slots above
    answer: HostAnswer
    names: Names
    offered: Names  # the arms that were scored and could be drawn, and the one that was
    offer_size: int  # how many could be drawn


def fill_slots(
    offer: ScoredOffer, size: int, floor: float, random: UniformNumbers, spending: Spending | None
) -> Iterator[Slot]:
    """A share `floor` of the draws is uniform over all that can be afforded, scored or not."""
    left, scored, names = offer.available.copy(), offer.scored, offer.names
    listed = np.arange(len(names)) if len(names) <= MAX_ARMS else None
    listed_names = () if listed is None else tuple(names)
    for _ in range(size):
        if spending is None:
            allowed, answer = left, offer.compare(left[scored])
        else:
            allowed, answer = spending.compare(offer, left)
        count = int(np.count_nonzero(allowed))
        if floor and random.next() < floor:
            place = int(
                np.flatnonzero(allowed)[int((random.next() + FINER * random.next()) * count)]
            )
        else:
            place = int(scored[draw_one(answer.probabilities, random.next())])
        places = np.union1d(scored, [place]) if listed is None else listed
        answer = offer.spread_out(answer, places)
        if floor:
            mixed = (1 - floor) * answer.probabilities + floor / count * allowed[places]
            answer = answer._replace(probabilities=mixed)
        offered = sorted({place, *scored[allowed[scored]].tolist()})
        yield Slot(
            place,
            min(answer.probabilities.item(places.searchsorted(place)), 1.0),
            answer,
            listed_names or tuple(names[at] for at in places.tolist()),
            tuple(names[at] for at in offered),
            count,
        )
        left[place] = False
        if spending is not None:
            spending.charge(offer, place)

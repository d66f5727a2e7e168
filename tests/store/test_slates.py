"""Slates, catalogues, candidates and budgets are shared too."""

import numpy as np
import pytest

from tests.store.workers import CONTEXTS, assert_same_state, kinds
from torchbandits.data import read_log

ITEMS = np.random.default_rng(1).normal(size=(60, 4))


@pytest.mark.parametrize("shortlist", [0, 8])
def test_slates_and_changing_items_give_all_workers_one_state(worker, address, shortlist):
    arguments = {"policy": "stacking", "arm_features": ITEMS[:20], "shortlist": shortlist}
    first, second, idle = (worker(range(20), **arguments) for _ in range(3))
    for turn, context in enumerate(CONTEXTS[:6]):
        slate = first.choose_slate(context, 3)
        second.update_arms(
            {100 + turn: ITEMS[20 + turn], slate[0].arm: ITEMS[-turn]}, [slate[1].arm]
        )
        second.learn(slate[2].id, 1)
        first.learn_batch([slate[0].id, slate[1].id], [1, 0])
        first, second = second, first
    assert_same_state(first, second, idle, worker(range(20), **arguments))
    assert (kinds(address)["arms"], kinds(address)["state"]) == (6, 2)
    found = [(row.slate, row.slot, row.propensity) for row in read_log(address).rows[-3:]]
    assert found == [(slate[0].id, slot, slate[slot].propensity) for slot in range(3)]


def test_any_worker_learns_from_candidates_that_it_never_saw(worker, address):
    first, second = (worker([], policy="stacking", arm_features={}) for _ in range(2))
    for turn, context in enumerate(CONTEXTS[:5]):
        offered = {f"ad-{turn}-{place}": ITEMS[turn + place] for place in range(3)}
        decision = first.choose(context, candidates=offered)
        second.learn(decision.id, 1)
    assert first.policy.rounds == 5
    assert_same_state(first, second)
    np.testing.assert_allclose(read_log(address).rows[-1].arm_features, offered[decision.arm], 1e-6)


def test_a_budget_holds_for_all_workers_together(worker, address):
    """One worker chooses, and the other hears that the dear arm costs twice what was stated."""
    arguments = {"policy": "uniform", "costs": {"small": 0, "large": 1}, "budget": 0.3}
    first, second = (worker(["small", "large"], **arguments) for _ in range(2))
    for turn, context in enumerate(CONTEXTS[:40]):
        decision = (first if turn % 3 else second).choose(context)
        second.learn(decision.id, 1, cost=2 * (decision.arm == "large"))
    first.update_arms(costs={"small": 0.1})
    assert_same_state(first, second, worker(["small", "large"], **arguments))
    assert 4 <= sum(row.cost for row in read_log(address).rows) <= 0.3 * 40 + 1

import numpy as np
import pytest

from tests.bandit.routing import CONTEXTS
from tests.bandit.shop import ITEMS, USERS, shop
from torchbandits import Bandit

COSTS = {"small": 0, "large": 1}


def route(bandit, contexts, reported=None):
    """The large model helps only where a context's first number is above 0.5."""
    large = []
    for context in contexts:
        decision = bandit.choose(context)
        large.append(decision.arm == "large")
        reward = large[-1] * (1.0 if context[0] > 0.5 else 0.1)
        bandit.learn(decision.id, reward, cost=reported and reported[decision.arm])
    return np.array(large)


@pytest.mark.parametrize(("unit", "stated"), [(1, True), (1e-4, True), (1, False)])
def test_the_budget_is_spent_where_it_helps_most(unit, stated):
    costs = {arm: unit * (1 + cost) for arm, cost in COSTS.items()}
    bandit = Bandit(COSTS, reward="real", costs=costs if stated else None, budget=1.3 * unit)
    large = route(bandit, CONTEXTS, None if stated else costs)
    assert 0.26 < large.mean() <= 0.3
    assert (CONTEXTS[300:, 0] > 0.5)[large[300:]].mean() > 0.8  # blind routing has 0.3


@pytest.mark.parametrize("floor", [0, 0.3])
def test_propensities_match_frequencies_under_a_budget(floor):
    costs = {"free": 0, "cheap": 0.2, "middle": 0.6, "dear": 2}
    bandit, random = Bandit(costs, costs=costs, budget=0.5, floor=floor), np.random.default_rng(0)
    decisions = []
    for _ in range(8):
        decisions += (batch := bandit.choose_batch([None] * 100))
        rewards = [random.random() < 0.3 + 0.05 * costs[each.arm] for each in batch[:6]]
        bandit.learn_batch([each.id for each in batch[:6]], rewards)
    assert all(each.propensity == each.probabilities[each.arm] > 0 for each in decisions)
    chances = np.array([list(each.probabilities.values()) for each in decisions])
    counts = [sum(each.arm == arm for each in decisions) for arm in costs]
    deviations = np.sqrt((chances * (1 - chances)).sum(0))
    assert deviations.max() > 3
    assert (np.abs(counts - chances.sum(0)) <= 4 * deviations + 1).all()


@pytest.mark.parametrize("policy", ["stacking", "uniform", "thompson"])
def test_the_mean_cost_never_passes_the_budget_even_without_rewards(policy):
    bandit = Bandit(COSTS, policy=policy, costs=COSTS, budget=0.2, floor=0.5)
    spent = np.cumsum([each.arm == "large" for each in bandit.choose_batch(CONTEXTS[:150])])
    assert (spent <= 0.2 * np.arange(1, 151) + 1e-6).all()
    assert spent[-1] > 20


@pytest.mark.parametrize("middle", [None, 0.6])
def test_a_dear_arm_is_tried_even_if_a_cheap_one_pays_well_from_the_start(middle):
    """Also if a third arm could take the whole budget."""
    costs, chances = COSTS | ({"middle": middle} if middle else {}), {"small": 0.7, "middle": 0.75}
    bandit, random, large = Bandit(costs, costs=costs, budget=0.3), np.random.default_rng(0), []
    for _ in range(10):
        bandit.learn(bandit.choose(available=["small"]).id, 1)
    for _ in range(500):
        decision = bandit.choose()
        bandit.learn(decision.id, random.random() < chances.get(decision.arm, 1))
        large.append(decision.arm == "large")
    assert np.mean(large[200:]) > 0.2


@pytest.mark.slow
def test_a_catalogues_slates_keep_to_the_budget():
    costs = np.exp(2 * ITEMS[:, 0])  # the best items are the dearest
    bandit, spent = shop(reward="real", costs=dict(enumerate(costs)), budget=1.5), []
    for user in USERS[:80]:
        for each in bandit.choose_slate(user, 3):
            bandit.learn(each.id, ITEMS[each.arm, 0])
            spent.append(costs[each.arm])
    assert 1.2 < np.mean(spent) <= 1.5


def test_spending_goes_on_alike_after_saving(tmp_path):
    bandit = Bandit(COSTS, reward="real", costs=COSTS, budget=0.3)
    route(bandit, CONTEXTS[:40], {"small": 0.1, "large": 0.8})
    bandit.save(tmp_path / "saved")
    loaded = Bandit.load(tmp_path / "saved")
    assert route(loaded, CONTEXTS[40:90]).tolist() == route(bandit, CONTEXTS[40:90]).tolist()


def test_new_prices_take_effect():
    bandit = Bandit(COSTS, reward="real", costs=COSTS, budget=0.3)
    route(bandit, CONTEXTS[:50])
    bandit.update_arms(costs={"large": 0.2})
    assert route(bandit, CONTEXTS[50:150]).mean() > 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"costs": {"small": -1, "large": 1}, "budget": 1}, "cost of 'small' .* not negative"),
        ({"costs": {"small": 1, "large": 2}, "budget": 0.5}, "below the cheapest arm's cost of 1"),
        ({"costs": {"small": 0}, "budget": 1}, "'large' has no entry in costs"),
        ({"costs": COSTS | {"other": 1}, "budget": 1}, "no arm 'other'"),
        ({"costs": COSTS}, "needs a budget"),
        ({"budget": -1}, "budget must be"),
    ],
)
def test_costs_that_cannot_be_met_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Bandit(list(COSTS), **options)


def test_a_refused_cost_or_change_leaves_all_as_it_was():
    bandit = Bandit(COSTS, costs=COSTS, budget=0.3)
    decision = bandit.choose()
    with pytest.raises(ValueError, match="not negative"):
        bandit.learn(decision.id, 1, cost=-1)
    with pytest.raises(ValueError, match="below the cheapest"):
        bandit.remove_arm("small")
    with pytest.raises(ValueError, match="'medium' has no entry"):
        bandit.add_arm("medium")
    assert (bandit.arms, bandit.pending, bandit.policy.rounds) == (list(COSTS), 1, 0)
    bandit.add_arm("medium", cost=0.5)
    assert bandit.arms == [*COSTS, "medium"]

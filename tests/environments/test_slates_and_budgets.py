import copy

import pytest
import torch

from torchbandits.environments import Catalogue, KnownRewards
from torchbandits.evaluation import Simulation
from torchbandits.features import linear_maps
from torchbandits.policies import SingleAgent, Uniform
from torchbandits.policies.selection import Evidence, Stacking

X = torch.randn(400, 1, generator=torch.Generator().manual_seed(0))


def simulation(make, environment):
    return Simulation(make(environment.problem), environment)


def shop(**options):
    return Catalogue(**{"items": 30, "dim": 2, "slate": 3, "base": -1.0, "runs": 2} | options)


def test_clicks_and_regret_follow_the_chances_of_the_items_and_of_the_slots():
    shown = shop(runs=4_000, strength=0.0, base=0.0, decay=1.0)
    outcome = shown.pay(torch.arange(3).expand(4_000, 3))
    assert outcome.reward.mean(0).tolist() == pytest.approx([1 / 2, 1 / 4, 1 / 6], abs=0.025)
    assert not outcome.regret.any()
    shown = shop(runs=1)
    chances = (shown.vectors[0] @ shown.taste[0].T @ shown.user[0, 0] - 1).sigmoid()
    first, second, third = chances.argsort(descending=True)[:3]
    regret = shown.pay(torch.tensor([[second, first, third]])).regret
    torch.testing.assert_close(regret[0], (chances[first] - chances[second]) * (1 - 2**-0.5))


def test_items_come_and_go():
    shown = shop(runs=100, turnover=0.2)
    before = shown.vectors
    shown.pay(torch.arange(3).expand(100, 3))
    assert (shown.vectors != before).any(-1).float().mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("make", [Stacking, Evidence])
@pytest.mark.slow
def test_slates_are_learned_and_the_products_win(make):
    learner, blind = simulation(make, shop(runs=16)), simulation(Uniform, shop(runs=16))
    assert learner.play(150).mean() < 0.6 * blind.play(150).mean()
    assert learner.policy.weights()[:, :2].sum(-1).median() > 0.6


def test_the_effect_of_a_slot_is_learned_apart():
    learner = simulation(Stacking, shop(strength=0.0, base=9.0, decay=1.0))
    learner.play(60)
    assert learner.policy.answer(learner.environment.offer()).scores.mean() > 0.8  # not 11/18


def test_a_slate_never_repeats_an_arm_and_its_regret_is_against_the_best_arms():
    rewards = torch.tensor([[1.0, 10, 100]]).expand(50, -1)
    played = simulation(Uniform, KnownRewards(None, rewards, slate=2, runs=4))
    outcomes = [played.round() for _ in range(20)]
    assert {total for each in outcomes for total in each.reward.sum(-1).tolist()} == {11, 101, 110}
    assert all((each.reward.sum(-1) + each.regret == 110).all() for each in outcomes)


def router(make):
    rewards = torch.cat([0 * X, torch.where(X > 0.5, 1.0, 0.1)], 1)
    options = {"costs": {"b": 1, "a": 0}, "budget": 0.3, "features": linear_maps(), "runs": 2}
    return simulation(make, KnownRewards(X, rewards, ["a", "b"], **options))


@pytest.mark.parametrize("make", [Stacking, SingleAgent])
def test_a_budget_is_kept_and_spent_where_it_helps(make):
    played = router(make)
    rewards = torch.cat([played.round().reward for _ in range(400)], 1)
    spent = (rewards > 0).double().mean(-1)
    assert 0.26 < spent.min() <= spent.max() <= 0.3
    assert played.diagnostics()["budget/mean_cost"].tolist() == pytest.approx(spent.tolist())
    assert (rewards == 1).sum() > 0.7 * (rewards > 0).sum()  # blind routing has 0.3


@pytest.mark.parametrize("build", [router, lambda make: simulation(make, shop(turnover=0.1))])
def test_a_run_resumes_exactly(build):
    first, second = build(Stacking), build(Stacking)
    first.play(10)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert first.play(10).equal(second.play(10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slate": 3}, "`slate` must be a whole number from 1 to 2"),
        ({"costs": [-1, 1], "budget": 1}, "`costs` must be a number of at least 0"),
        ({"costs": [1, 2], "budget": 0.5}, "below the cheapest"),
        ({"costs": [1], "budget": 1}, "a number for each of 2 arms"),
        ({"costs": {0: 1, 2: 1}, "budget": 1}, "'1' is not in both"),
        ({"budget": 1}, "need each other"),
    ],
)
def test_terms_that_cannot_be_met_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        KnownRewards(None, torch.eye(2), **options)

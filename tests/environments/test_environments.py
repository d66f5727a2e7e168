import math
from functools import partial

import numpy as np
import pytest
import torch
from numpy.polynomial.legendre import legvander

from tests.policies.catalogue import table
from torchbandits.environments import Digits, Drifting, Legendre, Logistic, RareClicks
from torchbandits.features import linear_maps


def test_legendre_pays_a_unit_combination_of_the_true_maps_polynomials():
    environment = Legendre(degree=5, terms=2, grid=9, noise=0.1, runs=4000, dtype=torch.float64)
    basis = legvander(np.linspace(-1, 1, 9) / 1.1, 5)
    np.testing.assert_allclose(environment.offer().columns[0], basis, atol=1e-12)
    theta, index = environment.true_theta(), environment.problem.layout.index
    assert len(index) == math.comb(6, 2)
    np.testing.assert_allclose(theta.gather(1, index[environment.true_model()]).norm(dim=1), 1)
    means, outcome = theta.numpy() @ basis.T, environment.pay(torch.full((4000,), 3))
    np.testing.assert_allclose(outcome.regret, means.max(1) - means[:, 3], atol=1e-12)
    assert (outcome.reward.numpy() - means[:, 3]).std() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("make", [Logistic, RareClicks, Drifting])
def test_clicks_come_at_the_logistic_rate(make):
    environment = make(runs=40_000, arms=3)
    rates = (environment.arms * environment.theta[:, None]).sum(-1).sigmoid()
    outcome = environment.pay(rates.argmax(-1))
    assert environment.arms.norm(dim=-1).max() <= 1 + 1e-6
    assert outcome.reward.mean() == pytest.approx(rates.amax(-1).mean().item(), rel=0.1)
    assert not outcome.regret.any()
    assert 4 < environment.facts()["kappa"] < environment.facts()["kappa_bound"]


def test_theta_turns_once_in_a_period():
    environment = Drifting(period=8)
    start = environment.theta.clone()
    for _ in range(4):
        environment.pay(torch.tensor([0]))
    torch.testing.assert_close(environment.theta, -start)


@pytest.mark.parametrize("make", [Legendre, partial(Logistic, arm_set="changing"), table])
def test_a_seed_gives_the_same_rounds_whatever_was_played(make):
    one, other = make(runs=30), make(runs=30)
    first = torch.zeros(30, dtype=torch.long)
    one.pay(first)
    other.pay(first + 1)
    assert one.offer().columns.equal(other.offer().columns)
    assert one.pay(first).reward.equal(other.pay(first).reward)


def test_digits_shows_each_row_once():
    environment = Digits(features=linear_maps(), runs=2)
    assert environment.problem.horizon == 1797
    assert environment.order.sort().values.equal(torch.arange(1797).expand(2, -1))
    assert not environment.order[0].equal(environment.order[1])

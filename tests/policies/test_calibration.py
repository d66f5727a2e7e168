"""Ridge agents on data find the noise and the prior, and give no arm up."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from torchbandits import Bandit
from torchbandits.estimators import Ridge
from torchbandits.estimators.ridge import CalibratedRidge, Calibration
from torchbandits.policies import UCB, Greedy, SingleAgent, Thompson, ridge
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.recipe import Recipe

NARROW = Calibration().narrow
LAYOUT = Layout.side_by_side(["mean"], [1])
ON_DATA = Problem(100, 2, LAYOUT, per_arm=True, reward="binary")


@pytest.mark.parametrize("arms", [None, 3])
def test_each_run_has_the_exact_posterior_of_the_prior_that_suits_it(arms):
    generator, dim, rounds = torch.Generator().manual_seed(0), 20, 192
    x = torch.randn(rounds, dim, generator=generator).double() / dim**0.5
    rewards = torch.stack([5 * x[:, 0], 0.5 * torch.randn(rounds, generator=generator)], 1)
    played = torch.arange(rounds) % (arms or 1)
    model = CalibratedRidge(dim, 10.0, batch_shape=(2,), arms=arms, dtype=torch.float64)
    for row, reward, arm in zip(x, rewards, played, strict=True):
        model.update(row.expand(2, -1), reward, arms and arm.expand(2))
    rows, paid = x[played == 0], rewards[played == 0]
    noise, unit = model.deviations()
    spreads = unit * model.belief.score(x[0].expand(2, 1, -1))[1]
    for run, prior in enumerate((10, 10 * NARROW)):
        covariance = (rows.T @ rows + torch.eye(dim).double() / prior).inverse()
        theta = model.theta[run, 0] if arms else model.theta[run]
        torch.testing.assert_close(theta, covariance @ rows.T @ paid[:, run])
        expected = noise[run, 0] * (x[0] @ covariance @ x[0]).sqrt()
        torch.testing.assert_close(spreads[run, 0], expected)
    assert noise[1].item() == pytest.approx(0.5, rel=0.2)


@pytest.mark.parametrize("per_arm", [True, False])
@pytest.mark.parametrize("exploration", [None, Thompson()])
def test_the_better_arm_is_not_given_up(per_arm, exploration):
    layout = LAYOUT if per_arm else Layout.side_by_side(["arm"], [2])
    offer = Offer(torch.ones(1, 1, 1) if per_arm else torch.eye(2)[None], layout.index)
    policy = SingleAgent(replace(ON_DATA, layout=layout, per_arm=per_arm), None, exploration)
    played = []
    for luck in torch.rand(400, 100, generator=torch.Generator().manual_seed(0)):
        played.append(arm := policy.distribution(offer).argmax(-1))
        policy.update(offer, arm, (luck < 0.5 + 0.2 * arm).float())
    assert (torch.stack(played)[200:].sum(0) < 20).sum() <= 3


@pytest.mark.parametrize(
    ("facts", "parts"),
    [
        ({"recipe": Recipe({"agents": {"calibration": None}})}, {}),
        ({"reward": "real", "noise": 0.1}, {}),
        ({"reward": "real", "norm_bound": 1.0}, {}),
        ({}, {"exploration": UCB(0.3)}),
        ({}, {"exploration": Greedy()}),
        ({}, {"estimator": partial(ridge, prior_variance=10)}),
    ],
)
def test_what_is_known_or_set_is_not_calibrated(facts, parts):
    assert type(SingleAgent(ON_DATA).agents.estimator) is CalibratedRidge
    assert type(SingleAgent(replace(ON_DATA, **facts), **parts).agents.estimator) is Ridge


def test_a_new_arm_takes_the_prior_of_the_others_and_they_keep_what_they_learned():
    random = np.random.default_rng(0)
    x = random.normal(size=(256, 30))
    rows = [(row, at % 2, random.random() < 0.1) for at, row in enumerate(x)]
    bandit = Bandit([0, 1], {"plain": torch.nn.Identity()}, policy="ucb", sample=x)
    bandit.warm_start(rows[:192])
    before = bandit.choose(x[0]).bounds
    bandit.add_arm(2)
    assert bandit.choose(x[0]).bounds[0] == pytest.approx(before[0])
    assert bandit.policy.agents.estimator.weights[0, 0, :, 0].tolist() == pytest.approx(
        [NARROW, NARROW, 1]
    )
    bandit.warm_start(rows[192:])
    assert (bandit.policy.agents.estimator.weights[..., 0] == NARROW).all()

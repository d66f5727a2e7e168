from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import multivariate_normal
from torch import nn

from tests.estimators.lasso import reference
from torchbandits.environments import Labelled, Legendre
from torchbandits.evaluation import Hindsight, Simulation
from torchbandits.features import linear_maps, noise_maps
from torchbandits.policies import Oracle, SingleAgent
from torchbandits.policies.selection import (
    ALEXP,
    ED2RB,
    Corral,
    EqualWeights,
    Evidence,
    ExploreThenCommit,
    ExploreThenSelect,
)
from torchbandits.policies.selection.baselines import barrier_step
from torchbandits.problem import Offer


def regret(make, environment):
    return Simulation(make(environment.problem), environment).play(environment.problem.horizon)


def teach(policy, environment, arms):
    rewards = []
    for arm in torch.tensor(arms)[:, None]:
        policy.distribution(environment.offer())
        rewards.append(environment.pay(arm).reward)
        policy.update(environment.offer(), arm, rewards[-1])
    return torch.cat(rewards).numpy()


def test_evidence_weights_are_the_posterior_over_maps():
    environment = Legendre(degree=3, terms=2, grid=15, noise=0.5, dtype=torch.float64)
    policy, arms = Evidence(environment.problem), [2, 13, 6, 9, 0, 4]
    rewards = teach(policy, environment, arms)
    likelihoods = [
        multivariate_normal(cov=x @ x.T / 2 + 0.25 * np.eye(6)).logpdf(rewards)
        for x in environment.offer().features[0, :, arms].numpy()
    ]
    np.testing.assert_allclose(policy.weights()[0], softmax(likelihoods), atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_the_information_rule_plays_the_least_ratio_among_the_available_arms(seed):
    environment = Legendre(degree=3, terms=2, grid=200, noise=0.05, seed=seed, dtype=torch.float64)
    policy, arms = Evidence(environment.problem, rule="information", negligible=0), [30, 120]
    rewards = teach(policy, environment, arms)
    features, weights = environment.offer().features[0].numpy(), policy.weights()[0].numpy()
    x = features[:, arms]
    covariance = np.linalg.inv(2 * np.eye(2) + x.swapaxes(-1, -2) @ x / 0.05**2)
    means = (features @ covariance @ x.swapaxes(-1, -2) @ rewards) / 0.05**2
    within, mean = np.einsum("mkd,mde,mke->mk", features, covariance, features), weights @ means
    variance, available = weights @ (within + (means - mean) ** 2), np.arange(200) < 150
    gaps = (mean + 2 * variance**0.5)[available].max() - mean
    ratios = gaps**2 / np.log1p(variance / 0.05**2)
    offer = Offer(environment.columns, environment.index, torch.tensor(available)[None])
    assert policy.distribution(offer)[0, ratios[available].argmin()] == 1


def test_corrals_step_is_the_root_that_a_scalar_solver_finds():
    shares, rates = np.array([0.5, 0.3, 0.2]), np.array([1.0, 2.0, 0.5])
    losses = np.array([0.0, 30.0, 0.0])
    level = brentq(lambda v: (1 / (1 / shares + rates * (losses - v))).sum() - 1, 0, 1.5)
    found = barrier_step(*(torch.tensor(each)[None] for each in (shares, rates, losses)))
    np.testing.assert_allclose(found[0], 1 / (1 / shares + rates * (losses - level)))


def test_under_corral_one_agent_learns_in_each_round():
    environment = Legendre(degree=3, runs=5)
    policy = Corral(environment.problem)
    Simulation(policy, environment).play(1)
    assert policy.agents.estimator.theta.any(-1).sum(-1).tolist() == [1] * 5


def test_the_selectors_meet_their_targets_on_s1():
    s1 = partial(Legendre, runs=60)
    alexp, evidence = regret(ALEXP, s1()), regret(Evidence, s1())
    oracle = regret(partial(Oracle, true_model=s1().true_model()), s1())
    assert alexp.mean() <= 2.2
    assert oracle.mean() < evidence.mean() <= 1.9
    mixture, informed = (
        regret(partial(Evidence, rule=r), s1()) for r in ("mixture", "information")
    )
    assert informed.mean() < mixture.mean() - 0.1
    assert regret(ExploreThenSelect, s1()).mean() < regret(ExploreThenCommit, s1()).mean() < 15


@pytest.mark.parametrize("make", [ALEXP, Evidence])
@pytest.mark.parametrize("unit", [2.0**-10, 2.0**13])
def test_the_unit_of_rewards_does_not_matter(make, unit):
    small = partial(Legendre, degree=5, grid=50, runs=20, horizon=30)
    plain = regret(make, small()).median().item()
    assert regret(make, small(scale=unit)).median() / unit == pytest.approx(plain, rel=0.2)


@pytest.mark.parametrize("make", [ALEXP, Evidence, Corral])
def test_an_outlier_among_1000_maps_leaves_finite_weights(make):
    environment = Legendre(degree=19, terms=3, grid=20)
    game = Simulation(make(environment.problem), environment)
    game.play(3)
    game.policy.update(environment.offer(), torch.tensor([4]), torch.tensor([1e4]))
    assert game.play(3).isfinite().all()
    assert game.policy.weights().sum().item() == pytest.approx(1, abs=1e-4)


class Zeros(nn.Module):
    def forward(self, x):
        return 0 * x


def rows(features):
    x = reference.normal(400, 4).float()
    return Labelled(x, x.argmax(-1), features=features, runs=2)


@pytest.mark.parametrize("make", [Corral, ED2RB])
def test_on_data_the_baselines_leave_maps_of_noise(make):
    features = linear_maps() | {"noise": noise_maps(4, 5)}
    assert regret(make, rows(features)).mean() < 0.3 * 400  # uniform play makes 300 mistakes


@pytest.mark.parametrize("make", [ALEXP, Evidence])
def test_weight_leaves_noise_and_zeros_and_is_shared_by_duplicates(make):
    features = {"one": linear_maps(), "two": linear_maps(), "zeros": Zeros()}
    features["noise"] = noise_maps(4, 16)
    environment = rows(features)
    game = Simulation(make(environment.problem), environment)
    assert game.play(400).mean() < regret(EqualWeights, rows(features)).mean() / 2
    weights = game.policy.weights()
    torch.testing.assert_close(weights[:, :2], torch.full((2, 2), 0.5), atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("make", [ALEXP, Evidence])
def test_one_map_does_as_well_as_its_agent(make):
    assert (
        regret(make, rows(linear_maps())).mean()
        < 1.3 * regret(SingleAgent, rows(linear_maps())).mean()
    )


@pytest.mark.slow
def test_selection_over_ecolog_agents_beats_one_on_all_maps():
    clicks = partial(Legendre, 20, 2, 50, reward="bernoulli", scale=8.0, runs=20, horizon=300)
    assert regret(Evidence, clicks()).mean() < regret(SingleAgent, clicks()).mean()


def test_hindsight_replays_the_same_problem_for_each_map():
    small = partial(Legendre, degree=3, terms=1, true_terms=2, grid=20, runs=3, horizon=10)
    environment = small()
    hindsight, name = Hindsight(environment), environment.problem.layout.names[2]
    regret(Evidence, environment)
    assert hindsight.regrets(10)[:, 2].equal(regret(partial(SingleAgent, map=name), small()))


def test_a_sweep_too_large_for_memory_is_refused_with_its_size():
    problem = Legendre(degree=40, terms=3, grid=2, runs=400_000).problem
    with pytest.raises(ValueError, match=r"would need [\d,.]+ GB"):
        Evidence(problem)

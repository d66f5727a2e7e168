import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from tests.estimators.lasso.reference import normal
from torchbandits.estimators import Ridge


def posterior(x, y, prior_variance, noise, weights=None):
    x, y = np.asarray(x, float), np.asarray(y, float)
    weighted = x.T if weights is None else x.T * weights
    covariance = np.linalg.inv(np.eye(x.shape[1]) / prior_variance + weighted @ x / noise**2)
    return covariance @ weighted @ y / noise**2, covariance


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 6), st.integers(1, 25))
def test_the_shared_form_is_the_dense_posterior(runs, models, dim, rounds):
    x, y = normal(rounds, runs, models, dim), normal(rounds, runs, models, seed=1)
    model = Ridge(dim, 2.0, 0.3, batch_shape=(runs, models), dtype=torch.float64)
    for row in zip(x, y, strict=True):
        model.update(*row)
    mean, covariance = posterior(x[:, -1, 0], y[:, -1, 0], 2.0, 0.3)
    np.testing.assert_allclose(model.theta[-1, 0], mean, atol=1e-9)
    np.testing.assert_allclose(model.belief.covariance()[-1, 0], covariance, atol=1e-9)


@pytest.mark.parametrize(("runs", "dim", "rounds"), [(1, 40, 30), (3, 40, 200), (2, 130, 450)])
def test_the_per_arm_form_is_one_posterior_for_each_arm(runs, dim, rounds):
    x, y = normal(rounds, runs, dim) / dim**0.5, normal(rounds, runs, seed=1)
    arm = (normal(rounds, runs, seed=2).abs() * 1.5).long().clamp_max(2)
    model = Ridge(dim, 10.0, batch_shape=(runs,), arms=4, dtype=torch.float64)
    for row in zip(x, y, arm, strict=True):
        model.update(*row)
    query = normal(runs, 1, dim, seed=3)
    low, high = model.interval(query)
    for each in range(4):  # the last was never pulled
        pulled = arm[:, -1] == each
        mean, covariance = posterior(x[pulled, -1], y[pulled, -1], 10.0, 1.0)
        point = query[-1, 0].numpy()
        expected = point @ mean + np.array([-1.96, 1.96]) * (point @ covariance @ point) ** 0.5
        np.testing.assert_allclose([low[-1, each], high[-1, each]], expected, atol=1e-7)


def test_forecasts_sum_to_the_marginal_likelihood():
    x, y = normal(15, 3), normal(15, seed=1)
    model = Ridge(3, 2.0, 0.5, dtype=torch.float64)
    total = sum(model.update(*row).log_likelihood for row in zip(x, y, strict=True))
    marginal = torch.distributions.MultivariateNormal(0 * y, 2 * x @ x.T + 0.25 * torch.eye(15))
    torch.testing.assert_close(total, marginal.log_prob(y))


@pytest.mark.slow
def test_float32_stays_positive_definite_over_100_000_updates_with_little_noise():
    x = (normal(100_000, 1) + 0.05 * normal(100_000, 4, seed=1)).float()
    y = x.sum(-1) + 0.01 * normal(100_000, seed=2).float()
    model = Ridge(4, 1.0, 0.01)
    with torch.inference_mode():
        for row in zip(x, y, strict=True):
            model.learn(*row)
    mean, covariance = posterior(x, y, 1.0, 0.01)
    found = np.linalg.eigvalsh(model.double().belief.covariance())
    np.testing.assert_allclose(found, np.linalg.eigvalsh(covariance), rtol=0.02)
    np.testing.assert_allclose(model.theta, mean, atol=1e-3)


@pytest.mark.parametrize("arms", [None, 2])
def test_draws_have_the_posterior_covariance(arms):
    model = Ridge(3, arms=arms, dtype=torch.float64)
    for x in normal(4, 3):
        model.update(x, 1.0, arms and 1)
    draws = model.sample(40_000, torch.Generator().manual_seed(0))
    _, covariance = posterior(normal(4, 3), np.ones(4), 1.0, 1.0)
    np.testing.assert_allclose(np.cov((draws[:, 1] if arms else draws).T), covariance, atol=0.02)


def test_intervals_cover_a_theta_from_the_prior():
    theta, model = normal(4000, 3), Ridge(3, 1.0, 0.5, batch_shape=(4000,), dtype=torch.float64)
    for x, noise in zip(normal(6, 4000, 3, seed=1), normal(6, 4000, seed=2), strict=True):
        model.update(x, (x * theta).sum(-1) + 0.5 * noise)
    low, high = model.interval(torch.ones(1, 3, dtype=torch.float64))
    held = (low[:, 0] < theta.sum(-1)) & (theta.sum(-1) < high[:, 0])
    assert held.double().mean() == pytest.approx(2 * norm.cdf(1.96) - 1, abs=0.012)


def test_forgetting_discounts_the_precision_and_keeps_the_prior():
    x, model = normal(12, 3), Ridge(3, 2.0, discount=0.9, dtype=torch.float64)
    for row in x:
        model.update(row, 0.0)
    weights = 0.9 ** (3 * (4 - np.arange(12) // 3))
    _, covariance = posterior(x, np.zeros(12), 2.0, 1.0, weights)
    np.testing.assert_allclose(model.belief.covariance(), covariance, atol=1e-10)


def test_a_prior_without_variance_is_refused():
    with pytest.raises(ValueError, match="prior_variance"):
        Ridge(3, prior_variance=0)


def test_weighted_rewards_give_the_weighted_posterior_of_every_arm():
    x, y = normal(30, 20), normal(30, 3, seed=1)
    weights = normal(30, 3, seed=2).clamp(0, 1)
    model = Ridge(20, 2.0, 0.5, arms=3, dtype=torch.float64)
    for row, rewards, weight in zip(x, y, weights, strict=True):
        model.learn(row, rewards, None, weight)
    for arm in range(3):
        mean, covariance = posterior(x, y[:, arm], 2.0, 0.5, weights[:, arm].numpy())
        np.testing.assert_allclose(model.theta[arm], mean, atol=1e-9)
        np.testing.assert_allclose(model.belief.covariance()[arm], covariance, atol=1e-9)


def test_many_tiny_beliefs_match_the_dense_posterior():
    x, y, query = normal(12, 400, 2), normal(12, 400, seed=1), normal(400, 5, 2, seed=2)
    model = Ridge(2, 2.0, 0.3, batch_shape=(400,), dtype=torch.float64)
    for row in zip(x, y, strict=True):
        model.update(*row)
    mean, covariance = posterior(x[:, -1], y[:, -1], 2.0, 0.3)
    points = query[-1].numpy()
    high = points @ mean + 1.96 * np.einsum("kd,de,ke->k", points, covariance, points) ** 0.5
    np.testing.assert_allclose(model.interval(query)[1][-1], high, atol=1e-9)

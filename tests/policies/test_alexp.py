from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import multivariate_normal

from tests.estimators.lasso import reference
from tests.policies.test_selection import regret, teach
from torchbandits import Bandit
from torchbandits.environments import Legendre
from torchbandits.features import Noise
from torchbandits.policies import UCB, ridge
from torchbandits.policies.selection import ALEXP, Decay

ARMS = [2, 13, 6, 9, 0, 4, 11]
NOISE = 0.1


def lasso_alone(theta, x, y, features):
    return np.einsum("mkd,md->k", features, theta)


def ridge_on_support(theta, x, y, features):
    kept = np.linalg.norm(theta, axis=1) > 1e-6
    rows, arms = np.hstack(x[kept]), np.hstack(features[kept])
    return arms @ np.linalg.solve(rows.T @ rows + 0.3 * np.eye(rows.shape[1]), rows.T @ y)


def raised_by_shortfall(theta, x, y, features):
    joined = (np.hstack(each) / len(x) ** 0.5 for each in (x, features))
    agents = [*zip(x, features, strict=True), tuple(joined)]
    posterior = softmax(
        [
            multivariate_normal(cov=seen @ seen.T + NOISE**2 * np.eye(len(y))).logpdf(y)
            for seen, _ in agents
        ]
    )
    estimates = lasso_alone(theta, x, y, features)
    shortfalls = np.array([upper_bounds(seen, y, arms, 1.0) - estimates for seen, arms in agents])
    return estimates + 1.5 * np.sqrt(posterior @ shortfalls.clip(min=0) ** 2)


def upper_bounds(x, y, arms, deviations):
    covariance = np.linalg.inv(np.eye(x.shape[1]) + x.T @ x / NOISE**2)
    widths = np.einsum("kd,de,ke->k", arms, covariance, arms) ** 0.5
    return arms @ covariance @ x.T @ y / NOISE**2 + deviations * widths


@pytest.mark.parametrize(
    ("options", "estimates"),
    [
        ({"optimism": 0}, lasso_alone),
        ({"optimism": 0, "support_ridge": 0.3}, ridge_on_support),
        ({"optimism": 1}, raised_by_shortfall),
    ],
)
def test_alexp_is_algorithm_one_written_out_in_numpy(options, estimates):
    environment = Legendre(degree=3, terms=2, grid=15, noise=NOISE, dtype=torch.float64)
    schedules = Decay(0.2, 0.25), Decay(2, 0.5), Decay(0.1, 0.5)
    agents = partial(ridge, prior_variance=1.0), UCB(2.0)
    policy = ALEXP(environment.problem, *agents, *schedules, **options)
    policy.model.lasso.tol = 1e-12
    rewards = teach(policy, environment, ARMS)
    features, gains = environment.offer().features[0].numpy(), np.zeros(6)
    for t in range(1, len(ARMS) + 1):
        x, y = features[:, ARMS[:t]], rewards[:t]
        theta = reference.solve(x.transpose(1, 0, 2), y, 0.1 / t**0.5)
        bounds = np.array([upper_bounds(x[j], y, features[j], 2) for j in range(6)])
        best = bounds > bounds.max(-1, keepdims=True) - 1e-12
        plays = best / best.sum(-1, keepdims=True)
        gains += plays @ estimates(theta, x, y, features)
    weights, gamma = softmax(2 / t**0.5 * gains), 0.2 * (t + 1) ** -0.25
    found = policy.distribution(environment.offer())[0].numpy()
    np.testing.assert_allclose(policy.weights()[0], weights, atol=1e-3)
    np.testing.assert_allclose(found, (1 - gamma) * weights @ plays + gamma / 15, atol=1e-3)


def test_on_clicks_it_has_far_less_regret_than_in_the_first_edition():
    clicks = partial(Legendre, grid=50, reward="bernoulli", scale=8.0, runs=20, horizon=300)
    first = regret(lambda problem: ALEXP(replace(problem, edition=1)), clicks())
    assert regret(ALEXP, clicks()).mean() < first.mean() / 2


@pytest.mark.parametrize("options", [{}, {"support_ridge": 0.1}])
def test_a_bandit_with_optimism_takes_and_drops_maps_and_arms(options, tmp_path):
    values = {"a": 0.1, "b": 0.5, "c": -0.3, "d": 0.9}
    arms = {arm: [values[arm], 0.2] for arm in "abc"}
    known = {"reward": "real", "noise": 0.1, "norm_bound": 1.0, "arm_features": arms}
    maps = {"noise": Noise(2), "more noise": Noise(3)}
    bandit = Bandit(list(arms), maps, policy="alexp", options=options, **known)

    def serve():
        for context in reference.normal(25, 1).numpy():
            decision = bandit.choose(context / 10)
            bandit.learn(decision.id, values[decision.arm])
        return decision.arm

    serve()
    bandit.add_map("plain", torch.nn.Identity())
    serve()
    bandit.remove_map("noise")
    bandit.add_arm("d", features=[values["d"], 0.2])
    assert serve() == "d"
    bandit.save(tmp_path / "bandit")
    kept = {"more noise": Noise(3), "plain": torch.nn.Identity()}
    assert Bandit.load(tmp_path / "bandit", kept).weights() == bandit.weights()


@pytest.mark.parametrize("option", [{"optimism_rule": "hope"}, {"support_ridge": 0}])
def test_bad_options_are_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ALEXP(Legendre(degree=3).problem, **option)

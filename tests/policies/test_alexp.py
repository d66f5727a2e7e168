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
from torchbandits.policies import UCB, AgentKind, ridge
from torchbandits.policies.logistic import ecolog
from torchbandits.policies.selection import ALEXP, Decay, Evidence
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.state import stored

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


@pytest.mark.slow
def test_on_clicks_its_defaults_halve_the_regret_of_slow_weights_and_joint_optimism():
    clicks = partial(Legendre, grid=50, reward="bernoulli", scale=8.0, runs=8, horizon=300)
    slow = {"learning_rate": Decay(3, 0.5), "optimism": 2.5, "optimism_rule": "joint"}
    assert regret(ALEXP, clicks()).mean() < regret(partial(ALEXP, **slow), clicks()).mean() / 2


def test_on_data_it_credits_the_round_played_and_plays_the_average_score():
    """All the rewards come before any choice, as they do in a batch."""
    layout = Layout.side_by_side(["a", "b", "c"], [2, 2, 2])
    problem = Problem(1, 4, layout, reward="binary", dtype=torch.float64)
    agents = partial(ridge, prior_variance=1.0, noise=NOISE), UCB(2.0)
    policy = ALEXP(problem, *agents, Decay(0, 0), penalty=Decay(0.1, 0.5), refit_growth=1)
    policy.model.lasso.tol = 1e-12
    offers, arms = reference.normal(9, 4, 6).numpy(), [0, 3, 1, 1, 2, 0, 3, 2]
    played = offers[range(8), arms].reshape(8, 3, 2).transpose(1, 0, 2)
    y, gains, errors = 1.0 * (played[1, :, 0] > -0.5), np.zeros(3), []

    def bounds(t, deviations=2):
        features = offers[t].reshape(4, 3, 2).transpose(1, 0, 2)
        found = [upper_bounds(played[j, :t], y[:t], features[j], deviations) for j in range(3)]
        return np.array(found)

    for t, arm in enumerate(arms):
        estimates = np.zeros(4)
        if t:
            theta = reference.solve(played[:, :t].transpose(1, 0, 2), y[:t], 0.1 / t**0.5)
            estimates = offers[t] @ theta.ravel()
        errors.append(y[t] - estimates[arm])
        estimates = np.where(np.arange(4) == arm, y[t], estimates + max(np.mean(errors), 0))
        gains += estimates[bounds(t).argmax(-1)] - (y[t] - bounds(t, 0)[:, arm]) ** 2
        offer = Offer(torch.tensor(offers[t : t + 1]), layout.index)
        policy.update(offer, torch.tensor([arm]), torch.tensor(y[t : t + 1]))
    weights = softmax(3 / 8**0.5 * gains)
    np.testing.assert_allclose(policy.weights()[0], weights, atol=1e-3)
    offer = Offer(torch.tensor(offers[8:]), layout.index)
    np.testing.assert_allclose(policy.preferences(offer)[0, 0], weights @ bounds(8), atol=1e-2)
    assert policy.distribution(offer)[0, (weights @ bounds(8)).argmax()] == 1


@pytest.mark.parametrize("make", [ALEXP, Evidence])
def test_with_a_discount_the_weight_moves_to_the_map_that_has_become_the_best(make):
    layout, numbers = Layout.side_by_side(["old", "new"], [4, 4]), reference.normal(700, 1, 8) / 2
    policy = make(Problem(1, 4, layout, per_arm=True, reward="binary"), discount=0.98)
    for t, columns in enumerate(numbers.float()):
        if t == 500:
            assert policy.weights()[0, 0] > 0.9
        offer = Offer(columns[None], layout.index)
        arm, right = policy.distribution(offer).argmax(-1), columns.view(2, 4).argmax(-1)
        policy.update(offer, arm, (arm == right[int(t >= 500)]).float())
    assert policy.weights()[0, 1] > 0.9
    if make is ALEXP:
        assert stored(policy)["model/lasso/past_rewards"].shape[1] <= 115


@pytest.mark.parametrize("options", [{}, {"credit": "next", "rule": "draw"}])
def test_on_a_catalogue_in_a_store_it_finds_the_map_that_tells_the_items_apart(
    options, tmp_path, monkeypatch
):
    monkeypatch.setattr("secrets.randbits", lambda bits: 0)  # a store's workers ignore the seed
    items = {f"item {n}": [n % 2 - 0.5, n / 8] for n in range(8)}
    maps = {"plain": torch.nn.Identity(), "noise": Noise(3)}
    settings = {"arm_features": items, "shortlist": 3, "store": tmp_path / "store.db"}
    with Bandit(
        list(items), maps, policy="alexp", options=options, floor=0.9, **settings
    ) as bandit:
        for context in reference.normal(40, 1).numpy():
            decision = bandit.choose(context)
            bandit.learn(decision.id, float(items[decision.arm][0] > 0))
        assert bandit.weights()["plain"] > 0.8


def test_agents_of_unlike_scores_are_drawn_and_cannot_be_averaged():
    layout = Layout.side_by_side(["a"], [2])
    problem = Problem(1, 3, layout, per_arm=True, reward="binary")
    kinds = [AgentKind(ridge), AgentKind(ecolog)]
    assert (ALEXP(problem).rule, ALEXP(problem, agents=kinds).rule) == ("average", "draw")
    with pytest.raises(ValueError, match="use rule=draw"):
        ALEXP(problem, agents=kinds, rule="average")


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


@pytest.mark.parametrize(
    "option",
    [
        {"optimism_rule": "hope"},
        {"support_ridge": 0},
        {"discount": 2},
        {"credit": "all"},
        {"rule": "vote"},
    ],
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ALEXP(Legendre(degree=3).problem, **option)

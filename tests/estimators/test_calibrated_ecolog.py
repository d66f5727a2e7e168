from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.special import expit
from torch import nn

from tests.estimators.lasso.reference import normal
from tests.policies.test_selection import regret
from torchbandits import Bandit
from torchbandits.environments import Digits
from torchbandits.estimators.ecolog import CalibratedECOLog, LogitCalibration
from torchbandits.kernels import use_kernels
from torchbandits.policies import SingleAgent
from torchbandits.policies.logistic import ofu_ecolog, ts_ecolog

ARMS, DIM = 3, 20


class Dense:
    """One prior, written out with whole covariances and no weights."""

    def __init__(self, prior, per_arm):
        self.theta, self.covariance = np.zeros((ARMS, DIM)), np.stack([prior * np.eye(DIM)] * ARMS)
        self.level, self.variance = (-np.log(ARMS - 1), 1.0) if per_arm else (0.0, 0.0)
        self.loss = 0.0

    def learn(self, x, reward, arm):
        gain = self.covariance[arm] @ x
        mean, variance = self.level + self.theta[arm] @ x, self.variance + gain @ x
        forecast = expit(mean / np.sqrt(1 + np.pi * variance / 8))
        self.loss -= np.log(forecast if reward else 1 - forecast)
        step = brentq(lambda c: c - reward + expit(mean + c * variance), -1, 1, xtol=1e-14)
        rate = expit(mean + step * variance)
        shrink = 1 / (1 / (rate * (1 - rate)) + variance)
        self.theta[arm] += step * gain
        self.level += step * self.variance
        self.covariance[arm] -= shrink * np.outer(gain, gain)
        self.variance -= shrink * self.variance**2

    def interval(self, x, arm):
        width = 1.96 * np.sqrt(x @ self.covariance[arm] @ x)
        return expit(self.level + self.theta[arm] @ x + np.array([-width, width]))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("per_arm", [True, False])
def test_it_is_the_dense_posterior_of_the_prior_that_forecast_better(per_arm, fused):
    """The first run's clicks follow the features, and the second's are coins."""
    options = {"batch_shape": (2,), "arms": ARMS if per_arm else None, "dtype": torch.float64}
    model = CalibratedECOLog(DIM, LogitCalibration(), **options)
    dense = [[Dense(prior, per_arm) for prior in (40, 3)] for _ in range(2)]
    rows, random = nn.functional.normalize(normal(193, DIM)), np.random.default_rng(0)
    with use_kernels(fused):
        for x in rows[:-1]:
            arm, rewards = random.integers(ARMS) * per_arm, [x[0] > 0, random.random() < 0.3]
            played = torch.tensor([arm, arm]) if per_arm else None
            model.update(x.expand(2, -1), torch.tensor(rewards), played)
            for pair, reward in zip(dense, rewards, strict=True):
                for each in pair:
                    each.learn(x.numpy(), float(reward), arm)
        found = torch.stack(model.interval(rows[-1].expand(2, 1, -1)), -1)
    assert [wide.loss - 5 < narrow.loss for wide, narrow in dense] == [True, False]
    for run in range(2):
        expected = [dense[run][run].interval(rows[-1].numpy(), a) for a in range(found.shape[1])]
        np.testing.assert_allclose(found[run], expected, atol=2e-3)


def test_on_labelled_data_both_policies_keep_up_with_ridge():
    digits = partial(Digits, features={"pixels": nn.Identity()}, runs=8, horizon=400)
    ridge = regret(SingleAgent, digits()).mean()
    assert regret(ofu_ecolog, digits()).mean() < 1.15 * ridge
    assert regret(ts_ecolog, digits()).mean() < 1.25 * ridge


def test_a_new_arm_starts_at_the_level_of_rare_clicks_and_leaves_the_others_alone():
    bandit = Bandit(["a", "b"], {"plain": nn.Identity()}, policy="ofu_ecolog")
    contexts = normal(300, 8).numpy()
    bandit.warm_start([(x, "ab"[n % 2], float(n % 25 == 0)) for n, x in enumerate(contexts)])
    before = bandit.choose(contexts[0])
    bandit.add_arm("c")
    after = bandit.choose(contexts[0])
    assert not after.certified
    assert {arm: after.scores[arm] for arm in "ab"} == pytest.approx(before.scores)
    assert after.scores["c"] < 0.25


def test_a_reward_that_is_no_click_is_refused():
    with pytest.raises(ValueError, match="must be 0 or 1"):
        CalibratedECOLog(2, LogitCalibration()).update(torch.ones(2), 5.0)

"""Trackers against a dense Kalman filter and against integration."""

import numpy as np
import pytest
import torch

from torchbandits.estimators.trackers import COUNT, Trackers, Tracking, surprise

ZERO = torch.zeros(1, dtype=torch.float64)


def trackers(row, width, arms):
    tracking = Tracking(rows=((*row, 1),) * COUNT)
    return Trackers(tracking, torch.arange(width)[None], 1, arms, 1.0, torch.float64)


def teach(block, x, arm, target, idle=0):
    given = ZERO.new_tensor(x)[None], torch.tensor([arm]), ZERO + idle, ZERO
    z, variance, learn = block.forecast(*given)
    learn(*surprise(z, variance, ZERO + target, None)[2:])


def predicted(block, x, idle=0):
    """The first tracker's mean and variance of each arm."""
    found = block.predict(ZERO.new_tensor(x)[None, None], ZERO[None] + idle, ZERO[None])
    return [part[0, 0, :, 0].numpy() for part in found[:2]]


def test_with_one_feature_it_is_the_kalman_filter_of_a_drifting_line():
    priors, rates, random = np.array([0.7, 2.0]), np.array([0.03, 0.01]), np.random.default_rng(0)
    block, mean, covariance = trackers((*priors, 0, *rates), 1, 1), np.zeros(2), np.diag(priors)

    def drifted(rewards):
        kept = np.exp(-rates * rewards)
        return kept * mean, np.outer(kept, kept) * covariance + np.diag((1 - kept**2) * priors)

    for x, y, idle in zip(random.normal(1, 1, 40), random.normal(size=40), range(40), strict=True):
        teach(block, [x], 0, y, idle % 7)
        mean, covariance = drifted(idle % 7 + 1)
        gain = covariance @ [1, x]
        mean = mean + gain * (y - mean @ [1, x]) / (1 + gain @ [1, x])
        covariance = covariance - np.outer(gain, gain) / (1 + gain @ [1, x])
    (mean, covariance), x = drifted(25), np.array([1, -0.8])
    found = np.ravel(predicted(block, x[1:], idle=25))
    assert found == pytest.approx([mean @ x, x @ covariance @ x], rel=1e-9)


@pytest.mark.parametrize(("mean", "variance", "click"), [(-3, 0.3, 1), (-1, 2, 0), (0.5, 6, 1)])
def test_a_click_moves_a_logit_to_the_moments_of_its_posterior(mean, variance, click):
    z = mean + variance**0.5 * np.linspace(-8, 8, 4001)
    prior = np.exp(-((z - mean) ** 2) / (2 * variance))
    chances = 1 / (1 + np.exp(-z))
    posterior = prior * (chances if click else 1 - chances)
    centre = np.average(z, weights=posterior)
    found = surprise(ZERO + mean, ZERO + variance, ZERO + click, ZERO + 1)
    chance, _, step, curvature = map(float, found)
    assert chance == pytest.approx(np.average(chances, weights=prior), rel=0.05)
    assert variance * step == pytest.approx(centre - mean, rel=0.07)
    spread = np.average((z - centre) ** 2, weights=posterior)
    assert variance * (1 - variance * curvature) == pytest.approx(spread, rel=0.07)


def test_an_untried_arm_starts_from_what_the_others_have_shown():
    block, random = trackers((0.1, 0.01, 4, 0, 0), 2, 4), np.random.default_rng(0)
    for step, x in enumerate(random.normal(size=(90, 2))):
        teach(block, x, step % 3, 2 * x[0])
    assert predicted(block, [1.0, 0.0])[0][3] == pytest.approx(2, abs=0.15)


def test_priors_follow_the_features_that_matter_and_estimates_follow_the_priors():
    block, random = trackers((1e-9, 1, 0, 0, 0), 2, 4), np.random.default_rng(0)
    slopes = np.array([[3.0, 0], [-3, 0], [2, 0], [-2, 0]])
    for arm, feature in np.ndindex(4, 2):
        for _ in range(5):
            teach(block, np.eye(2)[feature], arm, slopes[arm, feature] + 0.1 * random.normal())
    block.fit_priors(torch.ones(1, COUNT))
    priors = block.priors[0, 0, :, 0].numpy()
    assert priors[0] > 4
    assert priors[1] < 0.3
    means, variances = predicted(block, [1.0, 0.0])
    assert variances == pytest.approx(1 / (5 + 1 / priors[0]), rel=1e-6)
    assert means == pytest.approx(5 * variances * slopes[:, 0], abs=0.12)

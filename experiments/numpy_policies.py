"""ALEXP and OFU-ECOLog in NumPy, one run at a time. Each function returns the run's regret."""

import math

import numpy as np
from lasso_peers import fit_celer

from torchbandits.kernels.tuning import LEAST_REACH, POLISHING_STEPS
from torchbandits.policies.selection import ALEXP
from torchbandits.policies.selection.lasso_model import TOLERANCE

BONUS = 2.0


def alexp(features: np.ndarray, means: np.ndarray, like: ALEXP, seed: int) -> float:
    """`features` is `[models, arms, width]`. The schedules are those of `like`, without optimism.

    All agents advance in one array operation, and keep each arm's variance by rank-one updates.
    """
    random, problem = np.random.default_rng(seed), like.problem
    (models, arms, width), noise = features.shape, problem.noise
    joined = features.transpose(1, 0, 2).reshape(arms, -1)
    covariances = np.tile(np.eye(width) / width, (models, 1, 1))
    variances, predictions = np.square(features).sum(-1) / width, np.zeros((models, arms))
    gains, theta = np.zeros(models), np.zeros(models * width)
    played, rewards = [], []
    for t in range(1, problem.horizon + 1):
        plays = (predictions + BONUS * np.sqrt(np.maximum(variances, 0))).argmax(-1)
        gains += (joined @ theta)[plays]
        weights = np.exp(like.learning_rate(t, problem) * (gains - gains.max()))
        if t == 1 or random.random() < like.uniform_rate(t, problem):
            arm = random.integers(arms)
        else:
            arm = plays[random.choice(models, p=weights / weights.sum())]
        played.append(arm)
        rewards.append(means[arm] + noise * random.standard_normal())

        directions = covariances @ features[:, arm, :, None]
        spread = (features[:, arm, None] @ directions)[:, 0] + noise**2
        shared = (features @ directions)[..., 0]
        predictions += shared * ((rewards[-1] - predictions[:, arm, None]) / spread)
        variances -= shared**2 / spread
        covariances -= directions * directions.transpose(0, 2, 1) / spread[..., None]
        history, penalty = np.asfortranarray(joined[played]), like.model.penalty(t, problem)
        theta = fit_celer(history, np.array(rewards), penalty, width, theta, TOLERANCE, 1)
    return float((means.max() - means[played]).sum())


def ofu_ecolog(arms: np.ndarray, truth: np.ndarray, bound: float, horizon: int, seed: int) -> float:
    """`arms` is `[arms, dim]`. This is the certified set with `memory=0`, which is less work."""
    random, dim = np.random.default_rng(seed), arms.shape[1]
    chances, reaches = 1 / (1 + np.exp(-arms @ truth)), bound * np.linalg.norm(arms, axis=1)
    theta, covariance, beta = np.zeros(dim), np.eye(dim) * bound**2 / dim, dim - 2 * math.log(0.05)
    played = []
    for draw in random.random(horizon).tolist():
        directions = arms @ covariance
        logits, variances = arms @ theta, np.einsum("kd,kd->k", directions, arms)
        arm = (logits + np.sqrt(beta * variances)).argmax()
        played.append(arm)
        sample = float(logits[arm]), float(variances[arm]), float(draw < chances[arm])
        step, curvature, beta = _certified_step(*sample, beta, float(reaches[arm]), dim)
        theta += step * directions[arm]
        shrink = curvature / (1 + curvature * sample[1])
        covariance -= np.outer(shrink * directions[arm], directions[arm])
    return float((chances.max() - chances[played]).sum())


def _certified_step(
    mean: float, variance: float, reward: float, beta: float, reach: float, dim: int
) -> tuple[float, float, float]:
    width = math.sqrt(beta * variance)
    low, high = _clip(mean - width, -reach, reach), _clip(mean + width, -reach, reach)
    centre = mean
    for _ in range(1 + POLISHING_STEPS):
        chance = _sigmoid(centre)
        centre -= (centre - mean - variance * (reward - chance)) / (
            1 + variance * chance * (1 - chance)
        )
    centre = _clip(centre, low, high)
    shift = width**2 / dim / max(high - centre if centre > 0 else centre - low, LEAST_REACH)
    point = _clip(centre - _clip(centre, -shift, shift), low, high)
    chance, height = _sigmoid(point), _softplus(point)
    ends = min(low - point, -LEAST_REACH), max(high - point, LEAST_REACH)
    curvature = min(2 * (_softplus(point + end) - height - chance * end) / end**2 for end in ends)
    gradient = chance - reward + curvature * (mean - point)
    value = height - reward * point + (chance - reward + gradient) * (mean - point) / 2
    step = -gradient / (1 + curvature * variance)
    forecast = mean / math.sqrt(1 + math.pi * variance / 8)
    loss = _softplus(forecast) - reward * forecast
    return step, curvature, beta + 2 * (loss - value) - gradient * step * variance


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))


def _softplus(logit: float) -> float:
    return max(logit, 0) + math.log1p(math.exp(-abs(logit)))

"""The group lasso in plain NumPy, for one problem: features `[n, models, dim]`."""

import numpy as np
import torch
from scipy.special import expit


def normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def problem(*shape, loss="squared", shared=0.0, seed=0):
    """Features `[..., n, models, dim]` of which the first map explains the targets."""
    features = normal(*shape, seed=seed) + shared * normal(*shape[:-2], 1, shape[-1], seed=seed + 1)
    scores = features[..., 0, :].sum(-1) / shape[-1] ** 0.5 + normal(*shape[:-2], seed=seed + 2) / 2
    return features, scores if loss == "squared" else (scores > 0).double()


def residual(features, targets, coef, loss):
    scores = np.tensordot(features, coef, 2)
    return targets - (scores if loss == "squared" else expit(scores))


def pull(features, targets, coef, loss="squared"):
    """Minus the gradient of the mean loss, `[models, dim]`."""
    features, targets, coef = (np.asarray(each, float) for each in (features, targets, coef))
    return np.tensordot(residual(features, targets, coef, loss), features, 1) / len(targets)


def largest_penalty(features, targets, loss="squared"):
    """α_max: from here on, the solution is 0."""
    gradient = pull(features, targets, np.zeros(features.shape[1:]), loss)
    return float(np.linalg.norm(gradient, axis=1).max())


def objective(features, targets, coef, penalties, loss="squared"):
    features, targets, coef = (np.asarray(each, float) for each in (features, targets, coef))
    scores = np.tensordot(features, coef, 2)
    squared, logistic = (targets - scores) ** 2 / 2, np.logaddexp(0, scores) - targets * scores
    penalty = (np.asarray(penalties) * np.linalg.norm(coef, axis=1)).sum()
    return (squared if loss == "squared" else logistic).mean() + penalty


def violation(features, targets, coef, penalties, loss="squared"):
    """How far the worst group is from its optimality condition, relative to the largest penalty."""
    gradient, coef = pull(features, targets, coef, loss), np.asarray(coef, float)
    norms = np.linalg.norm(coef, axis=1)
    penalties = np.broadcast_to(np.asarray(penalties), norms.shape)
    wanted = coef * (penalties / np.maximum(norms, 1e-300))[:, None]
    distance = np.linalg.norm(gradient - wanted, axis=1) - np.where(norms > 0, 0, penalties)
    return distance.max() / penalties.max()


def solve(features, targets, penalties, loss="squared", steps=2500):
    """Accelerated proximal gradient steps with restarts."""
    features, targets, penalties = (np.asarray(each) for each in (features, targets, penalties))
    rate = len(targets) / np.linalg.norm(features.reshape(len(targets), -1), 2) ** 2
    rate *= 1 if loss == "squared" else 4
    coef = ahead = np.zeros(features.shape[1:])
    age = 0
    for _ in range(steps):
        moved = ahead + rate * pull(features, targets, ahead, loss)
        norms = np.maximum(np.linalg.norm(moved, axis=1), 1e-300)
        moved *= np.maximum(0, 1 - rate * penalties / norms)[:, None]
        age = 0 if np.vdot(ahead - moved, moved - coef) > 0 else age + 1
        coef, ahead = moved, moved + age / (age + 3) * (moved - coef)
    return coef

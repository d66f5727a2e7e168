"""The reward that a policy would have earned on a log that another policy made.

Each estimator takes the `target` policy as its arm in every row, by name (strings) or by position
in `log.arms` (integers), or as probabilities, `[rows, arms]`. It must not have been fitted to
those rows' rewards.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbandits.checks import require_between, require_finite
from torchbandits.data.logs import Log
from torchbandits.evaluation.intervals import mean_bound
from torchbandits.evaluation.log_ridge import LogRidge

FEWEST_EFFECTIVE_ROWS = 100
MISFIT_DEVIATIONS = 4.0
MISFIT_FLOOR = 0.02  # rounded propensities are a little off
_SUM_TOLERANCE = 1e-3

Target = Tensor | Sequence[str]


class LogWarning(UserWarning):
    """The log says little about the target policy, or its propensities look wrong."""


class Estimate(NamedTuple):
    """The expected reward a round, its interval, and two checks on the weights w."""

    value: float
    low: float
    high: float
    effective_rows: float  # (Σw)²/Σw²
    mean_weight: float  # 1 but for chance, if the propensities are right and cover the target

    def doubt(self, rows: int) -> str | None:
        """A reason not to rely on this estimate from a log of `rows` rows."""
        effective, mean = self.effective_rows, self.mean_weight
        if effective < FEWEST_EFFECTIVE_ROWS:
            return f"the log is too thin: its {rows:,} rows are worth only {effective:.0f}"
        error = mean * math.sqrt(max(1 / effective - 1 / rows, 0))
        if abs(mean - 1) < MISFIT_DEVIATIONS * error + MISFIT_FLOOR:
            return None
        return (
            f"the weights average {mean:.3g} and not 1, so the propensities are wrong, or the "
            "logging policy never tried some of these choices"
        )


def ips(log: Log, target: Target, confidence: float = 0.95) -> Estimate:
    """Inverse propensity scoring: the mean of w·reward, with w = target / propensity."""
    weights = _weights(log, _checked_target(log, target))
    zeros = torch.zeros_like(weights)
    return _estimate(log, weights, zeros, zeros, confidence)


def snips(log: Log, target: Target, confidence: float = 0.95) -> Estimate:
    """Self-normalised IPS: Σ w·reward / Σ w. With no weight at all, it is the log's own mean."""
    weights = _weights(log, _checked_target(log, target))
    if weights.any():
        value, scale = weights @ log.reward / weights.sum(), 1 / float(weights.mean())
    else:
        value, scale = log.reward.mean(), 1.0
    guess = value.expand_as(weights)
    return _estimate(log, weights, guess, guess, confidence, scale)


def doubly_robust(
    log: Log,
    target: Target,
    confidence: float = 0.95,
    *,
    features: Tensor | None = None,
    predictions: Tensor | None = None,
) -> Estimate:
    """A model's value of the target, plus the weighted errors of that model.

    The model is a cross-fitted ridge on `features`, `[rows, width]`, or with None each arm's mean
    reward. Or give your own out-of-sample `predictions`, `[rows, arms]`.
    """
    target = _checked_target(log, target)
    weights = _weights(log, target)
    if predictions is None:
        predictions = LogRidge(log, features).cross_fitted()
    elif features is not None:
        raise ValueError("give features or predictions, not both")
    predictions = torch.as_tensor(predictions, dtype=weights.dtype, device=weights.device)
    if predictions.shape != (len(log), len(log.arms)):
        raise ValueError(f"predictions has shape {list(predictions.shape)}, not {_shape(log)}")
    require_finite("predictions", predictions)
    of_target = _at(predictions, target) if target.ndim == 1 else (predictions * target).sum(-1)
    return _estimate(log, weights, of_target, _at(predictions, log.arm), confidence)


def _weights(log: Log, target: Tensor) -> Tensor:
    """The target's probability of each logged arm over the logged one, `[rows]`."""
    chance = target == log.arm if target.ndim == 1 else _at(target, log.arm)
    return chance / log.require_propensity()


def _estimate(
    log: Log,
    weights: Tensor,
    of_target: Tensor,
    of_logged: Tensor,
    confidence: float,
    scale: float = 1.0,
) -> Estimate:
    """All three estimators are means of: a guess for the target + scale·w·(reward − a guess)."""
    require_between("confidence", confidence, 0.5, 0.9999)
    terms = of_target + scale * weights * (log.reward - of_logged)
    guess, heavy = of_target.mean(), scale * _heaviest_unseen(weights)
    least, most = log.reward_range
    low = mean_bound(terms, guess + heavy * (least - guess), (1 - confidence) / 2)
    high = mean_bound(terms, guess + heavy * (most - guess), (1 + confidence) / 2)
    require_finite("the sum of rewards over propensities", low + high)
    effective = float(weights.sum().square() / weights.square().sum()) if weights.any() else 0.0
    ends = (float(low.clamp(least, most)), float(high.clamp(least, most)))
    ends = ends if effective else (least, most)
    estimate = Estimate(float(terms.mean()), *ends, effective, float(weights.mean()))
    if doubt := estimate.doubt(len(log)):
        warnings.warn(f"for this policy, {doubt}", LogWarning, stacklevel=3)
    return estimate


def _heaviest_unseen(weights: Tensor) -> Tensor:
    """Weights average 1, so a shortfall beyond chance is weight that the log never drew."""
    rows = len(weights)
    shortfall = rows - weights.sum() - 2 * weights.std(correction=0) * math.sqrt(rows)
    return torch.maximum(weights.max(), shortfall)


def _checked_target(log: Log, target: Target) -> Tensor:
    target = _as_tensor(log, target)
    if target.shape == (len(log),) and not target.is_floating_point():
        target = target.long()
        if ((target < 0) | (target >= len(log.arms))).any():
            raise ValueError(f"target must hold positions in log.arms, 0 to {len(log.arms) - 1}")
        masked = log.available is not None and not _at(log.available, target).all()
    elif target.shape == (len(log), len(log.arms)):
        target = target.to(log.reward.dtype)
        if not ((target >= 0).all() and ((target.sum(-1) - 1).abs() < _SUM_TOLERANCE).all()):
            raise ValueError("each row of target must be probabilities that sum to 1")
        masked = log.available is not None and bool(target[~log.available].any())
    else:
        raise ValueError(
            f"target must be {len(log):,} arms, or probabilities of shape {_shape(log)}; "
            f"it has shape {list(target.shape)}"
        )
    if masked:
        raise ValueError("target plays an arm in a row where the log says it was not available")
    return target


def _as_tensor(log: Log, target: Target) -> Tensor:
    if isinstance(target, Tensor):
        return target.detach().cpu()
    values = np.asarray(target)
    if values.dtype.kind in "biuf":
        return torch.tensor(values, device="cpu")
    position = {name: index for index, name in enumerate(log.arms)}
    names = [str(name) for name in values.flat]
    if strangers := set(names) - position.keys():
        raise ValueError(f"target plays {min(strangers)!r:.40}, an arm that the log does not hold")
    return torch.tensor([position[name] for name in names], device="cpu").view(values.shape)


def _at(values: Tensor, arm: Tensor) -> Tensor:
    """`[rows, arms]`, `[rows]` -> `[rows]`."""
    return values.gather(1, arm[:, None]).squeeze(1)


def _shape(log: Log) -> list[int]:
    return [len(log), len(log.arms)]

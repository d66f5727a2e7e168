"""The reward that a policy would have earned on a log that another policy made.

Each estimator takes the `target` policy as its arm in every row, by name or as a tensor of
positions in `log.arms`, or as probabilities, `[rows, arms]`. It must not have been fitted to
those rows' rewards. In a log of slates a row is a slot, and the target's probabilities are of the
same kind as the log's: given the logged slots above, or marginal.
"""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_finite
from torchbandits.data.logs import Log
from torchbandits.evaluation.intervals import mean_bound
from torchbandits.evaluation.reward_model.log_ridge import LogRidge
from torchbandits.evaluation.targets import Target, at, checked_target, expected
from torchbandits.evaluation.weights import Weights, by_slate, in_whole_slates

FEWEST_EFFECTIVE_ROWS = 100
MISFIT_DEVIATIONS = 4.0
MISFIT_FLOOR = 0.02  # rounded propensities are a little off
ESTIMATED_PROPENSITIES = (
    "the propensities are estimated from the arms' shares of the log, which is right only if the "
    "arms were assigned at random, in the same shares throughout"
)


class LogWarning(UserWarning):
    """The log says little about the target policy, or its propensities look wrong."""


class Estimate(NamedTuple):
    """The expected reward a row, its interval, and two checks on the weights w."""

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
    log, (chances,) = _whole_slates(log, checked_target(log, target))
    weights = Weights.of(log, chances).own
    zeros = torch.zeros_like(weights)
    return _estimate(log, weights, zeros, zeros, confidence)


def snips(log: Log, target: Target, confidence: float = 0.95) -> Estimate:
    """Self-normalised IPS: Σ w·reward / Σ w. With no weight at all, it is the log's own mean.

    With conditional propensities, each slot is normalised by itself.
    """
    log, (chances,) = _whole_slates(log, checked_target(log, target))
    weights = Weights.of(log, chances)
    mean = weights.mean_by_depth(weights.own)
    scale = (1 / mean).where(mean > 0, 1)
    guess = weights.mean_by_depth((scale * weights.own).where(mean > 0, 1) * log.reward)
    return _estimate(log, weights.own, guess, guess, confidence, scale)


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
    target = checked_target(log, target)
    if predictions is None:
        predictions = LogRidge(log, features).cross_fitted()
    elif features is not None:
        raise ValueError("give features or predictions, not both")
    predictions = torch.as_tensor(predictions, dtype=log.reward.dtype, device=log.reward.device)
    if list(predictions.shape) != (shape := [len(log), len(log.arms)]):
        raise ValueError(f"predictions has shape {list(predictions.shape)}, not {shape}")
    require_finite("predictions", predictions)
    guesses = expected(predictions, target), at(predictions, log.arm)
    log, (target, of_target, of_logged) = _whole_slates(log, target, *guesses)
    weights = Weights.of(log, target)
    # The target's choice in a slot counts as far as it would have filled those above alike.
    usual = weights.mean_by_depth(of_target)
    of_target = usual + weights.above * (of_target - usual)
    return _estimate(log, weights.own, of_target, of_logged, confidence)


def _whole_slates(log: Log, *by_row: Tensor) -> tuple[Log, tuple[Tensor, ...]]:
    """The log and the tensors without the slates that lack a slot, as when a reward is late."""
    if (kept := in_whole_slates(log)).all():
        return log, by_row
    cause = "lack an upper slot: log every slot, with `expired_reward` for those never rewarded"
    if not kept.any():
        raise ValueError(f"all slates of the log {cause}")
    message = f"{int((~kept).sum()):,} of {len(log):,} rows are left out, as their slates {cause}"
    warnings.warn(message, LogWarning, stacklevel=3)
    return log.where(kept), tuple(values[kept] for values in by_row)


def _estimate(
    log: Log,
    weights: Tensor,
    of_target: Tensor,
    of_logged: Tensor,
    confidence: float,
    scale: Tensor | float = 1.0,
) -> Estimate:
    """All three estimators are means of: a guess for the target + scale·w·(reward − a guess)."""
    require_between("confidence", confidence, 0.5, 0.9999)
    terms = by_slate(log, of_target + scale * weights * (log.reward - of_logged))
    guess, heavy = of_target.mean(), (scale * _heaviest_unseen(weights)).max()
    least, most = log.reward_range
    low = mean_bound(terms, guess + heavy * (least - guess), (1 - confidence) / 2)
    high = mean_bound(terms, guess + heavy * (most - guess), (1 + confidence) / 2)
    require_finite("the sum of rewards over propensities", low + high)
    effective = float(weights.sum().square() / weights.square().sum()) if weights.any() else 0.0
    value, *ends = torch.stack([terms.mean(), low, high]).clamp(least, most).tolist()
    ends = [value, *ends] if effective else [least, most]
    estimate = Estimate(value, min(ends), max(ends), effective, float(weights.mean()))
    if doubt := estimate.doubt(len(log)):
        warnings.warn(f"for this policy, {doubt}", LogWarning, stacklevel=3)
    if log.estimated:
        warnings.warn(ESTIMATED_PROPENSITIES, LogWarning, stacklevel=3)
    return estimate


def _heaviest_unseen(weights: Tensor) -> Tensor:
    """Weights average 1, so a shortfall beyond chance is weight that the log never drew."""
    rows = len(weights)
    shortfall = rows - weights.sum() - 2 * weights.std(correction=0) * math.sqrt(rows)
    return torch.maximum(weights.max(), shortfall)

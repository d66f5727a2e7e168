"""The reward that a policy would have earned on a log that another policy made.

Each estimator takes a `target` policy, which is one of these:

- "uniform", an arm's name, or a column of the context that names an arm in each row;
- a function from a context to an arm, or a `Bandit`, which is asked for its probabilities;
- its arm in every row, by name or as a tensor of positions in `log.arms`;
- its probabilities, `[rows, arms]`, or a DataFrame of them with a column for each arm.

It should not have been fitted to those rows' rewards. In a log of slates a row is a slot, and the
target's probabilities are of the same kind as the log's: given the logged slots above, or marginal.

All estimates are means of g + w·(reward − ĝ). The weight w is the target's chance of the logged
arm over its propensity, g is a guess of the target's reward, and ĝ one of the logged arm's.
"""

import math
import warnings
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_finite
from torchbandits.data.logs import Log
from torchbandits.evaluation.intervals import mean_bounds
from torchbandits.evaluation.reward_model import LogRidge
from torchbandits.evaluation.targets import UNIFORM, Choices, Target, at, choices_of

FEWEST_EFFECTIVE_ROWS = 100
MISFIT_DEVIATIONS = 4.0
MISFIT_FLOOR = 0.02  # rounded propensities are a little off
TAIL = 0.01  # of real rewards, whose mean is the most that choices which were never tried may earn
MOST_CLICKS_ALONE = 100  # a bandit's log with more, and nothing else, lacks its misses
ESTIMATED_PROPENSITIES = (
    "the propensities are estimated from the arms' shares of the log, which is right only if the "
    "arms were assigned at random"
)


class LogWarning(UserWarning):
    """The log says little about the target policy, or its propensities look wrong."""


class Estimate(NamedTuple):
    """A reward for each row, its interval, and two checks on the weights w.

    The interval holds however often the log is read while it grows: see `mean_bounds`.
    """

    value: float
    low: float
    high: float
    effective_rows: float  # (Σw)²/Σw²
    mean_weight: float  # 1 but for chance, if the propensities are right and cover the target

    def doubt(self, rows: int) -> str | None:
        """A reason not to rely on this value from a log of `rows` rows."""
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
    """Inverse propensity scoring (Horvitz and Thompson 1952): the mean of w·reward."""
    log, choices = _in_whole_slates(log, *choices_of(log, target))
    zeros = torch.zeros_like(log.reward)
    return _estimate(log, _Weights.of(log, Choices(*choices)), zeros, zeros, confidence)


def snips(log: Log, target: Target, confidence: float = 0.95) -> Estimate:
    """Self-normalised IPS (Swaminathan and Joachims 2015): Σ w·reward / Σ w.

    With no weight at all, it is the log's own mean. With conditional propensities, each slot is
    normalised by itself.
    """
    return _self_normalised(log, target, confidence, of_lift=False)


def lift(log: Log, baseline: Target = UNIFORM, confidence: float = 0.95) -> Estimate:
    """What the log's own policy earned a row, less what `baseline` would have, by `snips`.

    The baseline is any target: "uniform", an arm's name, the old rule as a function, and so on.
    Both sides are of the same rows, so the luck that they share does not widen the interval.
    """
    return _self_normalised(log, baseline, confidence, of_lift=True)


def doubly_robust(
    log: Log,
    target: Target,
    confidence: float = 0.95,
    *,
    features: Tensor | None = None,
    predictions: Tensor | None = None,
) -> Estimate:
    """A model's value of the target, plus the model's weighted errors (Dudík et al. 2011).

    The model is a cross-fitted ridge on `features`, `[rows, width]`, or with None each arm's mean
    reward. Or give your own out-of-sample `predictions`, `[rows, arms]`.
    """
    choices = choices_of(log, target)
    if predictions is None:
        predictions = LogRidge(log, features).cross_fitted()
    elif features is not None:
        raise ValueError("give features or predictions, not both")
    predictions = _checked_predictions(log, predictions)
    guesses = choices.expected(predictions), at(predictions, log.arm)
    log, (arms, chance, of_target, of_logged) = _in_whole_slates(log, *choices, *guesses)
    weights = _Weights.of(log, Choices(arms, chance))
    # The target's choice in a slot counts as far as it would have filled those above alike.
    usual = weights.mean_by_depth(of_target)
    of_target = usual + weights.above * (of_target - usual)
    return _estimate(log, weights, of_target, of_logged, confidence)


class _Weights(NamedTuple):
    """`[rows]` each. With conditional propensities, a weight is a product down the slate."""

    own: Tensor  # w
    above: Tensor  # the w of the slot above, or 1
    depth: Tensor  # how many slots lie in `above`
    mass: Tensor  # how many decisions the row stands for, over the mean of that

    @classmethod
    def of(cls, log: Log, choices: Choices) -> Self:
        own = choices.of_logged / log.require_propensity()
        above, depth = torch.ones_like(own), torch.zeros_like(log.arm)
        if log.propensity_kind == "conditional" and log.slate is not None and log.slot is not None:
            so_far, depth = own.new_ones(int(log.slate.max()) + 1), log.slot
            for rows in depth.argsort().split(depth.bincount().tolist()):
                slates = log.slate[rows]
                above[rows] = so_far[slates]
                so_far[slates] *= own[rows]
        choices.require_on_offer(log, above > 0)  # below a mismatch, the offer is another slate's
        mass = torch.ones_like(own) if log.weight is None else log.weight / log.weight.mean()
        return cls(above * own, above, depth, mass)

    def mean_by_depth(self, values: Tensor) -> Tensor:
        """For each row, the mean of `values` over the rows that have as many factors in w."""
        depth, mass = self.depth, self.mass
        return (depth.bincount(mass * values) / depth.bincount(mass))[depth]


def _self_normalised(log: Log, target: Target, confidence: float, of_lift: bool) -> Estimate:
    log, choices = _in_whole_slates(log, *choices_of(log, target))
    weights = _Weights.of(log, Choices(*choices))
    mean = weights.mean_by_depth(weights.own)
    scale = (1 / mean).where(mean > 0, 1)
    guess = weights.mean_by_depth((scale * weights.own).where(mean > 0, 1) * log.reward)
    return _estimate(log, weights, guess, guess, confidence, scale, of_lift)


def _estimate(
    log: Log,
    weights: _Weights,
    of_target: Tensor,
    of_logged: Tensor,
    confidence: float,
    scale: Tensor | float = 1.0,
    of_lift: bool = False,
) -> Estimate:
    """The mean of g + scale·w·(reward − ĝ), or for a lift of the reward less that."""
    require_between("confidence", confidence, 0.5, 0.9999)
    _require_misses(log)
    w, mass, (least, most) = weights.own, weights.mass, log.reward_range
    guess, heaviest = float(of_target.mean()), float((scale * w * mass).max())
    terms = of_target + scale * w * (log.reward - of_logged)
    require_finite("the sum of rewards over propensities", terms.sum())
    # A row yet unseen has any reward, and any weight up to the heaviest so far.
    unseen = [(r, guess + each * (r - guess)) for r in (least, most) for each in (0, heaviest)]
    if of_lift:
        terms, unseen = terms - log.reward, [(r, term - r) for r, term in unseen]
    terms, extremes = _independent(log, terms, mass), [term for _, term in unseen]
    low, high = mean_bounds(terms.numpy(), min(extremes), max(extremes), confidence)
    if untried := _untried_share(log, w, mass, confidence):
        worst, best = _range_of_means(log)
        low, high = low + untried * (worst - guess), high + untried * (best - guess)
    effective = float((mass * w).sum() ** 2 / (mass * w).square().sum()) if w.any() else 0.0
    figures = [float(terms.mean()), low, high]
    if of_lift:
        figures, least, most = [0 - each for each in figures], least - most, most - least
    value, *ends = (min(max(each, least), most) for each in figures)
    ends = [value, *ends] if effective else [least, most]
    estimate = Estimate(value, min(ends), max(ends), effective, float((mass * w).mean()))
    if doubt := estimate.doubt(len(log)):
        warnings.warn(f"for this policy, {doubt}", LogWarning, stacklevel=3)
    if log.estimated:
        warnings.warn(ESTIMATED_PROPENSITIES, LogWarning, stacklevel=3)
    return estimate


def _untried_share(log: Log, w: Tensor, mass: Tensor, confidence: float) -> float:
    """Weights average 1, so a shortfall beyond chance is of choices that the log never made."""
    terms = _independent(log, w, mass).numpy()
    if (shortfall := 1 - float(terms.mean())) <= MISFIT_FLOOR:
        return 0.0
    most = mean_bounds(terms, 0, float(terms.max()), confidence)[1]
    return shortfall if most < 1 - MISFIT_FLOOR else 0.0


def _range_of_means(log: Log) -> tuple[float, float]:
    """What many rows may earn on average. For real rewards, one outlier does not decide it."""
    if log.binary:
        return 0.0, 1.0
    ordered, tail = log.reward.sort().values, math.ceil(TAIL * len(log))
    return float(ordered[:tail].mean()), float(ordered[-tail:].mean())


def _independent(log: Log, terms: Tensor, mass: Tensor) -> Tensor:
    """Terms of the same mean, one for each decision: the rows of a slate share their luck."""
    mean = (mass * terms).mean()
    deviations = mass * (terms - mean)
    if log.slate is None:
        return mean + deviations
    sums = log.slate.bincount(deviations)[log.slate.bincount() > 0]
    return mean + sums * len(sums) / len(terms)


def _in_whole_slates(log: Log, *by_row: Tensor) -> tuple[Log, tuple[Tensor, ...]]:
    """The log and the tensors without the slates that lack a slot, which a product needs."""
    if log.propensity_kind != "conditional" or log.slate is None or log.slot is None:
        return log, by_row
    sizes = log.slate.bincount()
    last = torch.zeros_like(sizes).scatter_reduce(0, log.slate, log.slot, "amax")
    if (kept := (sizes == last + 1)[log.slate]).all():
        return log, by_row
    cause = "lack an upper slot: log every slot, with `expired_reward` for those never rewarded"
    if not kept.any():
        raise ValueError(f"all slates of the log {cause}")
    message = f"{int((~kept).sum()):,} of {len(log):,} rows are left out, as their slates {cause}"
    warnings.warn(message, LogWarning, stacklevel=3)
    return log.where(kept), tuple(values[kept] for values in by_row)


def _checked_predictions(log: Log, predictions: Tensor) -> Tensor:
    predictions = torch.as_tensor(predictions, dtype=log.reward.dtype, device=log.reward.device)
    if list(predictions.shape) != (shape := [len(log), len(log.arms)]):
        raise ValueError(f"predictions has shape {list(predictions.shape)}, not {shape}")
    require_finite("predictions", predictions)
    return predictions


def _require_misses(log: Log) -> None:
    decisions = len(log) + log.unanswered
    if log.rows is not None and decisions > MOST_CLICKS_ALONE and (log.reward == 1).all():
        raise ValueError(
            "every reward in the log is 1, so it lacks the decisions that got no click: read it "
            "again once they have expired, or with `expired_reward=0` if it is a store"
        )

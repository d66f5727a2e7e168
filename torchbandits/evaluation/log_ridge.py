"""A ridge for each arm over a whole log, where no row's reward helps to predict itself."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from torchbandits.data.logs import Log
from torchbandits.editions import CURRENT_EDITION, FIRST_EDITION
from torchbandits.evaluation.arm_ridge import ArmRidge, errors_before_learning
from torchbandits.features.inputs.batches import first_bad_row
from torchbandits.memory import require_memory
from torchbandits.randomness import seeded_generator

# Prior variances over the noise variance, from rare clicks to nearly exact rewards. At 0 the
# features are ignored, so a map loses little by being useless.
PRIOR_VARIANCES = (0.0, 0.01, 0.1, 1.0, 10.0, 100.0)
ARM_VARIANCES = (1e-3, 10.0)  # the least and the most for the arms' own means, in the same unit
LEAST_SHARE = 0.1  # of its rate so far, the least chance that a forecast gives an outcome
FOLDS = 5
HALVINGS = 5  # of the first fold, since forecasts change most while rows are few
REFIT_GROWTH = 1.9  # of the rows, from one fit to the next
ROWS_TO_CHOOSE = 1_000  # from which a segment shows which prior variances are hopeless
NO_VARIANCE = 1e-12  # stands for 0, which has no inverse


class LogRidge:
    """Predicts rewards from `features`, `[rows, width]`, or with None from the arm alone.

    Rows are taken in an order drawn from `seed`, since a log may be sorted by arm or by reward.
    They are cut into ten segments: the first fold in growing parts, then the other folds.
    `losses`, `[rows]`, follow that order. Each is the loss of a forecast from earlier segments,
    or in the first edition from all earlier rows. Forecasts are averaged over the prior variances
    by their evidence so far. The loss is a log loss for clicks, and else a squared error.
    """

    def __init__(
        self,
        log: Log,
        features: Tensor | None = None,
        seed: int = 0,
        edition: int = CURRENT_EDITION,
    ) -> None:
        self.log, self.binary, self.row_by_row = log, log.binary, edition == FIRST_EDITION
        drawn = torch.randperm(len(log), generator=seeded_generator(seed, "order"), device="cpu")
        folds = [drawn[fold::FOLDS] for fold in range(FOLDS)]
        ends = [len(folds[0]) >> halvings for halvings in range(HALVINGS, 0, -1)]
        self.segments = [*folds[0].tensor_split(ends), *folds[1:]]
        self.order = drawn if self.row_by_row else torch.cat(self.segments)
        self.reward, self.origin = log.reward[self.order], float(log.reward.mean())
        self.design = _design(log, features, torch.float64 if self.row_by_row else torch.float32)
        self.variances = self._prior_variances()
        rows, sizes = _by_arm(log, self.segments)
        self.places = [own.split(size) for own, size in zip(rows, sizes, strict=True)]
        self.ridges = [
            ArmRidge(self.design.index_select(0, own), log.reward[own] - self.origin, size)
            for own, size in zip(rows, sizes, strict=True)
        ]
        self.losses, self.best_prior = self._learn_in_order()

    def cross_fitted(self) -> Tensor:
        """Each arm's reward in each row of the log, `[rows, arms]`, fitted without its fold."""
        rows, arms, count = len(self.log), len(self.ridges), len(self.segments)
        require_memory(f"predictions for {rows:,} rows of {arms:,} arms", 24 * rows * arms)
        predictions = self.reward.new_empty(rows, arms)
        for start, stop in pairwise([0, *range(HALVINGS + 1, count + 1)]):
            mean, thetas = self._fit(range(start, stop), self.variances[self.best_prior, None])
            held_out = torch.cat(self.segments[start:stop])
            theta = torch.cat([theta.to(self.design) for theta in thetas])
            predictions[held_out] = (
                self.design.index_select(0, held_out) @ theta.T
            ).double() + mean
        return predictions

    def _fit(self, left_out: range, variances: Tensor) -> tuple[float, list[Tensor]]:
        """The other segments' mean reward, and each arm's θ about it, `[priors, dim]`."""
        kept = [rows for segment, rows in enumerate(self.segments) if segment not in left_out]
        rewards = self.log.reward[torch.cat([self.order[:0], *kept])]
        mean = float(rewards.mean()) if len(rewards) else float(self.reward[0])
        return mean, [ridge.fit(left_out, variances, mean - self.origin) for ridge in self.ridges]

    def _learn_in_order(self) -> tuple[Tensor, int]:
        forecasts = self._row_forecasts() if self.row_by_row else self._segment_forecasts()
        forecasts = _as_chances(forecasts, self.reward) if self.binary else forecasts
        rows = torch.arange(1, len(self.reward) + 1, device=self.reward.device)
        evidence = log_evidence(self._losses(forecasts).cumsum(-1), rows, self.binary)
        weights = torch.nn.functional.pad(evidence[:, :-1], (1, 0)).softmax(0)
        return self._losses((weights * forecasts).sum(0)), int(evidence[:, -1].argmax())

    def _segment_forecasts(self) -> Tensor:
        """`[priors, rows]`. Once rows are many, only priors near the best one are fitted."""
        priors, reward = len(self.variances), self.log.reward
        forecasts = reward.new_empty(priors, len(reward))
        first, last, seen, fitted = 0, priors - 1, 0, 0
        for segment, rows in enumerate(self.segments):
            if seen >= REFIT_GROWTH * fitted:
                later, fitted = range(segment, len(self.segments)), seen
                mean, thetas = self._fit(later, self.variances[first : last + 1])
                nearest = torch.arange(priors, device=reward.device).clamp(first, last) - first
            for theta, ridge, places in zip(thetas, self.ridges, self.places, strict=True):
                forecasts[:, places[segment]] = (theta @ ridge.rows(segment).T)[
                    nearest
                ].double() + mean
            if (seen := seen + len(rows)) >= ROWS_TO_CHOOSE:
                errors = (forecasts[first : last + 1, rows] - reward[rows]).square().sum(-1)
                best = first + int(errors.argmin())
                first, last = max(best - 1, 0), min(best + 1, priors - 1)
        return forecasts[:, self.order]

    def _row_forecasts(self) -> Tensor:
        """`[priors, rows]`"""
        errors = self.reward.new_empty(len(self.variances), len(self.reward))
        surprise, arm = self.reward - _mean_so_far(self.reward), self.log.arm[self.order]
        for own in filter(len, arm.argsort(stable=True).split(self.log.pulls.tolist())):
            x = self.design[self.order[own]]
            for prior, variances in enumerate(self.variances):
                errors[prior, own] = errors_before_learning(x * variances.sqrt(), surprise[own])
        return self.reward - errors

    def _losses(self, forecasts: Tensor) -> Tensor:
        if self.binary:
            return -forecasts.where(self.reward > 0, 1 - forecasts).log()
        return (forecasts - self.reward).square()

    def _prior_variances(self) -> Tensor:
        """`[priors, dim]`. The last column of the design is that of the arm's own mean."""
        dim = self.design.shape[1]
        priors = self.reward.new_tensor(PRIOR_VARIANCES if dim > 1 else PRIOR_VARIANCES[:1])
        variances = priors.clamp_min(NO_VARIANCE)[:, None].repeat(1, dim)
        variances[:, -1] += _arm_variance(self.log)
        return variances


def log_evidence(total_loss: Tensor, rows: Tensor | int, binary: bool) -> Tensor:
    """Up to a constant. For real rewards the unknown noise level is integrated out."""
    return -total_loss if binary else -rows / 2 * total_loss.clamp_min(1e-300).log()


def unit_scale(features: Tensor, out: Tensor) -> Tensor:
    """`[rows, width]`, centred and at a mean square length of 1."""
    centred = torch.sub(features, features[:1], out=out)  # a constant column gives exact zeros
    centred -= centred.mean(0)
    length = torch.linalg.vector_norm(centred, dim=-1).double().square().mean().sqrt()
    return centred.div_(length.where(length > 0, 1))


def _design(log: Log, features: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The scaled features, and a last column of ones."""
    if features is None:
        return log.reward.new_ones(len(log), 1, dtype=dtype)
    features = torch.as_tensor(features, device=log.reward.device).detach()
    if features.ndim != 2 or len(features) != len(log):
        raise ValueError(f"features has shape {list(features.shape)}, not [{len(log)}, width]")
    features = features if features.dtype in (torch.float32, dtype) else features.double()
    if first_bad_row(features) is not None:
        raise ValueError("features holds NaN or infinity")
    rows, width = features.shape
    require_memory(f"{rows:,} rows of {width:,} features", 32 * width * (rows + min(rows, width)))
    design = features.new_empty(rows, width + 1, dtype=dtype)
    unit_scale(features, out=design[:, :-1])
    design[:, -1] = 1
    return design


def _by_arm(log: Log, segments: list[Tensor]) -> tuple[Sequence[Tensor], list[list[int]]]:
    """Each arm's rows, segment after segment, and how many lie in each segment."""
    rows, arms = torch.cat(segments), len(log.arms)
    sizes = torch.stack([log.arm[segment].bincount(minlength=arms) for segment in segments], 1)
    return rows[log.arm[rows].argsort(stable=True)].split(log.pulls.tolist()), sizes.tolist()


def _arm_variance(log: Log) -> float:
    """How much the arms' mean rewards differ, over the noise: a one-way analysis of variance."""
    pulls, centred = log.pulls, log.reward - log.reward.mean()
    means = log.arm.bincount(centred, minlength=len(pulls)) / pulls.clamp_min(1)
    pulled = int(pulls.count_nonzero())
    noise = (centred - means[log.arm]).square().sum() / max(len(log) - pulled, 1)
    between = (pulls * means.square()).sum() - (pulled - 1) * noise
    return float((between / (len(log) * noise)).nan_to_num().clamp(*ARM_VARIANCES))


def _mean_so_far(reward: Tensor) -> Tensor:
    """The mean of the earlier rows. The first row has none, and sets the origin."""
    means = reward.cumsum(0) / torch.arange(1, len(reward) + 1, device=reward.device)
    return torch.cat([reward[:1], means[:-1]])


def _as_chances(forecasts: Tensor, clicks: Tensor) -> Tensor:
    """A ridge can forecast a click rate of 0 or less, so forecasts are kept off both ends."""
    rows = torch.arange(1, len(clicks) + 1, device=clicks.device)
    rate = (clicks.cumsum(0) - clicks + 0.5) / rows
    chances = forecasts.clamp(LEAST_SHARE * rate, 1 - LEAST_SHARE * (1 - rate))
    chances[..., 0] = 0.5  # the first forecast is the origin, which is the reward itself
    return chances

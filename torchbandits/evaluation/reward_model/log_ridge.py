"""A ridge for each arm over a whole log, where no row's reward helps to predict itself."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torchbandits.data.logs import Log
from torchbandits.devices import require_memory
from torchbandits.editions import CURRENT_EDITION, FIRST_EDITION
from torchbandits.evaluation.reward_model.arm_ridge import NO_VARIANCE, ArmRidge, on_one_thread
from torchbandits.evaluation.reward_model.design import Design, Features
from torchbandits.evaluation.reward_model.map_features import with_slots
from torchbandits.evaluation.reward_model.row_by_row import errors_before_learning
from torchbandits.features.contexts import first_bad_row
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
        features: Tensor | Features | None = None,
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
        rows, ends_by_arm = _by_arm(log, self.segments)
        self.positions = rows.argsort().numpy()  # of each row of the log, in the design
        features = features if callable(features) else _given(log, features)
        dtype = np.float64 if self.row_by_row else np.float32
        with on_one_thread():
            self.design = Design(with_slots(features, log.slot), rows, dtype)
            self.variances, self.y = self._prior_variances(), log.reward[rows].numpy() - self.origin
            self.ridges = [ArmRidge(self.design, self.y, own) for own in ends_by_arm]
            self.losses, self.best_prior = self._learn_in_order()

    def cross_fitted(self) -> Tensor:
        """Each arm's reward in each row of the log, `[rows, arms]`, fitted without its fold."""
        rows, arms, count = len(self.log), len(self.ridges), len(self.segments)
        require_memory(f"predictions for {rows:,} rows of {arms:,} arms", 24 * rows * arms)
        predictions = np.empty((rows, arms))
        with on_one_thread():
            for start, stop in pairwise([0, *range(HALVINGS + 1, count + 1)]):
                mean, thetas = self._fit(range(start, stop), self.variances[self.best_prior, None])
                theta = np.concatenate(thetas).T
                for ridge in self.ridges:
                    for part, x in self.design.blocks(ridge.ends[start], ridge.ends[stop]):
                        predictions[part] = x @ theta + np.float64(mean)
        return torch.from_numpy(predictions[self.positions])

    def map_columns(self, rows: Tensor, out: np.ndarray) -> None:
        """Fill `out` with the map's features at `rows` of the log, centred and scaled there."""
        x = self.design.at(self.positions[rows.numpy()])[:, : out.shape[1]]
        x -= x[0].copy()  # a constant column gives exact zeros
        x -= x.mean(0)
        np.divide(x, (float(np.einsum("ij,ij->", x, x)) / len(x)) ** 0.5 or 1, out=out)

    def _fit(self, left_out: range, variances: Tensor) -> tuple[float, list[np.ndarray]]:
        """The other segments' mean reward, and each arm's θ about it, `[priors, dim]`."""
        kept = [rows for segment, rows in enumerate(self.segments) if segment not in left_out]
        rewards = self.log.reward[torch.cat([self.order[:0], *kept])]
        mean = float(rewards.mean()) if len(rewards) else float(self.reward[0])
        priors = variances.numpy()
        return mean, [ridge.fit(left_out, priors, mean - self.origin) for ridge in self.ridges]

    def _learn_in_order(self) -> tuple[Tensor, int]:
        forecasts = self._row_forecasts() if self.row_by_row else self._segment_forecasts()
        forecasts = _as_chances(forecasts, self.reward) if self.binary else forecasts
        rows = torch.arange(1, len(self.reward) + 1, device=self.reward.device)
        evidence = log_evidence(self._losses(forecasts).cumsum(-1), rows, self.binary)
        weights = torch.nn.functional.pad(evidence[:, :-1], (1, 0)).softmax(0)
        return self._losses((weights * forecasts).sum(0)), int(evidence[:, -1].argmax())

    def _segment_forecasts(self) -> Tensor:
        """`[priors, rows]`. Once rows are many, only priors near the best one are fitted."""
        priors, forecasts = len(self.variances), np.empty((len(self.variances), len(self.y)))
        first, last, seen, fitted = 0, priors - 1, 0, 0
        for segment, rows in enumerate(self.segments):
            if seen >= REFIT_GROWTH * fitted:
                later, fitted = range(segment, len(self.segments)), seen
                mean, thetas = self._fit(later, self.variances[first : last + 1])
                nearest = np.arange(priors).clip(first, last) - first
            for theta, ridge in zip(thetas, self.ridges, strict=True):
                for part, x in self.design.blocks(*ridge.ends[segment : segment + 2]):
                    forecasts[:, part] = (x @ theta.T).T[nearest] + np.float64(mean)
            if (seen := seen + len(rows)) >= ROWS_TO_CHOOSE:
                own = self.positions[rows.numpy()]
                errors = forecasts[first : last + 1, own] - self.origin - self.y[own]
                best = first + int(np.square(errors).sum(-1).argmin())
                first, last = max(best - 1, 0), min(best + 1, priors - 1)
        ordered = torch.from_numpy(forecasts.take(self.positions[self.order.numpy()], 1))
        unfitted = len(self.segments[0])  # no model comes before these rows
        ordered[:, :unfitted] = _mean_so_far(self.reward)[:unfitted]
        return ordered

    def _row_forecasts(self) -> Tensor:
        """`[priors, rows]`"""
        errors = self.reward.new_empty(len(self.variances), len(self.reward))
        surprise, arm = self.reward - _mean_so_far(self.reward), self.log.arm[self.order]
        for own in filter(len, arm.argsort(stable=True).split(self.log.pulls.tolist())):
            x = torch.from_numpy(self.design.at(self.positions[self.order[own].numpy()]))
            for prior, variances in enumerate(self.variances):
                errors[prior, own] = errors_before_learning(x * variances.sqrt(), surprise[own])
        return self.reward - errors

    def _losses(self, forecasts: Tensor) -> Tensor:
        if self.binary:
            return -forecasts.where(self.reward > 0, 1 - forecasts).log()
        return (forecasts - self.reward).square()

    def _prior_variances(self) -> Tensor:
        """`[priors, dim]`. The last column of the design is that of the arm's own mean."""
        dim = self.design.dim
        priors = self.reward.new_tensor(PRIOR_VARIANCES if dim > 1 else PRIOR_VARIANCES[:1])
        variances = priors.clamp_min(NO_VARIANCE)[:, None].repeat(1, dim)
        variances[:, -1] += _arm_variance(self.log)
        return variances


def log_evidence(total_loss: Tensor, rows: Tensor | int, binary: bool) -> Tensor:
    """Up to a constant. For real rewards the unknown noise level is integrated out."""
    return -total_loss if binary else -rows / 2 * total_loss.clamp_min(1e-300).log()


def _given(log: Log, features: Tensor | None) -> Features | None:
    if features is None:
        return None
    features = torch.as_tensor(features, device=log.reward.device).detach()
    if features.ndim != 2 or len(features) != len(log):
        raise ValueError(f"features has shape {list(features.shape)}, not [{len(log)}, width]")
    features = features if features.dtype == torch.float32 else features.double()
    if first_bad_row(features) is not None:
        raise ValueError("features holds NaN or infinity")
    return features.__getitem__


def _by_arm(log: Log, segments: list[Tensor]) -> tuple[Tensor, list[list[int]]]:
    """The rows by arm and then by segment, and for each arm the ends of its segments in them."""
    rows, arms, count = torch.cat(segments), len(log.arms), len(segments)
    sizes = torch.stack([log.arm[segment].bincount(minlength=arms) for segment in segments], 1)
    ends = [0, *sizes.flatten().cumsum(0).tolist()]
    own = [ends[arm * count : (arm + 1) * count + 1] for arm in range(arms)]
    return rows[log.arm[rows].argsort(stable=True)], own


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

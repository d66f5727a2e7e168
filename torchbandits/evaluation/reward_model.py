"""The model of rewards that ranks maps and makes an estimate doubly robust.

It is a ridge for each arm over a whole log, where no row's reward helps to predict itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchbandits.data.logs import Log
from torchbandits.devices import require_memory
from torchbandits.features.contexts import first_bad_row
from torchbandits.randomness import seeded_generator

Features = Callable[[Tensor], Tensor]  # rows of the log, `[count]` -> `[count, width]`

# Prior variances over the noise variance, from rare clicks to nearly exact rewards. At 0 the
# features are ignored, so a map loses little by being useless.
PRIOR_VARIANCES = (0.0, 0.01, 0.1, 1.0, 10.0, 100.0)
ARM_VARIANCES = (1e-3, 10.0)  # the least and the most for the arms' own means, in the same unit
LEAST_SHARE = 0.1  # of its rate so far, the least chance that a forecast gives an outcome
FOLDS = 5
HALVINGS = 5  # of the first fold, since forecasts change most while rows are few
REFIT_GROWTH = 1.9  # of the rows, from one fit to the next
ROWS_TO_CHOOSE = 1_000  # from which a segment shows which prior variances are hopeless
BLOCK = 1_024  # rows; the maps' intermediate results then stay in the processor's cache
MOST_HELD = 2**28  # bytes, past which the map runs again for each pass over the rows
MOST_SINGLE_ROWS = 20_000  # past this, float32 rounds XᵀX by more than the weakest prior adds
NO_VARIANCE = 1e-12  # stands for 0, which has no inverse


class LogRidge:
    """Predicts rewards from `features`, `[rows, width]`, or with None from the arm alone.

    For each arm, θ = (XᵀX + V⁻¹)⁻¹·Xᵀ(y − ȳ), where V holds the prior variances. Predictions are
    cross-fitted (Chernozhukov et al. 2018), and losses are prequential (Dawid 1984).

    Rows are taken in an order drawn from `seed`, since a log may be sorted by arm or by reward.
    They are cut into ten segments: the first fold in growing parts, then the other folds.
    `losses`, `[rows]`, follow that order. Each is the loss of a forecast from earlier segments.
    Forecasts are averaged over the prior variances by their evidence so far. The loss is a log
    loss for clicks, and else a squared error.
    """

    def __init__(self, log: Log, features: Tensor | Features | None = None, seed: int = 0) -> None:
        self.log, self.binary = log, log.binary
        drawn = torch.randperm(len(log), generator=seeded_generator(seed, "order"), device="cpu")
        folds = [drawn[fold::FOLDS] for fold in range(FOLDS)]
        ends = [len(folds[0]) >> halvings for halvings in range(HALVINGS, 0, -1)]
        self.segments = [*folds[0].tensor_split(ends), *folds[1:]]
        self.order = torch.cat(self.segments)
        self.reward, self.origin = log.reward[self.order], float(log.reward.mean())
        with _on_one_thread():
            self.design = Design(log, features if callable(features) else _given(log, features))
            self.variances, y = self._prior_variances(), log.reward.numpy() - self.origin
            by_arm = zip(*(_by_arm(log, rows) for rows in self.segments), strict=True)
            self.ridges = [ArmRidge(self.design, y, segments) for segments in by_arm]
            self.losses, self.best_prior = self._learn_in_order()

    def cross_fitted(self) -> Tensor:
        """Each arm's reward in each row of the log, `[rows, arms]`, fitted without its fold."""
        rows, arms = len(self.log), len(self.ridges)
        require_memory(f"predictions for {rows:,} rows of {arms:,} arms", 24 * rows * arms)
        predictions = np.empty((rows, arms))
        with _on_one_thread():
            for start, stop in pairwise([0, *range(HALVINGS + 1, len(self.segments) + 1)]):
                mean, theta = self._fit(start, stop, self.variances[self.best_prior, None])
                for block, x in self.design.blocks(torch.cat(self.segments[start:stop]).numpy()):
                    predictions[block] = x @ theta[:, 0].T + np.float64(mean)
        return torch.from_numpy(predictions)

    def _fit(self, start: int, stop: int, variances: np.ndarray) -> tuple[float, np.ndarray]:
        """Without those segments: the mean reward, and θ about it, `[arms, priors, dim]`."""
        kept = [*self.segments[:start], *self.segments[stop:]]
        rewards = self.log.reward[torch.cat([self.order[:0], *kept])]
        mean = float(rewards.mean()) if len(rewards) else float(self.reward[0])
        fits = [ridge.fit(start, stop, variances, mean - self.origin) for ridge in self.ridges]
        return mean, np.stack(fits)

    def _learn_in_order(self) -> tuple[Tensor, int]:
        forecasts = self._segment_forecasts()
        forecasts = _as_chances(forecasts, self.reward) if self.binary else forecasts
        rows = torch.arange(1, len(self.reward) + 1, device=self.reward.device)
        evidence = log_evidence(self._losses(forecasts).cumsum(-1), rows, self.binary)
        weights = functional.pad(evidence[:, :-1], (1, 0)).softmax(0)
        return self._losses((weights * forecasts).sum(0)), int(evidence[:, -1].argmax())

    def _segment_forecasts(self) -> Tensor:
        """`[priors, rows]`. Once rows are many, only priors near the best one are fitted."""
        priors, count = len(self.variances), len(self.segments)
        forecasts = np.empty((priors, len(self.reward)))
        first, last, seen, fitted = 0, priors - 1, 0, 0
        for segment, rows in enumerate(self.segments):
            if seen >= REFIT_GROWTH * fitted:
                mean, thetas = self._fit(segment, count, self.variances[first : last + 1])
                nearest, fitted = np.arange(priors).clip(first, last) - first, seen
            for theta, ridge in zip(thetas, self.ridges, strict=True):
                for block, x in self.design.blocks(ridge.segments[segment]):
                    forecasts[:, block] = (x @ theta.T).T[nearest] + np.float64(mean)
            if (seen := seen + len(rows)) >= ROWS_TO_CHOOSE:
                errors = forecasts[first : last + 1, rows.numpy()] - self.log.reward[rows].numpy()
                best = first + int(np.square(errors).sum(-1).argmin())
                first, last = max(best - 1, 0), min(best + 1, priors - 1)
        ordered = torch.from_numpy(forecasts.take(self.order.numpy(), 1))
        unfitted = len(self.segments[0])  # no model comes before these rows
        ordered[:, :unfitted] = _mean_so_far(self.reward)[:unfitted]
        return ordered

    def _losses(self, forecasts: Tensor) -> Tensor:
        if self.binary:
            return -forecasts.where(self.reward > 0, 1 - forecasts).log()
        return (forecasts - self.reward).square()

    def _prior_variances(self) -> np.ndarray:
        """`[priors, dim]`. The last column of the design is that of the arm's own mean."""
        priors = PRIOR_VARIANCES if self.design.dim > 1 else PRIOR_VARIANCES[:1]
        variances = np.maximum(priors, NO_VARIANCE)[:, None].repeat(self.design.dim, 1)
        variances[:, -1] += _arm_variance(self.log)
        return variances


class Design:
    """A log's `features`, centred, at a mean square length of 1, and ending in a 1, in float32.

    A column for each position in a slate joins them, so that no map is credited with its effect.
    """

    def __init__(self, log: Log, features: Features) -> None:
        self.features = features if log.slot is None else _with_slots(features, log.slot)
        blocks = np.array_split(np.arange(len(log)), range(BLOCK, len(log), BLOCK))
        self.dim = (first := self._raw(blocks[0])).shape[1] + 1
        require_memory(
            f"a map of {self.dim - 1:,} features", 32 * self.dim * min(len(log), self.dim)
        )
        fits = 4 * len(log) * self.dim <= MOST_HELD
        self.held = np.empty((len(log), self.dim), np.float32) if fits else None
        # Sums about a rough centre lose no digits, and a constant column gives exact zeros.
        self.rough, mean, square = first[0] + (first - first[0]).mean(0), np.zeros(self.dim), 0.0
        for rows in blocks:
            x = self._shifted(self._raw(rows) if rows[0] else first)
            mean, square = mean + x.sum(0) / len(log), square + float(np.vdot(x, x)) / len(log)
            if self.held is not None:
                self.held[rows] = x
        self.mean = mean.astype(np.float32)
        self.length = max(square - float(mean @ mean), 0) ** 0.5 or 1
        if self.held is not None:
            self._finish(self.held)

    def at(self, rows: np.ndarray) -> np.ndarray:
        """`[rows, dim]`"""
        return (
            self._finish(self._shifted(self._raw(rows))) if self.held is None else self.held[rows]
        )

    def blocks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(rows), BLOCK):
            yield (block := rows[start : start + BLOCK]), self.at(block)

    def _raw(self, rows: np.ndarray) -> np.ndarray:
        return self.features(torch.from_numpy(rows)).numpy()

    def _shifted(self, raw: np.ndarray) -> np.ndarray:
        x = np.zeros((len(raw), self.dim), np.float32)
        np.subtract(raw, self.rough, out=x[:, :-1])
        return x

    def _finish(self, x: np.ndarray) -> np.ndarray:
        x -= self.mean
        x /= self.length
        x[:, -1] = 1
        return x


class ArmRidge:
    """Ridge regression of `y`, with noise of variance 1, on any `segments` of one arm's rows.

    XᵀX and Xᵀy are summed once along the segments, however many fits use them. NumPy and SciPy
    take a quarter of torch's time for these many small fits.
    """

    def __init__(self, design: Design, y: np.ndarray, segments: Sequence[np.ndarray]) -> None:
        self.design, self.y, self.segments = design, y, segments
        dtype = np.float64 if sum(map(len, segments)) > MOST_SINGLE_ROWS else np.float32
        self.sums = {0: np.zeros((), dtype)}

    def fit(self, start: int, stop: int, variances: np.ndarray, mean: float) -> np.ndarray:
        """θ for y − `mean` on all segments but those from `start` to `stop`, `[priors, dim]`.

        `variances` is `[priors, dim]`, and each prior's are equal but for the last.
        """
        rows = np.concatenate([self.segments[0][:0], *self.segments[:start], *self.segments[stop:]])
        y, theta = self.y[rows] - mean, np.zeros(variances.shape, np.float32)
        theta[:, -1] = y.sum() / (len(y) + 1 / variances[:, -1])  # where features are ignored
        priors = np.flatnonzero(variances[:, 0] > NO_VARIANCE)
        if self.design.dim == 1 or not (len(y) and len(priors)):
            return theta
        if len(y) < self.design.dim:  # the same θ, from a system with a row for each of x's
            x, variances = self.design.at(rows), variances[priors].astype(np.float32)
            products = x @ x.T
            duals = [_solve(each[0] * products + (each[-1] - each[0]), 1, y) for each in variances]
            theta[priors] = np.stack(duals) @ x * variances
            return theta
        sums = self._sums(start)
        if stop < len(self.segments):
            sums = sums - self._sums(stop) + self._sums(len(self.segments))
        gram, values = sums[:-1], sums[-1] - mean * sums[-2]
        theta[priors] = [_solve(gram.copy(), 1 / each, values) for each in variances[priors]]
        return theta

    def _sums(self, end: int) -> np.ndarray:
        """XᵀX with yᵀX below it, `[dim + 1, dim]`, of the segments before `end`."""
        if end not in self.sums:
            start, dim = max(known for known in self.sums if known < end), self.design.dim
            sums = np.broadcast_to(self.sums[start], (dim + 1, dim)).copy()
            for rows, x in self.design.blocks(np.concatenate(self.segments[start:end])):
                sums[:-1] += x.T @ x
                sums[-1] += self.y[rows].astype(x.dtype) @ x
            self.sums[end] = sums
        return self.sums[end]


def log_evidence(total_loss: Tensor, rows: Tensor | int, binary: bool) -> Tensor:
    """Up to a constant. For real rewards the unknown noise level is integrated out."""
    return -total_loss if binary else -rows / 2 * total_loss.clamp_min(1e-300).log()


def _given(log: Log, features: Tensor | None) -> Features:
    features = log.reward.new_empty(len(log), 0) if features is None else features
    features = torch.as_tensor(features, device=log.reward.device).detach()
    if features.ndim != 2 or len(features) != len(log):
        raise ValueError(f"features has shape {list(features.shape)}, not [{len(log)}, width]")
    features = features if features.dtype == torch.float32 else features.double()
    if features.numel() and first_bad_row(features) is not None:
        raise ValueError("features holds NaN or infinity")
    return features.__getitem__


def _by_arm(log: Log, rows: Tensor) -> list[np.ndarray]:
    arm = log.arm[rows]
    ends = arm.bincount(minlength=len(log.arms)).cumsum(0)
    return np.split(rows[arm.argsort(stable=True)].numpy(), ends[:-1].tolist())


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


def _with_slots(features: Features, slot: Tensor) -> Features:
    positions = torch.arange(int(slot.max()) + 1, device="cpu")
    return lambda rows: torch.cat([features(rows), slot[rows, None] == positions], -1)


def _solve(matrix: np.ndarray, diagonal: Any, values: np.ndarray) -> np.ndarray:
    """(matrix + diagonal)⁻¹·values, for a symmetric `matrix`, which is overwritten."""
    np.einsum("ii->i", matrix)[:] += diagonal
    posv = _libraries()[0].get_lapack_funcs("posv", dtype=matrix.dtype)
    _, solved, failed = posv(matrix.T, values, lower=True, overwrite_a=True)
    if failed:
        raise ValueError("a map's features differ too much in size for a ridge to be fitted")
    return solved


def _on_one_thread() -> AbstractContextManager[Any]:
    """NumPy, SciPy and torch each have threads, which would spin while the others work."""
    return _libraries()[1].limit(limits=1, user_api="blas")


@cache
def _libraries() -> tuple[Any, Any]:
    """SciPy is slow to import, and the controller finds only the pools that are loaded."""
    from scipy import linalg
    from threadpoolctl import ThreadpoolController

    return linalg, ThreadpoolController()

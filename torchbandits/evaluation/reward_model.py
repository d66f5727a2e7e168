"""The model of rewards that ranks maps and makes an estimate doubly robust.

It is a ridge for each arm over a whole log, where no row's reward helps to predict itself.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
        rows, ends_by_arm = _by_arm(log, self.segments)
        self.positions = rows.argsort().numpy()  # of each row of the log, in the design
        features = features if callable(features) else _given(log, features)
        with _on_one_thread():
            self.design = Design(_with_slots(features, log.slot), rows)
            self.variances, self.y = self._prior_variances(), log.reward[rows].numpy() - self.origin
            self.ridges = [ArmRidge(self.design, self.y, own) for own in ends_by_arm]
            self.losses, self.best_prior = self._learn_in_order()

    def cross_fitted(self) -> Tensor:
        """Each arm's reward in each row of the log, `[rows, arms]`, fitted without its fold."""
        rows, arms, count = len(self.log), len(self.ridges), len(self.segments)
        require_memory(f"predictions for {rows:,} rows of {arms:,} arms", 24 * rows * arms)
        predictions = np.empty((rows, arms))
        with _on_one_thread():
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
        forecasts = self._segment_forecasts()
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


class Design:
    """The `features` at `rows`, centred, at a mean square length of 1, and ending in a 1.

    Positions count along `rows`. With no `features`, there is only the column of ones.
    """

    def __init__(self, features: Features | None, rows: Tensor) -> None:
        dtype = self.dtype = np.dtype(np.float32)
        self.features, self.rows = features or _no_features, rows
        self.held: np.ndarray | None = None
        first = self._raw(rows[:BLOCK])
        width = first.shape[1]
        require_memory(f"a map of {width:,} features", 32 * width * min(len(rows), width))
        if len(rows) * width * self.dtype.itemsize <= MOST_HELD:
            self.held = np.empty((len(rows), width + 1), dtype)
        # Sums about a rough centre lose no digits, and a constant column gives exact zeros.
        self.dim, self.rough = width + 1, first[0] + (first - first[0]).mean(0)
        total, squares = np.zeros(self.dim), 0.0
        for start in range(0, len(rows), BLOCK):
            part = slice(start, start + BLOCK)
            out = None if self.held is None else self.held[part]
            x = self._shifted(self._raw(rows[part]) if start else first, out)
            total += np.ones(len(x), dtype) @ x
            squares += float(np.vdot(x, x))
        mean = total / len(rows)
        length = max(squares / len(rows) - float(mean @ mean), 0) ** 0.5 or 1
        self.gain, self.mean = self.dtype.type(1 / length), mean.astype(dtype)
        for start in range(0, 0 if self.held is None else len(rows), BLOCK):
            self._finish(self.at(slice(start, start + BLOCK)))

    def at(self, positions: slice | np.ndarray) -> np.ndarray:
        """`[count, dim]`. For a slice it may be a view, which must not be written to."""
        if self.held is not None:
            return self.held[positions]
        if not len(rows := self.rows[positions]):
            return np.empty((0, self.dim), self.dtype)
        return self._finish(self._shifted(self._raw(rows)))

    def blocks(self, start: int, stop: int) -> Iterator[tuple[slice, np.ndarray]]:
        for first in range(start, stop, 4 * BLOCK):
            part = slice(first, min(first + 4 * BLOCK, stop))
            yield part, self.at(part)

    def _raw(self, rows: Tensor) -> np.ndarray:
        return self.features(rows).cpu().numpy()

    def _shifted(self, raw: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((len(raw), self.dim), self.dtype) if out is None else out
        np.subtract(raw, self.rough, out=out[:, :-1])
        out[:, -1] = 0
        return out

    def _finish(self, x: np.ndarray) -> np.ndarray:
        x -= self.mean
        x *= self.gain
        x[:, -1] = 1
        return x


class ArmRidge:
    """Ridge regression, with noise of variance 1, on any segments of one arm's rows.

    Segment s lies from `ends[s]` to `ends[s + 1]` in the `design` and in `y`. XᵀX and Xᵀy are
    summed once along the segments, however many fits use them. SciPy's BLAS and LAPACK, unlike
    torch's, fill one triangle and solve in place, which halves the time of many small fits.
    """

    def __init__(self, design: Design, y: np.ndarray, ends: list[int]) -> None:
        self.design, self.y, self.ends = design, y, ends
        self.dtype = np.dtype(np.float64) if ends[-1] - ends[0] > MOST_SINGLE_ROWS else design.dtype
        self.sums: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def fit(self, left_out: range, variances: np.ndarray, mean: float) -> np.ndarray:
        """θ for y − `mean` on all segments but those `left_out`, `[priors, dim]`.

        `variances` is `[priors, dim]`, and each prior's are equal but for the last.
        """
        first, last = self.ends[0], self.ends[-1]
        start, stop = self.ends[left_out.start], self.ends[left_out.stop]
        kept = slice(first, start), slice(stop, last)
        y = np.concatenate([self.y[part] for part in kept]) - mean
        theta = np.zeros(variances.shape, self.design.dtype)
        theta[:, -1] = y.sum() / (len(y) + 1 / variances[:, -1])  # where features are ignored
        priors = np.flatnonzero(variances[:, 0] > NO_VARIANCE)
        if self.design.dim == 1 or not len(y) or not len(priors):
            return theta
        if len(y) < self.design.dim:
            x = np.concatenate([self.design.at(part) for part in kept])
            theta[priors] = _from_few_rows(x, y, variances[priors].astype(x.dtype))
            return theta
        gram, moment = self._sums(start)
        if stop < last:
            (gram_all, moment_all), (gram_to, moment_to) = self._sums(last), self._sums(stop)
            later, moment = gram_all - gram_to, moment_all - moment_to + moment
            gram = np.add(later, gram, out=later)
        values = moment - mean * gram[-1]
        for prior in priors:
            is_spare = stop < last and prior == priors[-1]
            theta[prior] = _solve(
                gram if is_spare else gram.copy("F"), 1 / variances[prior], values
            )
        return theta

    def _sums(self, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The lower triangle of XᵀX, and Xᵀy, of the arm's rows before `end`."""
        if end not in self.sums:
            dim, (syrk, _) = self.design.dim, _routines(self.dtype)
            start = max((known for known in self.sums if known < end), default=self.ends[0])
            if start in self.sums:
                gram, moment = (part.copy("F") for part in self.sums[start])
            else:
                gram, moment = np.zeros((dim, dim), self.dtype, "F"), np.zeros(dim, self.dtype)
            for part, x in self.design.blocks(start, end):
                gram = syrk(1, x.T, 1, gram, lower=True, overwrite_c=True)
                moment += self.y[part].astype(self.dtype) @ x
            self.sums[end] = gram, moment
        return self.sums[end]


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


def _with_slots(features: Features | None, slot: Tensor | None) -> Features | None:
    """A column for each position joins the features, so that no map is credited with its effect."""
    if slot is None:
        return features
    positions = torch.arange(int(slot.max()) + 1, device="cpu")

    def joined(rows: Tensor) -> Tensor:
        flags = (slot[rows, None] == positions).float()
        return flags if features is None else torch.cat([features(rows).cpu(), flags], -1)

    return joined


def _no_features(rows: Tensor) -> Tensor:
    return torch.empty(len(rows), 0, device="cpu")


def _on_one_thread() -> AbstractContextManager[Any]:
    """NumPy, SciPy and torch each have threads, which would spin while the others work."""
    return _thread_pools().limit(limits=1, user_api="blas")


def _from_few_rows(x: np.ndarray, y: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The same θ from a system with a row for each of x's, and not for each of its columns."""
    products = (x @ x.T).T
    duals = [_solve(each[0] * products + (each[-1] - each[0]), 1, y) for each in variances]
    return np.stack(duals) @ x * variances


def _solve(matrix: np.ndarray, diagonal: Any, values: np.ndarray) -> np.ndarray:
    """(matrix + diagonal)⁻¹·values, by the lower triangle of `matrix`, which is overwritten."""
    np.einsum("ii->i", matrix)[:] += diagonal
    _, solved, failed = _routines(matrix.dtype)[1](matrix, values, lower=True, overwrite_a=True)
    if failed:
        raise ValueError("a map's features differ too much in size for a ridge to be fitted")
    return solved


@cache
def _routines(dtype: np.dtype) -> tuple[Any, Any]:
    from scipy.linalg import get_blas_funcs, get_lapack_funcs  # slow to import

    return get_blas_funcs("syrk", dtype=dtype), get_lapack_funcs("posv", dtype=dtype)


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    _routines(np.dtype(np.float32))  # it finds only the libraries that are loaded
    return ThreadpoolController()

"""A ridge for each arm over a whole log, where no row's reward helps to predict itself."""

import torch
from torch import Tensor

from torchbandits.checks import require_finite
from torchbandits.data.logs import Log
from torchbandits.memory import require_memory
from torchbandits.randomness import seeded_generator

# Prior variances over the noise variance, from rare clicks to nearly exact rewards. At 0 the
# features are ignored, so a map loses little by being useless.
PRIOR_VARIANCES = (0.0, 0.01, 0.1, 1.0, 10.0, 100.0)
ARM_VARIANCES = (1e-3, 10.0)  # the least and the most for the arms' own means, in the same unit
LEAST_SHARE = 0.1  # of its rate so far, the least chance that a forecast gives an outcome
FOLDS = 5
BLOCK_ROWS = 256


class LogRidge:
    """Predicts rewards from `features`, `[rows, width]`, or with None from the arm alone.

    Rows are taken in an order drawn from `seed`, since a log may be sorted by arm or by reward.
    `losses`, `[rows]`, follow that order. Each is the loss of a forecast from earlier rows only,
    averaged over the prior variances by their evidence so far: a log loss for clicks, and else a
    squared error. `prior_variance` is the best over the whole log.
    """

    def __init__(self, log: Log, features: Tensor | None = None, seed: int = 0) -> None:
        generator = seeded_generator(seed, "order")
        self.order = torch.randperm(len(log), generator=generator, device="cpu")
        self.design = _design(log, features, self.order)
        self.reward, self.binary = log.reward[self.order], log.binary
        self.rows_by_arm = log.arm[self.order].argsort(stable=True).split(log.pulls.tolist())
        self.arm_variance = _arm_variance(log)
        self.losses, self.prior_variance = self._learn_in_order()

    def cross_fitted(self) -> Tensor:
        """Each arm's reward in each row of the log, `[rows, arms]`, fitted without its fold."""
        rows, arms, reward = len(self.reward), len(self.rows_by_arm), self.reward
        require_memory(f"predictions for {rows:,} rows of {arms:,} arms", 24 * rows * arms)
        predictions = reward.new_empty(rows, arms)
        spread = self._prior_spread(self.prior_variance)
        design = self.design[:, -len(spread) :]
        for fold in range(min(FOLDS, rows)):
            others = torch.arange(rows, device=reward.device) % FOLDS != fold
            mean = reward[others].sum() / others.sum().clamp_min(1)
            theta = [
                spread * _ridge(design[own] * spread, reward[own] - mean)
                for own in (pulled[others[pulled]] for pulled in self.rows_by_arm)
            ]
            held_out = slice(fold, None, FOLDS)
            predictions[self.order[held_out]] = mean + design[held_out] @ torch.stack(theta, -1)
        return predictions

    def _learn_in_order(self) -> tuple[Tensor, float]:
        variances = PRIOR_VARIANCES if self.design.shape[1] > 1 else PRIOR_VARIANCES[:1]
        forecasts = torch.stack([self._forecasts(variance) for variance in variances])
        rows = torch.arange(1, len(self.reward) + 1, device=self.reward.device)
        evidence = log_evidence(self._losses(forecasts).cumsum(-1), rows, self.binary)
        weights = torch.nn.functional.pad(evidence[:, :-1], (1, 0)).softmax(0)
        return self._losses((weights * forecasts).sum(0)), variances[int(evidence[:, -1].argmax())]

    def _forecasts(self, variance: float) -> Tensor:
        spread, errors = self._prior_spread(variance), torch.empty_like(self.reward)
        design, surprise = self.design[:, -len(spread) :], self.reward - _mean_so_far(self.reward)
        for own in filter(len, self.rows_by_arm):
            errors[own] = errors_before_learning(design[own] * spread, surprise[own])
        forecasts = self.reward - errors
        return _as_chances(forecasts, self.reward) if self.binary else forecasts

    def _losses(self, forecasts: Tensor) -> Tensor:
        if self.binary:
            return -forecasts.where(self.reward > 0, 1 - forecasts).log()
        return (forecasts - self.reward).square()

    def _prior_spread(self, variance: float) -> Tensor:
        """The prior's standard deviations for the design's last columns; the others have none."""
        spread = self.design.new_full([self.design.shape[1] if variance else 1], variance)
        spread[-1] += self.arm_variance
        return spread.sqrt()


def log_evidence(total_loss: Tensor, rows: Tensor | int, binary: bool) -> Tensor:
    """Up to a constant. For real rewards the unknown noise level is integrated out."""
    return -total_loss if binary else -rows / 2 * total_loss.clamp_min(1e-300).log()


def errors_before_learning(x: Tensor, y: Tensor) -> Tensor:
    """What `Ridge` (prior and noise variance 1) would err by, fed `[rows, dim]` row by row.

    A block's rewards have the predictive covariance XΣXᵀ + I = LLᵀ, and the errors of predicting
    each from those before it are diag(L)·L⁻¹(y − Xθ). So the work is a few large products.
    """
    precision, moment = None, x.new_zeros(x.shape[1])
    errors: list[Tensor] = []
    size = max(BLOCK_ROWS, x.shape[1])
    for start in range(0, len(x), size):
        block, rewards = x[start : start + size], y[start : start + size]
        whitened = torch.cat([block.T, moment[:, None]], 1)
        if precision is not None:
            whitened = _solve_lower(torch.linalg.cholesky(precision), whitened)
        inputs, theta = whitened[:, :-1].T, whitened[:, -1]
        root = torch.linalg.cholesky(_plus_identity(inputs @ inputs.T))
        errors.append(
            root.diagonal() * _solve_lower(root, (rewards - inputs @ theta)[:, None])[:, 0]
        )
        if start + size < len(x):
            gram = block.T @ block
            precision = _plus_identity(gram) if precision is None else precision.add_(gram)
            moment += block.T @ rewards
    return torch.cat(errors)


def unit_scale(features: Tensor) -> Tensor:
    """`[rows, width]`, centred and at a mean square length of 1, in float64."""
    features = features.double()
    centred = features - features[:1]  # a constant column then gives exact zeros
    centred -= centred.mean(0)
    length = centred.norm() / len(centred) ** 0.5
    return centred.div_(length.where(length > 0, 1))


def _design(log: Log, features: Tensor | None, order: Tensor) -> Tensor:
    """The scaled features, and a last column of ones."""
    ones = log.reward.new_ones(len(log), 1)
    if features is None:
        return ones
    features = torch.as_tensor(features, device=ones.device).detach()
    if features.ndim != 2 or len(features) != len(log):
        raise ValueError(f"features has shape {list(features.shape)}, not [{len(log)}, width]")
    require_finite("features", features)
    rows, width = features.shape
    block = min(rows, max(BLOCK_ROWS, width))
    require_memory(f"{rows:,} rows of {width:,} features", 32 * width * (rows + block))
    return torch.cat([unit_scale(features[order]), ones], 1)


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
    chances[0] = 0.5  # the first forecast is the origin, which is the reward itself
    return chances


def _ridge(x: Tensor, y: Tensor) -> Tensor:
    """argmin ‖y − xθ‖² + ‖θ‖², solved in the rows or the columns, whichever are fewer."""
    if len(x) < x.shape[1]:
        return x.T @ torch.linalg.solve(_plus_identity(x @ x.T), y)
    return torch.linalg.solve(_plus_identity(x.T @ x), x.T @ y)


def _plus_identity(matrix: Tensor) -> Tensor:
    matrix.diagonal().add_(1)
    return matrix


def _solve_lower(root: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(root, values, upper=False)

"""A ridge for each arm over a whole log, where no row's reward helps to predict itself."""

import torch
from torch import Tensor

from torchbandits.checks import require_finite
from torchbandits.data.logs import Log
from torchbandits.memory import require_memory

# Prior variances over the noise variance, from rare clicks to nearly exact rewards. At 0 the
# features are ignored, so a map loses little by being useless.
PRIOR_VARIANCES = (0.0, 0.01, 0.3, 10.0, 300.0)
INTERCEPT_VARIANCE = 1.0
LEAST_SHARE = 0.1  # of its rate so far, the least chance that a forecast gives an outcome
FOLDS = 5
BLOCK_ROWS = 256


class RewardModel:
    """Predicts rewards from `features`, `[rows, width]`, or with None from the arm alone.

    `losses`, `[rows]`, are those of predictions made from earlier rows only, each under the prior
    variance that had predicted best so far: log losses for clicks, and else squared errors.
    `prior_variance` is the best over the whole log.
    """

    def __init__(self, log: Log, features: Tensor | None = None) -> None:
        self.log = log
        self.design = _design(log, features)
        self.rows_by_arm = log.arm.argsort(stable=True).split(log.pulls.tolist())
        self.losses, self.prior_variance = self._learn_in_order()

    def cross_fitted(self) -> Tensor:
        """Each arm's reward in each row, `[rows, arms]`, fitted without the row's fold."""
        rows, arms, reward = len(self.log), len(self.log.arms), self.log.reward
        require_memory(f"predictions for {rows:,} rows of {arms:,} arms", 16 * rows * arms)
        predictions = reward.new_empty(rows, arms)
        spread = self._prior_spread(self.prior_variance)
        for fold in range(min(FOLDS, rows)):
            others = torch.arange(rows, device=reward.device) % FOLDS != fold
            mean = reward[others].sum() / others.sum().clamp_min(1)
            theta = [
                spread * _ridge(self.design[own] * spread, reward[own] - mean)
                for own in (pulled[others[pulled]] for pulled in self.rows_by_arm)
            ]
            predictions[fold::FOLDS] = mean + self.design[fold::FOLDS] @ torch.stack(theta, -1)
        return predictions

    def _learn_in_order(self) -> tuple[Tensor, float]:
        reward = self.log.reward
        surprise = reward - _mean_so_far(reward)
        variances = PRIOR_VARIANCES if self.design.shape[1] > 1 else PRIOR_VARIANCES[:1]
        errors = reward.new_empty(len(variances), len(reward))
        for own in filter(len, self.rows_by_arm):
            x, y = self.design[own], surprise[own]
            for row, variance in zip(errors, variances, strict=True):
                spread = self._prior_spread(variance)
                row[own] = errors_before_learning((x * spread)[:, spread > 0], y)
        losses = _log_losses(reward - errors, reward) if self.log.binary else errors.square()
        totals = losses.cumsum(-1)
        leader = torch.nn.functional.pad(totals[:, :-1], (1, 0)).argmin(0, keepdim=True)
        return losses.gather(0, leader)[0], variances[int(totals[:, -1].argmin())]

    def _prior_spread(self, variance: float) -> Tensor:
        """The prior's standard deviation for each column of the design."""
        spread = self.design.new_full(self.design.shape[1:], variance**0.5)
        spread[-1] = INTERCEPT_VARIANCE**0.5
        return spread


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


def _design(log: Log, features: Tensor | None) -> Tensor:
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
    return torch.cat([unit_scale(features), ones], 1)


def _mean_so_far(reward: Tensor) -> Tensor:
    """The mean of the earlier rows. The first row has none, and sets the origin."""
    means = reward.cumsum(0) / torch.arange(1, len(reward) + 1, device=reward.device)
    return torch.cat([reward[:1], means[:-1]])


def _log_losses(forecasts: Tensor, clicks: Tensor) -> Tensor:
    """A ridge can forecast a click rate of 0 or less, so forecasts are kept off both ends."""
    rows = torch.arange(1, len(clicks) + 1, device=clicks.device)
    rate = (clicks.cumsum(0) - clicks + 0.5) / rows
    chances = forecasts.clamp(LEAST_SHARE * rate, 1 - LEAST_SHARE * (1 - rate))
    chances[:, 0] = 0.5  # the first forecast is the origin, which is the reward itself
    return -chances.where(clicks > 0, 1 - chances).log()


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

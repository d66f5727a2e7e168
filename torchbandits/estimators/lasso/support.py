"""A ridge fit on the maps that the lasso selects, which undoes the lasso's shrinkage."""

import torch
from torch import Tensor

from torchbandits.checks import require_positive
from torchbandits.estimators.lasso.online import OnlineGroupLasso
from torchbandits.estimators.lasso.systems import second_moments
from torchbandits.estimators.mle import LogisticLoss


def fit_on_support(lasso: OnlineGroupLasso, ridge: float) -> Tensor:
    """Minimise the summed loss plus `ridge`·‖θ‖²/2 over the maps of the last fit's support.

    The loss is the lasso's own, on the rows of that fit. The result is shaped like `lasso.coef`.
    """
    require_positive("ridge", ridge)
    # A column that m selected maps share acts as one column times √m.
    gains = (lasso.groups.spread((lasso.norms > 0).double()) / ridge).sqrt_()
    if not gains.any():
        return torch.zeros_like(lasso.coef)
    if lasso.from_moments:
        both = torch.nn.functional.pad(gains, (0, 1), value=1)
        moments = lasso.fitted_moments() * both.unsqueeze(1) * both.unsqueeze(2)
        return (gains * _least_squares(moments)).to(lasso.coef.dtype)
    gains, picked = gains.topk(int(gains.count_nonzero(-1).max()))
    coef = torch.zeros_like(lasso.coef)
    rows, rewards = lasso.past_columns[:, : lasso.fitted], lasso.past_rewards[:, : lasso.fitted]
    if lasso.arms is None:
        x = rows.take_along_dim(picked.unsqueeze(1), 2) * gains.unsqueeze(1)
        return coef.scatter_(1, picked, (gains * _fit(x, rewards, lasso.loss)).to(coef.dtype))
    for run, played in enumerate(lasso.past_arms[:, : lasso.fitted]):
        for arm in played.unique().tolist():
            x = rows[run, played == arm][None, :, picked[run]] * gains[run]
            found = _fit(x, rewards[run, played == arm][None], lasso.loss)[0]
            coef[run, arm, picked[run]] = (gains[run] * found).to(coef.dtype)
    return coef


def _fit(x: Tensor, rewards: Tensor, loss: str) -> Tensor:
    """With a ridge of 1: `[batch, n, columns]` in float64 -> `[batch, columns]`."""
    if x.shape[2] > x.shape[1]:  # the solution lies in the span of the rows
        basis, coordinates = torch.linalg.qr(x.mT)
        return (basis @ _fit(coordinates.mT, rewards, loss).unsqueeze(2)).squeeze(2)
    if loss == "squared":
        return _least_squares(second_moments(x, rewards))
    zero, clicks = torch.zeros_like(x[:, 0]), rewards.double()
    penalised = LogisticLoss(x, clicks, torch.ones_like(clicks), torch.diag_embed(zero + 1), zero)
    return penalised.minimise(zero).point[:, 0]


def _least_squares(moments: Tensor) -> Tensor:
    """Overwrites `moments`, which is [X y]ᵀ[X y]."""
    gram = moments[:, :-1, :-1]
    gram.diagonal(dim1=1, dim2=2).add_(1)
    return torch.linalg.solve(gram, moments[:, :-1, -1])

"""Scoring and learning of Gaussian processes in torch. This defines what the kernels compute.

A process is linear in a basis k(x): its mean is α·k. With a dictionary, k holds the covariances
of x with the dictionary's rows, and the variance is p·(k(x, x) − ‖Rk‖² + ‖Fk‖²). R whitens the
dictionary, F starts as R and shrinks with each reward, and p is the prior variance in units of the
noise's. A row that does not enter the dictionary is projected onto it, as in Csató and Opper
(2002). Without a dictionary, k is 1 and then x, and the process is ridge regression.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn import functional

from torchbandits.kernels.constants import FREE_SHARE, LAPLACE, LINEAR, NUGGET, SURPRISE_SHARE


class State(NamedTuple):
    """There is a group for each arm, or one for all. `size` is the budget, or 1 + width."""

    columns: Tensor  # where each map's features lie, `[models, width]`
    offsets: Tensor  # θ₀, `[models or 0, groups, width]`
    scales: Tensor  # of the features, `[runs, models, width]`
    rows: Tensor  # the dictionaries, `[runs, models, groups, budget or 0, width]`
    sizes: Tensor  # the rows in use, `[runs, models, groups]`
    whitener: Tensor  # R, `[runs, models, groups, budget or 0, budget or 0]`
    factor: Tensor  # F, `[runs, models, groups, priors, size, size]`
    coefficients: Tensor  # α, `[runs, models, groups, priors, size]`
    priors: Tensor  # p, `[priors]`


class Form(NamedTuple):
    shape: int
    rate: float
    constant: float
    per_arm: bool


def predict(state: State, form: Form, columns: Tensor) -> tuple[Tensor, Tensor]:
    """`[runs or 1, arms or 1, columns]` -> means and spreads, `[runs, models, arms, priors]`."""
    x = columns[:, :, state.columns].transpose(1, 2)
    basis, own = _basis(form, state.rows, state.sizes, x * state.scales.unsqueeze(2))
    means = vecdot(state.coefficients, basis.unsqueeze(-2))
    if len(state.offsets):
        means = means + vecdot(state.offsets, x).unsqueeze(-1)
    variances = _squares(state.factor, basis)
    if state.rows.shape[-2]:
        explained = _squares(state.whitener.unsqueeze(-3), basis)
        variances = variances + (own.unsqueeze(-1) - explained).clamp_min(0)
    return means, (state.priors.to(variances) * variances).sqrt()


def learn(state: State, form: Form, columns: Tensor, lesson: Tensor) -> tuple[Tensor, Tensor]:
    """`lesson` is `[3, runs]`: the arms, or -1 for none, the targets, and the noise's deviations.

    Returns the means before, and the rewards' variances, both `[runs, models, priors]`.
    """
    runs, arm = torch.arange(lesson.shape[1], device=lesson.device), lesson[0].long()
    active, arm = (arm >= 0)[:, None], arm.clamp_min(0)
    at = runs, slice(None), arm * form.per_arm
    played = columns.expand(len(runs), -1, -1)[runs, arm.clamp_max(columns.shape[1] - 1)]
    x = played[:, state.columns]
    basis, own = _basis(form, state.rows[at], state.sizes[at], x * state.scales)
    means = vecdot(state.coefficients[at], basis.unsqueeze(-2))
    if len(state.offsets):
        means = means + vecdot(state.offsets[:, at[2]].transpose(0, 1), x).unsqueeze(-1)
    errors = lesson[1, :, None, None] - means
    noise = 1 / state.priors.to(x).expand_as(means)
    if budget := state.rows.shape[-2]:
        sizes = state.sizes[at]
        needed = (sizes.double() / budget - FREE_SHARE) * lesson[2, :, None]
        may_enter = active & (sizes < budget) & (needed <= SURPRISE_SHARE * errors[..., -1].abs())
        basis, residual = _extend(state, at, x * state.scales, basis, own, may_enter)
        noise = noise + residual.unsqueeze(-1)
    factor, gain, variances = _shrunk(state.factor[at], basis * active[..., None], noise)
    state.factor[at] = factor
    state.coefficients[at] += (errors / variances).to(gain).unsqueeze(-1) * gain
    return means, variances * state.priors.to(variances)


def _basis(form: Form, rows: Tensor, sizes: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """k(x), `[..., size]`, and k(x, x), `[...]`."""
    own = x.new_ones(x.shape[:-1])
    if not rows.shape[-2]:
        return functional.pad(x, (1, 0), value=1.0), own
    if form.shape == LINEAR:
        basis, own = vecdot(rows, x.unsqueeze(-2)), vecdot(x, x)
    else:
        gaps = rows - x.unsqueeze(-2)
        distances = gaps.abs().sum(-1) if form.shape == LAPLACE else vecdot(gaps, gaps)
        basis = (-form.rate * distances).exp()
    used = torch.arange(rows.shape[-2], device=x.device) < sizes.unsqueeze(-1)
    return (basis + form.constant) * used, own + form.constant


def _squares(triangles: Tensor, basis: Tensor) -> Tensor:
    """‖Tk‖², `[runs, models, arms, priors]`. One group may serve all arms, and one k all groups."""
    return torch.einsum("rmapij,rmaj->rmapi", triangles, basis).square().sum(-1)


def _extend(
    state: State, at: tuple, x: Tensor, basis: Tensor, own: Tensor, may_enter: Tensor
) -> tuple[Tensor, Tensor]:
    """Add x to the dictionaries that lack it. Returns k(x) and the variance that they miss."""
    whitener, sizes = state.whitener[at], state.sizes[at]
    whitened = vecdot(whitener, basis.unsqueeze(-2))
    residual = (own - vecdot(whitened, whitened)).clamp_min(0)
    enters = may_enter & (residual > NUGGET)
    slot = (torch.arange(basis.shape[-1], device=x.device) == sizes[..., None]) & enters[..., None]
    row = slot.to(x) - (whitened.unsqueeze(-2) @ whitener).squeeze(-2)
    added = slot[..., None] * (row * (residual + NUGGET).rsqrt()[..., None]).unsqueeze(-2)
    state.whitener[at] = whitener + added
    state.factor[at] += added.unsqueeze(-3)
    state.rows[at] += slot[..., None] * x.unsqueeze(-2)
    state.sizes[at] = sizes + enters
    missed = (residual * NUGGET / (residual + NUGGET)).where(enters, residual)
    return basis + slot * own[..., None], missed


def _shrunk(factor: Tensor, basis: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Carlson's (1973) update, which keeps F triangular: the new F, FᵀFk and noise + ‖Fk‖²."""
    along = vecdot(factor, basis[..., None, None, :])
    variances = torch.cat([noise.unsqueeze(-1), along.square()], -1).cumsum(-1)
    before, after = variances[..., :-1], variances[..., 1:]
    gains = functional.pad(along.unsqueeze(-1) * factor, (0, 0, 1, 0)).cumsum(-2)
    shrunk = factor - (along / before).unsqueeze(-1) * gains[..., :-1, :]
    return shrunk * (before / after).sqrt().unsqueeze(-1), gains[..., -1, :], after[..., -1]

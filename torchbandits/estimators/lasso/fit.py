"""The group lasso as one function call."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbandits.checks import require_finite
from torchbandits.estimators.lasso.design import Design
from torchbandits.estimators.lasso.solve import (
    MAX_STEPS,
    check_options,
    gap_unit,
    relative_gap,
    solve,
    thresholds_for,
)
from torchbandits.estimators.lasso.task import Goal, Groups, fixed_eta


class LassoFit(NamedTuple):
    """The coefficients that `group_lasso` found, and how near they are to the optimum."""

    coef: Tensor  # `[..., models, dim]`
    gap: Tensor  # the duality gap over the loss of θ = 0, `[...]`

    @property
    def norms(self) -> Tensor:
        """‖θ_j‖, `[..., models]`."""
        return torch.linalg.vector_norm(self.coef, dim=-1)


def group_lasso(
    features: Tensor,
    targets: Tensor,
    penalty: float | Tensor,
    *,
    weights: Tensor | None = None,
    start: LassoFit | Tensor | None = None,
    tol: float = 1e-6,
    loss: str = "squared",
    max_steps: int = MAX_STEPS,
) -> LassoFit:
    """Minimise (1/2n)‖y − Φθ‖² + α·Σ_j w_j‖θ_j‖, or the mean logistic loss with that penalty.

    `features` is `[..., n, models, dim]` and `targets` is `[..., n]`; leading axes are separate
    problems. `penalty` is α, a number or `[...]`. `weights` is `[models]` or `[..., models]`, and
    a weight of 0 leaves its group unpenalised. `start` is an earlier fit or its `coef`. The
    result has the dtype of `features`, and carries no gradient.
    """
    check_options(loss, tol, max_steps)
    _check_data(features, targets, loss)
    *batch, rows, models, dim = features.shape
    like = features.new_empty(*batch, models, dtype=torch.float64)
    thresholds = thresholds_for(penalty, weights, rows, like).reshape(-1, models)
    groups = Groups.in_order(models, dim, features.device)
    design = Design(features.detach().reshape(-1, rows, models * dim), groups)
    begin = design.zero()
    if start is not None:
        coef = _checked_start(start, (*batch, models, dim)).to(like).reshape(-1, models * dim)
        begin = begin._replace(coef=coef, norms=groups.lengths(coef))
    with torch.inference_mode():
        flat = targets.detach().reshape(-1, rows).to(like)
        unit, fixed = gap_unit(flat, loss), None
        if weights is not None and (thresholds == 0).any():
            energies = groups.lengths(torch.linalg.vector_norm(design.columns, dim=1)).square()
            fixed = fixed_eta(thresholds, energies.double())
        end = solve(design, flat, Goal(thresholds, tol * unit, max_steps, fixed), begin, loss)
    if not end.gap.isfinite().all():  # checked only now, which saves a pass over the data
        require_finite("features", features)
    gap = relative_gap(end.gap, unit, tol).to(features.dtype).view(batch)
    return LassoFit(end.coef.to(features.dtype, copy=True).view(*batch, models, dim), gap)


def check_features(features: Tensor) -> None:
    """All but the values, which would take a pass over the data."""
    if not isinstance(features, Tensor):
        raise ValueError("features must be a tensor; convert with torch.as_tensor")
    if features.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"features must be float32 or float64, not {features.dtype}")
    if features.ndim < 3 or features.numel() == 0:
        shape = list(features.shape)
        raise ValueError(f"features must be [..., n, models, dim] and not empty, but is {shape}")


def _check_data(features: Tensor, targets: Tensor, loss: str) -> None:
    check_features(features)
    if not (isinstance(targets, Tensor) and targets.device == features.device):
        raise ValueError(f"targets must be a tensor on the device of features, {features.device}")
    if targets.shape != features.shape[:-2]:
        raise ValueError(
            f"targets has shape {list(targets.shape)}, not {list(features.shape[:-2])}"
        )
    require_finite("targets", targets)
    if loss == "logistic" and ((targets < 0) | (targets > 1)).any():
        raise ValueError('targets must lie from 0 to 1 with loss="logistic"')


def _checked_start(start: LassoFit | Tensor, shape: tuple[int, ...]) -> Tensor:
    coef = start.coef if isinstance(start, LassoFit) else start
    if not isinstance(coef, Tensor):
        raise ValueError("start must be an earlier fit, or a tensor")
    if coef.shape != shape:
        raise ValueError(f"start has shape {list(coef.shape)}, not {list(shape)}")
    require_finite("start", coef)
    return coef.detach()

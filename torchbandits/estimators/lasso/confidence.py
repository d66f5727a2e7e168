"""The anytime confidence sequence of the group lasso (Kassraie et al., 2023, Theorem 3).

Let one map be true, the noise σ-sub-Gaussian, and each map's features no longer than 1. If α_t is
at least `theorem_penalty`, then with probability 1 − δ, at all t: ‖θ̂_t − θ‖ ≤ 4√10·α_t/κ².
"""

import math

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_count, require_positive
from torchbandits.estimators.lasso.eigenvalue import bracket
from torchbandits.estimators.lasso.online import OnlineGroupLasso

RADIUS_FACTOR = 4 * math.sqrt(10)
MOST_COLUMNS = 256  # κ costs their cube for each run
SLACK = 1 + 1e-5  # for the rounding of float32 inputs in the theorem's conditions
FIGURES = ("kappa_bound", "kappa_estimate", "radius_bound", "radius_estimate")


def theorem_penalty(rounds: int, noise: float, models: int, dim: int, delta: float) -> float:
    """The least α at which the confidence sequence holds after `rounds` rows."""
    for name, count in (("rounds", rounds), ("models", models), ("dim", dim)):
        require_count(name, count)
    require_positive("noise", noise)
    require_between("delta", delta, 1e-12, 0.999)
    z = math.log(2 * models / delta) + math.log(max(math.log(dim), 1))
    return 2 * noise * math.sqrt((1 + (12 * z + 5 * math.sqrt(dim * z)) / math.sqrt(2)) / rounds)


def confidence_figures(
    lasso: OnlineGroupLasso, noise: float, delta: float = 0.1
) -> dict[str, Tensor]:
    """`FIGURES` for the last fit, each `[runs]`.

    `radius_bound` is the theorem's radius at a lower bound on κ, and is infinite where the fit does
    not meet the theorem's conditions. `radius_estimate` promises nothing. The result is empty for
    the logistic loss and the per-arm form, which the theorem does not cover, and for separate maps
    of more than `MOST_COLUMNS` columns together.
    """
    layout = lasso.layout
    least_penalty = theorem_penalty(max(lasso.fitted, 1), noise, layout.models, layout.width, delta)
    if lasso.loss != "squared" or lasso.arms is not None:
        return {}
    shared = layout.shares_columns  # then θ is not identified, and κ is 0
    if not shared and layout.index.numel() > MOST_COLUMNS:
        return {}
    if shared or lasso.fitted == 0:
        values = [torch.full_like(lasso.gap, value) for value in (0, 0, math.inf, math.inf)]
    else:
        values = [value.to(lasso.gap.dtype) for value in _figures(lasso, least_penalty)]
    return dict(zip(FIGURES, values, strict=True))


def _figures(lasso: OnlineGroupLasso, least_penalty: float) -> tuple[Tensor, ...]:
    moments, index = lasso.fitted_moments() / lasso.fitted, lasso.groups.index.flatten()
    gram = moments[:, index][:, :, index]
    diagonal = gram.diagonal(dim1=1, dim2=2)
    longest = diagonal.unflatten(1, lasso.groups.index.shape).sum(2).amax(1)
    padding = (lasso.layout.index < 0).flatten().to(gram.device)
    diagonal.add_(2 * longest.unsqueeze(1) * padding)  # never the weakest direction
    kappa, least_eigenvalue = bracket(gram, lasso.layout.models)
    lowest, penalty = (lasso.thresholds / lasso.fitted).aminmax(dim=1)
    holds = (lowest == penalty) & (penalty * SLACK >= least_penalty) & (longest <= SLACK)
    # The theorem is about the exact solution, and the gap bounds the distance from that.
    unsolved = (lasso.gap * moments[:, -1, -1] / least_eigenvalue).sqrt()
    bound = RADIUS_FACTOR * penalty / kappa.bound.square() + unsolved
    estimate = RADIUS_FACTOR * penalty.clamp_min(least_penalty) / kappa.estimate.square()
    return *kappa, bound.where(holds & (kappa.bound > 0), torch.inf), estimate

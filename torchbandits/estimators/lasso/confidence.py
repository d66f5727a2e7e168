"""The anytime confidence sequence of the group lasso (Kassraie et al., 2023, Theorem 3).

Let one map be true, the noise σ-sub-Gaussian, and each map's features no longer than 1. If α_t is
at least `theorem_penalty`, then with probability 1 − δ, at all t: ‖θ̂_t − θ‖ ≤ 4√10·α_t/κ².

κ is the least ‖Φb‖/(√n‖b_J‖) over sets J of two groups and the cone Σ_{j∉J}‖b_j‖ ≤ 3Σ_{j∈J}‖b_j‖.
That problem is not convex, so κ is bracketed: dropping the cone can only lower the least value,
and any point of the cone can only be above it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchbandits.checks import require_between, require_count, require_finite, require_positive
from torchbandits.estimators.lasso.fit import check_features
from torchbandits.estimators.lasso.online import OnlineGroupLasso

RADIUS_FACTOR = 4 * math.sqrt(10)
MOST_COLUMNS = 256  # κ costs their cube for each run
SLACK = 1 + 1e-5  # for the rounding of float32 inputs in the theorem's conditions
FIGURES = ("kappa_bound", "kappa_estimate", "radius_bound", "radius_estimate")
CONE = 3
SEARCH_STEPS = 30
ROUNDING = 1e-12  # eigenvalues are trusted to this share of the largest
TINY = 1e-100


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


class RestrictedEigenvalue(NamedTuple):
    """`bound` ≤ κ ≤ `estimate`. Both are `[...]`, in float64."""

    bound: Tensor  # 0 while the columns are linearly dependent
    estimate: Tensor  # the least value that a local search found


def restricted_eigenvalue(features: Tensor) -> RestrictedEigenvalue:
    """κ of `features`, `[..., n, models, dim]`, at a cost of O((models·dim)³)."""
    check_features(features)
    require_finite("features", features)
    *batch, rows, models, dim = features.shape
    columns = features.detach().reshape(-1, rows, models * dim).double()
    kappa, _ = bracket(columns.mT @ columns / rows, models)
    return RestrictedEigenvalue(kappa.bound.view(batch), kappa.estimate.view(batch))


def bracket(gram: Tensor, models: int) -> tuple[RestrictedEigenvalue, Tensor]:
    """κ and the least eigenvalue, from ΦᵀΦ/n, `[batch, models·dim, models·dim]`."""
    values, vectors = torch.linalg.eigh(gram)
    largest = values[:, -1:].clamp_min(TINY)
    values = values / largest - ROUNDING
    least = values[:, 0].clamp_min(0)
    inverse = (vectors / values.where(values > 0, ROUNDING).unsqueeze(1)) @ vectors.mT
    peak, inside = _worst_pair(inverse, models)
    bound = peak.reciprocal().maximum(least).where(least > 0, 0)
    found = _search(gram / largest.unsqueeze(2), _least_off_the_cone(inverse, inside), inside)
    estimate = found.where(found > ROUNDING, 0).maximum(bound)
    unit = largest.squeeze(1)
    return RestrictedEigenvalue((bound * unit).sqrt(), (estimate * unit).sqrt()), least * unit


def _worst_pair(inverse: Tensor, models: int) -> tuple[Tensor, Tensor]:
    """A bound on the largest eigenvalue of any (G⁻¹)_JJ, and the J behind it, `[batch, models]`.

    Without the cone, the least bᵀGb/‖b_J‖² is one over that eigenvalue. Each is at most the
    largest eigenvalue of the 2 × 2 matrix of its blocks' norms.
    """
    blocks = inverse.unflatten(2, (models, -1)).unflatten(1, (models, -1))
    own = torch.linalg.eigvalsh(blocks.diagonal(dim1=1, dim2=3).movedim(3, 1))[..., -1:]
    across = vector_norm(blocks, dim=(2, 4))
    peaks = (own + own.mT) / 2 + across.hypot((own - own.mT) / 2)
    peaks.diagonal(dim1=1, dim2=2).copy_(own.squeeze(2) * (models == 1))  # else J is a true pair
    peak, pair = peaks.flatten(1).max(1)
    group, pair = torch.arange(models, device=pair.device), pair.unsqueeze(1)
    return peak, (group == pair // models) | (group == pair % models)


def _least_off_the_cone(inverse: Tensor, inside: Tensor) -> Tensor:
    """The b with the least bᵀGb/‖b_J‖², `[batch, models, dim]`."""
    batch, models = inside.shape
    dim = inverse.shape[1] // models
    positions = inside.repeat_interleave(dim, 1).to(inverse.dtype)
    positions = positions.topk(min(2, models) * dim).indices
    strip = inverse.take_along_dim(positions.unsqueeze(1), 2)
    block = strip.take_along_dim(positions.unsqueeze(2), 1)
    return (strip @ torch.linalg.eigh(block).eigenvectors[..., -1:]).view(batch, models, dim)


def _search(gram: Tensor, start: Tensor, inside: Tensor) -> Tensor:
    """The least bᵀGb that accelerated projected gradient steps meet, for ‖G‖ = 1."""
    point = ahead = _into_cone(start, inside)
    best = _form(gram, point)
    for step in range(SEARCH_STEPS):
        moved = ahead - (ahead.flatten(1).unsqueeze(1) @ gram).view_as(ahead) / 2
        moved = _into_cone(moved, inside)
        point, ahead = moved, moved.lerp(point, -step / (step + 3))
        best = best.fmin(_form(gram, point))
    return best


def _form(gram: Tensor, point: Tensor) -> Tensor:
    row = point.flatten(1).unsqueeze(1)
    return (row @ gram @ row.mT).flatten()


def _into_cone(point: Tensor, inside: Tensor) -> Tensor:
    """Scale to ‖b_J‖ = 1, then shrink the other groups' norms by the least that fits the cone."""
    norms = vector_norm(point, dim=2)
    scale = vector_norm(norms * inside, dim=1, keepdim=True)
    norms = norms / scale
    budget = CONE * (norms * inside).sum(1, keepdim=True)
    totals = (norms * ~inside).sort(descending=True).values.cumsum(1)
    cut = ((totals - budget) / torch.ones_like(totals).cumsum(1)).amax(1, keepdim=True)
    kept = (1 - cut.clamp_min(0) / norms.clamp_min(TINY)).clamp_min(0).masked_fill(inside, 1)
    return point * (kept / scale).unsqueeze(2)

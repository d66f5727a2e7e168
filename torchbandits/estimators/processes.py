"""Gaussian processes that learn online, at a cost that a budget of rows bounds.

A process is linear in a basis k(x): its mean is α·k. With a dictionary, k holds the covariances
of x with the dictionary's rows, and the variance is p·(k(x, x) − ‖Rk‖² + ‖Fk‖²). R whitens the
dictionary, F starts as R and shrinks with each reward, and p is the prior variance in units of the
noise's. A row that does not enter the dictionary is projected onto it, as in Csató and Opper
(2002). Without a dictionary, k is 1 and then x, and the process is ridge regression.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn import functional

from torchbandits import kernels
from torchbandits.reindexing import Reindex, grid
from torchbandits.state import Stateful, Tensors

TINY = 1e-30
TRIANGLES = ("whitener", "factor")


@dataclass(frozen=True)
class Covariance:
    """p·(k(x, x′) + `constant`) for each p of `priors`, in units of the noise's variance.

    By `shape`, k is x·x′ ("linear"), exp(−`rate`·‖x − x′‖²) ("gaussian") or exp(−`rate`·‖x − x′‖₁)
    ("laplace"). `scaling` is "none", "overall" to set the usual distance to 1, or "relevance" to
    weigh the features too. No reward shrinks a variance that is below its prior's entry of
    `floors`, so a process with a floor never stops following a change.
    """

    shape: str
    priors: tuple[float, ...]
    floors: tuple[float, ...]
    rate: float = 1.0
    constant: float = 0.03
    scaling: str = "none"
    intercept: float = 9.0  # its prior variance, where there is no dictionary
    nugget: float = 2e-3  # noise on a dictionary's rows, which keeps R well conditioned
    free_share: float = 0.3  # of a dictionary, which any new row may enter
    surprise_share: float = 0.5  # more of it, for each deviation of the noise in the row's error
    least_relevance: float = 0.05  # of the highest: a feature may matter only beside others


class ProcessArrays(NamedTuple):
    """A `Processes` as the kernels see it."""

    columns: Any
    offsets: Any
    priors: Any
    floors: Any
    scales: Any
    rows: Any
    sizes: Any
    whitener: Any
    factor: Any
    coefficients: Any
    linear: bool
    laplace: bool
    per_arm: bool
    rate: float
    constant: float
    nugget: float
    free_share: float
    surprise_share: float
    first: int


class Processes(Stateful):
    """One process for each run, map, group and prior. A group is one arm, or all of them.

    A `budget` of 0 rows keeps linear processes in ridge's form. `size` is the budget, or 1 + width.
    """

    precise = ("priors", "floors")
    columns: Tensor  # where each map's features lie, `[models, width]`
    offsets: Tensor  # θ₀, `[models or 0, groups, width]`
    priors: Tensor  # p, `[priors]`
    floors: Tensor  # `[priors]`
    scales: Tensor  # of the features, `[runs, models, width]`
    rows: Tensor  # the dictionaries, `[runs, models, groups, budget, width]`
    sizes: Tensor  # the rows in use, `[runs, models, groups]`
    whitener: Tensor  # R, `[runs, models, groups, budget, budget]`
    factor: Tensor  # F, `[runs, models, groups, priors, size, size]`
    coefficients: Tensor  # α, `[runs, models, groups, priors, size]`

    def __init__(
        self,
        covariance: Covariance,
        columns: Tensor,
        runs: int,
        arms: int | None,
        budget: int,
        dtype: torch.dtype,
        offsets: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.covariance, self.per_arm = covariance, bool(arms)
        (models, width), like = columns.shape, torch.empty(0, dtype=dtype, device="cpu")
        offsets = like.new_zeros(0, arms or 1, width) if offsets is None else offsets.to(like)
        self.register_buffer("columns", columns.contiguous(), persistent=False)
        self.register_buffer("offsets", offsets.contiguous(), persistent=False)
        for name in self.precise:
            values = like.double().new_tensor(getattr(covariance, name))
            self.register_buffer(name, values, persistent=False)
        scale = max(width, 1) ** -0.5 if covariance.shape == "laplace" else 1.0
        self.register_buffer("scales", like.new_full((runs, models, width), scale))
        self.register_buffer("sizes", like.new_zeros(runs, models, arms or 1, dtype=torch.long))
        self._make_room(budget)

    @property
    def budget(self) -> int:
        return self.rows.shape[-2]

    def arrays(self, first: int) -> ProcessArrays:
        """`first` is the place of the first of these agents among a policy's."""
        c = self.covariance
        flags = c.shape == "linear", c.shape == "laplace", self.per_arm
        numbers = c.rate, c.constant, c.nugget, c.free_share, c.surprise_share
        parts: Any = (*map(self.array, ProcessArrays._fields[:10]), *flags, *map(float, numbers))
        return ProcessArrays._make((*parts, first))

    def predict(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Means and variances, `[runs, models, arms, priors]`, at an `Offer`'s columns."""
        x = columns[:, :, self.columns].transpose(1, 2)
        basis, own = self._basis(self.rows, self.sizes, x * self.scales.unsqueeze(2))
        means = vecdot(self.coefficients, basis.unsqueeze(-2))
        if len(self.offsets):
            means = means + vecdot(self.offsets, x).unsqueeze(-1)
        variances = _squares(self.factor, basis)
        if self.budget:
            explained = _squares(self.whitener.unsqueeze(-3), basis)
            variances = variances + (own - explained).clamp_min(0)
        return means, self.priors * variances

    def learn(
        self, played: Tensor, arm: Tensor, targets: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the means before, and the targets' variances in units of the noise's.

        `played` is `[runs, columns]`, and `arm` is `[runs]`, with -1 for none. The `targets`, the
        variances of the `noise` and the results are `[runs, models, priors]`.
        """
        active, covariance = (arm >= 0)[:, None], self.covariance
        at = torch.arange(len(arm), device=arm.device), slice(None), arm.clamp_min(0) * self.per_arm
        x, sizes, factor = played[:, self.columns], self.sizes[at], self.factor[at]
        rows, coefficients, scaled = self.rows[at], self.coefficients[at], x * self.scales
        basis, own = self._basis(rows, sizes, scaled)
        means = vecdot(coefficients, basis.unsqueeze(-2))
        if len(self.offsets):
            means = means + vecdot(self.offsets[:, at[2]].transpose(0, 1), x).unsqueeze(-1)
        errors, unexplained = targets - means, self.priors.reciprocal()
        if self.budget:
            needed = (sizes.double() / self.budget - covariance.free_share) * noise[..., -1].sqrt()
            earned = needed <= covariance.surprise_share * errors[..., -1].abs()
            whitener = self.whitener[at]
            slot, added, missed = _new_row(
                whitener, basis, own, sizes, active & earned, covariance.nugget
            )
            self.whitener[at], factor = whitener + added, factor + added.unsqueeze(-3)
            self.rows[at] = rows.addcmul(slot.unsqueeze(-1), scaled.unsqueeze(-2))
            self.sizes[at] = sizes + slot.any(-1)
            basis, unexplained = basis + slot * own, unexplained + missed
        along = vecdot(factor, (basis * active.unsqueeze(-1))[..., None, None, :])
        known = vecdot(along, along)
        shrinking = (1 - self.floors / (self.priors * known + TINY)).clamp_min(1e-12)
        self.factor[at], gain = _shrunk(factor, along, (unexplained / shrinking).to(along))
        variances = unexplained + known
        self.coefficients[at] = coefficients + (errors / variances).to(gain).unsqueeze(-1) * gain
        return means, variances * self.priors

    def reset(self) -> None:
        """Forget all but the scales."""
        for part in self.rows, self.sizes, self.whitener, self.factor, self.coefficients:
            part.zero_()
        self.factor.diagonal(0, -2, -1).copy_(self._first_deviations())

    def relearn(self, played: Tensor, arms: Tensor, targets: Tensor, noise: Tensor) -> None:
        """Fit the scales to past rounds, and learn those again.

        The arguments are those of `learn`, with the rounds as a first dimension.
        """
        groups = (arms if self.per_arm else arms.clamp_max(0)).T
        for model, index in enumerate(self.columns):
            x = played[:, :, index].transpose(0, 1).double()
            weights = torch.ones_like(x[:, 0])
            if self.covariance.scaling == "relevance":
                weights = relevance(x, groups, targets[:, :, model, 0].T, self.sizes.shape[-1])
                weights += self.covariance.least_relevance * weights.amax(-1, keepdim=True) + TINY
            self.scales[:, model] = scales_for(x, weights, self.covariance.shape == "laplace")
        self.reset()
        if kernels.applies(played, self.factor):
            past = map(kernels.array, (played, arms, targets, noise))
            kernels.processes.learn_rounds(self.arrays(0), *past)
            return
        for each in zip(played, arms, targets, noise, strict=True):
            self.learn(*each)

    def take_over(self, other: "Processes", maps: Reindex, arms: Reindex) -> None:
        """Copy what `other` has learned of the maps and arms that both have.

        Maps may have gained features, which were zero until now. The budget becomes `other`'s.
        Those that have lost features, as a learned one does with an arm, start afresh.
        """
        if (gained := self.scales.shape[-1] - other.scales.shape[-1]) < 0:
            return
        if other.budget != self.budget:
            self._make_room(other.budget)
        groups, runs = arms if self.per_arm else Reindex.unchanged(1), slice(None)
        scales = other.scales[:, maps.source]
        added = scales.mean(-1, keepdim=True).expand(-1, -1, gained)
        self.scales[:, maps.target] = torch.cat([scales, added], -1)
        source, target = grid([maps.source, groups.source]), grid([maps.target, groups.target])
        for name in "rows", "sizes", "whitener", "factor", "coefficients":
            old, new = getattr(other, name), getattr(self, name)
            corner = tuple(map(slice, old.shape[3:]))
            new[(runs, *target, *corner)] = old[(runs, *source)]

    def stored_map(self, model: int) -> Tensors:
        """One map's state, for the groups that were `taught` and up to the last row in use.

        Triangles are written without their zeros.
        """
        diagonals = self.factor[:, model].diagonal(0, -2, -1)
        taught = (diagonals != self._first_deviations()).flatten(2).any(-1).any(0)
        used = int(self.sizes[:, model].max()) if self.budget else self.factor.shape[-1]
        found = {name: part[:, taught] for name, part in self._in_use(model, used).items()}
        for name in TRIANGLES:
            found[name] = found[name][..., _triangle(found[name])]
        budget = self.sizes.new_tensor(self.budget)
        return found | {"scales": self.scales[:, model], "budget": budget, "taught": taught}

    def restore_map(self, model: int, tensors: Tensors) -> None:
        if (budget := int(tensors["budget"])) != self.budget:
            self._make_room(budget)
        self.scales[:, model], taught = tensors["scales"], tensors["taught"].to(self.sizes.device)
        for name, part in self._in_use(model, tensors["coefficients"].shape[-1]).items():
            values = part[:, taught]
            values[..., _triangle(values) if name in TRIANGLES else slice(None)] = tensors[name].to(
                part
            )
            part[:, taught] = values

    def _in_use(self, model: int, used: int) -> Tensors:
        return {
            "sizes": self.sizes[:, model],
            "rows": self.rows[:, model, :, :used],
            "whitener": self.whitener[:, model, :, :used, :used],
            "factor": self.factor[:, model, :, :, :used, :used],
            "coefficients": self.coefficients[:, model, :, :, :used],
        }

    def _first_deviations(self) -> Tensor:
        """The diagonal of F before any reward, `[priors, size]`."""
        deviations = self.scales.new_full(self.coefficients.shape[-2:], not self.budget)
        deviations[:, 0] *= (self.covariance.intercept / self.priors).sqrt()
        return deviations

    def _make_room(self, budget: int) -> None:
        batch, width, priors = self.sizes.shape, self.scales.shape[-1], len(self.priors)
        size = budget or width + 1
        shapes = {
            "rows": (budget, width),
            "whitener": (budget, budget),
            "factor": (priors, size, size),
            "coefficients": (priors, size),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, self.scales.new_empty(*batch, *shape))
        self.reset()

    def _basis(self, rows: Tensor, sizes: Tensor, x: Tensor) -> tuple[Tensor, Any]:
        """k(x), `[..., size]`, and k(x, x), which is a number or `[..., 1]`."""
        covariance = self.covariance
        own: Any = 1.0
        if not self.budget:
            return functional.pad(x, (1, 0), value=1.0), own
        if covariance.shape == "linear":
            basis, own = vecdot(rows, x.unsqueeze(-2)), vecdot(x, x).unsqueeze(-1)
        else:
            gaps = rows - x.unsqueeze(-2)
            distances = gaps.abs().sum(-1) if covariance.shape == "laplace" else vecdot(gaps, gaps)
            basis = (-covariance.rate * distances).exp()
        used = torch.arange(self.budget, device=x.device) < sizes.unsqueeze(-1)
        return (basis + covariance.constant) * used, own + covariance.constant


def _triangle(matrices: Tensor) -> Tensor:
    return matrices.new_ones(matrices.shape[-2:], dtype=torch.bool).tril()


def _squares(triangles: Tensor, basis: Tensor) -> Tensor:
    """‖Tk‖², `[runs, models, arms, priors]`. One group may serve all arms, and one k all groups."""
    return torch.einsum("rmapij,rmaj->rmapi", triangles, basis).square().sum(-1)


def _new_row(
    whitener: Tensor, basis: Tensor, own: Any, sizes: Tensor, may_enter: Tensor, nugget: float
) -> tuple[Tensor, Tensor, Tensor]:
    """A mark at the row that x takes, if any, what R gains there, and the variance still missed."""
    whitened = vecdot(whitener, basis.unsqueeze(-2))
    residual = (own - whitened.square().sum(-1, keepdim=True)).clamp_min(0)
    is_next = torch.arange(basis.shape[-1], device=basis.device) == sizes.unsqueeze(-1)
    slot = (is_next & may_enter.unsqueeze(-1) & (residual > nugget)).to(basis)
    row = (slot - (whitened.unsqueeze(-2) @ whitener).squeeze(-2)) * (residual + nugget).rsqrt()
    missed = residual - slot.sum(-1, keepdim=True) * residual.square() / (residual + nugget)
    return slot, slot.unsqueeze(-1) * row.unsqueeze(-2), missed


def _shrunk(factor: Tensor, along: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Carlson's (1973) update, which keeps F triangular: the new F and FᵀFk, given Fk."""
    variances = torch.cat([noise.unsqueeze(-1), along.square()], -1).cumsum(-1)
    before, after = variances[..., :-1], variances[..., 1:]
    gains = functional.pad(along.unsqueeze(-1) * factor, (0, 0, 1, 0)).cumsum(-2)
    shrunk = factor - (along / before).unsqueeze(-1) * gains[..., :-1, :]
    return shrunk * (before / after).sqrt().unsqueeze(-1), gains[..., -1, :]


def relevance(x: Tensor, groups: Tensor, rewards: Tensor, count: int) -> Tensor:
    """Each feature's squared correlation with the reward, summed over `count` groups of rows.

    `x` is `[runs, rows, width]`, and the others are `[runs, rows]`. A row of group -1 is left out.
    """
    member = functional.one_hot(groups + 1, count + 1)[..., 1:].to(x)
    means = (member * rewards[..., None]).sum(1, True) / member.sum(1, True).clamp_min(1)
    surprises = member * (rewards[..., None] - means)
    # Where a group's rewards are all alike, only rounding errors are left.
    least = 1e-9 * rewards.norm(dim=1)[:, None, None] + TINY
    surprises = surprises / surprises.norm(dim=1, keepdim=True).maximum(least)
    centred = x - x.mean(1, keepdim=True)
    return (surprises.mT @ centred).square().sum(1) / centred.square().sum(1).clamp_min(TINY)


def scales_for(x: Tensor, weights: Tensor, absolute: bool) -> Tensor:
    """Scales, `[runs, width]`, that weigh the features and give two rows a mean distance of 1.

    The distance is the sum of absolute differences, or else half the sum of squared ones.
    """
    gaps = x - x.roll(1, 1)
    sizes = (gaps.abs() if absolute else gaps.square() / 2).mean(1)
    weights = weights / weights.amax(-1, keepdim=True)
    usual = (weights * sizes).sum(-1, keepdim=True)
    scales = weights / usual.where(usual > 1e-12, 1)
    return scales if absolute else scales.sqrt()

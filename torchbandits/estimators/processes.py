"""Gaussian processes that learn online, at a cost that a budget of rows bounds.

A process is linear in a basis k(x): its mean is α·k. With a dictionary, k holds the covariances
of x with the dictionary's rows, and the variance is p·(k(x, x) − ‖Rk‖² + ‖Fk‖²). R whitens the
dictionary, F starts as R and shrinks with each reward, and p is the prior variance in units of the
noise's. A row that does not enter the dictionary is projected onto it, as in Csató and Opper
(2002). Without a dictionary, k is 1 and then x, and the process is ridge regression.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from torchbandits import kernels
from torchbandits.estimators.stacked import Stacked
from torchbandits.reindexing import Reindex
from torchbandits.state import Tensors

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

    def family(self) -> Self:
        """Without what the models of one block may differ in."""
        shape = "linear" if self.shape == "linear" else "gaussian"
        scaling = "none" if self.scaling == "none" else "overall"
        return replace(self, shape=shape, priors=(), floors=(), rate=1.0, scaling=scaling)


class Processes(Stacked):
    """One process for each run, group and agent. A group is one arm, or all of them.

    A model is a map with its entry of `covariances`, and has an agent for each prior of that.
    A `budget` of 0 rows keeps linear processes in ridge's form. `size` is the budget, or 1 + width.
    """

    runs: Tensor  # 0, 1, 2, …
    columns: Tensor  # where each model's features lie, `[models, width]`
    offsets: Tensor  # θ₀, `[models or 0, groups, width]`
    rates: Tensor  # `[models]`
    decays: Tensor  # exp(−rate), `[models, 1, 1]`
    laplace: Tensor  # whether a distance sums absolute differences, `[models]`
    peak: Tensor  # k(x, x), unless k is linear
    starts: Tensor  # each model's first agent, `[models + 1]`
    lasts: Tensor  # and its last, `[models]`
    owners: Tensor  # each agent's model, `[agents]`
    priors: Tensor  # p, `[agents]`
    floors: Tensor  # `[agents]`
    scales: Tensor  # of the features, `[runs, models, width]`
    rows: Tensor  # the dictionaries, `[runs, groups, models, budget, width]`
    sizes: Tensor  # the rows in use, `[runs, groups, models]`
    whitener: Tensor  # R, `[runs, groups, models, budget, budget]`
    factor: Tensor  # F, `[runs, groups, agents, size, size]`
    coefficients: Tensor  # α, `[runs, groups, agents, size]`

    def __init__(
        self,
        covariances: Sequence[Covariance],
        columns: Tensor,
        runs: int,
        arms: int | None,
        budget: int,
        dtype: torch.dtype,
        offsets: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.covariances, self.family = covariances, covariances[0].family()
        self.per_arm = bool(arms)
        (models, width), like = columns.shape, torch.empty(0, dtype=dtype, device="cpu")
        starts = [0, *accumulate(len(each.priors) for each in covariances)]
        self.parts = [*map(slice, starts, starts[1:])]
        rates = like.new_tensor([each.rate for each in covariances])
        self.add_constants(
            runs=torch.arange(runs, device="cpu"),
            columns=columns,
            offsets=like.new_zeros(0, arms or 1, width) if offsets is None else offsets.to(like),
            rates=rates,
            decays=(-rates).exp()[:, None, None],
            laplace=torch.tensor([each.shape == "laplace" for each in covariances], device="cpu"),
            peak=like.new_tensor([1 + self.family.constant]),
            starts=columns.new_tensor(starts),
            lasts=columns.new_tensor(starts[1:]) - 1,
            owners=torch.repeat_interleave(columns.new_tensor(starts).diff()),
            priors=like.new_tensor([prior for each in covariances for prior in each.priors]),
            floors=like.new_tensor([floor for each in covariances for floor in each.floors]),
        )
        scales = like.new_ones(models).masked_fill(self.laplace, max(width, 1) ** -0.5)
        self.register_buffer("scales", scales[:, None].repeat(runs, 1, width))
        self.register_buffer("sizes", columns.new_zeros(runs, arms or 1, models))
        self._make_room(budget)

    @property
    def budget(self) -> int:
        return self.rows.shape[-2]

    def predict(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Means and variances, `[runs, arms, agents]`, at an `Offer`'s columns."""
        # Tensors are `[runs, groups, models or agents, rows of the offer, ·]`.
        x = columns[:, None, :, self.columns].transpose(2, 3)
        basis, own = self._basis(self.rows, x * self.scales[:, None, :, None])
        by_agent = basis.expand(*self.sizes.shape, -1, -1).index_select(2, self.owners)
        means = by_agent @ self.coefficients.unsqueeze(-1)
        if len(self.offsets):
            means += (x @ self.offsets.transpose(0, 1).unsqueeze(-1))[:, :, self.owners]
        variances = _squares(by_agent @ self.factor.mT)
        if self.budget:
            variances += (own - _squares(basis @ self.whitener.mT)).relu()[:, :, self.owners]
        means, variances = (part.squeeze(-1).mT.flatten(1, 2) for part in (means, variances))
        return means, self.priors * variances

    def learn(
        self, played: Tensor, arm: Tensor, targets: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the means and variances from before.

        `played` is `[runs, columns]`, and `arm` is `[runs]`. The `targets`, the variances of the
        `noise` and the results are `[runs, agents]`.
        """
        # Tensors are `[runs, models or agents, 1, ·]`, of the group that was played.
        at, x = (self.runs, arm if self.per_arm else 0), played[:, self.columns].unsqueeze(2)
        factor, coefficients = self.factor[at], self.coefficients[at].unsqueeze(2)
        rows, scaled = self.rows[at] if self.budget else self.rows, x * self.scales.unsqueeze(2)
        basis, own = self._basis(rows, scaled)
        by_agent = basis.index_select(1, self.owners)
        means = by_agent @ coefficients.mT
        if len(self.offsets):
            means += (x @ self.offsets.transpose(0, 1)[at[1]].unsqueeze(-1))[:, self.owners]
        errors, priors = targets[..., None, None] - means, self.priors[:, None, None]
        unexplained = priors.reciprocal()
        if self.budget:
            slot, row, missed = self._admit(at, basis, own, errors, noise)
            self.rows[at] = rows.addcmul_(slot.mT, scaled)
            factor.addcmul_(slot[:, self.owners].mT, row[:, self.owners])
            by_agent = basis.lerp(own, slot).index_select(1, self.owners)
            unexplained = unexplained + missed[:, self.owners]
        along = by_agent @ factor.mT
        squares = along.square()
        known = squares.sum(-1, keepdim=True)
        shrinking = 1 - self.floors[:, None, None] / (priors * known).clamp_min(TINY)
        gain = _shrink(factor, along, squares, unexplained / shrinking.clamp_min(1e-12))
        variances = unexplained + known
        self.factor[at] = factor
        self.coefficients[at] = coefficients.addcmul_(errors / variances, gain).squeeze(2)
        return means.flatten(1), (priors * variances - 1).flatten(1)

    def reset(self, *kept: str) -> None:
        """Forget all but the scales."""
        for part in self.rows, self.sizes, self.whitener, self.factor, self.coefficients:
            part.zero_()
        self.factor.diagonal(0, -2, -1).copy_(self._first_deviations())

    def relearn(self, played: Tensor, arms: Tensor, targets: Tensor, noise: Tensor) -> None:
        """Fit the scales to past rounds, and learn those again.

        The arguments are those of `learn`, with the rounds as a first dimension. An arm that has
        been removed is -1.
        """
        groups = (arms if self.per_arm else arms.clamp_max(0)).T
        for model, (covariance, part) in enumerate(zip(self.covariances, self.parts, strict=True)):
            x = played[:, :, self.columns[model]].transpose(0, 1).double()
            weights = torch.ones_like(x[:, 0])
            if covariance.scaling == "relevance":
                weights = relevance(x, groups, targets[..., part.start].T, self.sizes.shape[1])
                weights += covariance.least_relevance * weights.amax(-1, keepdim=True) + TINY
            self.scales[:, model] = scales_for(x, weights, covariance.shape == "laplace")
        self.reset()
        rounds = (arms >= 0).all(1).nonzero().squeeze(1)
        past = played[rounds], arms[rounds], targets[rounds], noise[rounds]
        if kernels.applies(played, self.factor):
            kernels.processes.learn_rounds(kernels.processes.view(self), *map(kernels.array, past))
            return
        for x, arm, target, variance in zip(*past, strict=True):
            self.learn(x, arm, target.to(x), variance)

    def take_over(self, other: "Processes", models: Reindex, arms: Reindex) -> None:
        """Copy what `other` has learned of the models and arms that both have.

        Maps may have gained features, which were zero until now. Those that have lost features,
        as a learned one does with an arm, start afresh.
        """
        if (gained := self.scales.shape[-1] - other.scales.shape[-1]) < 0:
            return
        self._adopt(other.budget)
        groups = arms if self.per_arm else Reindex.unchanged(1)
        for source, target in zip(models.source, models.target, strict=True):
            scales, state = other.scales[:, source], self._state_of(target)
            added = scales.mean(-1, keepdim=True).expand(-1, gained)
            self.scales[:, target] = torch.cat([scales, added], -1)
            for name, old in other._state_of(source).items():
                if other.budget < self.budget:
                    state[name][:, groups.target] = 0
                corner: list[Any] = [groups.target, *map(slice, old.shape[2:])]
                state[name][:, *corner] = old[:, groups.source]

    def stored_map(self, model: int) -> Tensors:
        """One model's state, for the groups that were `taught` and up to the last row in use.

        Triangles are written without their zeros.
        """
        changed = self.factor.diagonal(0, -2, -1) != self._first_deviations()
        taught = changed[:, :, self.parts[model]].flatten(2).any(-1).any(0)
        used = int(self.sizes[..., model].max()) if self.budget else self.factor.shape[-1]
        found = {name: part[:, taught] for name, part in self._state_of(model, used).items()}
        for name in TRIANGLES:
            found[name] = found[name][..., _triangle(found[name])]
        budget = self.sizes.new_tensor(self.budget)
        return found | {"scales": self.scales[:, model], "budget": budget, "taught": taught}

    def restore_map(self, model: int, tensors: Tensors) -> None:
        self._adopt(int(tensors["budget"]))
        self.scales[:, model], taught = tensors["scales"], tensors["taught"].to(self.sizes.device)
        for name, part in self._state_of(model, tensors["coefficients"].shape[-1]).items():
            values = part[:, taught]
            places = _triangle(values) if name in TRIANGLES else slice(None)
            values[..., places] = tensors[name].to(part)
            part[:, taught] = values

    def _state_of(self, model: int, used: int | None = None) -> Tensors:
        agents = self.parts[model]
        return {
            "sizes": self.sizes[:, :, model],
            "rows": self.rows[:, :, model, :used],
            "whitener": self.whitener[:, :, model, :used, :used],
            "factor": self.factor[:, :, agents, :used, :used],
            "coefficients": self.coefficients[:, :, agents, :used],
        }

    def _first_deviations(self) -> Tensor:
        """The diagonal of F before any reward, `[agents, size]`."""
        deviations = self.scales.new_full(self.coefficients.shape[-2:], not self.budget)
        deviations[:, 0] *= (self.family.intercept / self.priors).sqrt()
        return deviations

    def _make_room(self, budget: int) -> None:
        """Start afresh with this budget."""
        (models, width), agents = self.columns.shape, len(self.priors)
        size = budget or width + 1
        shapes = {
            "rows": (models, budget, width),
            "whitener": (models, budget, budget),
            "factor": (agents, size, size),
            "coefficients": (agents, size),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, self.scales.new_empty(*self.sizes.shape[:2], *shape))
        self.reset()

    def _adopt(self, budget: int) -> None:
        """Take this budget, unless some model already has rows and a larger one."""
        if (more := budget - self.budget) and not self.sizes.any():
            self._make_room(budget)
        elif more > 0:
            self.rows = functional.pad(self.rows, (0, 0, 0, more))
            self.whitener = functional.pad(self.whitener, (0, more, 0, more))
            self.factor = functional.pad(self.factor, (0, more, 0, more))
            self.coefficients = functional.pad(self.coefficients, (0, more))

    def _basis(self, rows: Tensor, x: Tensor) -> tuple[Tensor, Any]:
        """k(x), `[..., models, points, size]`, and k(x, x).

        Entries beyond the rows in use mean nothing: R, F and α are 0 there.
        """
        constant = self.family.constant
        if not self.budget:
            return functional.pad(x, (1, 0), value=1.0), None
        if self.family.shape == "linear":
            return x @ rows.mT + constant, _squares(x) + constant
        # By products, the distance between near rows would be lost to rounding.
        squared = torch.cdist(x, rows, compute_mode="donot_use_mm_for_euclid_dist").square()
        distances = torch.cdist(x, rows, 1).where(self.laplace[:, None, None], squared)
        return self.decays**distances + constant, self.peak

    def _admit(
        self, at: Any, basis: Tensor, own: Tensor, errors: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Extend R for x, if that is new, and surprises the last prior enough for the room left.

        Returns a mark at the place that x takes, if any, R's row there, and the variance missed.
        """
        family, whitener, sizes = self.family, self.whitener[at], self.sizes[at][..., None, None]
        whitened = basis @ whitener.mT
        residual = (own - _squares(whitened)).relu()
        crowding = torch.add(-family.free_share, sizes, alpha=1 / self.budget)
        surprise = family.surprise_share * errors[:, self.lasts].abs()
        earned = crowding * noise[:, self.lasts, None, None].sqrt() <= surprise
        enters = earned & (residual > family.nugget) & (sizes < self.budget)
        slot = ((torch.arange(self.budget, device=sizes.device) == sizes) & enters).to(basis)
        scale = (residual + family.nugget).rsqrt() * enters
        row, explained = (slot - whitened @ whitener) * scale, residual * scale
        self.whitener[at] = whitener.addcmul_(slot.mT, row)
        self.sizes[at] = (sizes + enters).flatten(1)
        return slot, row, residual.addcmul(explained, explained, value=-1)


def _triangle(matrices: Tensor) -> Tensor:
    return matrices.new_ones(matrices.shape[-2:], dtype=torch.bool).tril()


def _squares(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1, keepdim=True)


def _shrink(factor: Tensor, along: Tensor, squares: Tensor, noise: Tensor) -> Tensor:
    """Carlson's (1973) update in place, which keeps F triangular. Returns FᵀFk, given Fk."""
    variances = torch.cat([noise, squares], -1).cumsum(-1).mT
    before, after = variances[..., :-1, :], variances[..., 1:, :]
    gains = (along.mT * factor).cumsum(-2)
    factor[..., 1:, :].addcmul_((along.mT / before)[..., 1:, :], gains[..., :-1, :], value=-1)
    factor.mul_((before / after).sqrt())
    return gains[..., -1:, :]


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

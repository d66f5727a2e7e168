"""The state of a block of Gaussian processes, and the choice of the path that computes on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchbandits import kernels
from torchbandits.estimators.processes import steps
from torchbandits.estimators.processes.relevance import relevance, scales_for
from torchbandits.kernels.constants import LAPLACE, LINEAR
from torchbandits.reindexing import Reindex, grid
from torchbandits.state import Viewed

LEARNED = ("scales", "rows", "sizes", "whitener", "factor", "coefficients")
INTERCEPT_PRIOR = 9.0  # of ridge agents, in units of the noise's variance


@dataclass(frozen=True)
class Covariance:
    """p·(k(x, x′) + `constant`) for each p of `priors`, in units of the noise's variance.

    k is x·x′, or exp(−`rate`·distance), with the squared or the absolute distance. `scaling` is
    "none", "overall" to set the usual distance to 1, or "relevance" to weigh the features too.
    """

    shape: int
    priors: tuple[float, ...]
    rate: float = 1.0
    constant: float = 0.03
    scaling: str = "none"


class Processes(Viewed):
    """One process for each run, map, group and prior. `steps` describes the state.

    `columns` is `[models, width]`. A `budget` of 0 rows keeps linear processes in ridge's form.
    These agents stand at `first` and after among a policy's, map by map.
    """

    precise = ("priors",)
    columns: Tensor
    offsets: Tensor
    scales: Tensor
    rows: Tensor
    sizes: Tensor
    whitener: Tensor
    factor: Tensor
    coefficients: Tensor
    priors: Tensor

    def __init__(
        self,
        covariance: Covariance,
        columns: Tensor,
        runs: int,
        arms: int | None,
        budget: int,
        dtype: torch.dtype,
        offsets: Tensor | None = None,
        first: int = 0,
    ) -> None:
        super().__init__()
        (models, width), priors = columns.shape, covariance.priors
        self.covariance, self.agents = covariance, slice(first, first + models * len(priors))
        self.form = steps.Form(covariance.shape, covariance.rate, covariance.constant, bool(arms))
        batch, size = (runs, models, arms or 1), budget or width + 1
        like = torch.empty(0, dtype=dtype, device="cpu")
        offsets = like.new_zeros(0, batch[2], width) if offsets is None else offsets.to(like)
        self.register_buffer("columns", columns.contiguous(), persistent=False)
        self.register_buffer("offsets", offsets.contiguous(), persistent=False)
        self.register_buffer("priors", like.double().new_tensor(priors), persistent=False)
        scale = max(width, 1) ** -0.5 if covariance.shape == LAPLACE else 1.0
        self.register_buffer("scales", like.new_full((runs, models, width), scale))
        self.register_buffer("rows", like.new_zeros(*batch, budget, width))
        self.register_buffer("sizes", like.new_zeros(batch, dtype=torch.long))
        self.register_buffer("whitener", like.new_zeros(*batch, budget, budget))
        self.register_buffer("factor", like.new_zeros(*batch, len(priors), size, size))
        self.register_buffer("coefficients", like.new_zeros(*batch, len(priors), size))
        if not budget:
            self.forget(slice(None))

    @property
    def state(self) -> steps.State:
        return steps.State(*(getattr(self, name) for name in steps.State._fields))

    @cached_property
    def views(self) -> Any:
        """The first two arguments of the kernels."""
        form = np.array([*self.form, self.agents.start], dtype=float)
        return tuple(part.numpy() for part in self.state), form

    def score(self, columns: Tensor, shares: Tensor, limits: Tensor, out: Tensor) -> None:
        """Add Σ_j shares[0, j]·mean_j to `out[0]`, and Σ_j shares[1, j]·spread_j to `out[1]`.

        `shares` is `[2, runs, all agents]`, and `out` is `[2, runs, arms]`. Means are first cut to
        the two `limits`. Spreads are in deviations of the noise.
        """
        if kernels.applies(columns, self.factor):
            arrays = map(kernels.array, (columns, shares, limits))
            kernels.processes.score(*self.views, *arrays, out.numpy())
            return
        means, spreads = steps.predict(self.state, self.form, columns)
        out += self.weigh(torch.stack([means.double().clamp(*limits), spreads.double()]), shares)

    def weigh(self, values: Tensor, shares: Tensor) -> Tensor:
        """`[2, runs, models, arms, priors]` -> `[2, runs, arms]`"""
        own = shares[:, :, self.agents].unflatten(-1, (-1, 1, len(self.priors)))
        return (values * own).sum((2, 4))

    def learn(self, columns: Tensor, lesson: Tensor, out: Tensor) -> None:
        """`steps.learn`, whose results go to these agents' places in `[2, runs, all agents]`."""
        if kernels.applies(columns, self.factor):
            arrays = map(kernels.array, (columns, lesson))
            kernels.processes.learn(*self.views, *arrays, out.numpy())
        else:
            found = steps.learn(self.state, self.form, columns, lesson)
            out[:, :, self.agents] = torch.stack(found).flatten(2)

    def forget(self, runs: Any) -> None:
        """Go back to the prior's uncertainty, about the present means."""
        if self.rows.shape[-2]:
            self.factor[runs] = self.whitener[runs].unsqueeze(-3)
            return
        deviations = self.factor.new_ones(self.factor.shape[-3:-1])
        deviations[:, 0] = (INTERCEPT_PRIOR / self.priors).sqrt()
        self.factor[runs] = deviations.diag_embed()

    def reset(self) -> None:
        """Forget all but the scales."""
        for part in self.rows, self.sizes, self.whitener, self.coefficients:
            part.zero_()
        self.forget(slice(None))

    def relearn(self, columns: Tensor, lessons: Tensor) -> None:
        """Fit the scales to past rounds, and learn those again.

        `columns` is `[rounds, runs, 1, columns]`, and `lessons` is `[rounds, 3, runs]`.
        """
        arms, targets = lessons[:, 0].T.long(), lessons[:, 1].T
        groups = arms if self.form.per_arm else arms.clamp_max(0)
        for model, index in enumerate(self.columns):
            x = columns[:, :, 0, index].transpose(0, 1).double()
            weights = torch.ones_like(x[:, 0])
            if self.covariance.scaling == "relevance":
                weights = relevance(x, groups, targets, self.sizes.shape[-1])
            self.scales[:, model] = scales_for(x, weights, self.form.shape == LAPLACE)
        self.reset()
        out = lessons.new_empty(2, len(arms), self.agents.stop)
        if kernels.applies(columns, self.factor):
            past = zip(kernels.array(columns), kernels.array(lessons), strict=True)
            for row, lesson in past:
                kernels.processes.learn(*self.views, row, lesson, out.numpy())
        else:
            for past_columns, past_lesson in zip(columns, lessons, strict=True):
                self.learn(past_columns, past_lesson, out)

    def take_over(self, other: "Processes", maps: Reindex, arms: Reindex) -> None:
        """Copy what `other` has learned of the maps and arms that both have.

        Maps may have gained features, which were zero until now. The budget becomes `other`'s.
        Those that have lost features, as a learned one does with an arm, start afresh.
        """
        if other.scales.shape[-1] > self.scales.shape[-1]:
            return
        if (budget := other.rows.shape[-2]) != self.rows.shape[-2]:
            self._set_budget(budget)
        groups = arms if self.form.per_arm else Reindex.unchanged(1)
        width, runs = other.scales.shape[-1], slice(None)
        gained = self.scales.shape[-1] - width
        scales = other.scales[:, maps.source]
        added = scales.mean(-1, keepdim=True).expand(-1, -1, gained)
        self.scales[:, maps.target] = torch.cat([scales, added], -1)
        source, target = grid([maps.source, groups.source]), grid([maps.target, groups.target])
        for name in LEARNED[1:]:
            old, new = getattr(other, name), getattr(self, name)
            corner = tuple(map(slice, old.shape[3:]))
            new[(runs, *target, *corner)] = old[(runs, *source)]

    def _set_budget(self, budget: int) -> None:
        assert budget or self.form.shape == LINEAR
        size = budget or self.scales.shape[-1] + 1
        rows, basis = budget - self.rows.shape[-2], size - self.factor.shape[-1]
        self.rows = functional.pad(self.rows, (0, 0, 0, rows))
        self.whitener = functional.pad(self.whitener, (0, rows, 0, rows))
        self.factor = functional.pad(self.factor, (0, basis, 0, basis))
        self.coefficients = functional.pad(self.coefficients, (0, basis))
        self.reset()

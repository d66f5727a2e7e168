"""Few wide groups, with a θ for each arm: solve in a small subspace of the rows, and grow it.

Each arm keeps orthonormal directions U among its own rows. Newton's method solves the lasso of
UᵀX and Uᵀy, whose residual is a dual point of the whole problem. The true residual has an excess
outside U, which adds its squared length to the gap and starts the next directions (Lanczos steps
with A). A direction costs two passes over X, and no matrix of rows by rows or of columns by
columns is formed.
"""

import torch
from torch import Tensor

from torchbandits.estimators.lasso.newton import KernelSystem, minimise
from torchbandits.estimators.lasso.task import Goal, Groups, Solution

SHORTEST_PAGE, LONGEST_PAGE = 4, 128
LEAST_GROWTH = 4  # directions added between two Newton solves, or a quarter of those there are
BREAKDOWN = 1e-6  # a vector with no more than this share outside U brings nothing new


class Pages:
    """One problem's rows, sorted by arm into pages of equal length.

    A page holds rows of one arm, so products with X are batched matrix products. Only each arm's
    last page is padded, however unequal the arms' counts are.

    `columns` is `[n, columns]`; `targets`, `arm` and `scale` (a factor on X) are `[n]`.
    Vectors over rows are `[pages, rows]`, in float64. Products with X keep X's dtype.
    """

    def __init__(self, columns: Tensor, targets: Tensor, arm: Tensor, arms: int, scale: Tensor):
        self.arms = arms
        length = min(max(len(arm) // (4 * arms), SHORTEST_PAGE), LONGEST_PAGE)
        self.arm, self.slots = _paginate(arm, arms, length)
        self.targets, self.scale = self._arrange(targets, length), self._arrange(scale, length)
        # Padding repeats the first row, and has a scale of 0.
        rows = self._arrange(torch.arange(len(arm), device=arm.device), length)
        self.columns = columns.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def predict(self, coef: Tensor) -> Tensor:
        """Xβ: `[arms, columns]` -> `[pages, rows]`."""
        by_page = coef.to(self.columns.dtype).index_select(0, self.arm)
        return by_page.unsqueeze(1).bmm(self.columns.mT).squeeze(1) * self.scale

    def correlate(self, vector: Tensor) -> Tensor:
        """Xᵀr: `[pages, rows]` -> `[arms, columns]`."""
        scaled = (vector * self.scale).to(self.columns.dtype)
        return self.sum_by_arm(scaled.unsqueeze(1).bmm(self.columns).squeeze(1))

    def sum_by_arm(self, values: Tensor) -> Tensor:
        """`[pages, ...]` -> `[arms, ...]`"""
        return values.new_zeros(self.arms, *values.shape[1:]).index_add_(0, self.arm, values)

    def restore(self, vector: Tensor) -> Tensor:
        """Back to the order of the rows given: `[pages, rows]` -> `[n]`."""
        return vector.flatten()[self.slots]

    def _arrange(self, values: Tensor, length: int) -> Tensor:
        empty = values.new_zeros(len(self.arm) * length)
        return empty.index_copy_(0, self.slots, values).view(-1, length)


def _paginate(arm: Tensor, arms: int, length: int) -> tuple[Tensor, Tensor]:
    """Each page's arm, and each row's place among the rows of all pages."""
    counts = arm.bincount(minlength=arms)
    padding = -counts % length
    sorted_arm, order = arm.sort(stable=True)
    places = torch.arange(len(arm), device=arm.device) + (padding.cumsum(0) - padding)[sorted_arm]
    page_arm = torch.repeat_interleave((counts + padding) // length)
    return page_arm, torch.empty_like(places).index_copy_(0, order, places)


class Subspace:
    """The directions of one problem, and its data as seen from them."""

    def __init__(self, pages: Pages, groups: Groups) -> None:
        self.pages, self.groups = pages, groups
        self.directions = pages.targets.new_zeros(len(pages.targets), 0, pages.targets.shape[1])
        self.blocks: list[Tensor] = []  # UᵀX, each `[models, arms, directions, width]`
        self.kernels = pages.targets.new_zeros(len(groups.index), pages.arms, 0, 0)

    @property
    def size(self) -> int:
        return self.directions.shape[1]

    def grow(self, vector: Tensor, eta: Tensor, count: int) -> None:
        """Add `vector`, `[pages, rows]`, and the next Lanczos vectors at `eta`."""
        spread, seen = self.groups.spread(eta), []
        for step in range(count):
            seen.append(self.pages.correlate(self._add_direction(vector)))
            if step + 1 < count:
                vector = self.pages.predict(seen[-1] * spread)
        self._extend_kernels(self.groups.split(torch.stack(seen, dim=1)))

    def system(self) -> KernelSystem:
        return KernelSystem(self.kernels[None], self._coordinates(self.pages.targets)[None])

    def coefficients(self, residual: Tensor, eta: Tensor) -> Tensor:
        """β, `[arms, columns]`, from the residual's coordinates, `[arms, directions]`."""
        parts = residual.unsqueeze(1).split([block.shape[2] for block in self.blocks], dim=2)
        dual = sum(part @ block for part, block in zip(parts, self.blocks, strict=True))
        theta = (eta.view(-1, 1, 1, 1) * dual).movedim(0, 1).flatten(1)
        coef = theta.new_zeros(self.pages.arms, self.groups.columns)
        return coef.index_add_(1, self.groups.index.flatten(), theta)

    def combine(self, coordinates: Tensor) -> Tensor:
        """`[arms, directions]` -> `[pages, rows]`"""
        return (self.directions * coordinates[self.pages.arm].unsqueeze(2)).sum(1)

    def _coordinates(self, vector: Tensor) -> Tensor:
        return self.pages.sum_by_arm((self.directions * vector.unsqueeze(1)).sum(2))

    def _add_direction(self, vector: Tensor) -> Tensor:
        before = self.pages.sum_by_arm(vector.square().sum(1))
        for _ in range(2):  # once is not enough where most of the vector cancels
            vector = vector - self.combine(self._coordinates(vector))
        after = self.pages.sum_by_arm(vector.square().sum(1))
        scale = after.rsqrt().where(after > BREAKDOWN**2 * before, 0)
        direction = vector * scale[self.pages.arm].unsqueeze(1)
        self.directions = torch.cat([self.directions, direction.unsqueeze(1)], dim=1)
        return direction

    def _extend_kernels(self, seen: Tensor) -> None:
        self.blocks.append(seen.movedim(2, 0).double().contiguous())
        rows = torch.cat([self.blocks[-1] @ block.mT for block in self.blocks], dim=3)
        upper = torch.cat([self.kernels, rows[..., : self.kernels.shape[2]].mT], dim=3)
        self.kernels = torch.cat([upper, rows], dim=2)


def solve_in_subspace(pages: Pages, groups: Groups, goal: Goal, start: Solution) -> Solution:
    """Solve a batch of one problem. `start.coef` is `[1, arms, columns]`."""
    space, eta = Subspace(pages, groups), goal.eta(start.norms)
    excess = pages.targets - pages.predict(start.coef[0])
    inner = goal._replace(tolerance=goal.tolerance / 4)
    while True:
        count = max(LEAST_GROWTH, space.size // 4) if eta.any() else 1
        space.grow(excess, eta, count)
        end = minimise(space.system(), inner, eta)
        eta, residual = end.eta, end.dual[0]
        coef = space.coefficients(residual, eta)
        excess = pages.targets - pages.predict(coef) - space.combine(residual)
        outside = excess.square().sum()
        if not outside > 0.75 * goal.tolerance or space.size >= goal.max_steps:  # or is NaN
            norms = eta * end.lengths
            return Solution(coef[None], norms, end.gap + outside, pages.restore(excess)[None])

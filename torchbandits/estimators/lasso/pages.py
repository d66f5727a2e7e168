"""One problem's rows, sorted by arm into pages of equal length.

A page holds rows of one arm, so products with X are batched matrix products. Only each arm's
last page is padded, however unequal the arms' counts are.
"""

import torch
from torch import Tensor

SHORTEST_PAGE, LONGEST_PAGE = 4, 128


class Pages:
    """`columns` is `[n, columns]`; `targets`, `arm` and `scale` (a factor on X) are `[n]`.

    Vectors over rows are `[pages, rows]`, in float64. Products with X keep X's dtype.
    """

    def __init__(
        self, columns: Tensor, targets: Tensor, arm: Tensor, arms: int, scale: Tensor | None = None
    ) -> None:
        self.arms = arms
        length = min(max(len(arm) // (4 * arms), SHORTEST_PAGE), LONGEST_PAGE)
        self.arm, self.slots = _paginate(arm, arms, length)
        self.targets = self._arrange(targets, length)
        self.scale = self._arrange(torch.ones_like(targets) if scale is None else scale, length)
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

"""What a policy is told: the problem's shape before the first round, and each round's offer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from torchbandits.randomness import Randomness
from torchbandits.recipe import Recipe

Derived = TypeVar("Derived")


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each feature map φ_j lies among the columns that a bank computes.

    `index` is `[models, width]`. Maps may share columns. The row of a map that is narrower than
    the widest ends in -1s, and the bank's last column is then all zeros.
    """

    names: tuple[str, ...]
    index: Tensor
    columns: int
    shared: int = 0  # how many of the last columns of every map are the same ones
    kernels: Mapping[str, str] = field(default_factory=dict)  # of the maps that name one

    @classmethod
    def side_by_side(cls, names: Sequence[str], widths: Sequence[int]) -> Self:
        """Maps that share nothing, in order."""
        sizes = torch.tensor(widths, device="cpu")
        offsets = torch.arange(max(widths), device="cpu")
        index = (sizes.cumsum(0) - sizes)[:, None] + offsets
        padded = min(widths) < max(widths)
        return cls(tuple(names), index.where(offsets < sizes[:, None], -1), sum(widths) + padded)

    def with_shared(self, count: int) -> "Layout":
        """Every map gains the same `count` columns, which follow all those in use."""
        if not count:
            return self
        offsets = torch.arange(self.width + count, device="cpu") - self.widths[:, None]
        shared = (offsets + self.index.max() + 1).where(offsets < count, -1)
        own = torch.nn.functional.pad(self.index, (0, count))
        index = own.where(offsets < 0, shared)
        return replace(self, index=index, columns=self.columns + count, shared=self.shared + count)

    @property
    def models(self) -> int:
        return len(self.names)

    @property
    def width(self) -> int:
        return self.index.shape[1]

    @property
    def widths(self) -> Tensor:
        """`[models]`"""
        return (self.index >= 0).sum(-1)

    @cached_property
    def shares_columns(self) -> bool:
        return bool(self.index[self.index >= 0].bincount().max() > 1)

    def position(self, name: str) -> int:
        if name not in self.names:
            shown = ", ".join(self.names[:12]) + (", …" if self.models > 12 else "")
            raise ValueError(f"there is no feature map {name!r}; the maps are {shown}")
        return self.names.index(name)


@dataclass(frozen=True, eq=False)
class Problem:
    """All that a policy may know in advance. It holds nothing of the truth.

    In the shared form each arm has features, and a map has one θ. With `per_arm`, the context
    has features, and a map has one θ for each arm.
    """

    runs: int
    arms: int
    layout: Layout
    per_arm: bool = False
    reward: Literal["real", "binary"] = "real"
    noise: float | None = None  # σ of real rewards, where it is known
    norm_bound: float | None = None  # S ≥ ‖θ*‖, where it is known
    horizon: int | None = None  # for the baselines that are not anytime
    prior_mean: Tensor | None = None  # `[models, arms, width]`, from descriptions of the arms
    exclusive: bool = False  # exactly one arm pays 1 in each round
    seed: int = 0
    dtype: torch.dtype = torch.float32
    recipe: Recipe = field(default_factory=Recipe)  # the defaults, once they have been read


@dataclass(frozen=True, eq=False)
class Offer:
    """One round's arms, as the bank's columns.

    `columns` is `[runs, arms, columns]`. Its first axis is 1 if all runs see the same, and its
    second is 1 in the per-arm form. `index` is the layout's, on the same device. `available` is
    `[runs, arms]`, or None for all arms. An environment with fixed arms reuses one offer.
    """

    columns: Tensor
    index: Tensor
    available: Tensor | None = None

    @property
    def features(self) -> Tensor:
        """Each map's features, `[runs or 1, models, arms or 1, width]`."""
        return self._gather() if torch.compiler.is_compiling() else self._gathered

    @cached_property
    def _gathered(self) -> Tensor:
        return self._gather()

    def _gather(self) -> Tensor:
        return self.columns.mT[:, self.index].mT

    def played(self, arm: Tensor) -> Tensor:
        """The columns of the arms played: `[runs]` -> `[runs, columns]`."""
        runs = len(arm)
        if self.columns.shape[1] == 1:
            return self.columns[:, 0].expand(runs, -1)
        rows = arm[:, None, None].expand(-1, 1, self.columns.shape[2])
        return self.columns.expand(runs, -1, -1).gather(1, rows).squeeze(1)


class LastOffer(Generic[Derived]):
    """Keeps what was derived from an offer until another comes. A copy of it starts empty."""

    def __init__(self) -> None:
        self.offer: Offer | None = None

    def derived(self, offer: Offer, derive: Callable[[Offer], Derived]) -> Derived:
        if torch.compiler.is_compiling():
            return derive(offer)
        if offer is not self.offer:
            self.value, self.offer = derive(offer), offer
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        return LastOffer, ()


class FixedClicks(NamedTuple):
    """Arms and click rates that never change, for a policy that plays many rounds in one kernel.

    Only the code that pays the clicks may read the truth in it.
    """

    offer: Offer
    rates: Tensor  # `[runs, arms]`
    best: Tensor  # the largest rate, `[runs]`
    theta: Tensor  # θ*, `[runs, dim]`
    click_random: Randomness

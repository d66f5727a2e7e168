"""Maps of a context and an item that are linear in a key of the item, and a slate's columns.

One matrix product of the keys scores a whole catalogue.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbandits import kernels
from torchbandits.features.maps.families import Family
from torchbandits.features.maps.steps import Fitted, OnArrays, Rescale, use_recipe
from torchbandits.randomness import seeded_generator
from torchbandits.recipe import Recipe

STEPS = 3  # slots below the first with an effect of their own; further down it is logarithmic
POSITIONS = STEPS + 1
APPENDED = POSITIONS + 1  # columns that every map gains: a slot, and its item's own record

ItemSample = Callable[[], Tensor | None]


@dataclass(frozen=True)
class MatchingConstants:
    """The section "matching" of a recipe."""

    side: int = 32  # there are at most (side + 1)² products
    widest_side: int = 512
    constant: float = 0.5  # ends each side, so that the products hold the linear terms too
    longest: float = 3.0  # times the median length, for a vector that is compared entry by entry
    most_similarity_gain: float = 8.0
    slot_step: float = 0.5  # beside features of mean square length 1


class Widths(NamedTuple):
    """Of each side's parts, such as a row's numbers and its text's embedding.

    The last `aligned` numbers of the two sides may mean the same, as two embeddings of text do.
    """

    context: tuple[int, ...]
    item: tuple[int, ...]
    aligned: int


class Summary(Fitted):
    """One side, scaled part by part, in at most `width` of its main directions and a constant."""

    role = "summary"
    basis: Tensor  # `[inputs, width]`, or empty if there are no more inputs than that
    length: Tensor  # the median length of the aligned numbers

    def __init__(
        self, parts: tuple[int, ...], width: int, aligned: int, seed: int, sizes: MatchingConstants
    ) -> None:
        super().__init__()
        self.parts, self.aligned, self.seed = parts if width else (), aligned, seed
        self.scales: Any = nn.ModuleList(Rescale() for _ in self.parts)
        self.width, self.sizes = width, sizes
        self.register_buffer("basis", self._random_basis() / max(width, 1) ** 0.5)
        self.register_buffer("length", torch.zeros((), device="cpu"))

    def gather(self, x: Tensor) -> None:
        for scale, part in self._by_part(x):
            scale.fit(part)
        if self.aligned:
            self.length = x[:, -self.aligned :].norm(dim=-1).median()
        if len(self.basis):
            scaled = self._scaled(x)
            basis = _main_directions(scaled.double(), self._random_basis().to(x.device).double())
            length = (scaled @ basis.to(x)).square().sum(-1).mean().sqrt()
            self.basis = basis.to(x) / length.clamp_min(0.25)

    def review(self, x: Tensor, bounded: bool = False) -> bool:
        """Quiet inputs wake, but none is bent: the kernel of the keys knows no ramps."""
        return any([scale.review(part, bounded=True) for scale, part in self._by_part(x)])  # noqa: C419

    def forward(self, x: Tensor) -> Tensor:
        """The key: the summary, a constant, how unusual the summary is, and the direction."""
        constant, aligned = self.sizes.constant, x[:, x.shape[1] - self.aligned :]
        summary = self._scaled(x) @ self.basis if len(self.basis) else self._scaled(x)
        distance = summary.square().sum(-1, keepdim=True).sub_(1).mul_(constant)
        usual, longest = self._lengths()
        direction = aligned / (aligned.norm(dim=-1, keepdim=True) / longest).clamp_min(usual)
        return torch.cat([functional.pad(summary, (0, 1), value=constant), distance, direction], -1)

    def on_arrays(self, like: Tensor) -> OnArrays:
        sized = zip(self.scales, self.parts, strict=True)
        scalings = [scale.scaling.expand(3, size) for scale, size in sized]
        scaling = torch.cat([like.new_zeros(3, 0), *scalings], 1).to(like)
        scaling[1:] /= max(len(scalings), 1) ** 0.5
        basis = self.basis.T.to(like).contiguous().numpy()
        facts = np.array([self.sizes.constant, *self._lengths()])
        arguments = scaling.numpy(), basis, self.aligned, facts
        return lambda x: kernels.matching.keys(np.ascontiguousarray(x), *arguments)

    def _lengths(self) -> tuple[float, float]:
        """The aligned numbers' usual length, and the most times that which they may keep."""
        return (float(self.length), self.sizes.longest) if self.length else (1e-12, 1.0)

    def _by_part(self, x: Tensor) -> Iterator[tuple[Rescale, Tensor]]:
        return zip(self.scales, x.split(list(self.parts), -1) if self.parts else (), strict=True)

    def _scaled(self, x: Tensor) -> Tensor:
        parts = [scale.forward(part) for scale, part in self._by_part(x)]
        return torch.cat([x[:, :0], *parts], -1).div_(len(parts) ** 0.5)

    def _random_basis(self) -> Tensor:
        inputs = sum(self.parts) * (sum(self.parts) > self.width)
        generator = seeded_generator(self.seed, "summary")
        return torch.randn(inputs, self.width, generator=generator, device="cpu")


class Bilinear(Fitted):
    """Of a context joined to an item: each product of their summaries, and how unusual the item is.

    Aligned sides add their inner product, and with `by_entry` each of its terms. Without
    `personal`, the context has no summary. `sample` gives items to take statistics from, beside
    those that were shown.
    """

    role = "products"
    keeps_length = True  # an item that is far out along a user's taste is a better one

    def __init__(
        self,
        widths: Widths,
        sample: ItemSample,
        personal: bool,
        by_entry: bool,
        seed: int,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        self.split, self.aligned, self.by_entry = sum(widths.context), widths.aligned, by_entry
        sizes = (recipe := recipe or Recipe()).resolve("matching", MatchingConstants())
        context, item = _summary_widths(self.split, sum(widths.item), sizes)
        self.context = Summary(widths.context, context * personal, widths.aligned, seed, sizes)
        self.item = Summary(widths.item, item, widths.aligned, seed + 1, sizes)
        self.sample = sample
        use_recipe(self, recipe)
        self.gain = min(widths.aligned**0.5, sizes.most_similarity_gain)
        self.products = (self.context.width + 1) * (self.item.width + 1)
        self.width = self.products + 1 + bool(self.aligned) + by_entry * self.aligned

    def gather(self, x: Tensor) -> None:
        items, others = x[:, self.split :], self.sample()
        self.context.fit(x[:, : self.split])
        self.item.fit(items if others is None else torch.cat([others.to(x), items]))

    def review(self, x: Tensor, bounded: bool = False) -> bool:
        return self.context.review(x[:, : self.split]) | self.item.review(x[:, self.split :])

    def forward(self, x: Tensor) -> Tensor:
        sides = [self.context.width + 1, 1, self.aligned], [self.item.width + 1, 1, self.aligned]
        context, _, towards = self.context.forward(x[:, : self.split]).split(sides[0], -1)
        item, distance, direction = self.item.forward(x[:, self.split :]).split(sides[1], -1)
        parts = [(context.unsqueeze(2) * item.unsqueeze(1)).flatten(1), distance]
        if self.aligned:
            terms = towards * direction
            parts.append(self.gain * terms.sum(-1, keepdim=True))
            parts += [self.aligned**0.5 * terms] * self.by_entry
        return torch.cat(parts, -1)

    def on_arrays(self, like: Tensor) -> OnArrays:
        context, item, split = self.context.on_arrays(like), self.item.on_arrays(like), self.split
        arguments = self.aligned, self.gain, self.width
        products = kernels.matching.products
        return lambda x: products(context(x[:, :split]), item(x[:, split:]), *arguments)

    def query(self, context: np.ndarray, theta: np.ndarray, similarity: float = 0.0) -> np.ndarray:
        """The q for which θ·φ(context, item) = q·key(item), from the context's key.

        `similarity` is added to θ's weight on the inner product.
        """
        products, rest = theta[: self.products], theta[self.products :]
        summary, direction = context[: self.context.width + 1], context[self.context.width + 2 :]
        parts = [summary @ products.reshape(len(summary), -1), rest[:1]]
        if self.aligned:
            by_entry = self.aligned**0.5 * rest[2:] if self.by_entry else 0
            parts.append((self.gain * (rest[1] + similarity) + by_entry) * direction)
        return np.concatenate(parts, dtype=theta.dtype)


def matching_maps(
    widths: Widths, sample: ItemSample, seed: int = 0, recipe: Recipe | None = None
) -> Family:
    """`products` can learn any bilinear taste. `similarity` is narrower, and so learns sooner."""
    maps: Family = {"products": Bilinear(widths, sample, True, False, seed, recipe)}
    if widths.aligned:
        maps["similarity"] = Bilinear(widths, sample, False, True, seed, recipe)
    return maps


def _summary_widths(context: int, item: int, sizes: MatchingConstants) -> tuple[int, int]:
    """What a narrow side does not need goes to the other."""
    other = (sizes.side + 1) ** 2 // (min(context, item, sizes.side) + 1) - 1
    return min(context, other, sizes.widest_side), min(item, other, sizes.widest_side)


def _main_directions(x: Tensor, start: Tensor) -> Tensor:
    """Subspace iteration, stopped early so that an input that has not varied yet keeps a share."""
    covariance = x.T @ x
    covariance.diagonal().add_(covariance.diagonal().mean() + 1e-12)
    for _ in range(3):
        start = torch.linalg.qr(covariance @ start).Q
    return start


def appended_values(
    slots: Sequence[int],
    records: Sequence[float] | np.ndarray,
    step: float = MatchingConstants.slot_step,
) -> np.ndarray:
    """`[rows, APPENDED]`. The first slot's are all zero, as are those of a single decision."""
    return np.column_stack([[position_values(slot, step) for slot in slots], records])


@lru_cache(maxsize=1_024)
def position_values(slot: int, step: float = MatchingConstants.slot_step) -> tuple[float, ...]:
    steps = (step * (slot > above) for above in range(STEPS))
    return *steps, step * math.log(max(slot / STEPS, 1))

"""Small maps from vectors to vectors, `[batch, inputs]` -> `[batch, width]`."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from torchbandits.features.contexts import Kind
from torchbandits.state import Stateful

WARM_UP = 256  # contexts from which a step that was never fitted takes its statistics
EASE_IN = 32
CLIP = 6.0  # standard deviations; one wild cell must not drown the rest of its row


class Step(Stateful):
    """One of the library's maps over numbers. It is given floating-point rows."""

    reads: ClassVar[Kind] = "numbers"


class Numbers(Step):
    """The numbers of a context as they are. It starts a chain that is to skip a row's text."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class Intercept(Step):
    """The inputs, and a constant after them."""

    def __init__(self, value: float = 1.0) -> None:
        super().__init__()
        self.value = value

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x, (0, 1), value=self.value)


class UnitLength(Step):
    def forward(self, x: Tensor) -> Tensor:
        return unit_length(x)


def unit_length(x: Tensor) -> Tensor:
    """Rows of zeros stay zeros."""
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(1e-12)


class Fitted(Step):
    """A step that shifts and scales by statistics of its inputs, in which NaN is left out.

    `fit` takes them from a data set, for good. Without one, `adapt` gathers them from the first
    `WARM_UP` contexts. Before either, the step changes nothing.
    """

    counters = ("seen",)
    precise = ("moments",)
    moments: Tensor  # `[3, inputs]`: the count, the mean and the summed squared deviations
    shift: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.seen = 0
        self.register_buffer("moments", torch.zeros(3, 1, dtype=torch.float64, device="cpu"))
        self.register_buffer("shift", torch.zeros(1, device="cpu"))
        self.register_buffer("scale", torch.ones(1, device="cpu"))

    def fit(self, x: Tensor) -> None:
        self.seen, self.moments = 0, self.moments.new_zeros(3, 1)
        self._gather(x)
        self.seen = max(self.seen, WARM_UP)

    def adapt(self, x: Tensor) -> None:
        if self.seen < WARM_UP:
            self._gather(x)

    def _gather(self, x: Tensor) -> None:
        self._check_width(x)
        self.moments = _merge(self.moments, x.double())
        count, mean, squares = self.moments
        variance = squares / count.clamp_min(1)
        variance = variance.where(variance > (1e-12 * mean) ** 2, 0)  # rounding is not spread
        spread = self.spread(variance)
        self.shift, self.scale = mean.to(x, copy=True), spread.where(spread > 0, 1).to(x)
        self.seen += len(x)

    def spread(self, variance: Tensor) -> Tensor:
        """What to divide by, given each input's variance."""
        return variance.new_ones(1)

    def forward(self, x: Tensor) -> Tensor:
        self._check_width(x)
        return (x - self.shift).div_(self.scale)

    def _check_width(self, x: Tensor) -> None:
        if self.seen:
            require_inputs(x, self.shift.shape[0])


class Centre(Fitted):
    """Subtracts the mean. While adapting it eases in, or a first context would be all zeros."""

    def adapt(self, x: Tensor) -> None:
        super().adapt(x)
        if self.seen < EASE_IN:
            self.shift = self.shift * (self.seen / EASE_IN)


class Rescale(Fitted):
    """Centres, and divides all inputs by one number so that the mean square length is 1."""

    def spread(self, variance: Tensor) -> Tensor:
        return variance.sum(0, keepdim=True).sqrt()


class Standardise(Fitted):
    """Gives each input mean 0 and variance 1, and clips outliers."""

    def spread(self, variance: Tensor) -> Tensor:
        return variance.sqrt()

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).clamp_(-CLIP, CLIP)


def require_inputs(x: Tensor, expected: int) -> None:
    if x.shape[-1] != expected:
        raise ValueError(f"a context has {x.shape[-1]} numbers, but earlier ones had {expected}")


def _merge(moments: Tensor, x: Tensor) -> Tensor:
    """Add rows to running moments, by the pairwise update of Chan, Golub and LeVeque."""
    count, mean, squares = moments
    added = (~x.isnan()).sum(0)
    added_mean = x.nansum(0) / added.clamp_min(1)
    total, gap = count + added, added_mean - mean
    share = added / total.clamp_min(1)
    squares = squares + (x - added_mean).square_().nansum(0) + gap**2 * count * share
    return torch.stack([total, mean + gap * share, squares])

"""Small maps from vectors to vectors, `[batch, inputs]` -> `[batch, width]`."""

from collections.abc import Callable, Sized
from typing import ClassVar, TypeVar

import torch
from numpy import ndarray
from torch import Tensor
from torch.nn import functional

from torchbandits.features.inputs.contexts import Kind
from torchbandits.state import Stateful

WARM_UP = 256  # contexts from which a step that was never fitted takes its statistics
EASE_IN = 32
CLIP = 6.0  # standard deviations; one wild cell must not drown the rest of its row

OnArrays = Callable[[ndarray], ndarray]
Rows = TypeVar("Rows", Tensor, ndarray)


class Step(Stateful):
    """One of the library's maps over numbers. It is given floating-point rows."""

    reads: ClassVar[Kind] = "numbers"

    def on_arrays(self, like: Tensor) -> OnArrays | None:
        """A quicker `forward` for rows of `like`'s dtype, valid while the step is unchanged."""
        return None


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


class Constant(Step):
    """A single feature that is always 1, whatever the kind of context."""

    reads = None  # type: ignore[assignment]

    def forward(self, contexts: Sized) -> Tensor:
        return torch.ones(len(contexts), 1, device="cpu")


class UnitLength(Step):
    """Scales each context's features to length 1."""

    def forward(self, x: Tensor) -> Tensor:
        return unit_length(x)


def unit_length(x: Tensor) -> Tensor:
    """Rows of zeros stay zeros."""
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(1e-12)


class Fitted(Step):
    """A step that depends on statistics of its inputs. Before it has any, it changes nothing.

    `fit` takes them from a data set, for good. `adapt` gathers them unless `WARM_UP` contexts
    have been seen. A pipeline calls one of the two once, on a fresh copy.
    """

    counters: ClassVar[tuple[str, ...]] = ("seen",)

    def __init__(self) -> None:
        super().__init__()
        self.seen = 0

    def gather(self, x: Tensor) -> None:
        """Take statistics from `x`, in addition to those of the `seen` contexts before it."""
        raise NotImplementedError

    def fit(self, x: Tensor) -> None:
        self.seen = 0
        self.gather(x)
        self.seen = max(len(x), WARM_UP)

    def adapt(self, x: Tensor) -> None:
        if self.seen < WARM_UP:
            self.gather(x)
            self.seen += len(x)

    @property
    def has_quiet(self) -> bool:
        """Whether `review` has anything to look for."""
        return False

    def review(self, x: Tensor) -> bool:
        """Take in inputs that never varied before `x`. Says if the step has changed."""
        return False


class ShiftAndScale(Fitted):
    """By running means and variances, in which NaN is left out."""

    precise = ("moments",)
    moments: Tensor  # `[3, inputs]`: the count, the mean and the summed squared deviations
    shift: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, 1, dtype=torch.float64, device="cpu"))
        self.register_buffer("shift", torch.zeros(1, device="cpu"))
        self.register_buffer("scale", torch.ones(1, device="cpu"))

    def gather(self, x: Tensor) -> None:
        self._check_width(x)
        before = self.moments if self.seen else self.moments.new_zeros(3, 1)
        self.moments = _merge(before, x.double())
        count, mean, squares = self.moments
        variance = squares / count.clamp_min(1)
        variance = variance.where(variance > (1e-12 * mean) ** 2, 0)  # rounding is not spread
        spread = self.spread(variance)
        self.shift, self.scale = mean.to(x, copy=True), spread.where(spread > 0, 1).to(x)

    def spread(self, variance: Tensor) -> Tensor:
        """What to divide by, given each input's variance."""
        return variance.new_ones(1)

    def forward(self, x: Tensor) -> Tensor:
        self._check_width(x)
        return (x - self.shift).div_(self.scale)

    def _check_width(self, x: Tensor) -> None:
        if self.seen:
            require_inputs(x, self.shift.shape[0])


class Centre(ShiftAndScale):
    """Subtracts the mean. While adapting it eases in, or a first context would be all zeros."""

    def adapt(self, x: Tensor) -> None:
        super().adapt(x)
        if self.seen < EASE_IN:
            self.shift = self.shift * (self.seen / EASE_IN)


class Rescale(ShiftAndScale):
    """Centres, and divides all inputs by one number so that the mean square length is 1.

    In a pipeline, one that has no statistics yet is replaced by a `RobustRescale`.
    """

    def spread(self, variance: Tensor) -> Tensor:
        return variance.sum(0, keepdim=True).sqrt()


class Standardise(ShiftAndScale):
    """Gives each input mean 0 and variance 1, and clips outliers."""

    def spread(self, variance: Tensor) -> Tensor:
        return variance.sqrt()

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).clamp_(-CLIP, CLIP)


def require_inputs(x: Rows, expected: int) -> Rows:
    if x.shape[-1] != expected:
        raise ValueError(f"a context has {x.shape[-1]} numbers, but earlier ones had {expected}")
    return x


def _merge(moments: Tensor, x: Tensor) -> Tensor:
    """Add rows to running moments, by the pairwise update of Chan, Golub and LeVeque."""
    count, mean, squares = moments
    added = (~x.isnan()).sum(0)
    added_mean = x.nansum(0) / added.clamp_min(1)
    total, gap = count + added, added_mean - mean
    share = added / total.clamp_min(1)
    squares = squares + (x - added_mean).square_().nansum(0) + gap**2 * count * share
    return torch.stack([total, mean + gap * share, squares])

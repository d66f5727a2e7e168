"""Small maps from vectors to vectors, `[batch, inputs]` -> `[batch, width]`, and their statistics.

A step takes its statistics once. After that a review may only give a place to values that the
step could not tell apart, so that what the agents have learned stays true.
"""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn import functional

from torchbandits import kernels
from torchbandits.features.contexts import Kind
from torchbandits.recipe import Recipe
from torchbandits.state import Stateful

SPARE = 31  # prime, so that the free slots of different columns seldom fall together
WARM_UP = 256  # rewarded contexts from which a stream's statistics are taken

OnArrays = Callable[[ndarray], ndarray]
Rows = TypeVar("Rows", Tensor, ndarray)


@dataclass(frozen=True)
class StepConstants:
    """The section "steps" of a recipe. A unit is a column's usual distance from its centre."""

    standardise_clip: float = 6.0  # units; one wild cell must not drown the rest of its row
    rescale_clip: float = 6.0
    least_reach: float = 10.0  # median deviations, within which no value is an outlier
    same_unit: float = 2.5  # columns within this factor of the median one share its unit
    fewest_varied: int = 3  # values off the median, below which a column is quiet
    fewest_to_change: int = 8  # values in a review, whose change cannot be taken back
    ease_in: int = 32  # rows, below which `Centre` subtracts only part of their mean
    moved_beyond: float = 4.0  # units, past which many values show that a column has moved
    bend_from: float = 2.0  # units, from where a column that has moved is compressed
    bend_power: float = 1 / 3
    knots: int = 256  # values of each column that stand for its distribution
    spare: int = SPARE
    fewest_to_fold: int = 8  # rows
    relu_bias: float = 0.3


class Step(Stateful):
    """One of the library's maps over numbers. It is given floating-point rows."""

    reads: ClassVar[Kind] = "numbers"
    constants = StepConstants()

    def on_arrays(self, like: Tensor) -> OnArrays | None:
        """A quicker `forward` for rows of `like`'s dtype, valid while the step is unchanged."""
        return None


def use_recipe(module: nn.Module, recipe: Recipe) -> None:
    """Give every step within `module` the constants of `recipe`."""
    constants = recipe.resolve("steps", StepConstants())
    for part in module.modules():
        if isinstance(part, Step):
            part.constants = constants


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
    """A step that depends on statistics of its inputs, which it has from `seen` rows.

    `role` names them in a file. Buffers are replaced and never written into.
    """

    counters: ClassVar[tuple[str, ...]] = ("seen",)
    role: ClassVar[str] = "step"

    def __init__(self) -> None:
        super().__init__()
        self.seen = 0

    def gather(self, x: Tensor) -> None:
        """Take the statistics from `x`."""
        raise NotImplementedError

    def fit(self, x: Tensor) -> None:
        """From a data set."""
        self.seen = 0
        self.gather(x)
        self.seen = max(len(x), WARM_UP)

    def adapt(self, x: Tensor) -> None:
        """From a stream's first rows, unless the step has statistics already."""
        if not self.seen:
            self.gather(x)
            self.seen = len(x)

    @property
    def has_quiet(self) -> bool:
        """Whether some input, of this step or of one within it, has hardly varied so far."""
        return any(bool(part.quiet.any()) for part in self.modules() if isinstance(part, Scale))

    def usual_range(self, bounded: bool) -> ndarray | None:
        """`[2, inputs]`, between which values give a review no cause for change."""
        return None

    def is_calm(self, x: ndarray, usual: ndarray | None) -> bool:
        """Whether a review of `x` is sure to change nothing, given the step's `usual_range`."""
        if usual is None:
            return not self.has_quiet
        outside = (x < usual[0]) | (x > usual[1])
        return bool(outside.sum(0).max() < self.constants.fewest_to_change)

    def review(self, x: Tensor, bounded: bool = False) -> bool:
        """Take in what the rows `x`, in order of time, show. Says if the step has changed.

        Inputs that are `bounded` come from a step that has followed them already.
        """
        return False


class Following(Fitted):
    """A step whose columns may move out of the range that they had, as an hour does.

    Where the step would be flat it then gains ramps. The ramp (column, start, stop, rise) adds
    rise · clip((x − start) / (stop − start), 0, 1) to its column. Each reaches at least twice as
    far as the one before, so they are few, and leaves all nearer values as they were.
    """

    precise = ("ramps",)
    ramps: Tensor  # `[count, 4]`

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ramps", torch.zeros(0, 4, dtype=torch.float64, device="cpu"))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict.setdefault(prefix + "ramps", self.ramps[:0])  # a state may name none
        super()._load_from_state_dict(state_dict, prefix, *args)

    def ramped(self, x: Tensor) -> Tensor:
        """The sum of each column's ramps."""
        columns, (start, stop, rise) = self.ramps[:, 0].long(), self.ramps[:, 1:].T
        climbed = ((x[:, columns] - start) / (stop - start)).clamp_(0, 1) * rise
        return torch.zeros_like(x).index_add_(1, columns, climbed.to(x))

    def _reaching(self, limits: ndarray) -> ndarray:
        """`limits`, `[2, inputs]`, moved to where each side's last ramp stops."""
        for column, start, stop, _ in self.ramps.tolist():
            limits[int(stop > start), int(column)] = stop
        return limits

    def _left(self, x: Tensor, limits: ndarray) -> list[tuple[int, int, ndarray]]:
        """Each side (0 is the low one) and column with many values past `limits`, and those."""
        values = x.cpu().double().numpy()
        past = np.stack([values < limits[0], values > limits[1]])
        many = np.argwhere(past.sum(1) >= self.constants.fewest_to_change).tolist()
        return [(side, column, values[past[side, :, column], column]) for side, column in many]

    def _ramps_of(self, column: int) -> list[list[float]]:
        return [ramp[1:] for ramp in self.ramps.tolist() if ramp[0] == column]

    def _add_ramp(self, *ramp: float) -> None:
        self.ramps = torch.cat([self.ramps, self.ramps.new_tensor([ramp])])


class Moments(NamedTuple):
    """Of each column, `[inputs]`. `unit` is the usual distance of the values off the centre."""

    centre: Tensor
    deviation: Tensor
    unit: Tensor
    varied: Tensor  # how many values lie off the median


class Scale(Following):
    """clip((x − shift) · gain, ±limit). NaN is left out of the statistics, and stays NaN.

    A column is quiet while too few of its values have differed from its usual one to show its
    unit. It then gives only the sign of the difference, which has no unit, until a review sees it
    vary. In a column that has moved, ramps bring z > b units to c − (c − b)·(b/z)^p, where b is
    `bend_from`, p is `bend_power` and c is the clip, which so is never reached.
    """

    role = "scale"
    shift: Tensor
    gain: Tensor
    limit: Tensor
    quiet: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, value in {"shift": 0.0, "gain": 1.0, "limit": self.clip, "quiet": False}.items():
            self.register_buffer(name, torch.full((1,), value, device="cpu"))

    @property
    def clip(self) -> float:
        """In units."""
        raise NotImplementedError

    def sizes(self, moments: Moments, loud: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each column's unit and gain, and the size of a quiet column's sign."""
        raise NotImplementedError

    def gather(self, x: Tensor) -> None:
        moments = robust_moments(x, self.constants)
        loud = moments.varied >= self.constants.fewest_varied
        unit, gain, sign = self.sizes(moments, loud)
        self.shift, self.quiet = moments.centre.to(x), ~loud
        self.gain = gain.where(loud, sign / _resolution(self.shift)).to(x)
        self.limit = (self.clip * unit * gain).where(loud, sign).to(x)
        self.ramps = self.ramps[:0]

    def forward(self, x: Tensor) -> Tensor:
        if self.seen:
            require_inputs(x, self.shift.shape[0])
        bent = x.clamp(*self._straight().to(x)) + self.ramped(x) if len(self.ramps) else x
        scaled = (bent - self.shift).mul_(self.gain).clamp_(-self.limit, self.limit)
        return scaled.add_(x, alpha=0)  # infinity is a fault, which clipping must not hide

    def of_array(self, x: ndarray) -> ndarray:
        """`forward` on the host, for numbers that are not infinite. It needs no kernel."""
        if self.ramps.shape[0]:
            return self.forward(torch.from_numpy(x)).numpy()
        with np.errstate(over="ignore"):
            scaled, most = (x - self.shift.numpy()) * self.gain.numpy(), self.limit.numpy()
        return np.minimum(np.maximum(scaled, -most), most)

    @property
    def scaling(self) -> Tensor:
        """The shifts, gains and limits, `[3, inputs]`."""
        return torch.stack([self.shift, self.gain, self.limit])

    def on_arrays(self, like: Tensor) -> OnArrays | None:
        if not self.seen:
            return None
        scale, scaling = kernels.features.scale, self.scaling.to(like).numpy()
        if not len(self.ramps):
            return lambda x: scale(require_inputs(x, scaling.shape[1]), scaling)
        bend, shape = kernels.features.bend, (self._straight().numpy(), self.ramps.numpy())
        return lambda x: scale(bend(require_inputs(x, scaling.shape[1]), *shape), scaling)

    def _straight(self) -> Tensor:
        """`[2, inputs]`, where each side's first ramp starts."""
        ends = np.repeat([[-np.inf], [np.inf]], len(self.shift), 1)
        for column, start, stop, _ in reversed(self.ramps.tolist()):
            ends[int(stop > start), int(column)] = start
        return torch.from_numpy(ends)

    def usual_range(self, bounded: bool) -> ndarray | None:
        if not self.seen or (bounded and not self.has_quiet):
            return None
        reach = self._units() * (torch.inf if bounded else self.constants.moved_beyond)
        reach = _resolution(self.shift).where(self.quiet, reach)
        return self._reaching(torch.stack([self.shift - reach, self.shift + reach]).cpu().numpy())

    def review(self, x: Tensor, bounded: bool = False) -> bool:
        woke = self.has_quiet and self._wake(x)
        return (not bounded and self._follow(x)) or woke

    def _units(self) -> Tensor:
        return self.limit.double() / self.gain / self.clip

    def _wake(self, x: Tensor) -> bool:
        """Give a unit to the quiet columns that vary."""
        constants, off = self.constants, (x - self.shift).abs() > _resolution(self.shift)
        waking = self.quiet & (off.sum(0) >= constants.fewest_to_change)
        if not waking.any():
            return False
        usual = ~off & ~x.isnan()
        # A column that keeps coming back to its usual value is sparse, and that stays its zero.
        sparse = (usual & (off.cumsum(0) > 0)).any(0)
        about_usual, afresh = robust_moments(x, constants, self.shift), robust_moments(x, constants)
        moved = ~usual.any(0) & (afresh.varied >= constants.fewest_varied)
        waking &= sparse | moved
        self.shift = afresh.centre.to(x).where(waking & moved, self.shift)
        unit = afresh.unit.where(moved, about_usual.unit).to(x)
        self.gain = (self.limit / unit).where(waking, self.gain)
        self.limit = (self.clip * self.limit).where(waking, self.limit)
        self.quiet = self.quiet & ~waking
        return bool(waking.any())

    def _follow(self, x: Tensor) -> bool:
        if (limits := self.usual_range(bounded=False)) is None:
            return False
        left = [each for each in self._left(x, limits) if not self.quiet[each[1]]]
        bend, power, clip = self.constants.bend_from, self.constants.bend_power, self.clip
        for side, column, values in left:
            centre = float(self.shift[column])
            unit = float(self._units()[column]) * (2 * side - 1)
            reached = ((stop - centre) / unit for _, stop, _ in self._ramps_of(column))
            near, far = max([bend, *reached]), 2 * (np.median(values) - centre) / unit
            rise = (clip - bend) * ((bend / near) ** power - (bend / far) ** power)
            self._add_ramp(column, centre + near * unit, centre + far * unit, rise * unit)
        return bool(left)


class Centre(Scale):
    """Subtracts the mean. In a stream it eases in, or a first context would be all zeros."""

    clip = torch.inf

    def gather(self, x: Tensor) -> None:
        self.shift = x.double().nanmean(0).nan_to_num(0).to(x)
        self.gain, self.limit = (torch.full_like(self.shift, each) for each in (1, self.clip))
        self.quiet = torch.zeros_like(self.shift, dtype=torch.bool)

    def adapt(self, x: Tensor) -> None:
        if not self.seen:
            super().adapt(x)
            self.shift = self.shift * min(len(x) / self.constants.ease_in, 1)

    def usual_range(self, bounded: bool) -> None:
        return None


class Standardise(Scale):
    """Gives each input mean 0 and variance 1, and clips outliers."""

    @property
    def clip(self) -> float:
        return self.constants.standardise_clip

    def sizes(self, moments: Moments, loud: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        deviation = moments.deviation.where(moments.varied > 0, 1)
        return deviation, 1 / deviation, deviation.new_ones(())


class Rescale(Scale):
    """Centres, clips outliers, and scales to a mean square length of 1.

    Columns of about the same unit, as pixels are, keep their proportions. The others are brought
    to that unit.
    """

    @property
    def clip(self) -> float:
        return self.constants.rescale_clip

    def sizes(self, moments: Moments, loud: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        unit, same = moments.unit.where(moments.varied > 0, 1), self.constants.same_unit
        if not moments.varied[loud].any():
            return unit, unit, unit.new_tensor(len(unit) ** -0.5)
        ratio = unit[loud].median() / unit
        gain = ratio.where((ratio > same) | (ratio < 1 / same), 1)
        length = (gain * moments.deviation)[loud].norm()
        return unit, gain / length, unit[loud].median() / length


def robust_moments(x: Tensor, constants: StepConstants, median: Tensor | None = None) -> Moments:
    """Of `[rows, inputs]`, without outliers. A quiet column's centre is its median.

    An outlier lies over √rows median deviations out, so that alone it would set the variance.
    """
    median = x.nanmedian(0).values.nan_to_num(0) if median is None else median
    offsets = x.double() - median
    off = offsets.abs() > _resolution(median)
    usual = offsets.abs().where(off, torch.nan).nanmedian(0).values.nan_to_num(0)
    kept = ~off | (offsets.abs() <= usual * max(constants.least_reach, len(x) ** 0.5))
    offsets = offsets.where(kept, torch.nan)
    mean, varied = offsets.nanmean(0), off.sum(0)
    deviation = (offsets - mean).square_().nanmean(0).sqrt()
    unit = (offsets.square_().nansum(0) / (off & kept).sum(0)).sqrt()
    centre = median + mean.where(varied >= max(constants.fewest_varied, 1), 0)
    return Moments(centre, deviation, unit, varied)


def _resolution(values: Tensor) -> Tensor:
    """Differences below this are rounding."""
    return values.abs() * (16 * torch.finfo(values.dtype).eps) + 1e-20


class Ranks(Following):
    """Each input's rank among those seen, centred, so that neither units nor outliers matter.

    Ties share their middle rank. Inputs without ties have a mean square length of 1. A column
    that has moved out of its range gains ramps, on which it rises as the logarithm of its
    distance from the middle; or if it is bounded, as steeply as it did within.
    """

    role = "ranks"
    knots: Tensor  # sorted values, `[inputs, count]`

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("knots", torch.zeros(1, 1, device="cpu"))

    def gather(self, x: Tensor) -> None:
        filled = x.where(~x.isnan(), x.nanmedian(0).values.nan_to_num(0))
        count = min(len(x), self.constants.knots)
        picked = (2 * torch.arange(count, device=x.device) + 1) * len(x) // (2 * count)
        self.knots, self.ramps = filled.sort(0).values[picked].T.contiguous(), self.ramps[:0]

    def forward(self, x: Tensor) -> Tensor:
        if not self.seen:
            return x
        knots, columns = self.knots, x.T.contiguous()
        inputs, count = knots.shape
        require_inputs(x, inputs)
        ranks = torch.searchsorted(knots, columns) + torch.searchsorted(knots, columns, right=True)
        # Adding 0·x lets NaN and infinity through, to be refused.
        ranks = (x * 0).add_(ranks.T.sub_(count), alpha=self._highest / count)
        return ranks + self.ramped(x) if len(self.ramps) else ranks

    def on_arrays(self, like: Tensor) -> OnArrays | None:
        if not self.seen:
            return None
        ranks, knots = kernels.features.ranks, self.knots.to(like).numpy()
        ramps, unit = self.ramps.numpy(), self._highest / knots.shape[1]
        return lambda x: ranks(require_inputs(x, len(knots)), knots, unit, ramps)

    @property
    def _highest(self) -> float:
        """The output above the last knot."""
        return (3 / len(self.knots)) ** 0.5

    def usual_range(self, bounded: bool) -> ndarray | None:
        ends = self.knots[:, [0, -1]].T.cpu().double().numpy()
        return self._reaching(ends) if self.seen else None

    def review(self, x: Tensor, bounded: bool = False) -> bool:
        if (limits := self.usual_range(bounded)) is None:
            return False
        for side, column, values in (left := self._left(x, limits)):
            low, high = self.knots[column, [0, -1]].tolist()
            centre, start, sign = (low + high) / 2, limits[side, column], 2 * side - 1
            spans = [(high - low) / 2, *(abs(b - a) for a, b, _ in self._ramps_of(column))]
            unit = next(filter(None, spans), 0)
            if not unit and values.min() == values.max():  # a flag, whose two values have ranks
                self._add_ramp(column, start, values[0], 0)
                continue
            near, far = abs(start - centre), 2 * abs(np.median(values) - centre)
            unit = unit or far / 4
            logarithm = min(np.log((far + unit) / (near + unit)), 2)  # all the knots span 2
            rise = (far - near) / unit if bounded else logarithm
            self._add_ramp(column, start, centre + sign * far, sign * rise * self._highest)
        return bool(left)


class FoldUnused(Fitted):
    """Adds the inputs that were zero in all the first rows into a few spare ones, after the others.

    A stream's rows have many slots for categories yet to come. Projecting those away would mix
    the columns, whose relevance a kernel then could not learn.
    """

    counters = ("seen", "width")
    role = "fold"
    places: Tensor  # of each input among the outputs

    def __init__(self) -> None:
        super().__init__()
        self.width = 0  # of the outputs, or 0 where nothing is folded
        self.register_buffer("places", torch.zeros(0, dtype=torch.long, device="cpu"))

    def gather(self, x: Tensor) -> None:
        if len(x) < self.constants.fewest_to_fold:
            return
        used, spare = (x != 0).any(0), self.constants.spare
        count = int(used.sum())
        self.width = count + spare if len(used) > count + spare else 0
        self.places = (used.cumsum(0) - 1).where(used, count + (~used).cumsum(0) % spare)

    def forward(self, x: Tensor) -> Tensor:
        if not self.width:
            return x
        require_inputs(x, len(self.places))
        return x.new_zeros(len(x), self.width).index_add_(1, self.places, x)

    def on_arrays(self, like: Tensor) -> OnArrays:
        if not self.width:
            return np.asarray
        fold, places, width = kernels.features.fold, self.places.numpy(), self.width
        return lambda x: fold(require_inputs(x, len(places)), places, width)


def require_inputs(x: Rows, expected: int) -> Rows:
    if x.shape[-1] != expected:
        raise ValueError(f"a context has {x.shape[-1]} numbers, but earlier ones had {expected}")
    return x

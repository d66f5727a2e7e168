"""Scaling that outliers, constant columns and mixed units do not spoil."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.features.maps.steps import CLIP, Fitted, OnArrays, require_inputs

LEAST_REACH = 10.0  # median deviations, within which no value is an outlier
FEWEST_VARIED = 3  # values off its median, below which a column is quiet: one may be an outlier
FEWEST_TO_WAKE = 8  # the same in a review, which cannot be taken back
SAME_UNIT = 2.5  # columns within this factor of the median one are taken to share its unit


class Moments(NamedTuple):
    """Of each column, `[inputs]`. `unit` is the usual distance of the values off the centre."""

    centre: Tensor
    deviation: Tensor
    unit: Tensor
    varied: Tensor  # how many values lie off the median


class RobustScale(Fitted):
    """Shifts, scales and clips each column. NaN is left out of the statistics, and stays NaN.

    A column is quiet while too few of its values have differed from its usual one to show its
    unit. It then gives only the sign of the difference, which has no unit, until `review` sees it
    vary. As it was zero until then, nothing that was learned goes stale.
    """

    shift: Tensor
    gain: Tensor
    limit: Tensor
    quiet: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, value in {"shift": 0.0, "gain": 1.0, "limit": CLIP, "quiet": False}.items():
            self.register_buffer(name, torch.full((1,), value, device="cpu"))

    def sizes(self, moments: Moments, loud: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each column's unit and gain, and the size of a quiet column's sign."""
        raise NotImplementedError

    def gather(self, x: Tensor) -> None:
        moments = robust_moments(x)
        loud = moments.varied >= FEWEST_VARIED
        unit, gain, sign = self.sizes(moments, loud)
        self.shift, self.quiet = moments.centre.to(x), ~loud
        self.gain = gain.where(loud, sign / _resolution(self.shift)).to(x)
        self.limit = (CLIP * unit * gain).where(loud, sign).to(x)

    @property
    def has_quiet(self) -> bool:
        return bool(self.quiet.any())

    def review(self, x: Tensor) -> bool:
        """Give a unit to the quiet columns that vary in `x`, whose rows are in order of time."""
        off = (x - self.shift).abs() > _resolution(self.shift)
        waking = self.quiet & (off.sum(0) >= FEWEST_TO_WAKE)
        if not waking.any():
            return False
        usual = ~off & ~x.isnan()
        # A column that keeps coming back to its usual value is sparse, and that stays its zero.
        sparse = (usual & (off.cumsum(0) > 0)).any(0)
        about_usual, afresh = robust_moments(x, self.shift), robust_moments(x)
        moved = ~usual.any(0) & (afresh.varied >= FEWEST_VARIED)
        waking &= sparse | moved
        self.shift = afresh.centre.to(x).where(waking & moved, self.shift)
        unit = afresh.unit.where(moved, about_usual.unit).to(x)
        self.gain = (self.limit / unit).where(waking, self.gain)
        self.limit = (CLIP * self.limit).where(waking, self.limit)
        self.quiet = self.quiet & ~waking
        return bool(waking.any())

    def forward(self, x: Tensor) -> Tensor:
        if self.seen:
            require_inputs(x, self.shift.shape[0])
        scaled = (x - self.shift).mul_(self.gain).clamp_(-self.limit, self.limit)
        return scaled.add_(x, alpha=0)  # infinity is a fault, which clipping must not hide

    @property
    def scaling(self) -> Tensor:
        """The shifts, gains and limits, `[3, inputs]`."""
        return torch.stack([self.shift, self.gain, self.limit])

    def on_arrays(self, like: Tensor) -> OnArrays | None:
        if not self.seen:
            return None
        scale, scaling = kernels.features.scale, self.scaling.to(like).numpy()
        return lambda x: scale(require_inputs(x, scaling.shape[1]), scaling)


class RobustStandardise(RobustScale):
    """Gives each input mean 0 and variance 1."""

    def sizes(self, moments: Moments, loud: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return moments.deviation, 1 / moments.deviation, moments.unit.new_ones(())


class RobustRescale(RobustScale):
    """Centres, and scales to a mean square length of 1.

    Columns of about the same unit, as pixels are, keep their proportions. The others are brought
    to that unit.
    """

    def sizes(self, moments: Moments, loud: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        unit = moments.unit
        if not loud.any():
            return unit, unit, unit.new_tensor(len(unit) ** -0.5)
        ratio = unit[loud].median() / unit
        gain = ratio.where((ratio > SAME_UNIT) | (ratio < 1 / SAME_UNIT), 1)
        length = (gain * moments.deviation)[loud].norm()
        return unit, gain / length, unit[loud].median() / length


def robust_moments(x: Tensor, median: Tensor | None = None) -> Moments:
    """Of `[rows, inputs]`, without outliers. A quiet column's centre is its median.

    An outlier lies over √rows median deviations out, so that alone it would set the variance.
    """
    median = x.nanmedian(0).values.nan_to_num(0) if median is None else median
    offsets = x.double() - median
    off = offsets.abs() > _resolution(median)
    usual = offsets.abs().where(off, torch.nan).nanmedian(0).values.nan_to_num(0)
    kept = ~off | (offsets.abs() <= usual * max(LEAST_REACH, len(x) ** 0.5))
    offsets = offsets.where(kept, torch.nan)
    mean, varied = offsets.nanmean(0), off.sum(0)
    deviation = (offsets - mean).square_().nanmean(0).sqrt()
    unit = (offsets.square_().nansum(0) / (off & kept).sum(0)).sqrt()
    return Moments(median + mean.where(varied >= FEWEST_VARIED, 0), deviation, unit, varied)


def _resolution(values: Tensor) -> Tensor:
    """Differences below this are rounding."""
    return values.abs() * (16 * torch.finfo(values.dtype).eps) + 1e-20

"""Ticks that are few, short and never collide."""

import math
from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import AutoLocator, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

CHARACTER_WIDTH = 0.03  # as a share of a panel's width
STEPS = [1, 2, 5, 10]


def number(value: float) -> str:
    for unit, letter in ((1e9, "G"), (1e6, "M")):
        if abs(value) >= unit:
            return f"{value / unit:g}{letter}".replace("-", "−")
    return f"{round(value, 12) + 0:,g}".replace("-", "−")


def tidy(axis: Axis) -> None:
    """Call once all is drawn. Ticks that a panel has placed itself stay."""
    locator = axis.get_major_locator()
    if axis.get_scale() == "log":
        axis.set_minor_formatter(NullFormatter())
    if isinstance(locator, LogLocator):
        low, high = axis.get_view_interval()
        axis.set_major_locator(_logarithmic(math.log10(high / low)))
    elif isinstance(locator, AutoLocator):
        counts_rounds = axis.get_label_text() == "round"
        axis.set_major_locator(MaxNLocator(6, steps=STEPS, integer=counts_rounds))
    else:
        return
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))


def at_values(axes: Axes, values: Iterable[float]) -> None:
    """A tick on the x axis at each value that has room, from the left."""
    scale = math.log if axes.get_xscale() == "log" else float
    left, right = map(scale, axes.get_xlim())
    kept, taken = {}, -math.inf
    for value in sorted(set(values)):
        label = number(value if value % 1 == 0 else float(f"{value:.3g}"))
        middle = (scale(value) - left) / (right - left)
        half = CHARACTER_WIDTH * (len(label) + 0.5) / 2
        if middle - half > taken:
            kept[value], taken = label, middle + half
    axes.set_xticks(list(kept), list(kept.values()))
    axes.set_xticks([], minor=True)


def _logarithmic(decades: float) -> LogLocator | MaxNLocator:
    if decades < 0.8:
        return MaxNLocator(4, steps=STEPS)
    multiples = (1, 2, 5) if decades < 2 else (1, 3) if decades < 3 else (1,)
    return LogLocator(subs=multiples, numticks=7)

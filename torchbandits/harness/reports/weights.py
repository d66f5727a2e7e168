"""The panels that show q_t, in TensorBoard and in a report, and the look of each map."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from torchbandits.harness.curves import Arrays
from torchbandits.harness.reports import sheets
from torchbandits.harness.reports.sheets import GUIDE, Style, short_label, short_number

Looks = dict[str, Style]  # by the map's name

# Okabe and Ito's colours for colour-blind readers, then five of Paul Tol's.
MAP_COLOURS = (
    *("#009e73", "#cc79a7", "#0072b2", "#e69f00", "#56b4e9", "#d55e00", "#000000"),
    *("#882255", "#999933", "#332288", "#88ccaa", "#997766"),
)
MAP_DASHES = ("-", "--", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (2, 3)), (0, (9, 2)))
REST_COLOUR = "0.7"
NAMED_CURVES, NAMED_ROWS, NAMED_BARS = 5, 9, 13  # more cannot be read
LEFT, TOP, WIDTH, HEIGHT = (
    600,
    40,
    260,
    200,
)  # the heatmap's pixels, which fit a card in TensorBoard
MOST_SPIKES = 500  # the lower ones would not show
BANDED_WEIGHT = 0.2  # bands around lighter maps would only cover the lines


def map_looks(names: Iterable[str], shown: Iterable[str]) -> Looks:
    """A look of its own for each of the maps that are `shown`, out of all `names`.

    While the colours last, a map has that of its place in `names`, so it keeps it in every picture.
    """
    names = list(dict.fromkeys(names))
    looks = itertools.cycle(itertools.product(MAP_DASHES, MAP_COLOURS))
    ordered = names if len(names) <= len(MAP_COLOURS) else dict.fromkeys(shown)
    return {n: {"color": c, "linestyle": d} for n, (d, c) in zip(ordered, looks, strict=False)}


class Weights:
    """A job's q_t, whose `values` are `[samples, maps]`.

    They are the mean over runs. That would hide each run's own true map, so if there are
    `true_maps`, they are the first run's.
    """

    def __init__(self, curves: Arrays, names: Sequence[str], true_maps: list[int] | None) -> None:
        self.rounds, self.by_run = curves["sample_rounds"], curves.get("q_by_run")
        self.names, self.true_map = names, true_maps[0] if true_maps else None
        self.values = curves["q_first_run" if true_maps else "q"]
        self.whose = "first run" if true_maps else "mean over runs"

    def leaders(self, count: int = NAMED_CURVES, row: int | None = None) -> list[int]:
        """The true map, then those of high weight: in one `row`, or on the way and at the end."""
        standing = self.values.mean(0) + self.values[-1] if row is None else self.values[row].copy()
        if self.true_map is not None:
            standing[self.true_map] = np.inf
        count += len(standing) == count + 1  # a rest of one has a name too
        return np.argsort(-standing, kind="stable")[:count].tolist()

    def draw_curves(self, looks: Looks, own_legend: bool, axes: Axes) -> None:
        """A line for each leading map. Around a heavy one lies the middle 80% of the runs."""
        shown = sorted(self.leaders())
        labels, curves = self._with_rest(shown, "all other maps")
        styles = [*(looks[self.names[j]] for j in shown), GUIDE]
        for label, curve, style in zip(labels, curves, styles, strict=False):
            axes.plot(self.rounds, curve, label=label, **style)
        by_run = self.by_run if self.true_map is None else None
        if by_run is not None and by_run.shape[-1] == len(self.names):
            for j in (j for j in shown if self.values[-1, j] >= BANDED_WEIGHT):
                low, high = np.quantile(by_run[..., j], [0.1, 0.9], axis=0)
                sheets.draw_band(axes, self.rounds, low, high, looks[self.names[j]]["color"])
        axes.set(xlabel="round", xscale="log", ylabel=f"weight, {self.whose}", ylim=(-0.02, 1.02))
        if own_legend:
            sheets.legend_below(axes)

    def heatmap(self) -> NDArray:
        """A sample colours the rounds since the one before it.

        This is drawn every few seconds, and Matplotlib would take ten times as long.
        """
        (labels, rows), last = self._with_rest(sorted(self.leaders(NAMED_ROWS))), self.rounds[-1]
        image = Image.new("RGB", (2 * LEFT, 2 * HEIGHT), "white")
        samples = np.searchsorted(self.rounds, (np.arange(WIDTH) + 0.5) / WIDTH * last)
        image.paste(
            _coloured(rows[:, samples] ** 0.5, WIDTH), (LEFT, TOP)
        )  # small weights show too
        image.paste(_coloured(np.linspace([1], [0], HEIGHT), 14), (LEFT + WIDTH + 8, TOP))
        for row, label in enumerate(labels):
            _write(image, -0.03, (row + 0.5) / len(labels), label, "rm")
        for weight in (0, 0.1, 0.25, 0.5, 1):
            _write(image, 1.11, 1 - weight**0.5, f"{weight:g}", "lm")
        for tick in MaxNLocator(3 if last < 10**5 else 2, integer=True).tick_values(0, last):
            if 0 <= tick <= last:
                _write(image, tick / last, 1.02, short_number(tick), "ma")
        _write(image, 0.5, 1.13, "round", "ma")
        _write(image, 0.5, -0.06, f"Weight of each map ({self.whose})", "ms")
        return sheets.trimmed(image)

    def draw_bars(self, wanted: int | None, looks: Looks, colour: str, axes: Axes) -> None:
        """At the sampled round that is nearest to `wanted`, or at the last."""
        row = -1 if wanted is None else int(np.abs(self.rounds - wanted).argmin())
        weights, count = self.values[row], len(self.names)
        label = f"weight at round {self.rounds[row]:,},\n{self.whose}"
        if self.true_map is not None and count > NAMED_BARS + 1:  # they are lists of polynomials
            maps, true = np.argsort(-weights)[:MOST_SPIKES], self.true_map
            axes.vlines(maps, 0, weights[maps], colour, linewidth=np.clip(120 / count, 0.9, 6))
            axes.plot(true, weights[true], "k*", markersize=7, clip_on=False, label="true map")
            axes.set(xlabel="map", ylabel=label, xlim=(-0.03 * count, 1.03 * count), ylim=(0, None))
            return
        shown = sorted(self.leaders(NAMED_BARS, row))
        labels, rows = self._with_rest(shown)
        _bars(axes, labels, rows[:, row], [looks.get(self.names[j]) for j in shown], "{:.2f}")
        axes.set(xlabel=label, xlim=(0, 1.2), xticks=[0, 0.5, 1])

    def _with_rest(self, shown: list[int], rest: str = "") -> tuple[list[str], NDArray]:
        """Labels and weights, `[labels, samples]`: of the maps `shown`, and of the rest as one."""
        labels = [short_label(self.names[j]) + " (true)" * (j == self.true_map) for j in shown]
        rows = self.values[:, shown].T
        if others := len(self.names) - len(shown):
            labels.append(rest or f"the other {others:,}")
            rows = np.vstack([rows, (1 - rows.sum(0)).clip(min=0)])
        return labels, rows


def draw_alone(alone: dict[str, float], looks: Looks, axes: Axes) -> None:
    """The regret of one agent on each map alone, for the maps that did best."""
    kept = sorted(alone, key=alone.__getitem__)[: NAMED_BARS + 1]
    best = {name: regret for name, regret in alone.items() if name in kept}
    _bars(axes, [*map(short_label, best)], best.values(), [*map(looks.get, best)], "{:.4g}")
    which = f"the best {len(best)} of {len(alone):,} maps" if len(best) < len(alone) else "each map"
    axes.set_xlabel(f"final regret of {which} alone")


def _bars(
    axes: Axes, labels: list[str], values: Iterable[float], looks: list[Style | None], form: str
) -> None:
    """A map with no line, or with a dashed one, has no colour of its own."""
    colours = [s["color"] if s and s["linestyle"] == "-" else REST_COLOUR for s in [*looks, None]]
    axes.bar_label(axes.barh(range(len(labels)), list(values), color=colours), fmt=form, padding=2)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.4, -0.6), xmargin=0.15)


def _coloured(levels: NDArray, width: int) -> Image.Image:
    image = Image.fromarray(colormaps["viridis"](levels, bytes=True))
    return image.resize((width, HEIGHT), Image.Resampling.NEAREST)


def _write(image: Image.Image, x: float, y: float, text: str, anchor: str) -> None:
    """`x` and `y` are shares of the heatmap. TensorBoard shrinks it, which breaks thin letters."""
    bold = FontProperties(family=sheets.font_families(text)[-1:], weight="bold")
    font = ImageFont.truetype(findfont(bold), 15)
    ImageDraw.Draw(image).text((LEFT + x * WIDTH, TOP + y * HEIGHT), text, "black", font, anchor)

"""The pictures that TensorBoard shows, and how any picture shows a map: its name and colour."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager, get_data_path
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from torchbandits.harness.escape import for_figure, one_line

Style = dict[str, Any]

USUAL_FONT = "DejaVu Sans"  # it comes with Matplotlib
LONGEST_LABEL = 32
NAMED_CURVES = 5
# Okabe and Ito's colours for colour-blind readers, then five of Paul Tol's.
MAP_COLOURS = (
    *("#009e73", "#cc79a7", "#0072b2", "#e69f00", "#56b4e9", "#d55e00", "#000000"),
    *("#882255", "#999933", "#332288", "#88ccaa", "#997766"),
)
MAP_DASHES = ("-", "--", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (2, 3)), (0, (9, 2)))
GUIDE: Style = {"color": "black", "linestyle": ":", "linewidth": 0.8}

MOST_ROWS = 10  # of the heatmap; more cannot be read on a card in TensorBoard
# In pixels. TensorBoard shrinks a picture to its card without smoothing, which breaks small text.
FONT_SIZE, GAP, LINE, WIDTH, HEIGHT, BAR = 16, 8, 26, 260, 200, 14
SCALE_TICKS = (0, 0.1, 0.25, 0.5, 1)


def map_styles(names: Iterable[str], shown: Iterable[str]) -> dict[str, Style]:
    """A look of its own for each of the maps that are `shown`, out of all `names`.

    While the colours last, a map has that of its place in `names`, so it keeps it in every picture.
    """
    names = list(dict.fromkeys(names))
    looks = itertools.cycle(itertools.product(MAP_DASHES, MAP_COLOURS))
    ordered = names if len(names) <= len(MAP_COLOURS) else dict.fromkeys(shown)
    return {n: {"color": c, "linestyle": d} for n, (d, c) in zip(ordered, looks, strict=False)}


def leading_maps(weights: NDArray, true_map: int | None, count: int = NAMED_CURVES) -> list[int]:
    """Those of high weight over the rounds, `[rounds, maps]`, or at the end; and the true one."""
    standing = weights.mean(0) + weights[-1]
    if true_map is not None:
        standing[true_map] = np.inf
    count += len(standing) == count + 1  # a rest of one has a name too
    return np.argsort(-standing, kind="stable")[:count].tolist()


def draw_leaders(
    axes: Axes, rounds: NDArray, weights: NDArray, styles: Mapping[int, Style], whose: str
) -> None:
    """A line for each map that `styles` has the position of, and one for all others together."""
    for position, style in styles.items():
        axes.plot(rounds, weights[:, position], **style)
    if weights.shape[1] > len(styles):
        rest = (1 - weights[:, list(styles)].sum(1)).clip(min=0)
        axes.plot(rounds, rest, label="all other maps", **GUIDE)
    axes.set(xlabel="round", ylabel=f"weight, {whose}", ylim=(-0.02, 1.02))


def leaders_picture(
    rounds: NDArray,
    weights: NDArray,
    names: Sequence[str],
    true_map: int | None,
    looks: Mapping[str, Style],
) -> NDArray:
    """TensorBoard's own charts give one colour to a job, and so to all of its maps."""
    shown = leading_maps(weights, true_map)
    styles = {j: looks[names[j]] | {"label": map_label(names, j, true_map)} for j in shown}
    figure = Figure(figsize=(4.2, 4.4), dpi=100)
    axes = figure.add_axes((0.16, 0.42, 0.79, 0.55))
    draw_leaders(axes, rounds, weights, styles, whose_weights(true_map))
    figure.legend(loc="lower center", frameon=False, labelspacing=0.25)
    return _pixels(figure)


def weights_heatmap(
    rounds: NDArray, weights: NDArray, names: Sequence[str], true_map: int | None
) -> NDArray:
    """`weights` is `[rounds, models]`. A sample colours the rounds since the one before it.

    This is drawn every few seconds, so it has no `Axes`, which would take most of the time.
    """
    shown = sorted(leading_maps(weights, true_map, MOST_ROWS - 1))
    labels, rows = [map_label(names, j, true_map) for j in shown], weights[:, shown].T
    if others := len(names) - len(shown):
        labels, rows = [*labels, f"the other {others:,}"], np.vstack([rows, 1 - rows.sum(0)])
    left = 2 * GAP + int(0.62 * FONT_SIZE * max(map(_width, labels)))
    width, height, top = left + WIDTH + 80, HEIGHT + 3 * LINE + GAP, LINE + GAP
    figure = Figure(figsize=((width + 0.5) / 72, (height + 0.5) / 72), dpi=72, facecolor="white")

    def write(x: float, y: float, text: str, across: str, down: str = "center_baseline") -> None:
        figure.text(x / width, 1 - y / height, text, size=FONT_SIZE, ha=across, va=down)

    for row, label in enumerate(labels):
        write(left - GAP, top + HEIGHT * (row + 0.5) / len(labels), label, "right")
    spans = 2 if rounds[-1] >= 10**5 else 3  # long numbers need room
    ticks = MaxNLocator(spans, integer=True).tick_values(0, rounds[-1])
    marks = {left + int((WIDTH - 1) * t / rounds[-1]): t for t in ticks if 0 <= t <= rounds[-1]}
    for x, tick in marks.items():
        write(x, top + HEIGHT + GAP, f"{tick:,.0f}", "center", "top")
    for tick in SCALE_TICKS:
        write(left + WIDTH + BAR + 2 * GAP, top + HEIGHT * (1 - tick**0.5), f"{tick:g}", "left")
    write(width / 2, GAP, f"Weight of each map ({whose_weights(true_map)})", "center", "top")
    write(left + WIDTH / 2, top + HEIGHT + LINE + 4, "round", "center", "top")
    pixels, across = _pixels(figure), (np.arange(WIDTH) + 0.5) / WIDTH * rounds[-1]
    cells = rows[np.arange(HEIGHT) * len(rows) // HEIGHT][:, np.searchsorted(rounds, across)]
    body = pixels[top : top + HEIGHT, left:]
    body[:, :WIDTH] = _coloured(cells)
    body[:, WIDTH + GAP : WIDTH + GAP + BAR] = _coloured(np.linspace(1, 0, HEIGHT)[:, None] ** 2)
    pixels[top + HEIGHT : top + HEIGHT + 4, list(marks)] = 0
    return pixels


def confidence_ellipse(outline: NDArray, estimate: NDArray, truth: NDArray) -> NDArray:
    """`outline` is `[points, 2]`, and the others are `[2]`."""
    figure = Figure(figsize=(5, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.fill(*outline.T, alpha=0.25, label="confidence set")
    axes.plot(*estimate, "o", label="estimate")
    axes.plot(*truth, "*", markersize=14, label="θ*")
    axes.set(xlabel="θ₁", ylabel="θ₂", title="Confidence set (first run)")
    axes.set_aspect("equal", adjustable="datalim")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return _pixels(figure)


def whose_weights(true_map: int | None) -> str:
    """A mean would hide each run's own true map."""
    return "mean over runs" if true_map is None else "first run"


def map_label(names: Sequence[str], position: int, true_map: int | None) -> str:
    return short_label(names[position]) + " (true)" * (position == true_map)


def short_label(name: str) -> str:
    """For Matplotlib."""
    if len(name) > LONGEST_LABEL:
        name = f"{name[: LONGEST_LABEL // 2]}…{name[1 - LONGEST_LABEL // 2 :]}"
    return plain_text(name)


def plain_text(text: str) -> str:
    """For Matplotlib. A character that no font has is written as its number, so names differ."""
    return for_figure("".join(s if _family(s) else f"<U+{ord(s):X}>" for s in one_line(text)))


def pick_fonts(figure: Figure) -> None:
    """Matplotlib tries a list of families for each character, so names may be in any script."""
    for text in figure.findobj(Text):
        families = (_family(sign) for sign in text.get_text() if sign != "\n")
        text.set_fontfamily(list(dict.fromkeys([USUAL_FONT, *filter(None, families)])))


@cache
def _family(sign: str) -> str | None:
    """An installed one that has this character. Matplotlib's others are for formulas."""
    own, fonts = get_data_path(), font_manager.fontManager.ttflist
    files = {font.name: font.fname for font in fonts if own not in font.fname}
    usual = f"{own}/fonts/ttf/DejaVuSans.ttf"
    candidates = [(USUAL_FONT, usual), *sorted(files.items())]
    return next((name for name, file in candidates if ord(sign) in _characters(file)), None)


@cache
def _characters(file: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(file).get_charmap())
    except (OSError, RuntimeError):  # Matplotlib's list outlives a font that was removed
        return frozenset()


def _width(label: str) -> float:
    """In average characters."""
    return sum(1.7 if ord(s) >= 0x2E80 or s in "mwMW" else 1.2 if s.isupper() else 1 for s in label)


def _coloured(weights: NDArray) -> NDArray:
    """The square root lets small weights show."""
    return colormaps["viridis"](np.sqrt(weights.clip(0, 1)), bytes=True)[..., :3]


def _pixels(figure: Figure) -> NDArray:
    """`[height, width, 3]`"""
    pick_fonts(figure)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]

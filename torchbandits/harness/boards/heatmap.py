"""q_t as a picture of maps by rounds. Pillow draws it, as Matplotlib is too slow to do so often."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from torchbandits.harness.boards.fonts import font_for
from torchbandits.harness.boards.pictures import shortened

MOST_ROWS = 8  # more cannot be read on a card in TensorBoard
# In pixels. TensorBoard shrinks a picture to its card without smoothing, which breaks small text.
FONT_SIZE, GAP, LINE, WIDTH, HEIGHT, BAR = 16, 8, 26, 260, 180, 14
SCALE_TICKS = (0, 0.1, 0.25, 0.5, 1)


def weights_heatmap(
    rounds: NDArray, weights: NDArray, names: Sequence[str], true_map: int | None
) -> Image.Image:
    """`weights` is `[rounds, models]`. A sample colours the rounds since the one before it."""
    labels, rows = leading_rows(weights, names, true_map)
    left = 2 * GAP + max(int(_font(label).getlength(label)) for label in labels)
    image = Image.new("RGB", (left + WIDTH + 80, HEIGHT + 3 * LINE + GAP), "white")
    top, draw = LINE + GAP, ImageDraw.Draw(image)

    def write(x: float, y: float, text: str, anchor: str) -> None:
        draw.text((x, y), text, "black", _font(text), anchor)

    columns = np.searchsorted(rounds, (np.arange(WIDTH) + 0.5) / WIDTH * rounds[-1])
    image.paste(_coloured(rows[:, columns], WIDTH), (left, top))
    for row, label in enumerate(labels):
        write(left - GAP, top + HEIGHT * (row + 0.5) / len(labels), label, "rm")
    spans = 2 if rounds[-1] >= 10**5 else 3  # long numbers need room
    for tick in MaxNLocator(spans, integer=True).tick_values(0, rounds[-1]):
        if 0 <= tick <= rounds[-1]:
            x = left + (WIDTH - 1) * tick / rounds[-1]
            draw.line([x, top + HEIGHT, x, top + HEIGHT + 4], "black")
            write(x, top + HEIGHT + GAP, f"{tick:,.0f}", "mt")
    image.paste(_coloured(np.linspace(1, 0, HEIGHT)[:, None] ** 2, BAR), (left + WIDTH + GAP, top))
    for tick in SCALE_TICKS:
        write(left + WIDTH + BAR + 2 * GAP, top + HEIGHT * (1 - tick**0.5), f"{tick:g}", "lm")
    whose = "mean over runs" if true_map is None else "first run"
    write(image.width / 2, GAP, f"Weight of each map ({whose})", "mt")
    write(left + WIDTH / 2, top + HEIGHT + LINE + 4, "round", "mt")
    return image


def leading_rows(
    weights: NDArray, names: Sequence[str], true_map: int | None
) -> tuple[list[str], NDArray]:
    """A label and a row, `[rounds]`, for each map of high peak and last weight, and the rest."""
    standing = weights.max(0) + weights[-1]
    if true_map is not None:
        standing[true_map] = np.inf
    shown = np.argsort(-standing, kind="stable")[:MOST_ROWS]
    shown = shown[np.argsort(-weights[-1, shown], kind="stable")]
    labels = [("(true) " if j == true_map else "") + shortened(names[j]) for j in shown]
    rows = weights[:, shown].T
    if others := len(names) - len(shown):
        return [*labels, f"the other {others:,}"], np.vstack([rows, 1 - rows.sum(0)])
    return labels, rows


def _coloured(weights: NDArray, width: int) -> Image.Image:
    """The square root lets small weights show."""
    pixels = colormaps["viridis"](np.sqrt(weights.clip(0, 1)), bytes=True)[..., :3]
    return Image.fromarray(pixels).resize((width, HEIGHT), Image.Resampling.NEAREST)


def _font(text: str) -> ImageFont.FreeTypeFont:
    return _opened(font_for(text))


@cache
def _opened(file: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, FONT_SIZE)

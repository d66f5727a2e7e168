"""How figures are made: panels at the size of a paper's columns, their legend, ticks and fonts."""

import io
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager, get_data_path, style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray
from PIL import Image, ImageOps

from torchbandits.files import replacing
from torchbandits.harness.escape import natural_order, one_line

Panel = Callable[[Axes], None]
Style = dict[str, Any]

MOST_PANELS, PANELS_ACROSS = 24, 3
LONE_PANEL, PANEL = (4.6, 2.9), (3.4, 2.5)  # inches
LEGEND_ROW, LEGEND_KEY, LEGEND_CHARACTER = 0.17, 0.6, 0.062  # inches
LONGEST_LINE, LONGEST_LABEL = 44, 32  # characters of a title or a legend's entry, and of a name
USUAL_FONT = "DejaVu Sans"  # it comes with Matplotlib
GUIDE: Style = {"color": "black", "linestyle": ":", "linewidth": 0.8}
LOOK = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titley": 1.0,  # to find a place takes long
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.handlelength": 3.4,
    "legend.columnspacing": 1.2,
    "figure.dpi": 160,
    "text.parse_math": False,  # a name may hold dollar signs
    "pdf.fonttype": 42,  # text stays text, and publishers refuse the default, Type 3
}


class NotebookFigure(Figure):
    """A notebook shows a plain `Figure` only once pyplot has been loaded."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        with own_look():
            self.savefig(png, format="png", dpi=120)
        return png.getvalue()


@dataclass
class Sheet:
    """`panels` draws each panel, by its title. Whatever they label goes in the legend."""

    name: str
    panels: Mapping[str, Panel]
    note: str = ""
    height: float = 0  # of a panel in inches, where it needs more than the usual

    def save(self, folder: Path, kinds: Sequence[str] = ("pdf", "png")) -> None:
        figure = self.figure()
        for kind in kinds:
            with own_look(), replacing(folder / f"{self.name}.{kind}") as scratch:
                figure.savefig(scratch, metadata={"CreationDate": None})

    def figure(self) -> Figure:
        count = min(len(self.panels), MOST_PANELS)
        across = 2 if count == 4 else min(count, PANELS_ACROSS)
        down = math.ceil(count / across)
        width, height = LONE_PANEL if count == 1 else PANEL
        cut = f"The first {count} of {len(self.panels)} panels" * (count < len(self.panels))
        with own_look():
            size = width * across, max(height, self.height) * down
            figure = NotebookFigure(figsize=size, layout="constrained")
            for place, title in enumerate(list(self.panels)[:count], 1):
                axes = figure.add_subplot(down, across, place, title=_wrapped(plain_text(title)))
                self.panels[title](axes)
            _add_shared_legend(figure)
            if note := ". ".join(filter(None, [self.note, cut])):
                figure.suptitle(note, fontsize="medium")
            _finish(figure)
            figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
            figure.set_layout_engine(None)  # once serves both files
        return figure


def picture(panel: Panel) -> NDArray:
    """For TensorBoard, `[height, width, 3]`. Wide margins are cut off, as a layout takes long."""
    with own_look():
        figure = Figure(figsize=(4.4, 3.6), dpi=135)
        panel(figure.add_axes((0.2, 0.42, 0.6, 0.5)))
        canvas = _finish(figure)
        canvas.draw()
    return trimmed(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))


def trimmed(image: Image.Image) -> NDArray:
    """Its pixels, with a narrow white margin around what is drawn."""
    return np.array(ImageOps.expand(image.crop(ImageOps.invert(image).getbbox()), 8, "white"))


def own_look() -> AbstractContextManager[Any]:
    """Whatever the user's matplotlibrc says."""
    return style.context(["default", LOOK])


def draw_band(axes: Axes, x: NDArray, low: NDArray, high: NDArray, colour: str) -> None:
    axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)


def legend_below(axes: Axes) -> None:
    """One of the panel's own, which the sheet's then leaves out."""
    place: Style = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 3.6}
    longest = max(map(len, axes.get_legend_handles_labels()[1]))
    axes.legend(
        ncols=1 + (longest <= LONGEST_LABEL // 2), handlelength=2, labelspacing=0.25, **place
    )


def _add_shared_legend(figure: Figure) -> None:
    """In as many columns as fit. The figure grows by its height."""
    entries: dict[str, Any] = {}
    for axes in (axes for axes in figure.axes if not axes.get_legend()):
        handles, names = axes.get_legend_handles_labels()
        entries |= zip(map(_wrapped, names), handles, strict=True)
    if not entries:
        return
    labels = sorted(entries, key=natural_order) if len(figure.axes) > 1 else list(entries)
    labels.sort(key=lambda label: np.any(entries[label].get_linewidth() == GUIDE["linewidth"]))
    lines = "\n".join(labels).splitlines()
    column = LEGEND_KEY + LEGEND_CHARACTER * max(map(len, lines))
    rows = math.ceil(len(labels) / max(1, figure.get_figwidth() // column))
    columns = math.ceil(len(labels) / rows)
    handles = [entries[label] for label in labels]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW * (len(lines) / columns + 1))


def _wrapped(text: str) -> str:
    """After a comma if that will do, so that a setting stays with its value."""
    lines: list[str] = []
    for phrase in re.split("(?<=,) ", text):
        if lines and len(lines[-1]) + len(phrase) < LONGEST_LINE:
            lines[-1] += f" {phrase}"
        else:
            lines += textwrap.wrap(phrase, LONGEST_LINE, break_on_hyphens=False)
    return "\n".join(lines)


def _finish(figure: Figure) -> FigureCanvasAgg:
    """Once all is drawn, place the ticks that no panel has, and find fonts for any script."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        axis.set_minor_locator(NullLocator())
        if not isinstance(axis.get_major_locator(), FixedLocator):
            _place_ticks(axis)
    for text in figure.findobj(Text):
        text.set_fontfamily(font_families(text.get_text()))
    return FigureCanvasAgg(figure)


def _place_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log":
        multiples = (1, 2, 5) if high < 100 * low else (1, 3) if high < 2_000 * low else (1,)
        axis.set_major_locator(LogLocator(subs=multiples, numticks=7))
    elif axis.get_scale() == "linear":
        whole, spans = axis.get_label_text() == "round", 6 if high < 10**4 else 4
        axis.set_major_locator(MaxNLocator(spans, steps=[1, 2, 5, 10], integer=whole))
    axis.set_major_formatter(lambda value, _: short_number(value))


def short_number(value: float) -> str:
    unit, letter = (1e9, "G") if abs(value) >= 1e9 else (1e6, "M") if abs(value) >= 1e6 else (1, "")
    return f"{round(value / unit, 12) + 0:,g}{letter}".replace("-", "−")


def short_label(name: str) -> str:
    if len(name) > LONGEST_LABEL:
        name = f"{name[: LONGEST_LABEL // 2]}…{name[1 - LONGEST_LABEL // 2 :]}"
    return plain_text(name)


def plain_text(text: str) -> str:
    """A character that no font has is written as its number, so that names still differ."""
    text = re.sub("^_", " _", one_line(text))  # Matplotlib would hide such a label
    return "".join(sign if _family(sign) else f"<U+{ord(sign):X}>" for sign in text)


def font_families(text: str) -> list[str]:
    """The usual one, and any others that its characters need."""
    return list(dict.fromkeys([USUAL_FONT, *filter(None, map(_family, one_line(text)))]))


@cache
def _family(sign: str) -> str | None:
    """An installed one that has this character. Matplotlib's others are for formulas."""
    own, fonts = get_data_path(), font_manager.fontManager.ttflist
    files = {font.name: font.fname for font in fonts if own not in font.fname}
    for name, file in [(USUAL_FONT, f"{own}/fonts/ttf/DejaVuSans.ttf"), *sorted(files.items())]:
        with suppress(OSError, RuntimeError):  # Matplotlib's list outlives a font that was removed
            if FT2Font(file).get_char_index(ord(sign)):
                return name
    return None

"""A figure of panels, at the size of a paper's columns, with its legend below them."""

import math
import re
import textwrap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from torchbandits.files import replacing
from torchbandits.harness.boards.fonts import USUAL_FONT, font_for
from torchbandits.harness.boards.pictures import plain_text
from torchbandits.harness.reports.drawing import ticks

MOST_PANELS = 24
PANELS_ACROSS = 3
LONE_PANEL, PANEL = (4.6, 2.9), (3.4, 2.5)  # inches
LEGEND_ROW, LEGEND_KEY, LEGEND_CHARACTER = 0.17, 0.6, 0.062  # inches
LONGEST_LINE = 44  # characters of a title or a legend's entry
BELOW_PANEL: dict[str, Any] = {
    "loc": "upper center",
    "bbox_to_anchor": (0.5, 0),
    "borderaxespad": 3.6,
}
LOOK = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.handlelength": 3.4,
    "legend.columnspacing": 1.2,
    "figure.dpi": 160,
    "pdf.fonttype": 42,  # text stays text, and publishers refuse the default, Type 3
}

Panel = Callable[[Axes], None]


@dataclass
class Sheet:
    """`panels` draws each panel, by its title. Whatever they label goes in the legend."""

    name: str
    panels: Mapping[str, Panel]
    shares_legend: bool = True
    note: str = ""

    def save(self, folder: Path) -> str:
        """Write the PDF and the PNG, and return the name of the PNG."""
        with own_look():
            figure = self.figure()
            with replacing(folder / f"{self.name}.pdf") as scratch:
                figure.savefig(scratch, metadata={"CreationDate": None})
            with replacing(folder / f"{self.name}.png") as scratch:
                figure.savefig(scratch)
        return f"{self.name}.png"

    def figure(self) -> Figure:
        count = min(len(self.panels), MOST_PANELS)
        across = 2 if count == 4 else min(count, PANELS_ACROSS)
        down = math.ceil(count / across)
        width, height = LONE_PANEL if count == 1 else PANEL
        figure = Figure(figsize=(width * across, height * down), layout="constrained")
        FigureCanvasAgg(figure)
        for place, title in zip(range(1, count + 1), self.panels, strict=False):
            axes = figure.add_subplot(down, across, place, title=_wrapped(plain_text(title)))
            self.panels[title](axes)
            ticks.tidy(axes.xaxis)
            ticks.tidy(axes.yaxis)
        if self.shares_legend:
            _add_shared_legend(figure)
        else:
            _add_own_legends(figure, width, down)
        cut = f"The first {count} of {len(self.panels)} panels" if count < len(self.panels) else ""
        if note := ". ".join(filter(None, [self.note, cut])):
            figure.suptitle(note, fontsize="medium")
        _pick_fonts(figure)
        figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
        figure.set_layout_engine(None)  # once serves both files
        return figure


def own_look() -> AbstractContextManager[Any]:
    """Whatever the user's matplotlibrc says."""
    return style.context(["default", LOOK])


def _add_shared_legend(figure: Figure) -> None:
    if entries := _entries(figure.axes):
        columns, height = _legend_shape(list(entries), figure.get_figwidth())
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + height)


def _add_own_legends(figure: Figure, width: float, rows: int) -> None:
    heights = [0.0]
    for axes in figure.axes:
        if entries := _entries([axes]):
            columns, height = _legend_shape(list(entries), 0.85 * width)
            axes.legend(entries.values(), entries, ncols=columns, handlelength=2, **BELOW_PANEL)
            heights.append(height)
    figure.set_figheight(figure.get_figheight() + rows * max(heights))


def _entries(panels: list[Axes]) -> dict[str, Any]:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in panels)
    return {_wrapped(label): handle for each in pairs for handle, label in each}


def _legend_shape(labels: list[str], width: float) -> tuple[int, float]:
    """How many columns fit, and the legend's height in inches."""
    lines = [line for label in labels for line in label.splitlines()]
    fitting = max(1, int(width / (LEGEND_KEY + LEGEND_CHARACTER * max(map(len, lines)))))
    columns = math.ceil(len(labels) / math.ceil(len(labels) / fitting))
    return columns, LEGEND_ROW * math.ceil(len(lines) / columns) + 0.1


def _wrapped(text: str) -> str:
    """After a comma if that will do, so that a setting stays with its value.

    Never between a backslash and its dollar sign, which would then open a formula.
    """
    lines: list[str] = []
    for phrase in re.split("(?<=,) ", text.replace(r"\$", "\0")):
        if lines and len(lines[-1]) + len(phrase) < LONGEST_LINE:
            lines[-1] += f" {phrase}"
        else:
            lines += textwrap.wrap(phrase, LONGEST_LINE, break_on_hyphens=False)
    return "\n".join(lines).replace("\0", r"\$")


def _pick_fonts(figure: Figure) -> None:
    for text in figure.findobj(Text):
        if (font := font_for(text.get_text().replace("\n", ""))) != USUAL_FONT:
            text.set_fontproperties(FontProperties(fname=font, size=text.get_fontsize()))

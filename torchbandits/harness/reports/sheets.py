"""How a report's figures look: panels at the size of a paper's columns, lines, and ticks."""

import io
import math
import re
import textwrap
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from torchbandits.files import replacing
from torchbandits.harness.pictures import GUIDE, Style, pick_fonts, plain_text
from torchbandits.harness.reports.results import natural_order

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


# Black, and the ten colours of Petroff (2021), who chose them to differ for colour-blind readers.
# Policies that share a colour are seldom compared, and have different markers.
COLOURS = {
    "#000000": ("oracle", "greedy"),
    "#3f90da": ("alexp", "ofu_ecolog"),
    "#ffa90e": ("evidence", "log_ucb"),
    "#bd1f01": ("stacking", "glm_ucb"),
    "#94a4a2": ("naive", "ol2m", "epsilon_greedy"),
    "#832db6": ("corral", "ofulog_r", "neural_ucb"),
    "#a96b59": ("etc", "gloc", "neural_ts"),
    "#e76300": ("alexp_paper", "squarecb", "thompson"),
    "#b9ac70": ("ets", "neural_linear", "uniform"),
    "#717581": ("equal", "ucb"),
    "#92dadd": ("ed2rb", "ts_ecolog"),
}
MARKERS = "os^Dv<>"
USERS_MARKERS = "*PXhpd"
DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (9, 2), (4, 1.2, 1, 1.2, 1, 1.2), (2, 3))

_KNOWN = {
    policy: {"color": colour, "marker": MARKERS[(row + 2 * column) % len(MARKERS)]}
    for row, (colour, policies) in enumerate(COLOURS.items())
    for column, policy in enumerate(policies)
}

CHARACTER_WIDTH = 0.03  # as a share of a panel's width
STEPS = [1, 2, 5, 10]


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
    shares_legend: bool = True
    note: str = ""
    height: float = 0  # of a panel in inches, where it needs more than the usual

    def save(self, folder: Path) -> str:
        """Write the PDF and the PNG, and return the name of the PNG."""
        figure = self.figure()
        with own_look():
            with replacing(folder / f"{self.name}.pdf") as scratch:
                figure.savefig(scratch, metadata={"CreationDate": None})
            with replacing(folder / f"{self.name}.png") as scratch:
                figure.savefig(scratch)
        return f"{self.name}.png"

    def figure(self) -> Figure:
        with own_look():
            return self._drawn()

    def _drawn(self) -> Figure:
        count = min(len(self.panels), MOST_PANELS)
        across = 2 if count == 4 else min(count, PANELS_ACROSS)
        down = math.ceil(count / across)
        width, height = LONE_PANEL if count == 1 else PANEL
        height = max(height, self.height)
        figure = NotebookFigure(figsize=(width * across, height * down), layout="constrained")
        FigureCanvasAgg(figure)
        for place, title in zip(range(1, count + 1), self.panels, strict=False):
            axes = figure.add_subplot(down, across, place, title=_wrapped(plain_text(title)))
            self.panels[title](axes)
            _tidy_ticks(axes.xaxis)
            _tidy_ticks(axes.yaxis)
        if self.shares_legend:
            _add_shared_legend(figure)
        else:
            _add_own_legends(figure, width, down)
        cut = f"The first {count} of {len(self.panels)} panels" if count < len(self.panels) else ""
        if note := ". ".join(filter(None, [self.note, cut])):
            figure.suptitle(note, fontsize="medium")
        pick_fonts(figure)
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
    entries = {_wrapped(label): handle for each in pairs for handle, label in each}
    is_guide = {label: _is_guide(handle) for label, handle in entries.items()}
    ordered = sorted(entries, key=natural_order) if len(panels) > 1 else list(entries)
    return {label: entries[label] for label in sorted(ordered, key=is_guide.__getitem__)}


def _is_guide(handle: Any) -> bool:
    return isinstance(handle, Line2D) and handle.get_linewidth() == GUIDE["linewidth"]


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


def line_styles(policies: dict[str, str]) -> dict[str, Style]:
    """`policies` gives the policy of each line's label. The result is in the legend's order."""
    users = sorted(set(policies.values()) - set(_KNOWN))
    styles, settings = {}, Counter[str]()
    for label in sorted(policies, key=natural_order):
        policy = policies[label]
        look = _KNOWN.get(policy) or _users_look(policy, users.index(policy))
        dashes = DASHES[settings[policy] % len(DASHES)]
        styles[label] = look | {"linestyle": (0, dashes) if dashes else "-"}
        styles[label]["label"] = plain_text(label)
        settings[policy] += 1
    return styles


def _users_look(policy: str, number: int) -> Style:
    """The colour follows from the name alone."""
    colour = list(COLOURS)[zlib.crc32(policy.encode(errors="replace")) % len(COLOURS)]
    marker = USERS_MARKERS[number % len(USERS_MARKERS)]
    return {"color": colour, "marker": marker, "markerfacecolor": "white", "markersize": 6}


def _number(value: float) -> str:
    for unit, letter in ((1e9, "G"), (1e6, "M")):
        if abs(value) >= unit:
            return f"{value / unit:g}{letter}".replace("-", "−")
    return f"{round(value, 12) + 0:,g}".replace("-", "−")


def _tidy_ticks(axis: Axis) -> None:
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
    axis.set_major_formatter(FuncFormatter(lambda value, _: _number(value)))


def ticks_at(axes: Axes, values: Iterable[float]) -> None:
    """A tick on the x axis at each value that has room, from the left."""
    scale = axes.xaxis.get_transform().transform
    left, right = scale(axes.get_xlim())
    kept, taken = {}, -math.inf
    for value in sorted(set(values)):
        label = _number(value if value % 1 == 0 else float(f"{value:.3g}"))
        middle = (scale([value])[0] - left) / (right - left)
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

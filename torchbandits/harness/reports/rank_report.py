"""What `torchbandits-rank` shows of a log: its lift, and a ranking of maps."""

import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from torchbandits.data.logs import Log
from torchbandits.evaluation.off_policy import ESTIMATED_PROPENSITIES, Estimate, LogWarning, lift
from torchbandits.evaluation.ranking import MapScore, Ranking
from torchbandits.harness.errors import listed
from torchbandits.harness.escape import for_markdown, one_line
from torchbandits.harness.records import write_json
from torchbandits.harness.reports import tables
from torchbandits.harness.reports.sheets import GUIDE, Sheet, short_label

NAMES_SHOWN, MAPS_SHOWN = 6, 30
LINE_WIDTH = 100
READINGS = 25  # of the lift, over time
LEADER, OTHER = "tab:blue", "0.6"
TITLES = {
    "clear": "One map predicts rewards best",
    "tied": "The log is too thin to tell the blue maps apart",
    "thin": "The log is too thin to tell",
}


def report_lift(log: Log, baseline: str | int, confidence: float, folder: Path) -> str:
    """Write the lift over a `baseline` as the log grew, and say what it is at the end."""
    where, log = " in first slots" * (log.slot is not None), log.first_slots().in_order()
    rows = np.unique(np.linspace(0, len(log), READINGS + 1).round().astype(int))[1:].tolist()
    position = torch.arange(len(log), device="cpu")
    bare = replace(log, rows=None)  # they would be copied for each reading
    with warnings.catch_warnings(action="ignore", category=LogWarning):
        readings = [lift(bare.where(position < end), baseline, confidence) for end in rows[:-1]]
        readings.append(last := lift(log, baseline, confidence))
    name = "uniform play" if baseline == "uniform" else f"the baseline {baseline}"
    level = f"{100 * confidence:g}% interval"
    path = [{"rows": end, **each._asdict()} for end, each in zip(rows, readings, strict=True)]
    write_json(folder / "lift.json", {"baseline": baseline, **path[-1], "over_time": path})
    panel = partial(_draw_lift, rows, readings, level)
    Sheet("lift", {f"Earned beyond {name}": panel}).save(folder, ["png"])
    value, low, high, *_ = last
    verdict = "more than" if low > 0 else "less than" if high < 0 else "not clearly other than"
    return (
        f"Lift: the logged policy earned {verdict} {name} would have, by {value:+.3g} a decision "
        f"({level} {low:+.3g} to {high:+.3g}), or {value * len(log):+,.0f} in all{where}."
    ) + (f" For that baseline, {doubt}." if (doubt := last.doubt(len(log))) else "")


def _draw_lift(rows: list[int], readings: list[Estimate], level: str, axes: Axes) -> None:
    value, low, high, *_ = np.array(readings).T
    axes.fill_between(
        rows, low, high, color=LEADER, alpha=0.2, lw=0, label=f"{level}, at all times"
    )
    axes.plot(rows, value, color=LEADER, label="lift so far")
    axes.axhline(0, color="black", linewidth=0.8)
    later = slice(
        len(value) // 5, None
    )  # the first intervals are so wide that they flatten the rest
    bottom, top = min(low[later].min(), 0), max(high[later].max(), 0)
    margin = 0.15 * (top - bottom) or 1
    axes.set(xlabel="decisions", ylabel="reward a decision", ylim=(bottom - margin, top + margin))


@dataclass
class RankReport:
    """`config` is the command's, resolved."""

    log: Log
    ranking: Ranking
    config: dict[str, Any]

    def __post_init__(self) -> None:
        self.scores = [*self.ranking.maps, self.ranking.baseline]
        self.loss = "log loss" if self.log.binary else "squared error"
        self.level = f"{100 * self.config['confidence']:g}% interval"
        self.logged_value = float(self.log.first_slots().reward.mean())

    def text(self) -> str:
        return "\n\n".join(self._paragraphs(wrapped, one_line))

    def save(self, folder: Path, about_lift: str) -> None:
        panels = {"Prediction": self._draw_losses}
        if self.ranking.baseline.value is not None:
            panels["Value"] = self._draw_values
        height = 1.4 + 0.22 * min(len(self.scores), MAPS_SHOWN + 1)
        Sheet("ranking", panels, TITLES[self.ranking.verdict], height).save(folder, ["png"])
        text = ["# Feature maps, ranked", *self._paragraphs(for_markdown, for_markdown)]
        figures = ["ranking", "lift"] if about_lift else ["ranking"]
        page = tables.markdown_page(filter(None, [*text, for_markdown(about_lift)]), figures)
        records = list(map(_record, self.scores))
        table = tables.csv_table([*records[0], "format"], records)
        tables.write_files(folder, {"ranking.md": page, "ranking.csv": table})
        content = {
            "verdict": self.ranking.verdict,
            "leaders": [score.name for score in self.ranking.leaders],
            "loss": self.loss,
            "maps": records[:-1],
            "baseline": records[-1],
            "rows": len(self.log),
            "arms": len(self.log.arms),
            "logged_value": self.logged_value,
            "propensities_are_estimated": self.log.estimated,
            "context": self.log.context_names,
            "left_out": dict(self.log.left_out),
            "config": self.config,
        }
        write_json(folder / "ranking.json", content)

    def _paragraphs(self, prose: Callable[[str], str], cell: Callable[[str], str]) -> list[str]:
        """Users' text goes through `prose` in a sentence, and through `cell` in the table."""
        log, digits = self.log, 3 if abs(self.logged_value) < 10 else 6
        columns = {
            "map": "{name}",
            self.loss: "{loss:#.5g}",
            "weight": "{weight:.3f}",
            "lasso norm": "{lasso_norm:.3g}",
            "value": "{value:#.{digits}g}",
            self.level: "{low:#.{digits}g} to {high:#.{digits}g}",
            "effective rows": "{effective_rows:,.0f}",
        }
        rows = [_record(score) | {"digits": digits} for score in self.scores]
        clicks = f" ({int(log.reward.sum()):,} rewards of 1)" if log.binary else ""
        about = (
            f"{Path(self.config['log']['path']).name}: {len(log):,} rows, {len(log.arms):,} arms, "
            f"mean reward {float(log.reward.mean()):.4g}{clicks}. "
            f"Context: {listed(log.context_names, NAMES_SHOWN)}."
        )
        table = tables.markdown_table(columns, rows, cell)
        return [prose(about), table, *map(prose, [self._verdict(), *self._notes()])]

    def _verdict(self) -> str:
        best, *tied = (score.name for score in self.ranking.leaders)
        if self.ranking.verdict == "thin":
            return (
                "The log is too thin to tell: no map predicts rewards clearly better than the arm "
                "alone does. It needs more rows, or maps that see what the reward depends on."
            )
        if others := listed(tied, NAMES_SHOWN):
            return (
                f"{best} predicts rewards best, but the log is too thin to tell it from {others}."
            )
        return f"Deploy {best}: it predicts rewards best, by more than chance."

    def _notes(self) -> list[str]:
        notes, best = [], self.ranking.maps[0]
        if best.value is not None:
            if self.log.estimated:
                notes.append(f"For the values, {ESTIMATED_PROPENSITIES}.")
            if self.log.slot is not None:
                notes.append("The values are those of the first slot.")
            if doubt := best.value.doubt(len(self.log.first_slots())):
                notes.append(f"Do not rely on the value of {best.name}: {doubt}.")
            richer = [s.name for s in self.scores if s.value and s.value.low > best.value.high]
            if richer:
                notes.append(f"Yet the policy of {listed(richer, NAMES_SHOWN)} earns clearly more.")
        if waiting := len(self.log.held_back):
            notes.append(f"The {waiting:,} latest rewards are left out, as others still wait.")
        if self.log.unanswered:
            notes.append(f"{self.log.unanswered:,} decisions have no reward, and are left out.")
        for reason in dict.fromkeys(self.log.left_out.values()):
            names = [name for name, why in self.log.left_out.items() if why == reason]
            notes.append(f"Left out of the context ({reason}): {listed(names, NAMES_SHOWN)}.")
        return notes

    def _rows(self, axes: Axes) -> dict[MapScore, str]:
        """Give the maps that are shown a row each, and return their colours."""
        scores = [*self.ranking.maps[:MAPS_SHOWN], self.ranking.baseline]
        leaders = () if self.ranking.verdict == "thin" else self.ranking.leaders
        axes.set_yticks(range(len(scores)), [short_label(score.name) for score in scores])
        axes.set_ylim(len(scores) - 0.4, -0.6)
        axes.label_outer()
        return {score: LEADER if score in leaders else OTHER for score in scores}

    def _draw_losses(self, axes: Axes) -> None:
        unit = self.ranking.baseline.loss or 1.0
        for row, (score, colour) in enumerate(self._rows(axes).items()):
            axes.barh(row, 100 * (1 - score.loss / unit), color=colour)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_xlabel("loss saved against no context (%)")

    def _draw_values(self, axes: Axes) -> None:
        for row, (score, colour) in enumerate(self._rows(axes).items()):
            if value := score.value:
                ends = [value.low, value.value, value.high]
                axes.plot(ends, [row] * 3, "o-", markevery=[1], color=colour)
        axes.axvline(self.logged_value, label="logging policy", **GUIDE)
        axes.set_xlabel(f"reward of the greedy policy, {self.level}")


def _record(score: MapScore) -> dict[str, Any]:
    value = dict.fromkeys(Estimate._fields) if score.value is None else score.value._asdict()
    return {name: entry for name, entry in vars(score).items() if name != "value"} | value


def wrapped(line: str) -> str:
    return textwrap.fill(one_line(line), LINE_WIDTH, break_on_hyphens=False, break_long_words=False)

"""What `torchbandits-rank` shows of a log: its lift, and a ranking of maps."""

import csv
import textwrap
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchbandits.data.logs import Log
from torchbandits.evaluation.off_policy import ESTIMATED_PROPENSITIES, Estimate, LogWarning, lift
from torchbandits.evaluation.ranking import MapScore, Ranking
from torchbandits.files import replacing
from torchbandits.harness.escape import for_csv, for_markdown
from torchbandits.harness.pictures import pick_fonts, short_label
from torchbandits.harness.records import FORMAT, write_json

NAMES_SHOWN = 6
LINE_WIDTH = 100
READINGS = 25  # of the lift, over time
MAPS_SHOWN = 30
LEADER, OTHER = "tab:blue", "0.6"
TITLES = {
    "clear": "One map predicts rewards best",
    "tied": "The log is too thin to tell the blue maps apart",
    "thin": "The log is too thin to tell",
}


class LiftReport:
    """The lift over a `baseline`, at the end of the log and as the log grew."""

    def __init__(self, log: Log, baseline: str | int, confidence: float) -> None:
        self.log, self.baseline, self.confidence = (
            log.first_slots().in_order(),
            baseline,
            confidence,
        )
        self.rows = np.unique(np.linspace(0, len(self.log), READINGS + 1).round().astype(int))[1:]
        position = torch.arange(len(self.log), device="cpu")
        bare = replace(self.log, rows=None)  # they would be copied for each reading
        self.of_slates = log.slot is not None
        with warnings.catch_warnings(action="ignore", category=LogWarning):
            self.readings = [
                lift(bare.where(position < rows), baseline, confidence) for rows in self.rows[:-1]
            ] + [lift(self.log, baseline, confidence)]

    def sentence(self) -> str:
        value, low, high, *_ = last = self.readings[-1]
        verdict = "more than" if low > 0 else "less than" if high < 0 else "not clearly other than"
        doubt = last.doubt(len(self.log))
        return (
            f"Lift: the logged policy earned {verdict} {self._name()} would have, by {value:+.3g} "
            f"a decision ({100 * self.confidence:g}% interval {low:+.3g} to {high:+.3g}), or "
            f"{value * len(self.log):+,.0f} in all{' in first slots' * self.of_slates}."
            + (f" For that baseline, {doubt}." if doubt else "")
        )

    def record(self) -> dict[str, Any]:
        pairs = zip(self.rows.tolist(), self.readings, strict=True)
        path = [{"rows": rows, **each._asdict()} for rows, each in pairs]
        return {"baseline": self.baseline, **path[-1], "over_time": path}

    def save(self, folder: Path) -> None:
        _save_figure(self._figure(), folder / "lift.png")
        write_json(folder / "lift.json", self.record())

    def _name(self) -> str:
        return "uniform play" if self.baseline == "uniform" else f"the baseline {self.baseline}"

    def _figure(self) -> Figure:
        value, low, high, *_ = np.array(self.readings).T
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes, level = figure.subplots(), f"{100 * self.confidence:g}% interval, at all times"
        axes.fill_between(self.rows, low, high, color=LEADER, alpha=0.2, linewidth=0, label=level)
        axes.plot(self.rows, value, color=LEADER, label="lift so far")
        axes.axhline(0, color="black", linewidth=0.8)
        # The first intervals are so wide that they would flatten the rest.
        later = slice(len(value) // 5, None)
        bottom, top = min(low[later].min(), 0), max(high[later].max(), 0)
        margin = 0.15 * (top - bottom) or 1
        axes.set(
            xlabel="decisions", ylabel="reward a decision", ylim=(bottom - margin, top + margin)
        )
        axes.set_title(f"Earned beyond {short_label(self._name())}")
        axes.legend(frameon=False)
        return figure


@dataclass(frozen=True)
class RankReport:
    """`config` is the command's, resolved."""

    log: Log
    ranking: Ranking
    config: dict[str, Any]
    lift: LiftReport | None

    @property
    def scores(self) -> list[MapScore]:
        return [*self.ranking.maps, self.ranking.baseline]

    def text(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in table
        ]
        about, *notes = (wrapped(line) for line in (self._about(), *self._notes()))
        return "\n".join([about, "", *lines, "", wrapped(self.verdict()), *notes])

    def markdown(self) -> str:
        header, *rows = ([for_markdown(cell) for cell in row] for row in self._table())
        rule = ["---", *["---:"] * (len(header) - 1)]
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        verdict, about, *notes = map(for_markdown, (self.verdict(), self._about(), *self._notes()))
        title = f"<!-- format {FORMAT} -->\n# Feature maps, ranked"
        figure = "![Each map's loss and value](ranking.png)"
        parts = [title, f"**{verdict}**", about, table, *notes, figure]
        if self.lift is not None:
            parts += [for_markdown(self.lift.sentence()), "![The lift over time](lift.png)"]
        return "\n\n".join(parts) + "\n"

    def verdict(self) -> str:
        best, *tied = self.ranking.leaders
        if self.ranking.verdict == "thin":
            return (
                "The log is too thin to tell: no map predicts rewards clearly better than the arm "
                "alone does. It needs more rows, or maps that see what the reward depends on."
            )
        if tied:
            return (
                f"{best.name} predicts rewards best, but the log is too thin to tell it from "
                f"{_listed([score.name for score in tied])}."
            )
        return f"Deploy {best.name}: it predicts rewards best, by more than chance."

    def save(self, folder: Path) -> None:
        records = [_record(score) for score in self.scores]
        with replacing(folder / "ranking.md") as scratch:
            scratch.write_text(self.markdown(), encoding="utf-8")
        with replacing(folder / "ranking.csv") as scratch:
            _write_csv(scratch, records)
        figure = _ranking_figure(self.ranking, self._logged_value(), self.config["confidence"])
        _save_figure(figure, folder / "ranking.png")
        content = {
            "verdict": self.ranking.verdict,
            "leaders": [score.name for score in self.ranking.leaders],
            "loss": self._loss_name(),
            "maps": records[:-1],
            "baseline": records[-1],
            "rows": len(self.log),
            "arms": len(self.log.arms),
            "logged_value": self._logged_value(),
            "propensities_are_estimated": self.log.estimated,
            "context": self.log.context_names,
            "left_out": dict(self.log.left_out),
            "config": self.config,
        }
        write_json(folder / "ranking.json", content)

    def _table(self) -> list[list[str]]:
        header = ["map", self._loss_name(), "weight", "lasso norm"]
        if self.log.propensity is not None:
            header += ["value", f"{100 * self.config['confidence']:g}% interval", "effective rows"]
        return [header, *map(_cells, self.scores)]

    def _about(self) -> str:
        log = self.log
        clicks = f" ({int(log.reward.sum()):,} rewards of 1)" if log.binary else ""
        return (
            f"{Path(self.config['log']['path']).name}: {len(log):,} rows, {len(log.arms):,} arms, "
            f"mean reward {float(log.reward.mean()):.4g}{clicks}. "
            f"Context: {_listed(log.context_names)}."
        )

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
                notes.append(f"Yet the policy of {_listed(richer)} earns clearly more.")
        if waiting := len(self.log.held_back):
            notes.append(f"The {waiting:,} latest rewards are left out, as others still wait.")
        if self.log.unanswered:
            notes.append(f"{self.log.unanswered:,} decisions have no reward, and are left out.")
        for reason in dict.fromkeys(self.log.left_out.values()):
            names = [name for name, why in self.log.left_out.items() if why == reason]
            notes.append(f"Left out of the context ({reason}): {_listed(names)}.")
        return notes

    def _loss_name(self) -> str:
        return "log loss" if self.log.binary else "squared error"

    def _logged_value(self) -> float:
        return float(self.log.first_slots().reward.mean())


def _cells(score: MapScore) -> list[str]:
    weight = "" if score.weight is None else f"{score.weight:.3f}"
    norm = "" if score.lasso_norm is None else f"{score.lasso_norm:.3g}"
    cells = [_printable(score.name), f"{score.loss:#.5g}", weight, norm]
    if score.value is not None:
        value, low, high, effective, _ = score.value
        digits = 3 if abs(value) < 10 else 6
        cells += [f"{value:#.{digits}g}", f"{low:#.{digits}g} to {high:#.{digits}g}"]
        cells.append(f"{effective:,.0f}")
    return cells


def _record(score: MapScore) -> dict[str, Any]:
    value = dict.fromkeys(Estimate._fields) if score.value is None else score.value._asdict()
    return {name: entry for name, entry in vars(score).items() if name != "value"} | value


def _write_csv(path: Path, records: list[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*records[0], "format"])
        writer.writeheader()
        writer.writerows(row | {"name": for_csv(row["name"]), "format": FORMAT} for row in records)


def _save_figure(figure: Figure, path: Path) -> None:
    pick_fonts(figure)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=130)


def _listed(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def wrapped(line: str) -> str:
    return textwrap.fill(
        _printable(line), LINE_WIDTH, break_on_hyphens=False, break_long_words=False
    )


def _printable(text: str) -> str:
    """Replace control characters, with which a name could move the terminal's cursor."""
    return "".join(character if character.isprintable() else " " for character in text)


def _ranking_figure(ranking: Ranking, logged_value: float, confidence: float) -> Figure:
    scores = [*ranking.maps[:MAPS_SHOWN], ranking.baseline]
    leaders = () if ranking.verdict == "thin" else ranking.leaders
    colours = [LEADER if score in leaders else OTHER for score in scores]
    valued = ranking.baseline.value is not None
    figure = Figure(figsize=(5.5 + 4 * valued, 1.6 + 0.3 * len(scores)), layout="constrained")
    axes = figure.subplots(1, 1 + valued, sharey=True, squeeze=False)[0]
    unit = ranking.baseline.loss or 1.0
    axes[0].barh(range(len(scores)), [100 * (1 - s.loss / unit) for s in scores], color=colours)
    axes[0].axvline(0, color="black", linewidth=0.8)
    axes[0].set_yticks(range(len(scores)), [short_label(score.name) for score in scores])
    axes[0].set(xlabel="loss saved against no context (%)", ylim=(len(scores) - 0.4, -0.6))
    if valued:
        _draw_values(axes[1], scores, colours, logged_value)
        axes[1].set_xlabel(f"reward of the greedy policy, {100 * confidence:g}% interval")
    figure.suptitle(TITLES[ranking.verdict])
    return figure


def _draw_values(axes: Axes, scores: list[MapScore], colours: list[str], logged: float) -> None:
    for row, (score, colour) in enumerate(zip(scores, colours, strict=True)):
        if score.value is not None:
            axes.plot([score.value.low, score.value.high], [row, row], color=colour)
            axes.plot(score.value.value, row, "o", color=colour)
    axes.axvline(logged, color="black", linestyle="--", linewidth=0.8, label="logging policy")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)

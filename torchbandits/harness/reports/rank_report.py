"""A ranking of maps as words, a table and files."""

import csv
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchbandits.data.logs import Log
from torchbandits.evaluation.off_policy import ESTIMATED_PROPENSITIES, Estimate
from torchbandits.evaluation.ranking import MapScore, Ranking
from torchbandits.files import replacing
from torchbandits.harness.escape import for_csv, for_markdown
from torchbandits.harness.records import FORMAT, write_json
from torchbandits.harness.reports.rank_figure import ranking_figure

NAMES_SHOWN = 6
LINE_WIDTH = 100


@dataclass(frozen=True)
class RankReport:
    """`config` is the command's, resolved."""

    log: Log
    ranking: Ranking
    config: dict[str, Any]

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
        about, *notes = (_wrapped(line) for line in (self._about(), *self._notes()))
        return "\n".join([about, "", *lines, "", _wrapped(self.verdict()), *notes])

    def markdown(self) -> str:
        header, *rows = ([for_markdown(cell) for cell in row] for row in self._table())
        rule = ["---", *["---:"] * (len(header) - 1)]
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        verdict, about, *notes = map(for_markdown, (self.verdict(), self._about(), *self._notes()))
        title = f"<!-- format {FORMAT} -->\n# Feature maps, ranked"
        figure = "![Each map's loss and value](ranking.png)"
        return "\n\n".join([title, f"**{verdict}**", about, table, *notes, figure]) + "\n"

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
        with replacing(folder / "ranking.png") as scratch:
            figure = ranking_figure(self.ranking, self._logged_value(), self.config["confidence"])
            figure.savefig(scratch, dpi=130)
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


def _listed(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _wrapped(line: str) -> str:
    return textwrap.fill(
        _printable(line), LINE_WIDTH, break_on_hyphens=False, break_long_words=False
    )


def _printable(text: str) -> str:
    """Replace control characters, with which a name could move the terminal's cursor."""
    return "".join(character if character.isprintable() else " " for character in text)

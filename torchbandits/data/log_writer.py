"""The CSV log that `Bandit` writes, and that `read_log` reads with no settings."""

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from torchbandits.features.inputs.contexts import is_row

FORMAT = 1
MARKER = "torchbandits_log"
FIXED_COLUMNS = (MARKER, "id", "time", "arm", "propensity", "reward", "available")
TEXT_COLUMNS = ("id", "time", "available", "text")
CONTEXT_PREFIX = "context."

_FORMULA = re.compile(r"\s*(?![-+]?[\d.]+$)[-=+@']")  # spreadsheets run these; numbers are safe


class LogWriter:
    """Appends one row for each rewarded decision. A row is written whole or not at all."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.columns = self._existing_columns()
        self.file = self.path.open("ab", buffering=0)

    def write(
        self,
        *,
        id: object,
        arm: object,
        propensity: float,
        reward: float,
        context: Any,
        available: Sequence[object] | None = None,
    ) -> None:
        """`context` is a text, a vector or a row; anything else is left out of the log.

        `available` names the arms that were on offer. None means every arm in the whole log.
        """
        cells = _context_cells(context)
        columns = self.columns or [*FIXED_COLUMNS, *cells]
        if new := cells.keys() - columns:
            raise ValueError(f"{self.path.name} has no column {min(new)!r}: start a new log")
        names = "" if available is None else json.dumps([str(name) for name in available])
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        row = [FORMAT, _cell(id), time, _cell(arm), float(propensity), float(reward), names]
        row += [cells.get(name, "") for name in columns[len(FIXED_COLUMNS) :]]
        self._append([row] if self.columns else [columns, row])
        self.columns = columns

    def close(self) -> None:
        self.file.close()

    def _existing_columns(self) -> list[str]:
        if not self.path.is_file() or self.path.stat().st_size == 0:
            return []
        with self.path.open(encoding="utf-8", errors="replace", newline="") as file:
            ours = file.read(len(MARKER)) == MARKER
            file.seek(0)
            header = next(csv.reader(file)) if ours else []
            version = file.readline(100).partition(",")[0]
        if tuple(header[: len(FIXED_COLUMNS)]) != FIXED_COLUMNS or version not in ("", str(FORMAT)):
            raise ValueError(f"{self.path} is not a log of format {FORMAT}: choose another path")
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                raise ValueError(f"{self.path} ends in half a row: remove it, or start a new log")
        return header

    def _append(self, rows: Sequence[Sequence[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(rows)
        data = text.getvalue().encode(errors="replace")
        written = self.file.write(data)
        if written < len(data):
            self.file.truncate(self.file.tell() - written)
            raise OSError(f"there is no room for another row in {self.path}")


def _context_cells(context: Any) -> dict[str, str]:
    if isinstance(context, str):
        return {"text": _cell(context)}
    if is_row(context):
        return {f"{CONTEXT_PREFIX}{name}": _cell(value) for name, value in context.items()}
    if isinstance(context, Tensor):
        context = context.detach().cpu()
        context = (context.float() if context.element_size() < 4 else context).numpy()
    if isinstance(context, np.ndarray | list | tuple) and np.ndim(context) == 1:
        return {f"{CONTEXT_PREFIX}{i}": str(value) for i, value in enumerate(context)}
    return {}


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if (word := str(value)) in ("None", "nan", "<NA>", "NaT") else word
    return ("'" if _FORMULA.match(value) else "") + value.replace("\0", " ")

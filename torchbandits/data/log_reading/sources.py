"""A log's table from a file, a DataFrame or a bandit's rows, and what its layout says by itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import pandas as pd

from torchbandits import limits
from torchbandits.checks import require_count
from torchbandits.data.journal.address import is_store
from torchbandits.data.numbers import NumberFormat
from torchbandits.data.own_log import format as own_format
from torchbandits.data.own_log.format import CONTEXT_PREFIX, LogRow
from torchbandits.data.own_log.reader import read_rows
from torchbandits.data.own_log.table import context_table, frame_of, outcome_table
from torchbandits.data.tables import read_cells, typed_table
from torchbandits.limits import require_within

DSJSON_ROLES = {"arm": "_label_Action", "reward": "_label_cost", "propensity": "_label_probability"}
DSJSON_OFFER, DSJSON_CONTEXT = "a", "c."


@dataclass(frozen=True)
class Source:
    frame: pd.DataFrame
    roles: Mapping[str, str] = field(default_factory=dict)  # for keys that were left as they are
    context_prefix: str = ""  # no column without it is context
    rows: list[LogRow] | None = None  # of a bandit's own log
    vectors: bool = False


def open_source(
    source: Any, as_text: Sequence[Any], last_rows: int | None, options: Mapping[str, Any]
) -> Source:
    """`options` are `read_table`'s. Files of a bandit's own log may come as a list."""
    numbers = NumberFormat(options.get("decimal", "."), options.get("thousands"))
    if last_rows is not None:
        require_count("`last_rows`", last_rows)
    last = slice(-(last_rows or 0), None)
    if isinstance(source, list | tuple) and source and isinstance(source[0], LogRow):
        return _own(list(source[last]), pd.DataFrame(index=range(1, len(source) + 1)).iloc[last])
    if isinstance(source, list | tuple) and source:
        return open_source(_rows_of_files(source, options), as_text, last_rows, options)
    if is_store(source):
        from torchbandits.data.journal.rows import read_store

        return open_source(read_store(source, last_rows), as_text, None, options)
    table = _table(source, options)
    if own_format.MARKER in table.columns:
        return _own(read_rows(table.iloc[last], numbers), table.iloc[last])
    if re.fullmatch(r"(?i)torchbandits.?log", str(table.columns[0])):
        raise ValueError(
            "the header of this bandit's log has been respelled: put it back as it was"
        )
    is_dsjson = set(DSJSON_ROLES.values()) <= set(table.columns)
    roles = DSJSON_ROLES if is_dsjson else {}
    roles = roles | ({"available": DSJSON_OFFER} if is_dsjson and DSJSON_OFFER in table else {})
    if not isinstance(source, pd.DataFrame):
        table = typed_table(table, [*as_text, *roles.values(), "id", "time", "text"], numbers)
    return Source(table.iloc[last], roles, DSJSON_CONTEXT if is_dsjson else "")


def _table(source: Any, options: Mapping[str, Any]) -> pd.DataFrame:
    if isinstance(source, str | PathLike):
        return read_cells(source, **options)
    if not isinstance(source, pd.DataFrame):
        raise ValueError(f"`path` must be a log's file, not {source!r:.40}")
    frame = source.rename(columns=str)
    if frame.empty or frame.columns.has_duplicates:
        raise ValueError("the log's DataFrame needs some rows, and one name for each column")
    require_within(limits.MAX_ROWS, len(frame), "the log", "rows")
    return frame if frame.index.is_unique else frame.reset_index(drop=True)


def _rows_of_files(paths: Sequence[Any], options: Mapping[str, Any]) -> list[LogRow]:
    rows: list[LogRow] = []
    for path in paths:
        if (own := open_source(path, (), None, options).rows) is None:
            raise ValueError(f"only a bandit's own logs can be listed, and {path} is none")
        rows += own
        require_within(limits.MAX_ROWS, len(rows), "the log", "rows")
    return rows


def _own(rows: list[LogRow], table: pd.DataFrame) -> Source:
    """Columns that a user has added to `table` stay, and may be named as the reward."""
    contexts, vectors = context_table([row.context for row in rows], table.index)
    outcomes = outcome_table(rows, table.index)
    others = {name: table[name] for name in table.columns if not _is_context(name)}
    own = {name: contexts[name] for name in contexts.columns}
    frame = frame_of(others | outcomes | own, table.index)
    named = ["arm", "reward", "available", own_format.TEXT]
    named += ["slate", "slot"] if outcomes["slot"].notna().any() else []
    return Source(frame, {key: key for key in named if key in frame}, CONTEXT_PREFIX, rows, vectors)


def _is_context(name: str) -> bool:
    return name in (own_format.TEXT, own_format.REST) or name.startswith(CONTEXT_PREFIX)

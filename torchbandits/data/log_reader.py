"""From any source of decisions to a `Log`: the table's columns are given roles, and checked."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbandits import limits
from torchbandits.checks import require_count
from torchbandits.data import vowpal
from torchbandits.data.csv_log import CONTEXT_PREFIX, MARKER, REST, TEXT, LogRow
from torchbandits.data.database import is_store
from torchbandits.data.files import with_fields_as_columns
from torchbandits.data.journal import StoreLog, read_store
from torchbandits.data.leaks import holds_times, is_identifier_name, seconds_of, why_left_out
from torchbandits.data.logs import IfThere, Log, by_name, without_point
from torchbandits.data.numbers import NumberFormat, as_words, holds_lists
from torchbandits.data.own_rows import columns_of, read_rows
from torchbandits.data.samples import estimated_propensities, fair_sample
from torchbandits.data.tables import (
    Cells,
    columns_named,
    encode_labels,
    find_column,
    in_order,
    read_cells,
)
from torchbandits.limits import LARGEST_REWARD, MAX_ROWS, require_within

SMALLEST_PROPENSITY = 1e-100
ESTIMATED = "estimated"
A_PROPENSITY = "a probability above 0 and at most 1"
_COST = re.compile(r"(?i)(^|[\W_])(cost|loss)$")
_DECISION_TIME = re.compile(r"(?i)^(time|timestamp|ts|date|datetime)$|decid|decision|shown")


class Source(NamedTuple):
    """A log's table, and what its layout says by itself."""

    cells: Cells
    is_typed: bool  # or its cells are as a file holds them
    roles: Mapping[str, str] = {}  # for keys that were left as they are
    context_prefix: str = ""  # no column without it is context
    known: Mapping[str, Any] = {}  # fields of the `Log`


def open_source(
    source: Any, last_rows: int | None, expired_reward: float | None, options: Mapping[str, Any]
) -> Source:
    """`options` are `read_cells`'s. Files of a bandit's own log may come as a list."""
    if last_rows is not None:
        require_count("`last_rows`", last_rows)
    last = slice(-(last_rows or 0), None)
    source = read_store(source, last_rows) if is_store(source) else source
    if isinstance(source, StoreLog):
        return _own(source.rows[last], None, expired_reward, has_waiting=True)
    if isinstance(source, list | tuple) and source:
        rows = list(source) if isinstance(source[0], LogRow) else _rows_of_files(source, options)
        return _own(rows[last], None, expired_reward)
    table, numbers = _table(source, options)
    cells = Cells(table.iloc[last], numbers)
    if MARKER in table.columns:
        return _own(read_rows(*cells), cells, expired_reward)
    if re.fullmatch(r"(?i)torchbandits.?log", str(table.columns[0])):
        raise ValueError("the header of this bandit's log was respelled: put it back as it was")
    if expired_reward is not None:
        raise ValueError("`expired_reward` is for a bandit's own log or store, and this is neither")
    if not set(vowpal.ROLES.values()) <= set(table.columns):
        return Source(cells, isinstance(source, pd.DataFrame))
    roles = vowpal.ROLES | ({"available": vowpal.OFFER} if vowpal.OFFER in table else {})
    items = dict(pair for new in table.get(vowpal.ITEMS, pd.Series()).dropna() for pair in new)
    known: dict[str, Any] = {"arm_features": items} if any(items.values()) else {}
    if vowpal.DROPPED in table:  # an event that was kept with the chance 1 − pdrop
        column = cells.frame[vowpal.DROPPED].fillna(0)
        dropped = numbers.require(column, "pdrop", 0, 1 - 1e-12, "at least 0 and below 1")
        known["weight"] = _tensor(1 / (1 - dropped)) if dropped.any() else None
    return Source(cells, True, roles, vowpal.CONTEXT, known)


def _table(source: Any, options: Mapping[str, Any]) -> Cells:
    if isinstance(source, str | PathLike):
        return read_cells(source, **options)
    if not isinstance(source, pd.DataFrame):
        raise ValueError(f"`path` must be a log's file, not {source!r:.40}")
    frame = source.rename(columns=str)
    if frame.empty or frame.columns.has_duplicates:
        raise ValueError("the log's DataFrame needs some rows, and one name for each column")
    require_within(MAX_ROWS, len(frame), "the log", "rows")
    frame = frame if frame.index.is_unique else frame.reset_index(drop=True)
    numbers = NumberFormat.of(frame, options.get("decimal"), options.get("thousands"), None)
    return Cells(with_fields_as_columns(frame, "the log"), numbers)


def _rows_of_files(paths: Sequence[Any], options: Mapping[str, Any]) -> list[LogRow]:
    rows: list[LogRow] = []
    for path in paths:
        if MARKER not in (cells := _table(path, options)).frame.columns:
            raise ValueError(f"only a bandit's own logs can be listed, and {path} is none")
        rows += read_rows(*cells)
        require_within(MAX_ROWS, len(rows), "the log", "rows")
    return rows


def _own(
    rows: list[LogRow], cells: Cells | None, expired_reward: float | None, has_waiting: bool = False
) -> Source:
    """Columns that a user has added to the `cells` stay, and may be named as the reward."""
    sample = fair_sample(rows, expired_reward, has_waiting)
    table, numbers = cells or (pd.DataFrame(index=range(1, len(rows) + 1)), NumberFormat())
    table, kept = table.iloc[sample.kept], [rows[position] for position in sample.kept]
    own, vectors = columns_of(kept, table.index)
    added = [n for n in table.columns if n not in (TEXT, REST) and not n.startswith(CONTEXT_PREFIX)]
    columns = {n: table[n] for n in added} | own | {"reward": pd.Series(sample.reward, table.index)}
    named = ["arm", "reward", "available", *([TEXT] if TEXT in own else [])]
    if own["slot"].notna().any():
        named, columns["slot"] = [*named, "slate", "slot"], own["slot"].fillna(0)
    known = {"rows": kept, "vectors": vectors, "unanswered": sample.unanswered}
    known["held_back"] = [rows[position] for position in sample.held_back]
    if any(isinstance(row.available, int) for row in kept):
        offers = (row.available or () for row in kept)
        known["offer_size"] = _tensor([n if isinstance(n, int) else len(n) for n in offers])
    cells = Cells(_frame(columns, table.index), numbers)
    return Source(cells, True, {key: key for key in named}, CONTEXT_PREFIX, known)


class LogReader:
    """`roles` and `lists` are `read_log`'s keys that name one column, and several."""

    def __init__(
        self,
        source: Source,
        roles: Mapping[str, Any],
        lists: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        self.source, self.options, self.own = source, options, "rows" in source.known
        self.frame, self.numbers = source.cells
        self.names_context = lists["context"] is not None
        wanted = {key: _as_list(names) for key, names in lists.items()}
        if not source.is_typed:
            as_text = [*roles.values(), *wanted["ignore"], *wanted["categories"]]
            self.frame = source.cells.typed([*as_text, "id", "time", "text"])
        roles = {key: self._or_default(key, name) for key, name in roles.items()}
        self.propensity = roles["propensity"]
        self.is_estimated = self.propensity == ESTIMATED and ESTIMATED not in self.frame
        if isinstance(self.propensity, float) or self.is_estimated:
            del roles["propensity"]
        needed = (key for key in roles if roles[key] is not None or key in ("arm", "reward"))
        self.roles = {key: self._find(key, roles[key]) for key in needed}
        self.lists = {key: [self._find(key, n) for n in names] for key, names in wanted.items()}
        self.taken = {*self.roles.values(), *self.lists["ignore"]}
        self._require_one_role_each()

    def read(self, is_cost: bool | None, kind: str | None, arm_features: Any) -> Log:
        arm, arms = self._played_arms()
        reward, available = self._reward(is_cost), None
        if "available" in self.roles:
            arms, available = _offers(self._cells("available"), arm, arms, self.own)
        fields = {**self.source.known, "arms": tuple(arms), "arm": arm, "reward": reward}
        fields |= {"available": available, "time": self._time()}
        fields |= self._context_fields(arm, reward) | self._slate_fields(kind)
        if arm_features is not None:
            fields["arm_features"] = self._described(arms, arm_features)
        return Log(**fields, propensity=self._propensities(fields), estimated=self.is_estimated)

    def _played_arms(self) -> tuple[Tensor, list[str]]:
        """Each row's arm, `[rows]`, and the names. In another system's log, 1.0 is 1."""
        cells = self._cells("arm")
        if self.own and cells.notna().all():
            position = {name: at for at, name in enumerate(in_order(set(cells)))}
            return _tensor([position[name] for name in cells]), list(position)
        words = as_words(cells)
        if pd.Series(words.unique()).str.fullmatch(r"-?\d+(\.0)?").all():
            words = words.str.removesuffix(".0")
        apart = cells.name in self.lists["categories"] or bool(self.source.roles)
        return encode_labels(words, "arm", apart)

    def _described(self, arms: list[str], source: Any) -> dict[str, dict[str, Any]]:
        """Each arm's row of a table that names it in a column as the log does."""
        key, is_frame = self.roles["arm"], hasattr(source, "columns")
        table = source if is_frame else read_cells(source, **self.options).typed([key])
        names = as_words(table[key := find_column(table, key, "arm")])
        position, subject = by_name(names), "the table of `arm_features`"
        if len(twice := names[names.duplicated()]):
            raise ValueError(f"{subject} has two rows for the arm {twice.iloc[0]!r:.40}")
        if missing := [name for name in arms if name not in position]:
            raise ValueError(f"{subject} has no row for the arm {missing[0]!r:.40}")
        rows: list[Any] = table.drop(columns=key).to_dict("records")
        return {name: rows[position[name]] for name in arms}

    def _clocks(self) -> dict[str, pd.Series]:
        """Another system's columns of times that have no role, and are not ignored."""
        free = (name for name in self.frame.columns if name not in self.taken and not self.own)
        return {name: self.frame[name] for name in free if holds_times(self.frame[name])}

    def _time(self) -> Tensor | None:
        """Of several columns of times the first is taken, unless one is named for the decision."""
        if self.own and self.frame["decided"].notna().all():
            return _tensor(self.frame["decided"].to_numpy(float))
        clocks = self._clocks()
        for name in sorted(clocks, key=lambda name: not _DECISION_TIME.search(name)):
            if (found := seconds_of(clocks[name])) is not None:
                return _tensor(found)
        return None

    def _or_default(self, key: str, name: Any) -> Any:
        """A known layout names the columns that the caller did not."""
        if isinstance(name, IfThere):
            name = name if columns_named(self.frame, self.source.context_prefix + name) else None
        is_unset = name not in self.frame if name == key else name is None and key != "propensity"
        return self.source.roles.get(key, name) if is_unset else name

    def _cells(self, key: str) -> pd.Series:
        return self.frame[self.roles[key]]

    def _find(self, key: str, wanted: Any) -> str:
        if key in ("text", "context", "ignore", "categories") and self.source.context_prefix:
            prefixed = f"{self.source.context_prefix}{wanted}"
            wanted = prefixed if prefixed in self.frame.columns else wanted
        try:
            return find_column(self.frame, wanted, key)
        except ValueError as error:
            if key != "propensity":
                raise
            raise ValueError(
                f"{error}. If the arms were assigned at random, give their chance, as in "
                f"`propensity=0.5`, or set `propensity={ESTIMATED}`"
            ) from None

    def _require_one_role_each(self) -> None:
        keys: dict[str, str] = {}
        named = [*self.roles.items(), *(("context", n) for n in self.lists["context"])]
        for key, name in named:
            if keys.setdefault(name, key) != key and {keys[name], key} != {"text", "context"}:
                both = f"`{keys[name]}` and `{key}`"
                raise ValueError(f"{both} both name the column {name!r}")

    def _numbers(self, key: str, least: float, most: float, expected: str) -> Tensor:
        return _tensor(self.numbers.require(self._cells(key), key, least, most, expected))

    def _reward(self, is_cost: bool | None) -> Tensor:
        name = self.roles["reward"]
        if is_cost not in (None, True, False):
            raise ValueError(f"`reward_is_cost` must be true or false, not {is_cost!r:.40}")
        if is_cost is None and name == vowpal.ROLES["reward"]:
            is_cost = True
        if is_cost is None and _COST.search(name):
            warnings.warn(
                f"more of the column {name!r} is taken to be better: if less is, set "
                "`reward_is_cost=True`",
                stacklevel=4,
            )
        values = self._numbers("reward", -LARGEST_REWARD, LARGEST_REWARD, "a finite number")
        return 0 - values if is_cost else values

    def _propensities(self, fields: Mapping[str, Any]) -> Tensor | None:
        if "propensity" in self.roles:
            return self._numbers("propensity", SMALLEST_PROPENSITY, 1, A_PROPENSITY)
        if isinstance(self.propensity, float):
            if not SMALLEST_PROPENSITY <= self.propensity <= 1:
                raise ValueError(f"`propensity={self.propensity}` must be {A_PROPENSITY}")
            return torch.full_like(fields["reward"], self.propensity)
        if not self.is_estimated:
            return None
        if fields.get("propensity_kind") == "conditional":
            raise ValueError("estimated propensities are marginal: set `propensity_kind=marginal`")
        columns = dict(fields["contexts"].items()) | self._clocks()
        time = None if fields["time"] is None else fields["time"].numpy()
        shares = estimated_propensities(fields["arm"].numpy(), _strata(fields), time, columns)
        return torch.from_numpy(shares)

    def _slate_fields(self, kind: str | None) -> dict[str, Any]:
        if kind not in (None, "conditional", "marginal"):
            raise ValueError(f"`propensity_kind` must be conditional or marginal, not {kind!r:.40}")
        if "slot" not in self.roles:
            if "slate" in self.roles or kind is not None:
                raise ValueError("a log of slates needs the column of positions: set `slot`")
            return {}
        slot = self._numbers("slot", 0, MAX_ROWS, "a position, as 0, 1 or 2")
        is_ours = self.own and self.roles["slot"] == "slot"  # a user may have added another column
        slot = slot.long() if is_ours else slot.unique(return_inverse=True)[1]
        if "slate" not in self.roles:
            if kind == "conditional":
                raise ValueError("conditional propensities need the column that names the `slate`")
            return {"slot": slot, "propensity_kind": "marginal"}
        if kind is None and not is_ours:
            raise ValueError(
                "set `propensity_kind=conditional` if a propensity is the arm's chance given the "
                "slots above it, or `propensity_kind=marginal` if it is its chance in that position"
            )
        slate = _numbered(self._cells("slate"), slot.numpy())
        return {"slot": slot, "slate": _tensor(slate), "propensity_kind": kind or "conditional"}

    def _context_fields(self, arm: Tensor, reward: Tensor) -> dict[str, Any]:
        possible = [n for n in self.frame.columns if n.startswith(self.source.context_prefix)]
        named = self.lists["context"] if self.names_context else possible
        names, left_out = [name for name in named if name not in self.taken], {}
        if not (self.own or self.names_context):
            reasons = {n: why_left_out(self.frame[n], arm.numpy(), reward.numpy()) for n in names}
            left_out = {name: reason for name, reason in reasons.items() if reason}
        columns = {self._shown(n): self._typed(n) for n in names if n not in left_out}
        if (text := self.roles.get("text")) is not None:
            columns[text := self._shown(text)] = self._words(self._cells("text"))
        return {
            "contexts": _frame(columns, self.frame.index),
            "text": text,
            "vectors": self.source.known.get("vectors", False) and names == possible,
            "left_out": {self._shown(name): why for name, why in left_out.items()},
            "as_given": self.own and not (self.names_context or any(self.lists.values())),
        }

    def _shown(self, name: str) -> str:
        return name.removeprefix(self.source.context_prefix)

    def _typed(self, name: str) -> pd.Series:
        """Codes such as `country_id` are categories, though they are written as numbers."""
        if holds_lists(column := self.frame[name]):
            return column.where(column.notna(), None)
        if name in self.lists["categories"] or (is_identifier_name(name) and not self.own):
            return self._words(column)
        return column.astype("float64") if pd.api.types.is_numeric_dtype(column) else column

    def _words(self, column: pd.Series) -> pd.Series:
        """A bandit's strings stay as they were given."""
        if not self.own:
            return as_words(column)
        cells = column.astype(object).where(column.notna(), "")
        words = [cell if isinstance(cell, str) else without_point(cell) for cell in cells]
        return pd.Series(words, column.index, object)


def _as_list(names: Any) -> list[Any]:
    if names is None:
        return []
    return [names] if isinstance(names, str) or not np.iterable(names) else list(names)


def _tensor(values: Any) -> Tensor:
    return torch.tensor(values, device="cpu")


def _frame(columns: dict[str, pd.Series], index: pd.Index) -> pd.DataFrame:
    """pandas' own strings cannot hold all of Python's, so the names stay objects."""
    frame = pd.DataFrame(dict(enumerate(columns.values())), index)
    return frame.set_axis(pd.Index(list(columns), dtype="object"), axis=1)


def _strata(fields: Mapping[str, Any]) -> np.ndarray:
    """A number for each row, `[rows]`, which is the same for the same slot and offer."""
    slot = fields.get("slot", torch.zeros_like(fields["arm"]))
    if fields["available"] is None:
        return slot.numpy()
    offer = np.unique(np.packbits(fields["available"].numpy(), 1), axis=0, return_inverse=True)[1]
    return offer.ravel() * (int(slot.max()) + 1) + slot.numpy()


def _offers(
    cells: pd.Series, arm: Tensor, arms: list[str], exact: bool
) -> tuple[list[str], Tensor | None]:
    """The arms with those that were offered and never played, and each row's mask."""
    distinct: dict[Any, int] = {}
    keys = [tuple(cell) if isinstance(cell, list | np.ndarray) else cell for cell in cells]
    keys = [key if isinstance(key, str | tuple) or pd.notna(key) else "" for key in keys]
    codes = np.array([distinct.setdefault(key, len(distinct)) for key in keys])
    first_rows = cells.index[np.unique(codes, return_index=True)[1]]
    listed = [_offer(key, row, exact) for key, row in zip(distinct, first_rows, strict=True)]
    if not any(listed):
        return arms, None
    known = {name: index for index, name in enumerate(arms)} if exact else by_name(arms)
    arms = arms + sorted({name for offer in listed for name in offer} - known.keys())
    position = known | {name: index for index, name in enumerate(arms)}
    require_within(10 * limits.MAX_CELLS, len(arms) * len(arm), "the log", "rows times arms")
    masks = np.zeros((len(listed), len(arms)), bool)
    for mask, offer in zip(masks, listed, strict=True):
        mask[[position[name] for name in offer] or slice(None)] = True
    if (absent := ~masks[codes, arm.numpy()]).any():
        raise ValueError(
            f"row {cells.index[absent][0]} plays an arm that is not in its column "
            f"{cells.name!r} (`available`)"
        )
    return arms, None if masks.all() else torch.from_numpy(masks[codes])


def _offer(cell: Any, row: object, exact: bool) -> list[str]:
    """Empty where any arm may have been on offer. A bandit logs a large offer as its size."""
    if exact and not isinstance(cell, str):
        return [str(name) for name in cell] if isinstance(cell, tuple) else []
    try:
        names = json.loads(cell.strip() or "[]") if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list | tuple):
        raise ValueError(
            f"row {row} has {cell!r:.40} in the column of `available`, which "
            'must be empty or a JSON list of arms, as in ["a", "b"]'
        )
    return [name.strip() if isinstance(name, str) else without_point(name) for name in names]


def _numbered(slates: pd.Series, slot: np.ndarray) -> np.ndarray:
    """A row with no slate's name is a slate of its own."""
    names = as_words(slates)
    codes = pd.factorize(names.mask(names == ""))[0].astype(np.int64)
    codes[codes < 0] = codes.max() + 1 + np.arange((codes < 0).sum())
    if (again := pd.DataFrame({"slate": codes, "slot": slot}).duplicated().to_numpy()).any():
        raise ValueError(
            f"row {slates.index[again][0]} repeats a slot of the slate "
            f"{names[again].iloc[0]!r:.60}: remove it, or check `slate` and `slot`"
        )
    return codes

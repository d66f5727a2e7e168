"""From any source of decisions to a `Log`: the table's columns are given roles, and checked."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbandits import limits
from torchbandits.checks import require_count
from torchbandits.data import vowpal
from torchbandits.data.csv_log import CONTEXT_PREFIX, MARKER, REST, TEXT, LogRow
from torchbandits.data.files import with_fields_as_columns
from torchbandits.data.journal.entries import is_store
from torchbandits.data.leaks import holds_times, is_identifier_name, seconds_of, why_left_out
from torchbandits.data.logs import Log, by_name, without_point
from torchbandits.data.numbers import NumberFormat, as_words, holds_lists
from torchbandits.data.own_rows import context_table, frame_of, outcome_table, read_rows
from torchbandits.data.samples import estimated_propensities, fair_sample
from torchbandits.data.tables import (
    Cells,
    encode_labels,
    find_column,
    in_order,
    read_cells,
    read_table,
)
from torchbandits.limits import LARGEST_REWARD, MAX_ROWS, require_within

SMALLEST_PROPENSITY = 1e-100
ESTIMATED = "estimated"
A_PROPENSITY = "a probability above 0 and at most 1"
_COST = re.compile(r"(?i)(^|[\W_])(cost|loss)$")
_DECISION_TIME = re.compile(r"(?i)^(time|timestamp|ts|date|datetime)$|decid|decision|shown")
KINDS = ("conditional", "marginal")


@dataclass(frozen=True)
class Source:
    """A log's table, and what its layout says by itself."""

    cells: Cells
    is_typed: bool  # or its cells are as a file holds them
    roles: Mapping[str, str] = field(default_factory=dict)  # for keys that were left as they are
    context_prefix: str = ""  # no column without it is context
    known: Mapping[str, Any] = field(default_factory=dict)  # fields of the `Log`


def open_source(
    source: Any, last_rows: int | None, expired_reward: float | None, options: Mapping[str, Any]
) -> Source:
    """`options` are `read_cells`'s. Files of a bandit's own log may come as a list."""
    if last_rows is not None:
        require_count("`last_rows`", last_rows)
    last = slice(-(last_rows or 0), None)
    if is_store(source):
        from torchbandits.data.journal.journal import read_store

        return _own(read_store(source, last_rows), None, expired_reward, has_waiting=True)
    if isinstance(source, list | tuple) and source:
        rows = list(source) if isinstance(source[0], LogRow) else _rows_of_files(source, options)
        return _own(rows[last], None, expired_reward)
    table, numbers = _table(source, options)
    cells = Cells(table.iloc[last], numbers)
    if MARKER in table.columns:
        return _own(read_rows(*cells), cells, expired_reward)
    if re.fullmatch(r"(?i)torchbandits.?log", str(table.columns[0])):
        raise ValueError(
            "the header of this bandit's log has been respelled: put it back as it was"
        )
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
        known["weight"] = torch.tensor(1 / (1 - dropped), device="cpu") if dropped.any() else None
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
    contexts, vectors = context_table([row.context for row in kept], table.index)
    outcomes = outcome_table(kept, table.index) | {"reward": pd.Series(sample.reward, table.index)}
    added = [n for n in table.columns if n not in (TEXT, REST) and not n.startswith(CONTEXT_PREFIX)]
    columns = {n: table[n] for n in added} | outcomes | {n: contexts[n] for n in contexts.columns}
    named = ["arm", "reward", "available", TEXT]
    named += ["slate", "slot"] if outcomes["slot"].notna().any() else []
    known = {"rows": kept, "vectors": vectors, "unanswered": sample.unanswered}
    known["held_back"] = [rows[position] for position in sample.held_back]
    if any(isinstance(row.available, int) for row in kept):
        offers = (row.available or () for row in kept)
        sizes = [offer if isinstance(offer, int) else len(offer) for offer in offers]
        known["offer_size"] = torch.tensor(sizes, device="cpu")
    roles = {key: key for key in named if key in columns}
    return Source(
        Cells(frame_of(columns, table.index), numbers), True, roles, CONTEXT_PREFIX, known
    )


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
        wanted = {key: _as_list(names) for key, names in lists.items() if names is not None}
        if not source.is_typed:
            as_text = [*roles.values(), *wanted.get("ignore", []), *wanted.get("categories", [])]
            self.frame = source.cells.typed([*as_text, "id", "time", "text"])
        roles = {key: self._or_default(key, name) for key, name in roles.items()}
        self.propensity = roles["propensity"]
        if isinstance(self.propensity, float) or self._is_estimated:
            del roles["propensity"]
        self.roles = {
            key: self._find(key, name)
            for key, name in roles.items()
            if name is not None or key in ("arm", "reward")
        }
        self.lists = {key: [self._find(key, n) for n in names] for key, names in wanted.items()}
        self._require_one_role_each()

    def read(self, is_cost: bool | None, kind: str | None, arm_features: Any) -> Log:
        apart = self.roles["arm"] in self.lists.get("categories", []) or bool(self.source.roles)
        arm, arms = _played_arms(self._cells("arm"), self._is_exact("arm"), apart)
        reward, available = self._reward(is_cost), None
        if "available" in self.roles:
            offers = self._cells("available")
            arms, available = _offers(offers, arm, arms, self._is_exact("available"))
        fields = {**self.source.known, "arms": tuple(arms), "arm": arm, "reward": reward}
        fields |= {"available": available, "time": self._time()}
        fields |= self._context_fields(arm, reward) | self._slate_fields(kind)
        if arm_features is not None:
            described = _described_arms(arm_features, self.roles["arm"], arms, self.options)
            fields["arm_features"] = described
        return Log(**fields, propensity=self._propensities(fields), estimated=self._is_estimated)

    def _clocks(self) -> dict[str, pd.Series]:
        """The columns of times that have no role, and are not ignored."""
        taken = {*self.roles.values(), *self.lists.get("ignore", [])}
        free = (name for name in self.frame.columns if name not in taken)
        return {name: self.frame[name] for name in free if holds_times(self.frame[name])}

    def _time(self) -> Tensor | None:
        """Of several columns of times the first is taken, unless one is named for the decision."""
        if self.own:
            seconds = self.frame["decided"].to_numpy()
            return torch.tensor(seconds, device="cpu") if np.isfinite(seconds).all() else None
        clocks = self._clocks()
        for name in sorted(clocks, key=lambda name: not _DECISION_TIME.search(name)):
            if (found := seconds_of(clocks[name])) is not None:
                return torch.tensor(found, device="cpu")
        return None

    def _or_default(self, key: str, name: Any) -> Any:
        """A known layout names the columns that the caller did not."""
        is_unset = name not in self.frame if name == key else name is None and key != "propensity"
        return self.source.roles.get(key, name) if is_unset else name

    def _cells(self, key: str) -> pd.Series:
        return self.frame[self.roles[key]]

    def _is_exact(self, key: str) -> bool:
        return self.own and self.roles[key] == key

    @property
    def _is_estimated(self) -> bool:
        return self.propensity == ESTIMATED and ESTIMATED not in self.frame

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
        named = [*self.roles.items(), *(("context", n) for n in self.lists.get("context", []))]
        for key, name in named:
            if keys.setdefault(name, key) != key and {keys[name], key} != {"text", "context"}:
                both = f"`{keys[name]}` and `{key}`"
                raise ValueError(f"{both} both name the column {name!r}")

    def _numbers(self, key: str, least: float, most: float, expected: str) -> Tensor:
        values = self.numbers.require(self._cells(key), key, least, most, expected)
        return torch.tensor(values, device="cpu")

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
        if not self._is_estimated:
            return None
        if fields.get("propensity_kind") == "conditional":
            raise ValueError("estimated propensities are marginal: set `propensity_kind=marginal`")
        columns = dict(fields["contexts"].items()) | ({} if self.own else self._clocks())
        time = None if fields["time"] is None else fields["time"].numpy()
        shares = estimated_propensities(fields["arm"].numpy(), _strata(fields), time, columns)
        return torch.from_numpy(shares)

    def _slate_fields(self, kind: str | None) -> dict[str, Any]:
        slates, slot = self._cells("slate") if "slate" in self.roles else None, None
        if "slot" in self.roles and self._is_exact("slot"):
            slot, kind = self._cells("slot").fillna(0).to_numpy(), kind or "conditional"
        elif "slot" in self.roles:
            positions = self._numbers("slot", 0, MAX_ROWS, "a position, as 0, 1 or 2")
            slot = positions.unique(return_inverse=True)[1].numpy()
        return _slates(slot, slates, kind)

    def _context_fields(self, arm: Tensor, reward: Tensor) -> dict[str, Any]:
        taken = {*self.roles.values(), *self.lists.get("ignore", [])}
        own_columns = [n for n in self.frame.columns if n.startswith(self.source.context_prefix)]
        names = [name for name in self.lists.get("context", own_columns) if name not in taken]
        left_out = {}
        if not self.own and "context" not in self.lists:
            arms, rewards = arm.numpy(), reward.numpy()
            reasons = {name: why_left_out(self.frame[name], arms, rewards) for name in names}
            left_out = {name: reason for name, reason in reasons.items() if reason}
        columns = {self._shown(n): self._typed(n) for n in names if n not in left_out}
        text = self._shown(self.roles["text"]) if "text" in self.roles else None
        if text is not None:
            texts = self._cells("text")
            columns[text] = _own_words(texts) if self.own else as_words(texts)
        as_given = self.own and not ("context" in self.lists or any(self.lists.values()))
        return {
            "contexts": frame_of(columns, self.frame.index),
            "text": text,
            "vectors": self.source.known.get("vectors", False) and names == own_columns,
            "left_out": {self._shown(name): why for name, why in left_out.items()},
            "as_given": as_given,
        }

    def _shown(self, name: str) -> str:
        return name.removeprefix(self.source.context_prefix)

    def _typed(self, name: str) -> pd.Series:
        """Codes such as `country_id` are categories, though they are written as numbers."""
        if holds_lists(column := self.frame[name]):
            return column.where(column.notna(), None)
        if name in self.lists.get("categories", []) or (is_identifier_name(name) and not self.own):
            return _own_words(column) if self.own else as_words(column)
        return column.astype("float64") if pd.api.types.is_numeric_dtype(column) else column


def _as_list(names: Any) -> list[Any]:
    return [names] if isinstance(names, str) or not np.iterable(names) else list(names)


def _own_words(column: pd.Series) -> pd.Series:
    """Strings stay as they were given."""
    cells = column.astype(object).where(column.notna(), "")
    words = [cell if isinstance(cell, str) else without_point(cell) for cell in cells]
    return pd.Series(words, column.index, object)


def _strata(fields: Mapping[str, Any]) -> np.ndarray:
    """A number for each row, `[rows]`, which is the same for the same slot and offer."""
    slot = fields.get("slot", torch.zeros_like(fields["arm"]))
    if fields["available"] is None:
        return slot.numpy()
    offer = np.unique(np.packbits(fields["available"].numpy(), 1), axis=0, return_inverse=True)[1]
    return offer.ravel() * (int(slot.max()) + 1) + slot.numpy()


def _played_arms(cells: pd.Series, exact: bool, apart: bool) -> tuple[Tensor, list[str]]:
    """Each row's arm, `[rows]`, and the names. Unless they are `exact`, 1.0 and 2.0 are 1 and 2."""
    if exact and cells.notna().all():
        names = in_order(set(cells))
        position = {name: index for index, name in enumerate(names)}
        return torch.tensor([position[name] for name in cells], device="cpu"), names
    words = as_words(cells)
    if pd.Series(words.unique()).str.fullmatch(r"-?\d+(\.0)?").all():
        words = words.str.removesuffix(".0")
    return encode_labels(words, "arm", apart)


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
    if exact:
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


def _described_arms(
    source: Any, key: str, arms: list[str], options: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Each arm's row of a table that names it in the column `key`, as the log does."""
    table = source if hasattr(source, "columns") else read_table(source, **options, as_text=[key])
    key = find_column(table, key, "arm")
    names, position = as_words(table[key]).tolist(), by_name(as_words(table[key]))
    if len(set(names)) < len(names):
        twice = table[key][table[key].duplicated()].iloc[0]
        raise ValueError(f"the table of `arm_features` has two rows for the arm {twice!r:.40}")
    if missing := [name for name in arms if name not in position]:
        raise ValueError(f"the table of `arm_features` has no row for the arm {missing[0]!r:.40}")
    rows: list[Any] = table.drop(columns=key).to_dict("records")
    return {name: rows[position[name]] for name in arms}


def _slates(slot: np.ndarray | None, slates: pd.Series | None, kind: str | None) -> dict[str, Any]:
    """`slot` counts from 0. A row with no slate's name is a slate of its own."""
    if kind not in (None, *KINDS):
        raise ValueError(f"`propensity_kind` must be conditional or marginal, not {kind!r:.40}")
    if slot is None:
        if slates is not None or kind is not None:
            raise ValueError("a log of slates needs the column of each row's position: set `slot`")
        return {}
    fields = {"slot": torch.tensor(slot, device="cpu").long(), "propensity_kind": kind}
    if slates is None:
        if kind == "conditional":
            raise ValueError("conditional propensities need the column that names the `slate`")
        return fields | {"propensity_kind": "marginal"}
    if kind is None:
        raise ValueError(
            "set `propensity_kind=conditional` if a propensity is the arm's chance given the "
            "slots above it, or `propensity_kind=marginal` if it is its chance in that position"
        )
    return fields | {"slate": torch.from_numpy(_numbered(slates, slot))}


def _numbered(slates: pd.Series, slot: np.ndarray) -> np.ndarray:
    names = as_words(slates)
    codes = pd.factorize(names.mask(names == ""))[0].astype(np.int64)
    codes[codes < 0] = codes.max() + 1 + np.arange((codes < 0).sum())
    if (again := pd.DataFrame({"slate": codes, "slot": slot}).duplicated().to_numpy()).any():
        raise ValueError(
            f"row {slates.index[again][0]} repeats a slot of the slate "
            f"{names[again].iloc[0]!r:.60}: remove it, or check `slate` and `slot`"
        )
    return codes

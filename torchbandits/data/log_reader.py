"""From a table to the checked parts of a `Log`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbandits import limits
from torchbandits.checks import require_count
from torchbandits.data import log_format
from torchbandits.data.encoding import encode_labels
from torchbandits.data.leaks import is_identifier_name, why_left_out
from torchbandits.data.numbers import NumberFormat, as_words
from torchbandits.data.tables import find_column, read_table
from torchbandits.limits import LARGEST_REWARD, require_within

SMALLEST_PROPENSITY = 1e-100


class LogReader:
    """`roles` and `lists` are `read_log`'s keys that name one column, and several."""

    def __init__(
        self,
        source: str | Path | pd.DataFrame,
        roles: Mapping[str, Any],
        lists: Mapping[str, Any],
        last_rows: int | None,
        options: Mapping[str, Any],
    ) -> None:
        self.numbers = NumberFormat(options.get("decimal", "."), options.get("thousands"))
        wanted = {key: _as_list(names) for key, names in lists.items() if names is not None}
        as_text = [*roles.values(), *wanted.get("ignore", []), *wanted.get("categories", [])]
        self.frame = self._table(source, [*as_text, *log_format.TEXT_COLUMNS], options)
        if last_rows is not None:
            require_count("`last_rows`", last_rows)
            self.frame = self.frame.tail(last_rows)
        self.own = log_format.MARKER in self.frame.columns
        if self.own:
            roles = self._adopt_own_format() | {k: v for k, v in roles.items() if v is not None}
        self.roles = {
            key: self._find(key, name)
            for key, name in roles.items()
            if name is not None or key in ("arm", "reward")
        }
        self.lists = {key: [self._find(key, n) for n in names] for key, names in wanted.items()}
        self._require_one_role_each()

    def read(self) -> dict[str, Any]:
        """The fields of the `Log`, by name."""
        arm, arms = encode_labels(self.frame[self.roles["arm"]], "arm")
        reward = self._numbers("reward", -LARGEST_REWARD, LARGEST_REWARD, "a finite number")
        propensity = available = None
        if "propensity" in self.roles:
            expected = "a probability above 0 and at most 1"
            propensity = self._numbers("propensity", SMALLEST_PROPENSITY, 1, expected)
        if "available" in self.roles:
            arms, available = self._available(arm, arms)
        contexts, left_out = self._contexts(arm, reward)
        text = self.roles.get("text")
        vectors = self.own and bool(log_format.shape_of_entries(list(contexts.columns)))
        return {
            "arms": tuple(arms),
            "arm": arm,
            "reward": reward,
            "propensity": propensity,
            "available": available,
            "contexts": contexts,
            "text": text,
            "vectors": vectors,
            "left_out": left_out,
        }

    def _table(self, source: Any, as_text: list[Any], options: Mapping[str, Any]) -> pd.DataFrame:
        if isinstance(source, str | Path):
            return read_table(source, **options, as_text=as_text)
        if not isinstance(source, pd.DataFrame):
            raise ValueError(f"`path` must be a log's file, not {source!r:.40}")
        frame = source.rename(columns=str)
        if frame.empty or frame.columns.has_duplicates:
            raise ValueError("the log's DataFrame needs some rows, and one name for each column")
        require_within(limits.MAX_ROWS, len(frame), "the log", "rows")
        return frame if frame.index.is_unique else frame.reset_index(drop=True)

    def _adopt_own_format(self) -> dict[str, str]:
        """Undo what `LogWriter` added, and return the roles that it gave its columns."""
        versions = pd.to_numeric(self.frame[log_format.MARKER], errors="coerce")
        if (versions != log_format.FORMAT).any():
            raise ValueError(
                f"row {versions.index[versions != log_format.FORMAT][0]} of the log is not in "
                f"format {log_format.FORMAT}, the one that this version of torchbandits reads"
            )
        words = self.frame.select_dtypes(exclude=["number", "bool"])
        plain = {name: as_words(words[name]).str.removeprefix("'") for name in words.columns}
        self.frame = self.frame.assign(**plain)
        return {key: key for key in ("arm", "reward", "available", "text") if key in self.frame}

    def _find(self, key: str, wanted: Any) -> str:
        if self.own and key not in ("arm", "reward", "propensity", "available"):
            prefixed = f"{log_format.CONTEXT_PREFIX}{wanted}"
            wanted = prefixed if prefixed in self.frame.columns else wanted
        return find_column(self.frame, wanted, key)

    def _require_one_role_each(self) -> None:
        keys: dict[str, str] = {}
        named = [
            *self.roles.items(),
            *(("context", name) for name in self.lists.get("context", [])),
        ]
        for key, name in named:
            if keys.setdefault(name, key) != key and {keys[name], key} != {"text", "context"}:
                both = f"`{keys[name]}` and `{key}`"
                raise ValueError(f"{both} both name the column {name!r}")

    def _numbers(self, key: str, least: float, most: float, expected: str) -> Tensor:
        cells = self.frame[self.roles[key]]
        return torch.tensor(self.numbers.require(cells, key, least, most, expected), device="cpu")

    def _available(self, arm: Tensor, arms: list[str]) -> tuple[list[str], Tensor | None]:
        """The arms with those that were offered and never played, and each row's mask."""
        cells = self.frame[self.roles["available"]]
        codes, spellings = pd.factorize(as_words(cells.map(_listed)))
        first_rows = cells.index[np.unique(codes, return_index=True)[1]]
        offers = [self._offer(cell, row) for cell, row in zip(spellings, first_rows, strict=True)]
        arms = arms + sorted(set().union(*offers) - set(arms))
        require_within(limits.MAX_ARMS, len(arms), "the log", "arms")
        require_within(10 * limits.MAX_CELLS, len(arms) * len(arm), "the log", "rows times arms")
        masks = [[name in offer or not offer for name in arms] for offer in offers]
        available = torch.tensor(np.array(masks)[codes], device="cpu")
        if (absent := ~available.gather(1, arm[:, None])[:, 0]).any():
            raise ValueError(
                f"row {cells.index[absent.numpy()][0]} plays an arm that is not in its column "
                f"{cells.name!r} (`available`)"
            )
        return arms, None if available.all() else available

    def _offer(self, cell: str, row: object) -> set[str]:
        try:
            names = json.loads(cell or "[]")
        except (ValueError, RecursionError):
            names = None
        if not isinstance(names, list):
            raise ValueError(
                f"row {row} has {cell!r:.40} in the column of `available`, which "
                'must be empty or a JSON list of arms, as in ["a", "b"]'
            )
        return {str(name).strip() for name in names}

    def _contexts(self, arm: Tensor, reward: Tensor) -> tuple[pd.DataFrame, dict[str, str]]:
        taken = {*self.roles.values(), *self.lists.get("ignore", [])}
        names = [
            name for name in self.lists.get("context", self.frame.columns) if name not in taken
        ]
        left_out = {}
        if self.own:
            names = [name for name in names if name.startswith(log_format.CONTEXT_PREFIX)]
        elif "context" not in self.lists:
            arms, rewards = arm.numpy(), reward.numpy()
            reasons = {name: why_left_out(self.frame[name], arms, rewards) for name in names}
            left_out = {name: reason for name, reason in reasons.items() if reason}
        columns = {name: self._typed(name) for name in names if name not in left_out}
        if "text" in self.roles:
            columns[self.roles["text"]] = as_words(self.frame[self.roles["text"]])
        contexts = pd.DataFrame(columns, index=self.frame.index)
        if self.own:
            contexts = contexts.rename(columns=_without_prefix)
            self.roles = {key: _without_prefix(name) for key, name in self.roles.items()}
        return contexts, left_out

    def _typed(self, name: str) -> pd.Series:
        """Codes such as `country_id` are categories, though they are written as numbers."""
        column = self.frame[name]
        if name in self.lists.get("categories", []) or (is_identifier_name(name) and not self.own):
            return as_words(column)
        if pd.api.types.is_numeric_dtype(column):
            return column.astype("float64")
        if column.dtype == object and column.map(pd.api.types.is_list_like).any():
            raise ValueError(f"the column {name!r} holds lists: give each number its own column")
        return column


def _as_list(names: Any) -> list[Any]:
    return [names] if isinstance(names, str) or not np.iterable(names) else list(names)


def _listed(cell: Any) -> Any:
    return json.dumps([str(name) for name in cell]) if pd.api.types.is_list_like(cell) else cell


def _without_prefix(name: str) -> str:
    return name.removeprefix(log_format.CONTEXT_PREFIX)

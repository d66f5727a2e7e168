"""Giving a table's columns their roles in a log, and checking them."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbandits.data.log_reading.arms import described_arms, offers, played_arms
from torchbandits.data.log_reading.leaks import is_identifier_name, why_left_out
from torchbandits.data.log_reading.shares import require_random_assignment, shares
from torchbandits.data.log_reading.slates import slate_fields
from torchbandits.data.log_reading.sources import DSJSON_ROLES, open_source
from torchbandits.data.names import without_point
from torchbandits.data.numbers import NumberFormat, as_words, require_no_lists
from torchbandits.data.own_log.format import CONTEXT_PREFIX
from torchbandits.data.own_log.table import frame_of
from torchbandits.data.tables import find_column
from torchbandits.limits import LARGEST_REWARD, MAX_ROWS

SMALLEST_PROPENSITY = 1e-100
ESTIMATED = "estimated"
A_PROPENSITY = "a probability above 0 and at most 1"
_COST = re.compile(r"(?i)(^|[\W_])(cost|loss)$")


class LogReader:
    """`roles` and `lists` are `read_log`'s keys that name one column, and several."""

    def __init__(
        self,
        path: Any,
        roles: Mapping[str, Any],
        lists: Mapping[str, Any],
        last_rows: int | None,
        options: Mapping[str, Any],
    ) -> None:
        self.numbers = NumberFormat(options.get("decimal", "."), options.get("thousands"))
        wanted = {key: _as_list(names) for key, names in lists.items() if names is not None}
        as_text = [*roles.values(), *wanted.get("ignore", []), *wanted.get("categories", [])]
        self.source, self.options = open_source(path, as_text, last_rows, options), options
        self.frame, self.own = self.source.frame, self.source.rows is not None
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

    def read(self, is_cost: bool | None, kind: str | None, arm_features: Any) -> dict[str, Any]:
        """The fields of the `Log`, by name."""
        arm, arms = played_arms(self._cells("arm"), self._is_exact("arm"))
        reward, available = self._reward(is_cost), None
        if "available" in self.roles:
            arms, available = offers(
                self._cells("available"), arm, arms, self._is_exact("available")
            )
        fields: dict[str, Any] = {"arms": tuple(arms), "arm": arm, "reward": reward}
        counted = any(isinstance(row.available, int) for row in self.source.rows or ())
        fields |= {"available": available, "has_all_arms": not counted}
        fields |= self._context_fields(arm, reward) | self._slate_fields(kind)
        if arm_features is not None:
            described = described_arms(arm_features, self.roles["arm"], arms, self.options)
            fields["arm_features"] = described
        propensity = self._propensities(fields)
        return fields | {"propensity": propensity, "estimated": self._is_estimated}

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
        if self.own and key in ("text", "context", "ignore", "categories"):
            prefixed = f"{CONTEXT_PREFIX}{wanted}"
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
        if is_cost is None and name == DSJSON_ROLES["reward"]:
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
        arm, strata = fields["arm"].numpy(), _strata(fields)
        require_random_assignment(fields["contexts"], arm, strata)
        return torch.from_numpy(shares(arm, strata))

    def _slate_fields(self, kind: str | None) -> dict[str, Any]:
        slates, slot = self._cells("slate") if "slate" in self.roles else None, None
        if "slot" in self.roles and self._is_exact("slot"):
            slot, kind = self._cells("slot").fillna(0).to_numpy(), kind or "conditional"
        elif "slot" in self.roles:
            positions = self._numbers("slot", 0, MAX_ROWS, "a position, as 0, 1 or 2")
            slot = positions.unique(return_inverse=True)[1].numpy()
        return slate_fields(slot, slates, kind)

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
            "vectors": self.source.vectors and names == own_columns,
            "left_out": left_out,
            "rows": self.source.rows,
            "as_given": as_given,
        }

    def _shown(self, name: str) -> str:
        return name.removeprefix(CONTEXT_PREFIX) if self.own else name

    def _typed(self, name: str) -> pd.Series:
        """Codes such as `country_id` are categories, though they are written as numbers."""
        column = self.frame[name]
        if name in self.lists.get("categories", []) or (is_identifier_name(name) and not self.own):
            return _own_words(column) if self.own else as_words(column)
        if pd.api.types.is_numeric_dtype(column):
            return column.astype("float64")
        require_no_lists(column)
        return column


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

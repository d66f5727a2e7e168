"""A log of a policy's decisions: for each row a context, the arm, its reward and its propensity."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchbandits.data.csv_log import LogRow, shape_of_entries
from torchbandits.features import linear_maps
from torchbandits.features.contexts import Contexts
from torchbandits.features.maps.families import AUTO
from torchbandits.features.pipeline import Pipeline, Preparation, Switches
from torchbandits.problem import Layout
from torchbandits.randomness import seeded_generator

if TYPE_CHECKING:
    import pandas as pd

Columns = str | int | Sequence[str | int]  # names, or positions from 0

_WHOLE = re.compile(r"-?[0-9]+(\.0)?")


class IfThere(str):
    """The name of a column of text that a log need not have."""


@dataclass(frozen=True, eq=False)
class Log:
    """What `read_log` returns. `arm` counts `arms` from 0; it and the next two are `[rows]`."""

    arms: tuple[str, ...]
    arm: Tensor
    reward: Tensor  # float64
    propensity: Tensor | None = None  # float64
    available: Tensor | None = None  # `[rows, arms]`, or None for all arms in every row
    contexts: "pd.DataFrame | None" = None  # the context's columns, as they were read
    text: str | None = None  # which of them holds text
    vectors: bool = False  # whether they are the entries of an array that `Bandit` was given
    left_out: Mapping[str, str] = field(default_factory=dict)  # other columns, and why
    slot: Tensor | None = None  # `[rows]`, from 0 at the top of a slate
    slate: Tensor | None = None  # `[rows]`, the same number in the rows of one slate
    propensity_kind: Literal["conditional", "marginal"] | None = None  # in a log with slots
    estimated: bool = False  # whether the propensities are the arms' shares of the rows
    arm_features: Mapping[str, Mapping[str, Any]] | None = None  # from a table of the arms
    offer_size: Tensor | None = None  # `[rows]`, if some large offers were logged by their size
    time: Tensor | None = None  # `[rows]`, of the decisions in seconds, if the log has times
    weight: Tensor | None = None  # `[rows]`: how many decisions each stands for, if not 1
    held_back: Sequence[LogRow] = field(default=(), repr=False)  # rewarded too lately to be fair
    unanswered: int = 0  # decisions that are left out since they have no reward
    rows: Sequence[LogRow] | None = field(default=None, repr=False)  # of a bandit's own log
    as_given: bool = False  # whether `contexts` holds those of `rows`, and no selection of them

    def __len__(self) -> int:
        return len(self.arm)

    @property
    def has_all_arms(self) -> bool:
        return self.offer_size is None

    @property
    def pulls(self) -> Tensor:
        """`[arms]`"""
        return self.arm.bincount(minlength=len(self.arms))

    @property
    def binary(self) -> bool:
        return bool(((self.reward == 0) | (self.reward == 1)).all())

    @property
    def reward_range(self) -> tuple[float, float]:
        """0 and 1 for clicks, and otherwise the least and the most that the log holds."""
        return (0.0, 1.0) if self.binary else (float(self.reward.min()), float(self.reward.max()))

    @property
    def context_names(self) -> list[str]:
        return [] if self.contexts is None else list(self.contexts.columns)

    @property
    def texts(self) -> list[str] | None:
        if self.contexts is None or self.text is None:
            return None
        return self.contexts[self.text].tolist()

    def where(self, kept: Tensor) -> "Log":
        """The rows at which `kept`, `[rows]`, is true. `arms` stays as it is."""
        return self._take(kept.nonzero().squeeze(1))

    def in_order(self) -> "Log":
        """The rows in the order of their decisions. With no times, it is the log as it is."""
        return self if self.time is None else self._take(self.time.argsort(stable=True))

    def unweighted(self, seed: int = 0) -> "Log":
        """A sample in which each row stands for equally many decisions."""
        if self.weight is None:
            return self
        generator = seeded_generator(seed, "unweighted")
        level = torch.rand(len(self), generator=generator, dtype=self.weight.dtype, device="cpu")
        return replace(self.where(level * self.weight.max() < self.weight), weight=None)

    def first_slots(self) -> "Log":
        """The top of each slate, which is a single decision under either kind of propensity."""
        if self.slot is None:
            return self
        if not (is_top := self.slot == 0).any():
            raise ValueError("the log has no row from the first slot of a slate")
        return replace(self.where(is_top), slot=None, slate=None, propensity_kind=None)

    def arrays(self, dtype: str = "float64") -> np.ndarray:
        """The contexts of a log of `vectors`, `[rows, ...]`, in the shape that `Bandit` got."""
        if self.contexts is None or not self.vectors:
            raise ValueError("the contexts of this log are not arrays")
        if len(blank := self.contexts.index[self.contexts.isna().all(axis=1)]):
            raise ValueError(
                f"row {blank[0]} of the log has no context of the first row's shape: "
                "read a part of it with `last_rows`"
            )
        shape = shape_of_entries(self.context_names) or (-1,)
        return self.contexts.to_numpy(dtype=dtype).reshape(len(self), *shape)

    def given_contexts(self, text: str | None = None) -> list[Any]:
        """Each row's context in the form that a `Bandit` takes, whose column of text is `text`."""
        if text is None and self.context_names == [self.text]:
            return self.texts or []
        if self.rows is not None and self.as_given:  # a store's images have no columns
            return [row.context for row in self.rows]
        if self.contexts is None or not self.context_names:
            return [None] * len(self)
        return list(self.arrays()) if self.vectors else self.contexts.to_dict("records")

    def require_propensity(self) -> Tensor:
        if self.propensity is None:
            raise ValueError(
                "this needs the log's propensities: set `propensity` to their column, or, if the "
                "arms were assigned at random, to their chance or to estimated"
            )
        return self.propensity

    def features(
        self,
        maps: Mapping[str, Any] | None = None,
        *,
        rows: Tensor | None = None,
        seed: int = 0,
        preparation: Switches = None,
        **options: Any,
    ) -> tuple[Tensor, Layout]:
        """The columns of all `maps` at `rows`, `[rows, columns]`. None takes the default maps.

        `options` are the pipeline's `dtype`, `device` and `recipe`.
        """
        pipeline, inputs = self.pipeline(maps, seed, preparation, **options)
        rows = torch.arange(len(self), device="cpu") if rows is None else rows
        return pipeline.evaluate(inputs, rows), pipeline.layout()[0]

    def pipeline(
        self, maps: Mapping[str, Any] | None, seed: int, preparation: Switches, **options: Any
    ) -> tuple[Pipeline, Contexts]:
        """A pipeline that is fitted to the contexts, and those encoded."""
        if not self.context_names and maps in (None, {AUTO: AUTO}):
            maps = linear_maps()  # an intercept is all that there is to learn
        steps = Preparation.of(preparation)
        return Pipeline.for_data_set(self._batch(), maps, steps, self.text, seed, **options)

    def _take(self, positions: Tensor) -> "Log":
        by_row = {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}
        changed: dict[str, Any] = {name: part[positions] for name, part in by_row.items()}
        if self.contexts is not None:
            changed["contexts"] = self.contexts.iloc[positions.numpy()]
        if self.rows is not None:
            changed["rows"] = [self.rows[position] for position in positions.tolist()]
        return replace(self, **changed)

    def _batch(self) -> Any:
        if self.contexts is None or not self.context_names:
            return Contexts(torch.zeros(len(self), 1, device="cpu"))
        if self.vectors:
            numbers = torch.tensor(self.arrays(), device="cpu")
            return Contexts(numbers, names=self.contexts.index.tolist())
        return self.contexts


def read_log(
    path: "str | Path | pd.DataFrame | Sequence[str | Path] | Sequence[LogRow]",
    arm: str | int = "arm",
    reward: str | int = "reward",
    propensity: str | float | None = "propensity",
    text: str | int | None = None,
    context: Columns | None = None,
    ignore: Columns = (),
    available: str | int | None = None,
    categories: Columns = (),
    *,
    reward_is_cost: bool | None = None,
    slot: str | int | None = None,
    slate: str | int | None = None,
    propensity_kind: str | None = None,
    arm_features: "str | Path | pd.DataFrame | None" = None,
    last_rows: int | None = None,
    expired_reward: float | None = None,
    **table_options: Any,
) -> Log:
    """Read a table's file or a DataFrame. The arguments name its columns; see `docs/logs.md`.

    `propensity` may also be a float, which holds for every row, or "estimated".

    With no `context`, it is all other columns but those in `ignore` and those that would leak;
    see `Log.left_out`. `table_options` are the file's settings, such as `encoding`.

    Of a bandit's own log or store, it returns a fair sample in the order of the decisions. Those
    that were never answered count as `expired_reward` if it is given, and as 0 if the log has
    only clicks. Any other table keeps the order of its rows.
    """
    from torchbandits.data.log_reader import LogReader, open_source  # pandas is slow to import

    roles = {"arm": arm, "reward": reward, "propensity": propensity}
    roles |= {"text": text, "available": available, "slot": slot, "slate": slate}
    lists = {"context": context, "ignore": ignore, "categories": categories}
    source = open_source(path, last_rows, expired_reward, table_options)
    reader = LogReader(source, roles, lists, table_options)
    return reader.read(reward_is_cost, propensity_kind, arm_features)


def without_point(name: object) -> str:
    text = str(name)
    return text.removesuffix(".0") if _WHOLE.fullmatch(text) else text


def by_name(arms: Iterable[object]) -> dict[str, int]:
    """Each arm's position, by its name as text. A whole number is found by both spellings."""
    exact = {str(arm): position for position, arm in enumerate(arms)}
    whole = {without_point(name): at for name, at in exact.items() if _WHOLE.fullmatch(name)}
    return whole | {f"{name}.0": position for name, position in whole.items()} | exact

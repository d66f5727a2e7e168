"""A log of a policy's decisions: for each row a context, the arm, its reward and its propensity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchbandits.features import FeatureBank, linear_maps, with_defaults
from torchbandits.features.contexts import Contexts
from torchbandits.features.families import AUTO
from torchbandits.memory import require_memory
from torchbandits.problem import Layout
from torchbandits.randomness import seeded_generator

if TYPE_CHECKING:
    import pandas as pd

Columns = str | int | Sequence[str | int]  # names, or positions from 0

FIT_ROWS = 1_024  # the rows from which the maps take their means and spreads
BLOCK_ROWS = 2_048  # rows evaluated at a time, which bounds the memory of hidden layers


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
    vectors: bool = False  # whether they are the entries of a vector that `Bandit` was given
    left_out: Mapping[str, str] = field(default_factory=dict)  # other columns, and why

    def __len__(self) -> int:
        return len(self.arm)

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

    def require_propensity(self) -> Tensor:
        if self.propensity is None:
            raise ValueError("this needs the log's propensities: name their column")
        return self.propensity

    def inputs(self) -> Contexts:
        """What feature maps are given: a table's columns encoded, and vectors as they are."""
        from torchbandits.data.encoding import encode_frame

        if self.contexts is None or not self.context_names:
            return Contexts(torch.zeros(len(self), 1, device="cpu"))
        if self.vectors:
            numbers = torch.tensor(self.contexts.to_numpy(dtype="float64"), device="cpu")
            return Contexts(numbers, names=self.contexts.index.tolist())
        return encode_frame(self.contexts, self.text)

    def features(
        self,
        maps: Mapping[str, Any] | None = None,
        *,
        rows: Tensor | None = None,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> tuple[Tensor, Layout]:
        """The columns of all `maps` at `rows`, `[rows, columns]`. None takes the default maps."""
        inputs = self.inputs()
        if not self.context_names and maps in (None, {AUTO: AUTO}):
            maps = linear_maps()  # an intercept is all that there is to learn
        bank = FeatureBank(with_defaults(maps, inputs.kind, seed), dtype=dtype).to(device)
        shuffled = torch.randperm(len(self), generator=seeded_generator(seed, "fit"), device="cpu")
        layout = bank.fit(inputs.take(shuffled[:FIT_ROWS])).layout
        rows = torch.arange(len(self), device="cpu") if rows is None else rows
        size = len(rows) * layout.columns * dtype.itemsize
        require_memory(f"the features of {len(rows):,} rows of the log", size)
        columns = torch.empty(len(rows), layout.columns, dtype=dtype, device=device)
        for block, target in zip(rows.split(BLOCK_ROWS), columns.split(BLOCK_ROWS), strict=True):
            target.copy_(bank(inputs.take(block)))
        return columns, layout


def read_log(
    path: "str | Path | pd.DataFrame",
    arm: str | int = "arm",
    reward: str | int = "reward",
    propensity: str | int | None = "propensity",
    text: str | int | None = None,
    context: Columns | None = None,
    ignore: Columns = (),
    available: str | int | None = None,
    categories: Columns = (),
    *,
    last_rows: int | None = None,
    section: str = "log",
    **table_options: Any,
) -> Log:
    """Read a delimited file, a Parquet file or a DataFrame. The arguments name its columns.

    With no `context`, it is all other columns but those in `ignore` and those that would leak;
    see `Log.left_out`. `table_options` are `read_table`'s, and `section` starts keys in messages.
    """
    from torchbandits.data.log_reader import LogReader  # pandas is slow to import

    roles = {"arm": arm, "reward": reward, "propensity": propensity}
    roles |= {"text": text, "available": available}
    lists = {"context": context, "ignore": ignore, "categories": categories}
    return Log(**LogReader(path, roles, lists, last_rows, section, table_options).read())

"""Arms that each have a place in the policy: their names, and their descriptions or features."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from torchbandits.bandit.inputs import (
    Arm,
    ArmChange,
    Names,
    as_name,
    as_names,
    form_of,
    named_or_flagged,
    snapshot,
    unknown,
)
from torchbandits.bandit.settings import Settings
from torchbandits.data.codec import Context, ContextCodec
from torchbandits.features.rows import ActionColumns
from torchbandits.limits import MAX_ARMS, require_within
from torchbandits.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Arms:
    """With `features` the arms share one θ. Without, each has its own, and may be described."""

    names: Names
    descriptions: dict[Arm, Context] | None = None
    features: dict[Arm, Context] | None = None

    @classmethod
    def of(cls, names: Any, descriptions: Any, features: Any) -> Self:
        """From a user's arguments."""
        names = as_names(names, "arms")
        if descriptions is True:
            descriptions = {}  # an arm with no entry is described by its name
        return cls(names, _by_arm(descriptions, "descriptions"), _by_arm(features, "arm_features"))

    def __post_init__(self) -> None:
        if not self.names:
            raise ValueError(
                "a bandit needs at least one arm, or arm_features={} if all come later"
            )
        require_within(MAX_ARMS, len(self.names), "the bandit", "arms")
        twice, count = Counter(map(str, self.names)).most_common(1)[0]
        if count > 1:  # as text, since that is how a log holds them
            raise ValueError(f"two arms are named {twice!r}")
        for name in (*(self.descriptions or ()), *(self.features or ())):
            self.position(name)
        for name, description in (self.descriptions or {}).items():
            if not isinstance(description, str):
                raise ValueError(f"the description of arm {name!r} must be a string")
        if self.features is not None:
            self._check_features(self.features)

    def _check_features(self, features: dict[Arm, Context]) -> None:
        if self.descriptions is not None:
            raise ValueError("give the arms descriptions or arm_features, not both")
        for name in self.names:
            if features.get(name) is None:
                raise ValueError(f"the arm {name!r} has no features, and every arm needs them")
            ours, first = (_shape(features[arm]) for arm in (name, self.names[0]))
            if ours != first:
                raise ValueError(f"the features of arm {name!r} are {ours}, and others' {first}")
            if isinstance(features[name], np.ndarray) and not np.isfinite(features[name]).all():
                raise ValueError(f"the features of arm {name!r} hold NaN or infinity")

    @cached_property
    def positions(self) -> dict[Arm, int]:
        return {name: position for position, name in enumerate(self.names)}

    def position(self, name: Any) -> int:
        if (position := self.positions.get(as_name(name))) is None:
            raise unknown("arm", name, self.names)
        return position

    def features_at(self, position: int) -> Context:
        return (self.features or {})[self.names[position]]

    def mask_of(self, available: Any) -> np.ndarray | None:
        """`mask` for a caller's `available`, which holds names or flags."""
        names = named_or_flagged(available, self.names)
        return self.mask(tuple(self.names[self.position(name)] for name in names))

    def mask(self, offered: Names | int) -> np.ndarray | None:
        """`[arms]`, or None if all are offered, as a mere number says."""
        if offered == self.names or isinstance(offered, int):
            return None
        names = set(offered)
        mask = np.array([name in names for name in self.names])
        return None if mask.all() else mask

    def changed(self, change: ArmChange) -> "Arms":
        if change.descriptions is not None and self.descriptions is None:
            raise ValueError("this bandit was made without descriptions=…, so no arm can have one")
        if change.features is not None and self.features is None:
            raise ValueError("this bandit was made without arm_features=…, so no arm can have any")
        gone = {self.names[self.position(name)] for name in change.removed}
        names = (*self.names, *(name for name in change.added if name not in self.positions))

        def updated(table: dict[Arm, Context] | None, entries: Any) -> dict[Arm, Context] | None:
            if table is None:
                return None
            given = zip(change.added, () if entries is None else entries, strict=False)
            table = table | {name: entry for name, entry in given if entry is not None}
            return {name: entry for name, entry in table.items() if name not in gone}

        return Arms(
            tuple(name for name in names if name not in gone),
            updated(self.descriptions, change.descriptions),
            updated(self.features, change.features),
        )

    def default_maps(self, settings: Settings, recipe: Recipe) -> Mapping[str, Any] | None:
        """None leaves them to the kind of context."""
        return None

    @property
    def action_columns(self) -> ActionColumns | None:
        """The part of each of `inputs` that is the arm's, if its features are numbers or rows."""
        features = list((self.features or {}).values())
        if features and isinstance(features[0], dict):
            return sorted({column for row in features for column in row})
        return features[0].size if features and isinstance(features[0], np.ndarray) else None

    def inputs(self, context: Context) -> list[Context]:
        """What the maps read: the context, or with `features` the context joined to each arm."""
        if self.features is None:
            return [np.ones(1, np.float32) if context is None else context]
        return [_joined(context, self.features[name]) for name in self.names]

    def one_input(self, context: Context, turn: int) -> Context:
        """One of `inputs`. Successive values of `turn` go through the arms in order."""
        if self.features is None:
            return self.inputs(context)[0]
        return _joined(context, self.features[self.names[turn % len(self.names)]])

    def record(self, codec: ContextCodec) -> dict[str, Any]:
        """JSON keys are strings, and names need not be, so the tables become lists of pairs."""
        tables = {"descriptions": self.descriptions, "features": self.features}
        return {"names": self.names} | {
            key: None if table is None else [[arm, codec.pack(each)] for arm, each in table.items()]
            for key, table in tables.items()
        }

    @classmethod
    def restore(cls, record: dict[str, Any], codec: ContextCodec) -> Self:
        descriptions, features = (
            None if pairs is None else {arm: codec.unpack(entry) for arm, entry in pairs}
            for pairs in (record["descriptions"], record["features"])
        )
        return cls(tuple(record["names"]), descriptions, features)


def _by_arm(table: Any, key: str) -> dict[Arm, Context] | None:
    if table is None or table is False:
        return None
    if not isinstance(table, Mapping):
        raise ValueError(f"{key} must be a dict by arm, not {table!r:.60}")
    return {as_name(arm): snapshot(entry) for arm, entry in table.items() if entry is not None}


def _shape(features: Context) -> str:
    return (
        f"of shape {list(features.shape)}"
        if isinstance(features, np.ndarray)
        else form_of(features)
    )


def _joined(context: Context, features: Context) -> Context:
    if context is None:
        return features
    if isinstance(context, np.ndarray) and isinstance(features, np.ndarray):
        return np.concatenate([context, features], axis=None)
    if not (isinstance(context, dict) and isinstance(features, dict)):
        raise ValueError(
            f"the context is {form_of(context)} and an arm's features are {form_of(features)}: "
            "make both vectors, or both dicts, or pass shortlist=32"
        )
    if both := context.keys() & features.keys():
        raise ValueError(f"the column {min(both)!r} is in both the context and arm_features")
    return context | features

"""Arms' names and features in bulk, and a change to them as plain data."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from torchbandits.bandit.errors import unknown
from torchbandits.bandit.inputs.contexts import Context, ContextCodec, snapshot, snapshots
from torchbandits.bandit.settings import as_number
from torchbandits.limits import LARGEST_REWARD, MAX_ITEMS, require_within

Arm = str | int
Names = tuple[Arm, ...]
Entries = Sequence[Context] | np.ndarray  # an array holds a vector for each arm


class ArmChange(NamedTuple):
    """`added` may name known arms. `features` and `descriptions` have an entry for each."""

    added: Names = ()
    features: Entries | None = None
    descriptions: Sequence[str | None] | None = None
    removed: Names = ()
    costs: dict[Arm, float] | None = None

    @classmethod
    def of(cls, add: Any, remove: Any, costs: Any, described: bool = False) -> Self:
        """From the arguments of `update_arms`."""
        added, entries = named_entries(() if add is None else add, "add")
        removed = tuple(dict.fromkeys(as_names(() if remove is None else remove, "remove")))
        if both := set(added).intersection(removed):
            raise ValueError(f"the arm {min(both, key=str)!r} is in both add and remove")
        features, descriptions = (None, entries) if described else (entries, None)
        return cls(added, features, descriptions, removed, as_costs(costs))  # type: ignore[arg-type]


def as_name(name: Any) -> Arm:
    if type(name) is str or type(name) is int:
        return name
    if hasattr(name, "item") and name.ndim == 0:
        name = name.item()
    if isinstance(name, bool) or not isinstance(name, str | Integral):
        raise ValueError(f"an arm is named by a string or a whole number, not {name!r:.60}")
    return name if isinstance(name, str) else int(name)


def as_names(names: Any, key: str) -> Names:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ValueError(f"{key} must be a list of arms' names, not {names!r:.60}")
    if isinstance(names, Collection):
        require_within(MAX_ITEMS, len(names), key, "entries")
    if isinstance(names, set | frozenset):  # whose order differs from process to process
        names = sorted(names, key=str)
    return tuple(map(as_name, names))


def named_or_flagged(available: Any, arms: Collection[Arm]) -> Names:
    """`available` holds names, or a flag for each of `arms`."""
    if isinstance(available, Iterable) and not isinstance(available, str):
        available = available.tolist() if hasattr(available, "tolist") else list(available)
        if available and all(isinstance(flag, bool | np.bool_) for flag in available):
            if len(available) != len(arms):
                raise ValueError(f"available has {len(available)} flags for {len(arms)} arms")
            available = list(compress(arms, available))
    if not (names := as_names(available, "available")):
        raise ValueError("no arm is available: name at least one in available=…")
    return names


def named_entries(table: Any, key: str) -> tuple[Names, Entries | None]:
    """From a dict by arm, a DataFrame or Series with arms for its index, or just names."""
    if hasattr(table, "iloc"):
        return as_names(table.index, key), snapshots(table)
    if not isinstance(table, Mapping):
        return as_names(table, key), None
    names, entries = as_names(list(table), key), list(map(snapshot, table.values()))
    return names, None if all(entry is None for entry in entries) else entries


def features_for(names: Names, table: Any) -> Entries:
    """`arm_features` in the order of `names`. It is by arm, or has that order already."""
    if isinstance(table, Mapping) or (hasattr(table, "iloc") and set(table.index) == set(names)):
        keys, entries = named_entries(table, "arm_features")
        if keys == names and entries is not None:
            return entries
        by_arm = dict(zip(keys, entries or (), strict=False))
        if strangers := set(keys).difference(names):
            raise unknown("arm", min(strangers, key=str), names)
        return [by_arm.get(name) for name in names]
    if isinstance(table, str | set) or not hasattr(table, "__len__"):
        raise ValueError(f"arm_features must be a dict by arm or a list, not {table!r:.60}")
    if len(table) != len(names):
        raise ValueError(f"arm_features has {len(table):,} entries for {len(names):,} arms")
    is_matrix = isinstance(table, np.ndarray | Tensor) and table.ndim > 1 and len(table)
    return snapshot(table) if is_matrix else snapshots(table)


def require_features(names: Names, entries: Entries | None) -> Entries:
    if isinstance(entries, np.ndarray):
        return entries
    for name, entry in zip(names, entries or [None] * len(names), strict=True):
        if entry is None:
            raise ValueError(f"the arm {name!r} has no features, and every arm needs them")
    return entries or []


def as_costs(costs: Any) -> dict[Arm, float] | None:
    if costs is None:
        return None
    if not (isinstance(costs, Mapping) or (hasattr(costs, "iloc") and costs.ndim == 1)):
        raise ValueError(f"costs must be a dict by arm, not {costs!r:.60}")
    return {as_name(arm): as_cost(cost, f"the cost of {arm!r:.60}") for arm, cost in costs.items()}


def as_cost(cost: Any, subject: str) -> float:
    value = None if isinstance(cost, bool) else as_number(cost)
    if value is None or not 0 <= value <= LARGEST_REWARD:
        raise ValueError(
            f"{subject} must be a finite number that is not negative, not {cost!r:.60}"
        )
    return float(value)


def pack_entries(entries: Entries | None, codec: ContextCodec) -> Any:
    if isinstance(entries, np.ndarray):
        return {"matrix": codec.pack(entries)}
    return None if entries is None else list(map(codec.pack, entries))


def unpack_entries(record: Any, codec: ContextCodec) -> Entries | None:
    if isinstance(record, dict):
        return codec.unpack(record["matrix"])
    return None if record is None else list(map(codec.unpack, record))

"""What callers pass to a bandit, checked and copied: contexts, arms' names, features and costs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits.data.codec import Context, ContextCodec
from torchbandits.features.cells import checked_row
from torchbandits.features.contexts import is_row
from torchbandits.limits import LARGEST_REWARD, MAX_ITEMS, require_within

PLAIN = frozenset(map(np.dtype, ("float32", "float64", "int64")))  # copied as they are
IMAGE_SIDE = 256  # images are kept at this shorter side, which is more than encoders take


Arm = str | int
Names = tuple[Arm, ...]
Entries = Sequence[Context] | ndarray  # an array holds a vector for each arm


SHOWN = 12


class UnknownError(KeyError, ValueError):
    """An id, an arm or a map that is not there. Catch it as either of its bases."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes


def unknown(what: str, name: object, known: Collection[object]) -> UnknownError:
    shown = ", ".join(map(repr, list(known)[:SHOWN])) + (", …" if len(known) > SHOWN else "")
    return UnknownError(
        f"there is no {what} {name!r:.80}; the {what}s are {shown or 'not known yet'}"
    )


def snapshot(context: Any) -> Context:
    """A copy in one of the forms of `Context`. Arrays of whole numbers stay so: they may be ids."""
    if type(context) is ndarray and context.dtype in PLAIN and context.size > 1:
        return context.copy()
    if isinstance(context, ndarray) and context.dtype.kind in "biuf":
        return _array(np.array(context, context.dtype.newbyteorder("="), order="C"))
    if isinstance(context, Tensor):
        values = context.detach().cpu()
        return snapshot((values.float() if values.dtype == torch.bfloat16 else values).numpy())
    if context is None or isinstance(context, str):
        return context
    if is_row(context):
        if hasattr(context, "columns"):
            raise ValueError("a context is one row; for a whole DataFrame use choose_batch")
        return checked_row(context)
    if isinstance(context, PurePath) or hasattr(context, "getbands"):
        return _image(context)
    try:
        return _array(np.array(context).astype(np.float64, casting="same_kind"))
    except (TypeError, ValueError):
        raise ValueError(
            "a context must be a string, a vector of numbers, a dict, a pandas row, an image or "
            f"None, not {context!r:.60}"
        ) from None


def snapshots(contexts: Any) -> list[Context]:
    """Of a batch: a DataFrame, a tensor or an array `[batch, ...]`, or any other sequence."""
    if hasattr(contexts, "columns"):
        contexts = contexts.to_dict("records")
    if isinstance(contexts, str | dict) or not isinstance(contexts, Iterable):
        raise ValueError(f"a batch of contexts must be a sequence, not {contexts!r:.60}")
    return [snapshot(context) for context in contexts]


def form_of(context: Context) -> str:
    if isinstance(context, ndarray):
        return "a vector"
    if isinstance(context, str):
        return "a string"
    if isinstance(context, dict):
        return "a row"
    return "None" if context is None else "an image"


def _array(values: ndarray) -> ndarray:
    if values.size == 0:
        raise ValueError("a context must not be empty; pass None if there is none")
    return values if values.ndim else values[None]


def _image(picture: Any) -> Any:
    from torchbandits.features.pictures import upright_rgb

    image = upright_rgb(picture)
    ratio = IMAGE_SIDE / min(image.size)
    if ratio >= 1:
        return image
    return image.resize((round(image.width * ratio), round(image.height * ratio)))


def blanks_like(context: Context, text: str | None) -> list[Context]:
    """Stand-ins of the same form that say nothing of anyone. A map may refuse some of them."""
    if isinstance(context, ndarray):
        return [np.ones_like(context), np.zeros_like(context)]
    if isinstance(context, dict):
        plain = {str: "", int: 0, float: 0.0}
        blank = {name: plain.get(type(cell)) for name, cell in context.items()}
        return [blank if text is None else blank | {text: ""}]
    if context is None or isinstance(context, str):
        return [context and "a blank text"]
    return [context.point(lambda _: 128)]


def as_number(value: Any) -> Any:
    """A Python number from one of any library, or None."""
    if isinstance(value, Tensor | ndarray | np.generic) and value.reshape(-1).shape == (1,):
        value = value.item()
    return value if isinstance(value, int | float | Real) else None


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
    is_matrix = isinstance(table, ndarray | Tensor) and table.ndim > 1 and len(table)
    return snapshot(table) if is_matrix else snapshots(table)


def require_features(names: Names, entries: Entries | None) -> Entries:
    if isinstance(entries, ndarray):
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
    if isinstance(entries, ndarray):
        return {"matrix": codec.pack(entries)}
    return None if entries is None else list(map(codec.pack, entries))


def unpack_entries(record: Any, codec: ContextCodec) -> Entries | None:
    if isinstance(record, dict):
        return codec.unpack(record["matrix"])
    return None if record is None else list(map(codec.unpack, record))

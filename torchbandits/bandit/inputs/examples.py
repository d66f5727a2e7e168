"""Rewarded decisions of any policy, from a log or from a list, checked for a warm start."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from os import PathLike
from typing import Any, NamedTuple

import torch

from torchbandits.bandit.catalogue.items import Items
from torchbandits.bandit.errors import unknown
from torchbandits.bandit.inputs.arms import Arm, Arms
from torchbandits.bandit.inputs.contexts import Context, snapshot, snapshots
from torchbandits.bandit.inputs.tables import as_cost
from torchbandits.bandit.settings import Settings, as_number
from torchbandits.data.csv_log import LogRow
from torchbandits.data.logs import Log, by_name, read_log


class Example(NamedTuple):
    context: Context
    arm: Arm
    reward: float
    slot: int = 0
    record: float = 0.0  # how far the item had paid above what its features said


class Logged(NamedTuple):
    """An example, and what else its log says of it."""

    example: Example
    id: str | None = None
    shown: Context = None  # the arm's features
    cost: float | None = None


def examples_in(
    log: Any,
    columns: dict[str, Any],
    arms: Arms | Items,
    settings: Settings,
    is_done: Callable[[str], bool],
) -> list[Logged]:
    """The rows to learn. A warning counts the others.

    Those are the rows whose id the bandit `is_done` with, and those for which it has neither the
    arm nor a use for the features that were shown.
    """
    if _is_readable(log):
        columns = {"propensity": None, "text": settings.text} | columns
        log = read_log(log, **columns)
    elif columns:
        raise ValueError(f"{min(columns)}=… names a column, so it needs a file or a DataFrame")
    if isinstance(log, Log):
        shows_alike = isinstance(arms, Items) and _describes_alike(log, arms)
        log = log if log.rows is None else log.where(_are_new(log.rows, is_done))
        return _of_known_arms(_logged(log, arms, settings, shows_alike), arms, log.arms)
    if not isinstance(log, Iterable):
        raise ValueError(f"a log must be a file, a DataFrame or a list of rows, not {log!r:.60}")
    rows = [Logged(_example(number, row, settings)) for number, row in enumerate(log)]
    return _of_known_arms(rows, arms, ())


def _describes_alike(log: Log, items: Items) -> bool:
    """Not if all the items that both have differ: they have then been described anew."""
    shown = [(row.arm, row.arm_features) for row in log.rows or () if row.arm in items.positions]
    return not shown or any(items.has(*each) for each in reversed(shown))


def _are_new(rows: Sequence[LogRow], is_done: Callable[[str], bool]) -> torch.Tensor:
    """A row that stands twice, as in a log and its backup, counts once."""
    first: dict[tuple[str, float | None], int] = {}
    new = [
        first.setdefault((row.id, row.rewarded), number) == number and not is_done(row.id)
        for number, row in enumerate(rows)
    ]
    if skipped := new.count(False):
        warnings.warn(
            f"skipped {skipped:,} of the log's {len(rows):,} rows, which were learned already",
            stacklevel=2,
        )
    return torch.tensor(new, device="cpu")


def _is_readable(log: Any) -> bool:
    first = log[0] if isinstance(log, list | tuple) and log else log
    return isinstance(first, str | PathLike | LogRow) or hasattr(log, "columns")


def _example(number: int, row: Any, settings: Settings) -> Example:
    if not (isinstance(row, tuple | list) and len(row) in (3, 4)):
        raise ValueError(
            f"row {number} must be (context, arm, reward), with or without a propensity"
        )
    if len(row) == 4 and not 0 < (as_number(row[3]) or 0) <= 1:
        raise ValueError(f"the propensity of row {number} must lie in (0, 1], not {row[3]!r:.60}")
    reward = settings.checked_reward(row[2], f"the reward of row {number}")
    arm = row[1].item() if getattr(row[1], "ndim", None) == 0 else row[1]
    arm = int(arm) if isinstance(arm, float) and arm.is_integer() else arm
    if isinstance(arm, bool) or not isinstance(arm, str | int):
        raise ValueError(f"an arm is named by a string or a whole number, not {arm!r:.60}")
    return Example(snapshot(row[0]), arm, reward)


def _of_known_arms(rows: list[Logged], arms: Arms | Items, logged: Sequence[str]) -> list[Logged]:
    """If no arm of the log is known, the cause is a wrong column, and not a retired arm."""
    known = [row.example.arm in arms.positions or row.shown is not None for row in rows]
    unknown_rows = (row for row, is_known in zip(rows, known, strict=True) if not is_known)
    if strangers := list(dict.fromkeys(row.example.arm for row in unknown_rows)):
        if not any(known) and by_name(arms.names).keys().isdisjoint(logged):
            raise unknown("arm", strangers[0], arms.names)
        names = ", ".join(f"{name!r:.40}" for name in strangers[:5])
        warnings.warn(
            f"skipped {known.count(False):,} of the log's {len(rows):,} rows, whose "
            f"arms the bandit does not have: {names}{', …' if len(strangers) > 5 else ''}",
            stacklevel=2,
        )
    return list(compress(rows, known))


def _logged(log: Log, arms: Arms | Items, settings: Settings, with_shown: bool) -> list[Logged]:
    position = by_name(arms.names)
    names = [arms.names[position[name]] if name in position else None for name in log.arms]
    slots = [0] * len(log) if log.slot is None else log.slot.tolist()
    columns = _contexts_of(log, settings), log.arm.tolist(), log.reward.tolist(), slots
    found = []
    for number, (context, at, reward, slot) in enumerate(zip(*columns, strict=True)):
        own = None if log.rows is None else log.rows[number]
        arm = names[at] if names[at] is not None else log.arms[at] if own is None else own.arm
        example = _example(number, (context, arm, reward), settings)._replace(slot=slot)
        if own is None:
            found.append(Logged(example))
        else:
            cost = None if own.cost is None else as_cost(own.cost, f"the cost of row {number}")
            shown = snapshot(own.arm_features) if with_shown else None
            found.append(Logged(example, own.id, shown, cost))
    return found


def _contexts_of(log: Log, settings: Settings) -> Sequence[Context]:
    """In the form that `choose` would have been given."""
    frame = log.contexts
    if frame is None or frame.empty:
        return [None] * len(log)
    if log.text is not None and settings.text is None:
        if len(frame.columns) > 1:
            raise ValueError(
                f"the log has more columns than the text {log.text!r}: make the bandit with "
                f"text={log.text!r}, or leave the others out with context=[]"
            )
        return frame[log.text].tolist()
    if log.rows is not None and log.as_given and log.text is None:
        return [row.context for row in log.rows]
    return list(log.arrays(settings.dtype)) if log.vectors else snapshots(frame)

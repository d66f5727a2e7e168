"""Rewarded decisions of any policy, from a log or from a list, checked for a warm start."""

from collections.abc import Iterable
from os import PathLike
from typing import Any, NamedTuple

from torchbandits.bandit.errors import unknown
from torchbandits.bandit.inputs.arms import Arm, Arms
from torchbandits.bandit.inputs.contexts import Context, snapshot, snapshots
from torchbandits.bandit.settings import Settings, as_number
from torchbandits.data.logs import Log, read_log


class Example(NamedTuple):
    context: Context
    arm: Arm
    reward: float


def examples_in(log: Any, columns: dict[str, Any], arms: Arms, settings: Settings) -> list[Example]:
    if isinstance(log, str | PathLike) or hasattr(log, "columns"):
        columns = {"propensity": None, "text": settings.text} | columns
        log = read_log(log, **columns)
    elif columns:
        raise ValueError(f"{min(columns)}=… names a column, so it needs a file or a DataFrame")
    rows = _rows_of(log, arms, settings) if isinstance(log, Log) else log
    if not isinstance(rows, Iterable):
        raise ValueError(f"a log must be a file, a DataFrame or a list of rows, not {log!r:.60}")
    return [_example(number, row, arms, settings) for number, row in enumerate(rows)]


def _example(number: int, row: Any, arms: Arms, settings: Settings) -> Example:
    if not (isinstance(row, tuple | list) and len(row) in (3, 4)):
        raise ValueError(
            f"row {number} must be (context, arm, reward), with or without a propensity"
        )
    if len(row) == 4 and not 0 < (as_number(row[3]) or 0) <= 1:
        raise ValueError(f"the propensity of row {number} must lie in (0, 1], not {row[3]!r:.60}")
    reward = settings.checked_reward(row[2], f"the reward of row {number}")
    return Example(snapshot(row[0]), arms.names[arms.position(row[1])], reward)


def _rows_of(log: Log, arms: Arms, settings: Settings) -> Iterable[tuple[Context, Arm, float]]:
    by_text = {str(name): name for name in arms.names}
    if strangers := [name for name in log.arms if name not in by_text]:
        raise unknown("arm", strangers[0], arms.names)
    played = [by_text[log.arms[position]] for position in log.arm.tolist()]
    return zip(_contexts_of(log, settings), played, log.reward.tolist(), strict=True)


def _contexts_of(log: Log, settings: Settings) -> list[Context]:
    """In the form that `choose` would have been given."""
    frame = log.contexts
    if frame is None or frame.columns.empty:
        return [None] * len(log)
    if log.vectors:
        return list(log.arrays(settings.dtype))
    if log.text is not None and settings.text is None:
        if len(frame.columns) > 1:
            raise ValueError(
                f"the log has more columns than the text {log.text!r}: make the bandit with "
                f"text={log.text!r}, or leave the others out with context=[]"
            )
        return frame[log.text].tolist()
    return snapshots(frame)

"""A target policy's choices in each row of a log, checked against that log."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from torchbandits.data.logs import Log, by_name

UNIFORM = "uniform"
UNLOGGED = -1  # the position of an arm that may have been on offer, and was never played
SUM_TOLERANCE = 1e-3


class Chooser(Protocol):
    """What is needed of a `Bandit`."""

    @property
    def arms(self) -> Sequence[Any]: ...

    def probabilities(self, contexts: Any, available: Any = None) -> Any: ...


Target = str | int | Tensor | np.ndarray | Sequence[str | int] | Chooser | Callable[[Any], Any]


class Choices(NamedTuple):
    """What a target would play, and its chance of the logged arm, `[rows]`.

    `arms` holds positions in `log.arms`, `[rows]`, or probabilities, `[rows, arms]`. Those sum to
    less than 1 where the target also plays arms that the log does not hold.
    """

    arms: Tensor
    of_logged: Tensor

    def expected(self, predictions: Tensor) -> Tensor:
        """Of `predictions`, `[rows, arms]`. An arm that was not logged gets the row's mean."""
        arms, usual = self.arms, predictions.mean(-1)
        if arms.ndim == 2:
            return (predictions * arms).sum(-1) + (1 - arms.sum(-1)) * usual
        return at(predictions, arms.clamp_min(0)).where(arms != UNLOGGED, usual)

    def require_on_offer(self, log: Log, matters: Tensor) -> None:
        """In the rows where the choice `matters`, `[rows]`."""
        if log.available is None:
            return
        if self.arms.ndim == 1:
            absent = ~at(log.available, self.arms.clamp_min(0)) & (self.arms != UNLOGGED)
        else:
            absent = ((self.arms > 0) & ~log.available).any(-1)
        if (absent & matters).any():
            raise ValueError("target plays an arm in a row where the log says it was not available")


def choices_of(log: Log, target: Any) -> Choices:
    """See `off_policy` for the forms that a target may take."""
    if isinstance(target, str) and target == UNIFORM:
        return _uniform(log)
    if hasattr(target, "probabilities"):
        target = _asked(log, target)
    elif callable(target):
        target = [str(target(context)) for context in log.given_contexts()]
    elif isinstance(target, str | int):
        is_column = str(target) not in by_name(log.arms) and target in log.context_names
        target = log.contexts[target] if is_column else [str(target)] * len(log)  # type: ignore[index]
    arms = _from_table(log, target) if _names_arms(log, target) else _checked(log, target)
    return Choices(arms, (arms == log.arm).double() if arms.ndim == 1 else at(arms, log.arm))


def at(values: Tensor, arm: Tensor) -> Tensor:
    """`[rows, arms]`, `[rows]` -> `[rows]`."""
    return values.gather(1, arm[:, None]).squeeze(1)


def _uniform(log: Log) -> Choices:
    if UNIFORM in log.arms:
        raise ValueError(f"the log has an arm named {UNIFORM!r}: give the target row by row")
    sizes = torch.full_like(log.reward, len(log.arms))
    if log.available is not None:
        sizes = log.available.sum(-1).double()
    elif log.slot is not None and log.propensity_kind == "conditional":
        sizes = (sizes - log.slot).clamp_min(1)  # the slots above have taken some
    if log.offer_size is not None:
        sizes = log.offer_size.double().where(log.offer_size > 0, sizes)
    each = (1 / sizes)[:, None].expand(-1, len(log.arms))
    return Choices(each if log.available is None else each * log.available, 1 / sizes)


def _asked(log: Log, bandit: Chooser) -> Any:
    """Its chances now, among its own arms that were on offer."""
    if log.slot is not None and (log.available is None or log.propensity_kind != "conditional"):
        raise ValueError("this log does not say what was left for each slot: use log.first_slots()")
    if log.available is None:
        return bandit.probabilities(log.given_contexts())
    position, arms = by_name(log.arms), bandit.arms
    columns = np.array([position.get(str(arm), UNLOGGED) for arm in arms])
    masks = log.available.numpy()[:, columns] & (columns != UNLOGGED)
    if not masks.any(1).all():
        raise ValueError("the log has a row in which none of the bandit's arms was on offer")
    return bandit.probabilities(log.given_contexts(), [list(compress(arms, m)) for m in masks])


def _names_arms(log: Log, target: Any) -> bool:
    """Whether it is a DataFrame with arms for columns, which pandas' own 0, 1, 2, … may not be."""
    if not hasattr(target, "columns"):
        return False
    position = by_name(log.arms)
    known = [str(name) in position for name in target.columns]
    return all(known) or (any(known) and type(target.columns).__name__ != "RangeIndex")


def _from_table(log: Log, table: Any) -> Tensor:
    if len(table) != len(log):
        raise ValueError(f"target has {len(table):,} rows, and the log {len(log):,}")
    values, position = _probabilities(table.to_numpy()), by_name(table.columns)
    columns = [position.get(name, values.shape[1]) for name in log.arms]
    return torch.nn.functional.pad(values, (0, 1))[:, columns]


def _checked(log: Log, target: Any) -> Tensor:
    values = target.detach().cpu() if isinstance(target, Tensor) else np.asarray(target)
    if values.shape == (len(log), len(log.arms)):
        return _probabilities(values)
    if values.shape != (len(log),) or (isinstance(values, Tensor) and values.is_floating_point()):
        raise ValueError(
            f"target must be {len(log):,} arms, or probabilities of shape "
            f"{[len(log), len(log.arms)]}; it has shape {list(values.shape)}"
        )
    if isinstance(values, np.ndarray):
        return _named(log, values)
    if ((values < 0) | (values >= len(log.arms))).any():
        raise ValueError(
            f"a tensor must hold positions in log.arms, 0 to {len(log.arms) - 1}: "
            "give names as a list"
        )
    return values.long()


def _probabilities(values: Tensor | np.ndarray) -> Tensor:
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values.astype(np.float64))
    values = values.double()
    if not ((values >= 0).all() and ((values.sum(-1) - 1).abs() < SUM_TOLERANCE).all()):
        raise ValueError("each row of target must be probabilities that sum to 1")
    return values


def _named(log: Log, values: np.ndarray) -> Tensor:
    """Whole numbers may be names or positions, so they are refused where the two differ."""
    values = 1 * values if values.dtype.kind in "biuf" else values.astype(str)
    (distinct, codes), position = np.unique(values, return_inverse=True), by_name(log.arms)
    named = np.array([position.get(str(name), UNLOGGED) for name in distinct.tolist()])
    are_names = not log.has_all_arms or (named != UNLOGGED).all()
    if values.dtype.kind in "iu" and distinct[0] >= 0 and distinct[-1] < len(log.arms):
        if are_names and (named != distinct).any():
            number = int(distinct[named != distinct][0])
            raise ValueError(
                f"target holds {number}, which may be the arm '{number}' or the position of the "
                f"arm {log.arms[number]!r:.40}: give names as strings, or positions as a tensor"
            )
        named = distinct
    elif not are_names:
        stranger = distinct[named == UNLOGGED].tolist()[0]
        raise ValueError(f"target plays {stranger!r:.40}, an arm that the log does not hold")
    return torch.tensor(named[codes], dtype=torch.long, device="cpu")

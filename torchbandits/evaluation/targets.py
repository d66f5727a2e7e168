"""A target policy's choices in each row of a log, checked against that log."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchbandits.data.logs import Log
from torchbandits.data.names import by_name

UNLOGGED = -1  # the position of an arm that may have been on offer, and was never played
SUM_TOLERANCE = 1e-3

Target = Tensor | np.ndarray | Sequence[str] | Sequence[int]


def checked_target(log: Log, target: Target) -> Tensor:
    """Positions in `log.arms`, `[rows]`, or probabilities, `[rows, arms]`."""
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


def chance_of_logged(log: Log, target: Tensor) -> Tensor:
    """`[rows]`"""
    return (target == log.arm).double() if target.ndim == 1 else at(target, log.arm)


def expected(predictions: Tensor, target: Tensor) -> Tensor:
    """Of `predictions`, `[rows, arms]`, under the target. An unlogged arm gets the row's mean."""
    if target.ndim == 2:
        return (predictions * target).sum(-1)
    return at(predictions, target.clamp_min(0)).where(target != UNLOGGED, predictions.mean(-1))


def require_on_offer(log: Log, target: Tensor, matters: Tensor) -> None:
    """In the rows where the target's choice `matters`, `[rows]`."""
    if log.available is None:
        return
    if target.ndim == 1:
        absent = ~at(log.available, target.clamp_min(0)) & (target != UNLOGGED)
    else:
        absent = ((target > 0) & ~log.available).any(-1)
    if (absent & matters).any():
        raise ValueError("target plays an arm in a row where the log says it was not available")


def at(values: Tensor, arm: Tensor) -> Tensor:
    """`[rows, arms]`, `[rows]` -> `[rows]`."""
    return values.gather(1, arm[:, None]).squeeze(1)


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

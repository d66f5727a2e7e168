"""Narrow UCB and greedy agents, scored and mixed by one kernel."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels
from torchbandits.estimators import OnlineEstimator
from torchbandits.estimators.gaussian import MOST_SHARED_DIM
from torchbandits.policies.agents.block import Block
from torchbandits.policies.exploration import UCB, Greedy
from torchbandits.problem import Offer

PART = 512  # the most maps of a run that one thread mixes at a time
NO_RUNS = np.zeros((0, 0))


def fuses(block: Block, offer: Offer, weights: Tensor) -> bool:
    """Whether the kernel plays what `Block.plays` does."""
    if block.problem.per_arm or type(block.exploration) not in (UCB, Greedy):
        return False
    estimator = block.estimator
    if (
        getattr(block.exploration, "bonus", 0) is None
        and type(estimator).bonus is not OnlineEstimator.bonus
    ):
        return False
    narrow = estimator.dim <= MOST_SHARED_DIM and estimator.batch_shape == block.shape
    return narrow and estimator.belief.fuses(offer.columns, offer.available, weights)


class LaidOutOffer:
    """An offer as `kernels.mixture` takes it."""

    def __init__(self, offer: Offer, runs: int, columns: int, dtype: torch.dtype) -> None:
        offers, self.arms, given = offer.columns.shape
        mask = np.ones((1, self.arms), bool) if offer.available is None else offer.available.numpy()
        masks_fit = mask.shape in ((1, self.arms), (runs, self.arms))
        if offers not in (1, runs) or given != columns or not masks_fit:
            raise ValueError(
                f"an offer of shape {list(offer.columns.shape)} with a mask of {list(mask.shape)} "
                f"does not fit {runs} runs of {columns} columns"
            )
        lanes = kernels.lanes.LANES
        padded = torch.nn.functional.pad(offer.columns.to(dtype), (0, 0, 0, -self.arms % lanes))
        by_group = padded.unflatten(1, (-1, lanes)).mT.contiguous()
        self.offer, self.arrays = offer, (by_group.numpy(), np.ascontiguousarray(mask, bool))


def weighted_plays(block: Block, offer: LaidOutOffer, weights: ndarray) -> ndarray:
    """Σ_j weights_j·p_j, `[runs, arms]`."""
    parts = _mix(block, offer, np.ascontiguousarray(weights, np.float64), 0.0, None, NO_RUNS)
    return parts[:, 0] if parts.shape[1] == 1 else parts.sum(1)


def softmax_plays(
    blocks: Sequence[Block],
    offer: LaidOutOffer,
    gains: Tensor,
    rate: float,
    estimates: Tensor | None,
) -> Tensor:
    """`Agents.mix_by_gains`. The kernel takes the softmax within each part of the maps."""
    every_gain, log_masses, mixtures = gains.numpy(), [], []
    for block in blocks:
        own = np.ascontiguousarray(every_gain[:, block.places], np.float64)
        log_masses.append(np.empty((len(own), _parts(block))))
        mixtures.append(_mix(block, offer, own, float(rate), estimates, log_masses[-1]))
        every_gain[:, block.places] = own
    log_mass, parts = np.concatenate(log_masses, 1), np.concatenate(mixtures, 1)
    if log_mass.shape[1] == 1:
        return torch.from_numpy(parts[:, 0])
    shares = np.exp(log_mass - log_mass.max(1, keepdims=True))
    shares /= shares.sum(1, keepdims=True)
    return torch.from_numpy((parts * shares[..., None]).sum(1).astype(parts.dtype))


def agent_arrays(block: Block) -> tuple[ndarray, ...]:
    """The agents as `kernels.mixture` takes them: views, which follow what they learn."""
    belief = block.estimator.belief.views
    return belief.mean, belief.factor, block.columns_of_maps, _squared_bonus(block)


def _parts(block: Block) -> int:
    return -(-block.shape[1] // PART)


def _mix(
    block: Block,
    offer: LaidOutOffer,
    weights: ndarray,
    rate: float,
    estimates: Tensor | None,
    log_mass: ndarray,
) -> ndarray:
    belief, (runs, models) = block.estimator.belief.views, block.shape
    paid = np.ascontiguousarray(NO_RUNS if estimates is None else estimates.numpy(), belief.dtype)
    if (
        weights.shape != block.shape
        or belief.batch != block.shape
        or paid.shape not in (NO_RUNS.shape, (runs, offer.arms))
    ):
        raise ValueError(f"weights and estimates do not fit {runs} runs of {models} agents")
    out = np.zeros((runs, _parts(block), offer.arms), belief.dtype)
    work = weights.size * offer.arms * (belief.dim**2 + 20)
    arguments = agent_arrays(block), offer.arrays, weights, rate, paid, out, log_mass
    kernels.in_threads(kernels.mixture.mix, runs * out.shape[1], work, *arguments)
    return out


def _squared_bonus(block: Block) -> ndarray:
    """The factor on the variance, `[agents or 1]`."""
    bonus = getattr(block.exploration, "bonus", 0.0)
    if bonus is not None:
        return np.array([bonus**2], np.float64)
    squares = block.estimator.squared_radius()
    if not isinstance(squares, Tensor):
        return np.array([squares], np.float64)
    return np.ascontiguousarray(squares.numpy(), np.float64).reshape(-1)

"""Many rounds in one kernel, where nothing between them needs Python."""

import numpy as np
import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.environments.base import Environment
from torchbandits.environments.logistic import Clicks
from torchbandits.estimators import ECOLog
from torchbandits.policies import Policy, SingleAgent
from torchbandits.policies.agents import fused
from torchbandits.policies.base import NO_CHANCE
from torchbandits.randomness import Randomness

MOST_SCORES = 2**24  # of arms in one stretch, which bounds its memory and the wait for Ctrl-C


def play_stretch(
    policy: Policy,
    environment: Environment,
    random: Randomness,
    regret: Tensor,
    most: int,
    held: Tensor | None,
) -> Tensor | None:
    """`Simulation.advance` for one UCB ECOLog agent on fixed arms, and None for any other."""
    if not (isinstance(environment, Clicks) and environment.stands_still):
        return None
    if type(policy) is not SingleAgent or not policy.unchanged:
        return None
    offer, (block,) = environment.offer(), policy.agents.blocks
    estimator, (runs, arms, dim) = block.estimator, offer.columns.shape
    if not (type(estimator) is ECOLog and estimator.fuses() and fused.fuses(block, offer, regret)):
        return None
    rates, best = environment.rates()
    if block.shape != (runs, 1) or estimator.theta.dtype != rates.dtype:
        return None
    with estimator.stepped_by_kernel(min(most, -(-MOST_SCORES // (runs * arms)))) as stretch:
        rounds, learner = stretch
        chooser = fused.agent_arrays(block), policy.agents.lay_out(offer).arrays
        shown = tuple(map(kernels.array, (offer.columns, rates, best)))
        uniform = (
            random.uniform((rounds, runs, 1), rates).numpy(),
            environment.click_random.uniform((rounds, runs), rates).numpy(),
        )
        watched = held.numpy() if held is not None and estimator.certified else np.empty(0, bool)
        totals = np.zeros((1 + rounds, runs))
        totals[0] = regret.numpy()
        arguments = chooser, learner, shown, uniform, (kernels.array(environment.theta), watched)
        work = rounds * runs * (arms * (dim**2 + 20) + 1000)
        kernels.in_threads(kernels.stretch.play, runs, work, *arguments, totals)
    if np.isnan(totals[-1]).any():
        raise ValueError(NO_CHANCE)
    policy.rounds += rounds
    regret.numpy()[:] = totals[-1]
    return torch.from_numpy(totals[1:])

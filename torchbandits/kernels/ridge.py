"""`Ridge.step` over a block of rows. `kernels.gaussian` describes the arguments."""

import math

import numpy as np
from numpy import ndarray

from torchbandits.kernels.gaussian import (
    ERROR,
    LOG_LIKELIHOOD,
    REWARD,
    WEIGHT,
    Belief,
    Samples,
    absorb,
    find_fault,
    locate,
    project,
)
from torchbandits.kernels.jit import helper, kernel


@kernel
def learn(start: int, stop: int, belief: Belief, samples: Samples, noise: float) -> int:
    """Returns a fault, before anything is changed, or else 0."""
    _, arms, dim = belief[0].shape
    fault = find_fault(samples, arms)
    if not fault:
        _learn(start, stop, belief, samples, noise * noise, np.zeros((3, dim), belief[0].dtype))
    return fault


@helper
def _learn(
    start: int, stop: int, belief: Belief, samples: Samples, noise_variance: float, along: ndarray
) -> None:
    x, table, _ = samples
    dim = x.shape[2]
    for problem in range(start, stop):
        for turn in range(len(x)):
            row, at, arm = locate(samples, problem, turn)
            mean, variance = project(belief, at, arm, x[row, at], along, dim)
            error, spread = table[REWARD, row, problem] - mean, variance + noise_variance
            table[ERROR, row, problem] = error
            surprise = error * error / spread + math.log(math.tau * spread)
            table[LOG_LIKELIHOOD, row, problem] = -0.5 * surprise
            weight = table[WEIGHT, row, problem]
            if weight != 0:
                step = error * weight / (variance * weight + noise_variance)
                absorb(belief, at, arm, along, variance, step, weight / noise_variance, dim)

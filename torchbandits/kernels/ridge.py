"""`Ridge.step` over a block of rows. `kernels.gaussian` describes the arguments."""

import math

import numpy as np
from numpy import ndarray

from torchbandits.kernels.gaussian import Belief, Samples, absorb, find_fault, locate, project, read
from torchbandits.kernels.jit import helper, kernel
from torchbandits.kernels.vectors import pick


@kernel
def learn(
    start: int, stop: int, belief: Belief, samples: Samples, out: ndarray, noise: float
) -> int:
    """Returns a fault, before anything is changed, or else 0."""
    fault = find_fault(belief, samples, out)
    if not fault:
        along = np.zeros((3, belief[0].shape[2]), out.dtype)
        _learn(start, stop, belief, samples, out, noise * noise, along)
    return fault


@helper
def _learn(
    start: int,
    stop: int,
    belief: Belief,
    samples: Samples,
    out: ndarray,
    noise_variance: float,
    along: ndarray,
) -> None:
    for problem in range(start, stop):
        place = at, run, model, slot = locate(problem, out)
        for turn in range(out.shape[1]):
            row, arm, reward, weight = read(samples, place, turn, out)
            mean, variance = project(belief, at, arm, pick(samples[0][row], run, model), along)
            error, spread = reward - mean, variance + noise_variance
            out[0, row, run, model, slot] = error
            out[1, row, run, model, slot] = (error**2 / spread + math.log(math.tau * spread)) / -2
            if weight != 0:
                step = error * weight / (variance * weight + noise_variance)
                absorb(belief, at, arm, along, variance, step, weight / noise_variance)

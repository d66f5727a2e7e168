"""`Ridge.step` over a block of rows. `kernels.groups` describes the arguments."""

import math

from numpy import ndarray

from torchbandits.kernels.gaussian import Belief
from torchbandits.kernels.groups import (
    CURVATURE,
    ERROR,
    LOG_LIKELIHOOD,
    MEAN,
    REWARD,
    STEP,
    VARIANCE,
    WEIGHT,
    Samples,
    absorb_group,
    find_fault,
    prepare,
    project_group,
)
from torchbandits.kernels.jit import helper, kernel
from torchbandits.kernels.lanes import LANES, load, store
from torchbandits.kernels.logit import log


@kernel
def learn(start: int, stop: int, belief: Belief, samples: Samples, noise: float) -> int:
    """Returns a fault, before anything is changed, or else 0."""
    fault = find_fault(samples, belief[0].shape[1])
    size, scratch = prepare(belief, 0)
    for first in range(start, start if fault else stop, size):
        for turn in range(len(samples[0])):
            visit = first, min(stop - first, size), turn
            project_group(visit, belief, samples, scratch)
            _step(scratch[0], noise * noise)
            absorb_group(visit, belief, samples, scratch)
    return fault


@helper
def _step(lanes: ndarray, noise_variance: float) -> None:
    variance, weight = load(lanes[VARIANCE], 0, LANES), load(lanes[WEIGHT], 0, LANES)
    error = load(lanes[REWARD], 0, LANES) - load(lanes[MEAN], 0, LANES)
    spread = variance + noise_variance
    store(lanes[ERROR], 0, LANES, error)
    store(lanes[LOG_LIKELIHOOD], 0, LANES, -0.5 * (error * error / spread + log(math.tau * spread)))
    store(lanes[STEP], 0, LANES, error * weight / (variance * weight + noise_variance))
    store(lanes[CURVATURE], 0, LANES, weight * (1 / noise_variance))

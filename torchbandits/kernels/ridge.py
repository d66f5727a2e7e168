"""`Ridge.step`."""

import math

from torchbandits.kernels.gaussian import Belief
from torchbandits.kernels.groups import (
    Samples,
    absorb_group,
    prepare,
    project_group,
    report,
    rewards_and_weights,
)
from torchbandits.kernels.jit import kernel
from torchbandits.kernels.logit import log


@kernel
def learn(start: int, stop: int, belief: Belief, samples: Samples, noise: float) -> None:
    size, scratch = prepare(belief)
    for first in range(start, stop, size):
        group = first, min(stop - first, size)
        mean, variance = project_group(group, belief, samples, scratch)
        reward, weight = rewards_and_weights(group, samples)
        error, spread = reward - mean, variance + noise**2
        report(group, samples, error, -0.5 * (error * error / spread + log(math.tau * spread)))
        step = error * weight / (variance * weight + noise**2)
        absorb_group(group, belief, samples, scratch, step, weight * (1 / noise**2))

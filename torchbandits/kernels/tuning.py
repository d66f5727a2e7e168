"""The numbers that the lasso's and ECOLog's kernels share with their torch code, without Numba."""

from typing import NamedTuple


class Damping(NamedTuple):
    """The share of its diagonal that is added to the lasso's Hessian."""

    first: float = 1e-3
    least: float = 1e-10
    most: float = 1e8  # a problem is given up here
    ease: float = 0.1  # its factor after a step that is taken
    stiffen: float = 30.0  # and after one that is refused


DAMPING = Damping()
NEWCOMERS = 3  # groups that may join the support in one step, or half as many as it holds
PIVOTS = 3  # guesses at which groups a step sets to zero
FLAT = 1e-9  # relative changes of the lasso's objective that tell nothing

POLISHING_STEPS = 2  # of ECOLog's root; they leave 1e-6 of a logit at variances up to 4
LEAST_REACH = 1 / 32  # nearer than this, a secant of softplus cancels in float32

"""Means x·θ and spreads √(xᵀΣx) of Gaussian beliefs.

`mean` is `[beliefs, arms or 1, dim]` and `factor` is `[beliefs, arms or 1, rank, dim]`. `picks`
says which beliefs to score. It broadcasts with x's first two axes to `[runs, models]`. `out` is
`[2, runs, models, arms]`, or `[1, ...]` for the means alone.
"""

import math
from typing import Any

from numpy import ndarray

from torchbandits.kernels.jit import bare_kernel, helper
from torchbandits.kernels.lanes import LANES, load, repeat, sqrt, store
from torchbandits.kernels.vectors import dot, pick


@bare_kernel
def per_arm(
    start: int,
    stop: int,
    mean: ndarray,
    factor: ndarray,
    pulls: ndarray,
    prior: float,
    picks: ndarray,
    x: ndarray,
    out: ndarray,
) -> None:
    """One problem is one arm of one agent. `x` is `[runs, models, dim]`."""
    _, arms, rank, dim = factor.shape
    for problem in range(start, stop):
        agent, arm = divmod(problem, arms)
        run, model = divmod(agent, out.shape[2])
        belief, context = pick(picks, run, model), pick(x, run, model)
        out[0, run, model, arm] = dot(mean[belief, arm], context)
        if len(out) == 1:
            continue
        rows, variance = factor[belief, arm], 0.0
        for row in range(min(pulls[belief, arm], rank) if rank < dim else dim):
            variance += dot(rows[row], context) ** 2
        if rank < dim:
            variance = max(prior * dot(context, context) - variance, 0.0)
        out[1, run, model, arm] = math.sqrt(variance)


@bare_kernel
def shared(
    start: int, stop: int, mean: ndarray, factor: ndarray, picks: ndarray, x: ndarray, out: ndarray
) -> None:
    """One problem is one agent. `x` is `[runs, models, dim, arms]`, so that arms fill the lanes."""
    arms = x.shape[3]
    for agent in range(start, stop):
        run, model = divmod(agent, out.shape[2])
        belief, columns = pick(picks, run, model), pick(x, run, model)
        for arm in range(0, arms, LANES):
            count = min(arms - arm, LANES)
            store(out[0, run, model], arm, count, means(mean[belief, 0], columns, arm, count))
            if len(out) > 1:
                spreads = sqrt(variances(factor[belief, 0], columns, arm, count))
                store(out[1, run, model], arm, count, spreads)


@helper
def means(vector: ndarray, columns: ndarray, arm: int, count: int) -> Any:
    """vector·x in lanes, for `count` arms from `arm`. `columns` is `[dim, arms]`."""
    sums = repeat(0, columns)
    for axis in range(len(vector)):
        sums += vector[axis] * load(columns[axis], arm, count)
    return sums


@helper
def variances(factor: ndarray, columns: ndarray, arm: int, count: int) -> Any:
    """‖Fx‖² in lanes. Four rows of F at a time share each load of x."""
    dim, squares = len(factor), repeat(0, columns)
    for row in range(0, dim - 3, 4):
        a = b = c = d = repeat(0, columns)
        for axis in range(dim):
            x = load(columns[axis], arm, count)
            a += factor[row, axis] * x
            b += factor[row + 1, axis] * x
            c += factor[row + 2, axis] * x
            d += factor[row + 3, axis] * x
        squares += (a * a + b * b) + (c * c + d * d)
    for row in range(dim - dim % 4, dim):
        a = means(factor[row], columns, arm, count)
        squares += a * a
    return squares

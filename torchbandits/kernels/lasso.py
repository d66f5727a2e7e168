"""`GramSystem.solve`: the damped Newton steps of `estimators.lasso.newton`, a problem at a time.

All is float64. Only the groups `chosen` have an η, and only the columns that those hold enter
the system that is factorised, so a step costs little more than one pass over the groups.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import kernel, subroutine
from torchbandits.kernels.linalg import all_finite, backward, factorise, forward, inner

FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-3, 1e-10, 1e8
EASE, STIFFEN = 0.1, 30.0
NEWCOMERS, PIVOTS, ROUNDING = 3, 3, 1e-9
SPREAD, DUAL, SQUARE, SCALE, SOLVED = range(5)  # the rows of `Problem.by_column`


class Problem(NamedTuple):
    moments: ndarray  # `[columns + 1, columns + 1]`
    members: ndarray  # each group's columns, `[models, width]`
    thresholds: ndarray  # `[models]`
    fixed: ndarray  # `[models]`, or empty
    by_column: ndarray  # Σ_j η_j, Xᵀr and its square; then, for `active`, √Σ_j η_j and scratch
    active: ndarray  # the columns in the system, and in the last place how many they are
    root: ndarray  # of I + √η·XᵀX·√η among `active`
    ratios: ndarray  # the squares of ‖X_jᵀr‖/t_j, `[models]`
    chosen: ndarray  # `[models]`; `eta` and `trial` have an entry for each of these


@kernel
def solve(
    start: int,
    stop: int,
    moments: ndarray,
    index: ndarray,
    thresholds: ndarray,
    fixed: ndarray,
    tolerance: ndarray,
    max_steps: int,
    norms: ndarray,
    coef: ndarray,
    gaps: ndarray,
) -> None:
    """Go on from `norms`, `[batch, models]`, and overwrite them, `coef` and `gaps`."""
    models, columns = len(index), coef.shape[1]
    by_column, root = np.empty((5, columns)), np.empty((columns, columns))
    active, chosen = np.empty((2, max(models, columns + 1)), np.int64)
    ratios, eta, trial = np.empty((3, models))
    for at in range(start, stop):
        problem = Problem(
            moments[at], index, thresholds[at], fixed[at], by_column, active, root, ratios, chosen
        )
        size, damping = _begin(problem, norms[at], eta), FIRST_DAMPING
        value, gap = _visit(problem, eta, size)
        for _ in range(max_steps):
            if not (gap > tolerance[at] and damping < MOST_DAMPING):
                break
            size = _choose(problem, eta, size)
            scratch = np.empty((2 * size + 3, max(size, columns)))
            _hessian(problem, size, damping, scratch)
            new_value = new_gap = math.inf
            if _step_within_bounds(problem, eta, size, trial, scratch):
                new_value, new_gap = _visit(problem, trial, size)
            if new_value < value or (new_gap < gap and new_value < value * (1 + ROUNDING)):
                eta, trial, value, gap = trial, eta, new_value, new_gap
                damping = max(damping * EASE, LEAST_DAMPING)
            else:
                _visit(problem, eta, size)
                damping *= STIFFEN
        _finish(problem, eta, size, norms[at], coef[at])
        gaps[at] = gap if all_finite(moments[at], moments[at].size) else math.nan


@subroutine
def _begin(problem: Problem, norms: ndarray, eta: ndarray) -> int:
    size = 0
    for group in range(len(norms)):
        if norms[group] > 0 and problem.thresholds[group] > 0:
            problem.chosen[size], eta[size] = group, norms[group] / problem.thresholds[group]
            size += 1
    return size


@subroutine
def _finish(problem: Problem, eta: ndarray, size: int, norms: ndarray, coef: ndarray) -> None:
    for group in range(len(norms)):
        fixed = problem.fixed[group] if len(problem.fixed) else 0.0
        norms[group] = fixed * math.sqrt(_square_length(problem, group)) if fixed else 0.0
    for place in range(size):
        group = problem.chosen[place]
        norms[group] = eta[place] * math.sqrt(_square_length(problem, group))
    for column in range(len(coef)):
        coef[column] = problem.by_column[SPREAD, column] * problem.by_column[DUAL, column]


@subroutine
def _square_length(problem: Problem, group: int) -> float:
    squares, columns = problem.by_column[SQUARE], problem.members[group]
    value = squares[columns[0]]
    for place in range(1, len(columns)):
        value += squares[columns[place]]
    return value


@subroutine
def _visit(problem: Problem, eta: ndarray, size: int) -> tuple[float, float]:
    """g(η) and twice the duality gap. Leaves the problem's arrays at this η."""
    index, thresholds, ratios = problem.members, problem.thresholds, problem.ratios
    spread = problem.by_column[SPREAD]
    for column in range(len(spread)):
        spread[column] = 0
    for place in range(size + len(problem.fixed)):
        group = problem.chosen[place] if place < size else place - size
        for member in range(index.shape[1]):
            spread[index[group, member]] += eta[place] if place < size else problem.fixed[group]
    fit, top = _correlate(problem), 1.0
    for group in range(len(ratios)):
        threshold = thresholds[group]
        ratios[group] = _square_length(problem, group) / threshold**2 if threshold > 0 else 0.0
        top = max(top, ratios[group])
    spent = penalty = explained = 0.0
    for place in range(size):
        group = problem.chosen[place]
        cost = eta[place] * thresholds[group] ** 2
        spent += cost
        penalty += cost * math.sqrt(ratios[group])
        explained += cost * ratios[group]
    shrink = 1 / math.sqrt(top)
    gap = (fit - explained) * (1 - shrink) ** 2 + 2 * (penalty - shrink * explained)
    return fit + spent, 0.0 if gap < 0 else gap


@subroutine
def _correlate(problem: Problem) -> float:
    """Find Xᵀr from the columns' spread. Returns y·r, or NaN if rounding hides it."""
    moments, active, root, by_column = (
        problem.moments,
        problem.active,
        problem.root,
        problem.by_column,
    )
    dual, scale, solved = by_column[DUAL], by_column[SCALE], by_column[SOLVED]
    last, count = len(dual), 0
    for column in range(last):
        dual[column] = moments[last, column]
        if by_column[SPREAD, column] > 0:
            active[count], scale[count] = column, math.sqrt(by_column[SPREAD, column])
            solved[count] = scale[count] * dual[column]
            for other in range(count + 1):
                root[count, other] = scale[count] * scale[other] * moments[column, active[other]]
            root[count, count] += 1
            count += 1
    active[last] = count
    if not factorise(root, count):
        return math.nan
    forward(root, solved, count)
    fit = moments[last, last] - inner(solved, solved, count)
    backward(root, solved, count)
    for place in range(count):
        coefficient, row = scale[place] * solved[place], moments[active[place]]
        for column in range(last):
            dual[column] -= coefficient * row[column]
    for place in range(count):  # the difference above cancels in these columns
        dual[active[place]] = solved[place] / scale[place]
    for column in range(last):
        by_column[SQUARE, column] = dual[column] ** 2
    return fit


@subroutine
def _choose(problem: Problem, eta: ndarray, size: int) -> int:
    """Keep the support, and add the groups that most want to join it. Returns how many in all."""
    chosen, ratios, support = problem.chosen, problem.ratios, 0
    for place in range(size):
        if eta[place] > 0:
            chosen[support], eta[support] = chosen[place], eta[place]
            ratios[chosen[support]] = 0
            support += 1
    size, most, least = support, support + max(NEWCOMERS, support // 2), 0.0
    for group in range(len(ratios)):
        if ratios[group] > least:
            size = min(size + 1, most)
            place = size - 1
            while place > support and ratios[chosen[place - 1]] < ratios[group]:
                chosen[place] = chosen[place - 1]
                place -= 1
            chosen[place], eta[size - 1] = group, 0
            least = ratios[chosen[size - 1]] if size == most else 0.0
    return size


@subroutine
def _hessian(problem: Problem, size: int, damping: float, scratch: ndarray) -> None:
    """The damped Hessian among `chosen` goes to the first `size` rows of `scratch`."""
    moments, index, dual = problem.moments, problem.members, problem.by_column[DUAL]
    count, push = problem.active[len(dual)], scratch[2 * size]
    for i in range(size):
        for column in range(len(dual)):
            push[column] = 0
        for member in range(index.shape[1]):
            held = index[problem.chosen[i], member]
            for column in range(len(dual)):
                push[column] += dual[held] * moments[held, column]
        whitened = scratch[size + i]
        for place in range(count):
            whitened[place] = problem.by_column[SCALE, place] * push[problem.active[place]]
        forward(problem.root, whitened, count)
        for j in range(i + 1):
            value = -inner(whitened, scratch[size + j], count)
            for member in range(index.shape[1]):
                held = index[problem.chosen[j], member]
                value += dual[held] * push[held]
            scratch[i, j] = scratch[j, i] = value
        scratch[i, i] *= 1 + damping


@subroutine
def _step_within_bounds(
    problem: Problem, eta: ndarray, size: int, moved: ndarray, scratch: ndarray
) -> bool:
    """Write the next η to `moved`, by block pivoting. False if the Hessian is not definite."""
    hessian, root = scratch[:size], scratch[size : 2 * size]
    target, free = scratch[2 * size + 1], scratch[2 * size + 2]
    for i in range(size):
        square = _square_length(problem, problem.chosen[i])
        pull = square * (math.sqrt(square) / problem.thresholds[problem.chosen[i]] - 1)
        target[i], free[i] = pull + inner(hessian[i], eta, size), pull + hessian[i, i] * eta[i] > 0
    for _ in range(PIVOTS):
        for i in range(size):
            moved[i] = target[i] * free[i]
            for j in range(i + 1):
                root[i, j] = hessian[i, j] * free[i] * free[j]
            root[i, i] += 1 - free[i]
        if not factorise(root, size):
            return False
        forward(root, moved, size)
        backward(root, moved, size)
        settled = True
        for i in range(size):
            guess = (moved[i] if free[i] else target[i] - inner(hessian[i], moved, size)) > 0
            settled, free[i] = settled and guess == free[i], guess
        if settled:
            break
    for i in range(size):
        moved[i] = max(moved[i], 0.0)
    return True

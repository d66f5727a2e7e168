"""`estimators.lasso.newton.minimise` on a `GramSystem`, a problem at a time, in float64.

Only the columns that the support holds enter the system that is factorised, so a step costs little
more than one pass over the groups.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torchbandits.kernels.jit import allocating, kernel
from torchbandits.kernels.linalg import all_finite, backward, factorise, forward, inner
from torchbandits.kernels.tuning import DAMPING, FLAT, NEWCOMERS, PIVOTS


class Problem(NamedTuple):
    moments: ndarray  # `[columns + 1, columns + 1]`
    members: ndarray  # each group's columns, `[models, width]`
    thresholds: ndarray  # `[models]`; a group with 0 keeps its η


class Iterate(NamedTuple):
    eta: ndarray
    value: float  # g(η)
    gap: float
    lengths: ndarray  # ‖X_jᵀr‖, `[models]`
    coef: ndarray  # β, `[columns]`
    dual: ndarray  # Xᵀr, `[columns]`
    active: ndarray  # the columns whose groups' η sum to more than 0
    root: ndarray  # of XᵀX among those, with one over that sum added to the diagonal


@kernel
def solve(
    start: int,
    stop: int,
    task: tuple[ndarray, ndarray, ndarray, ndarray, ndarray],
    max_steps: int,
    solution: tuple[ndarray, ndarray, ndarray],
) -> None:
    """Fill in a `Solution`. All but `members` have a first axis of problems."""
    (moments, members, thresholds, tolerance, eta), (coef, norms, gaps) = task, solution
    for at in range(start, stop):
        problem = Problem(moments[at], members, thresholds[at])
        now, damping = _visit(problem, eta[at]), DAMPING.first
        for _ in range(max_steps):
            if not (now.gap > tolerance[at] and damping < DAMPING.most):
                break
            trial = _visit(problem, _propose(problem, now, damping))
            if trial.value < now.value * (1 + FLAT * (trial.gap < now.gap)):
                now, damping = trial, max(damping * DAMPING.ease, DAMPING.least)
            else:
                damping *= DAMPING.stiffen
        for column in range(coef.shape[1]):
            coef[at, column] = now.coef[column]
        for group in range(len(members)):
            norms[at, group] = now.eta[group] * now.lengths[group]
        gaps[at] = now.gap if all_finite(moments[at], moments[at].size) else math.nan


@allocating
def _visit(problem: Problem, eta: ndarray) -> Iterate:
    moments, members, thresholds = problem
    spread, lengths = np.zeros(len(moments) - 1), np.empty(len(eta))
    for group in range(len(eta)):
        for member in range(members.shape[1] if eta[group] != 0 else 0):
            spread[members[group, member]] += eta[group]
    fit, coef, dual, active, root = _ridge(moments, spread)
    largest, spent, penalty, explained = 1.0, 0.0, 0.0, 0.0
    for group in range(len(eta)):
        square = 0.0
        for member in range(members.shape[1]):
            square += dual[members[group, member]] ** 2
        length, threshold = math.sqrt(square), thresholds[group]
        lengths[group] = length
        if threshold > 0:
            largest = max(largest, length / threshold)
            spent += eta[group] * threshold**2
            penalty += eta[group] * threshold * length
            explained += eta[group] * square
    gap = (fit - explained) * (1 - 1 / largest) ** 2 + 2 * (penalty - explained / largest)
    return Iterate(eta, fit + spent, 0.0 if gap < 0 else gap, lengths, coef, dual, active, root)


@allocating
def _ridge(moments: ndarray, spread: ndarray) -> tuple[float, ndarray, ndarray, ndarray, ndarray]:
    """The fit with prior variances `spread`: y·r, or NaN, and the last four of an `Iterate`."""
    last, count = len(spread), 0
    active, root = np.empty(last, np.int64), np.empty((last, last))
    coef, dual, solved = np.zeros((3, last))
    for column in range(last):
        dual[column] = moments[last, column]
        if spread[column] != 0:
            active[count], solved[count] = column, dual[column]
            for other in range(count + 1):
                root[count, other] = moments[column, active[other]]
            root[count, count] += 1 / spread[column]
            count += 1
    definite = factorise(root, count)
    forward(root, solved, count)
    fit = moments[last, last] - inner(solved, solved, count) if definite else math.nan
    backward(root, solved, count)
    for place in range(count):
        for column in range(last):
            dual[column] -= solved[place] * moments[active[place], column]
    for place in range(count):  # the difference above cancels in these columns
        column = active[place]
        coef[column], dual[column] = solved[place], solved[place] / spread[column]
    return fit, coef, dual, active[:count], root


@allocating
def _propose(problem: Problem, now: Iterate, damping: float) -> ndarray:
    """The next η, by block pivoting. It is the present one if the Hessian is not definite."""
    chosen, eta = _choose(problem, now), now.eta.copy()
    size, hessian = len(chosen), _hessian(problem, now, chosen)
    root, (target, free, moved) = np.empty((size, size)), np.empty((3, size))
    for i, group in enumerate(chosen):
        hessian[i, i] *= 1 + damping
        length = now.lengths[group]
        target[i] = length**2 * (length / problem.thresholds[group] - 1)
        free[i] = target[i] + hessian[i, i] * eta[group] > 0
        for j in range(size):
            target[i] += hessian[i, j] * eta[chosen[j]]
    for _ in range(PIVOTS):
        for i in range(size):
            moved[i] = target[i] * free[i]
            for j in range(i + 1):
                root[i, j] = hessian[i, j] * free[i] * free[j]
            root[i, i] += 1 - free[i]
        if not factorise(root, size):
            return now.eta
        forward(root, moved, size)
        backward(root, moved, size)
        settled = True
        for i in range(size):
            guess = (moved[i] if free[i] else target[i] - inner(hessian[i], moved, size)) > 0
            settled, free[i] = settled and guess == free[i], guess
            eta[chosen[i]] = max(moved[i], 0.0)
        if settled:
            break
    return eta


@allocating
def _choose(problem: Problem, now: Iterate) -> ndarray:
    """The support, and after it the groups that most want to join it, in order."""
    thresholds, models = problem.thresholds, len(now.eta)
    chosen, ratios, support = np.empty(models, np.int64), np.empty(models), 0
    for group in range(models):
        if now.eta[group] > 0 and thresholds[group] > 0:
            chosen[support] = group
            support += 1
    size, most, least = support, support + max(NEWCOMERS, support // 2), 0.0
    for group in range(models):
        if now.eta[group] == 0 and now.lengths[group] > least * thresholds[group]:
            ratio, size = now.lengths[group] / thresholds[group], min(size + 1, most)
            place = size - 1
            while place > support and ratios[place - 1] < ratio:
                chosen[place], ratios[place] = chosen[place - 1], ratios[place - 1]
                place -= 1
            chosen[place], ratios[place] = group, ratio
            least = ratios[size - 1] if size == most else 0.0
    return chosen[:size]


@allocating
def _hessian(problem: Problem, now: Iterate, chosen: ndarray) -> ndarray:
    (moments, members, _), dual = problem, now.dual
    size, count = len(chosen), len(now.active)
    hessian, whitened = np.empty((size, size)), np.empty((size, count))
    pushes = np.zeros((size, len(dual)))  # XᵀX_jX_jᵀr
    for i in range(size):
        for held in members[chosen[i]]:
            for column in range(len(dual)):
                pushes[i, column] += dual[held] * moments[held, column]
        for place in range(count):
            whitened[i, place] = pushes[i, now.active[place]]
        forward(now.root, whitened[i], count)
        for j in range(i + 1):
            value = -inner(whitened[i], whitened[j], count)
            for held in members[chosen[j]]:
                value += dual[held] * pushes[i, held]
            hessian[i, j] = hessian[j, i] = value
    return hessian

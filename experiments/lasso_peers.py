"""celer, skglm and adelie behind one signature, each through its leanest public entry point.

`features` is `[n, models·width]` in Fortran order. `start` is the last solution or None.
"""

import warnings

import adelie
import numpy as np
from celer import celer_path
from skglm.datafits import QuadraticGroup
from skglm.penalties import WeightedGroupL2
from skglm.solvers import GroupBCD

warnings.filterwarnings("ignore", module="celer|skglm|sklearn|numba")


def fit_celer(features, targets, penalty, width, start, tol, threads):
    options = {"groups": width, "coef_init": start, "tol": tol, "max_iter": 100}
    return celer_path(features, targets, "grouplasso", alphas=[penalty], **options)[1][:, 0]


def fit_skglm(features, targets, penalty, width, start, tol, threads):
    columns = np.arange(features.shape[1], dtype=np.int32)
    bounds = np.arange(0, len(columns) + 1, width, dtype=np.int32)
    loss = QuadraticGroup(bounds, columns)
    norm = WeightedGroupL2(penalty, np.ones(len(bounds) - 1), bounds, columns)
    warm = () if start is None else (start.copy(), features @ start)
    solver = GroupBCD(max_iter=100, max_epochs=1000, tol=tol)
    return solver.solve(features, targets, loss, norm, *warm, run_checks=False)[0]


def fit_adelie(features, targets, penalty, width, start, tol, threads):
    """adelie's warm start continues a path on the same data, so it cannot serve a new row."""
    state = adelie.grpnet(
        features,
        adelie.glm.gaussian(targets),
        groups=np.arange(0, features.shape[1], width),
        penalty=np.ones(features.shape[1] // width),
        lmda_path=np.array([penalty]),
        tol=tol,
        max_iters=10**6,
        intercept=False,
        early_exit=False,
        progress_bar=False,
        n_threads=threads,
    )
    solved = state.betas.shape[0] > 0
    return state.betas[-1].toarray()[0] if solved else np.zeros(features.shape[1])


PEERS = {"adelie": fit_adelie, "celer": fit_celer, "skglm": fit_skglm}

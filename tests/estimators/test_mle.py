import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from tests.estimators.lasso.reference import normal
from torchbandits.estimators import LogisticMLE
from torchbandits.estimators.mle import nearest_in_ball


def filled(rounds=150):
    x = normal(rounds, 2, 3) / 2
    y = (3 * x.sum(-1) + normal(rounds, 2, seed=1) > 0).double()
    mle = LogisticMLE(2, 3)
    for row in zip(x, y, strict=True):
        mle.append(*row)
    x, y = x[:, 1].numpy(), y[:, 1].numpy()
    return (
        mle,
        lambda t, penalty: (np.logaddexp(0, x @ t) - y * (x @ t)).sum() + penalty * t @ t / 2,
    )


def solved(objective, radius, *constraints):
    ball = [] if radius is None else [lambda t: radius**2 - t @ t]
    limits = [{"type": "ineq", "fun": each} for each in (*ball, *constraints)]
    return minimize(objective, np.full(3, 0.1), method="SLSQP", constraints=limits, tol=1e-11).x


@pytest.mark.parametrize(("penalty", "radius"), [(2.0, None), (1e-6, 4.0), (1e-6, 50.0)])
def test_the_estimate_and_the_farthest_points_are_a_general_solvers(penalty, radius):
    mle, loss = filled()
    fit = mle.fit(penalty, radius)
    np.testing.assert_allclose(mle.theta[1], solved(lambda t: loss(t, penalty), radius), atol=1e-3)
    arms, level = normal(2, 5, 3, seed=2), fit.value + 12
    found = mle.loss(penalty).farthest(arms, level, torch.zeros_like(arms), radius)
    for arm, point in zip(arms[1].numpy(), found[1].numpy(), strict=True):
        best = solved(lambda t, a=arm: -a @ t, radius, lambda t: float(level[1]) - loss(t, penalty))
        assert arm @ point == pytest.approx(arm @ best, abs=0.02)


@pytest.mark.parametrize("length", [0.1, 3.0, 1000.0])
def test_the_nearest_point_of_the_ball(length):
    root, point = normal(3, 3), length * normal(3, seed=1)
    metric = root @ root.T
    found = nearest_in_ball(point, metric, 1.0)
    gradient = metric @ (point - found)  # points straight out of the ball, or is 0
    torch.testing.assert_close(gradient, gradient.norm() * found)
    assert found.norm() <= 1 + 1e-9

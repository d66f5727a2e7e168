"""The study of the lasso's confidence sequence, at a small size."""

from pathlib import Path

import numpy as np
import torch

from tests.harness.test_paper import drawn, lines
from torchbandits.environments import Legendre
from torchbandits.evaluation import Simulation
from torchbandits.evaluation.coverage import lasso_coverage
from torchbandits.policies.selection import ALEXP, Decay


def test_a_finite_radius_narrows_around_the_true_error(shell):
    small = "runs=5", "horizon=64", "env.degree=2", "policy.uniform_rate.power=0"
    finished = shell.run("experiment=confidence", *small, "hydra.sweep.dir=sweep")
    assert finished.code == 0, finished.err
    found = lines(drawn(Path("sweep"), "confidence").axes[0])
    radius, error = (
        found[label].get_ydata()
        for label in ("radius of the confidence sequence", "true error of the lasso")
    )
    assert np.isinf(radius[:2]).all()  # fewer rows than columns
    assert (error[8:] < radius[8:]).all()
    assert radius[-1] < radius[8] / 2
    assert error[-1] < error[8] / 2


def test_a_radius_below_the_error_counts_as_a_miss():
    environment = Legendre(degree=2, terms=1, runs=2, scale=3.0)
    game = Simulation(ALEXP(environment.problem, penalty=Decay(100, 0)), environment)
    game.play(5)  # that penalty keeps the estimate at 0
    figures = lasso_coverage(game, {"lasso/radius_bound": torch.tensor([2.9, 3.1])})
    torch.testing.assert_close(figures["lasso/error"], torch.tensor([3.0, 3.0]))
    assert figures["lasso/share_covered"].tolist() == [0, 1]


def test_maps_that_share_columns_get_no_error():
    environment = Legendre(degree=2, terms=2)
    game = Simulation(ALEXP(environment.problem), environment)
    assert lasso_coverage(game, game.policy.diagnostics()) == {}

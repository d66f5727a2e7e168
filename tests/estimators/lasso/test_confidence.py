import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from tests.estimators.lasso.reference import normal
from torchbandits.estimators.lasso import (
    OnlineGroupLasso,
    confidence_figures,
    restricted_eigenvalue,
    theorem_penalty,
)
from torchbandits.features.maps.bases import legendre_subsets
from torchbandits.problem import Layout

NOISE = 0.05


def kappa_by_many_searches(features):
    """The definition, minimised by SciPy from several starts for every pair of groups."""
    _, models, dim = features.shape
    columns, random, least = features.flatten(1).numpy(), np.random.default_rng(0), math.inf
    for pair in itertools.combinations(range(models), 2):
        inside = np.isin(range(models), pair)

        def norms(b):
            return np.linalg.norm(b.reshape(models, dim), axis=1)

        constraints = [
            {"type": "eq", "fun": lambda b, j=inside: np.linalg.norm(norms(b)[j]) - 1},
            {"type": "ineq", "fun": lambda b, j=inside: norms(b) @ np.where(j, 3, -1)},
        ]
        for start in random.normal(size=(2, models * dim)):
            end = minimize(lambda b: np.mean((columns @ b) ** 2), start, constraints=constraints)
            least = min(least, end.fun) if end.success else least
    return math.sqrt(least)


def fitted(widths=(2, 2, 2), rounds=60, length=1.0, scale=1.0, weights=None, **options):
    layout = Layout.side_by_side([str(j) for j in range(len(widths))], widths)
    lasso = OnlineGroupLasso(layout, 2, dtype=torch.float64, **options)
    for row in normal(rounds, 2, layout.columns).sign() * length / math.sqrt(layout.width):
        row[:, sum(widths) :] = 0
        lasso.append(row, (row[:, 0] > 0).double(), torch.zeros(2, dtype=torch.long))
    lasso.refit(scale * theorem_penalty(rounds, NOISE, layout.models, layout.width, 0.1), weights)
    return lasso


def test_the_penalty_at_values_worked_out_by_hand():
    # Z = ln 1100 = 7.0031 at d = 2, and ln 1100 + ln ln 20 = 8.1003 at d = 20.
    assert theorem_penalty(100, 0.01, 55, 2, 0.1) == pytest.approx(0.017164, rel=1e-4)
    assert theorem_penalty(4, 1.0, 55, 20, 0.1) == pytest.approx(10.7114, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [((0, 1, 1, 1, 0.1), "rounds"), ((1, 0, 1, 1, 0.1), "noise"), ((1, 1, 1, 1, 1), "delta")],
)
def test_the_penalty_refuses_bad_values(arguments, name):
    with pytest.raises(ValueError, match=name):
        theorem_penalty(*arguments)


@pytest.mark.parametrize(("models", "dim", "shared"), [(4, 2, 0.0), (4, 2, 2.0), (5, 1, 1.0)])
def test_bound_and_estimate_bracket_kappa(models, dim, shared):
    features = normal(25, models, dim) + shared * normal(25, 1, dim, seed=1)
    kappa, exact = restricted_eigenvalue(features), kappa_by_many_searches(features)
    assert 0.85 * exact <= kappa.bound <= exact * 1.001
    assert exact * 0.999 <= kappa.estimate <= 1.1 * exact


def test_kappa_of_orthogonal_columns_is_the_shortest_of_them():
    basis = torch.linalg.qr(normal(3, 30, 6)).Q * math.sqrt(30)
    features = (basis * torch.tensor([3, 2, 0.5, 4, 1, 1])).unflatten(2, (3, 2))
    for kappa in restricted_eigenvalue(features):
        torch.testing.assert_close(kappa, torch.full((3,), 0.5, dtype=torch.float64))
    for kappa in restricted_eigenvalue(features[0, :, :1]):
        assert kappa.item() == pytest.approx(2)


def test_only_the_estimate_sees_the_cone_with_more_columns_than_rows():
    kappa = restricted_eigenvalue(normal(99, 100, 1))
    assert kappa.bound == 0 < kappa.estimate < 0.7


@pytest.mark.parametrize("factor", [0.0, 1.0], ids=["zeros", "duplicate"])
def test_kappa_is_zero_with_a_map_that_adds_nothing(factor):
    features = normal(40, 4, 2)
    features[:, 3] = factor * features[:, 1]
    assert restricted_eigenvalue(features) == (0, 0)
    assert restricted_eigenvalue(0 * features) == (0, 0)


def test_the_radius_covers_theta_at_all_rounds_of_an_adaptive_design():
    runs, models, dim, delta = 200, 4, 2, 0.1
    layout = Layout.side_by_side("abcd", [dim] * models)
    lasso, run = OnlineGroupLasso(layout, runs, dtype=torch.float64), torch.arange(runs)
    theta = torch.zeros(runs, models, dim, dtype=torch.float64)
    theta[run, run % models] = torch.nn.functional.normalize(normal(runs, dim))
    theta, covered = theta.flatten(1), torch.ones(runs, dtype=torch.bool)
    for t in range(1, 301):
        arms = torch.nn.functional.normalize(normal(runs, 2, models, dim, seed=t), dim=3).flatten(2)
        played = arms[run, lasso.predict(arms).argmax(1)]
        lasso.append(played, (played * theta).sum(1) + NOISE * normal(runs, seed=1000 + t))
        lasso.refit(theorem_penalty(t, NOISE, models, dim, delta))
        if t % 10 == 0:
            figures, error = (
                confidence_figures(lasso, NOISE, delta),
                (lasso.coef - theta).norm(dim=1),
            )
            covered &= error <= figures["radius_bound"]
    assert covered.double().mean() >= 1 - delta
    assert (figures["radius_estimate"] <= figures["radius_bound"]).all()
    assert (figures["radius_bound"] < 2).all()  # it rules out −θ
    assert (figures["radius_bound"] < 30 * error).all()


def test_figures_are_those_of_the_last_fit_and_of_the_unpadded_maps():
    lasso = fitted(widths=(2, 1, 2))
    before = confidence_figures(lasso, NOISE)
    columns = lasso.history.columns[..., :5]
    least = torch.linalg.svdvals(columns)[:, -1] / math.sqrt(60)
    assert (least <= before["kappa_bound"] * 1.0001).all()
    assert (before["kappa_estimate"] < 1.2 * least).all()
    radius = 4 * math.sqrt(10) * theorem_penalty(60, NOISE, 3, 2, 0.1) / before["kappa_bound"] ** 2
    torch.testing.assert_close(before["radius_bound"], radius, rtol=1e-3, atol=0)
    lasso.append(normal(2, 6), normal(2))
    torch.testing.assert_close(confidence_figures(lasso, NOISE), before)


@pytest.mark.parametrize(
    "change",
    [{"scale": 0.5}, {"length": 1.5}, {"weights": torch.tensor([1.0, 2, 1])}],
    ids=["small penalty", "long features", "weights"],
)
def test_no_bound_is_claimed_outside_the_theorem(change):
    figures = confidence_figures(fitted(**change), NOISE)
    assert figures["radius_bound"].isinf().all()
    assert figures["radius_estimate"].isfinite().all()


def test_radii_are_infinite_with_shared_columns_or_too_few_rows():
    layout = legendre_subsets(40, 3)
    shared = OnlineGroupLasso(layout, 2)
    shared.append(torch.ones(2, layout.columns), torch.ones(2))
    shared.refit(10.0)
    for lasso in shared, fitted(rounds=2), OnlineGroupLasso(Layout.side_by_side("a", [2]), 2):
        figures = confidence_figures(lasso, NOISE)
        assert figures["kappa_bound"].tolist() == [0, 0]
        assert figures["radius_bound"].tolist() == [math.inf] * 2
    assert confidence_figures(shared, NOISE)["radius_estimate"].isinf().all()


@pytest.mark.parametrize("form", [{"arms": 2}, {"loss": "logistic"}, {"widths": (200, 200)}])
def test_there_are_no_figures_for_other_forms(form):
    assert confidence_figures(fitted(rounds=5, **form), NOISE) == {}

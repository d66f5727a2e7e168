import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.estimators.lasso import reference
from tests.estimators.lasso.reference import largest_penalty, normal, objective, problem, violation
from torchbandits.estimators import group_lasso
from torchbandits.estimators.lasso import ConvergenceWarning

pytestmark = pytest.mark.filterwarnings("error")

# (n, models, dim), and α_max/α: each leads to another of the solvers.
CASES = {
    "few columns": ((40, 7, 3), 20),
    "few rows": ((12, 90, 3), 30),
    "small support": ((150, 60, 4), 4),
    "large support": ((130, 120, 3), 40),
    "tall": ((220, 30, 4), 200),
    "wide groups": ((260, 3, 70), 20),
}
every_solver = pytest.mark.parametrize("case", CASES)
every_loss = pytest.mark.parametrize("loss", ["squared", "logistic"])


def posed(case, loss="squared", **options):
    shape, divisor = CASES[case]
    features, targets = problem(*shape, loss=loss, **options)
    return features, targets, largest_penalty(features, targets, loss) / divisor


@every_solver
@every_loss
def test_agrees_with_proximal_gradient_descent(case, loss):
    features, targets, penalty = posed(case, loss)
    fit = group_lasso(features, targets, penalty, tol=1e-10, loss=loss)
    expected = reference.solve(features, targets, penalty, loss)
    np.testing.assert_allclose(fit.coef, expected, atol=2e-4)
    assert (fit.norms > 0).tolist() == expected.any(1).tolist()


@every_solver
@every_loss
@pytest.mark.parametrize("tol", [1e-2, 1e-5])
def test_the_gap_bounds_the_excess_objective(case, loss, tol):
    features, targets, penalty = posed(case, loss, shared=1.0)
    rough, best = (group_lasso(features, targets, penalty, tol=t, loss=loss) for t in (tol, 1e-10))
    value, least, at_zero = (
        objective(features, targets, coef, penalty, loss)
        for coef in (rough.coef, best.coef, 0 * best.coef)
    )
    assert (value - least) / at_zero - 1e-12 <= rough.gap <= tol


@every_solver
@every_loss
def test_optimality_with_correlated_maps_of_unequal_scale_and_weight(case, loss):
    features, targets, penalty = posed(case, loss, shared=3.0)
    scales, weights = normal(2, features.shape[1], seed=5).exp()
    features = features * scales.unsqueeze(1)
    fit = group_lasso(features, targets, penalty, weights=weights, tol=1e-10, loss=loss)
    assert violation(features, targets, fit.coef, penalty * weights, loss) < 1e-3


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 50), st.integers(1, 5)),
    divisor=st.floats(1.01, 1000),
    shared=st.sampled_from([0, 1, 30]),
    unit=st.sampled_from([1e-6, 1, 1e6]),
)
def test_optimality_at_any_shape_and_in_any_units(shape, divisor, shared, unit):
    features, targets = problem(*shape, shared=shared)
    features, targets = features * unit, targets / unit**2
    penalties = [largest_penalty(*run) / divisor for run in zip(features, targets, strict=True)]
    penalties = torch.tensor(penalties, dtype=torch.float64)
    fit = group_lasso(features, targets, penalties, tol=1e-10)
    for run in zip(features, targets, fit.coef, penalties, strict=True):
        assert violation(*run) < 1e-3


@every_solver
@every_loss
def test_a_batch_gives_what_its_problems_give_alone(case, loss):
    shape, _ = CASES[case]
    features, targets = problem(2, 1, *shape, loss=loss)
    penalties = posed(case, loss)[2] * torch.tensor([[1.0], [3.0]], dtype=torch.float64)
    weights = 1 + normal(2, 1, shape[1]).abs()
    options = {"tol": 1e-10, "loss": loss}
    fit = group_lasso(features, targets, penalties, weights=weights, **options)
    assert fit.coef.shape == (2, 1, *shape[1:])
    assert fit.gap.shape == (2, 1)
    for run in (0, 0), (1, 0):
        data = features[run], targets[run], penalties[run]
        alone = group_lasso(*data, weights=weights[run], **options)
        torch.testing.assert_close(fit.coef[run], alone.coef, atol=1e-4, rtol=0)


def test_problems_that_finish_early_keep_their_place_in_the_batch():
    features, targets = problem(40, 15, 20, 3, shared=2.0)
    penalties = torch.logspace(-3, 3, 40, dtype=torch.float64)[normal(40).argsort()]
    fit = group_lasso(features, targets, penalties, tol=1e-10)
    for run in zip(features, targets, fit.coef, penalties, strict=True):
        assert violation(*run) < 1e-3


@every_solver
@every_loss
def test_a_warm_start_needs_few_steps_and_a_bad_one_does_no_harm(case, loss):
    features, targets, penalty = posed(case, loss)
    best = group_lasso(features, targets, penalty, tol=1e-10, loss=loss)
    kept = best.coef.clone()
    again = group_lasso(features, targets, penalty, start=best, max_steps=1, loss=loss)
    assert again.gap <= 1e-6
    assert best.coef.equal(kept)
    start = 3 * normal(*best.coef.shape, seed=9)
    astray = group_lasso(features, targets, penalty, start=start, tol=1e-10, loss=loss)
    torch.testing.assert_close(astray.coef, best.coef, atol=2e-4, rtol=0)


@every_solver
@every_loss
def test_stopping_short_warns_and_reports_the_gap(case, loss):
    features, targets, penalty = posed(case, loss, shared=2.0)
    with pytest.warns(ConvergenceWarning, match="1 of 1 problems") as caught:
        fit = group_lasso(features, targets, penalty / 10, max_steps=1, loss=loss)
    assert caught[0].filename == __file__
    assert fit.gap > 1e-6
    assert fit.coef.isfinite().all()


@every_solver
@every_loss
def test_the_solution_is_zero_from_the_largest_penalty_on(case, loss):
    features, targets, _ = posed(case, loss)
    largest = largest_penalty(features, targets, loss)
    below = group_lasso(features, targets, 0.9 * largest, loss=loss)
    assert below.coef.any()
    for start in None, below:
        assert not group_lasso(
            features, targets, 1.001 * largest, start=start, loss=loss
        ).coef.any()


@every_solver
@every_loss
@pytest.mark.parametrize("factor", [1, 1000])
def test_a_weight_of_zero_leaves_its_group_unpenalised(case, loss, factor):
    features, targets, penalty = posed(case, loss)
    weights = torch.ones(features.shape[1], dtype=torch.float64).index_fill(0, torch.tensor(2), 0)
    fit = group_lasso(features, targets, factor * penalty, weights=weights, tol=1e-8, loss=loss)
    assert fit.norms[2] > 0
    assert np.abs(reference.pull(features, targets, fit.coef, loss)[2]).max() < 1e-4
    assert violation(features, targets, fit.coef, factor * penalty * weights, loss) < 1e-2


def test_weights_of_zero_give_least_squares():
    features, targets = problem(30, 4, 3)
    fit = group_lasso(features, targets, 1.0, weights=torch.zeros(4))
    expected = np.linalg.lstsq(features.flatten(1), targets, rcond=None)[0]
    np.testing.assert_allclose(fit.coef.flatten(), expected, atol=1e-6)


@every_solver
@every_loss
def test_duplicate_maps_share_the_work_and_maps_of_zeros_get_none(case, loss):
    features, targets, penalty = posed(case, loss)
    plain = group_lasso(features, targets, penalty, tol=1e-10, loss=loss)
    more = torch.cat([features, features[:, :1], 0 * features[:, :2]], dim=1)
    weights = torch.ones(more.shape[1]).index_fill(0, torch.tensor(-1), 0)
    coef = group_lasso(more, targets, penalty, weights=weights, tol=1e-10, loss=loss).coef
    assert not coef[-2:].any()
    coef[0] += coef[-3]
    torch.testing.assert_close(coef[:-3], plain.coef, atol=2e-4, rtol=0)


@every_solver
def test_all_zeros_in_give_all_zeros_out(case):
    features, targets, penalty = posed(case)
    start = group_lasso(features, targets, penalty)
    for data in (0 * features, targets), (features, 0 * targets):
        for fit in group_lasso(*data, penalty), group_lasso(*data, penalty, start=start):
            assert not fit.coef.any()
            assert fit.gap < 1e-20


def test_separable_labels_and_soft_labels():
    features, _ = problem(30, 5, 2)
    for targets in (features[:, 0, 0] > 0).double(), features[:, 1, 1].sigmoid(), torch.ones(30):
        fit = group_lasso(features, targets, 1e-4, tol=1e-10, loss="logistic")
        assert violation(features, targets, fit.coef, 1e-4, "logistic") < 1e-3


@every_solver
@every_loss
def test_float32_meets_the_default_tolerance_and_carries_no_gradient(case, loss):
    features, targets, penalty = posed(case, loss, shared=1.0)
    fit = group_lasso(features.float().requires_grad_(), targets.float(), penalty, loss=loss)
    assert (fit.coef.dtype, fit.coef.requires_grad) == (torch.float32, False)
    assert not fit.coef.is_inference()
    best = group_lasso(features, targets, penalty, tol=1e-10, loss=loss)
    value, least = (objective(features, targets, f.coef, penalty, loss) for f in (fit, best))
    assert value - least <= 1e-6 * objective(features, targets, 0 * best.coef, penalty, loss)


@every_solver
@every_loss
def test_every_tensor_is_made_on_the_device_of_the_data(case, loss):
    features, targets, penalty = posed(case, loss)
    expected = group_lasso(features, targets, penalty, loss=loss)
    with torch.device("meta"):
        fit = group_lasso(features, targets, penalty, loss=loss)
    torch.testing.assert_close(fit.coef, expected.coef)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_solver
@every_loss
def test_cuda_agrees_with_the_cpu(case, loss):
    features, targets, penalty = posed(case, loss)
    expected = group_lasso(features, targets, penalty, tol=1e-10, loss=loss)
    fit = group_lasso(features.cuda(), targets.cuda(), penalty, tol=1e-10, loss=loss)
    assert fit.coef.is_cuda
    torch.testing.assert_close(fit.coef.cpu(), expected.coef, atol=2e-4, rtol=0)


@every_solver
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_features_that_are_not_finite_are_refused(case, value):
    features, targets, penalty = posed(case)
    start = group_lasso(features, targets, penalty)
    features[3, -1, 0] = value
    for options in {}, {"start": start}, {"loss": "logistic"}:
        with pytest.raises(ValueError, match="features holds NaN or infinity"):
            group_lasso(features, targets.sigmoid(), penalty, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": np.ones((5, 4, 3))}, "features must be a tensor"),
        ({"features": torch.ones(5, 12)}, r"\[..., n, models, dim\]"),
        ({"features": torch.ones(5, 0, 3)}, "not empty"),
        ({"features": torch.ones(5, 4, 3, dtype=torch.long)}, "float32 or float64"),
        ({"targets": [1.0] * 5}, "targets must be a tensor"),
        ({"targets": torch.ones(5, 1)}, r"targets has shape \[5, 1\], not \[5\]"),
        ({"targets": torch.full((5,), torch.nan)}, "targets holds NaN"),
        ({"targets": -torch.ones(5), "loss": "logistic"}, "from 0 to 1"),
        ({"penalty": 0}, "penalty must be a finite number above 0"),
        ({"penalty": "0.1"}, "penalty must be"),
        ({"penalty": torch.tensor(-1.0)}, "penalty must be"),
        ({"penalty": torch.ones(2)}, r"penalty has shape \[2\]"),
        ({"weights": torch.ones(3)}, r"weights has shape \[3\]"),
        ({"weights": -torch.ones(4)}, "weights must be"),
        ({"weights": torch.full((4,), torch.nan)}, "weights must be"),
        ({"start": torch.ones(3, 4)}, r"start has shape \[3, 4\], not \[4, 3\]"),
        ({"start": torch.full((4, 3), torch.inf)}, "start holds NaN"),
        ({"start": np.ones((4, 3))}, "start must be"),
        ({"loss": "hinge"}, "loss must be one of squared, logistic"),
        ({"tol": 0}, "tol must be"),
        ({"max_steps": 0}, "max_steps must be"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {"features": torch.ones(5, 4, 3), "targets": torch.ones(5), "penalty": 0.1}
    with pytest.raises(ValueError, match=message):
        group_lasso(**good | change)

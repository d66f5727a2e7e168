import io

import numpy as np
import pytest
import torch

from tests.estimators.lasso import reference
from tests.estimators.lasso.reference import normal
from torchbandits.estimators import OnlineGroupLasso
from torchbandits.estimators.lasso import ConvergenceWarning, confidence_figures
from torchbandits.estimators.lasso.newton import GramSystem, minimise
from torchbandits.estimators.lasso.task import Goal, Groups
from torchbandits.features.maps.bases import LegendreMap, legendre_subsets
from torchbandits.problem import Layout

pytestmark = pytest.mark.filterwarnings("error")

RUNS, ROUNDS, PENALTY = 2, 45, 0.03


def side_by_side(*widths):
    return Layout.side_by_side([str(j) for j in range(len(widths))], widths)


def sliding_windows(columns, width):
    index = torch.arange(columns).unfold(0, width, 2)
    return Layout(tuple(map(str, range(len(index)))), index, columns)


FORMS = {  # a layout, and the number of arms
    "shared columns": (legendre_subsets(5, 3), None),
    "many shared columns": (sliding_windows(120, 4), None),
    "unequal widths": (side_by_side(3, 1, 5, 2), None),
    "many unequal widths": (side_by_side(*[3, 1, 5, 2] * 12), None),
    "one column": (side_by_side(1), None),
    "per arm": (side_by_side(6, 2, 30), 4),
    "per arm, shared columns": (sliding_windows(10, 4), 3),
    "one arm, one map": (side_by_side(5), 1),
    "more arms than rows": (side_by_side(3, 3), 60),
}
every_form = pytest.mark.parametrize("form", FORMS)
every_loss = pytest.mark.parametrize("loss", ["squared", "logistic"])


def rows(form):
    """Columns, rewards of 0 or 1, and arms, each `[rounds, runs, ...]`."""
    layout, arms = FORMS[form]
    columns = normal(ROUNDS, RUNS, layout.columns)
    if (layout.index < 0).any():
        columns[..., -1] = 0
    played = (normal(ROUNDS, RUNS, seed=1).abs() * (arms or 1) / 2).long() % (arms or 1)
    sign = 1 - 2 * (played % 2)
    return columns, (sign * columns[..., 0] + normal(ROUNDS, RUNS, seed=2) > 0).double(), played


def empty(form, loss="squared", dtype=torch.float64, tol=1e-10, **options):
    layout, arms = FORMS[form]
    return OnlineGroupLasso(layout, RUNS, arms, loss, tol, dtype=dtype, device="cpu", **options)


def play(lasso, data, rounds=slice(None), weights=None):
    for columns, reward, arm in list(zip(*data, strict=True))[rounds]:
        lasso.append(columns.to(lasso.coef), reward.to(lasso.coef), arm.to(lasso.coef.device))
        if lasso.rounds in (1, 2, 7, 20, 21, ROUNDS):
            lasso.refit(PENALTY, weights)
    return lasso


def written_out(form, columns, played):
    """One run's features with nothing shared and a block for each arm, `[n, models, dim]`."""
    layout, arms = FORMS[form]
    blocks = torch.nn.functional.one_hot(played, arms or 1)
    return (columns[:, layout.index].unsqueeze(2) * blocks[:, None, :, None]).flatten(2)


@every_form
@every_loss
def test_agrees_with_the_problem_written_out(form, loss):
    columns, rewards, played = data = rows(form)
    weights = 0.5 + normal(RUNS, FORMS[form][0].models).abs()
    lasso = play(empty(form, loss), data, weights=weights)
    for run in range(RUNS):
        features = written_out(form, columns[:, run], played[:, run])
        coef = reference.solve(features, rewards[:, run], PENALTY * weights[run], loss)
        np.testing.assert_allclose(lasso.norms[run], np.linalg.norm(coef, axis=1), atol=1e-3)
        predicted = [
            lasso.predict(row[:, None])[run, arm[run]]
            for row, arm in zip(columns, played, strict=True)
        ]
        errors = reference.residual(features.numpy(), rewards[:, run].numpy(), coef, loss)
        np.testing.assert_allclose(rewards[:, run] - torch.stack(predicted), errors, atol=1e-4)
        torch.testing.assert_close(lasso.mean_squares()[run], features.square().sum(2).mean(0))


@every_form
@every_loss
def test_saving_and_loading_changes_no_bit(form, loss):
    data, file = rows(form), io.BytesIO()
    first = play(empty(form, loss, torch.float32, 1e-4), data, slice(25))
    torch.save(first.state_dict(), file)
    second = empty(form, loss, torch.float32, 1e-4)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    states = [play(lasso, data, slice(25, None)).state_dict() for lasso in (first, second)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert second.coef.any()


@every_form
def test_a_change_of_dtype_in_mid_run(form):
    data = rows(form)
    lasso = play(play(empty(form, tol=1e-6), data, slice(25)).float(), data, slice(25, None))
    assert lasso.coef.dtype == lasso.history.columns.dtype == torch.float32
    torch.testing.assert_close(lasso.coef.double(), play(empty(form), data).coef, atol=5e-3, rtol=0)


@every_form
@every_loss
def test_every_tensor_is_made_on_the_device_of_the_module(form, loss):
    data, weights = rows(form), torch.arange(float(FORMS[form][0].models), device="cpu").sign()
    weights = weights if FORMS[form][1] is None else None
    with torch.device("meta"):
        lasso = play(empty(form, loss, tol=1e-6), data, weights=weights)
        figures = confidence_figures(lasso, noise=0.5)
    assert lasso.coef.any()
    assert all(value.is_cpu for value in [*lasso.state_dict().values(), *figures.values()])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_form
@every_loss
def test_a_run_moved_to_cuda_agrees_with_the_cpu(form, loss):
    data = rows(form)
    moved = play(play(empty(form, loss), data, slice(10)).cuda(), data, slice(10, None))
    expected = play(empty(form, loss), data).coef
    torch.testing.assert_close(moved.coef.cpu(), expected, atol=1e-3, rtol=0)


@every_form
def test_no_rows_and_no_rewards_predict_zero(form):
    lasso, (columns, rewards, played) = empty(form), rows(form)
    lasso.refit(PENALTY)
    assert not lasso.predict(columns[0, :, None]).any()
    assert not play(lasso, (columns, 0 * rewards, played)).coef.any()


@every_form
def test_a_map_that_has_been_all_zeros_may_have_a_weight_of_zero(form):
    lasso, (columns, rewards, played) = empty(form), rows(form)
    columns[..., lasso.layout.index[-1]] = 0
    play(lasso, (columns, rewards, played)).refit(PENALTY, lasso.mean_squares().sqrt())
    assert not lasso.norms[:, -1].any()
    assert lasso.coef.isfinite().all()


def test_newton_steps_need_float64_for_the_default_tolerance():
    layout, points = legendre_subsets(6, 2), normal(8, 12, 1).tanh() / 50 + 0.5
    x = LegendreMap(range(7))(points.flatten(0, 1)).view(8, 12, 7)  # a bandit repeats its arms
    joined = torch.cat([x, x[..., 2:3] - x[..., 5:6] + 0.01 * normal(8, 12, 1, seed=1)], -1)
    met = []
    for moments in joined.mT @ joined, (joined.mT @ joined).float():
        groups = Groups.of(layout.index, 7)
        vars(groups)["membership"] = groups.membership.to(moments)
        thresholds = moments.new_full((8, layout.models), 1e-3)
        goal = Goal(thresholds, 1e-6 * moments[:, -1, -1], max_steps=60)
        end = minimise(GramSystem(moments, groups), goal, 0 * thresholds)
        met.append(bool((end.gap <= goal.tolerance).all()))
    assert met == [True, False]


@pytest.mark.parametrize("form", ["shared columns", "many shared columns", "per arm"])
def test_stopping_short_warns(form):
    with pytest.warns(ConvergenceWarning):
        lasso = play(empty(form, max_steps=1), rows(form))
    assert (lasso.gap > lasso.tol).any()


@pytest.mark.parametrize("form", ["shared columns", "many shared columns", "per arm"])
@every_loss
@pytest.mark.parametrize("field", [0, 1], ids=["columns", "reward"])
def test_nan_in_the_history_is_named_and_leaves_the_last_fit(form, loss, field):
    data = rows(form)
    data[field][22, 1] = torch.nan
    lasso = play(empty(form, loss), data, slice(25))
    before = {name: value.clone() for name, value in lasso.state_dict().items()}
    with pytest.raises(ValueError, match="holds NaN or infinity"):
        lasso.refit(PENALTY)
    torch.testing.assert_close(lasso.state_dict(), before, equal_nan=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lasso, x, y, a: lasso.append(x[:, 1:], y, a), "columns has shape"),
        (lambda lasso, x, y, a: lasso.append(x, y[:, None], a), "reward has shape"),
        (lambda lasso, x, y, a: lasso.append(x, y), "needs an arm"),
        (lambda lasso, *_: lasso.refit(-1.0), "penalty must be"),
        (lambda lasso, *_: lasso.refit(0.1, torch.ones(7)), "weights has shape"),
        (lambda lasso, *_: OnlineGroupLasso(lasso.layout, 0), "runs must be"),
        (lambda lasso, *_: OnlineGroupLasso(lasso.layout, 1, arms=0), "arms must be"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    data = rows("per arm")
    lasso = play(empty("per arm"), data, slice(7))
    before = {name: value.clone() for name, value in lasso.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        call(lasso, *(field[7] for field in data))
    torch.testing.assert_close(lasso.state_dict(), before, atol=0, rtol=0)

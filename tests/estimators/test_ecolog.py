import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import expit
from torch.nn.functional import normalize, softplus

from tests.estimators.lasso.reference import normal
from torchbandits.estimators import ECOLog
from torchbandits.estimators.ecolog.logit import secant_curvature
from torchbandits.estimators.ecolog.rules import Tally
from torchbandits.kernels import use_kernels
from torchbandits.reindexing import Reindex
from torchbandits.state import restore, stored


def clicks(logits, seed=0):
    return torch.bernoulli(logits.sigmoid(), generator=torch.Generator().manual_seed(seed))


def log_loss(logits, reward):
    return np.logaddexp(0, logits) - reward * logits


@given(st.integers(0, 99), st.sampled_from([1.0, 6.0, 30.0]), st.sampled_from([0.0, 1.0]))
def test_the_step_is_what_a_general_solver_finds(seed, bound, reward):
    model = ECOLog(3, bound, radius="none", dtype=torch.float64)
    *earlier, x = normalize(normal(6, 3, seed=seed))
    for row in earlier:
        model.update(row, float(row[0] > 0))
    start, precision = model.theta.numpy().copy(), model.belief.covariance().inverse().numpy()
    model.update(x, reward)
    x = x.numpy()
    solved = minimize(
        lambda t: (t - start) @ precision @ (t - start) / 2 + log_loss(x @ t, reward),
        start,
        jac=lambda t: precision @ (t - start) + (expit(x @ t) - reward) * x,
        tol=1e-12,
    ).x
    np.testing.assert_allclose(model.theta, solved, atol=2e-3)
    grown = precision + expit(x @ solved) * expit(-x @ solved) * np.outer(x, x)
    np.testing.assert_allclose(model.belief.covariance().inverse(), grown, atol=1e-3)


@pytest.mark.parametrize("radius", ["certified", "none"])
def test_the_estimate_approaches_the_mle(radius):
    x = normalize(normal(3000, 3))
    y = clicks(x @ torch.tensor([2.0, -1.0, 0.5]).double())
    model, distances = ECOLog(3, 3.5, radius=radius, dtype=torch.float64), []
    for count, row in enumerate(zip(x, y, strict=True), 1):
        model.learn(*row)
        if count in (60, 3000):
            seen, paid = x[:count].numpy(), y[:count].numpy()
            mle = minimize(lambda t, a, r: log_loss(a @ t, r).sum(), np.zeros(3), (seen, paid)).x
            distances.append(np.linalg.norm(model.theta.numpy() - mle))
    assert distances[1] < min(0.1, distances[0] / 3)


@given(st.floats(-40, 40), st.floats(0, 30), st.floats(0, 30))
def test_the_parabola_is_below_the_loss_in_float32(point, below, above):
    point, low, high = torch.tensor([point, point - below, point + above])
    curvature = secant_curvature(point, torch.stack([low, high])).double()
    z, point = torch.linspace(low, high, 200, dtype=torch.float64), point.double()
    gap = softplus(z, threshold=60) - softplus(point, threshold=60) - point.sigmoid() * (z - point)
    assert curvature >= 0
    assert (curvature * (z - point) ** 2 / 2 <= gap * (1 + 2e-3) + 1e-9).all()


@pytest.mark.parametrize("memory", [0, 3, 64])
def test_the_set_holds_the_exact_likelihood_set(memory):
    """The proof's invariant: a θ that the forecasts never refuted is inside the ellipsoid."""
    arms, points = normalize(normal(6, 2)), 2.5 * normal(20_000, 2, seed=1)
    model = ECOLog(2, 6.0, memory=memory, dtype=torch.float64)
    alive, excess = points.norm(dim=-1) <= 6, torch.zeros(len(points)).double()
    for step, pick in enumerate(np.random.default_rng(0).integers(6, size=300)):
        x = arms[pick]
        reward = clicks(x.sum() * 2, seed=step)
        forecast = model.update(x, reward)
        excess += softplus(points @ x) - reward * (points @ x) + forecast.log_likelihood
        alive &= excess <= math.log(1 / 0.05)
        if step % 20 == 19:
            assert alive.sum() > 20
            assert model.covers(points[alive]).all()
    assert model.covers(points).sum() < 4 * alive.sum()


def awkward_arm(kind, model, theta, step):
    if kind == "the worst error":
        error = (model.theta - theta).unsqueeze(-1)
        return normalize(torch.linalg.solve(model.belief.covariance(), error).squeeze(-1) + 1e-9)
    if kind == "the flattest arm":
        return normalize(theta)
    late = torch.tensor([1.0, -1.0, 0.0] if step > 250 else [1.0, 1.0, 1e-3]).to(theta)
    return normalize(late.expand_as(theta))


def share_covered(kind, shrink=1.0):
    theta = 5.9 * normalize(normal(200, 3)).float()
    model, held = ECOLog(3, 6.0, batch_shape=(200,)), torch.ones(200, dtype=torch.bool)
    for step in range(300):
        x = awkward_arm(kind, model, theta, step)
        model.learn(x, clicks((x * theta).sum(-1), seed=step))
        held &= model.covers(model.theta + (theta - model.theta) / shrink)
    return held.float().mean()


@pytest.mark.parametrize("kind", ["the worst error", "the flattest arm", "one arm, then another"])
def test_the_set_covers_under_awkward_arms_and_half_its_radius_does_not(kind):
    assert share_covered(kind) >= 0.95
    assert share_covered(kind, shrink=0.5) < 0.8


def test_intervals_cover_at_click_rates_near_one_percent_in_the_per_arm_form():
    rates = torch.tensor([0.005, 0.01, 0.02])
    model, x = ECOLog(1, 7.0, batch_shape=(200,), arms=3), torch.ones(200, 1)
    for step in range(1500):
        arm = torch.full((200,), step % 3)
        model.update(x, clicks(rates.logit()[arm], seed=step), arm)
    low, high = model.interval(x[:, None])
    assert ((low < rates) & (rates < high)).all(-1).float().mean() >= 0.95
    assert high.median() < 0.2


def test_a_batch_gives_what_its_members_give_alone_and_idle_ones_stay():
    x = normalize(normal(5, 3), dim=-1)[np.random.default_rng(0).integers(5, size=(40, 2, 4))]
    y, active = clicks(x.sum(-1)), normal(40, 2, 4, seed=1) > -0.5
    options = {"dim": 3, "norm_bound": 4.0, "dtype": torch.float64}
    batch, alone = ECOLog(batch_shape=(2, 4), **options), ECOLog(**options)
    for row in zip(x, y, active, strict=True):
        batch.learn(row[0], row[1], None, row[2])
        alone.learn(row[0][1, 2], row[1][1, 2], None, row[2][1, 2])
    torch.testing.assert_close(batch.theta[1, 2], alone.theta)
    torch.testing.assert_close(batch.radius()[1, 2], alone.radius())
    assert alone.rule.tally.totals[:, 0].sum() == active[:, 1, 2].sum()


def test_many_beliefs_are_rebuilt_as_torch_rebuilds_them():
    x = normalize(normal(7, 3), dim=-1)[np.random.default_rng(0).integers(7, size=(60, 19))]
    options = {"batch_shape": (19,), "prior_mean": normal(3) / 3, "dtype": torch.float64}
    fused, plain = (ECOLog(3, 4.0, memory=5, **options) for _ in range(2))
    for row in zip(x, clicks(x.sum(-1) - 1), strict=True):
        fused.learn(*row)
        with use_kernels(False):
            plain.learn(*row)
    for found, expected in zip(
        fused.interval(x[0, :, None]), plain.interval(x[0, :, None]), strict=True
    ):
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("at_once", [1, 3, 8])
def test_the_tally_sums_equal_rows_and_drops_new_ones_when_full(at_once):
    tally, rows = Tally(torch.zeros(2), slots=2, sums=1), torch.tensor([[0, 0], [1, 2], [3, 4.0]])
    picks, counts = torch.tensor([[2, 0, 1, 0, 2, 1, 2, 1], [0, 1, 1, 1, 1, 1, 1, 1]])
    for pick, count in zip(picks.split(at_once), counts.split(at_once), strict=True):
        tally.add(rows[pick], count[:, None].double())
    assert [part.tolist() for part in tally.in_use()] == [[[0, 0], [1, 2]], [[2], [3]]]


def test_samples_that_wait_for_the_tally_are_saved_and_are_taken_over():
    x = normalize(normal(4, 3), dim=-1)[np.random.default_rng(0).integers(4, size=(60, 1, 1))]
    rows = list(zip(x, clicks(x.sum(-1)), strict=True))
    first, loaded, heir = (
        ECOLog(3, 4.0, batch_shape=(1, 1), dtype=torch.float64) for _ in range(3)
    )
    with use_kernels(False):
        for row in rows[:41]:
            first.learn(*row)
        assert first.rule.queue.numel()
        restore(loaded, copy.deepcopy(stored(first)))
        heir.take_over(copy.deepcopy(first), Reindex.unchanged(1), Reindex.unchanged(1))
        for model in first, loaded, heir:
            for row in rows[41:]:
                model.learn(*row)
    torch.testing.assert_close(stored(loaded), stored(first), rtol=0, atol=0)
    torch.testing.assert_close(stored(heir), stored(first))


def test_the_papers_step_is_what_a_general_solver_finds():
    model, x = ECOLog(2, 6.0, radius="paper", dtype=torch.float64), np.array([0.6, 0.8])
    model.update(x, 1)
    solved = minimize(lambda t: 6 * t @ t / 8 + log_loss(x @ t, 1), np.zeros(2), tol=1e-12).x
    np.testing.assert_allclose(model.theta, solved, atol=1e-5)


def test_the_papers_form_learns_from_samples_that_fail_its_test():
    model = ECOLog(1, 1.0, radius="paper", dtype=torch.float64)
    start = model.belief.factor.clone()
    for step in range(200):
        model.update([8.0], float(step % 4 > 0))
    assert model.belief.factor.equal(start)
    assert model.predict(torch.tensor([[8.0]]).double()).item() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    ("x", "reward", "message"),
    [
        ([1.0, 0.0], 0.5, "0 or 1"),
        ([1.0, 0.0], math.nan, "NaN"),
        ([math.inf, 0.0], 1, "feature vector"),
        ([1.0], 1, "shape"),
    ],
)
def test_bad_input_leaves_the_state(x, reward, message):
    model = ECOLog(2, 3.0)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        model.update(x, reward)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("bound", [0, -1, math.inf])
def test_a_bad_norm_bound_is_refused(bound):
    with pytest.raises(ValueError, match="norm_bound"):
        ECOLog(2, bound)


def test_forgetting_gives_up_the_certificate():
    assert ECOLog(2, 3.0).certified
    assert not ECOLog(2, 3.0, discount=0.99).certified

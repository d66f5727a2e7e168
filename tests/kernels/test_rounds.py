"""The mixture of agents, the draw and the lasso on both paths; and whole rounds."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import softmax

from tests.estimators.lasso.reference import normal
from tests.kernels.dense import assert_near, assert_same_state
from torchbandits.environments import Legendre, Logistic, Outcome
from torchbandits.estimators import OnlineGroupLasso, Ridge
from torchbandits.evaluation import Simulation
from torchbandits.kernels import use_kernels
from torchbandits.policies.agents import Agents
from torchbandits.policies.base import draw
from torchbandits.policies.ecolog import ecolog
from torchbandits.policies.exploration import UCB, Greedy
from torchbandits.policies.logistic import ofu_ecolog
from torchbandits.policies.selection import ALEXP
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.randomness import Randomness


def dense_plays(agents, offer):
    """Each agent's distribution, `[runs, agents, arms]`, from its covariance matrix."""
    runs, columns = agents.shape[0], offer.columns.double().numpy()
    plays = np.zeros((*agents.shape, columns.shape[1]))
    for run, agent in np.ndindex(agents.shape):
        block, model = agents.locate(agent)
        estimator, x = block.estimator, columns[run % len(columns)][:, block.index[model].numpy()]
        bonus = getattr(block.exploration, "bonus", 0)
        if bonus is None:
            bonus = float(estimator.radius()[run, model])
        covariance = estimator.belief.covariance()[run, model].double().numpy()
        scores = x @ estimator.theta[run, model].numpy() + bonus * np.sqrt(
            np.sum(x @ covariance * x, 1)
        )
        if offer.available is not None:
            scores[~offer.available.expand(runs, -1)[run].numpy()] = -np.inf
        plays[run, agent] = scores >= scores.max() - 1e-12
    return plays / plays.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("runs", "widths", "arms", "options"),
    [
        (1, [1], 1, {}),
        (3, [2, 3, 2, 7, 2, 2], 37, {"exploration": UCB(1.5)}),
        (2, [4, 1, 12], 16, {"exploration": Greedy()}),
        (2, [2, 6], 21, {"estimator": partial(ecolog, norm_bound=6.0), "exploration": UCB()}),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_mixtures_share_ties_and_skip_masked_arms(runs, widths, arms, options, masked, dtype, path):
    # Torch may round equal arms differently by their place, so its ties have the next test.
    period = 7 if path == "kernels" else arms
    layout = Layout.side_by_side([str(model) for model in range(len(widths))], widths)
    agents = Agents(Problem(runs, arms, layout, reward="binary", dtype=dtype), **options)
    distinct = normal(runs if masked else 1, period, layout.columns).to(dtype)
    available = normal(runs, arms, seed=1) > 0
    available[:, -1] = True
    offer = Offer(
        distinct[:, torch.arange(arms) % period], layout.index, available if masked else None
    )
    for turn in range(5):
        agents.learn(
            offer, (torch.arange(runs) + turn) % arms, torch.full((runs,), turn % 2.0, dtype=dtype)
        )
    plays = dense_plays(agents, offer)
    assert arms <= period or ((plays > 0).sum(-1) > 1).any()

    weights = normal(*agents.shape, seed=2).clamp_min(0).to(dtype)
    weights[:, 0] = 1
    assert_near(agents.mix(offer, weights), np.einsum("rm,rmk->rk", weights, plays), dtype)

    gains, estimates = 40 * normal(*agents.shape, seed=3), normal(runs, arms, seed=4).to(dtype)
    expected = gains.numpy() + np.einsum("rk,rmk->rm", estimates, plays)
    for rate, paid in ((0.02, estimates), (50.0, None)):
        mixed = agents.mix_by_gains(offer, gains, rate, paid)
        assert_near(gains, expected, dtype)
        assert_near(mixed, np.einsum("rm,rmk->rk", softmax(rate * expected, 1), plays), dtype)


@pytest.mark.parametrize("width", [2, 5])
def test_arms_of_equal_score_share_equally(width, dtype, path):
    layout = Layout.side_by_side(["map"], [width])
    agents = Agents(
        Problem(2, 20, layout, dtype=dtype),
        lambda problem: Ridge(width, 4.0, batch_shape=(2, 1), dtype=dtype),
        UCB(1.0),
    )
    columns, available = torch.ones(1, 20, width, dtype=dtype), torch.ones(2, 20, dtype=torch.bool)
    columns[0, [0, 7, 15, 19], [0, 1, 1, 0]] = torch.tensor([2, -2, 2, -2], dtype=dtype)
    available[1, [0, 15]] = False
    mixed = agents.mix(Offer(columns, layout.index, available), torch.ones(2, 1, dtype=dtype))
    assert mixed[:, [0, 7, 15, 19]].tolist() == [[0.25] * 4, [0, 0.5, 0, 0.5]]
    assert mixed.sum(-1).tolist() == [1, 1]


@pytest.mark.parametrize("choices", [1, 16, 45])
def test_both_paths_draw_the_same_arms(choices, dtype):
    chances = normal(3000, choices).clamp_min(0).to(dtype)
    chances[:, choices // 2] += 1e-3
    drawn = draw(chances, Randomness(0, "arms"))
    with use_kernels(False):
        assert drawn.equal(draw(chances, Randomness(0, "arms")))
    assert (chances.gather(1, drawn[:, None]) > 0).all()


@pytest.mark.parametrize(
    "index",
    [[[0]], [[0, 1], [2, 3], [4, 5]], [[a, b] for a in range(7) for b in range(a)]],
    ids=len,
)
@pytest.mark.parametrize("unpenalised", [False, True])
def test_refits_meet_the_optimality_conditions(index, unpenalised, path):
    index = torch.tensor(index)
    layout = Layout(tuple(map(str, range(len(index)))), index, int(index.max()) + 1)
    x = normal(3, 12, layout.columns) + normal(3, 12, 1, seed=1)
    y = x[..., -1] - x[..., 0] / 2 + 0.2 * normal(3, 12, seed=2)
    weights = 1 + normal(3, len(index), seed=3).abs()
    weights[:, 0] *= not unpenalised
    lasso = OnlineGroupLasso(layout, 3, tol=1e-12, dtype=torch.float64)
    for rows in range(1, 13):
        lasso.append(x[:, rows - 1], y[:, rows - 1])
        if rows % 3:
            continue
        lasso.refit(0.05, weights)
        residual = y[:, :rows] - (x[:, :rows] @ lasso.coef[..., None])[..., 0]
        pulls = (residual[:, None] @ x[:, :rows])[:, 0, index] / rows
        lengths, limits = pulls.norm(dim=-1), 0.05 * weights
        assert (lengths <= limits + 1e-5).all()
        assert_near(lengths[lasso.norms > 1e-4], limits[lasso.norms > 1e-4], torch.float32)
        if not unpenalised:  # each group's θ points along its pull
            parts = (pulls * (lasso.norms / limits)[..., None]).flatten(1)
            summed = torch.zeros_like(lasso.coef).index_add_(1, index.flatten(), parts)
            assert_near(lasso.coef, summed, torch.float32)


GAMES = {
    "alexp": (ALEXP, partial(Legendre, degree=6, grid=40, runs=5)),
    "ofu_ecolog": (ofu_ecolog, partial(Logistic, dim=5, runs=37)),
}


def game(name, **options):
    policy, make = GAMES[name]
    environment = make(**options)
    return Simulation(policy(environment.problem), environment)


@pytest.mark.parametrize("name", GAMES)
def test_resuming_is_bit_for_bit_with_any_number_of_threads(name, threads):
    unbroken, state = game(name), game(name).state_dict()
    unbroken.play(24)
    for count in (2, 1, 3):
        threads(count)
        resumed = game(name)
        resumed.load_state_dict(state)
        resumed.play(8)
        state = copy.deepcopy(resumed.state_dict())
    assert_same_state(resumed, unbroken)


def test_both_paths_play_the_same_logistic_rounds():
    regret = game("ofu_ecolog", dtype=torch.float64).play(40)
    with use_kernels(False):
        assert_near(regret, game("ofu_ecolog", dtype=torch.float64).play(40), torch.float64)


@pytest.mark.parametrize("fault", ["reward holds NaN", "offer holds NaN", "no available arm"])
def test_a_faulty_environment_is_refused_and_the_policy_stays(fault, path, monkeypatch):
    playing = game("alexp")
    playing.play(3)
    environment, offer = playing.environment, playing.environment.offer()
    playing.policy.distribution(offer)
    before = copy.deepcopy(playing.policy)
    if "reward" in fault:
        monkeypatch.setattr(environment, "pay", lambda arm: Outcome(arm / 0, arm * 0.0))
    elif "NaN" in fault:
        monkeypatch.setattr(
            environment, "offer", lambda: Offer(offer.columns * math.inf, offer.index)
        )
    else:
        mask = torch.arange(5)[:, None].expand(5, 40) > 0
        monkeypatch.setattr(environment, "offer", lambda: Offer(offer.columns, offer.index, mask))
    with pytest.raises(ValueError, match=fault):
        playing.play(1)
    assert_same_state(playing.policy, before)

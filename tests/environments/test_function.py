from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn

from torchbandits.environments import Function
from torchbandits.environments.reward_functions import NAMES
from torchbandits.evaluation import Simulation
from torchbandits.features import linear_maps, pair_maps
from torchbandits.policies import Greedy, SingleAgent, Thompson, Uniform, ridge
from torchbandits.policies.selection import EqualWeights

JOINED = {"joined": nn.Identity()}
RAW = {"centre_outputs": False, "intercept": False}


def bowl(context, action):
    """Its maximum is 0, at half the context."""
    return -(action - context / 2).square().sum(-1)


@pytest.mark.parametrize("name", NAMES)
def test_a_built_in_function_has_unit_variance_and_differs_by_run(name):
    environment = Function(name, 2, 3, features=JOINED, runs=4)
    points = 2 * torch.rand(5_000, 5, generator=torch.Generator().manual_seed(0)) - 1
    values = environment.function(points.expand(4, -1, -1))
    torch.testing.assert_close(values.std(1), torch.ones(4), atol=0.08, rtol=0)
    assert not torch.allclose(values[0], values[1], atol=0.1)
    if name != "network":
        projection = points @ environment.function.direction[0, :, 0]
        formula = {
            "linear": projection,
            "quadratic": projection**2,
            "cosine": (3 * projection).cos(),
        }
        assert np.corrcoef(formula[name], values[0])[0, 1] > 0.99999


def test_rewards_and_regret_follow_the_function_on_the_pairs_that_the_maps_saw():
    environment = Function(bowl, 2, 2, 5, noise=0.5, features=JOINED, preparation=RAW, runs=2_000)
    pairs, arm = environment.offer().columns, torch.arange(2_000) % 5
    means = bowl(pairs[..., :2], pairs[..., 2:])
    reward, regret = environment.pay(arm)
    played = means[torch.arange(2_000), arm]
    torch.testing.assert_close(regret, means.amax(-1) - played)
    assert (reward - played).std() == pytest.approx(0.5, rel=0.06)
    assert not (environment.offer().columns == pairs).any()


def test_rounds_that_are_evaluated_ahead_are_those_of_each_round_even_after_a_resume():
    make = partial(Function, bowl, 2, 2, 100, features=JOINED, preparation=RAW, runs=3)
    environment, arm = make(), torch.tensor([0, 1, 99])
    for played in range(50):
        if played == 4:
            state, environment = environment.state_dict(), make()
            environment.load_state_dict(state)
        context, actions = environment.context()[:, None], environment.actions()
        assert environment.offer().columns.equal(
            torch.cat([context.expand_as(actions), actions], -1)
        )
        means = bowl(context, actions)
        regret = environment.pay(arm).regret
        torch.testing.assert_close(regret, means.amax(-1) - means[range(3), arm])


def test_clicks_take_the_value_as_a_logit():
    environment = Function(
        lambda c, a: 0 * a - 1, 0, 1, reward="bernoulli", features=JOINED, runs=4_000
    )
    reward, _ = environment.pay(torch.zeros(4_000, dtype=torch.long))
    assert environment.problem.reward == "binary"
    assert reward.mean() == pytest.approx(1 / (1 + np.e), abs=0.025)


def test_without_redraw_the_actions_stay():
    environment = Function(redraw=False, features=JOINED)
    actions, context = environment.actions(), environment.context()
    environment.pay(torch.tensor([0]))
    assert environment.actions().equal(actions)
    assert not environment.context().equal(context)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda c, a: c * a, r"<lambda> returned shape \[1024, 4\] for 1024 pairs"),
        (lambda c, a: (c * a).sum(), r"returned shape \[\]"),
        (lambda c, a: None, "returned None"),
        (lambda c, a: a[:, 0].log(), "NaN or infinity"),
        (nn.Bilinear(3, 4, 1), r"Bilinear failed on contexts \[1024, 4\]"),
        (nn.Linear(8, 1), "Linear failed on"),
        ("cubic", "must be one of linear, quadratic"),
    ],
)
def test_a_bad_reward_function_is_named_before_the_first_round(function, message):
    with pytest.raises(ValueError, match=message):
        Function(function, features=JOINED)


def test_a_reward_module_stays_in_eval_mode():
    class Noisy(nn.Module):
        def forward(self, context, action):
            return nn.functional.dropout(action[:, 0], 0.5, self.training)

    environment = Function(Noisy(), features=JOINED).train()
    assert environment.function(torch.ones(1, 50, 8)).eq(1).all()


@pytest.mark.parametrize("name", ["cosine", "network"])
def test_the_optimum_over_the_box_is_the_one_that_scipy_finds(name):
    environment = Function(name, 2, 2, 1, optimum="box", features=JOINED, dtype=torch.float64)
    for _ in range(2):
        context = environment.context()[0]

        def loss(action, context=context):
            pair = torch.cat([context, torch.as_tensor(action)])
            return -float(environment.function(pair[None, None]))

        starts = [(0, 0), (0.8, 0.8), (0.8, -0.8), (-0.8, 0.8), (-0.8, -0.8)]
        least = min(minimize(loss, start, bounds=[(-1, 1)] * 2).fun for start in starts)
        expected = loss(environment.actions()[0, 0]) - least
        assert float(environment.pay(torch.tensor([0])).regret) == pytest.approx(expected, abs=0.01)


def late_regret(make, **options):
    features = {"quadratic": pair_maps()["quadratic"]}
    environment = Function(bowl, 4, 4, noise=0.0, optimum="box", features=features, **options)
    game = Simulation(make(environment.problem), environment)
    for _ in range(200):
        game.policy.update(
            environment.offer(), arm := torch.tensor([0]), environment.pay(arm).reward
        )
    return float(game.play(15)) / 15


def test_climbing_a_score_beats_500_actions_against_the_same_optimum():
    def greedy(problem):
        return SingleAgent(problem, lambda p: ridge(p, prior_variance=1e3), Greedy())

    assert late_regret(greedy, actions="box") < 0.5 * late_regret(greedy, actions=500)


def test_each_agent_gets_its_own_best_action():
    maps = linear_maps() | pair_maps()
    environment = Function(bowl, 2, 2, "box", candidates=8, steps=6, features=maps, runs=2)
    policy = EqualWeights(environment.problem, exploration=Greedy())
    Simulation(policy, environment).play(10)
    environment.refine(policy.preferences)
    found = policy.preferences(environment.offer()).diagonal(dim1=1, dim2=2)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 21)] * 2).expand(2, -1, -1)
    assert (found > policy.preferences(environment._offer_of(grid)).amax(-1) - 0.01).all()


def test_thompson_sampling_plays_the_draw_that_was_climbed():
    environment = Function(actions="box", features=linear_maps(), runs=20)
    policy = SingleAgent(environment.problem, exploration=Thompson())
    environment.refine(policy.preferences)
    assert (policy.distribution(environment.offer())[:, 0] == 1).all()


def test_a_policy_without_scores_chooses_from_the_sobol_set():
    environment = Function(actions="box", features=JOINED)
    assert Simulation(Uniform(environment.problem), environment).play(2) > 0
    halves = (environment.actions() > 0).float().mean(1)
    torch.testing.assert_close(halves, torch.full((1, 4), 0.5), atol=0.02, rtol=0)

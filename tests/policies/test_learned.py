import copy
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from tests.estimators.lasso.reference import normal
from tests.policies.catalogue import ANYWHERE, ON_CLICKS
from torchbandits.environments import Environment, Function, Labelled, Outcome
from torchbandits.evaluation import Simulation
from torchbandits.features import LearnedMap, linear_maps, perceptron
from torchbandits.features.maps.learned import split_learned
from torchbandits.policies import Policy, SingleAgent, training
from torchbandits.policies.learned import WithLearnedMaps
from torchbandits.policies.neural import NeuralUCB
from torchbandits.policies.selection import ALEXP, Evidence, Stacking
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.recipe import Recipe
from torchbandits.state import restore, stored

SMALL = partial(perceptron, width=24)
RECIPE = LearnedMap(network=SMALL, first_refresh=48, growth=2.0, max_steps=60)
QUICK = replace(RECIPE, first_refresh=8, max_steps=4)
POINTS = normal(600, 2).float()
CROSSED = POINTS.prod(-1) > 0
SELECTORS = pytest.mark.parametrize("make", [Evidence, ALEXP, Stacking])


def game(make, features, labels=CROSSED, points=POINTS, **options):
    fixed, learned = split_learned(features)
    environment = Labelled(points, labels.long(), features=fixed, **options)
    return Simulation(WithLearnedMaps(environment.problem, learned, make=make), environment)


def beside_linear(recipe=RECIPE):
    return linear_maps() | {"net": recipe}


class Pairs(Environment):
    """Five arms a round, each a pair of numbers that pays 100 plus their product."""

    counters = ("round",)

    def __init__(self, runs=1):
        super().__init__()
        self.problem = Problem(runs, 5, Layout.side_by_side(["linear"], [2]), horizon=400)
        self.arms, self.round = normal(400, runs, 5, 2).float() / 2**0.5, 0

    def offer(self):
        return Offer(self.arms[self.round], self.problem.layout.index)

    def pay(self, arm):
        means, self.round = self.arms[self.round].prod(-1), self.round + 1
        paid = means.gather(1, arm[:, None])[:, 0]
        return Outcome(paid + 100, means.amax(-1) - paid)


@SELECTORS
def test_a_learned_map_wins_where_the_fixed_one_cannot_fit(make):
    crossed = game(make, beside_linear())
    assert crossed.play(280) < 70  # the linear map errs in half of the rounds
    assert crossed.policy.weights()[0, 1] > (0.7 if make is Stacking else 0.95)


@pytest.mark.parametrize(
    "make", [Evidence, pytest.param(ALEXP, marks=pytest.mark.slow), Stacking, SingleAgent]
)
def test_it_learns_from_pairs_whatever_the_unit_of_rewards(make):
    pairs = Pairs(runs=3)
    simulation = Simulation(WithLearnedMaps(pairs.problem, {"net": RECIPE}, make=make), pairs)
    before = simulation.play(128)
    means = pairs.arms[128:188].prod(-1)
    by_chance = (means.amax(-1) - means.mean(-1)).sum(0)
    assert ((simulation.play(60) - before) / by_chance).median() < 0.1


def test_it_costs_little_where_a_fixed_map_fits():
    def regret(features):
        fixed, learned = split_learned(features)
        environment = Function("linear", features=fixed, runs=64)
        make = partial(WithLearnedMaps, maps=learned, make=Stacking) if learned else Stacking
        return Simulation(make(environment.problem), environment).play(120).mean()

    assert regret(beside_linear()) < 1.1 * regret(linear_maps())


def test_fitting_its_history_earns_a_network_no_weight():
    wide = normal(400, 30, seed=2).float()
    noise = game(Evidence, beside_linear(), normal(400, seed=1) > 0, wide)
    noise.play(400)
    figures = noise.policy.diagnostics()
    assert figures["learned/net/training_loss"] < 0.4 < 0.7 < figures["learned/net/validation_loss"]
    assert noise.policy.weights()[0, 1] < 0.1
    assert torch.is_grad_enabled()


class Counting(Policy):
    """A user's policy, which knows nothing of learned maps."""

    def __init__(self, problem):
        super().__init__(problem)
        self.register_buffer("total", torch.zeros(problem.runs, problem.layout.columns))

    def distribution(self, offer):
        return self.uniform(offer)

    def learn(self, offer, arm, reward):
        self.total += offer.played(arm)


def test_a_policy_that_selects_nothing_learns_its_history_again():
    simulation = game(Counting, beside_linear(QUICK), runs=2)
    simulation.play(20)
    policy, environment = simulation.policy, simulation.environment
    past = Offer(environment.columns[environment.slots[:, :20]], environment.index)
    torch.testing.assert_close(policy.policy.total, policy.view(past).columns.sum(1))
    assert policy.policy.rounds == 20


def test_a_policy_that_reads_a_fixed_map_plays_as_if_there_were_no_learned_one():
    beside = game(NeuralUCB, beside_linear(QUICK), runs=2)
    environment = Labelled(POINTS, CROSSED.long(), features=linear_maps(), runs=2)
    alone = Simulation(NeuralUCB(environment.problem), environment)
    assert beside.play(20).equal(alone.play(20))
    torch.testing.assert_close(beside.policy.policy.state_dict(), alone.policy.state_dict())
    assert not beside.policy.trained_maps[0].learned


def test_only_the_agent_of_a_trained_map_learns_again_and_it_keeps_its_evidence():
    simulation = game(Evidence, beside_linear(QUICK), dtype=torch.float64)
    errors = []
    for _ in range(16):
        offer, arm = simulation.environment.agree(simulation.choose)
        reward = simulation.environment.pay(arm).reward
        policy, x = simulation.policy.policy, simulation.policy.view(offer).features[0, 1, 0]
        errors.append(reward - policy.agents.blocks[1].estimator.theta[0, 0, arm] @ x)
        simulation.policy.update(offer, arm, reward)
    assert policy.losses[0, 1] == pytest.approx(torch.cat(errors).square().sum())
    trained = simulation.policy.trained_maps[0]
    inputs, arms, rewards = trained.history.rows
    x, y = trained.features(inputs)[arms == 1], rewards[arms == 1]
    ridge = torch.linalg.solve(x.T @ x + torch.eye(26) / 10, x.T @ y)
    torch.testing.assert_close(policy.agents.blocks[1].estimator.theta[0, 0, 1], ridge)


MAIN = ("stacking", "alexp", "evidence", "ets", "thompson", "ofu_ecolog")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in MAIN else pytest.mark.slow) for n in ANYWHERE | ON_CLICKS],
)
def test_every_policy_plays_several_learned_maps_and_resumes_exactly(name):
    features = beside_linear(QUICK) | {"other": replace(QUICK, first_refresh=11, memory=12)}
    make = (ANYWHERE | ON_CLICKS)[name]
    first, second = (game(make, features, runs=2, horizon=24) for _ in range(2))
    first.play(12)
    restore(second, copy.deepcopy(stored(first)))
    second.policy = pickle.loads(pickle.dumps(second.policy))
    assert first.play(12).equal(second.play(12))
    torch.testing.assert_close(stored(first), stored(second), rtol=0, atol=0)
    assert first.policy.problem.layout.names == ("linear", "net", "other")
    assert first.policy.trained_maps[1].history.size == 14


def test_a_users_module_is_copied_with_its_weights_and_gets_the_contexts_as_they_are():
    mine = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3))
    mine[0].requires_grad_(False)
    before, points = copy.deepcopy(mine.state_dict()), POINTS * 7 + 3
    simulation = game(Evidence, {"net": replace(QUICK, network=mine)}, points=points)
    policy, environment = simulation.policy, simulation.environment
    hidden = nn.functional.normalize(mine(points[environment.order[0, :1]]))
    torch.testing.assert_close(policy.view(environment.offer()).columns[0, :, :3], hidden)
    simulation.play(8)
    trained = policy.trained_maps[0].networks.bodies[0]
    assert trained[0].weight.equal(mine[0].weight)
    assert not trained[2].weight.equal(mine[2].weight)
    torch.testing.assert_close(mine.state_dict(), before)
    assert policy.problem.layout.names == ("net",)


@pytest.mark.parametrize(
    ("saved", "width", "activation", "trainings"),
    [
        ({"width": 9, "activation": "ReLU", "first_refresh": 256}, 9, nn.ReLU, []),
        ({}, 64, nn.SiLU, [(100, 0.02)] * 2),
    ],
)
def test_the_defaults_are_the_recipes(saved, width, activation, trainings, monkeypatch):
    def schedule(optimiser, steps):
        calls.append((steps, optimiser.defaults["lr"]))
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)

    monkeypatch.setattr(training, "CosineAnnealingLR", schedule)
    environment, calls = Labelled(POINTS, CROSSED.long(), features=linear_maps()), []
    problem = replace(environment.problem, recipe=Recipe({"learned map net": saved}))
    policy = WithLearnedMaps(problem, {"net": LearnedMap()})
    Simulation(policy, environment).play(48)
    body = policy.trained_maps[0].networks.bodies[0]
    assert (body[0].out_features, type(body[1]), calls) == (width, activation, trainings)


def test_perceptrons_in_one_batch_are_trained_as_they_are_one_by_one():
    def unrecognised(inputs):
        return perceptron(inputs, 24, activation=nn.SiLU)

    recipes = QUICK, replace(QUICK, network=unrecognised)
    games = [game(Evidence, {"net": each}, runs=3, dtype=torch.float64) for each in recipes]
    torch.testing.assert_close(*(each.play(20) for each in games))
    together, singly = (each.policy.trained_maps[0].networks for each in games)
    assert (together.is_batched, singly.is_batched) == (True, False)
    torch.testing.assert_close(together.state_dict(), singly.state_dict())


def test_a_learned_map_is_a_head_on_an_encoder():
    class Product(nn.Module):
        def forward(self, x):
            return x.prod(-1, keepdim=True).sign()

    head = replace(RECIPE, inputs=Product(), network=partial(nn.Linear, out_features=4))
    simulation = game(SingleAgent, {"net": head})
    assert -simulation.play(60) + simulation.play(60) < 3


class Spoiled(nn.Linear):
    """It gives NaN in training, or always."""

    def __init__(self, inputs, always=False):
        super().__init__(inputs, 4)
        self.always = always

    def forward(self, x):
        return super().forward(x) * (torch.nan if self.training or self.always else 1)


def normalised(inputs):
    return nn.Sequential(nn.Linear(inputs, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.1))


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"learning_rate": 1e30}, "diverged"),
        ({"learning_rate": 30.0}, "diverged"),
        ({"network": Spoiled}, "NaN"),
        ({"network": partial(Spoiled, always=True)}, "NaN"),
        ({"network": normalised, "batch_size": 1}, "more than 1 value per channel"),
    ],
)
def test_a_network_that_fails_keeps_its_weights_and_spoils_nothing(options, warning):
    simulation = game(ALEXP, beside_linear(replace(QUICK, **options)), POINTS[:, 0] > 0)
    before = copy.deepcopy(simulation.policy.trained_maps[0].networks.state_dict())
    with pytest.warns(UserWarning, match=f"learned map 'net'.*{warning}"):
        assert simulation.play(60) < 15
    torch.testing.assert_close(simulation.policy.trained_maps[0].networks.state_dict(), before)


def test_one_run_that_diverges_does_not_hold_back_the_others(monkeypatch):
    def spoil_the_first(self, networks, unwanted, fit=training.Training._fit):
        fit(self, networks, unwanted)
        networks.heads[0].bias.data.fill_(torch.inf)

    monkeypatch.setattr(training.Training, "_fit", spoil_the_first)
    environment = Labelled(POINTS, CROSSED.long(), features=linear_maps(), runs=2)
    policy = WithLearnedMaps(environment.problem, {"net": QUICK})
    with pytest.warns(UserWarning, match="diverged"):
        Simulation(policy, environment).play(8)
    assert [bool(head.weight.any()) for head in policy.trained_maps[0].networks.heads] == [0, 1]


def test_batch_normalisation_and_dropout_act_only_in_training():
    simulation = game(Evidence, beside_linear(replace(RECIPE, network=normalised))).train()
    global_stream = torch.get_rng_state()
    before = simulation.play(200)
    statistics = simulation.policy.trained_maps[0].networks.bodies[0][1].running_mean.clone()
    assert simulation.play(100) - before < 15
    assert simulation.policy.trained_maps[0].networks.bodies[0][1].running_mean.equal(statistics)
    assert statistics.any()
    assert torch.get_rng_state().equal(global_stream)

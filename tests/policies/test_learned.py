import copy

import torch

from tests.estimators.lasso.reference import normal
from torchbandits.environments import Labelled
from torchbandits.evaluation import Simulation
from torchbandits.features import LearnedMap, linear_maps
from torchbandits.harness.training import train
from torchbandits.policies.learned import WithLearnedMaps

RECIPE = LearnedMap(first_refresh=64, growth=2.0, max_steps=100, epochs=100)
POINTS = normal(600, 2).float()


def game(labels):
    environment = Labelled(POINTS, labels.long(), features=linear_maps())
    return Simulation(WithLearnedMaps(environment.problem, {"net": RECIPE}, train), environment)


def test_a_learned_map_wins_where_the_fixed_one_cannot_fit_and_resumes_exactly():
    first, second = (game(POINTS.prod(-1) > 0) for _ in range(2))
    first.play(200)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert first.play(400).equal(second.play(400))
    assert first.policy.weights()[0, 1] > 0.99
    assert first.regret < 100


def test_fitting_its_history_earns_a_network_no_weight():
    noise = game(normal(600, seed=1) > 0)
    noise.play(600)
    assert noise.policy.weights()[0, 1] < 0.1
    assert torch.is_grad_enabled()

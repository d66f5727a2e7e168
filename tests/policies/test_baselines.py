"""The neural baselines against autograd and their formulas, and ED²RB."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.policies.catalogue import ENVIRONMENTS
from torchbandits import Bandit
from torchbandits.environments import Function
from torchbandits.evaluation import Simulation
from torchbandits.features import linear_maps
from torchbandits.policies import UCB, AgentKind
from torchbandits.policies.neural import EpsilonGreedy, NeuralTS, NeuralUCB, SquareCB
from torchbandits.policies.selection import ED2RB

FORMS = [("legendre", "heads"), ("table", "heads"), ("table", "disjoint")]
NAMES = {
    "neural_ucb": "disjoint",
    "neural_ts": "heads",
    "squarecb": "disjoint",
    "epsilon_greedy": "heads",
}


def game_of(make, kind="legendre", rounds=0):
    environment = ENVIRONMENTS[kind](runs=2, horizon=30, dtype=torch.float64)
    game = Simulation(make(environment.problem), environment)
    game.play(rounds)
    return game.policy, environment


def twin_of(policy, run):
    """The network of one run, as ordinary torch modules."""
    modules = []
    for layer in policy.network.layers.by_layer():
        matrix, bias = (part[run].clone() for part in layer)
        modules += [linear := nn.Linear(*matrix.shape), nn.ReLU()]
        linear.weight.data, linear.bias.data = matrix.T, bias[0]
    return nn.Sequential(*modules[:-1])


def predict(twin, policy, x, arm):
    x = x * math.sqrt(len(x))
    if policy.is_disjoint:
        x = nn.functional.pad(x, (arm * len(x), (policy.problem.arms - 1 - arm) * len(x)))
    return twin(x)[arm if policy.has_heads else 0]


def gradient(twin, policy, x, arm):
    parts = torch.autograd.grad(predict(twin, policy, x, arm), list(twin.parameters()))
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize(("kind", "encoding"), FORMS)
def test_scores_and_training_are_those_of_autograd_and_adam(kind, encoding):
    """With a memory of one round, every batch is that round."""
    options = {"width": 5, "depth": 2, "steps": 1, "memory": 1, "weight_decay": 0.1}
    make = partial(NeuralUCB, scale=0.7, penalty=2.0, encoding=encoding, **options)
    policy, environment = game_of(make, kind)
    twin, precision, arms = twin_of(policy, 1), 2.0, environment.problem.arms
    adam = torch.optim.Adam(twin.parameters(), policy.learning_rate, eps=1e-12, weight_decay=0.1)
    for step in range(6):
        offer, arm = environment.offer(), torch.tensor([0, step % arms])
        rows = offer.columns[-1].expand(arms, -1)[:, policy.source]
        squares = torch.stack([gradient(twin, policy, rows[k], k) ** 2 for k in range(arms)])
        means = torch.stack([predict(twin, policy, rows[k], k) for k in range(arms)])
        expected = means + 0.7 * (squares / precision).sum(-1).sqrt()
        torch.testing.assert_close(policy.preferences(offer)[1, 0], expected, atol=1e-5, rtol=0)
        assert policy.distribution(offer)[1].argmax() == expected.argmax()
        reward = environment.pay(arm).reward
        policy.update(offer, arm, reward)
        precision = precision + squares[arm[1]]
        adam.zero_grad()
        (means[arm[1]] - reward[1]).square().backward()
        adam.step()


def test_thompson_scores_have_the_bonus_as_their_deviation():
    policy, environment = game_of(partial(NeuralTS, scale=0.5, draws=4_000), rounds=3)
    activations = policy.activations(environment.offer())
    scores, spreads = policy.scores(activations), policy.spreads(activations)
    torch.testing.assert_close(scores.std(1), 0.5 * spreads, atol=0, rtol=0.05)
    assert ((scores.mean(1) - policy.predictions(activations)).abs() < 0.04 * spreads).all()


def test_squarecb_weighs_each_arm_by_its_gap():
    policy, environment = game_of(partial(SquareCB, rate=3.0), rounds=8)
    means = policy.preferences(environment.offer())[0, 0]
    expected = 1 / (7 + 3 * math.sqrt(7 * 9) * (means.max() - means))
    expected[means.argmax()] += 1 - expected.sum()
    torch.testing.assert_close(policy.distribution(environment.offer())[0], expected)


def test_epsilon_decays():
    policy, environment = game_of(partial(EpsilonGreedy, epsilon=0.7, power=0.5), rounds=3)
    chances = policy.distribution(environment.offer())[0].sort().values
    assert chances.tolist() == pytest.approx([0.05] * 6 + [0.7])


def test_a_network_learns_what_no_linear_map_can():
    environment = Function("quadratic", 2, 2, features=linear_maps(), runs=2)
    game = Simulation(NeuralUCB(environment.problem, learning_rate=0.01, width=32), environment)
    first, before = game.play(20), game.play(130)
    assert (game.play(20) - before).sum() < 0.2 * first.sum()


@pytest.mark.parametrize(("name", "encoding"), NAMES.items())
def test_a_bandit_keeps_its_network_through_changes_and_a_restart(name, encoding, tmp_path):
    contexts, options = np.random.default_rng(0).normal(size=(30, 3)), {"encoding": encoding}
    bandit = Bandit(["a", "b", "c"], linear_maps(), policy=name, options=options, sample=contexts)
    bandit.warm_start([(x, "abc"[n % 3], n % 2) for n, x in enumerate(contexts[:12])])
    before = bandit.choose(contexts[0]).scores
    bandit.remove_arm("a")
    bandit.add_arm("d")
    bandit.add_map("other", nn.Identity())
    after = bandit.choose(contexts[0]).scores
    assert [after["b"], after["c"]] == pytest.approx([before["b"], before["c"]], abs=1e-6)
    assert bandit.policy.history.rows.arms[0].bincount().tolist() == [4, 4]
    with pytest.raises(ValueError, match="reads the map 'linear'"):
        bandit.remove_map("linear")
    bandit.save(tmp_path / "saved")
    loaded = Bandit.load(tmp_path / "saved", linear_maps() | {"other": nn.Identity()})
    for context in contexts[:5]:
        decisions = [each.choose(context) for each in (bandit, loaded)]
        assert decisions[0].scores == decisions[1].scores
        bandit.learn(decisions[0].id, 1)
        loaded.learn(decisions[1].id, 1)


def test_ed2rb_follows_its_formula_and_leaves_a_rule_that_explores_too_much():
    environment = Function("linear", 1, 2, features=linear_maps(), runs=1, dtype=torch.float64)
    kinds = [AgentKind(exploration=UCB(bonus)) for bonus in (1e3, 0.3)]
    policy = ED2RB(environment.problem, confidence=0.1, agents=kinds)
    least = policy.least_regret
    game, rewards, potentials = Simulation(policy, environment), [[], []], [least, least]

    def width(seen):
        return 0.1 * math.sqrt(math.log((len(seen) + 1) / 0.1) / len(seen))

    for _ in range(150):
        agent = int(np.argmin(potentials))
        (seen := rewards[agent]).append(float(policy.units.convert(game.round().reward)))
        assured = max(np.mean(each) - width(each) for each in rewards if each)
        regret = len(seen) * (assured - np.mean(seen) - width(seen))
        before = potentials[agent]
        potentials[agent] = max(before, least * math.sqrt(len(seen)), min(regret, 2 * before))
        assert policy.potentials[0].tolist() == pytest.approx(potentials)
    assert len(rewards[1]) > 3 * len(rewards[0])


@pytest.mark.parametrize(
    ("policy", "options", "named"),
    [("corral", {"share": "no"}, "share must be"), ("alexp", {"penalty": 3}, '"scale" and')],
)
def test_an_option_of_the_wrong_kind_is_named(policy, options, named):
    with pytest.raises(ValueError, match=named):
        Bandit(["a", "b"], linear_maps(), policy=policy, options=options, horizon=9)

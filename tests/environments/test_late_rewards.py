"""Rewards that the policy hears late or in batches, and rows in their own order."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats

from torchbandits import Bandit
from torchbandits.environments import KnownRewards, Labelled, Legendre
from torchbandits.evaluation import Simulation
from torchbandits.features import linear_maps
from torchbandits.policies import Uniform
from torchbandits.policies.selection import Evidence, Stacking
from torchbandits.problem import Offer


class Overwriting(Legendre):
    """Writes the round over its one tensor of features, and over its one of rewards."""

    def __init__(self):
        super().__init__(degree=2, grid=4, horizon=30)
        self.paid = torch.zeros(1)

    def offer(self):
        return Offer(self.columns.fill_(float(self.paid) + 1), self.index)

    def pay(self, arm):
        return super().pay(arm)._replace(reward=self.paid.add_(1))


class Listening(Uniform):
    def __init__(self, problem):
        super().__init__(problem)
        self.choices, self.heard = 0, []

    def distribution(self, offer):
        self.choices += 1
        return self.uniform(offer)

    def learn(self, offer, arm, reward):
        self.heard.append((float(offer.columns.mean()), float(reward), self.choices))


@pytest.mark.parametrize(("delay", "batch"), [(0, 1), (1, 1), (7, 1), (0, 4), (5, 4), (40, 1)])
def test_each_reward_is_heard_once_when_due_with_its_own_offer(delay, batch):
    environment = Overwriting()
    policy = Listening(environment.problem)
    Simulation(policy, environment, delay, batch).play(30)
    due = [(t, t, math.ceil((t + delay) / batch) * batch) for t in range(1, 31)]
    assert policy.heard == [each for each in due if each[2] <= 30]


def test_waiting_rewards_are_in_the_state_dict_and_follow_a_cast():
    def fresh():
        environment = Legendre(degree=3, grid=9, runs=2)
        return Simulation(Evidence(environment.problem), environment, delay=6)

    first, second = fresh(), fresh()
    first.play(9)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert first.double().play(20).equal(second.double().play(20))
    assert first.policy.weights().equal(second.policy.weights())
    assert first.policy.rounds == 23


def test_rows_come_in_their_own_order_without_shuffling():
    contexts, labels = torch.arange(12.0)[:, None], torch.arange(12) // 4
    environment = Labelled(contexts, labels, features=linear_maps(), runs=2, shuffle=False)
    rewards = [environment.pay(torch.tensor([0, 2])).reward.tolist() for _ in range(12)]
    assert rewards == [[1, 0]] * 4 + [[0, 0]] * 4 + [[0, 1]] * 4


@pytest.mark.slow
def test_a_job_in_batches_has_the_regret_of_a_bandit_that_is_rewarded_likewise():
    generator, runs, horizon, batch = torch.Generator().manual_seed(0), 24, 600, 100
    contexts = torch.randn(4000, 4, generator=generator)
    chances = (2 * contexts @ torch.randn(4, 4, generator=generator) - 1).sigmoid()
    clicks = torch.bernoulli(chances, generator=generator)
    regrets = {}
    for size in (1, batch):
        environment = KnownRewards(
            contexts, clicks, features=linear_maps(), runs=runs, horizon=horizon
        )
        job = Simulation(Stacking(environment.problem), environment, batch=size)
        regrets[size] = job.play(horizon).numpy()
    served = np.zeros(runs)
    for run, rows in enumerate(environment.order):
        bandit = Bandit(list(range(4)), linear_maps(), sample=contexts, seed=run)
        for block in rows.split(batch):
            decisions = [bandit.choose(contexts[row]) for row in block]
            won = clicks[block, [decision.arm for decision in decisions]]
            bandit.learn_batch([decision.id for decision in decisions], won.tolist())
            served[run] += float((clicks[block].amax(-1) - won).sum())
    print(*(f"{r.mean():.1f} ± {stats.sem(r):.1f}" for r in (regrets[1], regrets[batch], served)))
    assert abs(stats.ttest_rel(served, regrets[batch]).statistic) < 3
    assert stats.ttest_rel(served, regrets[1]).statistic > 3  # so batches can be told apart

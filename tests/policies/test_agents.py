from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import multivariate_normal
from torch import nn

from tests.bandit.routing import CONTEXTS, router, serve
from tests.estimators.lasso.reference import normal
from torchbandits.policies import UCB, AgentKind, Greedy, Policy, ridge
from torchbandits.policies.logistic import ecolog
from torchbandits.policies.selection import ALEXP, Corral, EqualWeights, Evidence
from torchbandits.problem import Layout, Offer, Problem

X, REWARDS = normal(12, 300), (normal(12, seed=1) > 0).double()


def problem_of(widths, **facts):
    layout = Layout.side_by_side([f"map {j}" for j in range(len(widths))], widths)
    return Problem(1, 2, layout, per_arm=True, horizon=12, dtype=torch.float64, **facts)


def offer_at(problem, step):
    columns = X[step, : problem.layout.columns].clone()
    columns[int(problem.layout.widths.sum()) :] = 0
    return Offer(columns[None, None], problem.layout.index)


def taught(policy):
    for step, reward in enumerate(REWARDS):
        policy.update(offer_at(policy.problem, step), torch.tensor([step % 2]), reward[None])
    return policy


@pytest.mark.parametrize(
    ("estimator", "facts"),
    [
        (None, {"noise": 0.1}),
        (None, {"reward": "binary", "norm_bound": 3.0}),
        (ecolog, {"reward": "binary"}),
    ],
)
def test_a_wider_neighbour_leaves_an_agents_posterior_as_it_was(estimator, facts):
    def posterior(widths):
        policy = taught(Evidence(problem_of(widths, **facts), estimator))
        belief = policy.agents.blocks[0].estimator.belief
        return belief.mean[0, 0, :, :5], belief.covariance()[0, 0, :, :5, :5]

    torch.testing.assert_close(posterior([5, 256]), posterior([5]))


def test_agents_of_several_priors_share_a_map_and_q_sums_over_them():
    problem, priors = problem_of([2, 4, 2], noise=0.5), (0.1, 3.0)
    kinds = [AgentKind(partial(ridge, prior_variance=p), maps=["map 0", "map 1"]) for p in priors]
    policy = taught(Evidence(problem, partial(ridge, prior_variance=1.0), agents=kinds))

    def likelihood(columns, prior):
        rows = [(X[arm::2, columns].numpy(), REWARDS[arm::2].numpy()) for arm in (0, 1)]
        return sum(
            multivariate_normal(cov=prior * x @ x.T + 0.25 * np.eye(6)).logpdf(y) for x, y in rows
        )

    shared = [likelihood(columns, p) for columns in (slice(2), slice(2, 6)) for p in priors]
    q = softmax([*shared, likelihood(slice(6, 8), 1.0)])
    np.testing.assert_allclose(policy.weights()[0], [q[:2].sum(), q[2:4].sum(), q[4]])


def test_each_kind_has_its_own_exploration_rule():
    policy = EqualWeights(
        problem_of([3], noise=1.0),
        agents=[AgentKind(exploration=rule) for rule in (Greedy(), UCB(100))],
    )
    offer = offer_at(policy.problem, 0)
    policy.update(offer, torch.tensor([0]), torch.ones(1).double())
    assert policy.distribution(offer).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("make", [ALEXP, Corral, Evidence])
def test_selectors_weigh_kinds_on_maps_of_mixed_widths(make):
    kinds = [AgentKind(), AgentKind(partial(ridge, prior_variance=0.1), Greedy())]
    policy = taught(make(problem_of([2, 4, 2], reward="binary"), agents=kinds))
    assert policy.agent_weights().shape == (1, 6)
    torch.testing.assert_close(policy.weights(), policy.agent_weights().view(1, 2, 3).sum(1))
    assert policy.distribution(offer_at(policy.problem, 0)).sum() == pytest.approx(1)


class Counting(Evidence):
    """Plays the arm that it has played least."""

    def __init__(self, problem):
        super().__init__(problem)
        self.register_buffer("pulls", torch.zeros(problem.runs, problem.arms))
        self.register_buffer("rounds_seen", self.per_agent(0.0))

    def distribution(self, offer):
        return nn.functional.one_hot(self.pulls.argmin(-1), self.problem.arms).float()

    def learn(self, offer, arm, reward):
        super().learn(offer, arm, reward)
        self.pulls[0, arm] += 1
        self.rounds_seen += 1


def test_a_users_subclass_decides_for_itself_and_follows_changes():
    bandit = router(Counting, sample=CONTEXTS)
    assert [decision.arm for decision in serve(bandit, CONTEXTS[:5])] == list("abcab")
    bandit.add_arm("d")
    bandit.remove_arm("a")
    bandit.add_map("tanh", nn.Tanh())
    bandit.remove_map("plain")
    assert bandit.policy.pulls.tolist() == [[2, 1, 0]]
    assert bandit.policy.rounds_seen.tolist() == [[5, 0]]
    assert bandit.choose(CONTEXTS[0]).arm == "d"


class OnColumns(Policy):
    def __init__(self, problem):
        super().__init__(problem)
        self.register_buffer("sums", torch.zeros(problem.layout.columns))

    distribution = Policy.uniform

    def learn(self, offer, arm, reward):
        self.sums += offer.played(arm)[0]


def test_state_that_cannot_be_carried_over_is_named():
    bandit = router(OnColumns, sample=CONTEXTS)
    bandit.add_arm("d")
    with pytest.raises(ValueError, match=r"OnColumns\.sums.*inherit"):
        bandit.add_map("tanh", nn.Tanh())
    assert list(bandit.weights()) == ["plain", "relu"]

"""The short cuts that make a decision quick change nothing that a caller can see."""

import copy
import dataclasses
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn

from tests.bandit.routing import CONTEXTS, right, router, serve
from torchbandits import Bandit, Decision
from torchbandits.bandit.decisions import UniformNumbers
from torchbandits.policies.catalogue import POLICIES
from torchbandits.randomness import Randomness

SELECTORS = [name for name in ("evidence", "alexp", "stacking") if name in POLICIES]


@pytest.mark.parametrize("policy", SELECTORS)
def test_a_decision_that_is_read_late_holds_the_numbers_of_its_choice(policy):
    eager, lazy = router(policy, sample=CONTEXTS), router(policy, sample=CONTEXTS)
    for bandit in eager, lazy:
        serve(bandit, CONTEXTS[:10])
    expected, decision = dataclasses.asdict(eager.choose(CONTEXTS[10])), lazy.choose(CONTEXTS[10])
    twins = pickle.loads(pickle.dumps(decision)), copy.deepcopy(decision)
    serve(lazy, CONTEXTS[11:30])
    lazy.remove_arm("a")
    expected["id"] = decision.id
    assert dataclasses.asdict(decision) == expected
    assert decision == Decision(**expected) == dataclasses.replace(decision) == twins[0] == twins[1]


def test_numbers_drawn_ahead_are_those_drawn_one_by_one():
    ahead, single, like = UniformNumbers(3, "arms"), Randomness(3, "arms"), torch.ones(1)
    for _ in range(300):
        assert ahead.next() == single.uniform((1, 1), like).item()
    assert ahead.get_state().equal(single.get_extra_state())


@pytest.mark.parametrize("policy", SELECTORS)
@pytest.mark.parametrize("sample", [None, CONTEXTS])
def test_a_batch_of_rewards_teaches_what_single_ones_do(policy, sample):
    batched, single = router(policy, sample=sample), router(policy, sample=sample)
    offers = [["a", "b"] if turn % 25 == 0 else None for turn in range(70)]
    for bandit in batched, single:
        decisions = bandit.choose_batch(CONTEXTS[:70], offers)
        rewards = {d.id: d.arm == right(x) for d, x in zip(decisions, CONTEXTS, strict=False)}
        if bandit is batched:
            batched.learn_batch(rewards, rewards.values())
    for id, reward in rewards.items():
        single.learn(id, reward)
    assert batched.weights() == single.weights()
    assert batched.choose(CONTEXTS[70]).scores == single.choose(CONTEXTS[70]).scores


class Interrupting(nn.Module):
    """On its first call, it has another thread do `work`, and notes whether that could finish."""

    def __init__(self, work):
        super().__init__()
        self.work, self.batches = work, []

    def forward(self, x):
        self.batches.append(len(x))
        if len(self.batches) == 1:
            thread = threading.Thread(target=self.work)
            thread.start()
            thread.join(timeout=60)
            self.finished = not thread.is_alive()
        return x


@pytest.mark.parametrize(
    "meanwhile", [lambda b: serve(b, CONTEXTS[300:310]), lambda b: b.add_arm("d")]
)
def test_a_new_map_learns_in_batches_while_decisions_go_on(meanwhile):
    busy, calm = (router(features={"tanh": nn.Tanh()}, sample=CONTEXTS[:256]) for _ in range(2))
    for bandit in busy, calm:
        bandit.warm_start(
            [(x, "abc"[t % 3], "abc"[t % 3] == right(x)) for t, x in enumerate(CONTEXTS[:300])]
        )
    module = Interrupting(lambda: meanwhile(busy))
    busy.add_map("new", module)
    assert module.finished
    assert sum(size > 1 for size in module.batches) < 12  # single ones only try the map
    meanwhile(calm)
    calm.add_map("new", nn.Identity())
    for bandit in busy, calm:
        bandit.remove_map("tanh")
    found, expected = (bandit.choose(CONTEXTS[0]) for bandit in (busy, calm))
    assert found.scores == pytest.approx(expected.scores, abs=0.01)
    assert (
        busy.policy.agents.blocks[0].estimator.updates
        == calm.policy.agents.blocks[0].estimator.updates
    )


@pytest.mark.parametrize("reward", ["binary", "real"])
def test_stacking_learns_a_long_block_as_it_does_single_rewards(reward):
    random = np.random.default_rng(0)
    x, arms = random.normal(size=(1400, 3)), random.integers(3, size=1400)
    rewards = (random.random(1400) < 0.2 + 0.6 * (x.argmax(1) == arms)).astype(float)
    bandits = [Bandit(range(3), reward=reward, sample=x, options={"budget": 16}) for _ in "ab"]
    block, single = (bandit.policy for bandit in bandits)
    columns = bandits[0]._current().source.model.features.columns(list(x))
    block.one_run().update_block(columns, arms, rewards)
    for row, arm, paid in zip(columns, arms.tolist(), rewards.tolist(), strict=True):
        single.one_run().update(row, None, arm, paid)
    for (name, ours), theirs in zip(block.named_buffers(), single.buffers(), strict=True):
        assert ours.equal(theirs), name

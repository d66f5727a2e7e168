"""What was learned is carried over when the features, the maps or the arms change."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.bandit.routing import ARMS, CONTEXTS, right, router
from torchbandits.features import Noise
from torchbandits.policies import Uniform

PLAYED = np.random.default_rng(2).choice(ARMS, len(CONTEXTS)).tolist()
ROWS = [(x, arm, arm == right(x)) for x, arm in zip(CONTEXTS, PLAYED, strict=True)]


class Witness(Uniform):
    """Keeps the features that it was last asked about, and all that it was taught."""

    def __init__(self, problem):
        super().__init__(problem)
        self.asked, self.taught = None, []

    def distribution(self, offer):
        self.asked = offer.columns.clone()
        return super().distribution(offer)

    def learn(self, offer, arm, reward):
        self.taught.append((offer.columns.clone(), ARMS[int(arm)], float(reward)))


def test_early_rewards_are_learned_again_once_the_statistics_have_settled():
    bandit, rounds = router(Witness, features={"plain": nn.Identity()}), []
    for step, x in enumerate(CONTEXTS[:270]):
        context = x + step / 20  # the mean moves, so the first contexts are a poor sample
        decision = bandit.choose(context)
        rounds.append((context, bandit.policy.asked, decision.arm, step % 2))
        bandit.learn(decision.id, step % 2)
    taught = bandit.policy.taught
    assert [outcome for _, *outcome in taught] == [outcome for _, _, *outcome in rounds]
    for step in (1, 20, 100):
        context, features_then, *_ = rounds[step]
        bandit.choose(context)
        assert not torch.allclose(features_then, bandit.policy.asked, atol=0.01)
        torch.testing.assert_close(taught[step][0], bandit.policy.asked)


def scores_of_plain_alone(bandit):
    bandit.remove_map("noise")
    scores = [bandit.choose(3 * x).scores[arm] for arm, x in zip(ARMS, np.eye(4), strict=False)]
    assert max(scores) > 0.2
    return scores


@pytest.mark.parametrize(("policy", "memory"), [("evidence", 30), ("evidence", 15), ("alexp", 30)])
def test_a_late_map_learns_the_remembered_rewards(policy, memory):
    arguments = {"standardise": False, "memory": memory}
    late = router(policy, features={"noise": Noise(4)}, **arguments)
    late.warm_start(ROWS[: 30 - memory])
    late.warm_start(ROWS[30 - memory : 30])
    late.add_map("plain", nn.Identity())
    early = router(policy, features={"noise": Noise(4), "plain": nn.Identity()}, **arguments)
    early.warm_start(ROWS[30 - memory : 30])
    assert scores_of_plain_alone(late) == pytest.approx(scores_of_plain_alone(early), abs=1e-3)


@pytest.mark.parametrize("policy", ["evidence", "alexp", "corral"])
def test_a_late_map_starts_level_with_the_leader(policy):
    options = {"rate": 1.0} if policy == "corral" else {}  # keeps shares above its floor
    bandit = router(policy, features={"noise": Noise(4), "plain": nn.Identity()}, options=options)
    bandit.warm_start(ROWS[:40])
    before = bandit.weights()
    bandit.add_map("late", nn.Tanh())
    after = bandit.weights()
    assert after["late"] == pytest.approx(max(after["noise"], after["plain"]), rel=1e-4)
    assert after["noise"] / after["plain"] == pytest.approx(
        before["noise"] / before["plain"], rel=0.02
    )


def test_alexp_goes_on_with_its_history_when_an_arm_comes_and_goes():
    options = {"refit_growth": 1.0, "learning_rate": {"scale": 0.1, "power": 0.0}}
    arguments = {"options": options, "sample": CONTEXTS, "dtype": torch.float64}
    features = {"noise": Noise(4), "plain": nn.Identity()}
    calm, changed = (router("alexp", features=features, **arguments) for _ in range(2))
    for bandit in calm, changed:
        bandit.warm_start(ROWS[:40])
    before = calm.weights()
    changed.add_arm("d")
    changed.remove_arm("d")
    for bandit in calm, changed:
        bandit.warm_start(ROWS[40:46])
    assert changed.weights() == pytest.approx(calm.weights(), abs=1e-4)
    assert calm.weights() != pytest.approx(before, abs=5e-3)

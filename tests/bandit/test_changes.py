import pytest
from torch import nn

from tests.bandit.routing import CONTEXTS, accuracy, router, serve
from torchbandits.features import Noise

MOVABLE = ["evidence", "alexp", "corral", "equal", "ucb", "thompson", "ofu_ecolog", "ts_ecolog"]


@pytest.mark.parametrize("policy", MOVABLE)
def test_other_arms_keep_what_they_learned(policy):
    bandit = router(policy, sample=CONTEXTS)
    serve(bandit, CONTEXTS[:60])
    before, waiting = bandit.choose(CONTEXTS[0]), bandit.choose(CONTEXTS[1], ["a"])
    bandit.add_arm("d")
    bandit.remove_arm("a")
    bandit.learn(waiting.id, 1)
    after = bandit.choose(CONTEXTS[0])
    assert list(after.scores) == bandit.arms == ["b", "c", "d"]
    assert [after.scores[arm] for arm in "bc"] == pytest.approx(
        [before.scores[arm] for arm in "bc"], abs=1e-5
    )
    assert bandit.choose(CONTEXTS[0], ["d"]).arm == "d"


@pytest.mark.parametrize("policy", ["evidence", "alexp"])
def test_a_good_map_that_comes_late_wins(policy):
    bandit = router(policy, features={"noise": Noise(8)})
    serve(bandit, CONTEXTS[:300])
    bandit.add_map("plain", nn.Identity())
    assert accuracy(bandit, CONTEXTS[300:500]) > 0.7
    assert bandit.weights()["plain"] > 0.9
    before = bandit.choose(CONTEXTS[0]).scores
    bandit.remove_map("noise")
    assert bandit.choose(CONTEXTS[0]).scores == pytest.approx(before, abs=1e-5)
    with pytest.raises(ValueError, match="only feature map"):
        bandit.remove_map("plain")


def test_a_certified_agent_on_arm_features_takes_a_new_arm():
    arms = {"a": [1.0, 0.0, 0.0], "b": [0.0, 1.0, 0.0], "c": [0.0, 0.0, 1.0]}
    bandit = router("ofu_ecolog", arm_features=arms, norm_bound=5.0)
    serve(bandit, CONTEXTS[:30])
    bandit.add_arm("twin", features=arms["a"])
    scores = bandit.choose(CONTEXTS[0]).scores
    assert scores["twin"] == pytest.approx(scores["a"])

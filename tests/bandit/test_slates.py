from collections import Counter

import numpy as np
import pytest

from tests.bandit.routing import ARMS, CONTEXTS, every_policy, right, router
from tests.bandit.shop import ITEMS, USERS, assert_same_policy, serve_slates, shop
from torchbandits import Bandit


@every_policy
def test_every_policy_fills_slates_and_learns_from_their_slots(policy, recwarn):
    bandit = router(policy)
    for context in CONTEXTS[:3]:
        slate = bandit.choose_slate(context, 3)
        assert sorted(decision.arm for decision in slate) == ARMS
        assert [(each.slate, each.slot) for each in slate] == [(slate[0].id, at) for at in range(3)]
        assert slate[-1].propensity == pytest.approx(1)
        bandit.learn_batch(
            [each.id for each in slate], [each.arm == right(context) for each in slate]
        )
    assert bandit.policy.rounds == 9
    assert bool(recwarn) == (policy == "ets")  # which can gain no columns, and says so


@pytest.mark.parametrize(
    "make",
    [
        lambda: Bandit(range(6), policy="thompson", floor=0.3, options={"map": "mean"}),
        lambda: shop(ITEMS[:6], floor=0.5, shortlist=4),
        lambda: Bandit(range(6), floor=0.3),
    ],
)
def test_each_slots_propensities_match_the_frequencies_given_the_slots_above(make):
    bandit, drawn, expected = make(), Counter(), Counter()
    user = USERS[0] if bandit._current().settings.shortlist else None
    for arm in (0, 1, 1, 4):
        bandit.learn(bandit.choose(user, available=[arm]).id, arm % 2)
    for _ in range(700):
        above = ()
        for decision in bandit.choose_slate(user, 2):
            assert decision.propensity == decision.probabilities[decision.arm]
            assert sum(decision.probabilities.values()) == pytest.approx(1, abs=1e-5)
            assert not any(decision.probabilities[arm] for arm in above)
            expected.update({(*above, arm): p for arm, p in decision.probabilities.items()})
            above += (decision.arm,)
            drawn[above] += 1
    assert len(drawn) > 25
    assert all(abs(drawn[key] - mean) <= 4 * mean**0.5 + 1 for key, mean in expected.items())


def test_a_request_that_is_repeated_gets_the_same_shortlist():
    """Otherwise a propensity would hold only given a lucky draw."""
    bandit = shop()
    serve_slates(bandit, USERS[:2])
    first, second = (bandit.choose_slate(USERS[2], 8) for _ in range(2))
    assert first[0].probabilities == second[0].probabilities
    shortlists = [
        {a for a, (low, _) in slate[-1].bounds.items() if low > -np.inf}
        for slate in (first, second)
    ]
    assert shortlists[0] == shortlists[1]


def test_the_floor_reaches_every_item_of_a_large_catalogue():
    bandit = shop(np.random.default_rng(0).normal(size=(20_000, 3)), floor=1.0)
    slates = [bandit.choose_slate(USERS[0], 4) for _ in range(50)]
    arms = [decision.arm for slate in slates for decision in slate]
    assert len(set(arms)) > 190
    assert 8_000 < np.mean(arms) < 12_000
    assert [each.propensity for each in slates[0]] == [1 / (20_000 - at) for at in range(4)]
    assert len(slates[0][0].probabilities) <= 33
    assert slates[0][0].arm in slates[0][0].scores


@pytest.mark.parametrize("features", [None, np.eye(2)])
def test_a_slots_effect_is_not_blamed_on_the_item(features):
    """The better item is mostly seen in the lower slot, where it earns less than the other does."""
    bandit = Bandit(range(2), reward="real", arm_features=features, floor=1.0)
    for turn in range(120):
        tries = (bandit.choose_slate(None, 2) for _ in range(50))
        for each in next(slate for slate in tries if slate[0].arm == (turn % 8 == 0)):
            bandit.learn(each.id, 1 + 0.2 * each.arm - 0.6 * each.slot + 0.05 * (-1) ** (turn // 8))
    assert bandit.choose().scores == pytest.approx({0: 1, 1: 1.2}, abs=0.05)


@pytest.mark.parametrize("make", [shop, lambda: Bandit(range(5))])
def test_slates_go_on_alike_after_saving_and_in_batches(make, tmp_path):
    bandit = make()
    serve_slates(bandit, USERS[:6])
    slate = bandit.choose_slate(USERS[6], 4)
    bandit.save(tmp_path / "saved")
    loaded = Bandit.load(tmp_path / "saved")
    loaded.learn_batch([each.id for each in slate], [0, 1, 1, 0])
    for decision, reward in zip(slate, [0, 1, 1, 0], strict=True):
        bandit.learn(decision.id, reward)
    assert serve_slates(loaded, USERS[7:25]) == serve_slates(bandit, USERS[7:25])
    assert_same_policy(loaded, bandit)


@pytest.mark.slow
def test_slots_are_learned_beside_columns_that_come_late():
    bandit = Bandit(range(3), reward="real", floor=1.0, sample=[{"x": x} for x in range(9)])
    for turn in range(150):
        row = {"x": turn % 9} | ({"late": turn % 2} if turn > 20 else {})
        for each in bandit.choose_slate(row, 2):
            bandit.learn(each.id, 2 * row.get("late", 0) - each.slot)
    scores = [bandit.choose({"x": 4, "late": late}).scores[0] for late in (0, 1)]
    assert scores == pytest.approx([0, 2], abs=0.3)


@pytest.mark.parametrize("make", [shop, lambda: Bandit(range(300))])
@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"size": 301}, "slate of 301 needs as many arms, and 300 are on offer"),
        ({"size": 3, "available": [1, 2, 2]}, "slate of 3 needs as many arms, and 2 are"),
        ({"size": 0}, "size must be a whole number"),
        ({"size": 2, "available": [1, 300]}, "no arm 300"),
    ],
)
def test_a_slate_that_cannot_be_filled_changes_nothing(make, asked, message):
    bandit = make()
    with pytest.raises(ValueError, match=message):
        bandit.choose_slate(USERS[0], **asked)
    assert (bandit.pending, bandit.policy) == (0, None)

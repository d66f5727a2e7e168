import copy

import numpy as np
import pandas as pd
import pytest
from torch import nn

from tests.bandit.shop import ITEMS, USERS, assert_same_policy, serve_slates, shop
from torchbandits import Bandit

KINDS = ["book", "film", "game"]


def test_the_default_maps_personalise_among_more_items_than_are_scored():
    items = np.random.default_rng(1).normal(size=(12_000, 3))
    slates = serve_slates(shop(items), USERS[:80], items=items)
    each = zip(slates[-30:], USERS[50:80], strict=True)
    assert np.mean([items[slate] @ user > 1 for slate, user in each]) > 0.85  # blind play has 0.25


@pytest.mark.slow
def test_an_items_own_record_counts_beside_its_features():
    bandit, random = shop(np.ones((60, 2))), np.random.default_rng(0)
    shown = []
    for _ in range(200):
        slate = bandit.choose_slate(size=3)
        for each in slate:
            bandit.learn(each.id, random.random() < (0.8 if each.arm % 20 == 7 else 0.1))
        shown += [each.arm % 20 == 7 for each in slate]
    assert np.mean(shown[-150:]) > 0.7


def test_rows_describe_items_and_contexts_of_another_kind_choose_among_them():
    rows = pd.DataFrame(
        {"kind": KINDS * 30, "price": np.arange(90.0)}, [f"sku-{n}" for n in range(90)]
    )
    bandit, hits = Bandit(rows.index, arm_features=rows), []
    for turn in range(60):
        for each in bandit.choose_slate(np.eye(3)[turn % 3], 3):
            hits.append(rows["kind"][each.arm] == KINDS[turn % 3])
            bandit.learn(each.id, hits[-1])
    assert np.mean(hits[-45:]) > 0.9


@pytest.mark.parametrize("count", [300, 12_000])
def test_arms_are_added_changed_and_removed_in_bulk(count, tmp_path):
    items = np.random.default_rng(1).normal(size=(count, 3))
    bandit, user = shop(items, reward="real"), np.array([1.0, 0, 0])
    for each in USERS[:30]:
        for decision in bandit.choose_slate(each, 3):
            bandit.learn(decision.id, items[decision.arm] @ each)
    gone = [each.arm for each in bandit.choose_slate(user, 3)]
    bandit.update_arms(add={"new": [6.0, 0, 0], 5: [5.0, 0, 0]}, remove=gone)
    bandit.save(tmp_path / "saved")
    for each in bandit, Bandit.load(tmp_path / "saved"):
        arms = [decision.arm for decision in each.choose_slate(user, 40)]
        assert set(arms[:2]) == {"new", 5}
        assert not set(arms) & set(gone)
        assert each.arms == [arm for arm in range(count) if arm not in gone] + ["new"]
        assert {d.arm for d in each.choose_slate(user, 2, available=[7, "new"])} == {7, "new"}


@pytest.mark.parametrize("options", [{}, {"policy": "ucb", "features": {"plain": nn.Identity()}}])
def test_a_late_reward_teaches_the_features_that_were_shown(options):
    changed, kept = (shop(ITEMS[:9], sample=USERS, **options) for _ in range(2))
    decisions = changed.choose(USERS[0], [4]), kept.choose(USERS[0], [4])
    changed.update_arms({4: -ITEMS[4]})
    for bandit, decision in zip((changed, kept), decisions, strict=True):
        bandit.learn(decision.id, 1)
    assert_same_policy(changed, kept)


@pytest.mark.slow
def test_candidates_come_with_each_request_and_teach_the_next():
    bandit, hits = Bandit([], arm_features={}), []
    for turn, user in enumerate(USERS[:100]):
        ads = {f"ad-{turn}-{at}": ITEMS[(turn + 7 * at) % 300] for at in range(40)}
        decision = bandit.choose(user, candidates=ads)
        hits.append(ads[decision.arm] @ user)
        bandit.learn(decision.id, bool(hits[-1] > 1))
    assert bandit.arms == []
    assert np.mean(hits[-30:]) > 2


def test_what_is_learned_follows_from_the_rewarded_tickets_alone():
    ours, theirs = (Bandit([], arm_features={}) for _ in range(2))
    theirs.choose({"other": "column"}, candidates={"ad": {"colour": "red"}})
    for turn, user in enumerate(USERS[:12]):
        ads = {at: {"size": ITEMS[at, 0], "kind": KINDS[at % 3]} for at in range(turn, turn + 50)}
        for each in ours.choose_slate({"age": user[0]}, 3, candidates=ads):
            theirs._current().apply([copy.copy(ours._current().pending.waiting[each.id])])
            ours.learn(each.id, each.arm % 2)
            theirs.learn(each.id, each.arm % 2)
    assert_same_policy(ours, theirs)


def test_a_catalogue_starts_warm_and_takes_a_new_map():
    bandit = shop(reward="real")
    bandit.warm_start([(user, at, ITEMS[at] @ user) for at, user in enumerate(USERS[:100])])
    bandit.add_map("plain", nn.Identity())
    assert "plain" in bandit.weights()
    assert (ITEMS @ USERS[150]).argsort()[-3:].tolist().count(bandit.choose(USERS[150]).arm)


@pytest.mark.parametrize("policy", ["evidence", "thompson", "uniform"])
def test_other_policies_choose_from_a_shortlist(policy):
    slates = serve_slates(shop(policy=policy, shortlist=16), USERS[:40])
    each = zip(slates[-15:], USERS[25:40], strict=True)
    assert np.mean([ITEMS[slate] @ user > 1 for slate, user in each]) > 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.update_arms({"x": [1, 2, 3], "y": [1, 2]}), r"arm 'y' must be of shape \[3\]"),
        (lambda b: b.update_arms({"x": [1, 2, np.nan]}), "NaN.* arm 'x'"),
        (lambda b: b.update_arms({"x": "a title"}), "arm 'x' must be a vector"),
        (lambda b: b.update_arms(["x"]), "'x' has no features"),
        (lambda b: b.update_arms({"x": [1, 2, 3]}, remove=["y"]), "no arm 'y'"),
        (lambda b: b.update_arms({3: [1, 2, 3]}, remove=[3]), "both add and remove"),
        (lambda b: b.update_arms({"3": [1, 2, 3]}), "two arms are named '3'"),
        (lambda b: b.choose(USERS[0], candidates={"x": [1, 2]}), r"arm 'x' must be of shape \[3\]"),
        (lambda b: b.choose(USERS[0], candidates={}), "at least one arm"),
        (lambda b: b.choose(USERS[0], [1], candidates={"x": [1, 2, 3]}), "not both"),
        (lambda b: b.choose([1.0, 2.0]), r"context must be of shape \[3\]"),
    ],
)
def test_bad_items_are_named_and_change_nothing(call, message):
    bandit, untouched = shop(), shop()
    assert serve_slates(bandit, USERS[:1]) == serve_slates(untouched, USERS[:1])
    with pytest.raises(ValueError, match=message):
        call(bandit)
    assert (bandit.arms, bandit.pending) == (untouched.arms, 0)
    assert serve_slates(bandit, USERS[1:2]) == serve_slates(untouched, USERS[1:2])


def test_more_than_a_million_items_are_refused_at_once():
    with pytest.raises(ValueError, match="more than 1,000,000"):
        Bandit(range(10**9), arm_features=ITEMS)

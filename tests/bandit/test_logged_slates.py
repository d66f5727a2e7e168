"""Slates, candidates and costs go into the log, and a warm start takes them out again."""

import numpy as np
import pytest

from torchbandits import Bandit
from torchbandits.data import read_log

RANDOM = np.random.default_rng(0)
ITEMS, USERS = RANDOM.normal(size=(500, 3)), RANDOM.normal(size=(12, 3))
KEYS = {"policy": "ucb", "floor": 0.05}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


def catalogue(features=ITEMS, **arguments):
    return Bandit(range(len(features)), arm_features=features, shortlist=16, **KEYS | arguments)


def serve(bandit, **offer):
    decisions = []
    for user in USERS:
        decisions += bandit.choose_slate(user, 3, **offer)
        for decision in decisions[-3:]:
            bandit.learn(decision.id, decision.slot == 0 or user[0] > 0)
    return decisions


def distance(one, other, **offer):
    scores = [list(bandit.choose(USERS[0], **offer).scores.values()) for bandit in (one, other)]
    return np.abs(np.subtract(*scores)).max()


def test_each_slot_has_a_row_with_what_was_shown(path):
    decisions = serve(catalogue(log=path))
    log = read_log(path)
    assert (log.propensity_kind, log.has_all_arms) == ("conditional", False)
    assert log.slate.tolist() == np.arange(12).repeat(3).tolist()
    for row, decision in zip(log.rows, decisions, strict=True):
        for field in "id", "arm", "propensity", "slate", "slot":
            assert getattr(row, field) == getattr(decision, field)
        assert row.available == 500 - row.slot
        np.testing.assert_array_equal(row.arm_features, ITEMS[row.arm].astype(np.float32))


def test_a_warm_start_learns_slots_and_items_that_have_changed_or_gone(path):
    served = catalogue(log=path)
    shown = [decision.arm for decision in serve(served)]
    gone, changed, *_ = dict.fromkeys(shown)
    rows, offer = read_log(path).rows, {f"new {n}": ITEMS[n] for n in range(4)}

    def missed_by(rows):
        (heir := catalogue()).update_arms(add={changed: np.full(3, 3.0)}, remove=[gone])
        heir.warm_start(rows)
        assert heir.policy.rounds == 36
        return distance(heir, served, candidates=offer)

    no_slots = [row._replace(slate=None, slot=None) for row in rows]
    as_now = [row._replace(arm_features=None) if row.arm == changed else row for row in rows]
    assert missed_by(path) < 0.005 < min(missed_by(no_slots), missed_by(as_now))


def test_a_catalogue_that_is_described_anew_learns_by_its_own_features(path):
    serve(catalogue(log=path))
    heir, told = catalogue(-ITEMS), catalogue(-ITEMS)
    heir.warm_start(path)
    told.warm_start([row._replace(arm_features=-ITEMS[row.arm]) for row in read_log(path).rows])
    assert distance(heir, told, available=range(4)) < 1e-6


def test_candidates_are_learned_by_their_logged_features(path):
    ads = {f"0{n}": {"price": n / 2, "size": "SML"[n % 3]} for n in range(6)}
    serve(Bandit([], arm_features={}, log=path, **KEYS), candidates=ads)
    assert all(row.arm_features == ads[row.arm] for row in read_log(path).rows)
    (heir := Bandit([], arm_features={}, **KEYS)).warm_start(path)
    assert heir.policy.rounds == 36
    assert heir.choose(USERS[0], candidates=ads).arm in ads


def test_reported_costs_are_logged_and_teach_a_warm_start_what_it_can_afford(path):
    def paid(bandit):
        return [bandit.choose([1.0]).arm for _ in range(40)].count("large")

    served = Bandit(["small", "large"], budget=100, policy="uniform", floor=0.05, log=path)
    for _ in range(20):
        decision = served.choose([1.0])
        served.learn(decision.id, decision.arm == "large", cost=10 * (decision.arm == "large"))
    assert {(row.arm, row.cost) for row in read_log(path).rows} == {("small", 0), ("large", 10)}
    heir = Bandit(["small", "large"], budget=1, **KEYS)
    stated = Bandit(["small", "large"], budget=1, costs={"small": 0, "large": 1}, **KEYS)
    for bandit in heir, stated:
        bandit.warm_start(path)
    assert paid(heir) <= 6 < 30 <= paid(stated)


def test_an_items_matrix_keeps_its_shape_for_a_late_reward_and_the_log(path):
    bandit = catalogue(ITEMS.reshape(250, 2, 3), log=path)
    decision = bandit.choose(USERS[0])
    bandit.remove_arm(decision.arm)
    bandit.learn(decision.id, 1)
    assert read_log(path).rows[0].arm_features.shape == (2, 3)

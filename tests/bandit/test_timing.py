"""The order in which rewards arrive does no harm, and silence is read for what it is."""

import copy
import itertools
import time
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch

from torchbandits import Bandit
from torchbandits.bandit import learner
from torchbandits.data import read_log
from torchbandits.policies import Uniform

RATES = np.array([0.05, 0.1, 0.25])


class Witness(Uniform):
    """Plays at random, and keeps the rewards in the order in which it is taught them."""

    def __init__(self, problem):
        super().__init__(problem)
        self.units, self.taught = None, []

    def get_extra_state(self):
        return torch.tensor(self.taught)

    def set_extra_state(self, state):
        self.taught = state.tolist()

    def update(self, offer, arm, reward):
        self.rounds += 1
        self.taught.append(float(reward))


def witnessed(**arguments):
    return Bandit(range(3), policy=Witness, **arguments)


def play(bandit, rounds, delay, rates=RATES, size=1.0, tick=None):
    """`delay(reward, random)` is in decisions, and None for a reward that is never reported."""
    random, due, paid = np.random.default_rng(0), defaultdict(list), []
    for turn in range(rounds):
        decision = bandit.choose()
        paid.append(reward := size * (random.random() < rates[decision.arm]))
        if (wait := delay(reward, random)) is not None:
            due[turn + int(wait)].append((decision.id, reward))
        for id, reward in due.pop(turn, ()):
            bandit.learn(id, reward)
        if tick is not None:
            tick()
    return np.array(paid), [each for turn in sorted(due) for each in due[turn]]


def assert_fair(taught, paid, least):
    """No stretch of what was taught is far from the true share of hits."""
    hits = np.array(taught) != 0
    assert len(hits) >= least
    shares = np.convolve(hits, np.ones(150) / 150, "valid")
    assert np.abs(shares - np.mean(paid != 0)).max() < 0.13


DELAYS = {
    "slow misses": lambda reward, random: 0 if reward else 300,
    "slow misses of any delay": lambda reward, random: 0 if reward else random.exponential(200),
    "misses once a day": lambda reward, random: random.exponential(5) if reward else 400,
    "only clicks": lambda reward, random: random.exponential(30) if reward else None,
    "slow clicks": lambda reward, random: 100 if reward else 0,
}


@pytest.mark.parametrize("name", DELAYS)
def test_what_is_taught_is_a_fair_sample(name):
    paid, _ = play(bandit := witnessed(), 1500, DELAYS[name])
    assert_fair(bandit.policy.taught[20:], paid, least=1000)


def test_sales_of_any_size_wait_for_their_slow_misses():
    paid, _ = play(bandit := witnessed(reward="real"), 1500, DELAYS["slow misses"], size=30.0)
    assert_fair(bandit.policy.taught[20:], paid, least=1100)


@pytest.mark.parametrize(("reward", "size"), [("binary", 1.0), ("real", 30.0)])
def test_clicks_need_not_wait_for_their_misses_to_expire(monkeypatch, reward, size):
    now = [1.7e9]
    monkeypatch.setattr(time, "time", lambda: now[0])
    bandit = witnessed(reward=reward, expire_after=600, expired_reward=0)

    def tick():
        now[0] += 1

    paid, _ = play(bandit, 1500, lambda paid, _: 0 if paid else None, size=size, tick=tick)
    assert_fair(bandit.policy.taught[20:], paid, least=1400)
    assert len(bandit.policy.taught) <= 1500
    assert np.count_nonzero(bandit.policy.taught[:20]) < 10


def test_silence_that_is_said_to_be_a_miss_counts_from_the_first_clicks():
    play(
        bandit := witnessed(expire_after=600, expired_reward=0),
        60,
        lambda paid, _: 0 if paid else None,
    )
    assert bandit.status()["rewards"] < 16
    assert bandit.policy.rounds > 50


def test_a_rare_dislike_changes_nothing_where_silence_is_said_to_be_a_miss():
    def delay(reward, random):
        return 0 if reward or random.random() < 0.005 else None

    paid, _ = play(bandit := witnessed(expire_after=600, expired_reward=0), 1000, delay)
    assert_fair(bandit.policy.taught[20:], paid, least=900)


def test_slow_misses_are_neither_refused_nor_counted_twice():
    paid, late = play(bandit := witnessed(), 1000, DELAYS["slow misses"])
    for id, reward in late:
        bandit.learn(id, reward)
    assert sorted(bandit.policy.taught) == sorted(paid)
    assert bandit.status()["inferred"] > 0


def test_rewards_that_are_equally_late_are_learned_as_they_come():
    bandit = witnessed()
    play(bandit, 1500, lambda reward, random: random.exponential(200))
    status = bandit.status()
    assert (status["held"], status["inferred"]) == (0, 0)
    assert len(bandit.policy.taught) == status["rewards"]


def test_a_bandit_that_is_always_right_infers_nothing_from_rewards_on_their_way():
    bandit = witnessed()
    play(bandit, 1000, lambda reward, random: random.exponential(4), rates=np.ones(3))
    assert bandit.status()["inferred"] == 0
    assert len(bandit.policy.taught) > 950


@pytest.mark.parametrize("reward", [0, 1])
def test_a_caller_who_rewards_at_once_sees_it_learned_at_once(reward):
    bandit = witnessed()
    bandit.choose_batch([None] * 50)
    for turn in range(60):
        bandit.learn(bandit.choose().id, reward)
        assert bandit.policy.rounds == turn + 1


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_sorted_upload_is_learned_in_the_order_of_its_decisions(first, one_by_one):
    bandit, paid = witnessed(), 1.0 * (np.random.default_rng(0).random(900) < 0.15)
    ids = np.array([each.id for each in bandit.choose_batch([None] * 900)])
    order = np.argsort(paid != first, kind="stable")
    if one_by_one:
        for id, reward in zip(ids[order], paid[order], strict=True):
            bandit.learn(str(id), reward)
        assert_fair(bandit.policy.taught[60:], paid, least=840)
    else:
        bandit.learn_batch(ids[order].tolist(), paid[order])
        assert bandit.policy.taught == paid.tolist()


@pytest.mark.parametrize("order", ["reward", "arm"])
def test_a_sorted_log_teaches_the_rates(order):
    random, rates = np.random.default_rng(0), {"a": 0.1, "b": 0.2, "c": 0.3}
    log = pd.DataFrame({"arm": random.choice(list(rates), 3000)})
    log["reward"] = (random.random(3000) < log.arm.map(rates)).astype(int)
    bandit = Bandit(rates)
    bandit.warm_start(log.sort_values(order))
    assert bandit.choose().scores == pytest.approx(rates, abs=0.05)
    (witness := Bandit(rates, policy=Witness)).warm_start(log.sort_values(order))
    assert_fair(witness.policy.taught, log.reward.to_numpy(), least=3000)


def test_clicks_alone_find_the_best_arm_and_its_rate_and_no_log_reports_a_miss(tmp_path):
    bandit = Bandit(range(3), log=tmp_path / "log.csv")
    play(bandit, 2500, DELAYS["only clicks"])
    decision = bandit.choose()
    assert decision.probabilities[2] > 0.7
    assert decision.scores[2] == pytest.approx(RATES[2], abs=0.05)
    assert {row.reward for row in read_log(tmp_path / "log.csv").rows} == {1, None}


def test_a_click_after_its_inferred_miss_still_counts():
    bandit = witnessed()
    late = bandit.choose()
    play(bandit, 300, DELAYS["only clicks"])
    hits = sum(bandit.policy.taught)
    bandit.learn(late.id, 1)
    assert sum(bandit.policy.taught) == hits + 1


def test_silence_among_graded_answers_is_forgotten_once_a_wrong_one_is_graded():
    bandit, random = witnessed(memory=10), np.random.default_rng(0)
    bandit.warm_start([(None, 0, 1)] * 40)
    grades = [1.0] * 40
    for turn in range(1500):
        decision = bandit.choose()
        if turn == 500:
            assert bandit.status()["inferred"] > 300
            bandit.add_arm("new")
            bandit = copy.deepcopy(bandit)
        if random.random() < 0.15:
            grades.append(float(turn < 500 or random.random() < 0.95))
            bandit.learn(decision.id, grades[-1])
    assert bandit.policy.taught == grades


@pytest.mark.parametrize(("all_graded", "final_rate"), [(0, 1.0), (0, 0.97), (600, 0.95)])
def test_a_bandit_that_has_learned_to_be_right_takes_no_ungraded_answer_for_a_miss(
    all_graded, final_rate
):
    bandit, random = witnessed(), np.random.default_rng(0)
    for turn in range(2000):
        decision = bandit.choose()
        if turn < all_graded or random.random() < 0.2:
            bandit.learn(decision.id, random.random() < min(0.2 + turn / 400, final_rate))
        assert bandit.status()["inferred"] == 0


def test_a_catalogue_forgets_refuted_misses_too():
    items, random = np.random.default_rng(0).normal(size=(30, 2)), np.random.default_rng(1)
    bandit = Bandit(range(30), arm_features=items, shortlist=4)
    for turn in range(600):
        decision = bandit.choose()
        if random.random() < 0.25:
            bandit.learn(decision.id, turn < 250 or random.random() < 0.95)
    scores = bandit.predict([None]).to_numpy()
    assert np.median(scores) > 0.85 and scores.min() > 0.4


@pytest.mark.parametrize("first", [[0.0, 0.1, 0.2], [0.05, 0.05, 0.4]])
def test_an_arm_that_gets_no_clicks_is_left_though_nothing_is_heard(first):
    bandit, rates = Bandit(range(3), policy="ucb"), np.array(first)
    play(bandit, 450, lambda reward, _: 0 if reward else None, rates)
    dead = 0 if not first[0] else 2
    rates[dead], before = 0, bandit.predict([None]).iloc[0, dead]
    play(bandit, 250, lambda reward, _: 0 if reward else None, rates)
    assert bandit.predict([None]).iloc[0, dead] <= max(0.8 * before, 0.05)


@pytest.mark.parametrize("before", ["a test of one miss", "misses that stop", "a log of clicks"])
def test_only_clicks_are_noticed_whatever_came_before(before):
    bandit = witnessed()
    if before == "a log of clicks":
        bandit.warm_start([(None, 0, 1)] * 300)
    else:
        play(
            bandit,
            1 if "one" in before else 300,
            lambda reward, _: 0,
            RATES * ("one" not in before),
        )
    paid, _ = play(bandit, 800, DELAYS["only clicks"])
    assert_fair(bandit.policy.taught[320:], paid, least=300)


def test_silent_decisions_that_expire_with_no_reward_are_misses_too(monkeypatch):
    clock = itertools.count(1.7e9, 30)
    monkeypatch.setattr(time, "time", lambda: next(clock))
    paid, _ = play(bandit := witnessed(expire_after=100), 900, lambda paid, _: 0 if paid else None)
    assert_fair(bandit.policy.taught[20:], paid, least=700)


def test_a_daily_upload_of_clicks_is_learned_from_the_next_decision_on():
    bandit, random = witnessed(), np.random.default_rng(0)
    for size in 300, 500, 300:
        day = bandit.choose_batch([None] * size)
        clicked = [each.id for each in day if random.random() < 0.15]
        bandit.learn_batch(clicked, [1] * len(clicked))
    bandit.choose()
    assert 1050 < len(bandit.policy.taught) <= 1100


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_warm_start_from_its_own_log_repeats_no_inferred_miss(tmp_path):
    bandit = witnessed(log=tmp_path / "log.csv")
    late = bandit.choose()
    play(bandit, 400, DELAYS["only clicks"])
    before = bandit.status(), bandit.policy.rounds
    bandit.warm_start(tmp_path / "log.csv")
    assert (bandit.status(), bandit.policy.rounds) == before
    bandit.learn(late.id, 1)


@pytest.mark.parametrize("name", ["only clicks", "slow misses of any delay"])
def test_a_copy_holds_and_infers_as_the_original_does(name):
    _, late = play(bandit := Bandit(range(3)), 400, DELAYS[name])
    twin = copy.deepcopy(bandit)
    assert twin.status() == bandit.status()
    for each in bandit, twin:
        each.learn_batch(*zip(*late, strict=True))
    assert twin.status() == bandit.status()
    assert twin.predict([None]).equals(bandit.predict([None]))


def test_only_a_bandit_without_a_window_has_a_ceiling(monkeypatch):
    monkeypatch.setattr(learner, "MOST_PENDING", 20)
    monkeypatch.setattr(learner, "LEAST_ROOM", 10)
    patient, bounded = witnessed(expire_after=600), witnessed()
    for bandit in patient, bounded:
        bandit.choose_batch([None] * 50)
    assert (patient.pending, patient.status()["dropped"]) == (50, 0)
    assert (bounded.pending, bounded.status()["dropped"]) == (20, 30)

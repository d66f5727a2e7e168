"""Workers that open one store are one bandit."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.store.workers import (
    ARMS,
    CONTEXTS,
    assert_same_state,
    kinds,
    maps,
    pass_time,
    take_turns,
)
from torchbandits import Bandit, UnknownError
from torchbandits.bandit import store
from torchbandits.data import journal, read_log
from torchbandits.policies.catalogue import POLICIES

QUICK = ("stacking", "thompson", "alexp")


@pytest.mark.parametrize(
    "policy", [p if p in QUICK else pytest.param(p, marks=pytest.mark.slow) for p in POLICIES]
)
def test_workers_that_take_turns_hold_the_same_state(worker, policy):
    first, second, idle = (worker(policy=policy, horizon=100) for _ in range(3))
    take_turns([first, second], CONTEXTS[:36])
    waiting = first.choose_batch(CONTEXTS[36:41], [None, ["a", "b"], None, None, None])
    second.learn_batch([decision.id for decision in waiting[:2]], [1, 0])
    first.learn(waiting[2].id, 1)
    assert (idle.pending, idle.policy.rounds) == (2, 39)
    assert_same_state(first, second, idle, worker(policy=policy, horizon=100))


def test_a_worker_chooses_with_what_another_has_learned(worker):
    teacher, pupil = (worker(features=None, policy="greedy") for _ in range(2))
    pupil.choose()
    decisions = teacher.choose_batch([None] * 30, [[arm] for arm in ARMS] * 10)
    teacher.learn_batch([each.id for each in decisions], [each.arm == "b" for each in decisions])
    assert pupil.choose().probabilities == {"a": 0, "b": 1, "c": 0}


def test_a_reward_sent_to_two_workers_at_once_is_learned_once(worker):
    workers, together = [worker(), worker()], threading.Barrier(2)

    def send(bandit, id):
        together.wait()
        try:
            return bandit.learn(id, 1) is None
        except UnknownError:
            return False

    with ThreadPoolExecutor(2) as pool:
        for decision in workers[0].choose_batch(CONTEXTS[:10]):
            assert sum(pool.map(send, workers, [decision.id] * 2)) == 1
    assert [bandit.policy.rounds for bandit in workers] == [10, 10]


@pytest.mark.parametrize("policy", ["uniform", "thompson"])
def test_workers_draw_independently_with_one_seed(worker, policy):
    def draws(bandit):
        return [(d.arm, d.propensity) for d in bandit.choose_batch([CONTEXTS[0]] * 30)]

    worker(policy=policy).choose(CONTEXTS[0])
    first, second = worker(policy=policy), worker(policy=policy)
    assert draws(first) != draws(second)


def test_workers_that_are_forked_from_an_open_bandit_are_independent(worker):
    bandit, context = worker(policy="uniform"), multiprocessing.get_context("fork")
    bandit.choose(CONTEXTS[0])
    found = context.SimpleQueue()

    def work():
        found.put([decision.arm for decision in bandit.choose_batch(CONTEXTS[:30])])

    children = [context.Process(target=work) for _ in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]
    assert found.get() != found.get()
    assert bandit.pending == 61


def test_workers_may_make_a_store_at_the_same_moment(worker):
    together = threading.Barrier(4)

    def start(context):
        together.wait()
        return worker().choose(context).id

    with ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(start, CONTEXTS[:4]))
    worker().learn_batch(ids, [1] * 4)


def test_opening_replays_only_what_follows_the_snapshot(worker, monkeypatch):
    monkeypatch.setattr(store, "SNAPSHOT_EVERY", 16)
    first, behind = worker(), worker()
    take_turns([first], CONTEXTS[:1])
    assert behind.pending == 0
    take_turns([first], CONTEXTS[1:45])
    replayed, apply = [], store.Store._apply
    monkeypatch.setattr(store.Store, "_apply", lambda *a: (replayed.extend(a[1]), apply(*a)))
    reopened = worker()
    assert 0 < len(replayed) < 16
    monkeypatch.setattr(store, "PAGE", 20)
    monkeypatch.setattr(journal, "PAGE", 20)
    assert_same_state(first, reopened, behind)
    assert len(replayed) < 32


def test_the_oldest_decisions_of_all_workers_expire_once(worker, address):
    first, second = (worker(max_pending=3, expired_reward=0) for _ in range(2))
    for context in CONTEXTS[:4]:
        first.choose(context)
        second.choose(context)
    first.expire()
    assert (first.pending, first.policy.rounds, kinds(address)["drop"]) == (3, 5, 5)
    assert_same_state(first, second)


def test_a_reward_that_was_in_time_is_replayed_however_late(worker, monkeypatch):
    first = worker(expire_after=60)
    rewarded, forgotten = first.choose_batch(CONTEXTS[:2])
    first.learn(rewarded.id, 1)
    pass_time(monkeypatch, 61)
    second = worker(expire_after=60)
    assert (second.expire(), first.expire(), first.pending, second.policy.rounds) == (1, 0, 0, 1)
    with pytest.raises(UnknownError):
        first.learn(forgotten.id, 1)


def test_a_saved_bandit_begins_a_store_and_a_store_can_be_saved(address, tmp_path):
    alone = Bandit(ARMS, maps(), policy="evidence")
    take_turns([alone], CONTEXTS[:10])
    waiting = alone.choose(CONTEXTS[10])
    alone.save(tmp_path / "old")
    with Bandit.load(tmp_path / "old", maps(), store=address) as stored:
        for bandit in alone, stored:
            bandit.learn(waiting.id, 1)
        stored.save(tmp_path / "new")
    assert [row.id for row in read_log(address).rows] == [waiting.id]
    assert_same_state(alone, Bandit.load(tmp_path / "new", maps()))


@pytest.mark.slow
def test_workers_agree_on_rows_that_drift_and_on_real_rewards(worker):
    workers = [worker(features=None, policy="stacking", reward="real") for _ in range(3)]
    for turn, x in enumerate(CONTEXTS[:400]):
        row = {"size": x[0] * (1 + turn // 300 * 50), "city": f"city {turn % (3 + turn // 40)}"}
        decision = workers[turn % 2].choose(row | ({"late": x[1]} if turn > 280 else {}))
        workers[turn % 3 % 2].learn(decision.id, 100 * x[0] * (decision.arm == "a"))
    assert_same_state(*workers, worker(features=None, policy="stacking", reward="real"))

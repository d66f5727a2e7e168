"""A store in service: late rewards, erasing, new settings, backups, poolers and frozen workers."""

import multiprocessing
import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest
from torch import nn

from tests.bandit.test_operating import visit
from tests.store.workers import (
    ARMS,
    CONTEXTS,
    assert_same_state,
    kinds,
    locking,
    pass_time,
    query,
    take_turns,
)
from torchbandits import Bandit, StoreError
from torchbandits.bandit import files
from torchbandits.data import journal
from torchbandits.data.journal import Journal, read_store


def only_clicks(workers, rounds):
    """Every fifth decision is clicked, a little later. Returns the ids that were not."""
    ids = []
    for turn in range(rounds):
        ids.append(workers[turn % 2].choose(CONTEXTS[turn]).id)
        if turn % 5 == 2:
            workers[turn % 3 % 2].learn(ids.pop(-3), 1)
    return ids


def test_workers_agree_on_held_and_inferred_misses(worker, address, monkeypatch):
    monkeypatch.setattr("torchbandits.bandit.store.SNAPSHOT_EVERY", 32)
    workers = [worker(policy="stacking") for _ in range(2)]
    only_clicks(workers, 50)
    assert workers[0].status()["held"] > 0
    assert_same_state(*workers, worker(policy="stacking"))
    silent = only_clicks(workers, 80)
    assert workers[0].status()["inferred"] > 80
    workers[1].learn_batch(silent[:2], [1, 0])
    assert_same_state(*workers, worker(policy="stacking"))
    assert [row.reward for row in read_store(address).rows].count(0) == 1


def test_a_snapshot_holds_no_pending_context(worker, address):
    bandit = worker()
    waiting = bandit.choose_batch(CONTEXTS[:300])
    bandit.remove_map("relu")
    with closing(Journal(address, create=False)) as opened:
        contents = files.from_bytes(opened.snapshot()[1], "it")
    assert len(contents.codec.blob) == CONTEXTS[0].nbytes  # the first, by which maps are checked
    worker().learn_batch([each.id for each in waiting], [1] * 300)


def test_a_snapshot_may_take_many_rows(worker, address, monkeypatch):
    monkeypatch.setattr(journal, "PART", 1_000)
    take_turns([bandit := worker()], CONTEXTS[:3])
    assert query(address, "SELECT count(*) FROM torchbandits_snapshots")[0][0] > 3
    assert_same_state(bandit, worker())


def test_an_earlier_decision_is_learned_on_todays_maps(worker):
    first, second = worker(), worker()
    take_turns([first], CONTEXTS[:3])
    waiting = first.choose(CONTEXTS[3])
    first.remove_map("plain")
    first.learn(waiting.id, 1)
    assert_same_state(first, second)


@pytest.mark.filterwarnings("ignore:left out")
def test_no_table_holds_a_pruned_context(worker, address):
    def tables():
        names = "journal", "arrivals", "snapshots"
        return repr([query(address, f"SELECT * FROM torchbandits_{name}") for name in names])

    bandit, other = (worker(features=None, policy="stacking") for _ in range(2))
    ids = [bandit.choose(visit(number)).id for number in range(40)]
    other.learn_batch(ids[:39], [0, 1, 0] * 13)
    assert "secret7x" in tables()
    assert bandit.prune(ids=[ids[7], ids[39]]) == 2
    assert ["secret7x" in tables(), "secret39x" in tables(), "secret8x" in tables()] == [0, 0, 1]
    assert other.prune(older_than=0) == 38
    assert "user" not in tables() and "secret" not in tables()
    assert_same_state(bandit, other, worker(features=None, policy="stacking"))
    assert bandit.policy.rounds == 39


@pytest.mark.filterwarnings("ignore:left out")
def test_a_decision_is_pruned_even_before_it_has_reached_the_journal(worker, address):
    bandit = worker(features=None, policy="uniform")
    bandit._keeper.journal.takes_arrivals = True
    _, arrived = (bandit.choose(visit(number)).id for number in range(2))
    assert bandit.prune(ids=[arrived]) == 1
    assert "secret1x" not in repr(query(address, "SELECT * FROM torchbandits_journal"))


def test_a_store_with_other_settings_takes_the_rewards_in_flight(worker, address, tmp_path):
    old = worker()
    take_turns([old], CONTEXTS[:20])
    waiting = old.choose_batch(CONTEXTS[20:23])
    with Bandit(ARMS, {"plain": nn.Identity()}, policy="ucb", store=tmp_path / "new.db") as new:
        new.warm_start(address)
        assert (new.policy.rounds, new.pending) == (20, 3)
    with Bandit(ARMS, {"plain": nn.Identity()}, policy="ucb", store=tmp_path / "new.db") as new:
        new.learn_batch([each.id for each in waiting], [1, 0, 1])
        assert new.policy.rounds == 23


@pytest.mark.parametrize("more", [0, 3])
def test_a_worker_follows_a_store_that_was_restored_from_a_backup(tmp_path, more):
    def copy(source, target):
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new)

    def opened():
        return Bandit(ARMS, {"plain": nn.Identity()}, store=tmp_path / "store.db")

    take_turns([bandit := opened()], CONTEXTS[:2])
    copy(tmp_path / "store.db", tmp_path / "backup.db")
    take_turns([bandit], CONTEXTS[2:4])
    copy(tmp_path / "backup.db", tmp_path / "store.db")
    take_turns([opened()], CONTEXTS[4 : 4 + more])
    take_turns([bandit], CONTEXTS[8:9])
    assert bandit.policy.rounds == 3 + more
    assert_same_state(bandit, opened())


def uniform(address, **arguments):
    return Bandit(ARMS, policy="uniform", store=address, **arguments)


@pytest.mark.postgres
def test_a_choice_does_not_wait_for_the_lock(server):
    address = server.new_database()
    with uniform(f"{address}&timeout=0.2", expire_after=0.001) as bandit:
        bandit.choose()
        time.sleep(1.1)  # so that it would like to expire that one
        with locking(address):
            bandit.choose_batch([None] * 3)
            with pytest.raises(StoreError, match="lock"):
                bandit.expire()
        assert bandit.status()["decisions"] == 4


@pytest.mark.postgres
def test_workers_agree_when_decisions_commit_out_of_order(server):
    address = server.new_database()
    with uniform(address) as slow, uniform(address) as quick:
        quick.choose()
        with slow._keeper.journal.transaction(lock=None):
            early = slow.choose()
            quick.learn(quick.choose().id, 1)
        quick.learn(early.id, 0)
        assert_same_state(slow, quick, uniform(address))
        assert read_store(address).rows[-1].id == early.id


@pytest.mark.postgres
def test_the_databases_clock_decides_what_expires(server, monkeypatch):
    address = server.new_database()
    with uniform(address, expire_after=60) as bandit:
        decision, later = bandit.choose(), time.time() + 3_600
        monkeypatch.setattr(time, "time", lambda: later)
        assert bandit.expire() == 0
        bandit.learn(decision.id, 1)


@pytest.mark.postgres
def test_an_idle_connection_that_the_server_has_closed_costs_no_call(server):
    with uniform(server.new_database() + "&options=-cidle_session_timeout%3D300") as bandit:
        decision = bandit.choose()
        time.sleep(0.6)
        bandit.learn(decision.id, 1)


@pytest.mark.postgres
def test_workers_share_a_pooler_and_leave_no_setting_on_it(server):
    with server.pooled(server.new_database()) as address:
        workers = [uniform(address) for _ in range(3)]
        take_turns(workers, CONTEXTS[:40])
        assert kinds(address)["reward"] == 40
        assert workers[0]._keeper.journal.run("SHOW lock_timeout") == [("0",)]


@pytest.mark.postgres
def test_a_frozen_worker_loses_the_lock(server):
    def freeze():
        with locking(address):
            os.kill(os.getpid(), signal.SIGSTOP)

    address = server.new_database() + "&timeout=4"
    with uniform(address) as bandit:
        decision = bandit.choose()
        (child := multiprocessing.get_context("fork").Process(target=freeze)).start()
        os.waitpid(child.pid, os.WUNTRACED)
        try:
            bandit.learn(decision.id, 1)
        finally:
            child.kill()


class Slow(nn.Module):
    seconds = 0

    def forward(self, x):
        time.sleep(Slow.seconds)
        return x


@pytest.mark.postgres
def test_a_long_backlog_of_expiries_keeps_the_lock(server, monkeypatch):
    address, window = (
        server.new_database() + "&timeout=4",
        {"expire_after": 60, "expired_reward": 0},
    )
    with Bandit(ARMS, {"slow": Slow()}, store=address, sample=CONTEXTS, **window) as bandit:
        waiting = bandit.choose_batch(CONTEXTS[:300])
        pass_time(monkeypatch, 61)
        monkeypatch.setattr(Slow, "seconds", 0.01)
        bandit.learn(waiting[0].id, 1)
        assert bandit.policy.rounds == 300

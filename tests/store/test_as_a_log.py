"""A store is read as a log, and can be pruned."""

import time

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from tests.data import arbitrary
from tests.store.workers import (
    ARMS,
    CONTEXTS,
    assert_same_state,
    kinds,
    maps,
    pass_time,
    right,
    take_turns,
)
from torchbandits import Bandit, UnknownError
from torchbandits.bandit import store
from torchbandits.bandit.inputs import snapshot
from torchbandits.bandit.pending import Ticket
from torchbandits.data import read_log
from torchbandits.data.journal import REWARD, Entry, Journal, read_store


def test_any_context_and_arm_come_back_as_given(address):
    journal, written = Journal(address, create=True), []
    journal.create("", [], b"")

    @settings(max_examples=40, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(arbitrary.contexts, st.lists(arbitrary.arms, min_size=1, max_size=3, unique_by=str))
    def make(context, arms):
        id = str(len(written))
        written.append(Ticket(id, time.time(), arms[0], 1 / 3, tuple(arms), snapshot(context)))

    make()
    entries = store._entries_of(written, 0)
    with journal.transaction():
        journal.append(0, entries + [Entry(REWARD, 0, entry.id, 0.1) for entry in entries])
    contents = [Entry(*row[1:-1]).contents() for row in journal.read(1)][: len(written)]
    replayed = [Ticket.of(record | {"id": "", "time": 0}, codec, ()) for record, codec in contents]
    for ticket, again, row in zip(written, replayed, read_store(address).rows, strict=True):
        for found in again.context, row.context:
            arbitrary.assert_same(found, ticket.context)
        for found in (again.arm, again.offered), (row.arm, row.available):
            arbitrary.assert_same(found, (ticket.arm, ticket.offered))
        assert (row.propensity, row.reward, row.decided) == (1 / 3, 0.1, ticket.time)
    journal.close()


def test_the_log_holds_the_rewarded_decisions_in_their_types(worker, address):
    bandit = worker(["01", 1, " a"], features=None, policy="uniform")
    contexts = [{"zip": "01234", "n": 1}, {"zip": "NA", "n": 2.0}, {"zip": "$5", "n": None}]
    first, second, _ = bandit.choose_batch(contexts, [["01"], [1, " a"], None])
    bandit.learn_batch([second.id, first.id], [0, 1])
    rows = read_log(address).rows
    found = [(row.id, row.context, row.arm, row.available, row.reward) for row in rows]
    assert repr(found) == repr(
        [
            (first.id, contexts[0], "01", ("01",), 1.0),
            (second.id, contexts[1], second.arm, (1, " a"), 0.0),
        ]
    )
    assert read_log(address, last_rows=2).rows == rows[1:]


def test_an_image_comes_back_and_teaches_a_warm_start(worker, address):
    class Colour(nn.Module):
        def forward(self, images):
            return torch.tensor([image.getpixel((0, 0)) for image in images]).float()

    image = Image.new("RGB", (3, 2), (9, 8, 7))
    first, second = (worker(features={"colour": Colour()}) for _ in range(2))
    second.learn(first.choose(image).id, 1)
    np.testing.assert_array_equal(read_store(address).rows[0].context, image)
    (heir := Bandit(ARMS, {"colour": Colour()}, policy="evidence")).warm_start(address)
    assert heir.choose(image).scores == pytest.approx(first.choose(image).scores)


def test_a_late_click_puts_the_record_right_once(worker, address):
    first, second = (worker(max_pending=1, expired_reward=0) for _ in range(2))
    late, lost, waiting = first.choose_batch(CONTEXTS[:3])
    first.expire()
    assert [row.reward for row in read_store(address).rows] == [0, 0, None]
    second.learn_batch([late.id, waiting.id], [1, 1])
    with pytest.raises(UnknownError):
        first.learn(late.id, 1)
    found = [(row.id, row.reward) for row in read_store(address).rows]
    assert found == [(late.id, 1), (lost.id, 0), (waiting.id, 1)]
    assert first.policy.rounds == 3


def test_a_click_is_taken_even_by_the_call_that_expires_its_decision(worker, address, monkeypatch):
    bandit = worker(expire_after=60, expired_reward=0)
    late = bandit.choose(CONTEXTS[0])
    pass_time(monkeypatch, 61)
    bandit.learn(late.id, 1)
    assert [row.reward for row in read_store(address).rows] == [1]


def test_a_warm_start_from_a_store_is_one_from_its_rows(worker, address):
    bandit, decisions, rewards = worker(policy="uniform"), [], []
    for context in CONTEXTS[:40]:  # each at a time of its own
        decisions.append(bandit.choose(context))
        rewards.append(decisions[-1].arm == right(context))
        bandit.learn(decisions[-1].id, rewards[-1])
    from_store, from_rows = Bandit(ARMS, maps()), Bandit(ARMS, maps())
    from_store.warm_start(address)
    arms = [[each.arm] for each in decisions]
    again = [from_rows.choose(x, arm).id for x, arm in zip(CONTEXTS, arms, strict=False)]
    from_rows.learn_batch(again, rewards)
    found, expected = (each.predict(CONTEXTS[:5]).to_numpy() for each in (from_store, from_rows))
    assert found == pytest.approx(expected, abs=1e-4)


def test_what_holds_no_log_is_named(worker, address):
    Journal(address, create=True).about()
    with pytest.raises(ValueError, match="holds no bandit's store"):
        read_log(address)
    worker().choose(CONTEXTS[0])
    with pytest.raises(ValueError, match="no rewarded decision yet"):
        read_log(address)


def test_pruning_keeps_the_state_and_all_that_is_recent_or_pending(worker, address, monkeypatch):
    bandit, asleep, twin = worker(), worker(), worker()
    slow, waiting = bandit.choose_batch(CONTEXTS[:2])
    assert asleep.pending == 2
    take_turns([bandit], CONTEXTS[2:8])
    pass_time(monkeypatch, 100)
    bandit.learn(slow.id, 1)
    assert twin.pending == 1
    assert (bandit.prune(older_than=200), bandit.prune(older_than=50)) == (0, 6)
    assert [row.id for row in read_store(address).rows] == [slow.id, waiting.id]
    assert kinds(address) == {"decision": 2, "reward": 1, "state": 2}
    asleep.learn(waiting.id, 1)
    assert (bandit.pending, bandit.policy.rounds) == (0, 8)
    assert_same_state(bandit, asleep, twin, worker())

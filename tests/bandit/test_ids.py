"""No id is issued twice."""

import multiprocessing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchbandits import Bandit, UnknownError
from torchbandits.bandit.pending import Ids


def test_a_decision_lost_in_a_crash_cannot_take_the_reward_of_a_new_one(tmp_path):
    bandit = Bandit(["a"], policy="uniform")
    bandit.save(tmp_path / "saved")
    lost, loaded = bandit.choose(), Bandit.load(tmp_path / "saved")
    new = loaded.choose()
    with pytest.raises(UnknownError):
        loaded.learn(lost.id, 0)
    loaded.learn(new.id, 1)


def test_forked_workers_issue_ids_of_their_own():
    bandit, context = Bandit(["a"], policy="uniform"), multiprocessing.get_context("fork")
    found = context.SimpleQueue()
    for _ in range(2):
        worker = context.Process(target=lambda: found.put(bandit.choose().id))
        worker.start()
        worker.join()
    assert len({found.get(), found.get(), bandit.choose().id}) == 3


@given(st.lists(st.sets(st.integers(0, 19)), max_size=3))
def test_exactly_the_ids_that_were_added_are_known(batches):
    other, ids, restored = Ids(), Ids(), Ids()
    issued = [other.new() for _ in range(20)]
    for batch in batches:
        ids.add(issued[serial] for serial in batch)
    restored.restore(ids.record())
    assert {serial for serial in range(20) if issued[serial] in restored} == set().union(*batches)

"""Comparing the workers of a store, and looking at its database from outside."""

from contextlib import closing, contextmanager

import torch

from tests.bandit.routing import ARMS, CONTEXTS, maps, right
from torchbandits.bandit.storage.saving import RANDOM, pack_state
from torchbandits.data.journal.database import Database

__all__ = ["ARMS", "CONTEXTS", "maps", "right"]


def take_turns(workers, contexts):
    """Each decision is rewarded through the next worker."""
    for turn, context in enumerate(contexts):
        decision = workers[turn % len(workers)].choose(context)
        workers[(turn + 1) % len(workers)].learn(decision.id, decision.arm == right(context))


def serve_batch(bandit, contexts):
    decisions = bandit.choose_batch(contexts)
    rewards = [each.arm == right(x) for each, x in zip(decisions, contexts, strict=True)]
    bandit.learn_batch([each.id for each in decisions], rewards)
    return decisions, rewards


def state_of(bandit):
    """All that a saved file would hold, but for what is a worker's own."""
    state = bandit._current().state
    state.pending.columns.clear()
    record, codec, tensors = pack_state(state)
    del record["pending"]["ids"], record["settings"], tensors[RANDOM]
    return record, codec.blob, tensors


def assert_same_state(first, *others):
    record, blob, tensors = state_of(first)
    for other_record, other_blob, other_tensors in map(state_of, others):
        assert other_record == record
        assert other_blob == blob
        torch.testing.assert_close(other_tensors, tensors, rtol=0, atol=0, equal_nan=True)


@contextmanager
def locking(address):
    with closing(Database(address, create=True)) as database, database.locked() as connection:
        yield connection


def query(address, statement):
    with locking(address) as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def kinds(address):
    """How many entries of each kind the journal holds."""
    return dict(query(address, "SELECT kind, count(*) FROM torchbandits_journal GROUP BY kind"))


def impatient(address):
    if "://" in address:
        return f"{address}&timeout=0.05"
    return f"sqlite:///{address}?timeout=0.05"

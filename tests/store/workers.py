"""Comparing the workers of a store, and looking at its database from outside."""

import json
import time
from contextlib import closing, contextmanager

import torch

from tests.bandit.routing import ARMS, CONTEXTS, maps, right
from torchbandits.bandit.saving import pack
from torchbandits.data.database import database_at
from torchbandits.data.journal import Journal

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
    """All that a saved file would hold, but for times, and for what is a worker's own."""
    bandit.status()
    record, codec, tensors = pack(bandit._current())
    del record["pending"]["ids"], record["settings"], record["kept"], tensors["random"]
    tensors.pop("kept", None)
    return timeless(json.loads(json.dumps(record))), codec.blob, tensors


def timeless(record):
    if isinstance(record, dict):
        return {key: timeless(value) for key, value in record.items() if key != "time"}
    return list(map(timeless, record)) if isinstance(record, list) else record


def assert_same_state(first, *others):
    record, blob, tensors = state_of(first)
    for other_record, other_blob, other_tensors in map(state_of, others):
        assert other_record == record
        assert other_blob == blob
        torch.testing.assert_close(other_tensors, tensors, rtol=0, atol=0, equal_nan=True)


@contextmanager
def locking(address):
    database = database_at(address, create=True)
    with closing(database), database.transaction():
        yield database


def query(address, statement):
    with locking(address) as database:
        return database.run(statement)


def kinds(address):
    """How many entries of each kind the journal holds."""
    both = "SELECT kind FROM torchbandits_journal UNION ALL SELECT kind FROM torchbandits_arrivals"
    return dict(query(address, f"SELECT kind, count(*) FROM ({both}) AS entries GROUP BY kind"))


def pass_time(monkeypatch, seconds):
    """On the database's clock, whichever that is."""
    later = time.time() + seconds
    monkeypatch.setattr(Journal, "now", lambda journal: later)


def impatient(address):
    if "://" in address:
        return f"{address}&timeout=0.05"
    return f"sqlite:///{address}?timeout=0.05"

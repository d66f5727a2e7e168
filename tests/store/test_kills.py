"""Four workers are killed at random under load, and nothing that they acknowledged is lost."""

import multiprocessing
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest

from tests.store.workers import ARMS, CONTEXTS, assert_same_state, maps, query, right, take_turns
from torchbandits import Bandit, UnknownError
from torchbandits.bandit import store
from torchbandits.bandit.decisions import Request
from torchbandits.bandit.learner import Rebuilt
from torchbandits.bandit.pending import Ticket
from torchbandits.data.journal import Entry

WORKERS = 4


def work(address, answers, seed):
    """Writes a line after each call has returned, and rewards any worker's latest decisions."""
    chance, recent = random.Random(seed), []
    bandit = Bandit(ARMS, maps(), store=address)
    with answers.open("a", buffering=1) as written, answers.open() as read:
        while True:
            context = chance.choice(CONTEXTS)
            decision = bandit.choose(context)
            written.write(f"decision {decision.id} {int(decision.arm == right(context))}\n")
            lines = [line.split() for line in read if line.startswith("d") and line[-1] == "\n"]
            recent = [*recent, *lines][-6:]
            batch = chance.sample(recent, min(len(recent), chance.choice([1, 1, 2])))
            with suppress(UnknownError):
                bandit.learn_batch([line[1] for line in batch], [int(line[2]) for line in batch])
                written.write("".join(f"reward {id} {reward}\n" for _, id, reward in batch))


def run_with_kills(address, answers, kills):
    chance, context = random.Random(kills), multiprocessing.get_context("fork")

    def start():
        process = context.Process(target=work, args=(address, answers, chance.random()))
        process.start()
        return process

    def end(process):
        process.kill()
        process.join()
        return process.exitcode

    workers = [start() for _ in range(WORKERS)]
    try:
        for _ in range(kills):
            size = answers.stat().st_size + chance.randrange(100, 1_200)
            while answers.stat().st_size < size:
                assert all(process.is_alive() for process in workers)
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.01))
            assert end(workers.pop(chance.randrange(WORKERS))) == -signal.SIGKILL
            workers.append(start())
    finally:
        codes = list(map(end, workers))
    assert codes == [-signal.SIGKILL] * WORKERS


def fed_by(entries):
    """One bandit without a store, which is given each entry in turn."""
    bandit = Bandit(ARMS, maps())
    for entry in entries:
        if entry.kind == "decision":
            record, codec = entry.contents()
            ticket = Ticket.of(record | {"id": entry.id, "time": entry.time}, codec, tuple(ARMS))
            learner = bandit._current()
            if bandit.policy is None:
                learner.apply([Rebuilt(learner.source.started(Request(ticket.context)))])
            learner.apply([ticket])
        elif entry.kind == "reward":
            bandit.learn(entry.id, entry.reward)
    return bandit


@pytest.mark.parametrize("kills", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_killed_workers_lose_and_repeat_nothing(address, tmp_path, monkeypatch, kills):
    monkeypatch.setattr(store, "SNAPSHOT_EVERY", 16)  # so that kills meet snapshots too
    take_turns([Bandit(ARMS, maps())], CONTEXTS[:20])  # each fork would load the kernels again
    (answers := tmp_path / "answers").touch()
    run_with_kills(address, answers, kills)

    with Bandit(ARMS, maps(), store=address) as last:
        last.status()  # moves the last decisions into the journal
    lines = [line.split() for line in answers.read_text().splitlines()]
    columns = ", ".join(Entry._fields)
    rows = query(address, f"SELECT {columns} FROM torchbandits_journal ORDER BY position")
    entries = [Entry(*row) for row in rows]
    for kind in "decision", "reward":
        acknowledged = Counter(id for each, id, _ in lines if each == kind)
        stored = Counter(entry.id for entry in entries if entry.kind == kind)
        print(f"{acknowledged.total()} of {stored.total()} {kind}s were acknowledged")
        assert set(acknowledged.values()) == set(stored.values()) == {1}
        assert acknowledged <= stored
        assert (stored - acknowledged).total() <= 2 * (kills + WORKERS)
    sent = {id: float(reward) for _, id, reward in lines}
    assert all(entry.reward == sent[entry.id] for entry in entries if entry.kind == "reward")
    with Bandit(ARMS, maps(), store=address) as reopened:
        assert_same_state(reopened, fed_by(entries))

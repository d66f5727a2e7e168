"""A call that the database refuses leaves no trace, and can be tried again."""

import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
from torch import nn

from tests.data.test_log_file import disk_full_at
from tests.store.postgres import PASSWORD
from tests.store.workers import (
    ARMS,
    CONTEXTS,
    assert_same_state,
    impatient,
    kinds,
    locking,
    query,
    take_turns,
)
from torchbandits import Bandit, StoreError
from torchbandits.data.database import database_at

NO_ROOM = """
CREATE OR REPLACE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS
$$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on the disk'; END $$;
CREATE CONSTRAINT TRIGGER no_room AFTER INSERT ON torchbandits_arrivals
INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION no_room();
CREATE CONSTRAINT TRIGGER no_room AFTER INSERT ON torchbandits_journal
INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION no_room()
"""


@contextmanager
def full_disk(address):
    """Both fail at the commit. A server's disk cannot be filled from here, so it is told to."""
    if "://" in address:
        query(address, NO_ROOM)
        yield "disk"
        query(address, "DROP FUNCTION no_room CASCADE")
        return
    with disk_full_at(Path(f"{address}-wal").stat().st_size):
        yield "disk"


@contextmanager
def locked(address):
    with locking(address):
        yield "lock"


@pytest.mark.parametrize("trouble", [full_disk, locked])
def test_each_call_fails_whole_and_succeeds_later(worker, address, trouble):
    bandit, witness = worker(store=impatient(address)), worker(spare_features={"new": nn.Tanh()})
    take_turns([bandit], CONTEXTS[:3])
    ids = [decision.id for decision in bandit.choose_batch(CONTEXTS[3:8])]
    calls = [
        lambda: bandit.choose(CONTEXTS[8]),
        lambda: bandit.learn_batch(ids, [1] * 5),
        lambda: bandit.add_arm("d"),
        lambda: bandit.add_map("new", nn.Tanh()),
    ]
    if trouble is locked and "://" in address:  # there a choice needs no lock
        calls.pop(0)()
    for call in calls:
        before = kinds(address)
        with trouble(address) as cause, pytest.raises(StoreError, match=f"the store .*: .*{cause}"):
            call()
        assert kinds(address) == before
        assert_same_state(bandit, witness)
        call()
    assert (witness.pending, witness.policy.rounds, witness.arms) == (1, 8, [*ARMS, "d"])
    assert "new" in witness.weights()
    assert_same_state(bandit, witness)


class Fragile(nn.Module):
    calls_left = -1

    def forward(self, x):
        self.calls_left -= 1
        if self.calls_left == 0:
            raise KeyboardInterrupt
        return x


def test_a_batch_that_is_interrupted_teaches_nothing(worker):
    fragile = Fragile()
    bandit, witness = worker(features={"map": fragile}), worker(features={"map": Fragile()})
    take_turns([bandit], CONTEXTS[:9])
    ids = [decision.id for decision in witness.choose_batch(CONTEXTS[9:14])]
    fragile.calls_left = 4
    with pytest.raises(KeyboardInterrupt):
        bandit.learn_batch(ids, [1] * 5)
    assert (bandit.pending, bandit.policy.rounds) == (5, 9)
    bandit.learn_batch(ids, [1] * 5)
    assert_same_state(bandit, witness)


def test_bad_input_writes_nothing(worker, address):
    bandit = worker()
    id, before = bandit.choose(CONTEXTS[0]).id, kinds(address)
    for call in (
        lambda: bandit.choose("a string"),
        lambda: bandit.choose(CONTEXTS[0], ["z"]),
        lambda: bandit.learn(id, 2),
        lambda: bandit.learn([id], 1),
        lambda: bandit.learn_batch([id, id], [1, 1]),
        lambda: bandit.learn_batch([id, "' OR ''='\0"], [1, 1]),
        lambda: bandit.add_arm("a"),
        lambda: bandit.add_map("plain", nn.Identity()),
        lambda: bandit.prune(-1),
    ):
        with pytest.raises(ValueError):
            call()
    assert (kinds(address), bandit.pending) == (before, 1)


@pytest.mark.postgres
def test_a_restart_of_the_server_loses_nothing(server):
    with Bandit(ARMS, policy="uniform", store=server.new_database()) as bandit:
        first, second = bandit.choose_batch([None] * 2)
        server.control("stop")
        for _ in range(2):
            with pytest.raises(StoreError, match=r"cannot use the store postgresql://tester@"):
                bandit.learn(first.id, 1)
        server.control("start")
        bandit.learn(first.id, 1)
        server.control("restart")
        bandit.learn(second.id, 1)
        assert (bandit.pending, bandit.policy.rounds) == (0, 2)


def test_text_reaches_the_database_only_as_parameters(worker, monkeypatch):
    text, statements = "x'); DROP TABLE torchbandits_journal; --", []
    bandit = worker([text], features={text: nn.Identity()}, max_pending=1, expired_reward=0)
    database = bandit._keeper.journal.database
    execute = database._execute
    monkeypatch.setattr(database, "_execute", lambda *a: statements.append(a[0]) or execute(*a))
    late, _ = bandit.choose_batch([{text: text}] * 2)
    bandit.learn(late.id, 1)
    bandit.add_arm(text * 2)
    bandit.prune(0)
    assert {statement.split()[0] for statement in statements} > {"SELECT", "INSERT", "DELETE"}
    assert not any("DROP" in statement or late.id in statement for statement in statements)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:{secret}@/db?host={folder}",
        "postgresql://me@/db?host={folder}&password={secret}",
        "postgresql://me:a@{secret}@/db?host={folder}",
        "postgresql://me:{secret}/db?host={folder}",
        "postgresql://me:{secret}@/db?host={folder}&timeout=soon",
        "postgresql:/me:{secret}@/db",
        "mysql://me:{secret}@/db",
        "host={folder} password={secret}",
    ],
)
def test_no_error_shows_a_password(url, tmp_path):
    """Each names a folder for its socket, in which no server listens."""
    with pytest.raises((StoreError, ValueError)) as caught:
        Bandit(ARMS, store=url.format(secret=PASSWORD, folder=tmp_path))
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "keys"),
    [
        ("postgres://me:p%40ss/w?rd@[::1]:6432/db", {"password": "p@ss/w?rd", "host": "::1"}),
        ("postgresql+psycopg://me@db.example:6432/db?sslmode=require", {"sslmode": "require"}),
        ("postgresql://me@/db?port=6432&options=-csearch_path%3Da", {"options": "-csearch_path=a"}),
    ],
)
def test_a_url_gives_the_keys_of_its_connection(url, keys):
    """Nothing connects until the first statement."""
    pytest.importorskip("psycopg")
    expected = {"user": "me", "port": "6432", "dbname": "db"} | keys
    assert database_at(url, create=False).keys.items() >= expected.items()


@pytest.mark.postgres
def test_no_file_or_log_holds_a_password(server, tmp_path, caplog):
    url = server.new_database()
    caplog.set_level("DEBUG", "psycopg")
    with pytest.raises(StoreError, match="authentication failed") as caught:
        Bandit(ARMS, store=url.replace(PASSWORD, PASSWORD * 2))
    with Bandit(ARMS, store=url, tensorboard=tmp_path) as bandit:
        bandit.learn(bandit.choose().id, 1)
        bandit.save(tmp_path / "saved")
    written = [path.read_bytes() for path in tmp_path.iterdir()]
    written += query(url, "SELECT state FROM torchbandits_snapshots")[0]
    assert not any(PASSWORD.encode() in data for data in written)
    assert PASSWORD not in caplog.text + str(caught.value)


def test_a_file_of_another_kind_is_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("not a database\n" * 100)
    with pytest.raises(StoreError, match="not a database"):
        Bandit(ARMS, store=path)
    assert path.read_text() == "not a database\n" * 100
    with pytest.raises(FileNotFoundError, match="no folder"):
        Bandit(ARMS, store=tmp_path / "missing" / "store.db")


def test_missing_entries_are_noticed(worker, address):
    take_turns([worker()], CONTEXTS[:3])
    query(address, "DELETE FROM torchbandits_journal WHERE position = 6")
    with pytest.raises(ValueError, match="damaged"):
        worker()

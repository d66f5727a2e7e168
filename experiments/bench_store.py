"""A store's cost: one decision and its reward, reopening, and several workers at once."""

import argparse
import itertools
import multiprocessing
import os
import socket
import sqlite3
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import digit_rows
import timing
from bench_decision import in_turns
from digit_rows import Rows, decide
from torch import nn

from torchbandits import Bandit
from torchbandits.bandit.store import SNAPSHOT_EVERY
from torchbandits.data.database import database_at

MAPS = {"one linear map": lambda: {"plain": nn.Identity()}, "the default maps": lambda: None}
WARM_UP = 512  # decisions, after which the features' statistics are settled
BATCH = 256
ROUND_TRIP = 0.002  # seconds, to a server that is not on this machine
CHOICES = 10  # for each reward
SECONDS = 5.0  # for each number of workers


def digits() -> Rows:
    return itertools.cycle(digit_rows.digits())


def opened(store: str | Path | None, maps: str = "one linear map") -> Bandit:
    return Bandit(range(10), MAPS[maps](), store=store)


def decide_in_batches(bandit: Bandit, rows: Rows, count: int) -> None:
    for start in range(0, count, BATCH):
        contexts, labels = zip(*itertools.islice(rows, min(BATCH, count - start)), strict=True)
        decisions = bandit.choose_batch(contexts)
        rewards = [each.arm == label for each, label in zip(decisions, labels, strict=True)]
        bandit.learn_batch([each.id for each in decisions], rewards)


@contextmanager
def new_file(arguments: argparse.Namespace) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        yield str(Path(folder) / "store.db")


@contextmanager
def new_schema(arguments: argparse.Namespace) -> Iterator[str]:
    schema = f"bench_store_{os.getpid()}"
    with closing(database_at(arguments.postgres, create=False)) as database:
        database.run(f"CREATE SCHEMA {schema}")
        try:
            yield with_keys(arguments.postgres, options=f"-csearch_path={schema}")
        finally:
            database.run(f"DROP SCHEMA {schema} CASCADE")


def with_keys(url: str, **keys: object) -> str:
    return url + ("&" if "?" in url else "?") + urlencode(keys)


def bare_database(file: str) -> sqlite3.Connection:
    """Its commits are as durable as a store's."""
    connection = sqlite3.connect(file)
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE bare (number)"
    )
    return connection


def commit(connection: sqlite3.Connection, times: int = 1) -> None:
    for _ in range(times):
        connection.execute("INSERT INTO bare VALUES (1)")
        connection.commit()


def decide_and_commit(bare: sqlite3.Connection, bandit: Bandit, rows: Rows, count: int) -> None:
    for x, label in itertools.islice(rows, count):
        decision = bandit.choose(x)
        commit(bare)
        bandit.learn(decision.id, decision.arm == label)
        commit(bare)


def warmed(bandit: Bandit) -> tuple[Bandit, Rows]:
    decide_in_batches(bandit, rows := digits(), WARM_UP)
    return bandit, rows


def speed_row(maps: str, arguments: argparse.Namespace) -> list[str]:
    """A round is slower after a wait for the disk, so the two parts cost more together."""
    with (
        new_file(arguments) as file,
        opened(file, maps) as stored,
        closing(bare_database(f"{file}.bare")) as bare,
    ):
        players = [
            partial(decide, *warmed(opened(None, maps))),
            lambda count: commit(bare, 2 * count),
            partial(decide_and_commit, bare, *warmed(opened(None, maps))),
            partial(decide, *warmed(stored)),
        ]
        for play in players:  # until the files' logs have stopped growing
            play(WARM_UP // 2)
        memory, commits, both, store = seconds = in_turns(players, arguments)
    ratios = f"{both / store:.2f}", f"{(memory + commits) / store:.2f}"
    return [maps, *map(timing.duration, seconds), *ratios]


def speed(arguments: argparse.Namespace) -> str:
    header = [
        "Maps",
        "In memory",
        "Two bare commits",
        "Both",
        "Store",
        "Both ÷ store",
        "Sum ÷ store",
    ]
    return timing.markdown_table(header, [speed_row(maps, arguments) for maps in MAPS])


def reopening(arguments: argparse.Namespace) -> str:
    """Opening replays what follows the snapshot, so it is timed all along the way to the next."""
    table, rows, done = [], digits(), 0
    with new_file(arguments) as file, opened(file) as bandit:
        for rewards in arguments.rewards // 10, arguments.rewards:
            decide_in_batches(bandit, rows, rewards - done)
            done, seconds = rewards + SNAPSHOT_EVERY // 2, []
            for _ in range(SNAPSHOT_EVERY // 2 // BATCH):
                decide_in_batches(bandit, rows, BATCH)
                reopen = timing.measure(lambda: opened(file).close(), 1, clock=arguments.clock)
                seconds.append(reopen.seconds)
            times = map(timing.duration, (statistics.mean(seconds), max(seconds)))
            size = Path(file).stat().st_size / timing.MEGABYTE
            table.append([f"{rewards:,}", *times, f"{size:,.0f} MB"])
    return timing.markdown_table(["Rewards", "Mean", "Longest", "File"], table)


def work(store: str, rows: Rows, together: Barrier, results: Queue) -> None:
    with opened(store) as bandit:
        together.wait()
        count, start, end = 0, time.process_time(), time.perf_counter() + SECONDS
        while time.perf_counter() < end:
            for x, label in itertools.islice(rows, CHOICES):
                decision = bandit.choose(x)
                is_right = decision.arm == label
            bandit.learn(decision.id, is_right)
            count += CHOICES
    results.put((count, time.process_time() - start))


def workers_cell(store: str, workers: int, rows: Rows) -> str:
    context = multiprocessing.get_context("fork")
    together, results = context.Barrier(workers), context.Queue()
    for _ in range(workers):
        context.Process(target=work, args=(store, rows, together, results)).start()
    counts, seconds = zip(*(results.get(timeout=60) for _ in range(workers)), strict=True)
    return f"{sum(counts) / SECONDS:,.0f} ({timing.duration(sum(seconds) / sum(counts))})"


def throughput(arguments: argparse.Namespace) -> str:
    """Decisions a second, a tenth of them rewarded, and in brackets the CPU time for each."""
    table, rows = [], digits()
    stores: dict[str, Any] = {"SQLite": (new_file, nullcontext)}
    if arguments.postgres:
        stores["PostgreSQL, 2 ms away"] = new_schema, far_away
    for name, (new_store, reach) in stores.items():
        cells = []
        for workers in 1, 2, 4:  # each on a store of its own, in the same state
            with new_store(arguments) as store, opened(store) as bandit:
                decide_in_batches(bandit, rows, 10 * WARM_UP)
                decide(bandit, rows, 20)  # each fork would load the kernels again
                with reach(store) as address:
                    cells.append(workers_cell(address, workers, rows))
        table.append([name, *cells, f"{os.getloadavg()[0]:.1f}"])
    return timing.markdown_table(["", "1 worker", "2 workers", "4 workers", "Load"], table)


def relay(source: socket.socket, target: socket.socket, delay: float) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            if delay:
                time.sleep(delay)
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)


def serve_as_proxy(listener: socket.socket, keys: dict[str, Any]) -> None:
    """Passes each connection on to the server, and delays what the client sends."""
    host, port = keys["host"], int(keys.get("port", 5432))
    while True:
        client = listener.accept()[0]
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if host.startswith("/"):
            (server := socket.socket(socket.AF_UNIX)).connect(f"{host}/.s.PGSQL.{port}")
        else:
            server = socket.create_connection((host, port))
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for ends in (client, server, ROUND_TRIP), (server, client, 0):
            threading.Thread(target=relay, args=ends).start()


@contextmanager
def far_away(store: str) -> Iterator[str]:
    keys, context = database_at(store, create=False).keys, multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (proxy := context.Process(target=serve_as_proxy, args=(listener, keys))).start()
        try:
            yield with_keys(store, host="127.0.0.1", port=listener.getsockname()[1])
        finally:
            proxy.kill()


if __name__ == "__main__":
    options = timing.parser(__doc__)
    options.add_argument("--folder", help="for the SQLite files; by default the temporary one")
    options.add_argument("--postgres", help="the URL of a database in which to make a schema")
    options.add_argument("--rewards", type=int, default=100_000, help="before reopening")
    timing.print_tables(options, {"speed": speed, "reopening": reopening, "workers": throughput})

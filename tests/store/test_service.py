"""The example service, started by its documented command and driven over HTTP."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from torchbandits.data import read_log

ROOT = Path(__file__).parents[2]
COMMAND = "uvicorn examples.service:app --host 127.0.0.1 --port 8000 --workers 2"
PATIENCE = 240  # seconds


@contextmanager
def service(store):
    """The test binds the socket itself, so that it can reach no other server."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        slow_start = ["--timeout-worker-healthcheck", str(PATIENCE), "--timeout-keep-alive", "600"]
        command = [sys.executable, "-m", *shlex.split(COMMAND), "--fd", str(listening.fileno())]
        process = subprocess.Popen(
            [*command, *slow_start],
            cwd=ROOT,
            env=os.environ | {"STORE": store},
            pass_fds=[listening.fileno()],
            start_new_session=True,
        )
        try:
            yield process, listening.getsockname()[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def send(connection, path, body=None):
    method, headers = "GET" if body is None else "POST", {"Content-Type": "application/json"}
    connection.request(method, path, body and json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, json.load(response)


def connect_to_both(process, port):
    """A connection stays with the worker that accepted it."""
    found, deadline = {}, time.monotonic() + PATIENCE
    while len(found) < 2:
        assert process.poll() is None and time.monotonic() < deadline
        connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        if found.setdefault(send(connection, "/status")[1]["worker"], connection) is not connection:
            connection.close()
            time.sleep(0.05)
    return list(found.values())


def test_the_command_is_the_documented_one():
    for page in "docs/store.md", "examples/service.py":
        assert COMMAND in (ROOT / page).read_text()


@pytest.mark.slow
def test_either_worker_takes_any_reward_and_a_kill_loses_none(address):
    sent = {}
    with service(address) as started:
        first, second = connect_to_both(*started)
        for hour in range(12):
            _, decision = send(first, "/choose", {"device": "phone", "hour": hour})
            reward = {"id": decision["id"], "reward": int(decision["section"] == "sport")}
            status, answer = send(second, "/learn", reward)
            assert (status, answer["worker"] != decision["worker"]) == (200, True)
            assert send(first, "/learn", reward)[0] == 404
            sent[reward["id"]] = reward["reward"]
            first, second = second, first
        _, waiting = send(first, "/choose", {"device": "laptop", "hour": 0})
        assert send(second, "/learn", {"id": waiting["id"], "reward": 7})[0] == 422
        one, other = (send(connection, "/status")[1] for connection in (first, second))
        assert (one["pending"], one["weights"]) == (1, other["weights"])
        first.close()
        second.close()
    assert {row.id: row.reward for row in read_log(address).rows} == sent

"""The commands read a bandit's store as they read a log."""

import json
from pathlib import Path

import pytest

from tests.store.conftest import address, server, worker  # noqa: F401
from tests.store.postgres import PASSWORD
from tests.store.workers import CONTEXTS, serve_batch
from torchbandits.harness import rank


def test_the_commands_rank_and_replay_a_store(worker, address, shell, monkeypatch):  # noqa: F811
    serve_batch(worker(policy="uniform"), CONTEXTS[:300])
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    path = f"path='{address.replace(f':{PASSWORD}', '')}'"
    ranked = shell.call(rank.main, f"log.{path}", "features=linear", "hydra.run.dir=ranked")
    assert ranked.code == 0, ranked.err
    report = json.loads(Path("ranked/ranking.json").read_text())
    assert (report["rows"], report["leaders"]) == (300, ["linear"])
    replayed = shell.run("env=replay", f"env.{path}", "features=linear", "horizon=20", "policy=ucb")
    assert replayed.code == 0, replayed.err


@pytest.mark.parametrize("given", ["log.path='{url}'", "log.path=${{oc.env:STORE}}"])
def test_a_command_refuses_a_password_that_it_would_save(shell, tmp_path, monkeypatch, given):
    url = f"postgresql://me:{PASSWORD}@/db?host={tmp_path}"
    monkeypatch.setenv("STORE", url)
    refusal = shell.refusal(given.format(url=url), main=rank.main)
    assert "PGPASSWORD" in refusal
    assert PASSWORD not in refusal

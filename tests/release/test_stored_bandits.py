"""Bandits, stores and logs of every release open whole, and go on learning."""

import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.release import cases
from torchbandits import Bandit
from torchbandits.data import read_log

BANDITS = cases.each_of(cases.BANDITS)
CHANGED_ESTIMATOR = 0.04  # how far scores of 0 or 1 may move, on average, under a new estimator


def close_to(expected):
    return pytest.approx(expected, rel=2e-3, abs=2e-3)


def expectation(unpack, name):
    expected = unpack(name)
    if not name.startswith("0.1.0"):
        return expected
    shown = json.loads((cases.FIXTURES / "0.1.0/shown.json").read_text(encoding="utf-8"))
    pending = [(BANDITS[name].saved_at - 1, *expected["pending"])]
    return shown[name.partition("/")[2]] | {"pending": pending}


def assert_is_whole(bandit, case, expected, version):
    shown = case.shown(bandit)
    assert (shown["arms"], shown["waiting"]) == (expected["arms"], expected["waiting"])
    assert shown["weights"] == close_to(expected["weights"])
    now, then = (
        pd.DataFrame(each["scores"])[shown["arms"]].to_numpy() for each in (shown, expected)
    )
    if version == "0.2.0" and "policy" not in case.arguments:
        unit = np.ptp(then) if case.arguments.get("reward") == "real" else 1
        assert np.abs(np.subtract(now, then)).mean() <= CHANGED_ESTIMATOR * unit
    else:
        assert now == close_to(then)


def assert_goes_on(bandit, case, expected):
    before = bandit.choose(case.context(5000)).scores
    for step, id, arm in expected["pending"]:
        case.pay(bandit, step, id, arm)
    for step in range(case.saved_at, case.saved_at + 15):
        case.play(bandit, step)
    after = bandit.choose(case.context(5000)).scores
    assert np.isfinite(list(after.values())).all()
    assert after != before


@pytest.mark.parametrize("name", BANDITS)
def test_a_saved_bandit_opens_whole_and_goes_on(unpack, name):
    case, expected = BANDITS[name], expectation(unpack, name)
    Bandit.load("bandit.safetensors", case.maps()).save("again.safetensors")
    bandit = Bandit.load("again.safetensors", case.maps())
    history = bandit._current().source.model.history.memory
    assert [example.reward for example in history] == expected["history"]
    assert_is_whole(bandit, case, expected, name[:5])
    assert_goes_on(Bandit.load("bandit.safetensors", case.maps()), case, expected)


@pytest.mark.filterwarnings("ignore:.*keeps its own arms")
@pytest.mark.parametrize("name", cases.STORES)
def test_a_store_opens_whole_and_goes_on(unpack, name):
    case, expected = cases.STORES[name], unpack(f"0.2.0/{name}")
    with case.make(store="store.db") as bandit, case.make(store="store.db") as other:
        assert bandit.policy.rounds == case.saved_at - case.waiting + 1  # and one has expired
        if "policy" in case.arguments:
            assert_is_whole(bandit, case, expected, "0.2.0")
        else:  # its rewards are all in the journal, and today's default learns them its own way
            assert (bandit.arms, bandit.pending) == (expected["arms"], expected["waiting"])
            now = bandit.predict([case.context(5000 + n) for n in range(12)]).to_numpy().ravel()
            assert np.corrcoef(now, pd.DataFrame(expected["scores"]).to_numpy().ravel())[0, 1] > 0.8
        assert_goes_on(other, case, expected)
        assert bandit.weights() == other.weights()


def test_a_worker_that_is_refused_leaves_an_old_store_as_it_was(unpack):
    unpack("0.2.0/store")
    with pytest.raises(ValueError, match="made with policy"):
        cases.STORES["store"].make(store="store.db", policy="ucb")
    with closing(sqlite3.connect("store.db")) as database:
        assert database.execute("SELECT format FROM torchbandits_store").fetchall() == [(1,)]


def test_a_log_of_the_second_release_is_read_whole(unpack):
    unpack("0.2.0/log")
    assert_holds_rows(read_log("log.csv"), cases.SECOND_LOGS["log"].saved_at - 1)


def assert_holds_rows(log, count):
    """Row i of the log is step i of `cases.row`."""
    contexts = log.contexts.astype(object).where(log.contexts.notna(), None)
    assert contexts.to_dict("records") == [cases.row(step) for step in range(count)]
    arms = [log.arms[position] for position in log.arm]
    assert log.reward.tolist() == [cases.reward(*played, "binary") for played in enumerate(arms)]


def test_a_log_is_read_whole(unpack):
    unpack("0.1.0/log")
    log = read_log("log.csv")
    assert_holds_rows(log, cases.FIRST_LOGS["log"].saved_at - 1)
    with Path("log.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [log.arms[position] for position in log.arm] == [row["arm"] for row in rows]
    assert log.propensity.tolist() == pytest.approx([float(row["propensity"]) for row in rows])


def test_a_log_takes_more_rows(unpack):
    unpack("0.1.0/log")
    first = cases.FIRST_LOGS["log"].saved_at - 1
    with Bandit(cases.ARMS, cases.plain_map(), policy="uniform", log="log.csv") as bandit:
        for step in range(first, first + 5):
            cases.FIRST_LOGS["log"].play(bandit, step)
    assert_holds_rows(read_log("log.csv"), first + 5)


def test_a_log_that_was_begun_without_columns_for_its_matrices_takes_more_rows(unpack):
    unpack("0.1.0/log_of_matrices")
    case = cases.FIRST_LOGS["log_of_matrices"]
    with case.make(log="log.csv") as bandit:
        case.begin(bandit)
    shapes = [getattr(row.context, "shape", None) for row in read_log("log.csv").rows]
    assert shapes == [None] * 5 + [(2, 3)] * 5


def test_a_log_teaches_what_its_rows_do(unpack):
    unpack("0.1.0/log")
    log = read_log("log.csv")
    outcomes = enumerate(zip(log.arm.tolist(), log.reward.tolist(), strict=True))
    rows = [(cases.row(step), log.arms[arm], reward) for step, (arm, reward) in outcomes]
    scores = []
    for source in ("log.csv", rows):
        bandit = Bandit(cases.ARMS, cases.plain_map(), policy="ucb")
        bandit.warm_start(source)
        scores.append(bandit.choose(cases.row(100)).scores)
    assert scores[0] == close_to(scores[1])
    assert len(set(scores[0].values())) == len(cases.ARMS)

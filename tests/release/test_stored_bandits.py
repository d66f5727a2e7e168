"""Bandits and logs that version 0.1.0 stored open whole, and go on as they would have."""

import csv
from pathlib import Path

import pytest

from tests.release import cases
from torchbandits import Bandit
from torchbandits.data import read_log


def close_to(expected):
    return pytest.approx(expected, rel=2e-3, abs=2e-3)


def assert_goes_on(bandit, name, expected):
    assert bandit.pending == expected["waiting"]
    assert bandit.weights() == close_to(expected["weights"])
    rounds = cases.BANDITS[name].go_on(bandit, expected["pending"])
    for turn, (now, then) in enumerate(zip(rounds, expected["rounds"], strict=True)):
        for key in ("scores", "widths", "probabilities", "weights"):
            assert now[key] == close_to(then[key]), f"{key}, {turn} rounds after the load"
        assert (now["arm"], now["certified"]) == (then["arm"], then["certified"])


@pytest.mark.parametrize("name", cases.BANDITS)
def test_a_saved_bandit_goes_on(unpack, name):
    expected = unpack(name)
    assert_goes_on(Bandit.load("bandit.safetensors", cases.BANDITS[name].maps()), name, expected)


@pytest.mark.parametrize("name", ["default_maps_early", "known_noise", "alexp_early"])
def test_it_still_does_after_it_is_saved_again(unpack, name):
    expected, maps = unpack(name), cases.BANDITS[name].maps
    Bandit.load("bandit.safetensors", maps()).save("again.safetensors")
    assert_goes_on(Bandit.load("again.safetensors", maps()), name, expected)


def assert_holds_rows(log, count):
    """Row i of the log is step i of `cases.row`."""
    contexts = log.contexts.astype(object).where(log.contexts.notna(), None)
    assert contexts.to_dict("records") == [cases.row(step) for step in range(count)]
    arms = [log.arms[position] for position in log.arm]
    assert log.reward.tolist() == [cases.reward(*played, "binary") for played in enumerate(arms)]


def test_a_log_is_read_whole(unpack):
    unpack("log")
    log = read_log("log.csv")
    assert_holds_rows(log, cases.LOGS["log"].saved_at - 1)
    with Path("log.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [log.arms[position] for position in log.arm] == [row["arm"] for row in rows]
    assert log.propensity.tolist() == pytest.approx([float(row["propensity"]) for row in rows])


def test_a_log_takes_more_rows(unpack):
    unpack("log")
    first = cases.LOGS["log"].saved_at - 1
    with Bandit(cases.ARMS, cases.plain_map(), policy="uniform", log="log.csv") as bandit:
        for step in range(first, first + 5):
            cases.LOGS["log"].play(bandit, step)
    assert_holds_rows(read_log("log.csv"), first + 5)


def test_a_log_that_was_begun_without_columns_for_its_matrices_takes_more_rows(unpack):
    unpack("log_of_matrices")
    cases.LOGS["log_of_matrices"].begin(log="log.csv")[0].close()
    shapes = [getattr(row.context, "shape", None) for row in read_log("log.csv").rows]
    assert shapes == [None] * 5 + [(2, 3)] * 5


def test_a_log_teaches_what_its_rows_do(unpack):
    unpack("log")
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

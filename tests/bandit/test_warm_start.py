"""Which rows of a log a warm start learns."""

import pandas as pd
import pytest
from torch import nn

from torchbandits import Bandit
from torchbandits.data import read_log

MAPS = {"plain": nn.Identity()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


def bandit_of(arms="abc", **arguments):
    return Bandit(list(arms), MAPS, policy="ucb", floor=0.9, **arguments)


def serve(bandit, count):
    for number in range(count):
        bandit.learn(bandit.choose([number, 1.0]).id, number % 2)


def test_a_bandit_skips_the_rows_of_its_own_log(path):
    serve(bandit := bandit_of(log=path), 10)
    with pytest.warns(UserWarning, match="skipped 10 of the log's 10 rows, which were learned"):
        bandit.warm_start(path)
    assert bandit.policy.rounds == 10


def test_a_loaded_bandit_learns_just_what_came_after_it_was_saved(path, tmp_path):
    serve(lost := bandit_of(log=path), 10)
    late, unrewarded = lost.choose([1, 2.0]), lost.choose([2, 1.0])
    lost.save(tmp_path / "saved")
    lost.learn(late.id, 1)
    serve(lost, 4)
    bandit = Bandit.load(tmp_path / "saved", MAPS)
    with pytest.warns(UserWarning, match="skipped 10 of the log's 15"):
        bandit.warm_start(path)
    assert (bandit.policy.rounds, bandit.pending) == (15, 1)
    assert bandit.choose([3, 1.0]).scores == pytest.approx(lost.choose([3, 1.0]).scores, abs=1e-4)
    bandit.learn(unrewarded.id, 0)


def test_another_bandits_row_is_learned_once_however_often_it_comes(path, tmp_path):
    serve(other := bandit_of(log=path), 10)
    (bandit := bandit_of()).warm_start([path, path])
    assert bandit.policy.rounds == 10
    bandit.save(tmp_path / "saved")
    serve(other, 3)
    with pytest.warns(UserWarning, match="skipped 10 of the log's 13"):
        (bandit := Bandit.load(tmp_path / "saved", MAPS)).warm_start(read_log(path).rows)
    assert bandit.policy.rounds == 13


def test_rows_of_a_retired_arm_are_counted_and_wait_for_its_return(path):
    serve(bandit_of(log=path), 30)
    bandit, retired = bandit_of("ab"), int(read_log(path).pulls[2])
    with pytest.warns(UserWarning, match=f"skipped {retired} of the log's 30 rows.*'c'"):
        bandit.warm_start(path)
    assert bandit.policy.rounds == 30 - retired
    with pytest.warns(UserWarning, match="skipped"):
        bandit.warm_start(path)
    bandit.add_arm("c")
    with pytest.warns(UserWarning, match="learned already"):
        bandit.warm_start(path)
    assert bandit.policy.rounds == 30
    with pytest.raises(LookupError, match="no arm"):
        bandit_of("xy").warm_start(path)


@pytest.mark.parametrize("source", ["frame", "file", "rows"])
def test_arms_that_pandas_has_made_floats_are_whole_numbers(source, path):
    frame = pd.DataFrame({"x": [0.3, 0.1, 0.5], "arm": [1, None, 2], "reward": [0, 1, 1]}).dropna()
    frame.to_csv(path, index=False)
    rows = [({"x": x}, arm, reward) for x, arm, reward in frame.to_numpy()]
    (bandit := bandit_of([1, 2])).warm_start({"frame": frame, "file": path, "rows": rows}[source])
    scores = bandit.choose({"x": 0.5}).scores
    assert scores[2] > scores[1]

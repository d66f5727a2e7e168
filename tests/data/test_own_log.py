"""The log that `Bandit` writes gives its contexts back, whatever their shape or their columns."""

import csv
import resource
import stat

import numpy as np
import pytest
import torch
from torch import nn

from torchbandits import Bandit
from torchbandits.data import read_log


class Recording(nn.Module):
    """The sum of a context's entries. It keeps the last batch that it was given."""

    def forward(self, x):
        self.batch = x
        return x.flatten(1).sum(-1, keepdim=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


def logging_bandit(path, **arguments):
    return Bandit(["a", "b"], {"sum": Recording()}, policy="uniform", log=path, **arguments)


def serve(bandit, contexts):
    for context in contexts:
        bandit.learn(bandit.choose(context).id, 1)


def logged_rows(path):
    frame = read_log(path).contexts
    rows = frame.astype(object).where(frame.notna(), "").to_dict("records")
    return [{name: cell for name, cell in row.items() if cell != ""} for row in rows]


@pytest.mark.parametrize("shape", [(6,), (2, 3), (3, 2), (1, 1), (11, 1, 2)])
def test_an_array_comes_back_in_its_shape(path, shape):
    contexts = np.random.default_rng(0).normal(size=(4, *shape))
    with logging_bandit(path) as bandit:
        serve(bandit, contexts)
    log, warmed, ranked = read_log(path), Recording(), Recording()
    assert log.context_names[0] == ".".join("0" * len(shape))
    np.testing.assert_array_equal(log.arrays(), contexts)
    Bandit(["a", "b"], {"sum": warmed}, policy="ucb").warm_start(path)
    log.features({"sum": ranked})
    assert warmed.batch.shape[1:] == ranked.batch.shape[1:] == shape
    assert any(torch.allclose(warmed.batch[-1].double(), torch.tensor(x)) for x in contexts)


def test_an_array_of_another_shape_is_logged_without_its_entries(path):
    with logging_bandit(path) as bandit, pytest.warns(UserWarning, match=r"\(3, 2\)") as caught:
        serve(bandit, [np.ones((2, 3)), np.ones((3, 2)), np.ones((3, 2))])
    assert sum("incomplete" in str(warning.message) for warning in caught) == 1
    assert len(read_log(path)) == 3
    with pytest.raises(ValueError, match=r"row 3 .* no context"):
        read_log(path).arrays()


def test_an_array_too_large_for_a_table_leaves_the_log_readable(path):
    with logging_bandit(path) as bandit, pytest.warns(UserWarning, match="left out"):
        serve(bandit, [np.ones((101, 100))])
    assert read_log(path).context_names == []


ROWS = [
    {"age": 30.0, "note": 'two\r\nlines, one "quoted"'},
    {"age": 41.0},
    {"plan": "paid", "age": 52.0},
    {"note": "=1+1", "visits": 3.0, "size, in cm": 2.5},
    {"age": 63.0, "plan": "free"},
]


def test_a_new_column_widens_the_log(path):
    with logging_bandit(path) as bandit:
        serve(bandit, ROWS[:3])
    with logging_bandit(path) as bandit:
        serve(bandit, ROWS[3:])
    with path.open(encoding="utf-8", newline="") as file:
        table = list(csv.reader(file))
    assert [len(row) for row in table] == [12] * 6
    assert table[1][8] == ROWS[0]["note"]
    assert logged_rows(path)[1:] == ROWS[1:]


def test_widening_keeps_a_link_and_the_files_mode(path, tmp_path):
    target = tmp_path / "target.csv"
    target.touch(0o640)
    path.symlink_to(target)
    with logging_bandit(path) as bandit:
        serve(bandit, ROWS[1:])
    assert path.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert logged_rows(target) == ROWS[1:]


def test_a_second_writer_follows_the_widened_log(path):
    with logging_bandit(path) as first:
        serve(first, ROWS[1:2])
        with logging_bandit(path) as second:
            serve(first, ROWS[2:3])
            serve(second, ROWS[3:4])
            serve(first, ROWS[4:])
    assert logged_rows(path) == ROWS[1:]


def test_a_full_disk_while_widening_leaves_the_log_and_the_decision(path):
    with logging_bandit(path) as bandit:
        serve(bandit, ROWS[1:2])
        before, decision = path.read_bytes(), bandit.choose(ROWS[2])
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before), limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                bandit.learn(decision.id, 1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
        bandit.learn(decision.id, 1)
    assert logged_rows(path) == ROWS[1:3]


def test_columns_past_the_limit_are_left_out(path, monkeypatch):
    monkeypatch.setattr("torchbandits.data.log_writer.MAX_COLUMNS", 9)
    with logging_bandit(path) as bandit, pytest.warns(UserWarning, match="visits"):
        serve(bandit, [ROWS[2], {"age": 1.0, "visits": 3.0}])
    assert logged_rows(path) == [ROWS[2], {"age": 1.0}]


def test_a_log_of_rows_refuses_a_vector(path):
    with logging_bandit(path) as bandit:
        serve(bandit, ROWS[1:2])
    with logging_bandit(path) as bandit, pytest.raises(ValueError, match="start a new log"):
        serve(bandit, [np.ones(2)])

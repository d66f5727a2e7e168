"""The log that `Bandit` writes gives its contexts back, whatever their shape or their columns."""

import time

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.data import arbitrary
from torchbandits import Bandit
from torchbandits.data import LogRow, read_log
from torchbandits.data.csv_log import LogWriter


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


def logged_contexts(path, **options):
    return [row.context for row in read_log(path, **options).rows]


CONTEXTS = arbitrary.contexts | arbitrary.nested_rows


@given(st.lists(st.tuples(CONTEXTS, arbitrary.arms, CONTEXTS), min_size=3, max_size=6))
@settings(max_examples=12, phases=[Phase.generate])  # shrinking a failure would take minutes
def test_any_contexts_and_arms_come_back_equal(tmp_path_factory, decisions):
    path = tmp_path_factory.mktemp("logs") / "log.csv"
    rows = [
        LogRow(f"{n}-a", arm, 1 / 3, -0.1, context, (arm,), 1.5, 2.25, "s", n, 0.5, features)
        for n, (context, arm, features) in enumerate(decisions)
    ]
    for batch in rows[:1], rows[1:3], rows[3:]:
        LogWriter(path).write(batch)
    log = read_log(path)
    assert [log.arms[arm] for arm in log.arm] == [str(row.arm) for row in rows]
    for found, row in zip(log.rows, rows, strict=True):
        for field, value in zip(found, row, strict=True):
            arbitrary.assert_same(field, value)


def test_a_bandits_strings_stay_strings(path):
    names = ["a", "a ", "", 7, "07"]
    rows = [{"code": word, "count": 2**60 + n} for n, word in enumerate(arbitrary.AWKWARD * 2)]
    with Bandit(names, {"sum": Recording()}, policy="uniform", log=path) as bandit:
        serve(bandit, rows)
    log = read_log(path)
    assert {row.arm for row in log.rows} == set(names)
    assert log.contexts.to_dict("records") == logged_contexts(path) == rows
    heir = Bandit(names, {"sum": Recording()}, policy="ucb")
    heir.warm_start(path)
    assert heir.policy.rounds == len(rows)


def test_a_row_has_the_time_of_the_decision_and_of_the_reward(path, monkeypatch):
    with logging_bandit(path) as bandit:
        monkeypatch.setattr(time, "time", lambda: 1_000.5)
        decision = bandit.choose()
        monkeypatch.setattr(time, "time", lambda: 4_000.25)
        bandit.learn(decision.id, 1)
    (row,) = read_log(path).rows
    assert (row.id, row.decided, row.rewarded) == (decision.id, 1_000.5, 4_000.25)


def test_rows_do_not_grow_with_the_catalogue(tmp_path):
    def logged(items, **arguments):
        path = tmp_path / f"{items}{len(arguments)}.csv"
        with Bandit(range(items), policy="uniform", log=path, **arguments) as bandit:
            serve(bandit, [None])
        return read_log(path).rows[0].available, path.stat().st_size

    assert logged(3)[0] == (0, 1, 2)
    assert logged(2_000) == (2_000, pytest.approx(logged(200)[1], abs=25))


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


def test_an_array_of_another_shape_comes_back_too_but_fits_no_table(path):
    with logging_bandit(path) as bandit:
        serve(bandit, [np.ones((2, 3)), np.ones((3, 2)), np.ones((101, 100))])
    assert [each.shape for each in logged_contexts(path)] == [(2, 3), (3, 2), (101, 100)]
    with pytest.raises(ValueError, match=r"row 3 .* no context"):
        read_log(path).arrays()


def test_a_context_past_the_limit_on_lines_leaves_the_log_readable(path, monkeypatch):
    monkeypatch.setattr("torchbandits.limits.MAX_LINE_CHARACTERS", 400)
    with logging_bandit(path) as bandit, pytest.warns(UserWarning, match="left out"):
        serve(bandit, [{"x": 1, "note": "short"}, {"x": 2, "note": '"' * 200}])
    assert logged_contexts(path) == [{"x": 1, "note": "short"}, None]


ROWS = [{"zip": "01234", "size": 2.5}, {"zip": "NA", "size": 3.5, "note": 'two\r\n"lines"'}]


def test_a_log_that_a_spreadsheet_or_pandas_has_saved_is_the_same(path):
    with logging_bandit(path) as bandit:
        serve(bandit, ROWS)
    assert logged_contexts(pd.read_csv(path)) == ROWS
    pd.read_csv(path).to_csv(path, sep=";", decimal=",", index=False, encoding="utf-8-sig")
    assert logged_contexts(path) == ROWS


FIRST_FORMAT = (
    "torchbandits_log,id,time,arm,propensity,reward,available,context.zip,context.size\r\n"
    '1,0-a,2026-01-01T00:00:00.000+00:00,\'=a,0.5,1.0,"[""=a"", ""b""]","$5\nor so",1\r\n'
    "1,1-b,2026-01-01T00:00:01.000+00:00,b,0.5,0.0,,10115,\r\n"
)


def test_a_log_of_format_1_keeps_its_rows_and_takes_typed_ones(path):
    path.write_bytes(FIRST_FORMAT.encode())
    old = [{"zip": "$5\nor so", "size": 1}, {"zip": "10115"}]
    assert logged_contexts(path) == old
    with logging_bandit(path) as bandit:
        assert path.read_bytes() == FIRST_FORMAT.encode()
        serve(bandit, ROWS)
    assert logged_contexts(path) == old + ROWS
    assert logged_contexts(path, last_rows=3) == old[1:] + ROWS
    first = read_log(path).rows[0]
    assert (first.arm, first.available, first.decided) == ("=a", ("=a", "b"), None)


def test_a_later_format_is_refused(path):
    path.write_text(FIRST_FORMAT.replace("1,1-b", "4,1-b"))
    with pytest.raises(ValueError, match="row 3 of the log is not in format 3"):
        read_log(path)

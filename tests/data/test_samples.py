"""Decisions that still wait, or were never answered, do not bias a log."""

import numpy as np
import pandas as pd
import pytest

from torchbandits.data import LogRow, read_log
from torchbandits.data.csv_log import LogWriter
from torchbandits.evaluation import snips

COUNT, RATE = 3_000, 0.2
CLICKS = 1.0 * (np.arange(COUNT) % 5 == 0)


def heard(click_wait, miss_wait, rewards=CLICKS, silent_too=False):
    """One decision a second, as a log holds them at the end: in the order of their rewards."""
    times = np.arange(COUNT) + 0.5 + np.where(rewards > 0, click_wait, miss_wait)
    rows = [
        LogRow(f"{n}", "a", 1.0, rewards[n], None, None, n, times[n])
        if times[n] < COUNT
        else LogRow(f"{n}", "a", 1.0, None, None, None, n)
        for n in times.argsort().tolist()
    ]
    return [row for row in rows if silent_too or row.reward is not None]


@pytest.mark.parametrize("silent_too", [False, True])
@pytest.mark.parametrize(("waits", "size"), [((0, 1_500), 1), ((1_500, 0), 1), ((0, 1_500), 30)])
def test_a_quick_outcome_counts_only_when_the_slow_one_would_have_come(waits, size, silent_too):
    rows = heard(*waits, size * CLICKS, silent_too)
    log = read_log(rows)
    assert log.reward.mean() == pytest.approx(size * RATE, rel=0.01)
    assert log.time.tolist() == list(range(len(log)))
    assert 1_495 < len(log) == sum(row.reward is not None for row in rows) - len(log.held_back)


def test_nothing_is_held_back_where_both_outcomes_take_as_long():
    waits = np.random.default_rng(0).exponential(300, COUNT)
    for rows in heard(waits, waits), heard(0, 0):
        assert len(read_log(rows)) == len(rows)


def test_silence_is_a_miss_where_only_clicks_are_reported():
    log = read_log(heard(500, np.inf, silent_too=True))
    assert (len(log), snips(log, "a").value) == pytest.approx((2_500, RATE), rel=0.01)
    with pytest.raises(ValueError, match="lacks the decisions that got no click"):
        snips(read_log(heard(500, np.inf)), "a")


def test_silence_says_nothing_where_misses_are_reported_unless_it_is_given_a_reward():
    grades = 1.0 * (np.arange(COUNT) % 100 > 0)
    waits = np.where(np.arange(COUNT) % 10, np.inf, 0)
    rows = heard(waits, waits, grades, silent_too=True)
    log = read_log(rows)
    assert (len(log), log.reward.mean(), log.unanswered) == (300, 0.9, 2_700)
    assert read_log(rows, expired_reward=0).reward.mean() == pytest.approx(0.09, abs=1e-3)


def test_a_csv_log_tells_of_silence_late_and_a_click_may_follow(tmp_path):
    clicks = heard(0, np.inf)
    waited = [row for row in heard(1_000, 1_000) if row.reward == 0 or row.id == "5"]
    LogWriter(path := tmp_path / "log.csv").write(
        [row._replace(reward=None) for row in waited] + clicks
    )
    assert set(pd.read_csv(path).reward.dropna()) == {1}
    log = read_log(path)
    assert (len(log), log.reward.mean()) == pytest.approx((2_000, RATE), rel=0.01)
    assert [row.reward for row in log.rows[4:7]] == [None, 1, None]


def ramped(times):
    """The new arm's share rises as all rates fall. It is better by 0.1 throughout."""
    random, is_late = np.random.default_rng(0), np.arange(COUNT) >= COUNT / 2
    is_new = random.random(COUNT) < np.where(is_late, 0.5, 0.1)
    reward = np.where(is_late, 0.1, 0.7) + 0.1 * is_new
    frame = pd.DataFrame({"date": times, "arm": np.where(is_new, "new", "old"), "reward": reward})
    return read_log(frame, propensity="estimated")


@pytest.mark.filterwarnings("ignore::torchbandits.evaluation.LogWarning")
def test_shares_that_change_are_taken_by_day_or_refused():
    days = pd.date_range("2026-03-01", periods=10).repeat(COUNT // 10)
    log = ramped(days.strftime("%Y-%m-%d"))
    assert (snips(log, "new").value, snips(log, "old").value) == pytest.approx((0.5, 0.4))
    for times in days.strftime("%d/%m/%Y"), pd.date_range("2026-03-01", periods=COUNT, freq="s"):
        with pytest.raises(ValueError, match=r"depends on the column '(date|time of day)'"):
            ramped(times)

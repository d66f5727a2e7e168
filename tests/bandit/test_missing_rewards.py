"""Rewards that never come, or that a crash has taken from a saved bandit."""

import time
import warnings

import pytest

from torchbandits import Bandit
from torchbandits.data import read_log


def serve(every, reward_of=lambda turn: 1, **arguments):
    bandit = Bandit(["a", "b"], policy="uniform", **arguments)
    for turn in range(70 * every):
        decision = bandit.choose()
        if turn % every == 0:
            bandit.learn(decision.id, reward_of(turn))


@pytest.mark.parametrize("arguments", [{}, {"max_pending": 5}, {"expired_reward": 0}])
def test_reporting_only_clicks_gives_a_warning(arguments):
    with pytest.warns(UserWarning, match="expired_reward"):
        serve(3, **arguments)


def test_rewards_that_are_right_give_none():
    with warnings.catch_warnings(action="error"):
        serve(1)
        serve(3, lambda turn: turn % 2)
        serve(3, expire_after=600, expired_reward=0)


def test_a_decision_rewarded_after_the_last_save_is_logged_once(tmp_path, monkeypatch):
    log, saved = tmp_path / "log.csv", tmp_path / "saved"
    bandit = Bandit(["a"], floor=0.1, log=log, expire_after=60, expired_reward=0)
    resent, expiring, unrewarded = (each.id for each in bandit.choose_batch([None] * 3))
    bandit.save(saved)
    bandit.learn_batch([resent, expiring], [1, 1])
    loaded = Bandit.load(saved, log=log)
    loaded.learn(resent, 1)
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert loaded.expire() == 2
    found = [(row.id, row.reward) for row in read_log(log).rows]
    assert found == [(resent, 1), (expiring, 1), (unrewarded, 0)]
    assert [each.reward for each in loaded._keeper.live.history.memory] == [1, 1, 0]

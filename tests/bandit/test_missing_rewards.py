"""Rewards that never come, or that a crash has taken from a saved bandit."""

import time

from torchbandits import Bandit
from torchbandits.data import read_log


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
    assert [each.reward for each in loaded._current().source.model.history.memory] == [1, 1, 0]

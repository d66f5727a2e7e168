"""What `Bandit(tensorboard=…)` charts of its decisions."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from torchbandits import Bandit
from torchbandits.bandit.board import FIRST_ARMS

CONTEXT = np.ones(2)


def uniform(arms, folder, module=None, store=None):
    maps = {"map": module or nn.Identity()}
    return Bandit(arms, maps, policy="uniform", tensorboard=folder, store=store)


def charts(folder):
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return {tag: [one.value for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("store", [None, "bandit.db"])
def test_it_charts_the_arms_shares_and_rewards_that_stop_coming(tmp_path, store):
    with uniform(["a", "<b>/x"], tmp_path, store=store and tmp_path / store) as bandit:
        first = bandit.choose_batch([CONTEXT] * 50)
        bandit.learn_batch([decision.id for decision in first[:30]], [1] * 30)
        for _ in range(60):
            bandit.choose(CONTEXT, available=["a"])
    found, share = charts(tmp_path), Counter(decision.arm for decision in first)["a"] / 50
    assert found["arms/a"] == pytest.approx([share, 1, 1])
    assert found["arms/<b>/x"] == pytest.approx([1 - share, 0, 0])
    assert found["decisions/pending"] == [50, 70, 80]
    assert found["reward/mean"] == [1]


class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.05 if x[0, 0] == 7 else 0)
        return x


def test_a_slow_decision_shows_and_a_batch_shares_its_time(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now[-1] + seconds))
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])
    with uniform(["a", "b"], tmp_path, Slow()) as bandit:
        for number in range(50):
            bandit.choose(np.full(2, float(number)))
        bandit.choose_batch(np.full((10, 2), 7.0))
    bandit.choose_batch([CONTEXT] * 50)  # it goes on without its board
    found = charts(tmp_path)
    assert found["decisions/milliseconds_longest"] == pytest.approx([50, 5])
    assert found["decisions/milliseconds_mean"] == pytest.approx([1, 5])


def test_among_many_arms_few_get_a_chart_also_with_threads(tmp_path):
    arms = [f"arm {number}" for number in range(500)]
    with uniform(arms, tmp_path) as bandit, ThreadPoolExecutor(4) as pool:
        list(pool.map(bandit.choose, [CONTEXT] * 300))
        (rare, *_) = set(arms) - set(bandit._board.charted_arms)
        bandit.choose_batch([CONTEXT] * 50, [[rare]] * 50)
    found = charts(tmp_path)
    shares = [values[-1] for tag, values in found.items() if tag.startswith("arms/")]
    assert len(shares) == FIRST_ARMS + 1
    assert sum(shares) + found["decisions/share_of_other_arms"][-1] == pytest.approx(1)
    assert found[f"arms/{rare}"][-1] > 0.5
    assert found["decisions/pending"][-1] == 350

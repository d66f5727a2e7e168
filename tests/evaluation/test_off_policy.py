import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from tests.evaluation.simulated import BEST_VALUE, logged
from torchbandits.data.logs import read_log
from torchbandits.environments import Replay
from torchbandits.evaluation import LogWarning, Simulation, doubly_robust, ips, snips
from torchbandits.features import linear_maps
from torchbandits.policies import Uniform
from torchbandits.policies.selection import Evidence


def best_arms(frame):
    return torch.tensor((frame.x <= 0).to_numpy()).long()


def test_the_estimates_are_their_formulas():
    frame = logged(1000)
    log, target = read_log(frame), best_arms(frame)
    weights = (target.numpy() == frame.arm) / frame.propensity
    paid, guess = weights * frame.reward, torch.tensor([0.5, 0.4, 0.1]).double()
    assert ips(log, target).value == pytest.approx(paid.mean())
    assert snips(log, target).value == pytest.approx(paid.sum() / weights.sum())
    assert ips(log, target).effective_rows == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    robust = guess[target].numpy() + weights * (frame.reward - guess.numpy()[frame.arm])
    found = doubly_robust(log, target, predictions=guess.expand(1000, 3))
    assert found.value == pytest.approx(robust.mean())


def test_estimates_are_unbiased_and_their_intervals_cover():
    found = []
    for seed in range(200):
        frame = logged(500, seed)
        log, target = read_log(frame), best_arms(frame)
        features = torch.tensor(np.c_[frame.x, np.sign(frame.x)])
        found.append(
            [ips(log, target), snips(log, target), doubly_robust(log, target, features=features)]
        )
    value, low, high, *_ = np.array(found).T
    np.testing.assert_allclose(value.mean(1), BEST_VALUE, atol=0.01)
    assert (((low < BEST_VALUE) & (high > BEST_VALUE)).mean(1) >= 0.92).all()
    assert ((high - low).mean(1) < 6 * value.std(1)).all()
    assert value[2].std() < value[0].std()


def test_a_thin_log_and_wrong_propensities_are_warned_of():
    with pytest.warns(LogWarning, match="too thin"):
        ips(read_log(logged(200)), ["2"] * 200)
    with pytest.warns(LogWarning, match="propensities are wrong"):
        ips(read_log(logged(2000).assign(propensity=0.2)), ["0"] * 2000)


def test_replay_undoes_the_logging_policys_preferences():
    def mean_reward(make):
        environment = Replay(logged(8000), features=linear_maps(), runs=8, horizon=500)
        return 1 - Simulation(make(environment.problem), environment).play(500).mean().item() / 500

    assert mean_reward(Uniform) == pytest.approx((0.7 + 0.2 + 0.2) / 3, abs=0.03)
    assert mean_reward(Evidence) > 0.55


def of_arms(names):
    """The first arm always pays, and no other does."""
    return read_log(pd.DataFrame({"arm": names * 200, "reward": [1, 0, 0] * 200}), propensity=1 / 3)


@pytest.mark.parametrize(
    ("names", "target", "value"),
    [
        ([1, 2, 3], ["1"] * 600, 1),
        ([1, 2, 3], [1.0] * 600, 1),
        ([1, 2, 3], [1] * 300 + [3] * 300, 0.5),  # 3 is no position
        ([1, 2, 3], [0] * 600, 1),  # 0 is no name
        ([1, 2, 3], torch.ones(600).long(), 0),
        ([1.0, 2.0, 3.0], ["1"] * 600, 1),
        ([10, 20, 30], pd.Series([10] * 600), 1),
        (["a", "b", "c"], np.zeros(600, int), 1),
    ],
)
def test_whole_numbers_are_names_or_positions_as_only_one_reading_fits(names, target, value):
    assert ips(of_arms(names), target).value == pytest.approx(value)


@pytest.mark.parametrize("estimate", [ips, snips, doubly_robust])
def test_whole_numbers_that_fit_both_readings_are_refused(estimate):
    with pytest.raises(ValueError, match="the arm '1' or the position of the arm '2'"):
        estimate(of_arms([1, 2, 3]), [1] * 600)


@pytest.mark.filterwarnings("ignore::torchbandits.evaluation.LogWarning")
def test_a_thin_logs_value_lies_in_the_rewards_range_and_in_its_interval():
    for seed in range(10):
        frame = logged(15, seed).assign(reward=lambda f: f.reward | (f.arm == 2))
        log = read_log(frame)
        for estimate, arm in itertools.product((ips, snips, doubly_robust), log.arms):
            value, low, high, *_ = estimate(log, [arm] * 15)
            assert 0 <= low <= value <= high <= 1


def test_estimated_propensities_are_the_arms_shares_and_are_labelled():
    frame = logged(2_000).drop(columns="propensity")
    with pytest.raises(ValueError, match=r"`propensity=0.5`, or set `propensity=estimated`"):
        read_log(frame)
    with pytest.warns(LogWarning, match="estimated"):
        found = ips(read_log(frame, propensity="estimated"), ["1"] * 2_000)
    assert found.value == pytest.approx(frame.reward[frame.arm == 1].mean())
    with pytest.raises(ValueError, match="depends on the column 'x'"):
        read_log(frame.assign(arm=frame.arm.where(frame.x < 0.5, 2)), propensity="estimated")

import numpy as np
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

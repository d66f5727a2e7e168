import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from tests.evaluation.simulated import BEST_VALUE, logged
from torchbandits.data.logs import read_log
from torchbandits.evaluation import rank_maps, reward_model
from torchbandits.evaluation.reward_model import LogRidge
from torchbandits.features import Chain, RandomFourier, linear_maps, noise_maps

MAPS = {"noise": noise_maps(2, 8), "linear": linear_maps()}


def test_the_informative_map_is_first_by_every_measure():
    ranking = rank_maps(read_log(logged(3000)), MAPS)
    best, *others = ranking.maps
    assert (best.name, ranking.verdict) == ("linear", "clear")
    assert best.weight > 0.99
    assert best.lasso_norm > max(other.lasso_norm for other in others)
    assert best.value.value == pytest.approx(BEST_VALUE, abs=0.06)


@pytest.mark.parametrize("frame", [logged(30), logged(3000, informative=False)])
def test_a_log_that_cannot_tell_is_called_thin(frame):
    assert rank_maps(read_log(frame), MAPS).verdict == "thin"


def test_equal_maps_are_called_tied():
    assert rank_maps(read_log(logged(2000)), MAPS | {"twin": linear_maps()}).verdict == "tied"


@pytest.mark.parametrize("rows", [4, 60, 1200])  # fewer rows than features for an arm, and more
def test_held_out_predictions_are_those_of_a_dense_ridge_on_the_other_folds(rows):
    frame = logged(rows)
    log, x = read_log(frame), np.random.default_rng(1).normal(size=(rows, 20))
    x[:, 0] += 3 * np.sign(frame.x)
    model = LogRidge(log, torch.tensor(x))
    centred, reward, arm = x - x.mean(0), log.reward.numpy(), log.arm.numpy()
    design = np.c_[centred / np.sqrt((centred**2).sum(1).mean()), np.ones(rows)]
    precision, found = np.diag(1 / model.variances[model.best_prior]), model.cross_fitted()
    for fold in torch.cat(model.segments[:6]), model.segments[7]:
        others = ~np.isin(np.arange(rows), fold)
        for k in range(len(log.arms)):
            own, mean = others & (arm == k), reward[others].mean()
            theta = np.linalg.solve(
                design[own].T @ design[own] + precision, design[own].T @ (reward[own] - mean)
            )
            np.testing.assert_allclose(
                found[fold, k], mean + design[fold.numpy()] @ theta, atol=1e-3
            )


def test_a_wide_map_of_noise_cannot_forecast_the_rewards_that_it_could_fit():
    log = read_log(logged(600, informative=False))
    noise = torch.tensor(np.random.default_rng(1).normal(size=(600, 150)))
    wide, blind = (LogRidge(log, each).losses.mean() for each in (noise, None))
    assert blind - 0.005 < wide < blind + 0.03


@pytest.mark.slow
def test_a_log_too_long_to_hold_is_ranked_alike_without_holding_its_features(monkeypatch):
    log, counting = read_log(logged(20_000)), Counting()
    maps = {"wide": Chain(counting, RandomFourier(256))}
    held, once = rank_maps(log, maps), counting.rows
    monkeypatch.setattr(reward_model, "MOST_HELD", 0)
    monkeypatch.setattr(reward_model, "BLOCK", 256)
    tracemalloc.start()  # it sees NumPy's arrays, in which features are held
    found = rank_maps(log, maps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 256 * 4
    assert once < 2 * len(log) < 4 * len(log) < counting.rows - once  # it ran for each pass
    for one, other in zip(found.maps, held.maps, strict=True):
        assert one.name == other.name
        figures = [(each.loss, each.lasso_norm, *each.value) for each in (one, other)]
        assert figures[0] == pytest.approx(figures[1], rel=1e-3)


class Counting(nn.Module):
    rows = 0

    def forward(self, x):
        self.rows += len(x)
        return x


def test_a_module_that_maps_share_runs_once():
    def ranked(*trunks):
        maps = {f"{n}": Chain(trunk, nn.Softshrink(n)) for n, trunk in enumerate(trunks)}
        return [score.loss for score in rank_maps(read_log(logged(1024)), maps).maps]

    shared, apart = Counting(), Counting()
    assert ranked(shared, shared) == pytest.approx(ranked(apart, Counting()))
    assert shared.rows == apart.rows


def test_a_map_gets_no_credit_for_the_position():
    frame, random = logged(3000), np.random.default_rng(1)
    frame["position"] = 1 * (frame.x > 0)  # the context gives it away
    frame["reward"] = 1 * (random.random(3000) < np.where(frame.position, 0.1, 0.6))
    assert rank_maps(read_log(frame, ignore="position"), MAPS).verdict == "clear"
    ranking = rank_maps(read_log(frame, slot="position"), MAPS)
    assert ranking.verdict == "thin"
    assert ranking.baseline.value.value == pytest.approx(0.6, abs=0.06)


def test_the_loss_of_a_fair_coin_is_its_entropy():
    frame = logged(20_000).assign(reward=np.random.default_rng(1).integers(2, size=20_000))
    assert LogRidge(read_log(frame)).losses.mean() == pytest.approx(np.log(2), abs=0.001)

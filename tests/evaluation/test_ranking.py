import numpy as np
import pytest
import torch

from tests.evaluation.simulated import BEST_VALUE, logged
from torchbandits.data.logs import read_log
from torchbandits.evaluation import rank_maps
from torchbandits.evaluation.reward_model.log_ridge import LogRidge
from torchbandits.features import linear_maps, noise_maps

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
    precision, found = np.diag(1 / model.variances[model.best_prior].numpy()), model.cross_fitted()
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


@pytest.mark.parametrize("edition", [1, 2])
def test_a_wide_map_of_noise_cannot_forecast_the_rewards_that_it_could_fit(edition):
    log = read_log(logged(600, informative=False))
    noise = torch.tensor(np.random.default_rng(1).normal(size=(600, 150)))
    wide, blind = (LogRidge(log, each, edition=edition).losses.mean() for each in (noise, None))
    assert blind - 0.005 < wide < blind + 0.03

import pytest

from tests.evaluation.simulated import BEST_VALUE, logged
from torchbandits.data.logs import read_log
from torchbandits.evaluation import rank_maps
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

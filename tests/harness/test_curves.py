import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchbandits.environments import Legendre
from torchbandits.evaluation import Simulation
from torchbandits.harness.curves import spaced_rounds
from torchbandits.harness.recorder import Recorder
from torchbandits.policies import Uniform


@given(st.integers(1, 10**12), st.integers(1, 10**12), st.integers(1, 500), st.integers(1, 9))
def test_a_longer_horizon_needs_no_round_that_a_shorter_one_dropped(one, other, points, spacing):
    short, long = sorted((one, other))
    kept, later = spaced_rounds(short, points, spacing), spaced_rounds(long, points, spacing)
    assert kept[0] == 1 and kept[-1] == short
    assert len(later) <= points + 41 + 16
    assert np.isin(later[later <= short], kept).all()


def test_every_round_is_kept_while_there_is_room():
    assert spaced_rounds(128, 128).tolist() == list(range(1, 129))
    assert spaced_rounds(30, 128, spacing=4).tolist() == [*range(1, 17), 20, 24, 28, 30]


def simulation(policy=Uniform, horizon=300):
    environment = Legendre(degree=2, grid=5, runs=4, horizon=horizon)
    return Simulation(policy(environment.problem), environment)


def test_thinned_curves_are_exact_where_they_are_kept(monkeypatch):
    monkeypatch.setattr("torchbandits.harness.recorder.EXACT_ROUNDS", 20)
    recorder, bare = Recorder(simulation(), chart_points=5), simulation()
    while not recorder.finished:
        recorder.play(seconds=0.001)
    regret, curves = torch.stack([bare.play(1) for _ in range(300)]).numpy(), recorder.curves()
    assert len(curves["rounds"]) < 30
    np.testing.assert_array_equal(curves["regret_mean"], regret.mean(1)[curves["rounds"] - 1])
    np.testing.assert_array_equal(curves["regret"].T, regret[curves["regret_rounds"] - 1])


def test_a_huge_horizon_takes_little_memory():
    recorder = Recorder(simulation(horizon=10**12), chart_points=128)
    recorder.play(seconds=0)
    series = recorder.exact, recorder.by_run, recorder.sampled
    assert sum(array.nbytes for one in series for array in one.values.values()) < 10 * 2**20


class Unsure(Uniform):
    def diagnostics(self):
        radius = torch.tensor([1.0, 3.0, 5.0, 7.0])
        radius[: max(0, 6 - 2 * self.rounds)] = torch.inf
        return {"set/radius": radius}


def test_infinite_diagnostics_are_counted_apart():
    recorder = Recorder(simulation(Unsure, horizon=3), chart_points=5)
    recorder.play(seconds=60)
    curves = recorder.curves()
    assert curves["set/radius"].tolist() == [np.inf, 6, 4]
    np.testing.assert_array_equal(curves["set/radius_share_infinite"], [1, 0.5, np.nan])

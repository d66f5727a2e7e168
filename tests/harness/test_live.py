"""What TensorBoard and `curves.npz` show of q_t, during a job and after it."""

import io
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tqdm import tqdm

from torchbandits.environments import Legendre, Logistic
from torchbandits.evaluation import Simulation
from torchbandits.evaluation.coverage import coverage_probe
from torchbandits.harness import trainer
from torchbandits.harness.charts import MOST_CHARTS, Charts, newcomers
from torchbandits.harness.recorder import Recorder
from torchbandits.harness.records import Job
from torchbandits.harness.reports.weights import Weights
from torchbandits.policies import Uniform
from torchbandits.policies.logistic import ofu_ecolog


class Restless(Uniform):
    """Run r gives half its weight to map r + t // 10 in round t, and shares out the rest."""

    def weights(self):
        runs, maps = self.problem.runs, self.problem.layout.models
        leaders = (torch.arange(runs) + self.rounds // 10) % maps
        return (torch.nn.functional.one_hot(leaders, maps) + 1 / maps) / 2


def recorder_of(horizon, degree=10, points=128):
    environment = Legendre(degree=degree, grid=5, runs=3, horizon=horizon)
    return Recorder(Simulation(Restless(environment.problem), environment), points)


class EnoughError(Exception):
    pass


def test_a_long_job_shows_its_leaders_and_heatmap_between_its_samples(tmp_path, monkeypatch):
    for name, value in (("STEP_SECONDS", 0), ("LIVE_SECONDS", 0), ("SLOWING", 0)):
        monkeypatch.setattr(trainer, name, value)
    monkeypatch.setattr(trainer, "SHARE_FOR_LIVE_CHARTS", 1e9)
    recorder = recorder_of(horizon=10**6)
    play, names = recorder.play, recorder.simulation.policy.candidates

    def play_until_round_23(*arguments):
        if recorder.played == 23:
            raise EnoughError
        play(*arguments)

    recorder.play = play_until_round_23
    charts = Charts(tmp_path, recorder, Job({}, {}, []))
    with pytest.raises(EnoughError):
        trainer.play_to_horizon(recorder, charts, lambda: None, 60, tqdm(disable=True))
    charts.close()
    events = EventAccumulator(str(tmp_path)).Reload()
    charted = {tag for tag in events.Tags()["scalars"] if tag.startswith("top_maps")}
    assert charted == {f"top_maps_of_first_run/{name}" for name in names[:3]}
    third = {one.step: one.value for one in events.Scalars(f"top_maps_of_first_run/{names[2]}")}
    assert list(third) == [1, 2, 4, 8, 16, 20, 21, 22, 23]
    assert (third[16], third[23]) == pytest.approx((1 / 110, 0.5 + 1 / 110))
    regret = events.Scalars("regret/mean")
    assert [one.step for one in regret] == list(range(1, 24))
    assert regret[-1].value == pytest.approx(float(recorder.simulation.regret.mean()))
    heatmap = events.Images("q/heatmap")[-1]
    assert heatmap.step == 23
    assert Image.open(io.BytesIO(heatmap.encoded_image_string)).width > 300


def heatmap_of(name):
    """That map leads until round 25, and another until round 100."""
    curves = {"sample_rounds": np.array([25, 100]), "q": np.eye(2)}
    return Weights(curves, [name, "b"], None).heatmap()


def test_names_in_other_scripts_are_drawn_and_still_differ():
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Matplotlib warns of a character that its fonts lack
        assert not np.array_equal(heatmap_of("数据"), heatmap_of("模型"))
        assert not np.array_equal(heatmap_of("\U000f0001"), heatmap_of("\U000f0002"))


def test_charts_are_few_but_the_first_map_always_has_one():
    weights = np.r_[np.full(96, 0.1 / 96), 0.1, 0.4, 0.3, 0.1]
    assert newcomers(weights, [98], final=False) == [97, 96, 99]
    assert newcomers(weights, list(range(MOST_CHARTS)), final=False) == [97]
    assert newcomers(np.full(100, 0.01), [], final=False) == [0]
    assert newcomers(np.full(100, 0.01), [0], final=True) == [1, 2, 3, 4]


def test_the_heatmap_is_bright_where_and_when_a_map_leads():
    pixels = heatmap_of("a")
    bright, dark = ((pixels == colour).all(-1) for colour in ([253, 231, 36], [68, 1, 84]))
    rows = np.flatnonzero(bright.sum(1) > 40)  # the scale is narrower
    first, second = (bright[row][bright[row] | dark[row]] for row in rows[[20, -20]])
    assert first.mean() == pytest.approx(0.25, abs=0.01) and first[0]
    assert second.tolist() == (~first).tolist()


@pytest.mark.parametrize("keeps_all", [True, False])
def test_the_curves_hold_each_runs_weights(monkeypatch, keeps_all):
    monkeypatch.setattr("torchbandits.harness.recorder.ALL_WEIGHTS", 165 if keeps_all else 164)
    recorder = recorder_of(horizon=12)
    recorder.play(seconds=60)
    curves, weights = recorder.curves(), recorder.simulation.policy.weights()
    assert curves["q_by_run"].shape == (3, 12, 55 if keeps_all else 16)
    leading = curves["q_by_run"].argmax(-1) if keeps_all else curves["maps_by_run"][..., 0]
    assert leading.tolist() == [[run] * 9 + [run + 1] * 3 for run in range(3)]
    np.testing.assert_allclose(curves["q_by_run"].max(-1), 0.5 + 1 / 110)
    true_maps = recorder.simulation.environment.true_model()
    np.testing.assert_allclose(curves["true_map_by_run"][:, -1], weights[range(3), true_maps])
    assert curves["q/entropy"][-1] == pytest.approx(float(torch.special.entr(weights[0]).sum()))


def test_the_coverage_kernel_agrees_with_the_estimator():
    environment = Logistic(dim=5, runs=150, horizon=20)
    simulation = Simulation(ofu_ecolog(environment.problem), environment)
    simulation.play(20)
    environment.theta += 4 * torch.randn(150, 5, generator=torch.Generator().manual_seed(0))
    probe = coverage_probe(simulation)
    probe.held[:3] = False
    probe.observe()
    covered = simulation.policy.agents.estimator.covers(environment.theta[:, None])[:, 0]
    assert 20 < covered.sum() < 130
    assert probe.held.tolist() == [False] * 3 + covered[3:].tolist()

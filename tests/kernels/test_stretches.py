"""Many rounds in one kernel, against the same rounds one at a time."""

from functools import partial

import pytest
import torch

from torchbandits.environments import Logistic, RareClicks
from torchbandits.evaluation import Simulation
from torchbandits.evaluation.coverage import coverage_probe
from torchbandits.harness.recorder import Recorder
from torchbandits.policies.logistic import ofu_ecolog, ts_ecolog

ROUNDS = 90


def simulation(policy, environment):
    made = environment()
    return Simulation(policy(made.problem), made)


@pytest.mark.parametrize(
    ("policy", "environment"),
    [
        (ofu_ecolog, partial(Logistic, runs=37)),
        (ofu_ecolog, partial(Logistic, dim=1, arms=1)),
        (ofu_ecolog, partial(Logistic, dim=4, arms=70, runs=20)),
        (ofu_ecolog, partial(Logistic, dim=1, arms=50, runs=3)),
        (partial(ofu_ecolog, memory=0), partial(RareClicks, dim=50, intercept=-1, runs=3)),
        (partial(ofu_ecolog, discount=0.9), partial(Logistic, dim=7, arms=33, runs=18)),
    ],
)
def test_a_stretch_gives_the_bits_of_single_rounds(policy, environment, threads):
    single, together = simulation(policy, environment), simulation(policy, environment)
    expected, stretches = [], []
    for _ in range(ROUNDS):
        single.round()
        expected.append(single.regret.clone())
    threads(3)
    while left := ROUNDS - together.policy.rounds:
        stretches.append(together.advance(left))
    assert len(stretches) < ROUNDS / 3
    assert torch.cat(stretches).equal(torch.stack(expected))
    torch.testing.assert_close(together.state_dict(), single.state_dict(), rtol=0, atol=0)


class Fading(Logistic):
    def pay(self, arm):
        outcome = super().pay(arm)
        self.theta = 0.9 * self.theta
        return outcome


@pytest.mark.parametrize(
    ("policy", "environment"),
    [
        (ts_ecolog, Logistic),
        (partial(ofu_ecolog, radius="paper"), Logistic),
        (partial(ofu_ecolog, memory=0), partial(Logistic, arm_set="changing")),
        (partial(ofu_ecolog, memory=0), Fading),
    ],
)
def test_other_policies_and_moving_arms_play_one_round_at_a_time(policy, environment):
    assert len(simulation(policy, environment).advance(5)) == 1


def test_a_job_notices_a_set_that_misses_within_a_stretch():
    def too_narrow():
        playing = simulation(partial(ofu_ecolog, memory=0), partial(Logistic, runs=200, horizon=60))
        playing.policy.agents.estimator.rule.squared_radius.fill_(1.5)
        return playing

    single, recorder = too_narrow(), Recorder(too_narrow(), chart_points=2)
    probe = coverage_probe(single)
    for _ in range(60):
        single.round()
        probe.observe()
    recorder.play(seconds=float("inf"))
    assert 0 < probe.covered < 1
    assert recorder.probe.held.equal(probe.held)


def test_a_score_that_is_not_a_number_is_named():
    playing = simulation(ofu_ecolog, partial(Logistic, runs=3))
    playing.policy.agents.estimator.theta[2] = torch.nan
    with pytest.raises(ValueError, match="a score is NaN"):
        playing.play(4)

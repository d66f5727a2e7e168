from functools import partial

import pytest
import torch

from tests.policies.catalogue import BASELINES, simulation
from torchbandits.environments import Drifting, Legendre, Logistic, RareClicks
from torchbandits.evaluation import Simulation
from torchbandits.evaluation.coverage import coverage_probe
from torchbandits.policies import SingleAgent, default_estimator, ridge
from torchbandits.policies.logistic import GLMUCB, ofu_ecolog, ts_ecolog


def play(make, environment):
    game = Simulation(make(environment.problem), environment)
    probe = coverage_probe(game)
    for _ in range(environment.problem.horizon):
        game.round()
        if probe is not None:
            probe.observe()
    return game.regret.mean(), probe and probe.covered


@pytest.mark.parametrize(
    ("problem", "most"),
    [
        (partial(Logistic, 2, 20, 5.0), 12),
        (partial(Logistic, 10, 100, 5.0), 110),
        (partial(Logistic, 2, 20, 20.0), 5),
        (partial(Logistic, 3, 20, 5.0, "ball"), 30),
        (RareClicks, 22),
    ],
)
def test_the_certified_set_covers_while_regret_stays_low(problem, most):
    regret, covered = play(ofu_ecolog, problem(runs=60, horizon=800))
    assert covered >= 0.95
    assert regret < most


def test_the_probe_notices_a_radius_that_is_too_small():
    environment = Logistic(runs=50)
    game = Simulation(ofu_ecolog(environment.problem), environment)
    game.play(50)
    probe = coverage_probe(game)
    game.policy.agents.estimator.rule.squared_radius /= 25
    probe.observe()
    assert probe.covered < 0.6


def test_rebuilding_narrows_the_set_when_clicks_are_rare():
    def width(memory):
        environment = RareClicks(runs=10)
        game = Simulation(ofu_ecolog(environment.problem, memory=memory), environment)
        game.play(2500)
        return coverage_probe(game).diagnostics()["confidence/interval_width"].mean()

    assert width(64) < 0.8 * width(0)


@pytest.mark.parametrize("name", [name for name in BASELINES if name != "paper"])
def test_a_baselines_bounds_hold_and_those_of_a_tiny_radius_do_not(name):
    def share_held(scale):
        environment = Logistic(2, 6, 1.0, runs=30)
        policy, arms = BASELINES[name](environment.problem, scale=scale), environment.arms.double()
        truth = (arms * environment.theta[:, None]).sum(-1)
        truth = truth.sigmoid() if name in ("glm_ucb", "logucb1") else truth
        game, held = Simulation(policy, environment), []
        for _ in range(8):
            game.play(5)
            held.append((policy.upper_bounds(arms) > truth).all(-1))
        return torch.stack(held).all(0).float().mean()

    assert share_held(1.0) >= 0.95
    assert share_held(0.002) < 0.5


def test_the_papers_set_covers():
    environment = Logistic(runs=50)
    policy = ofu_ecolog(environment.problem, radius="paper")
    game = Simulation(policy, environment)
    for _ in range(20):
        game.play(10)
        assert policy.agents.estimator.covers(environment.theta[:, None]).all()
    assert policy.agents.estimator.theta.norm(dim=-1).max() <= 6.001


@pytest.mark.parametrize("estimator", [default_estimator, ridge])
def test_forgetting_halves_the_regret_under_drift(estimator):
    def regret(discount):
        make = partial(SingleAgent, estimator=partial(estimator, discount=discount))
        return play(make, Drifting(period=1500, runs=20, horizon=1500))[0]

    assert regret(0.98) < regret(1.0) / 2


@pytest.mark.slow
def test_compiled_rounds_agree_with_eager_ones_and_compile_once():
    for kind, name in ("logistic", "ofu_ecolog"), ("legendre", "evidence"):
        eager, compiled = (simulation(kind, name, dtype=torch.float64) for _ in range(2))
        compiled.policy.compile_rounds()
        compiled.play(2)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(compiled.play(20), eager.play(22))
        thetas = (game.policy.agents.estimator.theta for game in (compiled, eager))
        torch.testing.assert_close(*thetas)


@pytest.mark.parametrize("make", [ofu_ecolog, ts_ecolog, GLMUCB])
def test_real_rewards_are_refused(make):
    with pytest.raises(ValueError, match="rewards of 0 or 1"):
        make(Legendre().problem)

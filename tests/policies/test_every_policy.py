import copy
import pickle
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.policies.catalogue import ANYWHERE, BASELINES, ON_CLICKS, PAIRS, every_pair, simulation
from torchbandits.bandit.learner import OwnChoices
from torchbandits.environments import Legendre
from torchbandits.evaluation import Simulation
from torchbandits.kernels import use_kernels
from torchbandits.policies import Uniform
from torchbandits.policies.base import draw
from torchbandits.policies.blocks import set_budget
from torchbandits.randomness import Randomness
from torchbandits.state import restore, stored


def assert_distribution(chances):
    assert (chances >= 0).all()
    torch.testing.assert_close(chances.sum(-1), torch.ones_like(chances[:, 0]))


@every_pair
def test_answers_are_distributions_over_the_available_arms_on_the_policys_device(kind, name):
    with torch.device("meta"):  # where a tensor that is made without its device ends up
        game, random = simulation(kind, name, dtype=torch.float64), Randomness(0, "masks")
        policy, problem = game.policy, game.environment.problem
        game.play(2)
        for _ in range(5):
            luck = random.uniform((problem.runs, problem.arms), game.regret)
            available = (luck > 0.5) | (luck == luck.amax(-1, keepdim=True))
            offer = replace(game.environment.offer(), available=available)
            chances = policy.distribution(offer)
            assert_distribution(chances)
            assert not chances[~available].any()
            arm = draw(chances, random)
            policy.update(offer, arm, game.environment.pay(arm).reward)
        offer, twin = replace(game.environment.offer(), available=available), copy.deepcopy(policy)
        answer, weights, figures = policy.answer(offer), policy.weights(), policy.diagnostics()
    torch.testing.assert_close(answer.probabilities, twin.distribution(offer))
    if answer.scores is not None:
        assert ((answer.lows <= answer.scores) & (answer.scores <= answer.highs)).all()
    if weights is not None:
        assert_distribution(weights)
    assert all(values.shape == (4,) and values.is_cpu for values in figures.values())
    assert not any(buffer.dtype == torch.float32 for buffer in game.buffers())


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    assert [key for key in found if not found[key].equal(expected[key])] == []


@every_pair
def test_stored_and_pickled_state_goes_on_bit_for_bit(kind, name):
    first, second = simulation(kind, name), simulation(kind, name)
    first.play(9)
    restore(second, copy.deepcopy(stored(first)))
    second.play(3)
    second.policy = pickle.loads(pickle.dumps(second.policy))
    assert first.play(7).equal(second.play(4))
    assert_same_tensors(stored(second), stored(first))


@pytest.mark.parametrize("name", [name for kind, name in PAIRS if kind in ("legendre", "logistic")])
def test_a_round_that_does_not_fit_is_refused_and_changes_nothing(name):
    game = simulation("logistic" if name in ON_CLICKS | BASELINES else "legendre", name)
    game.play(2)
    policy, offer, before = game.policy, game.environment.offer(), copy.deepcopy(stored(game))
    arm, reward = torch.zeros(4, dtype=torch.long), torch.ones(4)
    narrow = replace(offer, columns=offer.columns[..., 1:])
    mistakes = [
        ("out of range", policy.update, offer, arm + policy.problem.arms, reward),
        ("out of range", policy.update, offer, arm - torch.tensor([0, 0, 0, 1]), reward),
        ("NaN", policy.update, offer, arm, torch.tensor([0, 1, torch.nan, 0])),
        ("shape", policy.update, offer, arm[:3], reward[:3]),
        ("shape", policy.update, narrow, arm, reward),
        ("shape", policy.distribution, narrow),
        ("shape", policy.answer, replace(offer, columns=offer.columns[:, 1:])),
        (
            "shape",
            policy.distribution,
            replace(offer, available=torch.ones(4, 2, dtype=torch.bool)),
        ),
    ]
    for cause, call, *arguments in mistakes:
        with pytest.raises(ValueError, match=cause):
            call(*arguments)
    assert_same_tensors(stored(game), before)


@pytest.mark.parametrize("name", ["evidence", "alexp", "thompson", "neural_ts", "stacking", "etc"])
@pytest.mark.parametrize("kind", ["table", "legendre"])
def test_the_scores_of_a_block_are_those_of_its_answers_and_change_nothing(kind, name):
    game = simulation(kind, name, runs=1)
    game.play(8)
    run, before = game.policy.one_run(), copy.deepcopy(stored(game.policy))
    block = np.stack([game.environment.offer().columns[0].numpy() * gain for gain in (1, 0.5, -1)])
    with OwnChoices(0).of(SimpleNamespace(policy=game.policy, trained_maps=())):
        scores = run.scores(block)
    assert_same_tensors(stored(game.policy), before)
    estimates = [run.answer(row, None).estimates for row in block]
    if estimates[0] is None:
        assert scores is None
    else:
        np.testing.assert_allclose(scores, [each[0] for each in estimates], atol=1e-5)


def test_a_block_with_a_bad_row_teaches_nothing_and_ctrl_c_waits_for_a_whole_update():
    class Interrupted(Uniform):
        learned = 0

        def learn(self, offer, arm, reward):
            signal.raise_signal(signal.SIGINT)
            self.learned += 1

    policy = Interrupted(Legendre(grid=3).problem)
    columns = np.zeros((3, 3, policy.problem.layout.columns), np.float32)
    with pytest.raises(ValueError, match="out of range"):
        policy.one_run().update_block(columns, np.array([0, 1, 3]), np.ones(3))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            policy.one_run().update_block(columns, np.arange(3), np.ones(3))
    finally:
        signal.signal(signal.SIGINT, before)
    assert (policy.rounds, policy.learned) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["legendre", "exclusive"])
def test_evidence_compiles_whole_and_once_and_learns_what_it_does_uncompiled(kind):
    eager, compiled = (simulation(kind, "evidence", dtype=torch.float64) for _ in range(2))
    compiled.policy.compile_rounds()
    offer, agree, random = eager.environment.offer(), [], torch.Generator().manual_seed(0)
    for step in range(70):  # the same arms for both, since rounding may break a tie differently
        # Drawn at random, as a pattern would leave arms exactly tied.
        arm, reward = (torch.randint(n, (4,), generator=random) for n in (3, 2))
        reward = reward.double()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            chances = [game.policy.distribution(offer) for game in (eager, compiled)]
            agree += torch.isclose(*chances).all(-1).tolist()
            for game in eager, compiled:
                game.policy.update(offer, arm, reward)
    assert np.mean(agree) > 0.9
    copied = pickle.loads(pickle.dumps(compiled.policy))
    torch.testing.assert_close(copied.answer(offer)[1:4], eager.policy.answer(offer)[1:4])
    torch.testing.assert_close(copied.weights(), eager.policy.weights())


@pytest.mark.parametrize("name", ["alexp", "evidence", "mixture", "corral", "ucb"])
def test_small_tiles_change_nothing(name):
    expected = simulation("legendre", name, dtype=torch.float64).play(15)
    set_budget(0.0005)
    try:
        found = simulation("legendre", name, dtype=torch.float64).play(15)
    finally:
        set_budget(None)
    torch.testing.assert_close(found, expected)


@given(st.sampled_from(list(ANYWHERE)), st.integers(1, 3), st.integers(0, 4), st.integers(1, 5))
def test_any_sizes_work(name, runs, degree, terms):
    environment = Legendre(degree, min(terms, degree + 1), grid=6, runs=runs, horizon=10)
    game = Simulation(ANYWHERE[name](environment.problem), environment)
    regret = game.play(4)
    assert regret.shape == (runs,)
    assert (regret >= 0).all()
    assert_distribution(game.policy.distribution(environment.offer()))


def test_draws_follow_the_distribution():
    chances = torch.tensor([0, 0.1, 0, 0.6, 0.3, 0])
    counts = draw(chances.expand(50_000, -1), Randomness(0, "arms")).bincount(minlength=6)
    torch.testing.assert_close(counts / 50_000, chances, atol=0.008, rtol=0)
    assert not counts[chances == 0].any()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("chance", [torch.nan, 0.0])
def test_no_arm_is_drawn_from_a_row_without_chances(chance, fused):
    with use_kernels(fused), pytest.raises(ValueError, match="no arm has a probability"):
        draw(torch.tensor([[0.5, 0.5], [chance, chance]]), Randomness(0, "arms"))

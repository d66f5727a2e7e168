import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.policies.catalogue import ANYWHERE, every_pair, simulation
from torchbandits.environments import Legendre
from torchbandits.evaluation import Simulation
from torchbandits.policies import tiles
from torchbandits.policies.base import draw
from torchbandits.randomness import Randomness


def assert_distribution(chances):
    assert (chances >= 0).all()
    torch.testing.assert_close(chances.sum(-1), torch.ones_like(chances[:, 0]))


@every_pair
def test_probabilities_sum_to_one_over_the_available_arms(kind, name):
    game, random = simulation(kind, name), Randomness(0, "masks")
    policy, problem = game.policy, game.environment.problem
    for _ in range(12):
        luck = random.uniform((problem.runs, problem.arms), game.regret)
        available = (luck > 0.5) | (luck == luck.amax(-1, keepdim=True))
        offer = replace(game.environment.offer(), available=available)
        chances = policy.distribution(offer)
        assert_distribution(chances)
        assert not chances[~available].any()
        arm = draw(chances, random)
        policy.update(offer, arm, game.environment.pay(arm).reward)
        if policy.weights() is not None:
            assert_distribution(policy.weights())


@every_pair
def test_saved_state_goes_on_bit_for_bit(kind, name):
    first, second = simulation(kind, name), simulation(kind, name)
    first.play(9)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert first.play(9).equal(second.play(9))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@every_pair
def test_no_tensor_is_made_without_its_device(kind, name):
    expected = simulation(kind, name, dtype=torch.float64).play(8)
    with torch.device("meta"):
        game = simulation(kind, name, dtype=torch.float64)
        regret = game.play(8)
        figures = game.policy.diagnostics()
    assert regret.equal(expected)
    assert all(values.shape == (4,) and values.is_cpu for values in figures.values())
    assert not any(buffer.dtype == torch.float32 for buffer in game.buffers())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_pair
def test_cuda_learns_what_the_cpu_does_and_its_state_loads_there(kind, name):
    host, card, back = (simulation(kind, name, dtype=torch.float64) for _ in range(3))
    card.cuda()
    for step in range(12):  # the same arms on both, since rounding may break a tie differently
        for game in host, card:
            offer = game.environment.offer()
            arm = (torch.arange(4, device=offer.columns.device) + step) % 3
            game.policy.distribution(offer)
            game.policy.update(offer, arm, game.environment.pay(arm).reward)
    back.load_state_dict(card.state_dict())
    for key, value in host.state_dict().items():
        if key.endswith(("belief.mean", "losses", "theta")) and name != "corral":
            torch.testing.assert_close(back.state_dict()[key], value, atol=1e-5, rtol=1e-5)
    assert back.play(2).isfinite().all()


@pytest.mark.parametrize("name", ["alexp", "evidence", "mixture", "corral", "ucb"])
def test_small_tiles_change_nothing(name):
    expected = simulation("legendre", name, dtype=torch.float64).play(15)
    tiles.set_budget(0.0005)
    try:
        found = simulation("legendre", name, dtype=torch.float64).play(15)
    finally:
        tiles.set_budget(None)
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

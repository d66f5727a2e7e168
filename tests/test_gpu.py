"""Every policy and `Bandit` on CUDA, against the CPU. `make test-gpu` runs these.

Both devices are taught the same arms and rewards, since rounding may break a tie differently.
"""

import copy
import warnings

import numpy as np
import pytest
import torch

from tests.bandit.routing import ARMS, CONTEXTS, every_policy, maps, right, router
from tests.policies.catalogue import every_pair, simulation
from torchbandits import Bandit
from torchbandits.features import LearnedMap
from torchbandits.state import restore, stored

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

CLOSE = {"atol": 1e-4, "rtol": 1e-4, "check_device": False}  # solvers stop at a tolerance
WEIGHED_BY_PLAYS = ("alexp", "alexp of thompson", "alexp on its support", "corral")  # so by ties


def assert_learn_alike(host, card, rounds, name):
    agree = []
    for step in range(rounds):
        chances = []
        for game in host, card:
            offer = game.environment.offer()
            arm = (torch.arange(4, device=offer.columns.device) + step) % 3
            chances.append(game.policy.distribution(offer).cpu())
            game.policy.update(offer, arm, game.environment.pay(arm).reward)
        # A tie may be shared on one device and broken on the other.
        agree += (torch.minimum(*chances).sum(-1) > 0.1).tolist()
    assert np.mean(agree[len(agree) // 2 :]) > 0.7
    if name not in WEIGHED_BY_PLAYS:
        torch.testing.assert_close(card.policy.weights(), host.policy.weights(), **CLOSE)
        answers = (game.policy.answer(game.environment.offer()) for game in (card, host))
        torch.testing.assert_close(*(answer[1:4] for answer in answers), **CLOSE)
    means = [
        {key: value for key, value in stored(game).items() if key.endswith(("mean", "theta"))}
        for game in (card, host)
    ]
    if name != "corral":  # only an agent that would have played the arm learns
        torch.testing.assert_close(*means, **CLOSE)


@every_pair
def test_a_policy_learns_what_it_does_on_the_cpu_and_its_state_loads_there(kind, name):
    host, card, back = (simulation(kind, name, dtype=torch.float64) for _ in range(3))
    assert_learn_alike(host, card.to("cuda"), 14, name)
    assert card.play(3).isfinite().all()
    restore(back, copy.deepcopy({key: value.cpu() for key, value in stored(card).items()}))
    torch.testing.assert_close(back.policy.weights(), card.policy.weights(), **CLOSE)
    assert back.play(2).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("legendre", "evidence"),
        ("table", "evidence"),
        ("logistic", "ofu_ecolog"),
        ("table", "stacking"),
    ],
)
def test_rounds_that_are_replayed_as_graphs_learn_the_same(kind, name):
    from torch._dynamo.utils import counters

    host, card = (simulation(kind, name, dtype=torch.float64) for _ in range(2))
    card.to("cuda").policy.compile_rounds()
    counters.clear()
    assert_learn_alike(host, card, 25, name)
    assert not counters["inductor"]["cudagraph_skips"]  # else torch launches operators one by one


def test_a_round_of_the_papers_policies_waits_as_seldom_as_is_counted_without_a_gpu():
    for kind, name, most in (
        ("legendre", "evidence", 0),
        ("logistic", "ofu_ecolog", 0),
        ("legendre", "alexp", 2),
    ):
        game = simulation(kind, name).to("cuda")
        game.play(5)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                for _ in range(10):
                    game.round()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(each.message) for each in caught) <= 10 * most


def test_a_fault_on_the_gpu_is_an_error_and_leaves_the_device_working():
    game = simulation("legendre", "ucb").to("cuda")
    offer, ones = game.environment.offer(), torch.ones(4, device="cuda")
    with pytest.raises(ValueError, match="out of range"):
        game.policy.update(offer, 99 * ones.long(), ones)
    assert game.play(2).isfinite().all()
    game.policy.agents.estimator.theta.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        game.play(2)
    assert ones.sum() == 4


def assert_bandits_agree(policy, features, path):
    rows = [(x, arm := ARMS[at % 3], arm == right(x)) for at, x in enumerate(CONTEXTS[:40])]
    options = {"dtype": torch.float64}
    bandits = [router(policy, features=features(), device=d, **options) for d in ("cpu", "cuda")]
    for bandit in bandits:
        bandit.warm_start(rows)
    bandits[1].save(path)
    bandits.append(Bandit.load(path, features(), device="cpu"))
    host, card, back = (bandit.choose(CONTEXTS[50]) for bandit in bandits)
    assert back.scores == pytest.approx(card.scores, abs=1e-6)
    if policy not in WEIGHED_BY_PLAYS:
        assert card.scores == pytest.approx(host.scores, abs=1e-3)
    bandits[1].learn(card.id, 1)
    bandits[1].add_arm("d")
    assert sum(bandits[1].choose(CONTEXTS[51]).probabilities.values()) == pytest.approx(1)


@every_policy
def test_a_bandit_scores_as_on_the_cpu_and_its_file_opens_there(policy, tmp_path):
    assert_bandits_agree(policy, maps, tmp_path / "bandit")


def test_so_does_one_with_a_learned_map(tmp_path):
    def features():
        return maps() | {"net": LearnedMap(first_refresh=16, max_steps=10, delay=2)}

    assert_bandits_agree("stacking", features, tmp_path / "bandit")

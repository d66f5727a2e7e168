"""Changes to arms and maps reach every worker."""

import pytest
import torch
from torch import nn

from tests.store.workers import ARMS, CONTEXTS, assert_same_state, kinds, maps, query, take_turns
from torchbandits import UnknownError
from torchbandits.features import LearnedMap, RandomReLU


def test_arms_come_and_go_for_all_workers(worker):
    first, second = worker(), worker()
    take_turns([first, second], CONTEXTS[:5])
    waiting = second.choose(CONTEXTS[5], ["a"])
    first.add_arm("d")
    first.learn(second.choose(CONTEXTS[6], ["d"]).id, 1)
    second.remove_arm("a")
    first.learn(waiting.id, 1)
    with pytest.raises(UnknownError):
        first.remove_arm("a")
    assert first.arms == ["b", "c", "d"]
    assert_same_state(first, second, worker(), worker(["b", "c", "d"]))


def test_a_store_keeps_its_arms_and_says_so(worker):
    worker()
    with pytest.warns(UserWarning, match="keeps its own arms"):
        assert worker([*ARMS, "d"]).arms == ARMS


def test_a_new_map_is_taken_from_the_spares_or_asked_for(worker):
    first, ready, lacking = worker(), worker(spare_features={"new": nn.Tanh()}), worker()
    take_turns([first, ready, lacking], CONTEXTS[:9])
    first.add_map("new", nn.Tanh())
    take_turns([first, ready], CONTEXTS[9:12])
    with pytest.raises(ValueError, match="the map 'new': pass it"):
        lacking.choose(CONTEXTS[0])
    for bandit in lacking, ready:
        with pytest.raises(ValueError, match="'new' is not the one"):
            bandit.add_map("new", nn.Softplus())
    lacking.add_map("new", nn.Tanh())
    ready.remove_map("relu")
    assert list(lacking.weights()) == ["plain", "new"]
    reopened = worker(features={"plain": nn.Identity(), "new": nn.Tanh()})
    assert_same_state(first, ready, lacking, reopened)


def test_a_warm_start_reaches_all_workers(worker):
    first, second = worker(), worker()
    first.warm_start([(context, "a", 1) for context in CONTEXTS[:20]])
    assert second.policy.rounds == 20
    assert_same_state(first, second)


def test_the_weights_of_a_learned_map_come_from_the_store(worker, address):
    def learned():
        return {"net": LearnedMap(first_refresh=8, delay=2, epochs=1)}

    first, second = (worker(features=maps() | learned()) for _ in range(2))
    take_turns([first, second], CONTEXTS[:5])
    with torch.no_grad():  # as if this worker's machine had rounded otherwise
        next(second.policy.trained_maps[0].networks.parameters()).add_(0.01)
    take_turns([first], CONTEXTS[5:12])
    assert first.policy.trained_maps[0].learned == 8
    assert kinds(address)["state"] == 3
    assert_same_state(first, second)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": {"plain": nn.Identity()}}, "with the map 'relu'"),
        ({"features": maps() | {"more": nn.Tanh()}}, "without the map 'more'"),
        ({"features": maps() | {"relu": RandomReLU(24, seed=5)}}, "'relu' is not the one"),
        ({"features": None}, "with the map 'plain'"),
        ({"policy": "alexp"}, "made with policy='evidence'"),
        ({"seed": 1}, "made with seed=0"),
        ({"log": "log.csv", "floor": 0.1}, "a store is a log"),
    ],
)
def test_a_worker_that_differs_is_refused(worker, address, arguments, message):
    worker().choose(CONTEXTS[0])
    before = kinds(address)
    with pytest.raises(ValueError, match=message):
        worker(**arguments)
    assert kinds(address) == before


def test_other_maps_are_noticed_at_the_first_context(worker):
    first, other = worker(), worker(features=maps() | {"plain": nn.Tanh()})
    first.choose(CONTEXTS[0])
    with pytest.raises(ValueError, match="'plain' is not the one"):
        other.choose(CONTEXTS[1])
    assert first.pending == 1


def test_a_later_format_is_refused(worker, address):
    worker()
    query(address, "UPDATE torchbandits_store SET format = 3")
    with pytest.raises(ValueError, match="has format 3"):
        worker()

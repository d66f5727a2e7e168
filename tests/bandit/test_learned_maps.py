import gc
import os
import subprocess
import sys
import threading
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from tests.bandit.routing import ARMS, CONTEXTS, serve
from torchbandits import Bandit
from torchbandits.features import LearnedMap, perceptron

SMALL = partial(perceptron, width=16)
RECIPE = LearnedMap(network=SMALL, first_refresh=48, growth=2.0, max_steps=60, delay=8)
QUICK = replace(RECIPE, first_refresh=10, max_steps=5, delay=4)


def router(recipe=QUICK, **options):
    features = {"plain": nn.Identity(), "net": recipe}
    return Bandit(ARMS, features, **{"sample": CONTEXTS} | options), features


def outcomes(decisions):
    return [(each.arm, each.probabilities, each.scores) for each in decisions]


def trained(bandit):
    return bandit.policy.trained_maps[0]


def with_dropout(inputs):
    tied = nn.Linear(8, 8)
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(), tied, tied)


@pytest.mark.parametrize("policy", ["stacking", pytest.param("alexp", marks=pytest.mark.slow)])
def test_the_weight_moves_to_a_learned_map_and_its_losses_are_charted(policy, tmp_path):
    features, right = {"plain": nn.Identity(), "net": RECIPE}, []
    with Bandit(["no", "yes"], features, policy=policy, tensorboard=tmp_path) as bandit:
        assert list(bandit.weights())[:2] == ["plain", "net"]
        for x in CONTEXTS[:300, :2]:
            decision = bandit.choose(x)
            right.append(decision.arm == ("yes" if x.prod() > 0 else "no"))
            bandit.learn(decision.id, right[-1])
    assert bandit.weights()["net"] > 0.6
    assert np.mean(right[-100:]) > 0.85
    losses = EventAccumulator(str(tmp_path)).Reload().Scalars("learned/net/validation_loss")
    assert losses[-1].value < losses[0].value / 2


def test_rewards_do_not_wait_for_training_until_its_weights_are_due():
    gate, order = threading.Event(), []

    class Slow(nn.Linear):
        def forward(self, x):
            if self.training:
                assert gate.wait(60)
            return super().forward(x)

    bandit, _ = router(replace(QUICK, network=partial(Slow, out_features=3)))
    serve(bandit, CONTEXTS[:13])
    assert not trained(bandit).networks.heads[0].weight.any()
    threading.Timer(0.1, lambda: (order.append("trained"), gate.set())).start()
    serve(bandit, CONTEXTS[13:14])
    assert order == ["trained"]
    assert trained(bandit).networks.heads[0].weight.any()


@pytest.mark.parametrize("policy", ["stacking", "thompson"])
@pytest.mark.parametrize("saved_at", [0, 12, 16])
def test_it_goes_on_after_loading_whatever_else_draws_random_numbers(policy, saved_at, tmp_path):
    recipe = replace(QUICK, network=with_dropout)
    bandit, features = router(recipe, policy=policy, sample=CONTEXTS if saved_at else None)
    serve(bandit, CONTEXTS[:saved_at])
    bandit.save(tmp_path / "saved")
    stream = torch.get_rng_state()
    expected = outcomes(serve(bandit, CONTEXTS[saved_at:28]))
    assert torch.get_rng_state().equal(stream)
    torch.rand(3)
    loaded = Bandit.load(tmp_path / "saved", features)
    assert outcomes(serve(loaded, CONTEXTS[saved_at:28])) == expected
    assert trained(loaded).learned == 20


def test_first_weights_and_training_depend_on_the_rewards_and_on_no_other_thread():
    def disturbed(inputs):
        other = threading.Thread(target=torch.rand, args=(5,))
        other.start()
        other.join()
        return with_dropout(inputs)

    rows = [(x, ARMS[n % 3], x[n % 3] > 0) for n, x in enumerate(CONTEXTS[:30])]
    at_once, singly = (router(replace(QUICK, network=n))[0] for n in (with_dropout, disturbed))
    ids = [at_once.choose(x, [arm]).id for x, arm, _ in rows]
    at_once.learn_batch(ids, [reward for *_, reward in rows])
    for x, arm, reward in rows:
        singly.learn(singly.choose(x, [arm]).id, reward)
    assert trained(singly).learned == 20
    torch.testing.assert_close(*(trained(b).networks.state_dict() for b in (at_once, singly)))


def test_loading_names_a_learned_map_that_is_missing_or_differs(tmp_path):
    bandit, features = router()
    bandit.save(path := tmp_path / "saved")
    with pytest.raises(ValueError, match="saved with the map 'net'"):
        Bandit.load(path, {"plain": nn.Identity()})
    with pytest.raises(ValueError, match="'net' was saved as a learned one"):
        Bandit.load(path, features | {"net": nn.Identity()})
    with pytest.raises(ValueError, match="does not fit the policy"):
        Bandit.load(path, features | {"net": LearnedMap()})


@pytest.mark.parametrize("policy", ["stacking", "alexp", "ucb"])
def test_arms_come_and_go_while_it_trains(policy):
    bandit, _ = router(policy=policy)
    played = [each.arm for each in serve(bandit, CONTEXTS[:21])]
    head = trained(bandit).networks.heads[0].weight
    bandit.add_arm("d")
    bandit.remove_arm("a")
    assert trained(bandit).networks.heads[0].weight[:2].equal(head[1:])
    kept = [bandit.arms[arm] for arm in trained(bandit).history.rows.arms[0]]
    assert kept == [arm for arm in played if arm != "a"]
    serve(bandit, CONTEXTS[21:24])
    assert trained(bandit).learned == 20


@pytest.mark.parametrize("policy", ["stacking", "evidence", "ucb"])
def test_the_other_arms_keep_their_scores_when_one_goes(policy):
    recipe = replace(QUICK, max_steps=60, first_refresh=60, delay=0)
    bandit = Bandit(ARMS, {"net": recipe}, sample=CONTEXTS, policy=policy)
    bandit.warm_start([(x, ARMS[n % 3], x[n % 3] > 0) for n, x in enumerate(CONTEXTS[:60])])
    before = [bandit.choose(x).scores["c"] for x in CONTEXTS[60:90]]
    bandit.remove_arm("a")
    after = [bandit.choose(x).scores["c"] for x in CONTEXTS[60:90]]
    assert np.abs(np.subtract(after, before)).mean() < 0.04


@pytest.mark.parametrize(("policy", "own"), [("evidence", []), ("stacking", ["no_context"])])
def test_maps_come_and_go_beside_a_learned_one(policy, own, tmp_path):
    bandit = Bandit(ARMS, {"plain": nn.Identity()}, policy=policy)
    serve(bandit, CONTEXTS[:40])
    bandit.add_map("net", QUICK)
    serve(bandit, CONTEXTS[40:45])
    assert trained(bandit).learned == 41
    bandit.add_map("tanh", nn.Tanh())
    bandit.add_map("head", replace(QUICK, inputs="tanh"))
    with pytest.raises(ValueError, match="'head' reads 'tanh'"):
        bandit.remove_map("tanh")
    bandit.remove_map("plain")
    assert list(bandit.weights()) == ["tanh", "net", "head", *own]
    bandit.save(tmp_path / "saved")
    features = {"head": replace(QUICK, inputs="tanh"), "net": QUICK, "tanh": nn.Tanh()}
    loaded = Bandit.load(tmp_path / "saved", features)
    assert outcomes(serve(loaded, CONTEXTS[45:55])) == outcomes(serve(bandit, CONTEXTS[45:55]))
    bandit.remove_map("net")
    bandit.remove_map("head")
    serve(bandit, CONTEXTS[55:57])
    assert list(bandit.weights()) == ["tanh", *own]


@pytest.mark.parametrize("policy", ["stacking", "ucb"])
def test_a_column_that_comes_late_reaches_a_learned_map(policy):
    sample = [{"x": x} for x in CONTEXTS[:50, 0]]
    recipe = replace(QUICK, first_refresh=20)
    bandit, right = Bandit(["a", "b"], {"net": recipe}, sample=sample, policy=policy), []
    for x, y in CONTEXTS[:150, :2]:
        decision = bandit.choose({"x": x, "side": (side := "a" if y > 0 else "b")})
        right.append(decision.arm == side)
        bandit.learn(decision.id, right[-1])
    assert np.mean(right[-40:]) > 0.9


def test_a_network_of_two_arguments_gets_the_context_and_the_action():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.user, self.item = nn.Linear(4, 6), nn.Linear(2, 6)

        def forward(self, context, action):
            return self.user(context) * self.item(action)

    torch.manual_seed(0)
    items = {name: np.array([np.cos(turn), np.sin(turn)]) for turn, name in enumerate("abcdef")}
    features = {"towers": replace(RECIPE, network=Towers(), learning_rate=0.03)}
    bandit, regret = Bandit(items, features, "real", arm_features=items, sample=CONTEXTS), []
    for x in CONTEXTS[:150]:
        decision, pays = bandit.choose(x), {name: x[:2] @ item for name, item in items.items()}
        bandit.learn(decision.id, pays[decision.arm])
        regret.append(max(pays.values()) - pays[decision.arm])
    assert np.mean(regret[-40:]) < 0.05


@pytest.mark.parametrize("kind", [lambda module: module, lambda module: LearnedMap(network=module)])
def test_a_module_that_is_changed_in_place_is_noticed(kind):
    mine = nn.Linear(4, 3)
    bandit = Bandit(ARMS, {"mine": kind(mine)})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        serve(bandit, CONTEXTS[:70])
    mine.weight.data.mul_(1.01)
    with pytest.warns(UserWarning, match=r"changed in place.*add_map.*remove_map\('mine'\)"):
        serve(bandit, CONTEXTS[70:140])


def test_a_training_ends_when_its_bandit_is_dropped():
    before = set(threading.enumerate())
    bandit, _ = router(replace(QUICK, min_steps=10**6, max_steps=10**6, batch_size=1))
    serve(bandit, CONTEXTS[:10])
    (thread,) = (each for each in set(threading.enumerate()) - before if "training" in each.name)
    del bandit
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_forked_process_does_not_wait_for_a_thread_that_it_lacks(monkeypatch):
    first, second = router()[0], router()[0]
    expected = outcomes(serve(first, CONTEXTS[:16]))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda _: None)
        decisions = serve(second, CONTEXTS[:12])
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert outcomes(decisions + serve(second, CONTEXTS[12:16])) == expected


@pytest.mark.slow
def test_a_program_loads_no_lightning_and_ends_in_mid_training():
    program = """
import sys
from torchbandits import Bandit
from torchbandits.features import LearnedMap
endless = LearnedMap(first_refresh=8, growth=10, epochs=10**8, max_steps=10**6, batch_size=8)
bandit = Bandit(["a", "b"], {"quick": LearnedMap(first_refresh=2, delay=0), "endless": endless})
for x in range(9):
    bandit.learn(bandit.choose([x, 1.0]).id, x % 2)
assert bandit.policy.trained_maps[0].learned and "lightning" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)

"""Scoring, copying, erasing and setting a bandit in service, and interrupting it."""

import copy
import multiprocessing
import pickle
import sys
import threading
import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from tests.bandit.routing import ARMS, CONTEXTS, router, serve
from torchbandits import Bandit, UnknownError
from torchbandits.features import LearnedMap

ITEMS = np.random.default_rng(1).normal(size=(30, 3))
KINDS = {
    "stacking": lambda: Bandit(ARMS, floor=0.1),
    "thompson": lambda: router("thompson"),
    "alexp": lambda: router("alexp"),
    "budget": lambda: router(costs={"a": 0, "b": 1, "c": 3}, budget=1, floor=0.1),
    "catalogue": lambda: Bandit(range(30), arm_features=ITEMS, shortlist=8, floor=0.1),
    "learned": lambda: router(
        features={"plain": nn.Identity(), "net": LearnedMap(first_refresh=8, epochs=1)}
    ),
}


def trained(kind):
    serve(bandit := KINDS[kind](), CONTEXTS[:20])
    return bandit


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_are_the_scores_of_a_choice_and_change_nothing(kind):
    bandit, calm = trained(kind), trained(kind)
    scores, chances = bandit.predict(CONTEXTS[20:25]), bandit.probabilities(CONTEXTS[20:25])
    assert bandit.status() == calm.status()
    decisions = serve(bandit, CONTEXTS[20:23])
    assert decisions == serve(calm, CONTEXTS[20:23])
    assert scores.iloc[0].to_dict() == pytest.approx(decisions[0].scores, abs=1e-4)
    assert chances.sum(axis=1).tolist() == pytest.approx([1] * 5, abs=1e-5)
    if kind != "thompson":  # whose chances are those of a new pool of draws each time
        assert chances.iloc[0].to_dict() == pytest.approx(decisions[0].probabilities, abs=1e-3)


def test_a_table_is_predicted_by_its_index_even_before_the_first_choice():
    bandit, rows = Bandit(ARMS), pd.DataFrame({"x": [1.0, 2.0]}, index=["p", "q"])
    found = bandit.predict(rows)
    assert (list(found.index), list(found.columns), bandit.policy) == (["p", "q"], ARMS, None)
    assert bandit.probabilities(rows, [["a"], None]).iloc[0].tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match="estimates no rewards"):
        router("uniform").predict(CONTEXTS[:2])


def test_the_memory_of_a_prediction_grows_only_by_its_result():
    serve(bandit := router("stacking", features={"plain": nn.Identity()}), CONTEXTS[:5])
    bandit.predict(CONTEXTS)
    peaks = []
    for copies in 4, 24:
        rows = np.tile(CONTEXTS, (copies, 1))
        tracemalloc.start()
        result = bandit.predict(rows)
        peaks.append(tracemalloc.get_traced_memory()[1] - result.to_numpy().nbytes)
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_goes_on_as_the_original_does(kind):
    bandit = trained(kind)
    waiting = bandit.choose(CONTEXTS[20])
    twins = [bandit, copy.deepcopy(bandit), pickle.loads(pickle.dumps(bandit))]
    for twin in twins:
        twin.learn(waiting.id, 1)
    first, *others = (serve(twin, CONTEXTS[21:25]) for twin in twins)
    assert others == [first, first]


def test_an_upload_can_be_sent_twice():
    bandit = router()
    ids = [each.id for each in bandit.choose_batch(CONTEXTS[:6])]
    assert bandit.learn_batch(ids[:4], [1, 0, 1, 0], unknown="skip") == 4
    assert bandit.learn_batch([*ids, ids[5], "never"], [1] * 8, unknown="skip") == 2
    assert bandit.policy.rounds == 6
    with pytest.raises(ValueError, match="unknown"):
        bandit.learn_batch([], [], unknown="ignore")


class Logarithm(nn.Module):
    def forward(self, x):
        return torch.log(x + 50)


def test_a_batch_that_a_map_cannot_read_teaches_nothing():
    serve(bandit := router(), CONTEXTS[:9])
    ids = [bandit.choose(x - 99 * (n == 3)).id for n, x in enumerate(CONTEXTS[:6])]
    bandit.add_map("log", Logarithm())
    with pytest.raises(ValueError, match="'log'"):
        bandit.learn_batch(ids, [1] * 6)
    assert (bandit.pending, bandit.policy.rounds) == (6, 9)


def test_a_setting_is_set_or_refused(tmp_path):
    serve(bandit := router(), CONTEXTS[:30])
    bandit.floor = 0.3
    assert min(bandit.choose(CONTEXTS[0]).probabilities.values()) >= 0.1 - 1e-6
    with pytest.raises(ValueError, match="floor"):
        bandit.floor = 2
    with pytest.raises(AttributeError, match="budget cannot be set"):
        bandit.budget = 1
    assert copy.deepcopy(bandit).floor == 0.3


def visit(number):
    return {"email": f"user{number % 10}@example.com", "note": {"text": f"secret{number}x"}, "n": 1}


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize("items", [None, {arm: {"kind": arm} for arm in ARMS}])
def test_pruned_contexts_are_in_no_later_file(tmp_path, items):
    def texts():
        bandit.save(tmp_path / "saved")
        return (tmp_path / "saved").read_bytes()

    bandit, ids = Bandit(ARMS, arm_features=items, sample=[visit(0), visit(1)]), []
    for number in range(40):
        ids.append(bandit.choose(visit(number)).id)
        bandit.learn(ids[-1], number % 2)
    waiting, kept = bandit.choose(visit(77)), bandit.choose({"email": "kept@example.com"})
    scores = bandit.predict([visit(3)])
    assert b"secret77x" in texts()
    assert bandit.prune(ids=[ids[0], ids[5], waiting.id, "never"]) == 3
    assert not any(f"secret{number}x".encode() in texts() for number in (0, 5, 77))
    assert bandit.prune(older_than=3_600) == 0
    time.sleep(0.01)
    assert bandit.prune(older_than=0) == 38
    assert b"user" not in texts() and b"secret" not in texts()
    loaded = Bandit.load(tmp_path / "saved")
    assert loaded.predict([visit(3)]).equals(scores)
    loaded.learn(kept.id, 1)
    with pytest.raises(UnknownError):
        loaded.learn(waiting.id, 1)
    assert loaded.policy.rounds == 41


def interrupted(call, at):
    """Ctrl-C as the package's function number `at` begins. Returns how many began."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        if event == "call" and "/torchbandits/" in frame.f_code.co_filename:
            calls += 1
            if calls == at:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_wherever_an_interrupt_strikes_each_reward_counts_once():
    """The last of these rewards makes room for a late column."""
    first = Bandit(ARMS, {"plain": nn.Identity()}, sample=[{"u": 0}, {"u": 1}])
    ids = [first.choose({"u": x[0], "late": x[1]}).id for x in CONTEXTS[:32]]
    first.learn_batch(ids[:30], [0, 1] * 15)

    def reward(bandit):
        return lambda: bandit.learn_batch(ids[30:], [0, 1], unknown="skip")

    total = interrupted(reward(calm := copy.deepcopy(first)), 0)
    assert calm.policy.problem.layout.width > first.policy.problem.layout.width
    for at in {*range(1, 45, 2), *np.linspace(45, total, 12).astype(int)}:
        interrupted(reward(bandit := copy.deepcopy(first)), at)
        reward(bandit)()
        assert (bandit.policy.rounds, bandit.status()) == (32, calm.status()), at
        copy.deepcopy(bandit).choose({"u": 0, "late": 1})


class Slow(nn.Module):
    inside = threading.Event()

    def forward(self, x):
        if threading.current_thread() is not threading.main_thread():
            self.inside.set()
            time.sleep(0.1)
        return x


def test_a_fork_beside_a_busy_thread_can_choose():
    serve(bandit := router(features={"slow": Slow()}), CONTEXTS[:2])
    (busy := threading.Thread(target=bandit.choose, args=[CONTEXTS[0]])).start()
    Slow.inside.wait()
    child = multiprocessing.get_context("fork").Process(target=serve, args=(bandit, CONTEXTS[:2]))
    child.start()
    child.join(60)
    child.kill()
    busy.join()
    assert child.exitcode == 0


def test_a_map_that_fails_while_its_statistics_are_reviewed_costs_no_reward():
    class FailsOnBatches(nn.Module):
        is_broken = False

        def forward(self, x):
            if self.is_broken and len(x) > 2:
                raise RuntimeError("out of memory")
            return x

    bandit = Bandit([0, 1], {"mine": (module := FailsOnBatches())}, sample=CONTEXTS[:8])
    module.is_broken = True
    with pytest.warns(UserWarning, match="'mine' failed on numbers: out of memory"):
        for context in CONTEXTS[:40]:
            bandit.learn(bandit.choose(context).id, 1)
    assert bandit.policy.rounds == 40

import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from tests.bandit.routing import (
    ARMS,
    CONTEXTS,
    accuracy,
    every_policy,
    main_policies_and_slowly_the_rest,
    right,
    router,
    serve,
)
from torchbandits import Bandit, UnknownError
from torchbandits.data.logs import read_log
from torchbandits.features import Pixels


@every_policy
def test_propensities_match_frequencies(policy):
    bandit = router(policy, floor=0.1, sample=CONTEXTS)
    serve(bandit, CONTEXTS[:12])
    decisions = bandit.choose_batch([CONTEXTS[50]] * 500, [["a", "c"]] * 500)
    counts = Counter(decision.arm for decision in decisions)
    assert all(each.propensity == each.probabilities[each.arm] > 0.049 for each in decisions)
    assert "b" not in counts
    for arm in ARMS:
        reported = np.mean([each.probabilities[arm] for each in decisions])
        assert abs(counts[arm] / 500 - reported) <= 4 * math.sqrt(reported * (1 - reported) / 500)


def test_ties_are_shared():
    assert router().choose(CONTEXTS[0]).propensity == pytest.approx(1 / 3)


@main_policies_and_slowly_the_rest
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda bandit, id: bandit.choose([0, 1, math.nan, 2]), "NaN"),
        (lambda bandit, id: bandit.choose([0, 1, 2]), "3 numbers"),
        (lambda bandit, id: bandit.choose("text"), "a string"),
        (lambda bandit, id: bandit.choose(CONTEXTS[0], ["a", "z"]), "'z'"),
        (lambda bandit, id: bandit.choose(CONTEXTS[0], []), "available"),
        (lambda bandit, id: bandit.learn(id, 5), "0 or 1"),
        (lambda bandit, id: bandit.learn_batch([id, "never"], [1, 1]), "never"),
        (lambda bandit, id: bandit.warm_start([(CONTEXTS[0], "a", 1, 1.5)]), "propensity"),
        (lambda bandit, id: bandit.add_map("bad", nn.Linear(9, 2)), "'bad'|cannot add"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(policy, mistake, message):
    troubled, calm = router(policy), router(policy)
    for bandit in calm, troubled:
        serve(bandit, CONTEXTS[:3])
    ids = {bandit: bandit.choose(CONTEXTS[3]).id for bandit in (calm, troubled)}
    with pytest.raises((ValueError, KeyError), match=message):
        mistake(troubled, ids[troubled])
    for bandit, id in ids.items():
        bandit.learn(id, 1)
    assert serve(troubled, CONTEXTS[4:7]) == serve(calm, CONTEXTS[4:7])


@pytest.mark.parametrize("policy", ["evidence", "alexp", "thompson"])
def test_real_rewards_of_any_offset_and_size_are_learned(policy):
    bandit, hits = router(policy, reward="real"), []
    for context in CONTEXTS[:300]:
        decision = bandit.choose(context)
        hits.append(decision.arm == right(context))
        bandit.learn(decision.id, -10_000 + 500 * hits[-1])
    assert np.mean(hits[200:]) > 0.8
    assert -10_500 < max(decision.scores.values()) < -9_000
    assert sum(bandit.weights().values()) == pytest.approx(1)


def test_rewards_may_come_late_and_out_of_order_but_only_once():
    bandit = router()
    decisions = bandit.choose_batch(CONTEXTS[:300])
    for decision, context in reversed(list(zip(decisions, CONTEXTS, strict=False))):
        bandit.learn(decision.id, decision.arm == right(context))
    with pytest.raises(UnknownError, match="rewarded already"):
        bandit.learn(decisions[0].id, 1)
    assert accuracy(bandit, CONTEXTS[300:400]) > 0.8


def test_decisions_past_the_cap_or_the_time_limit_count_as_no_click(monkeypatch):
    bandit = router(max_pending=5, expire_after=60, expired_reward=0)
    decisions = bandit.choose_batch(CONTEXTS[:8])
    assert (bandit.pending, bandit.policy.rounds) == (5, 3)
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(UnknownError, match="expired"):
        bandit.learn(decisions[-1].id, 1)
    assert (bandit.expire(), bandit.policy.rounds) == (5, 8)


def test_threads_lose_no_reward():
    bandit = router()
    with ThreadPoolExecutor(6) as pool:
        served = list(pool.map(lambda part: serve(bandit, part), np.split(CONTEXTS[:300], 6)))
    assert sum(map(len, served)) == 300
    assert (bandit.policy.rounds, bandit.pending) == (300, 0)


@pytest.mark.parametrize(
    ("context", "features"),
    [
        (lambda side, n: {"side": side, "count": n, "flat": 1, "gap": None}, None),
        (lambda side, n: pd.Series({"side": side, "count": n}), None),
        (lambda side, n: torch.tensor([side == "red", n / 1000]), None),
        (
            lambda side, n: Image.new("RGB", (9, 9), side),
            {"flat": nn.Sequential(Pixels(2), nn.Flatten())},
        ),
    ],
)
def test_each_kind_of_context_is_learned(context, features):
    bandit, hits = Bandit(["red", "blue"], features), []
    for n, side in enumerate(np.random.default_rng(0).choice(["red", "blue"], 80).tolist()):
        decision = bandit.choose(context(side, n % 7))
        hits.append(decision.arm == side)
        bandit.learn(decision.id, hits[-1])
    assert np.mean(hits[40:]) > 0.85


def test_bounds_on_arms_with_features_are_certified_and_hold():
    arms, theta = {"a": [1.0, 0.0], "b": [0.0, 1.0], "c": [0.6, 0.6]}, np.array([2.0, -1.0])
    rates = {arm: 1 / (1 + np.exp(-theta @ x)) for arm, x in arms.items()}
    options = {"policy": "ofu_ecolog", "arm_features": arms, "norm_bound": 3.0}
    bandit, random = Bandit(arms, {"plain": nn.Identity()}, **options), np.random.default_rng(0)
    for _ in range(300):
        decision = bandit.choose()
        assert all(low < rates[arm] < high for arm, (low, high) in decision.bounds.items())
        bandit.learn(decision.id, random.random() < rates[decision.arm])
    assert (decision.certified, decision.arm) == (True, "a")
    assert not router().choose(CONTEXTS[0]).certified


def test_its_log_keeps_names_as_text_and_warms_up_another_policy(tmp_path):
    names = ["=1+1", "../x", "a|b"]
    files = {"log": tmp_path / "log.csv", "tensorboard": tmp_path / "charts"}
    with Bandit(names, {"$x$": nn.Identity()}, policy="uniform", **files) as bandit:
        for context in CONTEXTS[:300]:
            decision = bandit.choose(context)
            bandit.learn(decision.id, decision.arm == names[context[:3].argmax()])
    assert set(read_log(files["log"]).arms) == set(names)
    assert ",=1+1" not in files["log"].read_text()
    tags = EventAccumulator(str(files["tensorboard"])).Reload().Tags()["scalars"]
    assert {"weights/$x$", "reward/mean"} <= set(tags)
    heir = Bandit(names)
    heir.warm_start(files["log"])
    assert [heir.choose(3 * x).arm for x in np.eye(4)[:3]] == names

"""`Bandit` with a factory, `text`, `exclusive` and `noise`."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.bandit.routing import ARMS, CONTEXTS, maps, right, router, serve
from torchbandits import Bandit
from torchbandits.data import read_log
from torchbandits.policies import UCB, Uniform
from torchbandits.policies.selection import Evidence


def test_a_factory_is_told_the_problem():
    problems = []

    def factory(problem):
        problems.append(problem)
        return Uniform(problem)

    bandit = router(factory, reward="real", noise=0.5, norm_bound=2.0, horizon=70, seed=4)
    assert bandit.choose(CONTEXTS[0], ["a", "c"]).probabilities == {"a": 0.5, "b": 0, "c": 0.5}
    told = problems[-1]
    assert (told.arms, told.layout.names, told.per_arm) == (3, ("plain", "relu"), True)
    assert (told.reward, told.noise, told.norm_bound) == ("real", 0.5, 2.0)
    assert (told.horizon, told.seed) == (70, 4)


def test_a_bandit_of_a_factory_is_loaded_with_that_factory(tmp_path):
    factory, path = partial(Evidence, exploration=UCB(2.0)), tmp_path / "bandit"
    first = router(factory)
    serve(first, CONTEXTS[:10])
    first.save(path)
    with pytest.raises(ValueError, match="factory"):
        Bandit.load(path, maps())
    with pytest.raises(ValueError, match="Evidence"):
        Bandit.load(path, maps(), policy=Uniform)
    second = Bandit.load(path, maps(), policy=factory)
    assert second.choose(CONTEXTS[10]).scores == first.choose(CONTEXTS[10]).scores


def test_a_factory_must_return_a_policy():
    with pytest.raises(ValueError, match="must return a Policy"):
        router(lambda problem: nn.Identity()).choose(CONTEXTS[0])


class Mentions(nn.Module):
    """Which of the arms' names each text holds."""

    def forward(self, texts):
        return torch.tensor([[float(arm in text.split()) for arm in ARMS] for text in texts])


def test_a_rows_text_reaches_the_maps_and_the_log(tmp_path):
    arguments = {"features": {"mentions": Mentions()}, "text": "question"}
    rows = [
        {"question": f"ticket {n} about {right(x)}", "hour": n % 5}
        for n, x in enumerate(CONTEXTS[:60])
    ]
    hits = []
    with router("evidence", log=tmp_path / "log.csv", **arguments) as bandit:
        for row in rows:
            decision = bandit.choose(row)
            hits.append(row["question"].endswith(decision.arm))
            bandit.learn(decision.id, hits[-1])
    assert np.mean(hits[30:]) > 0.9
    log = read_log(tmp_path / "log.csv", text="question")
    assert log.texts == [row["question"] for row in rows]
    heir = router("evidence", **arguments)
    heir.warm_start(tmp_path / "log.csv")
    assert [heir.choose({"question": f"is it {arm}", "hour": 1}).arm for arm in ARMS] == ARMS


def test_a_text_column_that_the_row_lacks_is_named():
    with pytest.raises(ValueError, match="question"):
        router("evidence", features={"mentions": Mentions()}, text="question").choose({"hour": 1})


def test_with_exclusive_a_success_counts_against_the_other_arms():
    scores = {}
    for exclusive in (False, True):
        bandit = router("ucb", exclusive=exclusive, sample=CONTEXTS)
        bandit.warm_start([(CONTEXTS[0], "b", 1)] * 2 + [(CONTEXTS[0], "a", 1)] * 8)
        scores[exclusive] = bandit.choose(CONTEXTS[0]).scores
    assert scores[False]["b"] > 0.6
    assert scores[True]["b"] < 0.45 < scores[True]["a"]


@pytest.mark.parametrize("noise", [0.1, 3.0])
def test_with_noise_the_scores_are_those_of_bayesian_regression(noise):
    """The prior is N(0, S²/width), for a bound S on the length of θ."""
    features, x = {"plain": nn.Identity()}, CONTEXTS[:20]
    rewards = x @ [1.0, -1.0, 0.5, 0.0] + 0.3
    bandit = router("ucb", features=features, reward="real", noise=noise, norm_bound=3.0)
    bandit.warm_start([(row, "a", reward) for row, reward in zip(x, rewards, strict=True)])
    precision = x.T @ x / noise**2 + np.eye(4) * 4 / 3.0**2
    theta = np.linalg.solve(precision, x.T @ rewards / noise**2)
    expected = {"a": CONTEXTS[30] @ theta, "b": 0, "c": 0}
    assert bandit.choose(CONTEXTS[30]).scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exclusive": True, "reward": "real"}, "exclusive"),
        ({"noise": 1.0}, "noise"),
        ({"noise": 0.0, "reward": "real"}, "noise"),
    ],
)
def test_facts_that_do_not_fit_the_reward_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        router("evidence", **arguments)

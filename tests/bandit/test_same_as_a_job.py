"""What wins an experiment is what gets deployed."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from torchbandits import Bandit
from torchbandits.data import read_log
from torchbandits.environments import Labelled, Table
from torchbandits.evaluation import Simulation
from torchbandits.features import linear_maps, random_maps, text_maps
from torchbandits.policies.catalogue import POLICIES

SELECTORS = [name for name in ("evidence", "alexp", "stacking") if name in POLICIES]
TOPICS = {"food": ["soup", "bread", "cake"], "travel": ["train", "flight", "hotel"]}


class Squares(nn.Module):
    def forward(self, x):
        return torch.cat([x, x.square()], -1)


def table(rows=300):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"age": random.normal(50, 9, rows), "income": random.lognormal(9, 1, rows)}
    )
    frame["shop"] = [f"shop {row % 140}" for row in range(rows)]  # more than get a slot
    frame["label"] = np.where(frame.age > 50, "old", np.where(frame.income > 8e3, "rich", "other"))
    frame.loc[::7, "income"] = np.nan
    return frame


def assert_same_rounds(environment, bandit, contexts, policy):
    job = Simulation(POLICIES[policy](environment.problem), environment)
    for row in environment.order[0].tolist():
        offer, decision = environment.offer(), bandit.choose(contexts[row])
        expected = job.policy.distribution(offer)[0].tolist()
        assert list(decision.probabilities.values()) == pytest.approx(expected, abs=1e-4)
        arm = torch.tensor([environment.arms.index(decision.arm)])
        reward = environment.pay(arm).reward
        job.policy.update(offer, arm, reward)
        bandit.learn(decision.id, reward.item())
    assert list(bandit.weights()) == list(job.policy.candidates)
    assert list(bandit.weights().values()) == pytest.approx(job.policy.weights()[0], abs=1e-4)


@pytest.mark.parametrize("policy", SELECTORS)
def test_on_a_table(tmp_path, policy):
    maps = {"random": random_maps(16, scales=[1], depths=[1]), "squares": Squares()}
    table().to_parquet(tmp_path / "rows.parquet")
    options = {"features": maps, "seed": 3, "dtype": torch.float64}
    environment = Table(tmp_path / "rows.parquet", "label", horizon=100, **options)
    rows = table().drop(columns="label")
    bandit = Bandit(environment.arms, policy=policy, sample=rows, **options)
    assert_same_rounds(environment, bandit, rows.to_dict("records"), policy)


@pytest.mark.parametrize("preparation", [None, {"centre_outputs": False, "unit_length": False}])
def test_on_uncentred_vectors(preparation):
    x = np.random.default_rng(0).normal(5, 1, size=(100, 3))
    options = {"features": {"plain": nn.Identity()}, "preparation": preparation}
    environment = Labelled(x, torch.tensor(x.argmax(-1)), dtype=torch.float64, **options)
    bandit = Bandit(environment.arms, policy="evidence", sample=x, dtype=torch.float64, **options)
    assert_same_rounds(environment, bandit, x, "evidence")


def test_on_text_with_described_arms():
    asked = [(f"{o} the {w}", t) for t, ws in TOPICS.items() for w in ws for o in ("book", "rate")]
    texts, labels = [text for text, _ in asked], torch.tensor([t == "travel" for _, t in asked])
    maps = text_maps()
    environment = Labelled(texts, labels.long(), list(TOPICS), features=maps, describe_arms=True)
    bandit = Bandit(TOPICS, maps, policy="evidence", sample=texts, descriptions=True)
    assert_same_rounds(environment, bandit, texts, "evidence")


def test_a_log_is_ranked_on_the_features_of_a_job(tmp_path):
    maps = linear_maps() | {"squares": Squares()}
    rows = table().drop(columns="label")
    log = read_log(rows.assign(arm=0, reward=1), propensity=None, context=list(rows))
    environment = Labelled(rows, torch.arange(len(rows)) % 2, features=maps)
    columns, _ = log.features(maps, rows=environment.order[0])
    torch.testing.assert_close(columns, environment.columns[environment.slots[0]])

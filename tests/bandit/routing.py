"""A small routing task: the right arm is the largest of a context's first three numbers."""

import numpy as np
import pytest
from torch import nn

from torchbandits import Bandit
from torchbandits.features import RandomReLU
from torchbandits.policies.catalogue import POLICIES

ARMS = ["a", "b", "c"]
CONTEXTS = np.random.default_rng(0).normal(size=(600, 4))
every_policy = pytest.mark.parametrize("policy", POLICIES)


def maps():
    return {"plain": nn.Identity(), "relu": RandomReLU(24)}


def router(policy="evidence", **options):
    return Bandit(ARMS, **{"features": maps(), "horizon": 100, "policy": policy} | options)


def right(context):
    return ARMS[context[:3].argmax()]


def serve(bandit, contexts):
    decisions = []
    for context in contexts:
        decisions.append(bandit.choose(context))
        bandit.learn(decisions[-1].id, decisions[-1].arm == right(context))
    return decisions


def accuracy(bandit, contexts):
    decisions = serve(bandit, contexts)
    return np.mean([each.arm == right(x) for each, x in zip(decisions, contexts, strict=True)])

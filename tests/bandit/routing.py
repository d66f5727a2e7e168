"""A small routing task: the right arm is the largest of a context's first three numbers."""

import dataclasses

import numpy as np
import pytest
from torch import nn

from torchbandits import Bandit
from torchbandits.features import RandomReLU
from torchbandits.policies.catalogue import POLICIES

ARMS = ["a", "b", "c"]
CONTEXTS = np.random.default_rng(0).normal(size=(600, 4))
every_policy = pytest.mark.parametrize("policy", POLICIES)
MAIN_POLICIES = ("stacking", "evidence", "alexp", "thompson", "ofu_ecolog")
main_policies_and_slowly_the_rest = pytest.mark.parametrize(
    "policy",
    [pytest.param(p, marks=[] if p in MAIN_POLICIES else [pytest.mark.slow]) for p in POLICIES],
)


def maps():
    return {"plain": nn.Identity(), "relu": RandomReLU(24)}


def router(policy="evidence", **options):
    return Bandit(ARMS, **{"features": maps(), "horizon": 100, "policy": policy} | options)


def right(context):
    return ARMS[context[:3].argmax()]


def without_id(decision):
    """No two decisions have the same id, so those of two bandits are compared without it."""
    return dataclasses.replace(decision, id="")


def serve(bandit, contexts):
    """The decisions, which are all rewarded, without their ids."""
    decisions = []
    for context in contexts:
        decision = bandit.choose(context)
        bandit.learn(decision.id, decision.arm == right(context))
        decisions.append(without_id(decision))
    return decisions


def accuracy(bandit, contexts):
    decisions = serve(bandit, contexts)
    return np.mean([each.arm == right(x) for each, x in zip(decisions, contexts, strict=True)])

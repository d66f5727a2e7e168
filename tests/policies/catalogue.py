"""Every policy, on a small problem of each kind that it plays."""

from functools import partial

import pytest
import torch

from torchbandits.environments import Labelled, Legendre, Logistic
from torchbandits.evaluation import Simulation, build_policy
from torchbandits.features import RandomReLU, linear_maps
from torchbandits.policies import (
    Greedy,
    Oracle,
    SingleAgent,
    Thompson,
    Uniform,
    logistic,
    selection,
)


def table(**options):
    x = torch.randn(60, 3, generator=torch.Generator().manual_seed(0), device="cpu")
    features = linear_maps() | {"relu": RandomReLU(20)}
    return Labelled(x, x.argmax(-1), features=features, **options)


ENVIRONMENTS = {
    "legendre": partial(Legendre, degree=3, terms=2, grid=7),
    "bernoulli": partial(Legendre, degree=3, terms=2, grid=7, reward="bernoulli", scale=3.0),
    "logistic": partial(Logistic, dim=3, arms=5, arm_set="changing"),
    "table": table,
    "exclusive": partial(table, exclusive=True),
}
ANYWHERE = {
    "alexp": selection.ALEXP,
    "alexp of thompson": partial(selection.ALEXP, exploration=Thompson(draws=3)),
    "evidence": selection.Evidence,
    "mixture": partial(selection.Evidence, rule="mixture", discount=0.9),
    "equal": selection.EqualWeights,
    "corral": selection.Corral,
    "etc": selection.ExploreThenCommit,
    "ets": selection.ExploreThenSelect,
    "ucb": SingleAgent,
    "thompson": partial(SingleAgent, exploration=Thompson()),
    "greedy": partial(SingleAgent, exploration=Greedy()),
    "uniform": Uniform,
}
ON_CLICKS = {
    "ofu_ecolog": logistic.ofu_ecolog,
    "ts_ecolog": logistic.ts_ecolog,
    "forgetful": partial(logistic.ts_ecolog, discount=0.9),
    "evidence of ecolog": partial(selection.Evidence, estimator=logistic.ecolog),
}
BASELINES = {
    "paper": partial(logistic.ofu_ecolog, radius="paper"),
    "glm_ucb": logistic.GLMUCB,
    "log_ucb": logistic.LogUCB,
    "logucb1": partial(logistic.LogUCB, form="logucb1"),
    "ofulog_r": logistic.OFULogR,
    "ofuglb": partial(logistic.OFULogR, form="ofuglb"),
    "gloc": logistic.GLOC,
    "ol2m": logistic.OL2M,
}
POLICIES = ANYWHERE | ON_CLICKS | BASELINES | {"oracle": Oracle}
PAIRS = [
    ("legendre", "oracle"),
    *((kind, name) for kind in ("legendre", "bernoulli", "table") for name in ANYWHERE),
    *((kind, name) for kind in ("logistic", "table", "exclusive") for name in ON_CLICKS),
    *(("logistic", name) for name in BASELINES),
    ("exclusive", "evidence"),
    ("exclusive", "alexp"),
]
every_pair = pytest.mark.parametrize(("kind", "name"), PAIRS)


def simulation(kind, name, runs=4, **options):
    environment = ENVIRONMENTS[kind](runs=runs, horizon=30, **options)
    return Simulation(build_policy(POLICIES[name], environment), environment)

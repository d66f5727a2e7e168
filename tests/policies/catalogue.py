"""Every policy, on a small problem of each kind that it plays."""

from functools import partial

import pytest
import torch

from torchbandits.environments import Function, Labelled, Legendre, Logistic
from torchbandits.evaluation import Simulation, build_policy
from torchbandits.features import RandomReLU, linear_maps, pair_maps
from torchbandits.policies import (
    Greedy,
    Oracle,
    SingleAgent,
    Thompson,
    Uniform,
    logistic,
    neural,
    selection,
)


def table(**options):
    x = torch.randn(60, 3, generator=torch.Generator().manual_seed(0), device="cpu")
    features = linear_maps() | {"relu": RandomReLU(20)}
    return Labelled(x, x.argmax(-1), features=features, **options)


def box(**options):
    features = linear_maps() | pair_maps()
    return Function("network", 2, 2, "box", candidates=6, steps=1, features=features, **options)


ENVIRONMENTS = {
    "box": box,
    "legendre": partial(Legendre, degree=3, terms=2, grid=7),
    "bernoulli": partial(Legendre, degree=3, terms=2, grid=7, reward="bernoulli", scale=3.0),
    "logistic": partial(Logistic, dim=3, arms=5, arm_set="changing"),
    "table": table,
    "exclusive": partial(table, exclusive=True),
}
ANYWHERE = {
    "stacking": selection.Stacking,
    "alexp": selection.ALEXP,
    "alexp of thompson": partial(selection.ALEXP, exploration=Thompson(draws=3)),
    "alexp on its support": partial(selection.ALEXP, support_ridge=0.1),
    "evidence": selection.Evidence,
    "mixture": partial(selection.Evidence, rule="mixture", discount=0.9),
    "information": partial(selection.Evidence, rule="information"),
    "equal": selection.EqualWeights,
    "corral": selection.Corral,
    "etc": selection.ExploreThenCommit,
    "ets": selection.ExploreThenSelect,
    "ucb": SingleAgent,
    "thompson": partial(SingleAgent, exploration=Thompson()),
    "greedy": partial(SingleAgent, exploration=Greedy()),
    "uniform": Uniform,
}
NEURAL = {
    "neural_ucb": partial(neural.NeuralUCB, width=7, depth=2, encoding="disjoint", memory=6),
    "neural_ts": partial(neural.NeuralTS, width=7, draws=3),
    "squarecb": partial(neural.SquareCB, depth=0),
    "epsilon_greedy": partial(neural.EpsilonGreedy, width=7, train_every=2),
    "ed2rb": selection.ED2RB,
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
POLICIES = ANYWHERE | ON_CLICKS | BASELINES | NEURAL | {"oracle": Oracle}
PAIRS = [
    ("legendre", "oracle"),
    *((kind, name) for kind in ("legendre", "bernoulli", "table") for name in ANYWHERE),
    *((kind, name) for kind in ("logistic", "table", "exclusive") for name in ON_CLICKS),
    *(("logistic", name) for name in BASELINES),
    *((kind, name) for kind in ("legendre", "table") for name in NEURAL),
    ("box", "alexp"),
    ("exclusive", "stacking"),
    ("exclusive", "evidence"),
    ("exclusive", "alexp"),
]
every_pair = pytest.mark.parametrize(("kind", "name"), PAIRS)


def simulation(kind, name, runs=4, **options):
    environment = ENVIRONMENTS[kind](runs=runs, horizon=30, **options)
    return Simulation(build_policy(POLICIES[name], environment), environment)

"""Policies by name, with options that JSON can hold."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torchbandits.checks import require_choice
from torchbandits.policies import (
    UCB,
    AgentKind,
    Greedy,
    Policy,
    SingleAgent,
    Thompson,
    Uniform,
    default_estimator,
    ridge,
)
from torchbandits.policies.logistic import ecolog, ofu_ecolog, ts_ecolog
from torchbandits.policies.neural import EpsilonGreedy, NeuralTS, NeuralUCB, SquareCB
from torchbandits.policies.selection import (
    ALEXP,
    Corral,
    EqualWeights,
    Evidence,
    ExploreThenCommit,
    ExploreThenSelect,
    Stacking,
)
from torchbandits.policies.selection.lasso_model import Decay
from torchbandits.problem import Problem

PolicyFactory = Callable[[Problem], Policy]
Table = Mapping[str, Callable[..., Any]]

POOL = 128  # Thompson draws for each decision; with one, every propensity would be 1

POLICIES: Table = {
    "stacking": Stacking,
    "evidence": Evidence,
    "alexp": ALEXP,
    "corral": Corral,
    "equal": EqualWeights,
    "etc": ExploreThenCommit,
    "ets": ExploreThenSelect,
    "ucb": SingleAgent,
    "thompson": partial(SingleAgent, exploration=Thompson(draws=POOL)),
    "greedy": partial(SingleAgent, exploration=Greedy()),
    "uniform": Uniform,
    "ofu_ecolog": ofu_ecolog,
    "ts_ecolog": partial(ts_ecolog, draws=POOL),
    "neural_ucb": NeuralUCB,
    "neural_ts": partial(NeuralTS, draws=POOL),
    "squarecb": SquareCB,
    "epsilon_greedy": EpsilonGreedy,
}
ESTIMATORS: Table = {"auto": default_estimator, "ridge": ridge, "ecolog": ecolog}
EXPLORATIONS: Table = {"ucb": UCB, "thompson": partial(Thompson, draws=POOL), "greedy": Greedy}
NEURAL = ("neural_ucb", "neural_ts", "squarecb", "epsilon_greedy")
SCHEDULES = ("uniform_rate", "learning_rate", "penalty")


def policy_factory(name: str, options: Mapping[str, Any]) -> PolicyFactory:
    require_choice("policy", name, POLICIES)

    def make(problem: Problem) -> Policy:
        try:
            if name in NEURAL:  # their options are all plain numbers and words
                return POLICIES[name](problem, **options)
            return POLICIES[name](problem, **{k: _option(k, v) for k, v in options.items()})
        except TypeError as error:
            raise ValueError(f"options do not suit policy={name!r}: {error}") from None

    return make


def _option(key: str, value: Any) -> Any:
    if key == "estimator":
        return _part(key, value, ESTIMATORS)
    if key == "exploration":
        return _part(key, value, EXPLORATIONS)()
    if key == "agents" and value is not None:
        return [AgentKind(**{k: _option(k, v) for k, v in dict(kind).items()}) for kind in value]
    return Decay(**value) if key in SCHEDULES and value is not None else value


def _part(key: str, value: Any, table: Table) -> Callable[..., Any]:
    """`value` is a name, or a dict of a "name" and that part's own options."""
    options = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = options.pop("name", None)
    require_choice(f'the name of options["{key}"]', name, table)
    return partial(table[name], **options)

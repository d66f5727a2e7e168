"""Policies by name, with options that JSON can hold."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torchbandits.checks import require_choice
from torchbandits.policies import logistic, neural, selection
from torchbandits.policies.agents import AgentKind
from torchbandits.policies.base import Policy, Uniform
from torchbandits.policies.defaults import agent_defaults, default_estimator, ridge
from torchbandits.policies.exploration import UCB, Greedy, Thompson
from torchbandits.policies.single import Oracle, SingleAgent
from torchbandits.problem import Problem

PolicyFactory = Callable[[Problem], Policy]
Table = Mapping[str, Callable[..., Any]]

# One for each file of `conf/policy`, but for those that only set another's options.
EVERY_POLICY: Table = {
    "stacking": selection.Stacking,
    "evidence": selection.Evidence,
    "alexp": selection.ALEXP,
    "corral": selection.Corral,
    "ed2rb": selection.ED2RB,
    "equal": selection.EqualWeights,
    "etc": selection.ExploreThenCommit,
    "ets": selection.ExploreThenSelect,
    "ucb": SingleAgent,
    "thompson": partial(SingleAgent, exploration=Thompson()),
    "greedy": partial(SingleAgent, exploration=Greedy()),
    "naive": SingleAgent,
    "oracle": Oracle,
    "uniform": Uniform,
    "ofu_ecolog": logistic.ofu_ecolog,
    "ts_ecolog": logistic.ts_ecolog,
    "glm_ucb": logistic.GLMUCB,
    "log_ucb": logistic.LogUCB,
    "ofulog_r": logistic.OFULogR,
    "gloc": logistic.GLOC,
    "ol2m": logistic.OL2M,
    "neural_ucb": neural.NeuralUCB,
    "neural_ts": neural.NeuralTS,
    "squarecb": neural.SquareCB,
    "epsilon_greedy": neural.EpsilonGreedy,
}
# Baselines for studies: they need the truth, fixed features, or each reward before the next choice.
ONLY_IN_JOBS = ("ed2rb", "naive", "oracle", "glm_ucb", "log_ucb", "ofulog_r", "gloc", "ol2m")
POLICIES: Table = {name: make for name, make in EVERY_POLICY.items() if name not in ONLY_IN_JOBS}

ESTIMATORS: Table = {"auto": default_estimator, "ridge": ridge, "ecolog": logistic.ecolog}
EXPLORATIONS: Table = {"ucb": UCB, "thompson": Thompson, "greedy": Greedy}
SCHEDULES = ("uniform_rate", "learning_rate", "penalty")


def policy_factory(name: str, options: Mapping[str, Any]) -> PolicyFactory:
    """For a `Bandit`, in which a policy that samples does so from a pool of draws."""
    require_choice("policy", name, POLICIES)
    return partial(_policy, name, options)


def _policy(name: str, options: Mapping[str, Any], problem: Problem) -> Policy:
    make = POLICIES[name]
    try:
        if name in EXPLORATIONS:
            options = {"exploration": name, **options}
        if not (isinstance(make, type) and issubclass(make, neural.NeuralPolicy)):  # plain numbers
            options = {key: _option(key, value, problem) for key, value in options.items()}
        return _with_pool(make, problem)(problem, **options)
    except TypeError as error:
        raise ValueError(f"options do not suit policy={name!r}: {error}") from None


def _with_pool(make: Callable[..., Any], problem: Problem) -> Callable[..., Any]:
    if "draws" not in inspect.signature(make).parameters:
        return make
    return partial(make, draws=agent_defaults(problem).thompson_draws)


def _option(key: str, value: Any, problem: Problem) -> Any:
    if key == "estimator":
        return _part(key, value, ESTIMATORS, problem)
    if key == "exploration":
        return _part(key, value, EXPLORATIONS, problem)()
    if key == "agents" and value is not None:
        kinds = map(dict, value)
        return [AgentKind(**{k: _option(k, v, problem) for k, v in kind.items()}) for kind in kinds]
    if key not in SCHEDULES or value is None:
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f'options["{key}"] must be a dict of "scale" and "power", not {value!r}')
    return selection.Decay(**value)


def _part(key: str, value: Any, table: Table, problem: Problem) -> Callable[..., Any]:
    """`value` is a name, or a dict of a "name" and that part's own options."""
    options = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = options.pop("name", None)
    require_choice(f'the name of options["{key}"]', name, table)
    return partial(_with_pool(table[name], problem), **options)

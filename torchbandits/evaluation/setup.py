"""Building a policy for an environment. This is the only place where the truth is handed over."""

import inspect
from collections.abc import Callable

from torchbandits.environments.base import Environment
from torchbandits.policies.base import Policy


def build_policy(make: Callable[..., Policy], environment: Environment) -> Policy:
    """Call `make` on the environment's problem, and on its true maps if it is an oracle."""
    if "true_model" not in inspect.signature(make).parameters:
        return make(environment.problem)
    true_model = environment.true_model()
    if true_model is None:
        raise ValueError(
            "`Oracle` needs a true feature map, and this environment has none; "
            'use `policy="evidence"`, or `policy="ucb"` with `map=NAME` for one map'
        )
    return make(environment.problem, true_model=true_model.cpu())

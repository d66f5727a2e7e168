"""What the regret benchmarks share: playing a policy, and giving a baseline its best setting."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from torchbandits.environments import Environment
from torchbandits.evaluation import Simulation, build_policy
from torchbandits.policies import Policy

MakePolicy = Callable[..., Policy]
MakeEnvironment = Callable[[], Environment]


def simulation(policy: MakePolicy, environment: Environment, device: torch.device) -> Simulation:
    return Simulation(build_policy(policy, environment), environment).to(device)


def regrets(policy: MakePolicy, environment: Environment, device: torch.device) -> Tensor:
    """Each run's regret at the environment's horizon, `[runs]`."""
    return simulation(policy, environment, device).play(environment.problem.horizon).cpu()


def cell(runs: Tensor | Sequence[float]) -> str:
    """The mean with its standard error."""
    values = torch.as_tensor(runs, dtype=torch.float64)
    if not len(values):
        return ""
    digits = 2 if values.mean() < 10 else 1 if values.mean() < 100 else 0
    if len(values) == 1:
        return f"{values.mean():,.{digits}f}"
    error = values.std() / len(values) ** 0.5
    return f"{values.mean():,.{digits}f} ± {error:,.{digits}f}"


def best_cell(
    settings: Mapping[str, MakePolicy], environment: MakeEnvironment, device: torch.device
) -> str:
    """The figure of the best setting, picked on the very runs that are reported."""
    results = {name: regrets(policy, environment(), device) for name, policy in settings.items()}
    best = min(results, key=lambda name: float(results[name].mean()))
    return cell(results[best]) + (f" ({best})" if best else "")

"""Checking a policy's estimate and confidence set against the θ* of a simulation."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torchbandits.environments.base import Environment
from torchbandits.estimators import ECOLog
from torchbandits.evaluation.loop import Simulation
from torchbandits.policies import SingleAgent
from torchbandits.policies.selection import ALEXP
from torchbandits.state import Stateful

OUTLINE_POINTS = 129


class Ellipse(NamedTuple):
    """The first run's confidence set in two dimensions, on the CPU."""

    outline: Tensor  # `[points, 2]`, a closed curve
    estimate: Tensor  # `[2]`
    truth: Tensor  # `[2]`


class CoverageProbe(Stateful):
    """Reads an estimator and the truth, and changes neither. Its own state is `held`."""

    held: Tensor

    def __init__(self, estimator: ECOLog, environment: Environment) -> None:
        super().__init__()
        self._watched = estimator, environment  # in a tuple, they stay out of the `state_dict`
        runs, device = environment.problem.runs, estimator.theta.device
        self.register_buffer("held", torch.ones(runs, dtype=torch.bool, device=device))

    def observe(self) -> None:
        """Call after every round, or after `Simulation.advance` was given `held`."""
        if (estimator := self._watched[0]).certified:
            self.held.logical_and_(estimator.covers(self._truth())[:, 0])

    @property
    def covered(self) -> float | None:
        """The share of runs whose set held θ* at every round; None if the set is not certified."""
        return float(self.held.float().mean()) if self._watched[0].certified else None

    def diagnostics(self) -> dict[str, Tensor]:
        """Figures for charts, each `[runs]`, by tag. Widths are in click probability."""
        estimator, environment = self._watched
        low, high = estimator.interval(environment.offer().features)
        figures = {
            "confidence/estimation_error": (estimator.theta - self._truth())[:, 0].norm(dim=-1),
            "confidence/interval_width": (high - low)[:, 0].mean(-1),
        }
        if estimator.certified:
            figures["confidence/share_covered"] = self.held.float()
        return figures

    def ellipse(self) -> Ellipse | None:
        """None unless θ has two dimensions."""
        estimator, _ = self._watched
        if estimator.dim != 2:
            return None
        centre, factor = estimator.belief.mean[0, 0], estimator.belief.factor[0, 0]
        angles = torch.linspace(0, 2 * math.pi, OUTLINE_POINTS, device=centre.device).to(centre)
        radius = estimator.radius((slice(1),))
        circle = torch.stack([angles.cos(), angles.sin()], -1) * float(radius)
        parts = centre + circle @ factor, estimator.theta[0, 0], self._truth()[0, 0]
        return Ellipse(*(part.to("cpu", copy=True) for part in parts))

    def _truth(self) -> Tensor:
        truth = self._watched[1].true_theta()
        assert truth is not None
        return truth.unsqueeze(1)


def coverage_probe(simulation: Simulation) -> CoverageProbe | None:
    """A probe, if the policy is one ECOLog agent on the features of a known θ*."""
    policy, environment = simulation.policy, simulation.environment
    if not isinstance(policy, SingleAgent) or environment.true_theta() is None:
        return None
    estimator = policy.agents.estimator
    if not (isinstance(estimator, ECOLog) and policy.unchanged and estimator.arms is None):
        return None
    return CoverageProbe(estimator, environment)


def lasso_coverage(simulation: Simulation, figures: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The true error of ALEXP's lasso, and whether the radius in its `figures` holds that now.

    Both are `[runs]`, by tag. Maps that share columns leave θ* undetermined, and get neither.
    """
    policy, truth = simulation.policy, simulation.environment.true_theta()
    if not isinstance(policy, ALEXP) or truth is None or "lasso/radius_bound" not in figures:
        return {}
    if policy.problem.layout.shares_columns:
        return {}
    error = (policy.model.lasso.coef - truth).norm(dim=-1)
    covered = error <= figures["lasso/radius_bound"]
    return {"lasso/error": error, "lasso/share_covered": covered.float()}

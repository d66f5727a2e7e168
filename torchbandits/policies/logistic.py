"""Policies for clicks: two on ECOLog, and the baselines that they are compared with.

The baselines' radii follow the public code of Faury et al. (2022), and OFUGLB's follows Lee et al.
(2024). μ is the logistic function, S bounds ‖θ*‖, and κ = 1/μ̇(S).
"""

import math
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_choice
from torchbandits.estimators.mle import Expansion, LogisticMLE, nearest_in_ball
from torchbandits.policies.base import Policy, saved_defaults, share_best
from torchbandits.policies.ecolog import ecolog, require_clicks
from torchbandits.policies.exploration import UCB, Thompson
from torchbandits.policies.single import SingleAgent
from torchbandits.problem import Offer, Problem

__all__ = ["GLMUCB", "GLOC", "OL2M", "LogUCB", "OFULogR", "ecolog", "ofu_ecolog", "ts_ecolog"]

LARGEST_NORM_BOUND = 150.0  # κ⁴ is still finite in float64
NO_PENALTY = 1e-6  # keeps the Hessian invertible before the arms span the space


def ofu_ecolog(problem: Problem, map: str | None = None, **options: Any) -> SingleAgent:
    """Plays the arm whose logit is largest for some θ in the confidence set.

    That is the largest a·θ + r·‖a‖_{W⁻¹}. With a norm bound, r is the certified set's radius.
    Without one, the prior and the bonus are calibrated on the rewards. `options` are `ecolog`'s.
    """
    return SingleAgent(problem, partial(ecolog, **options), UCB(), map)


@saved_defaults
def ts_ecolog(
    problem: Problem,
    map: str | None = None,
    scale: float = 1.0,
    draws: int = 1,
    radius: str | None = None,
    **options: Any,
) -> SingleAgent:
    """Plays the best arm of a draw from N(θ, scale²·W⁻¹).

    Without a norm bound, the prior and the draws' spread are calibrated on the rewards, and
    `scale` multiplies that spread. `radius` and `options` are `ecolog`'s.
    """
    if radius is None and (options.get("norm_bound") or problem.norm_bound):
        radius = "none"  # the draws need no set, and the plain step has less regret
    estimator = partial(ecolog, radius=radius, **options)
    return SingleAgent(problem, estimator, Thompson(scale, draws), map)


class Baseline(Policy):
    """Plays the arm of the largest upper bound, on all of the offer's columns, in float64.

    `scale` multiplies the published radius; below 1 it gives up the guarantee.
    """

    precise: ClassVar[tuple[str, ...]] = ("gram",)
    gram: Tensor  # Σaaᵀ, `[runs, dim, dim]`

    def __init__(
        self,
        problem: Problem,
        norm_bound: float | None = None,
        delta: float = 0.05,
        scale: float = 1.0,
    ) -> None:
        require_clicks(problem)
        norm_bound = problem.norm_bound if norm_bound is None else norm_bound
        if problem.per_arm or norm_bound is None:
            raise ValueError(
                "this baseline needs features for each arm and a bound on θ*, as `Logistic` "
                'has; on tables use `policy="evidence"` or `policy="ts_ecolog"`'
            )
        require_between("norm_bound", norm_bound, 1e-6, LARGEST_NORM_BOUND)
        require_between("delta", delta, 1e-12, 1)
        require_between("scale", scale, 0)
        super().__init__(problem)
        self.norm_bound, self.delta, self.scale = norm_bound, delta, scale
        self.dim, self.kappa = problem.layout.columns, 2 + 2 * math.cosh(norm_bound)
        shape = problem.runs, self.dim, self.dim
        self.register_buffer("gram", torch.zeros(shape, dtype=torch.float64, device="cpu"))

    @abstractmethod
    def upper_bounds(self, arms: Tensor) -> Tensor:
        """On each arm's logit or click rate: `[runs, arms, dim]` -> `[runs, arms]`."""

    @abstractmethod
    def absorb(self, x: Tensor, reward: Tensor) -> None:
        """`x` is `[runs, dim]`, and `gram` counts it already."""

    def distribution(self, offer: Offer) -> Tensor:
        arms = offer.columns.double().expand(self.problem.runs, -1, -1)
        return share_best(self.upper_bounds(arms), offer).to(offer.columns.dtype)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        x = offer.played(arm).double()
        self.gram += x.unsqueeze(-1) * x.unsqueeze(-2)
        self.absorb(x, reward.double())

    def design(self, penalty: float, weight: float = 1.0) -> Tensor:
        """V = λI + weight·Σaaᵀ"""
        design = weight * self.gram
        design.diagonal(dim1=-2, dim2=-1).add_(penalty)
        return design

    def bonus(self, arms: Tensor, radius: Tensor, metric: Tensor) -> Tensor:
        """r·‖a‖ in the inverse of `metric`, `[runs, arms]`."""
        squares = torch.linalg.vecdot(arms, torch.linalg.solve(metric, arms.mT).mT)
        return self.scale * radius.unsqueeze(-1) * squares.clamp_min(0).sqrt()


def logits(arms: Tensor, theta: Tensor) -> Tensor:
    return torch.linalg.vecdot(arms, theta.unsqueeze(-2))


class OnLikelihood(Baseline):
    """Fits the regularised maximum-likelihood θ̂ to every sample in each round.

    `options` are `Baseline`'s.
    """

    launches = 150  # operators in a round on a GPU, for `device=auto`

    def __init__(self, problem: Problem, **options: Any) -> None:
        super().__init__(problem, **options)
        self.mle = LogisticMLE(problem.runs, self.dim)

    def absorb(self, x: Tensor, reward: Tensor) -> None:
        self.mle.append(x, reward)

    def growing_penalty(self) -> float:
        return self.dim * math.log(2 + self.rounds)

    def concentration(self, fit: Expansion, penalty: float) -> Tensor:
        """A = ln(1/δ) + ½ ln det(H/λ) + ln(F(2λ)/F(λ)), with F the χ² distribution function."""
        points = torch.tensor([self.dim / 2, penalty, penalty / 2], device="cpu").double()
        wide, narrow = torch.special.gammainc(points[0], points[1:]).tolist()
        return (fit.hessian[:, 0] / penalty).logdet() / 2 + math.log(wide / narrow / self.delta)


class GLMUCB(OnLikelihood):
    """Filippi et al. (2010): a bonus on the click rate that grows with κ.

    It plays the largest μ(a·θ̂) + r·‖a‖_{V⁻¹}, with r = (κ/4)·√(ln det(V/λ) − 2 ln δ) + S√λ.
    """

    def upper_bounds(self, arms: Tensor) -> Tensor:
        penalty = self.dim
        self.mle.fit(penalty)
        design = self.design(penalty)
        noise = ((design / penalty).logdet() - 2 * math.log(self.delta)).sqrt()
        radius = self.kappa / 4 * noise + self.norm_bound * penalty**0.5
        return logits(arms, self.mle.theta).sigmoid() + self.bonus(arms, radius, design)


class LogUCB(OnLikelihood):
    """Plays optimistically in a set around the maximum-likelihood estimate.

    `form="ellipsoid"` is the talk's set in the Hessian's norm, and `"logucb1"` the paper's.
    """

    def __init__(self, problem: Problem, form: str = "ellipsoid", **options: Any) -> None:
        require_choice("form", form, ("ellipsoid", "logucb1"))
        super().__init__(problem, **options)
        self.form = form

    def upper_bounds(self, arms: Tensor) -> Tensor:
        penalty = self.growing_penalty()
        fit, root = self.mle.fit(penalty), penalty**0.5
        spread = self.concentration(fit, penalty)
        gamma = torch.minimum(root / 2 + 2 * spread / root, 1 + spread)
        radius = torch.minimum(gamma * (1 + 2 * self.norm_bound) ** 0.5, gamma + gamma**2 / root)
        bias, estimates = self.norm_bound * root, logits(arms, self.mle.theta)
        if self.form == "ellipsoid":
            return estimates + self.bonus(arms, radius + bias, fit.hessian[:, 0])
        radius = self.kappa**0.5 / 4 * radius + bias
        return estimates.sigmoid() + self.bonus(arms, radius, self.design(penalty))


class OFULogR(OnLikelihood):
    """The largest logit over a level set of the loss: one convex program for each arm.

    `form="relaxed"` is the set of Abeille et al. (2021), and `"ofuglb"` the tighter one.
    """

    launches = 660
    precise = ("gram", "optimists")
    optimists: Tensor  # each arm's last solution, `[runs, arms, dim]`

    def __init__(self, problem: Problem, form: str = "relaxed", **options: Any) -> None:
        require_choice("form", form, ("relaxed", "ofuglb"))
        super().__init__(problem, **options)
        self.form = form
        self.register_buffer("optimists", self.gram.new_zeros(problem.runs, problem.arms, self.dim))

    def upper_bounds(self, arms: Tensor) -> Tensor:
        tight = self.form == "ofuglb"
        penalty, ball = (NO_PENALTY, self.norm_bound) if tight else (self.growing_penalty(), None)
        fit = self.mle.fit(penalty, ball)
        margin = self._ofuglb_margin() if tight else self._relaxed_margin(fit, penalty)
        level = fit.value + self.scale**2 * margin
        self.optimists = self.mle.loss(penalty).farthest(arms, level, self.optimists, ball)
        return torch.linalg.vecdot(arms, self.optimists)

    def _relaxed_margin(self, fit: Expansion, penalty: float) -> Tensor:
        spread, root = self.concentration(fit, penalty).unsqueeze(-1), penalty**0.5
        gamma = self.norm_bound * root + torch.minimum(root / 2 + 2 * spread / root, spread)
        return (gamma + gamma**2 / penalty) ** 2

    def _ofuglb_margin(self) -> float:
        bound = self.norm_bound
        covering = 2 * math.e * bound * (1 + bound / 2) * self.rounds / self.dim
        return self.dim * math.log(max(math.e, covering)) - math.log(self.delta)


class OnlineNewton(Baseline):
    """One online Newton step a round, with λ = dim. `options` are `Baseline`'s."""

    launches = 245
    precise: ClassVar[tuple[str, ...]] = ("gram", "theta")
    theta: Tensor  # `[runs, dim]`

    def __init__(self, problem: Problem, **options: Any) -> None:
        super().__init__(problem, **options)
        self.register_buffer("theta", self.gram.new_zeros(problem.runs, self.dim))

    def step(self, x: Tensor, reward: Tensor, metric: Tensor, size: float) -> Tensor:
        """Move θ within the ball, and return the gradient's squared norm in `metric`⁻¹."""
        error = torch.linalg.vecdot(x, self.theta).sigmoid() - reward
        gradient = error.unsqueeze(-1) * x
        direction = torch.linalg.solve(metric, gradient)
        self.theta = nearest_in_ball(self.theta - size * direction, metric, self.norm_bound)
        return torch.linalg.vecdot(gradient, direction)


class GLOC(OnlineNewton):
    """Jun et al. (2017): the set lies around a ridge fit to the online learner's logits."""

    precise = ("gram", "theta", "moments", "gradients")
    moments: Tensor  # Σ a·(a·θ_t), `[runs, dim]`
    gradients: Tensor  # Σ‖gradient‖², `[runs]`

    def __init__(self, problem: Problem, **options: Any) -> None:
        super().__init__(problem, **options)
        self.register_buffer("moments", torch.zeros_like(self.theta))
        self.register_buffer("gradients", self.theta.new_zeros(problem.runs))

    def absorb(self, x: Tensor, reward: Tensor) -> None:
        self.moments += x * torch.linalg.vecdot(x, self.theta).unsqueeze(-1)
        self.gradients += self.step(x, reward, self.design(self.dim), self.kappa)

    def upper_bounds(self, arms: Tensor) -> Tensor:
        kappa, bound, delta, design = self.kappa, self.norm_bound, self.delta, self.design(self.dim)
        regret = 2 * bound**2 * self.dim / kappa + kappa / 2 * self.gradients
        spread = (1 + 2 * kappa * regret + 4 * (bound * kappa) ** 4 / delta**2).sqrt()
        squared = 1 + 4 * kappa * regret + 8 * (bound * kappa) ** 2 * (2 / delta * spread).log()
        centre = torch.linalg.solve(design, self.moments)
        return logits(arms, centre) + self.bonus(arms, squared.sqrt(), design)


class OL2M(OnlineNewton):
    """Zhang et al. (2016): the set lies around the iterate, in the norm of λI + (b/2)·Σaaᵀ."""

    @property
    def curvature(self) -> float:
        """b = 1/(2 + 2e^S), which is below the loss's curvature in the ball."""
        return 1 / (2 + 2 * math.exp(self.norm_bound))

    def absorb(self, x: Tensor, reward: Tensor) -> None:
        self.step(x, reward, self.design(self.dim, self.curvature / 2), 1.0)

    def upper_bounds(self, arms: Tensor) -> Tensor:
        bound, b, t = self.norm_bound, self.curvature, self.rounds + 1
        design = self.design(self.dim, b / 2)
        deviation = (8 / b + 16 * bound / 3) * math.log(4 * t**2 * math.log(t + 1) / self.delta)
        squared = 8 * bound + self.dim * bound**2 + deviation + 2 / b * (design / self.dim).logdet()
        return logits(arms, self.theta) + self.bonus(arms, squared.sqrt(), design)

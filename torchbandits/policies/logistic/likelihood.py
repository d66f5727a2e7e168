"""Baselines on the maximum-likelihood estimate, which revisit every sample in each round.

Their radii follow the public code of Faury et al. (2022), and OFUGLB's follows Lee et al. (2024).
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchbandits.checks import require_choice
from torchbandits.estimators.mle import Expansion, LogisticMLE
from torchbandits.policies.logistic.baseline import Baseline, logits
from torchbandits.problem import Problem

NO_PENALTY = 1e-6  # keeps the Hessian invertible before the arms span the space


class OnLikelihood(Baseline):
    """`options` are `Baseline`'s."""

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
    """Filippi et al. (2010): a bonus on the click rate that grows with κ."""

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

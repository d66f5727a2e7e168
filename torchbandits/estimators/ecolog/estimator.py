"""ECOLog: online logistic regression with no inner optimiser."""

from typing import Any, Self

from torch import Tensor

from torchbandits import kernels
from torchbandits.checks import require_between, require_choice, require_count, require_positive
from torchbandits.estimators.ecolog.logit import check_clicks, forecast_logit, log_loss
from torchbandits.estimators.ecolog.rules import CertifiedRule, PaperRule, PlainRule, Sample
from torchbandits.estimators.gaussian import Where
from torchbandits.estimators.online import Forecast, Kernel, OnlineEstimator
from torchbandits.reindexing import Reindex

MOST_MEMORY = 65_536


class ECOLog(OnlineEstimator):
    """Estimates θ* from rewards r ~ Bernoulli(μ(x·θ*)), given ‖θ*‖ ≤ `norm_bound`.

    A reward takes the implicit step θ ← argmin ½‖θ′ − θ‖²_W + ℓ(x·θ′), and then W += μ̇(x·θ)·xxᵀ
    (Faury et al., 2022). The step is along W⁻¹x, so it is one root in one dimension.

    With `radius="certified"`, all intervals hold at all rounds with probability 1 − `delta`.
    `"paper"` is ada-OFU-ECOLog's step and radius, and `"none"` the talk's plain step. In the
    shared form, `memory` distinct feature vectors are kept, to tighten the certified set with.
    `options` are `OnlineEstimator`'s.
    """

    def __init__(
        self,
        dim: int,
        norm_bound: float,
        delta: float = 0.05,
        radius: str = "certified",
        memory: int = 64,
        **options: Any,
    ) -> None:
        require_count("dim", dim)
        require_positive("norm_bound", norm_bound)
        require_between("delta", delta, 1e-300, 1)
        require_choice("radius", radius, ("certified", "paper", "none"))
        require_count("memory", memory, least=0, most=MOST_MEMORY)
        prior_variance = 1 / norm_bound if radius == "paper" else norm_bound**2 / dim
        super().__init__(dim, prior_variance, **options)
        self.norm_bound = norm_bound
        self.certified = radius == "certified" and self.discount == 1
        self.rule = PlainRule()
        if self.certified:
            memory, delta = (0, delta / self.arms) if self.arms else (memory, delta)
            self.rule = CertifiedRule(self.belief, norm_bound, delta, memory)
        elif radius == "paper":
            if self.arms or self.discount < 1:
                raise ValueError(
                    "radius=paper needs features for each arm and discount=1; use radius=certified"
                )
            self.rule = PaperRule(self.belief, norm_bound, delta, memory)

    def radius(self, where: Where = ()) -> Tensor | float:
        radius = self.rule.radius(where)
        if not isinstance(radius, Tensor):
            return radius
        return (radius if self.arms else radius.unsqueeze(-1)).to(self.theta.dtype)

    def squared_radius(self) -> Tensor | float:
        rule = self.rule
        if type(rule) is CertifiedRule and type(self).radius is ECOLog.radius and not self.arms:
            return rule.squared_radius.unsqueeze(-1)
        return super().squared_radius()

    def link(self, score: Tensor) -> Tensor:
        return score.sigmoid()

    def covers(self, theta: Tensor) -> Tensor:
        """Whether the confidence set holds `theta`: `[..., dim]` -> `[...]`."""
        return self.belief.squared_distance(theta).sqrt() <= self.rule.radius(())

    def step(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        along = self.belief.project(x, arm)
        forecast = forecast_logit(along.mean, along.variance)
        loss = log_loss(forecast, reward)
        x = x.unsqueeze(-2) if self.arms and arm is None else x
        self.rule.advance(self.belief, Sample(x, reward, along, loss, active))
        return Forecast(reward - forecast.sigmoid(), -loss)

    def fuses(self, *inputs: Tensor | None) -> bool:
        return super().fuses(*inputs) and type(self.rule) in (PlainRule, CertifiedRule)

    def steps_ahead(self, most: int) -> int:
        """How many steps, from 1 to `most`, a kernel may take before `count_steps` has work."""
        until_forgetting = most if self.discount == 1 else self.dim - self.updates % self.dim
        return int(
            min(most, until_forgetting, self.rule.next_revision(self.updates) - self.updates)
        )

    def count_steps(self, steps: int = 1) -> None:
        super().count_steps(steps)
        self.rule.revise(self.belief, self.updates)

    def take_over(self, old: Self, models: Reindex, arms: Reindex) -> None:
        for rule in self.rule, old.rule:
            if isinstance(rule, CertifiedRule):
                rule.empty_queue()
        super().take_over(old, models, arms)

    def _kernel(self) -> Kernel:
        return kernels.ecolog.learn, self.rule.certificate(self.belief)

    def _check(self, x: Tensor, reward: Tensor, arm: Tensor | None) -> None:
        super()._check(x, reward, arm)
        check_clicks(reward)

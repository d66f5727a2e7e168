"""Ridge regression that finds out how noisy the rewards are, and which of two priors suits them."""

from typing import Any

import torch
from torch import Tensor

from torchbandits.estimators.gaussian import Where
from torchbandits.estimators.online import Forecast
from torchbandits.estimators.ridge import CREDIBLE_DEVIATIONS, Ridge

NARROW = 0.03  # the second prior's variance, as a share of the first's
IMAGINED_CLICKS = 4  # fair ones, from which the estimate of the noise starts
COMPARE_EVERY = 64  # rewards


class CalibratedRidge(Ridge):
    """`belief` is the posterior under the prior that has predicted better; `rival` has the other.

    A narrower prior has the same means as a lower weight on each reward, so both beliefs start
    alike and can trade places. Rewards are taken to be clicks, or to have a click's deviation.
    The buffers are `[..., arms, entries]`, without the axis of arms in the shared form.
    """

    precise = ("sums",)
    weights: Tensor  # of a reward, in `belief` and in `rival`
    sums: Tensor  # the squared errors of the two, and the count of rewards

    def __init__(self, dim: int, prior_variance: float, **options: Any) -> None:
        super().__init__(dim, prior_variance, **options)
        self.rival = Ridge(dim, prior_variance, **options)
        shape = self.theta.shape[:-1]
        self.register_buffer("weights", self.theta.new_tensor([1, NARROW]).repeat(*shape, 1))
        self.register_buffer("sums", self.theta.new_zeros(*shape, 3, dtype=torch.float64))

    def deviations(self, where: Where = ()) -> tuple[Tensor, Tensor]:
        """The noise's deviation, and the unit of the belief's spreads, `[..., arms or 1]`."""
        sums = self._by_arm(self.sums[where]).sum(-2, keepdim=True).to(self.weights.dtype)
        noise = ((sums[..., 0] + IMAGINED_CLICKS / 4) / (sums[..., 2] + IMAGINED_CLICKS)).sqrt()
        return noise, noise * self._by_arm(self.weights[where])[..., 0].sqrt()

    def radius(self, where: Where = ()) -> Tensor:  # type: ignore[override]
        return CREDIBLE_DEVIATIONS * self.deviations(where)[1]

    def neglect(self, spread: Tensor, where: Where = ()) -> Tensor:
        """Anytime MOSS's bonus, which grows while an arm has under its share of the rewards.

        In the shared form an arm's spread tells how many rewards bear on it.
        """
        counts = self._by_arm(self.sums[where])[..., 2].to(spread.dtype)
        share = counts.sum(-1, keepdim=True) / (self.arms or self.dim)
        if self.arms is None:
            counts = 1 / (spread.square() * self.weights[where][..., :1]).clamp_min(1e-12)
        return ((share / (counts + 1)).clamp_min(1).log() / (counts + 1) + 1e-12).sqrt()

    def learn(
        self, x: Tensor, reward: Tensor, arm: Tensor | None = None, active: Tensor | None = None
    ) -> Forecast:
        at = () if arm is None else self.belief.locate(arm)  # type: ignore[operator]
        weights = self.weights[at]
        given = torch.ones_like(weights[..., 0]) * (1 if active is None else active)
        forecast = super().learn(x, reward, arm, weights[..., 0] * given)
        other = self.rival.learn(x, reward, arm, weights[..., 1] * given)
        parts = forecast.error.square(), other.error.square(), torch.ones_like(given)
        self.sums[at] += torch.stack(parts, -1) * given.unsqueeze(-1)
        if self.updates % COMPARE_EVERY == 0:
            self._lead_with_the_better()
        return forecast

    def _by_arm(self, values: Tensor) -> Tensor:
        return values.unsqueeze(-2) if self.arms is None else values

    def _lead_with_the_better(self) -> None:
        """All arms take one prior. One that was added later may still have the other."""
        sums, weights = self._by_arm(self.sums), self._by_arm(self.weights)
        is_wide = weights[..., 0] > weights[..., 1]
        lead = (sums[..., 1] - sums[..., 0]) * (2 * is_wide - 1)
        trades = ((lead.sum(-1, keepdim=True) >= 0) != is_wide).view(self.weights.shape[:-1])
        pairs = [self.weights.unbind(-1), self.sums.unbind(-1)[:2]]
        pairs += zip(self.belief.buffers(), self.rival.belief.buffers(), strict=True)
        if trades.is_cpu and not trades.any():
            return
        for own, other in pairs:
            mask = trades.view(*trades.shape, *[1] * (own.ndim - trades.ndim))
            kept = own.clone()
            own.copy_(other.where(mask, own))
            other.copy_(kept.where(mask, other))

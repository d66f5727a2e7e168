"""Learning under a wide and a narrow prior at once, and playing by the one that predicts better."""

from abc import abstractmethod

import torch
from torch import Tensor

from torchbandits.estimators.gaussian import Where, add_at
from torchbandits.estimators.online import Forecast, OnlineEstimator


class TwoPriors(OnlineEstimator):
    """`belief` is the posterior under the prior that has lost less, and `rival` has the other.

    A narrower prior has the same means as a lower weight on each reward, so both beliefs start
    alike and can trade places. The buffers are `[..., arms, entries]`, without the axis of arms in
    the shared form.
    """

    precise = ("sums",)
    weights: Tensor  # of a reward, in `belief` and in `rival`
    sums: Tensor  # the losses of the two, the count of rewards, and any more of `_entries`

    def compete(
        self, rival: OnlineEstimator, narrow: float, sums: int, period: int, head_start: float = 0
    ) -> None:
        """Compare after every `period` rewards. The wide prior may lose `head_start` more."""
        self.rival, self.period, self.head_start = rival, period, head_start
        shape = self.theta.shape[:-1]
        self.register_buffer("weights", self.theta.new_tensor([1, narrow]).repeat(*shape, 1))
        self.register_buffer("sums", self.theta.new_zeros(*shape, sums, dtype=torch.float64))

    def count_steps(self, steps: int = 1) -> None:
        super().count_steps(steps)
        self.rival.count_steps(steps)
        if self.updates % self.period == 0:
            self._lead_with_the_better()

    @abstractmethod
    def _entries(self, own: Forecast, rivals: Forecast, reward: Tensor) -> list[Tensor]:
        """What a reward adds to `sums`."""

    def _advance(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        at = self.belief.locate(arm)
        weights = self.weights[at] if active is None else self.weights[at] * active.unsqueeze(-1)
        forecast = super()._advance(x, reward, arm, weights[..., 0])
        rivals = self.rival._advance(x, reward, arm, weights[..., 1])
        entries = torch.stack(self._entries(forecast, rivals, reward), -1)
        add_at(self.sums, at, entries if active is None else entries * active.unsqueeze(-1))
        return forecast

    def _by_arm(self, values: Tensor) -> Tensor:
        return values.unsqueeze(-2) if self.arms is None else values

    def _unit(self, where: Where) -> Tensor:
        """What turns the belief's spreads into those of its own prior, `[..., arms or 1]`."""
        return self._by_arm(self.weights[where])[..., 0].sqrt()

    def _lead_with_the_better(self) -> None:
        """All arms take one prior. One that was added later may still have the other."""
        sums, weights = self._by_arm(self.sums), self._by_arm(self.weights)
        is_wide = weights[..., 0] > weights[..., 1]
        lead = ((sums[..., 1] - sums[..., 0]) * (2 * is_wide - 1)).sum(-1, keepdim=True)
        trades = ((lead >= -self.head_start) != is_wide).view(self.weights.shape[:-1])
        if trades.is_cpu and not trades.any():
            return
        if self.belief.factor.shape != self.rival.belief.factor.shape:
            self.belief.make_square()
            self.rival.belief.make_square()
        pairs = [self.weights.unbind(-1), self.sums.unbind(-1)[:2]]
        pairs += zip(self.belief.buffers(), self.rival.belief.buffers(), strict=True)
        for own, other in pairs:
            mask = trades.view(*trades.shape, *[1] * (own.ndim - trades.ndim))
            kept = own.clone()
            own.copy_(other.where(mask, own))
            other.copy_(kept.where(mask, other))

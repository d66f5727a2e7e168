"""ada-OFU-ECOLog's own step and radius (Faury et al., 2022), with D = λ = S."""

import torch
from torch import Tensor

from torchbandits.estimators.ball import nearest_in_ball
from torchbandits.estimators.ecolog.logit import implicit_step, log_loss, slope
from torchbandits.estimators.ecolog.rules import PlainRule, Sample
from torchbandits.estimators.ecolog.tally import Tally
from torchbandits.estimators.gaussian import Gaussian, Where
from torchbandits.estimators.mle import LogisticLoss

NEWTON_STEPS = 12


class PaperRule(PlainRule):
    """θ ← argmin ‖θ′ − θ‖²_W/(2 + D) + ℓ, brought back into the ball at O(dim³).

    A sample that fails the adaptive test leaves W alone. It is stored, and θ takes the same
    step on the losses of all stored samples.
    """

    precise = ("excess", "samples")
    excess: Tensor  # ΣΔ
    samples: Tensor
    rejected: Tensor  # whether the last sample failed the test

    def __init__(self, belief: Gaussian, norm_bound: float, delta: float, memory: int) -> None:
        super().__init__()
        self.norm_bound, self.delta, self.weight = norm_bound, delta, 1 + norm_bound / 2
        zeros = belief.mean.new_zeros(belief.mean.shape[:-1], dtype=torch.float64)
        self.register_buffer("excess", zeros.clone())
        self.register_buffer("samples", zeros.clone())
        self.register_buffer("rejected", zeros.bool())
        self.stored = Tally(belief.mean, max(memory, 1), sums=2)  # samples and clicks

    def radius(self, where: Where) -> Tensor:
        bound, t = self.norm_bound, self.samples[where]
        q = (2 * (1 + t / (4 * bound)).sqrt() / self.delta).log()
        inner = (2 + bound) * (0.5 + 2 * q) / 4 + bound**2 / (2 + bound) + self.excess[where]
        return (4 * bound**2 + 2 * (2 + bound) * inner + 4 * t.log1p()).sqrt()

    def advance(self, belief: Gaussian, sample: Sample) -> None:
        along, reward = sample.along, sample.reward
        reach = self.weight * along.variance
        labels = torch.stack([torch.zeros_like(reach), torch.ones_like(reach)])
        steps = implicit_step(along.mean, reach, labels)
        undecided = _logit_under_both_labels(along.mean, reach)
        passed = slope(undecided) <= 2 * slope(along.mean + steps * reach).amin(0)
        active = torch.ones_like(passed) if sample.active is None else sample.active
        accepted = passed & active
        step = steps[1].where(reward > 0, steps[0])
        logit = along.mean + step * reach
        self.excess += accepted * (log_loss(undecided, reward) - log_loss(logit, reward))
        self.samples += active
        belief.absorb(along, accepted * self.weight * step, accepted * slope(logit))
        self.rejected.copy_(active & ~passed)
        entry = torch.stack([labels[1], labels[1] * reward], -1).double()
        self.stored.add(sample.x, entry, self.rejected)

    def revise(self, belief: Gaussian, updates: int) -> None:
        theta, precision = belief.mean.double(), belief.covariance().double().inverse()
        if self.rejected.any():
            counts, clicks = self.stored.sums.unbind(-1)
            loss = LogisticLoss(
                self.stored.rows.double(), clicks, counts, precision / self.weight, theta
            )
            theta = loss.minimise(theta).point[..., 0, :].where(self.rejected[..., None], theta)
        belief.mean.copy_(nearest_in_ball(theta, precision, self.norm_bound))


def _logit_under_both_labels(mean: Tensor, reach: Tensor) -> Tensor:
    """The z with z = mean + reach·(1 − 2μ(z)). From 0, Newton's method never overshoots it."""
    logit = torch.zeros_like(mean)
    for _ in range(NEWTON_STEPS):
        logit = logit - (logit - mean + reach * (logit / 2).tanh()) / (1 + 2 * reach * slope(logit))
    return logit

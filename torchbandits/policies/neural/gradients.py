"""Exploration by the network's gradients: NeuralUCB and Neural Thompson sampling."""

from typing import Any

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_count, require_positive
from torchbandits.policies.base import share_best
from torchbandits.policies.neural.network import listed
from torchbandits.policies.neural.policy import NeuralPolicy
from torchbandits.problem import Offer, Problem


class NeuralUCB(NeuralPolicy):
    """Zhou, Li and Gu (2020): plays the largest prediction plus ν·√(gᵀZ⁻¹g).

    g is the prediction's gradient by the weights, and Z is the diagonal of λI + Σggᵀ over the arms
    played. `scale` is ν and `penalty` is λ. The other options are `NeuralPolicy`'s.
    """

    def __init__(
        self, problem: Problem, scale: float = 0.1, penalty: float = 1.0, **options: Any
    ) -> None:
        require_between("scale", scale, 0)
        require_positive("penalty", penalty)
        super().__init__(problem, **options)
        self.scale = scale
        self.precisions = listed([layer.filled(penalty) for layer in self.network.layers])

    def spreads(self, activations: list[Tensor]) -> Tensor:
        """√(gᵀZ⁻¹g), `[runs, arms]`. No arm's g is formed: by layer, it is an outer product."""
        outputs = activations[-1]
        marks = (
            self.identity.expand(len(outputs), -1, -1)
            if self.has_heads
            else torch.ones_like(outputs)
        )
        total = outputs.new_zeros(marks.shape[:2])
        for precision, gradient in zip(
            self.precisions, self.network.gradients(activations, marks), strict=True
        ):
            (matrix, bias), squares = precision.parts(), gradient.squared()
            weighted = torch.baddbmm(bias.reciprocal(), squares.inputs, matrix.reciprocal())
            total += (weighted * squares.outputs).sum(-1)
        return total.sqrt_()

    def scores(self, activations: list[Tensor]) -> Tensor:
        """`[runs, draws, arms]`. The best arm of each draw is played equally often."""
        bonus = self.scale * self.spreads(activations)
        return (self.predictions(activations) + bonus).unsqueeze(1)

    def explore(self, offer: Offer, activations: list[Tensor]) -> Tensor:
        return share_best(self.scores(activations), offer).mean(1)

    def preferences(self, offer: Offer) -> Tensor:
        return NeuralUCB.scores(self, self.activations(offer))

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        played = self.evaluate(offer.played(arm)[:, None, self.source], arm[:, None])
        for precision, gradient in zip(
            self.precisions, self.network.gradients(*played), strict=True
        ):
            (matrix, bias), squares = precision.parts(), gradient.squared()
            matrix.addcmul_(squares.inputs.mT, squares.outputs)
            bias.add_(squares.outputs)
        super().learn(offer, arm, reward)


class NeuralTS(NeuralUCB):
    """Zhang et al. (2021): each arm's score is Gaussian, with NeuralUCB's bonus as its deviation.

    Propensities are exact for the pool of `draws`.
    """

    def __init__(
        self, problem: Problem, scale: float = 0.03, draws: int = 1, **options: Any
    ) -> None:
        require_count("draws", draws)
        super().__init__(problem, scale, **options)
        self.draws = draws

    def scores(self, activations: list[Tensor]) -> Tensor:
        mean, spread = self.predictions(activations), self.spreads(activations)
        noise = self.random.normal((len(mean), self.draws, mean.shape[1]), mean)
        return mean.unsqueeze(1).addcmul(noise, spread.unsqueeze(1), value=self.scale)

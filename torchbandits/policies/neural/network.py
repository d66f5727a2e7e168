"""A ReLU network for each run, as one batch of matrix products.

Gradients are written out. That gives those of every arm in one pass, and works where a `Bandit`
has switched autograd off.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchbandits.randomness import Randomness
from torchbandits.state import Stateful

MOMENTUM, SQUARES_MOMENTUM, EPSILON = 0.9, 0.999, 1e-8  # Adam's usual constants
NEGLIGIBLE = 1e-12


class Gradient(NamedTuple):
    """For each row, a layer's weights have the gradient inputs ⊗ outputs, and its bias outputs."""

    inputs: Tensor  # `[runs, rows or 1, inputs]`
    outputs: Tensor  # `[runs, rows, outputs]`

    def squared(self) -> "Gradient":
        return Gradient(self.inputs.square(), self.outputs.square())


class Weights(nn.Module):
    """A number for each weight of a layer, and one for each bias.

    `matrix` is `[runs, groups, inputs, outputs]`. Its inputs come in groups, so that a layer with
    a group for each arm can follow a change of arms.
    """

    matrix: Tensor
    bias: Tensor  # `[runs, 1, outputs]`

    def __init__(self, matrix: Tensor, bias: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)
        self.register_buffer("bias", torch.full_like(matrix[:, 0, :1], bias))

    def filled(self, value: float) -> "Weights":
        return Weights(torch.full_like(self.matrix, value), value)

    def parts(self) -> tuple[Tensor, Tensor]:
        """Views of the matrix, with its groups joined, and of the bias."""
        return self.matrix.flatten(1, 2), self.bias


class Network(Stateful):
    """`[runs, rows, groups·inputs]` -> `[runs, rows, outputs]`, with `hidden` units between."""

    counters = ("steps",)

    def __init__(
        self,
        groups: int,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        like: Tensor,
        random: Randomness,
    ) -> None:
        """`like` is `[runs]`. Only one group of the inputs is to be other than zero in a row."""
        super().__init__()
        layers = []
        for size in (*hidden, outputs):
            reach = inputs**-0.5  # as in `nn.Linear`
            draws = random.uniform((len(like), groups, inputs, size), like)
            layers.append(Weights(reach * (2 * draws - 1)))
            groups, inputs = 1, size
        self.layers, self.steps = listed(layers), 0
        self.means = listed([layer.filled(0) for layer in layers])
        self.squares = listed([layer.filled(0) for layer in layers])

    def activations(self, x: Tensor) -> list[Tensor]:
        """Each layer's inputs, and then the outputs."""
        values = [x]
        for layer in self.layers:
            matrix, bias = layer.parts()
            if len(values) > 1:
                values[-1].relu_()
            values.append(torch.baddbmm(bias, values[-1], matrix))
        return values

    def gradients(self, activations: Sequence[Tensor], outputs: Tensor) -> list[Gradient]:
        """Of each row's outputs, weighted by `outputs`, `[runs, rows, outputs]`; by layer."""
        found = [Gradient(activations[-2], outputs)]
        for layer, inputs in zip(list(self.layers)[:0:-1], activations[-3::-1], strict=True):
            later = found[-1]
            outputs = (later.outputs @ layer.parts()[0].mT).mul_(later.inputs.sign())
            found.append(Gradient(inputs, outputs))
        return found[::-1]

    def descend(self, gradients: Sequence[Gradient], learning_rate: float, decay: float) -> None:
        """One step of Adam along the sum of the rows' gradients, plus `decay` times the weights."""
        self.steps += 1
        correction = (1 - SQUARES_MOMENTUM**self.steps) ** 0.5
        rate = learning_rate * correction / (1 - MOMENTUM**self.steps)
        for *state, (inputs, outputs) in zip(
            self.layers, self.means, self.squares, gradients, strict=True
        ):
            slopes = inputs.mT @ outputs, outputs.sum(1, keepdim=True)
            for weight, mean, square, slope in zip(
                *(s.parts() for s in state), slopes, strict=True
            ):
                mean.lerp_(slope.add_(weight, alpha=decay), 1 - MOMENTUM)
                square.lerp_(slope.square_().clamp_min_(EPSILON**2), 1 - SQUARES_MOMENTUM)
                weight.addcdiv_(mean, torch.sqrt(square, out=slope), value=-rate)
        if self.steps % 64 == 0:
            self._flush()

    def _flush(self) -> None:
        """What belongs to an idle unit decays into subnormal numbers, on which a CPU is slow."""
        for layer in (*self.layers, *self.means):
            for part in layer.parts():
                part.masked_fill_(part.abs() < NEGLIGIBLE, 0)


def listed(layers: list[Weights]) -> Sequence[Weights]:
    return nn.ModuleList(layers)  # type: ignore[return-value]

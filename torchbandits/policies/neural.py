"""The neural baselines: one network predicts the rewards, and a rule explores around it.

The networks of all runs are one batch of matrix products, with their gradients written out. That
gives those of every arm in one pass, and works where a `Bandit` has switched autograd off.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from math import inf
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchbandits.checks import require_between, require_choice, require_count, require_positive
from torchbandits.devices import require_memory
from torchbandits.features.maps.learned import linear_or_first
from torchbandits.policies.base import Answer, Policy, share_best
from torchbandits.policies.history import History
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change, Reindex, inherit_state
from torchbandits.state import Stateful

__all__ = ["EpsilonGreedy", "NeuralPolicy", "NeuralTS", "NeuralUCB", "SquareCB"]

MOMENTUM, SQUARES_MOMENTUM, EPSILON = 0.9, 0.999, 1e-8  # Adam's usual constants
NEGLIGIBLE = 1e-12

# A layer's inputs, `[runs, rows or 1, inputs]`, and the slopes at its outputs, `[runs, rows,
# outputs]`. For each row, its matrix has the gradient inputs ⊗ slopes, and its bias the slopes.
Gradient = tuple[Tensor, Tensor]


class Weights(nn.ModuleList):
    """A number for each weight and each bias of a network.

    A layer's `matrix` is `[runs, groups, inputs, outputs]`. Its inputs come in groups, so that a
    layer with a group for each arm can follow a change of arms. Its `bias` is `[runs, 1, outputs]`.
    """

    def __init__(self, matrices: Sequence[Tensor], bias: float = 0.0) -> None:
        super().__init__(nn.Module() for _ in matrices)
        for layer, matrix in zip(self, matrices, strict=True):
            layer.register_buffer("matrix", matrix)
            layer.register_buffer("bias", torch.full_like(matrix[:, 0, :1], bias))

    def filled(self, value: float) -> "Weights":
        return Weights([torch.full_like(matrix, value) for matrix, _ in self._layers()], value)

    def by_layer(self) -> list[tuple[Tensor, Tensor]]:
        """Views of each matrix, with its groups joined, and of its bias."""
        return [(matrix.flatten(1, 2), bias) for matrix, bias in self._layers()]

    def parts(self) -> list[Tensor]:
        return [part for layer in self.by_layer() for part in layer]

    def _layers(self) -> list[Any]:
        return [layer._buffers.values() for layer in self]


def summed(gradients: Sequence[Gradient]) -> list[Tensor]:
    """The sum of the rows' gradients, in the order of `Weights.parts`."""
    return [part for x, slopes in gradients for part in (x.mT @ slopes, slopes.sum(1, True))]


class Network(Stateful):
    """`[runs, rows, groups·sizes[0]]` -> `[runs, rows, sizes[-1]]`, by ReLU layers between."""

    counters = ("steps",)

    def __init__(self, groups: int, sizes: Sequence[int], like: Tensor, random: Randomness) -> None:
        """`like` is `[runs]`. Only one group of the inputs is to be other than zero in a row."""
        super().__init__()
        matrices: list[Tensor] = []
        for inputs, outputs in pairwise(sizes):
            draws = random.uniform((len(like), 1 if matrices else groups, inputs, outputs), like)
            matrices.append(inputs**-0.5 * (2 * draws - 1))  # as in `nn.Linear`
        self.layers, self.steps = Weights(matrices), 0
        self.means, self.squares = self.layers.filled(0), self.layers.filled(0)

    def activations(self, x: Tensor) -> list[Tensor]:
        """Each layer's inputs, and then the outputs."""
        values = [x]
        for matrix, bias in self.layers.by_layer():
            inputs = values[-1].relu_() if len(values) > 1 else x
            values.append(torch.baddbmm(bias, inputs, matrix))
        return values

    def gradients(self, activations: Sequence[Tensor], slopes: Tensor) -> list[Gradient]:
        """Of each row's outputs, weighted by `slopes`, `[runs, rows, outputs]`; by layer."""
        found, layers = [(activations[-2], slopes)], self.layers.by_layer()
        for layer in range(len(layers) - 1, 0, -1):
            slopes = (slopes @ layers[layer][0].mT).mul_(activations[layer].sign())
            found.insert(0, (activations[layer - 1], slopes))
        return found

    def descend(self, gradients: Sequence[Gradient], learning_rate: float, decay: float) -> None:
        """One step of Adam along the sum of the rows' gradients, plus `decay` times the weights."""
        self.steps += 1
        correction = (1 - SQUARES_MOMENTUM**self.steps) ** 0.5
        rate = learning_rate * correction / (1 - MOMENTUM**self.steps)
        state = (each.parts() for each in (self.layers, self.means, self.squares))
        for weight, mean, square, slope in zip(*state, summed(gradients), strict=True):
            mean.lerp_(slope.add_(weight, alpha=decay), 1 - MOMENTUM)
            square.lerp_(slope.square_().clamp_min_(EPSILON**2), 1 - SQUARES_MOMENTUM)
            weight.addcdiv_(mean, torch.sqrt(square, out=slope), value=-rate)
            if self.steps % 64 == 0:  # an idle unit decays into subnormal numbers, which are slow
                for part in weight, mean:
                    part.masked_fill_(part.abs() < NEGLIGIBLE, 0)


class NeuralPolicy(Policy):
    """The base of the policies that predict rewards with one network.

    The network reads the features of `map`: by default the linear map, or else the first.

    It has `depth` hidden layers of `width` units, and with none it is linear. In the per-arm form,
    `encoding="heads"` gives each arm an output, and `"disjoint"` gives each its own first layer,
    as the papers do. After every `train_every` rewards, Adam takes `steps` steps on the squared
    error of batches from the last `memory` rewards.
    """

    launches = 90  # operators in a round on a GPU, for `device=auto`
    source: Tensor  # the columns that the network reads
    gain: Tensor  # from unit length to about unit variance
    identity: Tensor

    def __init__(
        self,
        problem: Problem,
        map: str | None = None,
        width: int = 100,
        depth: int = 1,
        encoding: str = "heads",
        learning_rate: float = 0.003,
        weight_decay: float = 1e-4,
        batch_size: int = 64,
        steps: int = 2,
        train_every: int = 1,
        memory: int = 20_000,
    ) -> None:
        counts = {"width": width, "batch_size": batch_size, "steps": steps, "memory": memory}
        for name, count in (counts | {"train_every": train_every}).items():
            require_count(name, count)
        require_count("depth", depth, least=0)
        require_choice("encoding", encoding, ("heads", "disjoint"))
        require_between("learning_rate", learning_rate, 1e-12, 1)
        require_between("weight_decay", weight_decay, 0, 1e6)
        super().__init__(problem)
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.batch_size, self.steps, self.train_every = batch_size, steps, train_every
        self.has_heads = problem.per_arm and encoding == "heads"
        self.is_disjoint = problem.per_arm and encoding == "disjoint"
        self.map = linear_or_first(problem.layout.names) if map is None else str(map)
        source = problem.layout.index[problem.layout.position(self.map)]
        self.register_buffer("source", source[source >= 0], persistent=False)
        inputs, like = len(self.source), source.new_ones(problem.runs, dtype=problem.dtype)
        self.register_buffer("gain", like.new_tensor(inputs**0.5))
        identity = like.new_ones(problem.arms if problem.per_arm else 1).diag()
        self.register_buffer("identity", identity, persistent=False)
        groups, outputs = (problem.arms if own else 1 for own in (self.is_disjoint, self.has_heads))
        weights = (groups * inputs + depth * width) * max(width, outputs)
        require_memory(f"{problem.runs:,} networks", 6 * problem.runs * weights * like.itemsize)
        self.random = Randomness(problem.seed, "network")
        self.network = Network(groups, [inputs, *[width] * depth, outputs], like, self.random)
        self.history = History(problem, inputs, memory)

    @abstractmethod
    def explore(self, offer: Offer, activations: list[Tensor]) -> Tensor:
        """`distribution`, given the network's activations on the offer."""

    def distribution(self, offer: Offer) -> Tensor:
        return self.explore(offer, self.activations(offer))

    def answer(self, offer: Offer) -> Answer:
        """A network gives no interval, so the bounds take in every possible reward."""
        activations = self.activations(offer)
        mean = self.predictions(activations)
        scores, lows, highs = (self.in_reward_units(mean + gap) for gap in (0, -inf, inf))
        maps = (self.map,) * self.problem.runs
        return Answer(self.explore(offer, activations), scores, lows, highs, maps=maps)

    def preferences(self, offer: Offer) -> Tensor:
        return self.predictions(self.activations(offer)).unsqueeze(1)

    def activations(self, offer: Offer) -> list[Tensor]:
        x = offer.columns[..., self.source].expand(self.problem.runs, -1, -1)
        return self.network.activations(self.encode(x, self.identity))

    def predictions(self, activations: list[Tensor]) -> Tensor:
        """Of every arm, `[runs, arms]`."""
        return activations[-1].flatten(1)

    def encode(self, x: Tensor, arms: Tensor) -> Tensor:
        """The network's inputs, from features and one-hot arms, `[..., rows, width or arms]`."""
        x = x * self.gain
        return (arms.unsqueeze(-1) * x.unsqueeze(-2)).flatten(-2) if self.is_disjoint else x

    def evaluate(self, x: Tensor, arm: Tensor) -> tuple[list[Tensor], Tensor]:
        """The activations on played rows, `[runs, rows, width]`, and marks of their outputs."""
        arms = self.identity[arm] if self.problem.per_arm else x.new_ones(*arm.shape, 1)
        activations = self.network.activations(self.encode(x, arms))
        return activations, arms if self.has_heads else x.new_ones(*arm.shape, 1)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        if self.units is not None:  # the units move on, so the history keeps the rewards' own
            reward = self.units.revert(reward[:, None]).squeeze(1)
        self.history.append(offer.played(arm)[:, self.source], arm, reward)
        for _ in range(0 if self.rounds % self.train_every else self.steps):
            self._train()

    def _train(self) -> None:
        x, arm, reward = self.history.sample(self.batch_size, self.random)
        reward = reward if self.units is None else self.units.convert(reward.T).T
        activations, played = self.evaluate(x, arm)
        slopes = (activations[-1] - reward.to(x).unsqueeze(-1)).mul_(played).mul_(2 / len(arm.T))
        gradients = self.network.gradients(activations, slopes)
        self.network.descend(gradients, self.learning_rate, self.weight_decay)

    def reliance(self) -> Tensor:
        shares = super().reliance().zero_()
        shares[:, self.problem.layout.position(self.map)] = 1
        return shares

    def inherit(self, old: Self, change: Change) -> None:
        if self.map != old.map:
            raise ValueError(
                f"this policy's network reads the map {old.map!r}, and cannot change to "
                f"{self.map!r}; name the map in its options, and keep it"
            )
        inputs = Reindex.between(range(len(old.source)), range(len(self.source)))
        inherit_state(self, old, change, inputs)


class NeuralUCB(NeuralPolicy):
    """Zhou, Li and Gu (2020): plays the largest prediction plus ν·√(gᵀZ⁻¹g).

    g is the prediction's gradient by the weights, and Z is the diagonal of λI + Σggᵀ over the arms
    played. `scale` is ν and `penalty` is λ. The other options are `NeuralPolicy`'s.
    """

    launches = 200

    def __init__(
        self, problem: Problem, scale: float = 0.1, penalty: float = 1.0, **options: Any
    ) -> None:
        require_between("scale", scale, 0)
        require_positive("penalty", penalty)
        super().__init__(problem, **options)
        self.scale = scale
        self.precisions = self.network.layers.filled(penalty)

    def spreads(self, activations: list[Tensor]) -> Tensor:
        """√(gᵀZ⁻¹g), `[runs, arms]`. No arm's g is formed: by layer, it is an outer product."""
        ones = torch.ones_like(activations[-1])
        marks = ones * self.identity if self.has_heads else ones
        layers = zip(self.precisions.by_layer(), self._squares(activations, marks), strict=True)
        total = ones.new_zeros(marks.shape[:2])
        for (matrix, bias), (inputs, slopes) in layers:
            weighted = torch.baddbmm(bias.reciprocal(), inputs, matrix.reciprocal())
            total += (weighted * slopes).sum(-1)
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
        squares = summed(self._squares(*played))
        for precision, square in zip(self.precisions.parts(), squares, strict=True):
            precision += square
        super().learn(offer, arm, reward)

    def _squares(self, activations: list[Tensor], marks: Tensor) -> list[Gradient]:
        gradients = self.network.gradients(activations, marks)
        return [(inputs.square(), slopes.square()) for inputs, slopes in gradients]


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


class SquareCB(NeuralPolicy):
    """Foster and Rakhlin (2020): an arm `gap` below the best has the chance 1/(K + γ_t·gap).

    K counts the available arms, and γ_t is `rate`·√(Kt). The best arms share what is left. The
    other options are `NeuralPolicy`'s.
    """

    def __init__(self, problem: Problem, rate: float = 10.0, **options: Any) -> None:
        require_positive("rate", rate)
        super().__init__(problem, **options)
        self.rate = rate

    def explore(self, offer: Offer, activations: list[Tensor]) -> Tensor:
        predictions, available = self.predictions(activations), self.uniform(offer) > 0
        predictions = predictions.masked_fill(~available, -torch.inf)
        gaps = predictions.amax(-1, keepdim=True) - predictions
        count = available.sum(-1, keepdim=True).to(gaps)
        chances = 1 / (count + self.rate * (count * (self.rounds + 1)).sqrt() * gaps)
        rest = (1 - chances.sum(-1, keepdim=True)).clamp_min_(0)
        return chances.addcmul_(rest, share_best(predictions, offer))


class EpsilonGreedy(NeuralPolicy):
    """Plays a uniform arm with the chance `epsilon`·t^(−`power`), and else the best predicted one.

    The other options are `NeuralPolicy`'s.
    """

    def __init__(
        self, problem: Problem, epsilon: float = 0.05, power: float = 0.0, **options: Any
    ) -> None:
        require_between("epsilon", epsilon, 0)
        require_between("power", power, 0, 1)
        super().__init__(problem, **options)
        self.epsilon, self.power = epsilon, power

    def explore(self, offer: Offer, activations: list[Tensor]) -> Tensor:
        chance = min(1.0, self.epsilon * (self.rounds + 1) ** -self.power)
        greedy = share_best(self.predictions(activations).clone(), offer)
        return greedy.lerp_(self.uniform(offer), chance)

"""What the neural baselines share: a network that is trained on the rewards so far."""

from abc import abstractmethod
from math import inf
from typing import Self

from torch import Tensor
from torch.nn import functional

from torchbandits.checks import require_between, require_choice, require_count
from torchbandits.memory import require_memory
from torchbandits.policies.base import Answer, Policy
from torchbandits.policies.neural.history import History
from torchbandits.policies.neural.network import Network
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change, Reindex, inherit_state


class NeuralPolicy(Policy):
    """The base of the policies that predict rewards with one network.

    The network reads the features of `map`: by default the linear map, or else the first.

    It has `depth` hidden layers of `width` units, and with none it is linear. In the per-arm form,
    `encoding="heads"` gives each arm an output, and `"disjoint"` gives each its own first layer,
    as the papers do. After every `train_every` rewards, Adam takes `steps` steps on the squared
    error of batches from the last `memory` rewards.
    """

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
        self.map = _default_map(problem.layout) if map is None else str(map)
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
        self.network = Network(groups, inputs, [width] * depth, outputs, like, self.random)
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
        layout = self.problem.layout
        shares = functional.one_hot(
            self.source.new_tensor(layout.position(self.map)), layout.models
        )
        return shares.cpu().double().expand(self.problem.runs, -1)

    def inherit(self, old: Self, change: Change) -> None:
        if self.map != old.map:
            raise ValueError(
                f"this policy's network reads the map {old.map!r}, and cannot change to "
                f"{self.map!r}; name the map in its options, and keep it"
            )
        inputs = Reindex.between(range(len(old.source)), range(len(self.source)))
        inherit_state(self, old, change, inputs)


def _default_map(layout: Layout) -> str:
    linear = (name for name in layout.names if name.rpartition(".")[2] == "linear")
    return next(linear, layout.names[0])

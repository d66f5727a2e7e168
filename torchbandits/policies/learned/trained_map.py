"""One learned map in play: its networks, its history and its agent."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbandits.features.maps.learned import LearnedMap
from torchbandits.policies.learned.networks import RewardNetworks, seeded_modules
from torchbandits.policies.selection import Evidence
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.state import Stateful

# Given a module that turns a batch into its loss, the batches, their number and a learning rate.
Train = Callable[[nn.Module, Iterable[tuple[Tensor, ...]], int, float], None]

REPLAY_ROWS = 1_024  # whose features are computed at a time


class TrainedMap(Stateful):
    """`policy` has this map alone. Its evidence is kept when its agent is built anew."""

    counters = ("stored",)
    source: Tensor  # the bank's columns that the networks read
    index: Tensor
    inputs: Tensor  # `[runs, the round of the next refresh, inputs]`
    arms: Tensor
    rewards: Tensor

    def __init__(
        self,
        name: str,
        recipe: LearnedMap,
        make: Callable[[Problem], Evidence],
        problem: Problem,
        train: Train,
    ) -> None:
        super().__init__()
        self.name, self.recipe, self.make, self.train_networks = name, recipe, make, train
        source = _source(problem.layout, recipe.inputs)
        self.networks = RewardNetworks(recipe.network, len(source), problem, name)
        layout = Layout.side_by_side([name], [self.networks.width])
        self.policy = make(replace(problem, layout=layout, prior_mean=None))
        self.register_buffer("source", source, persistent=False)
        self.register_buffer("index", layout.index, persistent=False)
        room = torch.zeros(problem.runs, recipe.first_refresh, dtype=problem.dtype, device="cpu")
        self.register_buffer("inputs", room.new_zeros(*room.shape, len(source)))
        self.register_buffer("arms", room.long())
        self.register_buffer("rewards", room)
        self.stored = 0
        self._last_view: tuple[Offer, Offer] | None = None

    def view(self, offer: Offer) -> Offer:
        """The offer as this map's agent sees it."""
        if self._last_view is None or self._last_view[0] is not offer:
            features = self._features(self._inputs(offer))
            self._last_view = offer, Offer(features, self.index, offer.available)
        return self._last_view[1]

    def remember(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        """Store a round that `policy` has been scored on, and refresh if the history is full."""
        self.inputs[:, self.stored] = self._inputs(offer)[:, 0]
        self.arms[:, self.stored], self.rewards[:, self.stored] = arm, reward
        self.stored += 1
        if self.stored == self.arms.shape[1]:
            self._train()
            self._rebuild_agent()
            self._make_room()

    def _inputs(self, offer: Offer) -> Tensor:
        return offer.columns[..., self.source].expand(len(self.arms), -1, -1)

    @torch.no_grad()
    def _features(self, inputs: Tensor) -> Tensor:
        if self.networks.training:  # a parent's `train()` must not turn dropout on
            self.networks.eval()
        return self.networks.features(inputs)

    def _train(self) -> None:
        recipe = self.recipe
        steps = min(recipe.max_steps, math.ceil(recipe.epochs * self.stored / recipe.batch_size))
        with seeded_modules(self.policy.problem.seed, f"{self.name}/at {self.stored}"):
            rows = torch.randint(self.stored, (steps, recipe.batch_size), device="cpu")
            batches = self._batches(rows.to(self.arms.device))
            self.train_networks(self.networks.train(), batches, steps, recipe.learning_rate)
        if not all(weight.isfinite().all() for weight in self.networks.parameters()):
            raise ValueError(f"learned map {self.name!r} diverged: lower its learning_rate")
        self._last_view = None

    def _batches(self, rows: Tensor) -> Iterator[tuple[Tensor, ...]]:
        for batch in rows:
            yield self.inputs[:, batch], self.arms[:, batch], self.rewards[:, batch]

    def _rebuild_agent(self) -> None:
        agents = self.make(self.policy.problem).agents.to(self.arms.device)
        history = (part.split(REPLAY_ROWS, 1) for part in (self.inputs, self.arms, self.rewards))
        for inputs, arms, rewards in zip(*history, strict=True):
            rounds = self._features(inputs).split(1, 1), arms.unbind(1), rewards.unbind(1)
            for columns, arm, reward in zip(*rounds, strict=True):
                agents.learn(Offer(columns, self.index), arm, reward)
        agents.random = self.policy.agents.random
        self.policy.agents = agents

    def _make_room(self) -> None:
        more = math.ceil(self.stored * self.recipe.growth) - self.stored
        self.inputs = functional.pad(self.inputs, (0, 0, 0, more))
        self.arms, self.rewards = (functional.pad(t, (0, more)) for t in (self.arms, self.rewards))


def _source(layout: Layout, inputs: str | None) -> Tensor:
    if inputs is None:
        linear = (name for name in layout.names if name.rpartition(".")[2] == "linear")
        inputs = next(linear, layout.names[0])
    columns = layout.index[layout.position(str(inputs))]
    return columns[columns >= 0]

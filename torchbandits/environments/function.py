"""A reward function of a context and an action, met through the user's feature maps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_choice, require_count
from torchbandits.devices import require_memory
from torchbandits.environments.base import Environment, Outcome, Preferences
from torchbandits.environments.reward_functions import (
    NAMES,
    BuiltIn,
    Given,
    RewardFunction,
    climb,
    shifted,
    sobol_points,
)
from torchbandits.features.maps.families import with_pair_defaults
from torchbandits.features.pipeline import FIT_ROWS, Pipeline, Preparation, Switches
from torchbandits.limits import MAX_ARMS, MAX_COLUMNS
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import Randomness, seeded_generator
from torchbandits.recipe import Recipe

DEFAULT_HORIZON = 2_000
BLOCK = 128  # contexts, over all runs, that are drawn and searched for their best actions at once
PAIRS_AHEAD = 1_024  # over all runs, that go through the maps at once
OPTIMUM_POINTS, OPTIMUM_STARTS, OPTIMUM_STEPS = 512, 8, 16


class Contexts(NamedTuple):
    """Of the rounds from `first`: `values` is `[runs, rounds, context_dim]`."""

    first: int
    values: Tensor
    best: Tensor | None  # the function's maximum over the box, `[runs, rounds]`


class Evaluated(NamedTuple):
    """Of the rounds from `first`: the maps' columns, and the function's values."""

    first: int
    columns: Tensor  # `[rounds, runs, arms, columns]`
    values: Tensor  # `[rounds, runs, arms]`


class Function(Environment):
    """Simulates rewards from a function of a context and an action.

    Contexts and actions are uniform on [−1, 1] in each dimension.

    `function` is the name of a built-in one, or turns contexts and actions, `[batch, dim]`, into
    expected rewards, `[batch]`. Bernoulli rewards take its value as a logit. The policy is told
    neither `noise` nor any bound, as on data.

    `actions` is how many are on offer. They are drawn each round, or without `redraw` once. With
    `"box"`, each round offers `candidates` actions: a Sobol set, and the best of it by each of the
    policy's scores after `steps` steps of gradient ascent. Regret is against the best action on
    offer, or with `optimum="box"` or `actions="box"` against the best in the box.
    """

    counters = ("round",)
    index: Tensor
    proposals: Tensor  # the Sobol set of the candidates
    starts: Tensor  # that of the search for the optimum
    leaders: Tensor  # the actions that the last ascent reached, `[runs, scores, action_dim]`

    def __init__(
        self,
        function: str | RewardFunction = "quadratic",
        context_dim: int = 4,
        action_dim: int = 4,
        actions: int | str = 10,
        noise: float = 0.1,
        reward: str = "gaussian",
        redraw: bool = True,
        optimum: str = "offered",
        candidates: int = 64,
        steps: int = 3,
        *,
        features: Mapping[str, Any] | None = None,
        runs: int = 1,
        seed: int = 0,
        horizon: int | None = None,
        dtype: torch.dtype = torch.float32,
        preparation: Switches = None,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        require_count("runs", runs)
        require_count("context_dim", context_dim, least=0, most=MAX_COLUMNS)
        require_count("action_dim", action_dim, most=MAX_COLUMNS)
        require_count("candidates", candidates, least=2, most=MAX_ARMS)
        require_count("steps", steps, least=0)
        require_between("noise", noise, 0)
        require_choice("reward", reward, ("gaussian", "bernoulli"))
        require_choice("optimum", optimum, ("offered", "box"))
        self.in_box = actions == "box"
        arms: Any = candidates if self.in_box else actions
        require_count("actions, unless it is box,", arms, most=MAX_ARMS)
        self.context_dim, self.action_dim = context_dim, action_dim
        self.noise, self.redraw, self.steps, self.round = noise, redraw, steps, 0
        self.searches_optimum = self.in_box or optimum == "box"
        self.function = self._reward_function(function, runs, seed, dtype)
        # Inputs are bounded, and scaling each pair to unit length would bend the function.
        scaling = Preparation.of(preparation, unit_length=False)
        recipe = recipe or Recipe()
        maps = with_pair_defaults(features, seed, recipe=recipe)
        pipeline = Pipeline(maps, scaling, dtype=dtype, actions=action_dim, recipe=recipe)
        sample = _uniform(seed, "sample", FIT_ROWS, context_dim + action_dim).to(dtype)
        pipeline.fit(sample, seed)
        self.bank, layout = pipeline.bank, pipeline.layout()[0]
        needed = 3 * runs * arms * layout.columns * dtype.itemsize
        require_memory(f"{runs:,} runs of {arms:,} actions", needed)
        self.function(sample.expand(runs, -1, -1))  # a user's faults are named before any round
        kind: Any = "binary" if reward == "bernoulli" else "real"
        horizon = horizon or DEFAULT_HORIZON
        self.problem = Problem(
            runs,
            arms,
            layout,
            reward=kind,
            horizon=horizon,
            seed=seed,
            dtype=dtype,
            recipe=recipe,
        )
        self.register_buffer("index", layout.index, persistent=False)
        for name, count in {"proposals": candidates, "starts": OPTIMUM_POINTS}.items():
            points = sobol_points(count, action_dim, seed).to(dtype)
            self.register_buffer(name, points, persistent=False)
        self.register_buffer("leaders", sample.new_empty(runs, 0, action_dim))
        self.random = Randomness(seed, "rewards")
        self._block: Contexts | None = None
        self._ahead: Evaluated | None = None

    def _reward_function(
        self, function: Any, runs: int, seed: int, dtype: torch.dtype
    ) -> BuiltIn | Given:
        if callable(function):
            return Given(function, self.context_dim)
        require_choice("function, unless it is a _target_,", function, NAMES)
        return BuiltIn(function, runs, self.context_dim + self.action_dim, seed).to(dtype)

    def refine(self, preferences: Preferences) -> None:
        """Climb each score from its best among the Sobol set and the last round's leaders."""
        if not self.in_box:
            return
        proposed = torch.cat([self._drawn_actions(), self.leaders], 1)
        if (scores := preferences(self._offer_of(proposed))) is None:
            return
        values, best = scores[:, : self.problem.arms // 2].max(-1)

        def own_scores(actions: Tensor) -> Tensor:
            """`[runs, scores, count, action_dim]` -> `[runs, scores, count]`"""
            scores = preferences(self._offer_of(actions.flatten(1, 2)))
            assert scores is not None
            return scores.unflatten(-1, actions.shape[1:3]).diagonal(dim1=1, dim2=2).mT

        starts = proposed.take_along_dim(best.unsqueeze(-1), 1)
        self.leaders = climb(own_scores, starts, values, self.steps)[0]

    def actions(self) -> Tensor:
        """Those on offer in this round, `[runs, arms, action_dim]`."""
        return torch.cat([self.leaders, self._drawn_actions()[:, self.leaders.shape[1] :]], 1)

    def context(self) -> Tensor:
        """This round's, `[runs, context_dim]`."""
        block = self._contexts()
        return block.values[:, self.round - block.first]

    def offer(self) -> Offer:
        if self.in_box:
            return self._offer_of(self.actions())
        return Offer(self._evaluated()[0], self.index)

    def pay(self, arm: Tensor) -> Outcome:
        values = self.function(self._pairs(self.actions())) if self.in_box else self._evaluated()[1]
        block, means = self._contexts(), self._means(values)
        mean = means.gather(1, arm[:, None]).squeeze(1)
        best = means.amax(-1)
        if block.best is not None:  # a search may fall short, and regret is never negative
            best = torch.maximum(self._means(block.best[:, self.round - block.first]), mean)
        if self.problem.reward == "binary":
            reward = (self.random.uniform(mean.shape, mean) < mean).to(mean.dtype)
        else:
            reward = mean.add(self.random.normal(mean.shape, mean), alpha=self.noise)
        self.round += 1
        return Outcome(reward, best - mean)

    def _means(self, values: Tensor) -> Tensor:
        return values.sigmoid() if self.problem.reward == "binary" else values

    def _offer_of(self, actions: Tensor) -> Offer:
        columns = self.bank(self._pairs(actions).flatten(0, 1))
        return Offer(columns.unflatten(0, actions.shape[:2]), self.index)

    def _pairs(self, actions: Tensor) -> Tensor:
        return _joined(self.context(), actions)

    def _drawn_actions(self, later: int = 0) -> Tensor:
        """Those of the round that is `later` rounds after this one."""
        problem, stream = self.problem, f"actions/{self.round + later if self.redraw else 0}"
        count = 1 if self.in_box else problem.arms
        drawn = _uniform(problem.seed, stream, problem.runs, count, self.action_dim).to(self.starts)
        return shifted(self.proposals, drawn) if self.in_box else drawn

    def _contexts(self) -> Contexts:
        """They follow from the seed and the round alone, so they are no part of the state."""
        problem, block = self.problem, self._block
        rounds = max(1, BLOCK // problem.runs)
        first = self.round - self.round % rounds
        if block is None or block.first != first or block.values.device != self.starts.device:
            values = _uniform(
                problem.seed, f"contexts/{first}", problem.runs, rounds, self.context_dim
            )
            values = values.to(self.starts)
            best = self._maxima(values) if self.searches_optimum else None
            self._block = block = Contexts(first, values, best)
        return block

    def _evaluated(self) -> tuple[Tensor, Tensor]:
        """This round's columns and values. Finite actions are evaluated for many rounds at once."""
        block, ahead = self._contexts(), self._ahead
        rounds = max(1, PAIRS_AHEAD // (self.problem.runs * self.problem.arms))
        place = (self.round - block.first) % rounds
        first = self.round - place
        if ahead is None or ahead.first != first or ahead.values.device != self.starts.device:
            contexts = block.values[:, first - block.first :][:, :rounds]
            actions = [self._drawn_actions(each - place) for each in range(contexts.shape[1])]
            pairs = _joined(contexts, torch.stack(actions, 1))
            columns = self.bank(pairs.transpose(0, 1).flatten(0, 2))
            values = self.function(pairs.flatten(1, 2)).view(pairs.shape[:-1]).transpose(0, 1)
            self._ahead = ahead = Evaluated(first, columns.unflatten(0, values.shape), values)
        return ahead.columns[place], ahead.values[place]

    def _maxima(self, contexts: Tensor) -> Tensor:
        """Over the box: `[runs, rounds, context_dim]` -> `[runs, rounds]`."""

        def values_of(actions: Tensor) -> Tensor:
            pairs = _joined(contexts, actions.flatten(2, -2))
            return self.function(pairs.flatten(1, 2)).view(actions.shape[:-1])

        points = self.starts.expand(*contexts.shape[:2], -1, -1)
        values, best = values_of(points).topk(OPTIMUM_STARTS)
        return climb(values_of, self.starts[best], values, OPTIMUM_STEPS)[1].amax(-1)


def _joined(contexts: Tensor, actions: Tensor) -> Tensor:
    """`[..., context_dim]` and `[..., count, action_dim]` -> `[..., count, inputs]`"""
    return torch.cat([contexts.unsqueeze(-2).expand(*actions.shape[:-1], -1), actions], -1)


def _uniform(seed: int, stream: str, *shape: int) -> Tensor:
    """Numbers on [−1, 1)."""
    generator = seeded_generator(seed, stream)
    return 2 * torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32) - 1

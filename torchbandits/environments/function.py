"""A reward function of a context and an action, met through the user's feature maps."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from torchbandits.checks import require_between, require_choice, require_count
from torchbandits.devices import require_memory
from torchbandits.environments.base import Environment, Outcome, Preferences, drawn_reward
from torchbandits.environments.reward_functions import BuiltIn, Given, RewardFunction, climb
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
        self.noise = None if reward == "bernoulli" else noise
        self.redraw, self.steps, self.round = redraw, steps, 0
        self.block_rounds = max(1, BLOCK // runs)
        self.searches_optimum = self.in_box or optimum == "box"
        self.function: BuiltIn | Given = (
            Given(function, context_dim)
            if callable(function)
            else BuiltIn(function, runs, context_dim + action_dim, seed).to(dtype)
        )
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
        self.problem = Problem(
            runs,
            arms,
            layout,
            reward="binary" if self.noise is None else "real",
            horizon=horizon or DEFAULT_HORIZON,
            seed=seed,
            dtype=dtype,
            recipe=recipe,
        )
        points = _sobol_points(max(candidates, OPTIMUM_POINTS), action_dim, seed).to(dtype)
        self.register_fixed(
            proposals=points[:candidates], starts=points[:OPTIMUM_POINTS], index=layout.index
        )
        self.register_buffer("leaders", sample.new_empty(runs, 0, action_dim))
        self.random = Randomness(seed, "rewards")
        self._blocks: dict[str, tuple[Any, Any]] = {}

    def refine(self, preferences: Preferences) -> None:
        """Climb each score from its best among the Sobol set and the last round's leaders."""
        if not self.in_box:
            return
        proposed = torch.cat([self._drawn_actions(self.round), self.leaders], 1)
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
        drawn = self._drawn_actions(self.round)
        return torch.cat([self.leaders, drawn[:, self.leaders.shape[1] :]], 1)

    def context(self) -> Tensor:
        """This round's, `[runs, context_dim]`."""
        return self._contexts()[0][:, self.round % self.block_rounds]

    def offer(self) -> Offer:
        if self.in_box:
            return self._offer_of(self.actions())
        return Offer(self._evaluated()[0], self.index)

    def pay(self, arm: Tensor) -> Outcome:
        values = self.function(self._pairs(self.actions())) if self.in_box else self._evaluated()[1]
        means = self._means(values)
        mean, best = means.gather(1, arm[:, None]).squeeze(1), means.amax(-1)
        if self.searches_optimum:  # a search may fall short, and regret is never negative
            best = self._means(self._contexts()[1][:, self.round % self.block_rounds]).maximum(mean)
        self.round += 1
        return Outcome(drawn_reward(mean, self.noise, self.random), best - mean)

    def _means(self, values: Tensor) -> Tensor:
        return values.sigmoid() if self.problem.reward == "binary" else values

    def _offer_of(self, actions: Tensor) -> Offer:
        columns = self.bank(self._pairs(actions).flatten(0, 1))
        return Offer(columns.unflatten(0, actions.shape[:2]), self.index)

    def _pairs(self, actions: Tensor) -> Tensor:
        return _joined(self.context(), actions)

    def _drawn_actions(self, round: int) -> Tensor:
        problem, stream = self.problem, f"actions/{round if self.redraw else 0}"
        count = 1 if self.in_box else problem.arms
        drawn = _uniform(problem.seed, stream, problem.runs, count, self.action_dim).to(self.starts)
        # Points that leave the box come in at its other side, so the set stays evenly spread.
        return (self.proposals + drawn + 1).remainder(2) - 1 if self.in_box else drawn

    def _block(self, make: Callable[[int], Any], first: int) -> Any:
        """`make(first)`, kept until another is asked for.

        It follows from the seed and the round alone, so it is no part of the state.
        """
        key, name = (first, self.starts.device), make.__name__
        if name not in self._blocks or self._blocks[name][0] != key:
            self._blocks[name] = key, make(first)
        return self._blocks[name][1]

    def _contexts(self) -> tuple[Tensor, Tensor]:
        """This block's, `[runs, rounds, context_dim]`, and the function's maximum at each."""

        def draw(first: int) -> tuple[Tensor, Tensor | None]:
            shape = self.problem.runs, self.block_rounds, self.context_dim
            contexts = _uniform(self.problem.seed, f"contexts/{first}", *shape).to(self.starts)
            return contexts, self._maxima(contexts) if self.searches_optimum else None

        return self._block(draw, self.round - self.round % self.block_rounds)

    def _evaluated(self) -> tuple[Tensor, Tensor]:
        """This round's columns and values. Finite actions are evaluated for many rounds at once."""
        rounds = max(1, PAIRS_AHEAD // (self.problem.runs * self.problem.arms))

        def evaluate(first: int) -> tuple[Tensor, Tensor]:
            contexts = self._contexts()[0][:, first % self.block_rounds :][:, :rounds]
            actions = [self._drawn_actions(first + later) for later in range(contexts.shape[1])]
            pairs = _joined(contexts, torch.stack(actions, 1))
            values = self.function(pairs.flatten(1, 2)).view(pairs.shape[:-1]).transpose(0, 1)
            return self.bank(pairs.transpose(0, 1).flatten(0, 2)).unflatten(0, values.shape), values

        place = self.round % self.block_rounds % rounds
        columns, values = self._block(evaluate, self.round - place)
        return columns[place], values[place]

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


def _sobol_points(count: int, dim: int, seed: int) -> Tensor:
    """A scrambled Sobol set, `[count, dim]`."""
    with torch.device("cpu"):
        engine = SobolEngine(dim, True, seeded_generator(seed, "sobol").initial_seed())
        return 2 * engine.draw(count, dtype=torch.float32) - 1

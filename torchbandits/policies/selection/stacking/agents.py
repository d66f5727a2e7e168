"""The agents of a stack: which stand on each map, and their blocks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from torchbandits.devices import require_memory
from torchbandits.estimators.processes import Covariance, Processes, steps
from torchbandits.kernels.constants import GAUSSIAN, LAPLACE, LINEAR
from torchbandits.problem import Problem
from torchbandits.reindexing import Reindex

NO_CONTEXT = "no_context"
WIDEST_RIDGE = 160  # features; for each arm, wider maps cost less through a dictionary

RIDGE = Covariance(LINEAR, (0.1, 2.0, 100.0), constant=1.0)
COVARIANCES = {  # by a map's kernel
    None: [RIDGE],
    "smooth": [
        RIDGE,
        Covariance(GAUSSIAN, (2.0, 30.0), rate=0.5, scaling="relevance"),
        Covariance(GAUSSIAN, (10.0,), rate=3.0, scaling="overall"),
    ],
    "forest": [Covariance(LAPLACE, (2.0, 30.0), scaling="relevance")],
    "embedding": [Covariance(GAUSSIAN, (0.7, 10.0), rate=0.75)],
}


class Plan(NamedTuple):
    """One block: agents of one covariance, on maps of one width."""

    covariance: Covariance
    maps: tuple[str, ...]
    budget: int

    @property
    def kernel(self) -> tuple[int, float]:
        return self.covariance.shape, self.covariance.rate


class StackedAgents(nn.Module):
    """Agents along `[runs, agents]`, block by block. `shares` and lessons are `Processes`'s."""

    def __init__(self, problem: Problem, budget: int | None) -> None:
        super().__init__()
        if NO_CONTEXT in problem.layout.names:
            raise ValueError(f"{NO_CONTEXT!r} is the name of stacking's own agent: rename the map")
        self.arms, self.plans = problem.arms, _plans(problem, budget)
        self.blocks: Sequence[Processes] = nn.ModuleList(_blocks(problem, self.plans))  # type: ignore[assignment]
        self.names = [
            (name, plan.kernel, prior)
            for plan in self.plans
            for name in plan.maps
            for prior in range(len(plan.covariance.priors))
        ]

    @property
    def rescaled(self) -> list[Processes]:
        """The blocks that fit the scales of their features."""
        return [block for block in self.blocks if block.covariance.scaling != "none"]

    def owners(self, maps: Sequence[str]) -> list[int]:
        """Each agent's place among `maps`."""
        places = {name: place for place, name in enumerate(maps)}
        return [places[name] for name, *_ in self.names]

    def predict(self, columns: Tensor, shares: Tensor, limits: Tensor) -> Tensor:
        """The weighted means and spreads, `[2, runs, arms]`."""
        found = shares.new_zeros(2, shares.shape[1], self.arms)
        for block in self.blocks:
            block.score(columns, shares, limits, found)
        return found

    def by_features(self, columns: Tensor, shares: Tensor) -> Tensor:
        """`predict` by the agents with a context, for any number of arms and with gradients."""
        found = shares.new_zeros(2, shares.shape[1], 1)
        for block in self.blocks:
            if block is not self.blocks[0] and shares[0, :, block.agents].any():
                each = torch.stack(steps.predict(block.state, block.form, columns))
                found = found + block.weigh(each, shares)
        return found.expand(-1, -1, max(found.shape[-1], columns.shape[1]))

    def learn(self, columns: Tensor, lesson: Tensor) -> Tensor:
        """Each agent's mean before it learned, and the reward's variance, `[2, runs, agents]`."""
        forecasts = lesson.new_empty(2, lesson.shape[1], len(self.names))
        for block in self.blocks:
            block.learn(columns, lesson, forecasts)
        return forecasts

    def take_over(self, other: Self, arms: Reindex, no_context: bool = True) -> None:
        """Copy the state of each agent that `other` has too."""
        for plan, block in list(zip(self.plans, self.blocks, strict=True))[not no_context :]:
            for source_plan, source in zip(other.plans, other.blocks, strict=True):
                maps = Reindex.between(source_plan.maps, plan.maps)
                if maps.source and source_plan.kernel == plan.kernel:
                    block.take_over(source, maps, arms)


def default_budget(groups: int, kernel: str | None) -> int:
    """Rows for each arm, such that a round costs about the same with any number of arms.

    An embedding has a single block of agents, which can so have more.
    """
    return min(max(round((1280 if kernel == "embedding" else 640) / groups**0.5), 32), 384)


def _plans(problem: Problem, budget: int | None) -> list[Plan]:
    """The agent with no context comes first. A map with dictionaries has blocks of its own."""
    layout, grouped = problem.layout, defaultdict(list)
    groups = problem.arms if problem.per_arm else 1
    plans = [Plan(replace(RIDGE, priors=(1.0,)), (NO_CONTEXT,), 0)]
    for name, width in zip(layout.names, layout.widths.tolist(), strict=True):
        kernel = layout.kernels.get(name)
        rows = budget or default_budget(groups, kernel)
        for covariance in COVARIANCES[kernel]:
            if covariance.shape != LINEAR:
                plans.append(Plan(covariance, (name,), rows))
            elif problem.per_arm and width > WIDEST_RIDGE:
                plans.append(Plan(covariance, (name,), min(rows, width + 1)))
            else:
                grouped[width].append(name)
    plans += [Plan(_ridge(problem, width), tuple(maps), 0) for width, maps in grouped.items()]
    return plans


def _blocks(problem: Problem, plans: list[Plan]) -> list[Processes]:
    layout = problem.layout
    places, widths = {name: at for at, name in enumerate(layout.names)}, layout.widths.tolist()
    arms = problem.arms if problem.per_arm else None
    numbers = sum(_numbers(plan, widths[places[plan.maps[0]]]) for plan in plans[1:])
    size = numbers * (arms or 1) * problem.runs * problem.dtype.itemsize
    require_memory(f"{problem.runs:,} runs of {layout.models:,} maps", size)
    columns = torch.empty(1, 0, dtype=torch.long, device="cpu")
    blocks = [Processes(plans[0].covariance, columns, problem.runs, problem.arms, 0, problem.dtype)]
    for covariance, maps, budget in plans[1:]:
        models = [places[name] for name in maps]
        width, prior_mean = widths[models[0]], problem.prior_mean
        offsets = None if prior_mean is None else prior_mean[models, :, :width]
        offsets = offsets if offsets is not None and offsets.any() else None
        columns, first = layout.index[models, :width], blocks[-1].agents.stop
        options = problem.runs, arms, budget, problem.dtype, offsets, first
        blocks.append(Processes(covariance, columns, *options))
    return blocks


def _ridge(problem: Problem, width: int) -> Covariance:
    """With a known noise and a bound S on θ, the one prior that has E‖θ‖² = S²."""
    if problem.noise is None or problem.norm_bound is None:
        return RIDGE
    return replace(RIDGE, priors=((problem.norm_bound / problem.noise) ** 2 / width,))


def _numbers(plan: Plan, width: int) -> int:
    size = plan.budget or width + 1
    each = len(plan.covariance.priors) * size * (size + 1) + plan.budget * (size + width)
    return len(plan.maps) * each

"""The agents of a stack: which stand on each map, and the blocks that hold them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from torchbandits.devices import require_memory
from torchbandits.estimators.processes import Covariance, Processes
from torchbandits.estimators.trackers import COUNT, Learn, Trackers, Tracking
from torchbandits.problem import Problem
from torchbandits.reindexing import Reindex

NO_CONTEXT, TRACKERS, RIDGE = "no_context", "trackers", "ridge"
KINDS_BY_KERNEL = {
    None: (RIDGE,),
    "smooth": (RIDGE, "wide", "narrow"),
    "forest": ("forest",),
    "embedding": ("embedding",),
}


@dataclass(frozen=True)
class Kinds:
    """The kinds of agents, and what they have in common."""

    trackers: Tracking = field(default=Tracking())
    ridge: Covariance = field(
        default=Covariance("linear", (0.1, 2.0, 100.0), (0, 0, 0.02), constant=1.0)
    )
    wide: Covariance = field(
        default=Covariance("gaussian", (2.0, 30.0), (0, 0.05), 0.5, scaling="relevance")
    )
    narrow: Covariance = field(
        default=Covariance("gaussian", (10.0,), (0,), 3.0, scaling="overall")
    )
    forest: Covariance = field(
        default=Covariance("laplace", (2.0, 30.0), (0, 0.05), scaling="relevance")
    )
    embedding: Covariance = field(default=Covariance("gaussian", (0.7, 10.0), (0, 0.05), 0.75))
    # Features. A wider map has no trackers, and costs each arm less through a dictionary.
    widest: int = 160
    # Rows of a dictionary: the first over √arms, within the other two. A round then costs about
    # the same with any number of arms. An embedding has a single block, which gets twice as many.
    rows: tuple[int, int, int] = (640, 32, 384)
    no_context_share: float = 0.4  # of the prior weight
    tracker_share: float = 0.7  # of a map's
    logit_variance: float = 0.1  # in units of the noise's, for agents that are not logistic
    level_variance: float = 6.0  # of a tracker's first level
    # The variance that a level gains with each reward, in logits, and the prior weight of that.
    level_speeds: tuple[tuple[float, float], ...] = (
        (0, 1),
        (3e-5, 0.35),
        (2.5e-4, 0.025),
        (0.02, 0.002),
    )


class Model(NamedTuple):
    """The agents of one kind on one map."""

    map: str
    kind: str


class Plan(NamedTuple):
    """One block. Its models have one width."""

    models: list[Model]
    width: int
    budget: int = 0


class Agents(nn.Module):
    """All agents, block by block and there model by model. Those with no context are first."""

    def __init__(self, problem: Problem, budget: int | None) -> None:
        super().__init__()
        if NO_CONTEXT in problem.layout.names:
            raise ValueError(f"{NO_CONTEXT!r} is the name of stacking's own agent: rename the map")
        self.kinds = kinds = problem.recipe.resolve("stacking agents", Kinds())
        self.plans = _plans(problem, kinds, budget)
        size = sum(_numbers(kinds, plan) for plan in self.plans[1:]) * problem.dtype.itemsize
        size *= problem.runs * (problem.arms if problem.per_arm else 1)
        require_memory(f"{problem.runs:,} runs of {problem.layout.models:,} maps", size)
        places = {name: at for at, name in enumerate((*problem.layout.names, NO_CONTEXT))}
        blocks = [_block(problem, kinds, plan, places) for plan in self.plans]
        self.blocks: Sequence[Processes | Trackers] = nn.ModuleList(blocks)  # type: ignore[assignment]
        self.names: list[tuple[str, str, int]] = []
        self.parts: list[slice] = []  # each block's place among the agents
        # Each model's key in a file, its block, its place there, and its place among the agents.
        self.models: list[tuple[str, Processes | Trackers, int, slice]] = []
        for plan, block in zip(self.plans, blocks, strict=True):
            start = len(self.names)
            for at, (name, kind) in enumerate(plan.models):
                count = COUNT if isinstance(block, Trackers) else len(block.covariances[at].priors)
                part = slice(len(self.names), len(self.names) + count)
                self.models.append((f"agent/{name}/{kind}/", block, at, part))
                self.names += [(name, kind, agent) for agent in range(count)]
            self.parts.append(slice(start, len(self.names)))
        self.tracks = [kind == TRACKERS for _, kind, _ in self.names]
        self.owners = [places[name] for name, *_ in self.names]
        self.priors = self._priors(problem.layout.models)

    def each_block(self) -> Iterator[tuple[Processes | Trackers, slice]]:
        return zip(self.blocks, self.parts, strict=True)

    @property
    def rescaled(self) -> list[tuple[Processes, slice]]:
        """The blocks that fit the scales of their features."""
        processes = [(b, part) for b, part in self.each_block() if isinstance(b, Processes)]
        return [(b, part) for b, part in processes if b.family.scaling != "none"]

    def predict(self, columns: Tensor, idle: Tensor, youth: Tensor) -> Tensor:
        """Each agent's score without its level, the variance of the arm's own part, and that of
        the common part, `[3, runs, arms, agents]`.

        If `idle` and `youth` are only `[runs, 1]`, the columns are of any number of items that
        were all taught as arm 0.
        """
        runs, arms = idle.shape
        found = columns.new_zeros(3, runs, max(columns.shape[1], arms), len(self.names))
        for block, part in self.each_block():
            if isinstance(block, Processes):
                results = [each.unsqueeze(2) for each in block.predict(columns)]
            else:
                results = [each.transpose(1, 2) for each in block.predict(columns, idle, youth)]
            for row, values in zip(found[..., part], results, strict=False):
                wanted = values[:, :arms] if block.per_arm else values
                row.unflatten(-1, values.shape[2:]).copy_(wanted)
        return found

    def forecast(
        self, played: Tensor, arm: Tensor, targets: Tensor, noise: Tensor, ages: Tensor
    ) -> tuple[Tensor, list[tuple[Learn, slice]]]:
        """The played arm's scores without the levels and their variances, `[2, runs, agents]`.

        Processes learn their `targets` at once. Trackers need `surprise`, so each block of them
        gives a function that learns. `ages` holds the arm's `idle` and `youth`, `[2, runs]`.
        """
        means, variances, lessons = [], [], []
        for block, part in self.each_block():
            if isinstance(block, Processes):
                mean, variance = block.learn(played, arm, targets[:, part], noise[:, part])
            else:
                mean, variance, learn = block.forecast(played, arm, *ages)
                lessons.append((learn, part))
            means.append(mean)
            variances.append(variance)
        return torch.cat(means + variances, 1).unflatten(1, (2, -1)).transpose(0, 1), lessons

    def take_over(self, other: Self, arms: Reindex, no_context: bool = True) -> None:
        """Copy the state of each agent that `other` has too."""
        for plan, block in list(zip(self.plans, self.blocks, strict=True))[not no_context :]:
            for source_plan, source in zip(other.plans, other.blocks, strict=True):
                if (models := Reindex.between(source_plan.models, plan.models)).source:
                    block.take_over(source, models, arms)  # type: ignore[arg-type]

    def _priors(self, maps: int) -> list[float]:
        """Maps share the weight equally, and so do the processes on a map."""
        kinds, counts = self.kinds, Counter(zip(self.owners, self.tracks, strict=True))
        shares = [row[-1] for row in kinds.trackers.rows]
        total, found = sum(shares), []
        for (name, _, at), owner, tracks in zip(self.names, self.owners, self.tracks, strict=True):
            whole = (1 - kinds.no_context_share) / maps
            if name == NO_CONTEXT:
                whole = kinds.no_context_share
            elif counts[owner, True]:
                whole *= kinds.tracker_share if tracks else 1 - kinds.tracker_share
            found.append(whole * (shares[at] / total if tracks else 1 / counts[owner, False]))
        return found


def _plans(problem: Problem, kinds: Kinds, budget: int | None) -> list[Plan]:
    """Dictionaries share a block with those next to them that are alike, and the rest by width."""
    layout, dictionaries = problem.layout, []
    by_width: dict[tuple[str, int], list[Model]] = defaultdict(list)
    groups, (usual, fewest, most) = problem.arms if problem.per_arm else 1, kinds.rows
    for at, (name, width) in enumerate(zip(layout.names, layout.widths.tolist(), strict=True)):
        kernel = layout.kernels.get(name)
        rows = round(usual * (2 if kernel == "embedding" else 1) / groups**0.5)
        rows = budget or min(max(rows, fewest), most)
        for kind in KINDS_BY_KERNEL[kernel]:
            if kind != RIDGE or (problem.per_arm and width > kinds.widest):
                room = min(rows, width + 1) if kind == RIDGE else rows
                # Ridge stands alone: on a map that has grown wide, it keeps its first form.
                family = name if kind == RIDGE else getattr(kinds, kind).family()
                dictionaries.append((Model(name, kind), (width, room, family)))
            else:
                by_width[kind, width].append(Model(name, kind))
        is_described = problem.prior_mean is not None and bool(problem.prior_mean[at].any())
        # A known noise and a bound on θ state a linear model that stands still.
        is_stated = problem.noise is not None and problem.norm_bound is not None
        if width <= kinds.widest and not (is_described or is_stated):
            by_width[TRACKERS, width].append(Model(name, TRACKERS))
    plans = [Plan([Model(NO_CONTEXT, TRACKERS)], 0)]
    for (width, room, _), alike in groupby(dictionaries, lambda entry: entry[1]):
        plans.append(Plan([model for model, _ in alike], width, room))
    return plans + [Plan(models, width) for (_, width), models in by_width.items()]


def _block(
    problem: Problem, kinds: Kinds, plan: Plan, places: dict[str, int]
) -> Processes | Trackers:
    (models, width, budget), runs, dtype = plan, problem.runs, problem.dtype
    is_blind, binary = models[0].map == NO_CONTEXT, problem.reward == "binary"
    arms = problem.arms if problem.per_arm or is_blind else None
    maps = [0] if is_blind else [places[model.map] for model in models]
    columns = problem.layout.index[maps, :width]
    if models[0].kind == TRACKERS:
        unit = 1.0 if binary else kinds.logit_variance
        return Trackers(kinds.trackers, columns, runs, arms, unit, dtype)
    offsets = None if problem.prior_mean is None else problem.prior_mean[maps, :, :width]
    offsets = offsets if offsets is not None and offsets.any() else None
    covariances = [getattr(kinds, model.kind) for model in models]
    if not budget and problem.noise and problem.norm_bound:
        prior = (problem.norm_bound / problem.noise) ** 2 / width  # E‖θ‖² is the bound's square
        covariances = [replace(each, priors=(prior,), floors=(0,)) for each in covariances]
    return Processes(covariances, columns, runs, arms, budget, dtype, offsets)


def _numbers(kinds: Kinds, plan: Plan) -> int:
    """How many a block keeps for each run and group."""
    (models, width, budget), size = plan, plan.budget or plan.width + 1
    if models[0].kind == TRACKERS:
        return len(models) * COUNT * 3 * size
    agents = sum(len(getattr(kinds, model.kind).priors) for model in models)
    return agents * size * (size + 1) + len(models) * budget * (size + width)

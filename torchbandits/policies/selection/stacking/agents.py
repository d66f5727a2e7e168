"""The agents of a stack: which stand on each map, and the blocks that hold them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from torchbandits.devices import require_memory
from torchbandits.estimators.processes import Covariance, Processes
from torchbandits.estimators.trackers import COUNT, Trackers, Tracking, surprise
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


class Plan(NamedTuple):
    """One block: agents of one kind, on maps of one width."""

    kind: str
    maps: tuple[str, ...]
    budget: int = 0


class Agents(nn.Module):
    """All agents, block by block and within a block map by map. Those with no context are first."""

    def __init__(self, problem: Problem, budget: int | None) -> None:
        super().__init__()
        if NO_CONTEXT in problem.layout.names:
            raise ValueError(f"{NO_CONTEXT!r} is the name of stacking's own agent: rename the map")
        self.kinds = problem.recipe.resolve("stacking agents", Kinds())
        self.plans = _plans(problem, self.kinds, budget)
        blocks = _blocks(problem, self.kinds, self.plans)
        self.blocks: Sequence[Processes | Trackers] = nn.ModuleList(blocks)  # type: ignore[assignment]
        self.names: list[tuple[str, str, int]] = []
        self.parts: list[slice] = []  # each block's place among the agents
        for plan, block in zip(self.plans, blocks, strict=True):
            first, count = len(self.names), COUNT if plan.kind == TRACKERS else len(block.priors)
            self.names += [(name, plan.kind, at) for name in plan.maps for at in range(count)]
            self.parts.append(slice(first, len(self.names)))
        self.tracks = [kind == TRACKERS for _, kind, _ in self.names]
        places = {name: at for at, name in enumerate((*problem.layout.names, NO_CONTEXT))}
        self.owners = [places[name] for name, *_ in self.names]
        self.priors = self._priors(problem.layout.models)

    def each_block(self) -> Iterator[tuple[Processes | Trackers, slice]]:
        return zip(self.blocks, self.parts, strict=True)

    def each_map(self) -> Iterator[tuple[str, Processes | Trackers, int, slice]]:
        """A key for each kind on each map, its block, its place there, and its place among all."""
        for plan, (block, part) in zip(self.plans, self.each_block(), strict=True):
            count = (part.stop - part.start) // len(plan.maps)
            for model, name in enumerate(plan.maps):
                first = part.start + model * count
                yield f"agent/{name}/{plan.kind}/", block, model, slice(first, first + count)

    @property
    def rescaled(self) -> list[tuple[Processes, slice]]:
        """The blocks that fit the scales of their features."""
        processes = [(b, part) for b, part in self.each_block() if isinstance(b, Processes)]
        return [(b, part) for b, part in processes if b.covariance.scaling != "none"]

    def predict(
        self, columns: Tensor, idle: Tensor, youth: Tensor, shares: Tensor | None = None
    ) -> Tensor:
        """Each agent's score without its level, the variance of the arm's own part, and that of
        the common part, `[3, runs, arms, agents]`.

        With `shares`, the columns are of any number of items that were all taught as arm 0, and
        blocks of no share are passed over.
        """
        found = idle.new_zeros(3, len(idle), max(columns.shape[1], idle.shape[1]), len(self.names))
        for block, part in self.each_block():
            if shares is not None and not shares[:, part].any():
                continue
            if isinstance(block, Processes):
                results: Sequence[Tensor] = block.predict(columns)
            else:
                is_blind = block is self.blocks[0]
                results = block.predict(columns[:, :1] if is_blind else columns, idle, youth)
            for row, values in enumerate(results):
                values = values[:, :, :1] if shares is not None and block.per_arm else values
                found[row, :, :, part] = values.transpose(1, 2).flatten(2)
        return found

    def learn(
        self, played: Tensor, arm: Tensor, target: Tensor, of_agents: Tensor, of_arm: Tensor
    ) -> Tensor:
        """`trackers.surprise` for every agent, `[4, runs, agents]`.

        `of_agents` holds their levels, level variances and noise, `[3, runs, agents]`.
        `of_arm` holds how long the arm was idle and its youth, `[2, runs]`.
        """
        found = []
        for block, part in self.each_block():
            own = of_agents[:, :, part].unflatten(-1, (len(block.columns), -1))
            if isinstance(block, Processes):
                means, variances = block.learn(played, arm, target[:, None, None] - own[0], own[2])
                each = surprise(
                    own[0] + means, variances - 1 + own[1], target[:, None, None], False
                )
            else:
                each = block.learn(played, arm, target, own, *of_arm)
            found.append(torch.stack(each).flatten(2))
        return torch.cat(found, -1)

    def take_over(self, other: Self, arms: Reindex, no_context: bool = True) -> None:
        """Copy the state of each agent that `other` has too."""
        for plan, block in list(zip(self.plans, self.blocks, strict=True))[not no_context :]:
            for source_plan, source in zip(other.plans, other.blocks, strict=True):
                if source_plan.kind == plan.kind:
                    maps = Reindex.between(source_plan.maps, plan.maps)
                    if maps.source:
                        block.take_over(source, maps, arms)  # type: ignore[arg-type]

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
    """A map with dictionaries has blocks of its own."""
    layout, plans = problem.layout, [Plan(TRACKERS, (NO_CONTEXT,))]
    grouped: dict[tuple[str, int], list[str]] = defaultdict(list)
    groups, (usual, fewest, most) = problem.arms if problem.per_arm else 1, kinds.rows
    for model, (name, width) in enumerate(zip(layout.names, layout.widths.tolist(), strict=True)):
        kernel = layout.kernels.get(name)
        rows = round(usual * (2 if kernel == "embedding" else 1) / groups**0.5)
        rows = budget or min(max(rows, fewest), most)
        for kind in KINDS_BY_KERNEL[kernel]:
            if kind != RIDGE:
                plans.append(Plan(kind, (name,), rows))
            elif problem.per_arm and width > kinds.widest:
                plans.append(Plan(kind, (name,), min(rows, width + 1)))
            else:
                grouped[kind, width].append(name)
        is_described = problem.prior_mean is not None and bool(problem.prior_mean[model].any())
        if width <= kinds.widest and not (is_described or _is_stated(problem)):
            grouped[TRACKERS, width].append(name)
    return plans + [Plan(kind, tuple(maps)) for (kind, _), maps in grouped.items()]


def _is_stated(problem: Problem) -> bool:
    """A known noise and a bound on θ state a linear model that stands still."""
    return problem.noise is not None and problem.norm_bound is not None


def _blocks(problem: Problem, kinds: Kinds, plans: list[Plan]) -> list[Processes | Trackers]:
    layout, runs, dtype = problem.layout, problem.runs, problem.dtype
    places, widths = {name: at for at, name in enumerate(layout.names)}, layout.widths.tolist()
    arms, binary = problem.arms if problem.per_arm else None, problem.reward == "binary"
    numbers = sum(_numbers(kinds, plan, widths[places[plan.maps[0]]]) for plan in plans[1:])
    size = numbers * (arms or 1) * runs * dtype.itemsize
    require_memory(f"{runs:,} runs of {layout.models:,} maps", size)
    link = binary, 1.0 if binary else kinds.logit_variance, dtype
    blocks: list[Processes | Trackers] = [
        Trackers(kinds.trackers, layout.index[:1, :0], runs, problem.arms, *link)
    ]
    for kind, maps, budget in plans[1:]:
        models = [places[name] for name in maps]
        width, prior_mean = widths[models[0]], problem.prior_mean
        columns = layout.index[models, :width]
        if kind == TRACKERS:
            blocks.append(Trackers(kinds.trackers, columns, runs, arms, *link))
            continue
        offsets = None if prior_mean is None else prior_mean[models, :, :width]
        offsets = offsets if offsets is not None and offsets.any() else None
        covariance = getattr(kinds, kind)
        if kind == RIDGE and not budget and problem.noise and problem.norm_bound:
            prior = (problem.norm_bound / problem.noise) ** 2 / width  # E‖θ‖² is the bound's square
            covariance = replace(covariance, priors=(prior,), floors=(0,))
        blocks.append(Processes(covariance, columns, runs, arms, budget, dtype, offsets))
    return blocks


def _numbers(kinds: Kinds, plan: Plan, width: int) -> int:
    """How many a block keeps for each run and group."""
    if plan.kind == TRACKERS:
        return len(plan.maps) * COUNT * 3 * (width + 1)
    size, priors = plan.budget or width + 1, len(getattr(kinds, plan.kind).priors)
    return len(plan.maps) * (priors * size * (size + 1) + plan.budget * (size + width))

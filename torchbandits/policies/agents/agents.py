"""All the agents of a policy, in blocks of equal kind and width."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import iadd
from typing import Any

import torch
from torch import Tensor, nn

from torchbandits.editions import FIRST_EDITION
from torchbandits.estimators import Forecast, OnlineEstimator
from torchbandits.memory import require_memory
from torchbandits.policies.agents import fused
from torchbandits.policies.agents.block import AgentKind, Block, Statistic, bytes_needed
from torchbandits.policies.agents.mixture import RunningMixture
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import Exploration
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change, Reindex
from torchbandits.state import Composite


class Agents(Composite):
    """Agents along `[runs, agents]`: for each of `kinds` in turn, one on each of its maps.

    `names` holds each agent's kind, by position, and the name of its map. A map that no kind
    covers gets one agent, with `estimator` and `exploration`.
    """

    maps: Tensor  # each agent's map, `[agents]`

    def __init__(
        self,
        problem: Problem,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        kinds: Sequence[AgentKind] | None = None,
    ) -> None:
        super().__init__()
        layout = problem.layout
        kinds = [
            AgentKind(kind.estimator or estimator, kind.exploration or exploration, kind.maps)
            for kind in _checked(() if kinds is None else kinds)
        ]
        pairs = [(k, model) for k, kind in enumerate(kinds) for model in _maps_of(kind, layout)]
        covered = {model for _, model in pairs}
        pairs += [(len(kinds), model) for model in range(layout.models) if model not in covered]
        kinds.append(AgentKind(estimator, exploration))
        maps = [model for _, model in pairs]
        self.problem, self.shape = problem, (problem.runs, len(pairs))
        self.names = [(kind, layout.names[model]) for kind, model in pairs]
        self.one_on_each_map = maps == list(range(layout.models))
        self.register_buffer("maps", torch.tensor(maps, device="cpu"), persistent=False)
        self.blocks: Sequence[Block] = nn.ModuleList(_blocks(problem, kinds, pairs))  # type: ignore[assignment]
        self.random = Randomness(problem.seed, "exploration")
        self._laid_out: fused.LaidOutOffer | None = None

    @property
    def estimator(self) -> OnlineEstimator:
        """The estimators of all agents, where they form one block."""
        if len(self.blocks) > 1:
            raise ValueError("these agents differ in kind or width: see each of `blocks`")
        return self.blocks[0].estimator

    def by_map(self, weights: Tensor) -> Tensor:
        """Sum over the agents of each map: `[runs, agents]` -> `[runs, models]`."""
        if self.one_on_each_map:
            return weights
        total = weights.new_zeros(len(weights), self.problem.layout.models)
        return total.index_add_(1, self.maps, weights)

    def locate(self, agent: int) -> tuple[Block, int]:
        """The block of an agent, and its position there."""
        block = next(block for block in self.blocks if agent in block.members)
        return block, block.members.index(agent)

    def all_plays(self, offer: Offer) -> Iterator[tuple[slice, slice | list[int], Tensor]]:
        """For each tile: its runs, its agents, and their distributions, `[runs, agents, arms]`."""
        for block in self.blocks:
            for runs, models in block.tiles():
                plays = block.plays(block.view(offer), (runs, models), self.random)
                yield runs, block.places_of(models), plays

    def scores(self, offer: Offer) -> Tensor:
        """By each agent's rule, `[runs, agents, arms]`. Its draws are put back, to come again."""
        state = self.random.get_extra_state()
        scores = offer.columns.new_empty(*self.shape, offer.columns.shape[1])
        for block in self.blocks:
            for runs, models in block.tiles():
                x = block.features(block.view(offer), (runs, models))
                draws = block.exploration(block.estimator, x, (runs, models), self.random)
                scores[runs, block.places_of(models)] = draws[..., 0, :]
        self.random.set_extra_state(state)
        return scores

    def mix(self, offer: Offer, weights: Tensor) -> Tensor:
        """Σ_j weights_j·p_j, `[runs, arms]`, where p_j is the distribution of agent j."""
        if self._fuses(offer, weights):
            laid_out = self.lay_out(offer)
            shares = weights.numpy()
            parts = [fused.weighted_plays(b, laid_out, shares[:, b.places]) for b in self.blocks]
            return torch.from_numpy(reduce(iadd, parts))
        first = self.blocks[0]
        if self.shape[1] == 1 and first.fits_one_tile:  # its weight can only be 1
            return first.plays(first.view(offer), (), self.random).squeeze(1)
        return self.average(lambda block, *at: block.plays(*at, self.random), offer, weights)

    def mix_by_gains(
        self, offer: Offer, gains: Tensor, rate: float, estimates: Tensor | None
    ) -> Tensor:
        """`mix` with the weights softmax(rate·gains). `gains` is `[runs, agents]`, in float64.

        First each agent's gain grows, in place, by the mean of `estimates`, `[runs, arms]`, under
        its distribution.
        """
        if self._fuses(offer, gains):
            return fused.softmax_plays(self.blocks, self.lay_out(offer), gains, rate, estimates)
        mixture = RunningMixture(offer.columns.new_zeros(len(gains), self.problem.arms))
        for runs, agents, plays in self.all_plays(offer):
            if estimates is not None:
                gains[runs, agents] += (estimates[runs, None] @ plays.mT).squeeze(1)
            mixture.add(runs, rate * gains[runs, agents], plays)
        return mixture.value

    def average(self, statistic: Statistic, offer: Offer, weights: Tensor) -> Tensor:
        """Σ_j weights_j·statistic_j, `[runs, size]`. On a CPU, agents of weight 0 do no work."""
        total = None
        for block in self.blocks:
            shares = weights[:, block.places]
            for where in block.holding(shares):
                values, share = statistic(block, block.view(offer), where), shares[where]
                if total is None:
                    total = values.new_zeros(len(weights), values.shape[-1])
                if isinstance(where[0], slice):
                    total[where[0]] += (share.unsqueeze(-2) @ values).squeeze(-2)
                else:
                    total.index_add_(0, where[0], values.mul_(share.unsqueeze(-1)))
        assert total is not None
        return total

    def learn(
        self, offer: Offer, arm: Tensor, reward: Tensor, active: Tensor | None = None
    ) -> Forecast:
        """Teach every agent, or those `active`. Returns their forecasts, `[runs, agents]`."""
        forecasts = [
            block.learn(
                block.view(offer), arm, reward, None if active is None else active[:, block.places]
            )
            for block in self.blocks
        ]
        return Forecast(*map(self._in_order, zip(*forecasts, strict=True)))

    def compile_rounds(self) -> None:
        for block in self.blocks:
            block.compile_rounds(scoring=self.shape[1] == 1)

    def inherit(self, old: "Agents", change: Change) -> None:
        self.random.set_extra_state(old.random.get_extra_state())
        self.take_over(old, change.arms)

    def take_over(self, other: "Agents", arms: Reindex) -> None:
        """Copy the state of each agent that `other` has too."""
        for block in self.blocks:
            for source in other.blocks:
                names = [other.names[agent] for agent in source.members]
                shared = Reindex.between(names, [self.names[agent] for agent in block.members])
                if shared.source:
                    block.estimator.take_over(source.estimator, shared, arms)

    def _fuses(self, offer: Offer, weights: Tensor) -> bool:
        return all(fused.fuses(block, offer, weights) for block in self.blocks)

    def lay_out(self, offer: Offer) -> fused.LaidOutOffer:
        if self._laid_out is None or self._laid_out.offer is not offer:
            dtype = self.blocks[0].estimator.theta.dtype
            self._laid_out = fused.LaidOutOffer(
                offer, self.shape[0], self.problem.layout.columns, dtype
            )
        return self._laid_out

    def _in_order(self, parts: Sequence[Tensor]) -> Tensor:
        """One `[runs, models]` from each block -> `[runs, agents]`."""
        if len(parts) == 1:
            return parts[0]
        joined = parts[0].new_empty(self.shape)
        for block, part in zip(self.blocks, parts, strict=True):
            joined[:, block.places] = part
        return joined

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Release 0.1 had a single block, and kept its estimator directly."""
        for key in [key for key in state_dict if key.startswith(f"{prefix}estimator.")]:
            state_dict[f"{prefix}blocks.0.{key.removeprefix(prefix)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _checked(kinds: Any) -> Sequence[AgentKind]:
    if not (isinstance(kinds, list | tuple) and all(isinstance(k, AgentKind) for k in kinds)):
        raise ValueError(f"agents must be a list of AgentKind, not {kinds!r:.60}")
    return kinds


def _maps_of(kind: AgentKind, layout: Layout) -> list[int]:
    """A name that is no map's is passed over, since maps come and go in a running bandit."""
    wanted = {kind.maps} if isinstance(kind.maps, str) else kind.maps
    return [model for model, name in enumerate(layout.names) if wanted is None or name in wanted]


def _blocks(
    problem: Problem, kinds: Sequence[AgentKind], pairs: Sequence[tuple[int, int]]
) -> list[Block]:
    """`pairs` holds each agent's kind and map. The first edition pads all to the widest map."""
    layout, members = problem.layout, defaultdict(list)
    padded = problem.edition == FIRST_EDITION
    widths = [layout.width] * layout.models if padded else layout.widths.tolist()
    for agent, (kind, model) in enumerate(pairs):
        members[kind, widths[model]].append(agent)
    problems = {
        key: _restricted(problem, [pairs[agent][1] for agent in agents], key[1])
        for key, agents in members.items()
    }
    subject = f"{problem.runs:,} runs of {layout.models:,} maps"
    require_memory(subject, sum(map(bytes_needed, problems.values())))
    return [Block(problems[key], kinds[key[0]], agents) for key, agents in members.items()]


def _restricted(problem: Problem, models: list[int], width: int) -> Problem:
    layout, prior_mean = problem.layout, problem.prior_mean
    names = tuple(layout.names[model] for model in models)
    return replace(
        problem,
        layout=Layout(names, layout.index[models, :width], layout.columns),
        prior_mean=None if prior_mean is None else prior_mean[models, :, :width],
    )

"""Agents, and the policies that follow them.

An agent is a feature map, an estimator with its prior, and an exploration rule.
"""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import iadd
from typing import Any, ClassVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torchbandits import kernels
from torchbandits.devices import Compiled, require_memory
from torchbandits.estimators import Forecast, OnlineEstimator
from torchbandits.policies.base import Answer, OneRun, Policy, share_best
from torchbandits.policies.blocks import AgentKind, Block, Statistic, bytes_needed
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import UCB, Exploration, Greedy
from torchbandits.problem import LastOffer, Layout, Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change, Reindex
from torchbandits.state import Composite, Tensors, prefixed, restore, stored, under

MOST_SEARCHED = 16  # agents; a search of continuous actions costs the square of their number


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
        self._laid_out = LastOffer[tuple[ndarray, ndarray]]()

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

    def all_plays(self, offer: Offer) -> Iterator[tuple[slice, slice | Tensor, Tensor]]:
        """For each tile: its runs, its agents, and their distributions, `[runs, agents, arms]`."""
        for block in self.blocks:
            for runs, models in block.tiles():
                plays = block.plays(block.view(offer), (runs, models), self.random)
                yield runs, block.places(models), plays

    def scores(self, offer: Offer) -> Tensor:
        """By each agent's rule, `[runs, agents, arms]`. Its draws are put back, to come again."""
        state = self.random.get_extra_state()
        scores = offer.columns.new_empty(*self.shape, offer.columns.shape[1])
        for block in self.blocks:
            for runs, models in block.tiles():
                x = block.features(block.view(offer), (runs, models))
                draws = block.exploration(block.estimator, x, (runs, models), self.random)
                scores[runs, block.places(models)] = draws[..., 0, :]
        self.random.set_extra_state(state)
        return scores

    def mix(self, offer: Offer, weights: Tensor) -> Tensor:
        """Σ_j weights_j·p_j, `[runs, arms]`, where p_j is the distribution of agent j."""
        if self._fuses(offer, weights):
            parts = (block.mix_fused(self.laid_out(offer), weights)[0] for block in self.blocks)
            return reduce(iadd, parts)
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
        fuses = self._fuses(offer, gains)
        if fuses and len(self.blocks) == 1:
            return self.blocks[0].mix_fused(self.laid_out(offer), gains, rate, estimates)[0]
        mixture = RunningMixture(offer.columns.new_zeros(len(gains), self.problem.arms))
        if fuses:
            for block in self.blocks:
                plays, log_mass = block.mix_fused(self.laid_out(offer), gains, rate, estimates)
                mixture.add(slice(None), torch.from_numpy(log_mass), plays.unsqueeze(1))
            return mixture.value
        for runs, agents, plays in self.all_plays(offer):
            if estimates is not None:
                gains[runs, agents] += (estimates[runs, None] @ plays.mT).squeeze(1)
            mixture.add(runs, rate * gains[runs, agents], plays)
        return mixture.value

    def average(self, statistic: Statistic, offer: Offer, weights: Tensor) -> Tensor:
        """Σ_j weights_j·statistic_j, `[runs, size]`. On a CPU, agents of weight 0 do no work."""
        total = None
        for block in self.blocks:
            shares = weights[:, block.places()]
            for where in block.holding(shares):
                values, share = statistic(block, block.view(offer), where), shares[where]
                if total is None:
                    total = values.new_zeros(len(weights), values.shape[-1])
                if isinstance(where[0], slice):
                    total[where[0]].unsqueeze(-2).baddbmm_(share.unsqueeze(-2), values)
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
                block.view(offer),
                arm,
                reward,
                None if active is None else active[:, block.places()],
            )
            for block in self.blocks
        ]
        return Forecast(*map(self._in_order, zip(*forecasts, strict=True)))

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

    def stored(self) -> Tensors:
        tensors: Tensors = {}
        for key, part in self._parts().items():
            tensors |= prefixed(key, stored(part))
        return tensors

    def restore(self, tensors: Tensors) -> None:
        parts = self._parts()
        if unknown := [key for key in tensors if not key.startswith(tuple(parts))]:
            raise ValueError(f"no agent here has the kind and the width of {unknown[0]}")
        for key, part in parts.items():
            restore(part, under(key, tensors))

    def laid_out(self, offer: Offer) -> tuple[ndarray, ndarray]:
        """The offer as `kernels.mixture` takes it."""
        return self._laid_out.derived(offer, self._lay_out)

    def _parts(self) -> dict[str, nn.Module]:
        """A block is keyed by its width, and by which of the kinds of that width it is."""
        parts: dict[str, nn.Module] = {"random/": self.random}
        seen = Counter[int]()
        for block in self.blocks:
            width = block.problem.layout.width
            parts[f"width_{width}/{seen[width]}/"] = block
            seen[width] += 1
        return parts

    def _fuses(self, offer: Offer, weights: Tensor) -> bool:
        return all(block.fuses(offer, weights) for block in self.blocks)

    def _lay_out(self, offer: Offer) -> tuple[ndarray, ndarray]:
        (offers, arms, given), runs = offer.columns.shape, self.shape[0]
        mask = np.ones((1, arms), bool) if offer.available is None else offer.available.numpy()
        masks_fit, columns = mask.shape in ((1, arms), (runs, arms)), self.problem.layout.columns
        if offers not in (1, runs) or given != columns or not masks_fit:
            raise ValueError(
                f"an offer of shape {list(offer.columns.shape)} with a mask of {list(mask.shape)} "
                f"does not fit {runs} runs of {columns} columns"
            )
        lanes, dtype = kernels.lanes.LANES, self.blocks[0].estimator.theta.dtype
        padded = nn.functional.pad(offer.columns.to(dtype), (0, 0, 0, -arms % lanes))
        by_group = padded.unflatten(1, (-1, lanes)).mT.contiguous()
        return by_group.numpy(), np.ascontiguousarray(mask, bool)

    def _in_order(self, parts: Sequence[Tensor]) -> Tensor:
        """One `[runs, models]` from each block -> `[runs, agents]`."""
        if len(parts) == 1:
            return parts[0]
        joined = parts[0].new_empty(self.shape)
        for block, part in zip(self.blocks, parts, strict=True):
            joined[:, block.places()] = part
        return joined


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
    """`pairs` holds each agent's kind and map."""
    layout, members = problem.layout, defaultdict(list)
    widths = layout.widths.tolist()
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


class RunningMixture:
    """Σ_j softmax(logits)_j·p_j for each run, without holding all the p_j at once."""

    def __init__(self, zeros: Tensor) -> None:
        """`zeros` is `[runs, arms]`."""
        self.value = zeros
        self.log_mass = zeros.new_full((len(zeros), 1), -torch.inf, dtype=torch.float64)

    def add(self, runs: slice, logits: Tensor, distributions: Tensor) -> None:
        """`logits` is `[runs, models]`, and `distributions` is `[runs, models, arms]`."""
        logits = torch.cat([self.log_mass[runs], logits], -1)
        shares = logits.softmax(-1).to(distributions.dtype)
        fresh = (shares[:, None, 1:] @ distributions).squeeze(1)
        self.value[runs] = fresh.addcmul_(self.value[runs], shares[:, :1])
        self.log_mass[runs] = logits.logsumexp(-1, keepdim=True)


class AgentPolicy(Policy):
    """Plays the mixture of its agents' distributions under `following`."""

    agents: Agents
    # Whether a round reads nothing on the host, so that it can be compiled. It is not inherited.
    tensors_only: ClassVar[bool] = False

    @abstractmethod
    def following(self) -> Tensor:
        """The chance of following each agent, `[runs, agents]`."""

    def view(self, offer: Offer) -> Offer:
        """The offer as the agents see it."""
        return offer

    def map_of(self, agent: int) -> str | None:
        return self.agents.names[agent][1]

    @property
    def mixes_plays(self) -> bool:
        """Whether `distribution` is the plain mixture. A subclass may have replaced it."""
        return type(self).distribution is AgentPolicy.distribution

    def distribution(self, offer: Offer) -> Tensor:
        return self.agents.mix(self.view(offer), self.following())

    def preferences(self, offer: Offer) -> Tensor:
        """Those of the agents that may be followed, the likeliest first."""
        weights, order = self.following().sort(dim=-1, descending=True, stable=True)
        order = order[:, : min(int(weights.any(0).sum()), MOST_SEARCHED)]
        return self.agents.scores(self.view(offer)).take_along_dim(order.unsqueeze(-1), 1)

    def answer(self, offer: Offer) -> Answer:
        """Spreads are most of a wide agent's work, so the leader's serve its choice too."""
        chances = None if self.mixes_plays else self.distribution(offer)
        weights = self.following()
        leaders = weights.argmax(-1).tolist()
        described = [self._describe(self.view(offer), *each) for each in enumerate(leaders)]
        estimates, optimism = zip(*described, strict=True)
        if chances is None and all(scores is not None for scores in optimism):
            lead = weights.amax(-1, keepdim=True)
            chances = share_best(torch.cat(optimism), offer).mul_(lead)
            others = weights.scatter(-1, weights.argmax(-1, keepdim=True), 0)
            if others.any():
                chances += self.agents.mix(self.view(offer), others)
        elif chances is None:
            chances = self.distribution(offer)
        scores, lows, highs = self.in_reward_units(torch.cat(estimates, 1))
        maps = tuple(map(self.map_of, leaders))
        return Answer(chances, scores, lows, highs, self._is_certified(), maps)

    def compile_rounds(self) -> None:
        """The choice as one graph and the update as another, or else each estimator's step."""
        blocks = self.agents.blocks
        for block in blocks:
            block.estimator.compile_step()
        if not vars(type(self)).get("tensors_only"):
            return
        if all(type(block.exploration) in (UCB, Greedy) for block in blocks):  # they draw nothing
            self._choice = Compiled(self._choose_on_tensors)
            self.distribution = self._compiled_distribution  # type: ignore[method-assign]
        self._update = Compiled(self._update_on_tensors)
        self.update = self._compiled_update  # type: ignore[method-assign]

    def one_run(self) -> OneRun:
        return _LeadersScores(self) if type(self).answer is AgentPolicy.answer else OneRun(self)

    def _compiled_distribution(self, offer: Offer) -> Tensor:
        self.check_offer(offer)
        return self._choice(offer.columns, offer.available)

    def _choose_on_tensors(self, columns: Tensor, available: Tensor | None) -> Tensor:
        return type(self).distribution(self, Offer(columns, self.layout_index, available))

    def _compiled_update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        arm = self.checked_arm(offer, arm, reward)
        self.rounds += 1
        self._update(offer.columns, offer.available, arm, reward)
        for block in self.agents.blocks:
            block.estimator.count_steps()

    def _update_on_tensors(
        self, columns: Tensor, available: Tensor | None, arm: Tensor, reward: Tensor
    ) -> None:
        type(self).update(self, Offer(columns, self.layout_index, available), arm, reward)

    def _describe(self, offer: Offer, run: int, agent: int) -> tuple[Tensor, Tensor | None]:
        """An agent's scores and bounds, `[3, 1, arms]`, and its UCB scores if it has them."""
        block, model = self.agents.locate(agent)
        where = slice(run, run + 1), slice(model, model + 1)
        estimator, rule = block.estimator, block.exploration
        x = block.features(block.view(offer), where)
        mean, spread = estimator.belief.score(x, where)
        width = spread * estimator.radius(where)
        estimates = estimator.link(torch.cat([mean, mean - width, mean + width]))
        if type(rule) is not UCB:
            return estimates, None
        return estimates, rule.upper_bounds(estimator, mean, spread, where).squeeze(1)

    def _is_certified(self) -> bool:
        """The proof needs a true model and a true bound on θ. A map picked by data has neither."""
        trusted = self.problem.norm_bound is not None and self.agents.shape[1] == 1
        return trusted and self.agents.estimator.certified


class _LeadersScores(OneRun):
    """The leading agent scores a whole block in one call."""

    policy: AgentPolicy

    @torch.no_grad()
    def scores(self, columns: ndarray) -> ndarray:
        policy, index = self.policy, self.policy.layout_index
        if not len(columns):
            return np.empty((0, policy.problem.arms), columns.dtype)
        self.check(columns[0])
        block, model = policy.agents.locate(int(policy.following().argmax()))
        offer = policy.view(Offer(torch.from_numpy(columns).to(index.device), index))
        mean = block.estimator.belief.predict(offer.columns[..., block.index[model]], (0, model))
        return policy.in_reward_units(block.estimator.link(mean)).cpu().numpy()

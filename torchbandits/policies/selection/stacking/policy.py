"""The policy: all agents learn every reward, and their weighted predictions choose the arm."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchbandits import kernels
from torchbandits.checks import require_between, require_count
from torchbandits.devices import Compiled
from torchbandits.estimators.trackers import Trackers
from torchbandits.policies.base import Answer, OneRun, Policy, Round
from torchbandits.policies.selection.stacking import rule
from torchbandits.policies.selection.stacking.agents import NO_CONTEXT, Agents
from torchbandits.policies.selection.stacking.kernel_run import ALL_ARMS, KernelRun
from torchbandits.policies.selection.stacking.mixture import STANDING, Mixture
from torchbandits.policies.selection.stacking.rule import AGES, TINY, Tally, Tuning
from torchbandits.problem import Offer, Problem
from torchbandits.reindexing import Change, Reindex
from torchbandits.state import Stateful, Tensors, prefixed, under


@dataclass(frozen=True)
class Schedule:
    """The work that is done now and then, in counts of rewards."""

    recentre: tuple[int, ...] = (1, 8, 32)  # real rewards are learned again, about a new centre
    rescale: tuple[int, ...] = (8, 32, 128, 256, 512, 1024)  # kernels learn again, with new scales
    review: int = 16  # between fits of the trackers' priors, and samples of the means' sum


class Stacking(Policy):
    """Draws an arm by a weighted sum of all agents' predictions, and expects rewards to move.

    Each map has Gaussian processes of several priors, and trackers of several rates of drift.
    Trackers with no context are weighed after the maps. `Mixture` gives the weights, and
    `rule.probabilities` the draw, whose chances are exact and above 0 for every arm on offer.

    `optimism` scales every bonus. `budget` is the most rows that a kernel agent keeps for each
    arm; None takes fewer for more arms. It carries no regret theorem.
    """

    launches = 461  # operators that a round launches on a GPU, for `device=auto`
    is_compiled = False

    def __init__(self, problem: Problem, optimism: float = 1.0, budget: int | None = None) -> None:
        require_between("optimism", optimism, 0)
        if budget is not None:
            require_count("budget", budget)
        super().__init__(problem)
        self._names = *problem.layout.names, NO_CONTEXT
        self.recentres, self.units = self.units is not None, None  # the tally finds the units
        self.reward_dtype = torch.float64
        self.tuning = problem.recipe.resolve("stacking", Tuning()).for_problem(problem, optimism)
        self.schedule = problem.recipe.resolve("stacking schedule", Schedule())
        self.agents, self.tally = Agents(problem, budget), Tally(problem, self.tuning)
        self.mixture = Mixture(self.agents, self.tally)
        length = max(
            bool(self.agents.rescaled) * self.schedule.rescale[-1],
            self.recentres * self.schedule.recentre[-1],
        )
        self.first_rounds = FirstRounds(problem, length)

    @property
    def candidates(self) -> tuple[str, ...]:
        return self._names

    @cached_property
    def views(self) -> Any:
        """All state, as the kernels' first argument, or None where they cannot take it."""
        like = self.first_rounds.played
        return kernels.stack.view(self) if like.is_cpu and like.dtype in kernels.DTYPES else None

    def weights(self) -> Tensor:
        return self.mixture.by_owner(len(self._names)).to(self.first_rounds.played.dtype)

    def diagnostics(self) -> dict[str, Tensor]:
        noise = self.tally.noise.sqrt()
        return {"stacking/noise": noise, "stacking/no_context": self.weights()[:, -1]}

    def distribution(self, offer: Offer) -> Tensor:
        if self._fits_kernels(offer.columns, offer.available):
            return self._choose(offer)[0].to(offer.columns.dtype)
        return self._chances(offer.columns, offer.available)

    def answer(self, offer: Offer) -> Answer:
        chances, scores, lows, highs = self._choose(offer)
        leaders = self.mixture.by_owner(len(self._names)).argmax(-1).tolist()
        maps = tuple(self._names[at] for at in leaders)
        return Answer(chances.to(offer.columns.dtype), scores, lows, highs, False, maps)

    def preferences(self, offer: Offer) -> Tensor:
        """The upper bounds, without the terms that belong to an arm and not to its features."""
        if (width := offer.columns.shape[-1]) != self.offer_width:
            raise ValueError(f"the offer has {width} columns, not {self.offer_width}")
        means, _, variances, _ = self.item_sums(offer.columns)
        bounds = means + self.tuning.bonus * (variances + TINY).sqrt()
        return bounds.unsqueeze(1).to(offer.columns.dtype)

    def item_sums(self, columns: Tensor) -> Tensor:
        """`Mixture.weigh` for any number of items, all of which were taught as arm 0."""
        idle = self.tally.idle[:, :1].to(columns)
        return self.mixture.weigh(self.agents.predict(columns, idle, torch.zeros_like(idle)))

    def one_run(self) -> OneRun:
        return KernelRun(self)

    def compile_rounds(self) -> None:
        """The choice as one graph and learning as another. The `Schedule` stays outside them."""
        if not self.is_compiled:
            self.is_compiled = True
            self._chances = Compiled(self._chances)  # type: ignore[method-assign, assignment]
            self._step = Compiled(self._step)  # type: ignore[method-assign, assignment]

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self._teach(offer.columns, arm, reward.double(), self.rounds)
        self.learn_again()

    def learn_again(self) -> None:
        """At a few early rounds, learn all rewards again with what they have shown by now."""
        rounds, first, mixture = self.rounds, self.first_rounds, self.mixture
        if rounds > len(first.arms):
            return
        if self.recentres and rounds in self.schedule.recentre:
            self._recentre()
        for block, part in self.agents.rescaled if rounds in self.schedule.rescale else ():
            targets = first.targets[:rounds, :, None] - mixture.level[:, part]
            noise = mixture.noise[:, part].expand_as(targets)
            block.relearn(first.played[:rounds], first.arms[:rounds], targets, noise)
        if rounds == len(first.arms):
            first.close()
            self.drop_views()

    def train_newcomers(self, trainees: Self, rounds: Iterable[Round]) -> None:
        """They learn about this policy's centre, and from rewards that are cut as its own were."""
        if not trainees.rounds:
            trainees.recentres, tally = False, self.tally
            trainees.tally.centre.copy_(tally.centre)
            # No reward that was learned lies further out than all the errors together.
            trainees.tally.reach.copy_(tally.reach.minimum((tally.noise * tally.count).sqrt()))
        for past in rounds:
            trainees.update(*past)

    def renew_maps(self, trainees: Self, rounds: Iterable[Round]) -> None:
        self.train_newcomers(trainees, rounds)
        self._take_trainees(trainees, Reindex.unchanged(self.problem.arms))

    def inherit(self, old: Self, change: Change) -> None:
        self.rounds, agents = old.rounds, Reindex.between(old.agents.names, self.agents.names)
        self.tally.take_over(old.tally, change.arms)
        self.first_rounds.take_over(old.first_rounds, change)
        self.mixture.start_at_noise(self.tally)
        if change.trainees is not None:
            self._take_trainees(change.trainees, change.arms)
        self.agents.take_over(old.agents, change.arms)
        self.mixture.take_over(old.mixture, agents)
        if agents.changes:
            self.mixture.admit(agents.added)
        self.drop_views()

    def stored(self) -> Tensors:
        """An agent's state is under `agent/MAP/KIND/`."""
        found = {"rounds": torch.tensor(self.rounds, device="cpu")}
        found |= prefixed("tally/", self.tally.learned())
        found |= prefixed("first_rounds/", self.first_rounds.in_use(self.rounds))
        for key, block, model, part in self.agents.models:
            own = {name: values[..., part] for name, values in self.mixture.learned().items()}
            found |= prefixed(key, own | block.stored_map(model))
        return {
            key: part.clone(memory_format=torch.contiguous_format) for key, part in found.items()
        }

    def restore(self, tensors: Tensors) -> None:
        """The inverse of `stored`, on a fresh policy.

        A converted file may list its processes in order, as `process/0/`, and have no trackers on
        the maps. Those then start with no weight.
        """
        by_agent: dict[str, Tensors] = {}
        for key, tensor in tensors.items():
            agent, _, name = key.rpartition("/")
            by_agent.setdefault(agent + "/", {})[name] = tensor
        try:
            self.rounds = int(tensors["rounds"])
            for name, values in self.tally.learned().items():
                values.copy_(tensors[f"tally/{name}"].view_as(values))
            self.first_rounds.refill(under("first_rounds/", tensors))
            self.mixture.start_at_noise(self.tally)
            mixture, in_order = self.mixture, (f"process/{n}/" for n in itertools.count())
            for key, block, model, part in self.agents.models:
                if key not in by_agent and "process/0/" in by_agent:
                    if isinstance(block, Trackers):
                        for name in STANDING:
                            getattr(mixture, name)[:, part] = 0
                        continue
                    key = next(in_order)
                block.restore_map(model, by_agent[key])
                for name, values in mixture.learned().items():
                    values[..., part] = by_agent[key][name]
        except (KeyError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"the stored state does not fit this stacking policy: {error}"
            ) from error
        finally:
            self.drop_views()

    def _take_trainees(self, trainees: Self, arms: Reindex) -> None:
        """Their agents have seen the rewards that they would be judged by, so no weight moves."""
        self.agents.take_over(trainees.agents, arms, no_context=False)
        named = [None if name[0] == NO_CONTEXT else name for name in trainees.agents.names]
        agents = Reindex.between(named, self.agents.names)
        self.mixture.take_over(trainees.mixture, agents, *STANDING)
        self.drop_views()

    def _fits_kernels(self, *tensors: Tensor | None) -> bool:
        return not self.is_compiled and kernels.applies(*tensors) and self.views is not None

    def _choose(self, offer: Offer) -> Tensor:
        if not self._fits_kernels(offer.columns, offer.available):
            return rule.choose(self.tally, self._sums(offer.columns), offer.available)
        available = ALL_ARMS if offer.available is None else kernels.array(offer.available)
        out = np.empty((4, self.problem.runs, self.problem.arms))
        kernels.stack.decide(self.views, kernels.array(offer.columns), available, out)
        return torch.from_numpy(out)

    def _sums(self, columns: Tensor) -> Tensor:
        idle, youth = self.tally.by_arm[AGES].to(columns)
        return self.mixture.weigh(self.agents.predict(columns, idle, youth))

    def _chances(self, columns: Tensor, available: Tensor | None) -> Tensor:
        return rule.probabilities(self.tally, self._sums(columns), available).to(columns.dtype)

    def _step(self, played: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        return self.mixture.learn(self.agents, self.tally, played, arm, reward)

    def _teach(self, columns: Tensor, arm: Tensor, reward: Tensor, number: int) -> None:
        """Learn the reward of round `number`, counted from 1."""
        if self._fits_kernels(columns, arm, reward):
            given = (kernels.array(part)[None] for part in (columns, arm, reward))
            kernels.stack.teach(self.views, *given, number, self.schedule.review)
            return
        played = Offer(columns, self.layout_index).played(arm).contiguous()
        self.first_rounds.keep(number, played, arm, reward, self._step(played, arm, reward))
        if number % self.schedule.review == 0:
            for block, part in self.agents.each_block():
                if isinstance(block, Trackers) and block.width:
                    block.fit_priors(self.mixture.noise[:, part])
            if self.tally.samples_total:
                self.tally.record_total(self._sums(columns)[0].sum(-1), self.schedule.review)

    def _recentre(self) -> None:
        """Learn the first real rewards again, now that their level and their outliers show."""
        first, rounds = self.first_rounds, self.rounds
        if (first.arms[:rounds] < 0).any():  # an arm has been removed
            return
        self.tally.reset("youth")
        centre, reach = centre_and_reach(first.rewards[:rounds], self.tuning.clip)
        self.tally.centre.copy_(centre)
        self.tally.reach.copy_(reach)
        for part in self.mixture, *self.agents.blocks:
            part.reset()
        for at in range(rounds):
            self._teach(first.played[at, :, None], first.arms[at], first.rewards[at], at + 1)


def centre_and_reach(rewards: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The mean of `[rounds, runs]` and the largest distance from it, with one outlier cut."""
    median = rewards.median(0).values
    distances = (rewards - median).abs().sort(0).values
    usual = distances[max(len(rewards) - 2, 0)]
    reach = distances[-1].minimum(usual.where(usual > 0, torch.inf))
    return median + (rewards - median).clamp(-clip * reach, clip * reach).mean(0), reach


class FirstRounds(Stateful):
    """The first `length` rounds, which are kept so that they can be learned again."""

    precise = ("rewards", "targets")
    played: Tensor  # the played arm's columns, `[length, runs, columns]`
    arms: Tensor  # `[length, runs]`; -1 for one that has been removed
    rewards: Tensor
    targets: Tensor  # the rewards as the agents learned them

    def __init__(self, problem: Problem, length: int) -> None:
        super().__init__()
        self.layout = problem.layout
        zeros = torch.zeros(length, problem.runs, dtype=torch.float64, device="cpu")
        played = zeros.new_zeros(*zeros.shape, problem.layout.columns, dtype=problem.dtype)
        self.register_buffer("played", played)
        self.register_buffer("arms", zeros.long())
        self.register_buffer("rewards", zeros)
        self.register_buffer("targets", zeros.clone())

    def keep(self, number: int, *parts: Tensor) -> None:
        if number <= len(self.arms):
            for kept, part in zip(self.buffers(), parts, strict=True):
                kept[number - 1] = part

    def close(self) -> None:
        for name, kept in list(self.named_buffers()):
            setattr(self, name, kept[:0].clone())

    def in_use(self, rounds: int) -> Tensors:
        """Nothing, once it is closed."""
        return {name: kept[:rounds] for name, kept in self.named_buffers() if len(kept)}

    def refill(self, tensors: Tensors) -> None:
        if not tensors:
            self.close()
        for name, part in tensors.items():
            getattr(self, name)[: len(part)] = part

    def take_over(self, old: Self, change: Change) -> None:
        """A new map's past features are unknown, so it closes the record."""
        if change.maps.added or len(old.arms) != len(self.arms):
            self.close()
            return
        maps = Reindex.between(old.layout.names, self.layout.names)
        width = min(old.layout.width, self.layout.width)
        source, target = (
            old.layout.index[maps.source, :width],
            self.layout.index[maps.target, :width],
        )
        both = (source >= 0) & (target >= 0)
        self.played[..., target[both]] = old.played[..., source[both]]
        places = self.arms.new_full((change.arms.before + 1,), -1)
        places[change.arms.source] = places.new_tensor(change.arms.target)
        self.arms = places[old.arms]
        self.rewards, self.targets = old.rewards.clone(), old.targets.clone()

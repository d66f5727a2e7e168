"""A policy on a bandit's maps and arms, and the recent examples from which parts are rebuilt."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchbandits.bandit.arms import Arms, Names
from torchbandits.bandit.candidates import Modules
from torchbandits.bandit.catalogue import PolicyFactory
from torchbandits.bandit.contexts import Context
from torchbandits.bandit.examples import Example
from torchbandits.bandit.maps import Maps
from torchbandits.bandit.migration import Moves, move_estimator, move_policy, require_movable
from torchbandits.bandit.settings import DTYPES, Settings
from torchbandits.features.steps import WARM_UP
from torchbandits.policies import Policy, SingleAgent
from torchbandits.policies.selection import Selector
from torchbandits.problem import Layout, Offer, Problem

# While the maps' statistics move, what the agents learned goes stale. They learn it again once
# this many contexts have been seen.
RELEARN_AT = (32, WARM_UP)
RECENT, RECENT_BYTES = 4_096, 2**25  # limits on the columns kept for pending decisions
BLOCK = 256  # rows of features that are held at a time


def problem_of(
    settings: Settings, arms: Arms, layout: Layout, prior_mean: Tensor | None
) -> Problem:
    return Problem(
        runs=1,
        arms=len(arms.names),
        layout=layout,
        per_arm=arms.features is None,
        reward=settings.reward,
        noise=settings.noise,
        norm_bound=settings.norm_bound,
        horizon=settings.horizon,
        prior_mean=prior_mean,
        exclusive=settings.exclusive,
        seed=settings.seed,
        dtype=DTYPES[settings.dtype],
    )


class Learner:
    """`maps` must have seen a context, so that their widths are known."""

    def __init__(self, settings: Settings, make: PolicyFactory, maps: Maps, arms: Arms) -> None:
        self.settings, self.make = settings, make
        self.memory: deque[Example] = deque(maxlen=settings.memory)
        self._adopt(self._build(maps, arms), maps, arms)

    def offer(self, columns: Tensor, offered: Names) -> Offer:
        """`columns` is `[1, arms or 1, columns]`."""
        if offered == self.arms.names:
            return Offer(columns, self.index)
        names = set(offered)
        mask = [[name in names for name in self.arms.names]]
        return Offer(columns, self.index, torch.tensor(mask, device=columns.device))

    def context_columns(self) -> list[str]:
        """The columns that contexts have had, if they are rows."""
        rows = self.maps.bank.rows
        features = [row for row in (self.arms.features or {}).values() if isinstance(row, dict)]
        known = [*([rows.text] if rows.text else []), *rows.numeric, *rows.slots]
        return [name for name in known if not any(name in row for row in features)]

    def keep(self, id: str, columns: Tensor) -> None:
        """Hold a decision's columns, so that a reward that comes soon does not run the maps."""
        self.recent[id] = columns
        if len(self.recent) > min(RECENT, RECENT_BYTES // columns.nbytes):
            self.recent.popitem(last=False)

    def recall(self, id: str, context: Context) -> Tensor:
        columns = self.recent.get(id)
        return self.maps.columns([context], self.arms) if columns is None else columns

    def teach(self, example: Example, columns: Tensor, offered: Names) -> None:
        self.policy.update(self.offer(columns, offered), *self._outcome(example))
        self.memory.append(example)

    def teach_all(self, examples: Sequence[Example], adapt: bool) -> None:
        for block in self.blocks(examples):
            contexts = [example.context for example in block]
            columns = self.observe(contexts) if adapt else self.maps.columns(contexts, self.arms)
            for example, row in zip(block, columns.split(1), strict=True):
                self.teach(example, row, self.arms.names)

    def blocks(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        size = max(1, BLOCK // len(self.arms.features or [None]))
        return (examples[start : start + size] for start in range(0, len(examples), size))

    def observe(self, contexts: Sequence[Context]) -> Tensor:
        """The columns of new contexts, `[contexts, arms or 1, columns]`."""
        before = self.maps.bank.seen
        columns = self.maps.columns(contexts, self.arms, adapt=True)
        if before < WARM_UP and any(before < n <= self.maps.bank.seen for n in RELEARN_AT):
            self._relearn()
        return columns

    def change_arms(self, arms: Arms) -> None:
        require_movable(self.policy, maps_change=False, joins_maps=False)
        self.maps.columns([self.maps.first], arms)  # the maps must be able to read a new arm
        policy = self._build(self.maps, arms)
        move_policy(self.policy, policy, Moves.between(self.arms.names, arms.names))
        self._adopt(policy, self.maps, arms)

    def change_maps(self, kept: Modules, added: Modules) -> None:
        joins_maps = isinstance(self.policy, SingleAgent) and self.policy.map is None
        require_movable(self.policy, maps_change=True, joins_maps=joins_maps)
        trainees = self._train(self.maps.of(added)) if added else None
        maps = self.maps.of(kept | added)
        maps.columns([maps.first], self.arms)
        policy, arms = self._build(maps, self.arms), Moves.between(self.arms.names, self.arms.names)
        move_policy(self.policy, policy, arms)
        if trainees is not None and isinstance(policy, Selector):
            models = Moves.between(trainees.problem.layout.names, policy.problem.layout.names)
            move_estimator(trainees.agents.estimator, policy.agents.estimator, models, arms)
        self._adopt(policy, maps, self.arms)

    def _train(self, maps: Maps) -> Selector | None:
        """Give new maps their statistics, and their agents the remembered examples."""
        examples = self._remembered()
        maps.catch_up([example.context for example in examples[-WARM_UP:]], self.arms)
        if not isinstance(self.policy, Selector):
            return None
        trainees, units = self._build(maps, self.arms), self.policy.units
        assert isinstance(trainees, Selector)
        index = trainees.problem.layout.index.to(self.index.device)
        for example in examples:
            offer = Offer(maps.columns([example.context], self.arms), index)
            arm, reward = self._outcome(example)
            if units is not None:
                reward = (reward - units.mean) / units.unit.clamp_min(1e-300)
            trainees.agents.learn(offer, arm, reward.to(offer.columns.dtype))
        return trainees

    def _relearn(self) -> None:
        if self.policy.rounds > len(self.memory) or not self.maps.adapts:
            return
        examples = self._remembered()
        self._adopt(self._build(self.maps, self.arms), self.maps, self.arms)
        self.memory.clear()
        for example in examples:
            self.teach(example, self.maps.columns([example.context], self.arms), self.arms.names)

    def _remembered(self) -> list[Example]:
        return [example for example in self.memory if example.arm in self.arms.positions]

    def _outcome(self, example: Example) -> tuple[Tensor, Tensor]:
        """The arm and the reward, both `[1]`."""
        dtype = self.policy.problem.dtype if self.policy.units is None else torch.float64
        arm = self.index.new_full((1,), self.arms.positions[example.arm])
        return arm, arm.new_full((1,), example.reward, dtype=dtype)

    def _build(self, maps: Maps, arms: Arms) -> Policy:
        policy = self.make(problem_of(self.settings, arms, *maps.layout(arms)))
        if not isinstance(policy, Policy):
            raise ValueError(f"the policy factory must return a Policy, not {policy!r:.60}")
        return policy.to(maps.bank.like.device)

    def _adopt(self, policy: Policy, maps: Maps, arms: Arms) -> None:
        self.policy, self.maps, self.arms = policy, maps, arms
        self.index = policy.problem.layout.index.to(maps.bank.like.device)
        # The columns of the latest pending decisions, by id. They hold for these maps and arms.
        self.recent: OrderedDict[str, Tensor] = OrderedDict()

"""Adding maps to a bandit in service. Their long first lessons do not hold its lock."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import cast

from torchbandits.bandit.inputs.examples import Example
from torchbandits.bandit.learning.live import LivePolicy
from torchbandits.features.maps.learned import LearnedMap, input_maps
from torchbandits.features.pipeline import Modules
from torchbandits.policies import Policy
from torchbandits.policies.learned import WithLearnedMaps


class Newcomers:
    """New maps, and a policy on them alone that learns the examples that `live` remembers.

    Only `train` may run while `live` is in use.
    """

    def __init__(self, live: LivePolicy, added: Modules) -> None:
        self.live, self.added, self.version = live, added, live.version
        self.features, self.host = live.features.only(added), live.policy
        self.contexts, self.examples = live.history.latest_contexts(), list(live.history.memory)
        self.count, self.selects = live.history.count, live.policy.weights() is not None
        self.trainees: Policy | None = None

    def train(self) -> None:
        self.features.take_statistics(self.contexts)
        if self.selects:
            self.trainees = self.live.build(self.features)
            self._teach(self.examples)

    def join(self) -> None:
        """Learn the examples that came during `train`, and become part of `live`."""
        live = self.live
        if missed := live.history.count - self.count:
            self._teach(list(live.history.memory)[-missed:])
        candidates = live.features.candidates.with_maps(self.added)
        features = live.features.with_maps(candidates, self.features.pipeline.modules)
        live.change(features, self.trainees)

    def _teach(self, examples: Sequence[Example]) -> None:
        if (trainees := self.trainees) is not None:
            for columns, arms, rewards in self.live.blocks(self.features, examples):
                rows = zip(columns, arms.tolist(), rewards.tolist(), strict=True)
                rounds = (trainees.round_of(row, None, arm, reward) for row, arm, reward in rows)
                self.host.train_newcomers(trainees, rounds)


def add_maps(live: LivePolicy, added: Modules, lock: AbstractContextManager) -> None:
    with lock:
        if (newcomers := _begin(live, added)) is None:
            return
        in_use = {id(part) for part in live.features.pipeline.bank.modules()}
    # A module that is in use already may not bear being called by two threads.
    apart = not any(id(part) in in_use for each in added.values() for part in each.modules())
    if apart:
        newcomers.train()
    with lock:
        if not (apart and newcomers.version == live.version):  # the features changed meanwhile
            if (newcomers := _begin(live, added)) is None:
                return
            newcomers.train()
        newcomers.join()


def add_learned_map(live: LivePolicy, name: str, recipe: LearnedMap) -> None:
    """It is given the remembered examples now, and begins to train with the next reward."""
    features = live.features
    if name in features.map_names:
        raise ValueError(f"there is a feature map {name!r} already")
    candidates = features.candidates.with_maps(input_maps({name: recipe}), {name: recipe})
    if not features.started:
        live.change(features.with_maps(candidates, {}))
        return
    candidates = candidates.for_context(features.first, features.arms, features.settings)
    feeding = {
        n: module for n, module in candidates.own.items() if n not in features.candidates.own
    }
    if feeding:
        newcomers = features.only(feeding)
        newcomers.take_statistics(live.history.latest_contexts())
        feeding = newcomers.pipeline.modules
    features = features.with_maps(candidates, feeding)
    blocks = list(live.blocks(features, list(live.history.memory)))  # bad input must change nothing
    live.change(features)
    policy = cast(WithLearnedMaps, live.policy)
    rows = (row for x, *rest in blocks for row in zip(x, *(r.tolist() for r in rest), strict=True))
    policy.catch_up(name, (policy.round_of(x, None, arm, reward) for x, arm, reward in rows))


def _begin(live: LivePolicy, added: Modules) -> Newcomers | None:
    """None if the maps could be added at once, since nothing has been learned."""
    features = live.features
    if taken := added.keys() & features.map_names:
        raise ValueError(f"there is a feature map {min(taken)!r} already")
    if features.started:
        return Newcomers(live, added)
    live.change(features.with_maps(features.candidates.with_maps(added), {}))
    return None

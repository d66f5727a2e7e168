"""Adding a map to a bandit in service. It first learns the past, which need not hold the lock."""

from dataclasses import replace
from typing import Any, cast

from torchbandits.bandit.model import Model
from torchbandits.features.bank import flatten
from torchbandits.features.maps.learned import LearnedMap, input_maps, require_own_name
from torchbandits.policies.learned import WithLearnedMaps


class NewMap:
    """A module or a family of them, and a model on those alone that learns what `host` remembers.

    Only `train` may run while `host` is in use.
    """

    def __init__(self, host: Model, name: str, module: Any) -> None:
        require_own_name(name)
        self.host, self.name, self.module = host, name, module
        self.modules = {} if isinstance(module, LearnedMap) else flatten({name: module})
        if taken := set(self.modules or [name]).intersection(host.features.map_names):
            raise ValueError(f"there is a feature map {min(taken)!r} already")
        history = host.history
        self.contexts, self.examples = history.latest_contexts(), list(history.memory)
        self.count, self.trainee = history.count, cast(Model | None, None)

    @property
    def can_train_apart(self) -> bool:
        """A module that is in use already may not bear being called by two threads."""
        if not (self.modules and self.host.features.started):
            return False
        in_use = {id(part) for part in self.host.features.pipeline.bank.modules()}
        parts = (part for each in self.modules.values() for part in each.modules())
        return in_use.isdisjoint(map(id, parts))

    def train(self) -> Model:
        host, features = self.host, self.host.features.only(self.modules, self.contexts)
        if host.policy.weights() is None:
            self.trainee = replace(host, features=features, policy=None)  # type: ignore[arg-type]
        else:
            self.trainee = host.on(features)
            host.policy.train_newcomers(self.trainee.policy, self.trainee.rounds(self.examples))
        return self.trainee

    def added_to(self, model: Model) -> Model:
        """`model` is `host`, or what has become of it since."""
        features = model.features
        if features.stamp is not self.host.features.stamp:
            return NewMap(model, self.name, self.module).added_to(model)
        if not self.modules:
            return _with_learned_map(model, self.name, self.module)
        maps = features.maps.with_maps(self.modules)
        if not features.started:
            return model.changed(features.with_maps(maps, {}))
        trainee = self.trainee or self.train()
        if trainee.policy is not None and (missed := model.history.count - self.count):
            latest = list(model.history.memory)[-missed:]
            model.policy.train_newcomers(trainee.policy, trainee.rounds(latest))
        joined = features.with_maps(maps, trainee.features.pipeline.modules)
        return model.changed(joined, trainee.policy)


def _with_learned_map(model: Model, name: str, module: LearnedMap) -> Model:
    """It is given the remembered examples now, and begins to train with the next reward."""
    features = model.features
    maps = features.maps.with_maps(input_maps({name: module}), {name: module})
    if not features.started:
        return model.changed(features.with_maps(maps, {}))
    maps = maps.for_context(features.first, features.arms, features.settings, features.recipe)
    feeding = {key: each for key, each in maps.own.items() if key not in features.maps.own}
    if feeding:
        feeding = features.only(feeding, model.history.latest_contexts()).pipeline.modules
    model = model.changed(features.with_maps(maps, feeding))
    cast(WithLearnedMaps, model.policy).catch_up(name, model.rounds(list(model.history.memory)))
    return model

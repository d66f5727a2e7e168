"""The feature maps that a user has named, and the default ones that join them."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.settings import Settings
from torchbandits.data.codec import Context
from torchbandits.features import kind_of, with_defaults
from torchbandits.features.bank import flatten
from torchbandits.features.encoders import Pretrained
from torchbandits.features.maps.families import (
    AUTO,
    AUTO_KERNELS,
    with_inputs_for,
    with_pair_defaults,
)
from torchbandits.features.maps.learned import (
    ACTIONS,
    INPUTS,
    DefaultInputs,
    LearnedMap,
    feeds_a_network,
    split_learned,
)
from torchbandits.features.maps.steps import Constant, Step
from torchbandits.features.pipeline import Modules
from torchbandits.policies.training import source_names
from torchbandits.recipe import Recipe

SAMPLE = 1_024  # numbers of each tensor that are compared, at most


@dataclass(frozen=True, eq=False)
class Maps:
    """With `defaults` there are more maps than `own`, which depend on the kind of context.

    The policy evaluates the `learned` maps. Those that only feed them are among `own`.
    """

    own: Modules
    defaults: bool
    removed: tuple[str, ...] = ()
    default_maps: Modules | None = None  # once that kind is known
    learned: Mapping[str, LearnedMap] = field(default_factory=dict)

    @classmethod
    def of(cls, features: Any) -> Self:
        if features is None:
            return cls({}, defaults=True)
        if not isinstance(features, Mapping | nn.ModuleDict) or not features:
            raise ValueError("features must map names to torch modules, as in {'mine': module}")
        own = {name: entry for name, entry in features.items() if entry != AUTO}
        fixed, learned = split_learned(own)
        return cls(flatten(fixed) if fixed else {}, len(own) < len(features), learned=learned)

    @property
    def names(self) -> list[str]:
        """Of the maps that the user has given."""
        return [*(name for name in self.own if not feeds_a_network(name)), *self.learned]

    def with_maps(self, added: Modules, learned: Mapping[str, LearnedMap] | None = None) -> Self:
        learned = {**self.learned, **(learned or {})}
        removed = tuple(name for name in self.removed if name not in added | learned)
        return replace(self, own=self.own | added, removed=removed, learned=learned)

    def without(self, name: str) -> Self:
        for reader, recipe in self.learned.items():
            if recipe.inputs == name:
                raise ValueError(f"the learned map {reader!r} reads {name!r}: remove that first")
        gone = name, name + INPUTS, name + ACTIONS
        own = {other: module for other, module in self.own.items() if other not in gone}
        learned = {other: recipe for other, recipe in self.learned.items() if other != name}
        return replace(self, own=own, removed=(*self.removed, name), learned=learned)

    def reading(self, sources: Mapping[str, str | None]) -> Self:
        """Fix for good which map is read by each learned one that has left it to the defaults."""
        own, learned = dict(self.own), dict(self.learned)
        for name, source in sources.items():
            if source is not None and isinstance(own.get(name + INPUTS), DefaultInputs):
                learned[name] = replace(learned[name], inputs=source)
                if source != name + INPUTS:
                    del own[name + INPUTS]
        return replace(self, own=own, learned=learned)

    @property
    def modules(self) -> Modules:
        modules = (self.default_maps or {}) | self.own
        return {name: module for name, module in modules.items() if name not in self.removed}

    def for_context(self, first: Context, arms: Arms, settings: Settings, recipe: Recipe) -> Self:
        """With the default maps, and the inputs of learned ones, for contexts like `first`."""
        maps = self._with_defaults(first, arms, settings, recipe)
        if not any(isinstance(module, DefaultInputs) for module in self.own.values()):
            return maps
        kind = kind_of(arms.one_input(first, 0), settings.text)
        names = list(with_inputs_for(kind, maps.modules, recipe))
        unset = {name: each for name, each in self.learned.items() if each.inputs is None}
        maps = maps.reading({n: source_names(names, n, r)[0] for n, r in unset.items()})
        feeding = {name: entry for name, entry in maps.own.items() if feeds_a_network(name)}
        return replace(maps, own=maps.own | with_inputs_for(kind, feeding, recipe))

    def _with_defaults(
        self, first: Context, arms: Arms, settings: Settings, recipe: Recipe
    ) -> Self:
        if arms.descriptions is not None and kind_of(first, settings.text) != "texts":
            raise ValueError("descriptions need contexts that are strings, or rows with text=…")
        if not self.defaults or self.default_maps is not None:
            return self
        if (maps := arms.default_maps(settings, recipe)) is not None:
            return replace(self, default_maps=flatten(maps))
        if first is None and arms.features is None:  # there is only each arm's mean to learn
            return replace(self, default_maps={"mean": Constant()})
        if isinstance(first, np.ndarray) and first.ndim > 1:
            warnings.warn(
                f"a context of shape {list(first.shape)} is taken as one vector. If its rows "
                "describe the arms, pass them as arm_features; for many contexts, use choose_batch",
                stacklevel=2,
            )
        kind = kind_of(arms.one_input(first, 0), settings.text)
        wanted = {AUTO: AUTO_KERNELS if settings.policy == "stacking" else AUTO}
        if kind == "numbers" and first is not None and arms.features is not None:
            maps = with_pair_defaults(wanted, settings.seed, recipe=recipe)
        else:
            maps = with_defaults(wanted, kind, settings.seed, recipe=recipe)
        return replace(self, default_maps=flatten(maps))


class Watch:
    """Warns when a user changes a module that is in use. It keeps a sample of the first weights."""

    def __init__(self) -> None:
        self.known: dict[str, tuple[nn.Module, list[bytes]]] = {}

    def following(self, maps: Maps) -> Self:
        learned, watch = maps.learned.items(), type(self)()
        starts = {name: r.network for name, r in learned if isinstance(r.network, nn.Module)}
        for name, module in (maps.own | starts).items():
            is_known = name in self.known and self.known[name][0] is module
            watch.known[name] = self.known[name] if is_known else (module, _sample(module))
        return watch

    def check(self) -> None:
        for name, (module, before) in self.known.items():
            if before and (now := _sample(module)) != before:
                self.known[name] = module, now
                name = name.removesuffix(INPUTS)
                warnings.warn(
                    f"the module of the map {name!r} was changed in place, and what the bandit has "
                    "learned is for its old weights. To swap in new ones, pass a copy to add_map "
                    f"under a new name, then call remove_map({name!r})",
                    stacklevel=2,
                )


def _sample(module: nn.Module) -> list[bytes]:
    flat = [weight.detach().reshape(-1) for weight in _weights(module)]
    return [w[:: len(w) // SAMPLE + 1].double().cpu().numpy().tobytes() for w in flat]


def _weights(module: nn.Module) -> Iterator[Tensor]:
    """The library's steps are left out, since the bandit has its own copies of them."""
    for part in module.modules():
        if isinstance(part, Pretrained) and "network" in vars(part):
            yield from part.network.parameters()
        elif not isinstance(part, Step):
            own = [*part.parameters(recurse=False), *part.buffers(recurse=False)]
            yield from (
                w for w in own if not is_lazy(w) and w.is_floating_point() and not w.is_sparse
            )

"""The feature maps that a user has named, and the modules that a bandit makes of them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.contexts import Context
from torchbandits.bandit.settings import Settings
from torchbandits.features import Chain, Intercept, Rescale, kind_of, with_defaults
from torchbandits.features.bank import flatten
from torchbandits.features.families import AUTO
from torchbandits.features.steps import Fitted, Step

Modules = dict[str, nn.Module]

INTERCEPT = 0.3  # beside features of mean square length 1


@dataclass(frozen=True, eq=False)
class Candidates:
    """With `defaults` there are more maps than `own`, which depend on the kind of context."""

    own: Modules
    defaults: bool
    removed: tuple[str, ...] = ()

    @classmethod
    def of(cls, features: Any) -> Self:
        if features is None:
            return cls({}, defaults=True)
        if not isinstance(features, Mapping | nn.ModuleDict) or not features:
            raise ValueError("features must map names to torch modules, as in {'mine': module}")
        own = {name: entry for name, entry in features.items() if entry != AUTO}
        return cls(flatten(own) if own else {}, defaults=len(own) < len(features))

    def with_maps(self, added: Modules) -> Self:
        removed = tuple(name for name in self.removed if name not in added)
        return replace(self, own=self.own | added, removed=removed)

    def without(self, name: str) -> Self:
        own = {other: module for other, module in self.own.items() if other != name}
        return replace(self, own=own, removed=(*self.removed, name))

    def modules(self, first: Context, arms: Arms, settings: Settings) -> Modules:
        """All the maps for contexts like `first`, with statistics of their own."""
        defaults: Modules = {}
        if self.defaults and first is None and arms.features is None:
            defaults = {"mean": nn.Identity()}  # there is nothing to learn but each arm's mean
        elif self.defaults:
            kind = kind_of(arms.one_input(first, 0), settings.text)
            defaults = flatten(with_defaults(None, kind, settings.seed))
        modules = defaults | prepared(self.own, settings)
        return {name: module for name, module in modules.items() if name not in self.removed}


def prepared(modules: Modules, settings: Settings) -> Modules:
    """Copy the library's steps, which change as they adapt, and keep the user's own modules.

    A map that takes no statistics is centred and scaled. It gets an intercept too, or it could
    not say that one arm is better than another on average.
    """
    parts = [part for module in modules.values() for part in module.modules()]
    kept: dict[int, Any] = {id(part): part for part in parts if not _holds(part, Step)}
    return {
        name: Chain(module, Rescale(), Intercept(INTERCEPT))
        if settings.standardise and not _holds(module, Fitted)
        else module
        for name, module in copy.deepcopy(modules, kept).items()
    }


def _holds(module: nn.Module, kind: type) -> bool:
    return any(isinstance(part, kind) for part in module.modules())

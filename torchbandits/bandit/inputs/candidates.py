"""The feature maps that a user has named, and the default ones that join them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import nn

from torchbandits.bandit.inputs.arms import Arms
from torchbandits.bandit.inputs.contexts import Context
from torchbandits.bandit.settings import Settings
from torchbandits.features import kind_of, with_defaults
from torchbandits.features.bank import flatten
from torchbandits.features.maps.families import AUTO, AUTO_KERNELS
from torchbandits.features.maps.pairs import with_pair_defaults
from torchbandits.features.maps.steps import Constant
from torchbandits.features.pipeline import Modules


@dataclass(frozen=True, eq=False)
class Candidates:
    """With `defaults` there are more maps than `own`, which depend on the kind of context."""

    own: Modules
    defaults: bool
    removed: tuple[str, ...] = ()
    default_maps: Modules | None = None  # once that kind is known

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

    @property
    def modules(self) -> Modules:
        modules = (self.default_maps or {}) | self.own
        return {name: module for name, module in modules.items() if name not in self.removed}

    def for_context(self, first: Context, arms: Arms, settings: Settings) -> Self:
        """With the default maps for contexts like `first`."""
        if arms.descriptions is not None and kind_of(first, settings.text) != "texts":
            raise ValueError("descriptions need contexts that are strings, or rows with text=…")
        if not self.defaults or self.default_maps is not None:
            return self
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
            maps = with_pair_defaults(wanted, settings.seed, settings.edition)
        else:
            maps = with_defaults(wanted, kind, settings.seed, settings.edition)
        return replace(self, default_maps=flatten(maps))

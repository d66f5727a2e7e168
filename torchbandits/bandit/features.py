"""From a bandit's contexts to the columns that its policy sees."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn import functional

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.inputs import form_of
from torchbandits.bandit.maps import Maps
from torchbandits.bandit.settings import DTYPES, Settings
from torchbandits.data.codec import Context
from torchbandits.features.maps.learned import feeds_a_network
from torchbandits.features.maps.matching import APPENDED, MatchingConstants
from torchbandits.features.pipeline import FIT_ROWS, Modules, Pipeline
from torchbandits.features.rows import ActionColumns
from torchbandits.problem import Layout, Problem
from torchbandits.recipe import Recipe

LARGEST_FEATURE = 1e12  # without unit length; sums of their squares must fit in float32


@dataclass(frozen=True, eq=False)
class Features:
    """The arms and maps of a bandit. A change gives a new object, so a failed one leaves no trace.

    There is no `pipeline` before the `first` context, whose form all later ones must have.
    Once a reward needs the appended columns, they follow that many late ones, `appended_at`.
    """

    settings: Settings
    device: torch.device
    arms: Arms
    maps: Maps
    first: Context = None
    pipeline: Pipeline = None  # type: ignore[assignment]
    appended_at: int | None = None
    recipe: Recipe = field(default_factory=Recipe)
    stamp: object = field(default_factory=object, init=False)  # shared while no column changes

    @property
    def started(self) -> bool:
        return self.pipeline is not None

    @property
    def map_names(self) -> list[str]:
        if not self.started:
            return self.maps.names
        fixed = (name for name in self.pipeline.bank.names if not feeds_a_network(name))
        return [*fixed, *self.maps.learned]

    @property
    def depends_on_contexts(self) -> bool:
        """Whether other contexts could give other statistics, or other columns."""
        return self.pipeline.has_statistics or isinstance(self.arms.one_input(self.first, 0), dict)

    @cached_property
    def slot_step(self) -> float:
        return self.recipe.resolve("matching", MatchingConstants()).slot_step

    def start(self, first: Context) -> Self:
        """With a pipeline for contexts like `first`, which has no statistics yet."""
        maps = self.maps.for_context(first, self.arms, self.settings, self.recipe)
        features = replace(self, first=first, maps=maps, appended_at=self.appended_at and 0)
        return replace(features, pipeline=features.new_pipeline(maps.modules))

    def unstarted(self) -> Self:
        return type(self)(
            self.settings,
            self.device,
            self.arms,
            replace(self.maps, default_maps=None),
            recipe=self.recipe,
        )

    def new_pipeline(self, modules: Modules, actions: ActionColumns | None = None) -> Pipeline:
        settings, actions = self.settings, actions or self.arms.action_columns
        dtype = DTYPES[settings.dtype]
        return Pipeline(
            modules, settings.steps, settings.text, dtype, self.device, actions, self.recipe
        )

    def fitted(self, sample: Sequence[Context]) -> Self:
        """With the statistics of a sample."""
        features = self.unstarted().start(sample[0])
        features.pipeline.fit(features._spread_inputs(sample), self.settings.seed)
        return features

    def refitted(self, contexts: Sequence[Context]) -> Self:
        """With the statistics of a stream's first contexts."""
        features, inputs = self.start(contexts[0]), self._spread_inputs(contexts)
        try:
            features.pipeline.fit_early(inputs)
        except ValueError:  # a module with weights may take only the width that it has had
            features = self.start(contexts[0])
            features.pipeline.fit_early(inputs, columns_like=self.pipeline)
        return features

    def reviewed(self, contexts: Sequence[Context]) -> Self:
        """With what these contexts have shown for the first time, or itself if that is nothing."""
        pipeline = self.pipeline.reviewed(self._spread_inputs(contexts))
        if pipeline is None:
            return self
        new = replace(self, pipeline=pipeline)
        if (pipeline.revision, pipeline.late_width) == (
            self.pipeline.revision,
            self.pipeline.late_width,
        ):
            object.__setattr__(new, "stamp", self.stamp)
        return new

    def with_arms(self, arms: Arms) -> Self:
        return replace(self, arms=arms)._tried()

    def only(self, added: Modules, contexts: Sequence[Context]) -> Self:
        """With nothing but the maps `added`, which take their statistics from `contexts`."""
        pipeline = self.pipeline.beside(added)
        pipeline.bank(pipeline.encode(self._spread_inputs(contexts or [self.first])), adapt=True)
        return replace(self, maps=replace(self.maps, learned={}), pipeline=pipeline)

    def with_maps(self, maps: Maps, prepared: Modules) -> Self:
        """`prepared` are the pipeline's modules for the maps among `maps` that are new."""
        if not self.started:
            return replace(self, maps=maps)
        modules = self.pipeline.modules | prepared
        kept = {name: module for name, module in modules.items() if name in maps.modules}
        return replace(self, maps=maps, pipeline=self.pipeline.with_modules(kept))._tried()

    def columns(self, contexts: Sequence[Context]) -> ndarray:
        """`[contexts, arms or 1, columns]`"""
        return self._checked(self.pipeline.arrays(self._inputs(contexts)), len(contexts))

    def row(self, context: Context) -> ndarray:
        """`columns` of one context, `[arms or 1, columns]`."""
        if type(context) is ndarray and self._takes_plain_vectors:
            return self.pipeline.arrays(context[None])
        return self.columns([context])[0]

    def with_appended(self, columns: ndarray, values: ndarray | float = 0.0) -> ndarray:
        """The columns that the policy sees. `values` broadcasts to `[..., APPENDED]`."""
        if self.appended_at is None:
            return columns
        at = int(self.pipeline.bank.widths.sum()) + self.appended_at
        appended = np.broadcast_to(values, (*columns.shape[:-1], APPENDED))
        parts = [columns[..., :at], appended, columns[..., at:]]
        return np.concatenate(parts, -1, dtype=columns.dtype)

    def problem(self, layout: Layout | None = None) -> Problem:
        """What a policy is told. Without a pipeline, pass a `layout` to stand in for its own."""
        settings, prior_mean = self.settings, None
        if layout is None:
            layout, prior_mean = self._layout()
            if self.appended_at is not None:
                layout = layout.with_shared(APPENDED)
                prior_mean = (
                    None if prior_mean is None else functional.pad(prior_mean, (0, APPENDED))
                )
        return Problem(
            runs=1,
            arms=len(self.arms.names),
            layout=layout,
            per_arm=self.arms.features is None,
            reward=settings.reward,
            noise=settings.noise,
            norm_bound=settings.norm_bound,
            horizon=settings.horizon,
            prior_mean=prior_mean,
            exclusive=settings.exclusive,
            seed=settings.seed,
            dtype=DTYPES[settings.dtype],
            recipe=self.recipe,
        )

    def _layout(self) -> tuple[Layout, Tensor | None]:
        names, descriptions = list(map(str, self.arms.names)), self.arms.descriptions
        if descriptions is not None and self.pipeline.bank.of_texts(names[:1]):
            return self.pipeline.layout(names, {str(a): text for a, text in descriptions.items()})
        layout, _ = self.pipeline.layout()
        if descriptions is None:
            return layout, None
        # No map reads text, but the agents keep the defaults of described arms.
        return layout, self.pipeline.bank.like.cpu().new_zeros(
            layout.models, len(names), layout.width
        )

    def _tried(self) -> Self:
        """The maps must be able to read every arm. That also gives them their widths."""
        if self.started:
            self.columns([self.first])
        return self

    @cached_property
    def _takes_plain_vectors(self) -> bool:
        """Whether a vector goes to the pipeline as it is, and its columns need no check."""
        is_vector = type(self.first) is ndarray
        return is_vector and self.arms.features is None and self.settings.steps.unit_length

    def _inputs(self, contexts: Sequence[Context]) -> Any:
        if self._takes_plain_vectors and (
            isinstance(contexts, ndarray) or set(map(type, contexts)) == {ndarray}
        ):
            return _batch(contexts)
        self._check_forms(contexts)
        return _batch([row for context in contexts for row in self.arms.inputs(context)])

    def _spread_inputs(self, contexts: Sequence[Context]) -> Any:
        """Inputs that cover `contexts` evenly, and with arm features every arm too."""
        if self.arms.features is None:
            return self._inputs(contexts)
        self._check_forms(contexts)
        count = max(len(contexts), min(len(self.arms.features or ()), FIT_ROWS))
        picked = (contexts[turn * len(contexts) // count] for turn in range(count))
        return _batch([self.arms.one_input(context, turn) for turn, context in enumerate(picked)])

    def _check_forms(self, contexts: Sequence[Context]) -> None:
        form = form_of(self.first)
        for context in contexts:
            if form_of(context) != form:
                raise ValueError(f"this context is {form_of(context)}, and the first was {form}")

    def _checked(self, columns: ndarray, contexts: int) -> ndarray:
        if not self.settings.steps.unit_length and np.abs(columns).max() > LARGEST_FEATURE:
            raise ValueError(f"a feature is above {LARGEST_FEATURE:g}: set standardise=True")
        return columns.reshape(contexts, -1, columns.shape[-1])


def _batch(inputs: Sequence[Context]) -> Any:
    """Vectors as one array. If their shapes differ they stay a list, which the bank refuses."""
    if isinstance(inputs[0], ndarray):
        with suppress(ValueError):
            return np.asarray(inputs)
    return inputs

"""The one way from contexts to features, for jobs, `Bandit` and the ranking of logs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn import functional

from torchbandits import kernels
from torchbandits.devices import require_memory
from torchbandits.features.bank import Descriptions, FeatureBank, describe, flatten
from torchbandits.features.contexts import Contexts, Kind, as_contexts, holds_rows
from torchbandits.features.encoders import Pretrained, uncached
from torchbandits.features.fused import FusedMaps
from torchbandits.features.maps.compose import (
    BATCH,
    BothForms,
    Chain,
    Composite,
    IfNumbers,
    RawRow,
    first_link,
    takes_pairs,
)
from torchbandits.features.maps.families import with_defaults
from torchbandits.features.maps.learned import NetworkInputs
from torchbandits.features.maps.matching import Bilinear
from torchbandits.features.maps.steps import Constant, Fitted, Intercept, Rescale, Step, use_recipe
from torchbandits.features.rows import ActionColumns, RowEncoder, Split
from torchbandits.kernels import kernels_enabled
from torchbandits.limits import MAX_CELLS, require_within
from torchbandits.problem import Layout
from torchbandits.randomness import seeded_generator
from torchbandits.recipe import Recipe
from torchbandits.state import Tensors, prefixed, under

Modules = dict[str, nn.Module]
Switches = Mapping[str, bool | None] | None

OUTPUT_STEPS = ("centre_outputs", "intercept", "unit_length")
FIT_ROWS = 1_024  # of a sample, from which the maps take their statistics
BLOCK = 32 * BATCH  # rows evaluated at a time, which bounds the memory of hidden layers


@dataclass(frozen=True)
class Preparation:
    """Which of the steps around the maps are taken. `docs/pipeline.md` explains each."""

    standardise_inputs: bool = True
    centre_outputs: bool = True
    intercept: bool = True
    unit_length: bool = True
    late_columns: bool = True

    @classmethod
    def of(cls, switches: Any, **defaults: bool) -> Self:
        """From a user's `switches`, of which those that are None take their defaults."""
        steps = [field.name for field in fields(cls)]
        if not isinstance(switches := switches or {}, Mapping):
            raise ValueError(f"preparation must map steps to true or false, not {switches!r:.60}")
        for step, value in switches.items():
            if step not in steps:
                raise ValueError(f"preparation has no step {step!r:.60}, only {', '.join(steps)}")
            if not isinstance(value, bool | None):
                raise ValueError(f"preparation.{step} must be true or false, not {value!r:.60}")
        given = {step: value for step, value in switches.items() if value is not None}
        return cls(**defaults | given)


@dataclass(frozen=True)
class PipelineConstants:
    """The section "pipeline" of a recipe."""

    intercept: float = 0.3  # beside features of mean square length 1
    fit_rows: int = FIT_ROWS
    both_forms: bool = True  # whether a network reads a row both standardised and as given
    fit_stream: str = "fit"  # of random numbers, which draws those rows


class Pipeline:
    """Encodes rows, runs the maps, prepares their output, and appends the late columns.

    A fresh one takes its statistics in `fit`, `fit_early` or `restore`. Then it never changes:
    `reviewed` gives a new one. The library's steps in `maps` are copied, so the user's stay as
    they were. Where each input is a context joined to an action, `actions` says which part is the
    action. Encoders follow `device`, if one is given.
    """

    def __init__(
        self,
        maps: Mapping[str, Any],
        preparation: Preparation,
        text: str | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        actions: ActionColumns | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        self.recipe = recipe = recipe or Recipe()
        self.constants = recipe.resolve("pipeline", PipelineConstants())
        self.preparation = steps = recipe.resolve("preparation", preparation)
        self.dtype, self.device, self.places_encoders = dtype, device or "cpu", device is not None
        self.rows = RowEncoder(text, steps.standardise_inputs, steps.late_columns, recipe)
        self.actions, self.revision = actions, 0  # the number of reviews that changed a feature
        self.bank = self._bank(self._prepared(flatten(maps)))
        self._fused: FusedMaps | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fused": None}

    @classmethod
    def for_data_set(
        cls,
        contexts: Any,
        features: Mapping[str, Any] | None,
        preparation: Preparation,
        text: str | None = None,
        seed: int = 0,
        **options: Any,
    ) -> tuple[Self, Contexts]:
        """A pipeline that is fitted to `contexts`, and those encoded. None takes default maps."""
        if holds_rows(contexts):
            kind: Kind = "numbers" if text is None else "texts"
        else:
            kind = (contexts := as_contexts(contexts)).kind
        maps = with_defaults(features, kind, seed, options.get("recipe"))
        pipeline = cls(maps, preparation, text, **options)
        return pipeline, pipeline.fit(contexts, seed)

    @property
    def modules(self) -> Modules:
        return dict(zip(self.bank.names, self.bank.maps, strict=True))

    @property
    def late_width(self) -> int:
        return 0 if self.rows.late is None else self.rows.late.width

    @property
    def has_statistics(self) -> bool:
        """Whether any feature depends on statistics of the contexts."""
        return bool(self.rows.layout.numeric) or any(_holds(m, Fitted) for m in self.bank.maps)

    def layout(
        self, arms: Sequence[str] = (), descriptions: Descriptions | None = None
    ) -> tuple[Layout, Tensor | None]:
        """With descriptions, maps of text have twins, and θ₀ is `[models, arms, width]`."""
        if descriptions is None:
            return self.bank.layout.with_shared(self.late_width), None
        layout, prior_mean = describe(self.bank, arms, descriptions)
        return layout.with_shared(self.late_width), functional.pad(
            prior_mean.cpu(), (0, self.late_width)
        )

    def fit(self, sample: Any, seed: int = 0) -> Contexts:
        """Take the statistics from a sample, and return it encoded.

        Rows are encoded by all of it, and the maps are fitted to a seeded draw.
        """
        if holds_rows(sample):
            _require_usable(self.rows.fit(sample), len(sample))
        contexts, generator = self.encode(sample), seeded_generator(seed, self.constants.fit_stream)
        order = torch.randperm(len(contexts), generator=generator, device="cpu")
        drawn = order[: self.constants.fit_rows].tolist()
        if self.rows.has_times:
            rows = sample.iloc[drawn] if hasattr(sample, "iloc") else [sample[at] for at in drawn]
            self.bank.fit(self.rows(rows, self._reads_raw, whole_cycles=True))
        else:
            self.bank.fit(contexts.take(order[: len(drawn)]))
        return contexts

    def fit_early(self, batch: Any, columns_like: "Pipeline | None" = None) -> None:
        """Take the statistics from a stream's first contexts."""
        if holds_rows(batch):
            self.rows.fit_open(batch, None if columns_like is None else columns_like.rows)
            batch = self.rows(batch, self._reads_raw, whole_cycles=True)
        self.bank(as_contexts(batch), adapt=True)

    def reviewed(self, batch: Any) -> Self | None:
        """The pipeline that goes on after these contexts, or None if it is this one.

        It has room for new columns and values, and for numbers that have moved. Its `revision` is
        higher if any feature has changed; otherwise it has only counted values.
        """
        fused, bounded, other = self._fused, self._is_bounded, None
        if type(batch) is ndarray and fused is not None and fused.is_calm(batch):
            return None
        if holds_rows(batch):
            other = copy.copy(self)
            other.rows, other._fused = self.rows.copied(), fused
            other.revision += other.rows.review(batch)
        contexts = (other or self).encode(batch)
        if (
            other is not None
            and fused
            and not fused.has_raw
            and fused.is_calm(contexts.read().numpy())
        ):
            return other
        with uncached():
            if self.bank.is_calm(contexts, bounded):
                return other
            changed = (other or self).with_modules(_copied(self.modules))
            changed.bank.widths, changed.revision = self.bank.widths, self.revision + 1
            return changed if changed.bank.review(contexts, bounded) else other

    @property
    def _is_bounded(self) -> bool:
        """Whether the maps read rows whose numbers have been standardised, and so are bounded."""
        return bool(self.rows.width) and self.rows.scaled

    @property
    def _reads_raw(self) -> bool:
        return any(isinstance(first_link(module), BothForms) for module in self.bank.maps)

    def encode(self, batch: Any) -> Contexts:
        return self.rows(batch, self._reads_raw) if holds_rows(batch) else as_contexts(batch)

    def __call__(self, batch: Any) -> Tensor:
        """`[batch, layout.columns]`"""
        contexts = self.encode(batch)
        columns = self.bank(contexts)
        if contexts.late is None:
            return columns
        late, own = contexts.late.to(columns) / self._late_unit, int(self.bank.widths.sum())
        return torch.cat([columns[:, :own], late, columns[:, own:]], -1)

    def arrays(self, batch: Any) -> ndarray:
        """The same on the host, and quicker for vectors or rows on a CPU."""
        fused = self._fused
        if fused is not None and len(batch) <= fused.most_rows and kernels_enabled():
            found = fused(batch) if type(batch) is ndarray else self._quickly(fused, batch)
            if found is not None:
                return found
        contexts = self.encode(batch)
        columns = self(contexts).cpu().numpy()
        if self._fused is None and contexts.kind == "numbers" and kernels.applies(self.bank.like):
            shape, has_raw = tuple(contexts.read().shape[1:]), contexts.raw is not None
            self._fused = FusedMaps(self.bank, shape, self._is_bounded, has_raw)
            return self.arrays(batch)  # rounding must not depend on which call came first
        return columns

    def _quickly(self, fused: FusedMaps, batch: Any) -> ndarray | None:
        if not ((type(batch) is list and type(batch[0]) is dict) or holds_rows(batch)):
            numbers = as_contexts(batch).numbers
            return None if numbers is None else fused(numbers.numpy())
        vectors, _, late, raw = self.rows.arrays(batch, fused.has_raw)
        if vectors is None or (columns := fused(vectors, raw)) is None:
            return None
        if late is None:
            return columns
        own, late = fused.ends[1, -1], late.astype(columns.dtype) / self._late_unit
        return np.concatenate([columns[:, :own], late, columns[:, own:]], -1)

    @property
    def _late_unit(self) -> float:
        """Beside features of unit length, a late column gets the share of an early one."""
        early = len(self.rows.layout.numeric) + len(self.rows.layout.slots)
        return max(early, 1) ** 0.5 if self.preparation.unit_length else 1.0

    def evaluate(self, contexts: Contexts, rows: Tensor) -> Tensor:
        """`[len(rows), columns]`. The last batch is filled up, since its size affects rounding."""
        shape = len(rows), self.layout()[0].columns
        needed = shape[0] * shape[1] * self.dtype.itemsize
        require_memory(f"the features of {shape[0]:,} rows", needed, self.device)
        columns = self.bank.like.new_empty(shape)
        size = BLOCK if contexts.images is None else FIT_ROWS
        for block, target in zip(rows.split(size), columns.split(size), strict=True):
            filled = torch.cat([block, block[:1].expand(-len(block) % BATCH)])
            target.copy_(self(contexts.take(filled))[: len(block)])
        return columns

    def beside(self, maps: Mapping[str, Any]) -> Self:
        """Other maps, with no statistics yet, on this encoding of rows."""
        return self.with_modules(self._prepared(flatten(maps)))

    def with_modules(self, modules: Modules) -> Self:
        """Maps that are prepared already, on this encoding of rows."""
        other = copy.copy(self)
        other.bank = self._bank(modules)
        return other

    def stored(self) -> Tensors:
        """All that was taken from the contexts. It holds columns' names, but no value's text."""
        return prefixed("column/", self.rows.stored()) | self.bank.stored()

    def restore(self, tensors: Tensors) -> None:
        self.rows.restore(under("column/", tensors))
        self.bank.restore(tensors)

    def _bank(self, modules: Modules) -> FeatureBank:
        bank = FeatureBank(modules, self.preparation.unit_length, dtype=self.dtype)
        bank.split = None if self.actions is None else Split(self.actions, self.rows)
        for part in bank.modules() if self.places_encoders else ():
            if isinstance(part, Pretrained):
                part.follow(self.device)
        return bank.to(self.device)

    def _prepared(self, modules: Modules) -> Modules:
        """Copies of the library's steps around the user's own modules, with the output's steps.

        A map that takes statistics of its own is trusted to have centred what it should. Any other
        needs an intercept once it is centred, or it could not say that an arm is better on average.
        """
        steps, twins, raw_row, prepared = self.preparation, _copied(modules), RawRow(), {}
        has_two_forms = self.constants.both_forms and self.rows.scaled and self.rows.text is None
        for name, module in _copied(modules).items():
            is_ready = isinstance(module, Constant | NetworkInputs) or _holds(module, Fitted)
            forms = [module]
            if has_two_forms and _starts_with_network(module):
                forms.append(Chain(raw_row, twins[name]))
            if steps.centre_outputs and not is_ready:
                forms = [Chain(form, Rescale()) for form in forms]
            prepared[name] = BothForms(*forms) if len(forms) > 1 else forms[0]
            if steps.intercept and not is_ready:
                prepared[name] = Chain(prepared[name], Intercept(self.constants.intercept))
        use_recipe(nn.ModuleList(prepared.values()), self.recipe)
        return prepared


def _copied(modules: Modules) -> Modules:
    """The library's steps are copied, and what users own is shared."""
    parts = [part for module in modules.values() for part in module.modules()]
    shared: list[Any] = [part for part in parts if not _holds(part, Step)]
    shared += [part.sample for part in parts if isinstance(part, Bilinear)]
    return copy.deepcopy(modules, {id(each): each for each in shared})


def _starts_with_network(module: nn.Module) -> bool:
    """Whether the numbers go straight to weights, which may have been trained on either form."""
    first = first_link(module)
    reads_numbers = getattr(first, "reads", None) in (None, "numbers") and not takes_pairs(first)
    is_own = isinstance(first, Composite) or isinstance(module, NetworkInputs | IfNumbers)
    return reads_numbers and not is_own and next(first.parameters(), None) is not None


def _holds(module: nn.Module, kind: type) -> bool:
    return any(isinstance(part, kind) for part in module.modules())


def _require_usable(encoder: RowEncoder, rows: int) -> None:
    if not encoder.width and encoder.text is None:
        unused = ", ".join(map(repr, encoder.layout.left_out))
        advice = f"; if {unused} is text, name it as the text column (`text`)" if unused else ""
        raise ValueError(f"the table has no column of numbers or categories to learn from{advice}")
    width = encoder.width + (0 if encoder.late is None else encoder.late.width)
    require_within(5 * MAX_CELLS, rows * width, "the one-hot table", "cells")

"""The one way from contexts to features, for jobs, `Bandit` and the ranking of logs."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbandits import kernels
from torchbandits.devices import require_memory
from torchbandits.editions import FIRST_EDITION
from torchbandits.features.bank import FeatureBank, flatten
from torchbandits.features.described import Descriptions, describe
from torchbandits.features.encoders.pretrained import Pretrained
from torchbandits.features.encoders.surroundings import uncached
from torchbandits.features.fused import FusedMaps
from torchbandits.features.inputs.actions import ActionColumns, Split
from torchbandits.features.inputs.batches import as_contexts, holds_rows
from torchbandits.features.inputs.contexts import Contexts, Kind
from torchbandits.features.inputs.rows import RowEncoder
from torchbandits.features.maps.compose import BATCH, Chain
from torchbandits.features.maps.families import with_defaults
from torchbandits.features.maps.learned import NetworkInputs
from torchbandits.features.maps.robust import RobustRescale
from torchbandits.features.maps.steps import Constant, Fitted, Intercept, Rescale, Step
from torchbandits.features.preparation import Preparation
from torchbandits.limits import MAX_CELLS, require_within
from torchbandits.problem import Layout
from torchbandits.randomness import seeded_generator
from torchbandits.recipe import Recipe
from torchbandits.state import Tensors, prefixed, under

Modules = dict[str, nn.Module]

INTERCEPT = 0.3  # beside features of mean square length 1
FIT_ROWS = 1_024  # of a sample, from which the maps take their statistics
BLOCK = 32 * BATCH  # rows evaluated at a time, which bounds the memory of hidden layers


class Pipeline:
    """Encodes rows, runs the maps, prepares their output, and appends the late columns.

    Statistics change in `fit`, `fit_early` and `review`, and never by evaluating. The library's
    steps in `maps` are copied, so the user's stay as they were. Where each input is a context
    joined to an action, `actions` says which part is the action. Encoders follow `device`, if one
    is given.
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
        self.recipe = recipe or Recipe()
        self.preparation, self.dtype, self.device = preparation, dtype, device or "cpu"
        self.places_encoders = device is not None
        self.rows, self.actions = RowEncoder(text, preparation), actions
        self.bank = self._bank(_prepared(flatten(maps), preparation))
        self._fused: FusedMaps | None = None

    @classmethod
    def for_data_set(
        cls,
        contexts: Any,
        features: Mapping[str, Any] | None,
        preparation: Preparation,
        text: str | None = None,
        seed: int = 0,
        fit_rows: Tensor | None = None,
        **options: Any,
    ) -> tuple[Self, Contexts]:
        """A pipeline that is fitted to `contexts`, and those encoded. None takes default maps."""
        if holds_rows(contexts):
            kind: Kind = "numbers" if text is None else "texts"
        else:
            kind = (contexts := as_contexts(contexts)).kind
        maps = with_defaults(features, kind, seed, preparation.edition)
        pipeline = cls(maps, preparation, text, **options)
        return pipeline, pipeline.fit(contexts, seed, fit_rows)

    @property
    def modules(self) -> Modules:
        return dict(zip(self.bank.names, self.bank.maps, strict=True))

    @property
    def late_width(self) -> int:
        return 0 if self.rows.late is None else self.rows.late.width

    @property
    def has_statistics(self) -> bool:
        """Whether any feature depends on statistics of the contexts."""
        return bool(self.rows.numeric) or any(_holds(m, Fitted) for m in self.bank.maps)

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

    def fit(self, sample: Any, seed: int = 0, fit_rows: Tensor | None = None) -> Contexts:
        """Take the statistics from a sample, for good, and return it encoded.

        Rows are encoded by all of it, and the maps are fitted to `fit_rows` or to a seeded draw.
        """
        if holds_rows(sample):
            _require_usable(self.rows.fit(sample), len(sample))
        contexts = self.encode(sample)
        if fit_rows is None:
            generator = seeded_generator(seed, "fit")
            fit_rows = torch.randperm(len(contexts), generator=generator, device="cpu")[:FIT_ROWS]
        self.bank.fit(contexts.take(fit_rows))
        return contexts

    def fit_early(self, batch: Any, columns_like: "Pipeline | None" = None) -> None:
        """Give a fresh pipeline the statistics of a stream's first contexts."""
        if holds_rows(batch):
            self.rows.fit_open(batch, None if columns_like is None else columns_like.rows)
        self.bank(self.encode(batch), adapt=True)

    def review(self, batch: Any) -> bool:
        """Take in what was zero until these contexts came. Says if any feature has changed."""
        if type(batch) is np.ndarray and self._fused is not None and self._fused.is_calm(batch):
            return False
        placed = holds_rows(batch) and self.rows.review(batch)
        with uncached():
            woke = self.bank.review(self.encode(batch))
        if woke:
            self._fused = None
        return woke or placed

    def encode(self, batch: Any) -> Contexts:
        return self.rows(batch) if holds_rows(batch) else as_contexts(batch)

    def __call__(self, batch: Any) -> Tensor:
        """`[batch, layout.columns]`"""
        contexts = self.encode(batch)
        return self._with_late(self.bank(contexts), contexts)

    def arrays(self, batch: Any) -> np.ndarray:
        """The same on the host, and quicker for a few vectors or rows on a CPU."""
        fused = self._fused if len(batch) <= BATCH and kernels.kernels_enabled() else None
        if fused is not None and type(batch) is np.ndarray and (found := fused(batch)) is not None:
            return found
        contexts = self.encode(batch)
        numbers = contexts.numbers if contexts.kind == "numbers" else None
        if (
            fused is not None
            and numbers is not None
            and (found := fused(numbers.numpy())) is not None
        ):
            return self._with_late(torch.from_numpy(found), contexts).numpy()
        columns = self(contexts).cpu().numpy()
        # In the first edition, statistics move while contexts come.
        settled = self.preparation.edition != FIRST_EDITION
        if (
            self._fused is None
            and numbers is not None
            and settled
            and kernels.applies(self.bank.like)
        ):
            self._fused = FusedMaps(self.bank, tuple(numbers.shape[1:]))
            return self.arrays(batch)  # rounding must not depend on which call came first
        return columns

    def _with_late(self, columns: Tensor, contexts: Contexts) -> Tensor:
        if contexts.late is None:
            return columns
        late, own = contexts.late.to(columns), int(self.bank.widths.sum())
        if self.preparation.unit_length:  # a late column gets the share of an early one
            late = late / max(len(self.rows.numeric) + len(self.rows.slots), 1) ** 0.5
        return torch.cat([columns[:, :own], late, columns[:, own:]], -1)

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
        """Other maps, with no statistics yet, on a copy of this encoding of rows."""
        other = copy.copy(self)
        other.rows = copy.deepcopy(self.rows)
        return other.with_modules(_prepared(flatten(maps), self.preparation))

    def with_modules(self, modules: Modules) -> Self:
        """Maps that are prepared already, on this encoding of rows."""
        other = copy.copy(self)
        other.bank, other._fused = self._bank(modules), None
        other.bank.seen = self.bank.seen
        return other

    def stored(self) -> Tensors:
        """What the maps have taken from the contexts. Their own weights are the user's to keep."""
        state = prefixed("rows/", self.rows.state_dict())
        for name, step in self._fitted_steps().items():
            state |= prefixed(name, step.state_dict())
        state["seen"] = torch.tensor(self.bank.seen, device="cpu")
        return {name: tensor.clone() for name, tensor in state.items()}  # maps share steps

    def restore(self, state: Tensors) -> None:
        self.rows.load_state_dict(under("rows/", state), assign=True)
        self.bank.seen = int(state["seen"])
        for name, step in self._fitted_steps().items():
            saved = under(name, state)
            if saved.keys() == step.state_dict().keys():  # or it is another map
                step.load_state_dict(saved, assign=True)
                step.to(self.device)

    def _fitted_steps(self) -> dict[str, Fitted]:
        return {
            f"{number}/{path}/": step
            for number, module in enumerate(self.bank.maps)
            for path, step in module.named_modules()
            if isinstance(step, Fitted)
        }

    def _bank(self, modules: Modules) -> FeatureBank:
        bank = FeatureBank(modules, self.preparation.unit_length, dtype=self.dtype)
        bank.rows = self.rows
        bank.split = None if self.actions is None else Split(self.actions, self.rows)
        for part in bank.modules() if self.places_encoders else ():
            if isinstance(part, Pretrained):
                part.follow(self.device)
        return bank.to(self.device)


def _prepared(modules: Modules, preparation: Preparation) -> Modules:
    """Copies of the library's steps around the user's own modules, with the output's steps.

    A map that takes statistics of its own is trusted to have centred what it should. Any other
    needs an intercept once it is centred, or it could not say that an arm is better on average.
    """
    rescale = Rescale if preparation.edition == FIRST_EDITION else RobustRescale
    parts = [part for module in modules.values() for part in module.modules()]
    stand_ins: dict[int, Any] = {id(part): part for part in parts if not _holds(part, Step)}
    stand_ins |= {id(part): rescale() for part in parts if type(part) is Rescale and not part.seen}

    def finished(module: nn.Module) -> nn.Module:
        steps: list[nn.Module] = [rescale()] if preparation.centre_outputs else []
        steps += [Intercept(INTERCEPT)] if preparation.intercept else []
        is_ready = isinstance(module, Constant | NetworkInputs) or _holds(module, Fitted)
        return Chain(module, *steps) if steps and not is_ready else module

    return {name: finished(module) for name, module in copy.deepcopy(modules, stand_ins).items()}


def _holds(module: nn.Module, kind: type) -> bool:
    return any(isinstance(part, kind) for part in module.modules())


def _require_usable(encoder: RowEncoder, rows: int) -> None:
    unused = ", ".join(repr(name) for name, slots in encoder.slots.items() if not slots)
    if not encoder.width and encoder.text is None:
        advice = f"; if {unused} is text, name it as the text column (`text`)" if unused else ""
        raise ValueError(f"the table has no column of numbers or categories to learn from{advice}")
    if unused:
        warnings.warn(f"left out {unused}: nearly every row has a value of its own", stacklevel=2)
    width = encoder.width + (0 if encoder.late is None else encoder.late.width)
    require_within(5 * MAX_CELLS, rows * width, "the one-hot table", "cells")

"""A bandit's contexts to the bank's columns, from the first context on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.candidates import Modules
from torchbandits.bandit.contexts import Context, form_of
from torchbandits.bandit.settings import DTYPES, Settings
from torchbandits.bandit.storage import Tensors, prefixed, under
from torchbandits.features import FeatureBank
from torchbandits.features.batches import holds_rows
from torchbandits.features.described import describe
from torchbandits.features.steps import WARM_UP, Fitted
from torchbandits.problem import Layout

FIT_ROWS = 1_024  # of a sample, from which the maps take their means and spreads
LARGEST_FEATURE = 1e12  # without standardising; sums of their squares must fit in float32


class Maps:
    """`first` is the first context. Later ones must be of its form: all strings, say."""

    def __init__(
        self, modules: Modules, first: Context, settings: Settings, device: torch.device
    ) -> None:
        self.first, self.form, self.settings = first, form_of(first), settings
        bank = FeatureBank(modules, settings.standardise, settings.text, DTYPES[settings.dtype])
        self.bank = bank.to(device)

    @property
    def modules(self) -> Modules:
        return dict(zip(self.bank.names, self.bank.maps, strict=True))

    @property
    def adapts(self) -> bool:
        """Whether any feature depends on statistics of the contexts."""
        return bool(self._fitted_steps() or self.bank.rows.numeric)

    def catch_up(self, contexts: Sequence[Context], arms: Arms) -> None:
        """Take statistics from past contexts, which the encoding of rows has counted already."""
        for turn, context in enumerate(contexts or [self.first]):
            inputs = _batch([arms.one_input(context, turn)])
            self.bank(self.bank.rows(inputs) if holds_rows(inputs) else inputs, adapt=True)

    def fit(self, sample: Sequence[Context], arms: Arms) -> None:
        """Settle the statistics on contexts spread evenly over `sample`."""
        self._check_forms(sample)
        count = min(FIT_ROWS, max(len(sample), len(arms.features or ())))
        contexts = [sample[step * len(sample) // count] for step in range(count)]
        self.bank.fit(_batch([arms.one_input(c, turn) for turn, c in enumerate(contexts)]))

    def columns(self, contexts: Sequence[Context], arms: Arms, adapt: bool = False) -> Tensor:
        """`[contexts, arms or 1, columns]`. With `adapt` they count toward the statistics."""
        self._check_forms(contexts)
        inputs = _batch([row for context in contexts for row in arms.inputs(context)])
        if adapt and arms.features is not None and self.bank.seen < WARM_UP:
            # One row each, or the statistics would settle on the first few contexts.
            self._evaluate(inputs, adapt=False)
            rows = [arms.one_input(c, turn) for turn, c in enumerate(contexts, self.bank.seen)]
            self.bank(_batch(rows), adapt=True)
            adapt = False
        columns = self._evaluate(inputs, adapt)
        return columns.view(len(contexts), -1, columns.shape[-1])

    def layout(self, arms: Arms) -> tuple[Layout, Tensor | None]:
        """With descriptions, maps of text have twins, and θ₀ is `[models, arms, width]`."""
        layout = self.bank.layout
        if arms.descriptions is None:
            return layout, None
        if not self.bank.of_texts([str(arms.names[0])]):  # zeros, to keep the described defaults
            return layout, self.bank.like.new_zeros(layout.models, len(arms.names), layout.width)
        texts = {str(arm): text for arm, text in arms.descriptions.items()}
        return describe(self.bank, [str(arm) for arm in arms.names], texts)

    def of(self, modules: Modules) -> "Maps":
        """Other maps on the same encoding of rows. Their widths are not known yet."""
        maps = Maps(modules, self.first, self.settings, self.bank.like.device)
        maps.bank.rows, maps.bank.seen = self.bank.rows, self.bank.seen
        return maps

    def state(self) -> Tensors:
        """What the maps have taken from the contexts. Their own weights are the user's to keep."""
        state = prefixed("rows/", self.bank.rows.state_dict())
        for name, step in self._fitted_steps().items():
            state |= prefixed(name, step.state_dict())
        state["seen"] = torch.tensor(self.bank.seen, device="cpu")
        return {name: tensor.clone() for name, tensor in state.items()}  # maps share steps

    def restore(self, state: Tensors) -> None:
        self.bank.rows.load_state_dict(under("rows/", state), assign=True)
        self.bank.seen = int(state["seen"])
        for name, step in self._fitted_steps().items():
            if saved := under(name, state):  # otherwise it is another map, as the probes will show
                step.load_state_dict(saved, assign=True)
                step.to(self.bank.like.device)

    def _fitted_steps(self) -> dict[str, Fitted]:
        return {
            f"{number}/{path}/": step
            for number, module in enumerate(self.bank.maps)
            for path, step in module.named_modules()
            if isinstance(step, Fitted)
        }

    def _check_forms(self, contexts: Sequence[Context]) -> None:
        for context in contexts:
            if form_of(context) != self.form:
                raise ValueError(
                    f"this context is {form_of(context)}, and the first was {self.form}"
                )

    def _evaluate(self, inputs: Any, adapt: bool) -> Tensor:
        columns = self.bank(inputs, adapt)
        if not self.settings.standardise and columns.abs().max() > LARGEST_FEATURE:
            raise ValueError(f"a feature is above {LARGEST_FEATURE:g}: set standardise=True")
        return columns


def _batch(inputs: list[Context]) -> Any:
    if len(inputs) == 1 and isinstance(inputs[0], np.ndarray):
        return torch.from_numpy(inputs[0][None])
    return inputs

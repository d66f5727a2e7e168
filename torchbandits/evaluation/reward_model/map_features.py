"""Running a ranking's maps on a log's rows, one map at a time."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchbandits.evaluation.reward_model.design import Features
from torchbandits.features.contexts import Contexts
from torchbandits.features.maps.compose import Composite
from torchbandits.features.maps.steps import Step
from torchbandits.features.pipeline import Pipeline

MOST_SHARED = 2**30  # bytes


def features_by_map(pipeline: Pipeline, inputs: Contexts) -> dict[str, Features]:
    """Maps that share an encoder are run together instead, if all their columns can be held."""
    layout, modules = pipeline.layout()[0], pipeline.modules
    if _share_a_module(pipeline) and 4 * len(inputs) * layout.columns <= MOST_SHARED:
        columns = pipeline.evaluate(inputs, torch.arange(len(inputs), device="cpu")).cpu()
        pairs = zip(layout.names, layout.index.cpu(), strict=True)
        return {name: partial(_among, columns, index[index >= 0]) for name, index in pairs}
    alone = {name: pipeline.with_modules({name: modules[name]}) for name in layout.names}
    return {name: partial(_run, each, inputs) for name, each in alone.items()}


def with_slots(features: Features | None, slot: Tensor | None) -> Features | None:
    """A column for each position joins the features, so that no map is credited with its effect."""
    if slot is None:
        return features
    positions = torch.arange(int(slot.max()) + 1, device="cpu")

    def joined(rows: Tensor) -> Tensor:
        flags = (slot[rows, None] == positions).float()
        return flags if features is None else torch.cat([features(rows).cpu(), flags], -1)

    return joined


def _share_a_module(pipeline: Pipeline) -> bool:
    """The library's own steps cost too little to count."""
    parts = (part for module in pipeline.modules.values() for part in module.modules())
    uses = Counter(id(part) for part in parts if not isinstance(part, Step | Composite))
    return max(uses.values(), default=0) > 1


def _among(columns: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return columns[rows[:, None], index]


def _run(pipeline: Pipeline, inputs: Contexts, rows: Tensor) -> Tensor:
    with suppress(ValueError):  # looking up the rows' names is slow, and only an error needs them
        return pipeline(replace(inputs, names=None).take(rows))
    return pipeline(inputs.take(rows))

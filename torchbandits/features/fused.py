"""A bank's maps on a few vectors, with as little as possible around the modules themselves."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy import ascontiguousarray, empty, ndarray
from torch import Tensor, nn

from torchbandits import kernels
from torchbandits.features.bank import FeatureBank
from torchbandits.features.contexts import Contexts
from torchbandits.features.maps.compose import (
    BATCH,
    BothForms,
    Concatenate,
    Evaluation,
    RawRow,
    cast_for,
    first_weight,
    keeps_length,
    links_of,
    takes_pairs,
)
from torchbandits.features.maps.steps import Fitted, Intercept, Scale, Step

MOST_WEIGHTS = 4_096  # of a linear layer whose product takes far less time than calling it


class FusedMaps:
    """Gives what `bank` does, for as long as its statistics stay as they are.

    The maps are unrolled into a list of calls, with those that they share made once. The library's
    steps run on arrays where they can, and those that end the maps run in one kernel. On any fault
    it returns None, and the bank then names it.
    """

    def __init__(
        self,
        bank: FeatureBank,
        shape: tuple[int, ...],
        bounded: bool = False,
        has_raw: bool = False,
    ) -> None:
        """`bank` has read contexts of this `shape`, so it knows its widths."""
        self.bank, self.shape, self.like = bank, shape, bank.like
        self.dtype, self.has_raw = bank.like.numpy().dtype, has_raw
        unit = np.array([bank.unit_length and not keeps_length(m) for m in bank.maps])
        # Each call's result is the next slot, after those of the contexts and of their raw form.
        self.calls: list[tuple[Callable[[Any], Any], int | slice]] = []  # with its input's slot
        self.calls_modules = False
        self.outputs: list[int] = []  # each map's slot
        self._slots: dict[tuple[int, int], int] = {}
        self._layers: dict[int, tuple[SmallLayers, int]] = {}  # by their input, with their slot
        self._rows: set[int] = set()  # the slots that hold arrays `[batch, width]` of `dtype`
        self._inputs: dict[Fitted, int] = {}  # the slot that each fitted step reads
        scalings, constants, self.widths = [], [], []
        for module, width in zip(bank.maps, bank.widths.tolist(), strict=True):
            links, scale, constant = _split(self._unrolled(module))
            self.outputs.append(self._slot(links))
            self._inputs |= {} if scale is None else {scale: self.outputs[-1]}
            self.widths.append(width - len(constant))
            scalings.append(_scaling(scale, self.widths[-1]))
            constants += [0.0] * self.widths[-1] + constant
        self.ends = np.array([self.widths, bank.widths.tolist()]).cumsum(1)
        self.constants = np.zeros(bank.layout.columns, self.dtype)
        self.constants[: len(constants)] = constants
        scaling = ascontiguousarray(np.concatenate(scalings, 1), self.dtype)
        self.ending = kernels.packs.Pack(
            scaling=scaling, ends=self.ends, constants=self.constants, unit=unit
        )
        steps = (part for part in bank.maps.modules() if isinstance(part, Fitted))
        ranges = {step: step.usual_range(bounded) for step in steps}
        self.ranges = {s: ascontiguousarray(r, float) for s, r in ranges.items() if r is not None}
        self.sees_all = all(
            step in self._inputs if step in self.ranges else not step.has_quiet for step in ranges
        )
        self.finish, self.is_direct = kernels.features.finish, self.outputs == [0]
        self.most_rows = BATCH if self.calls_modules else math.inf  # as the bank promises them

    def __call__(self, numbers: ndarray, raw: ndarray | None = None) -> ndarray | None:
        """`[batch, *shape]` -> `[batch, columns]`"""
        if numbers.shape[1:] != self.shape:
            return None
        flat = numbers if numbers.ndim == 2 else numbers.reshape(len(numbers), -1)
        if not self.is_direct:
            values = self._run(numbers, flat, self.outputs, raw) or []
            if [each.shape for each in values] != [(len(flat), width) for width in self.widths]:
                return None
            flat = np.concatenate(values, 1)
        flat = ascontiguousarray(flat, self.dtype)
        columns = empty((len(flat), len(self.constants)), self.dtype)
        return columns if self.finish(self.ending, flat, columns) else None

    def is_calm(self, numbers: ndarray) -> bool:
        """Whether a review of these contexts is sure to change nothing."""
        if numbers.shape[1:] != self.shape or not self.sees_all:
            return False
        slots, rows = [self._inputs[step] for step in self.ranges], len(numbers)
        flat = numbers.reshape(rows, -1)
        values = self._run(numbers, flat, slots) if any(slots) else [flat] * len(slots)
        return values is not None and all(
            kernels.features.most_outside(ascontiguousarray(x.reshape(rows, -1), self.dtype), usual)
            < step.constants.fewest_to_change
            for (step, usual), x in zip(self.ranges.items(), values, strict=True)
        )

    def _run(
        self, numbers: ndarray, flat: ndarray, slots: list[int], raw: ndarray | None = None
    ) -> list[ndarray] | None:
        """The values in `slots`, as arrays."""
        if not math.isfinite(np.vdot(flat, flat)):
            return None
        values: list[Any] = [numbers, raw]
        try:
            with self.bank.evaluating() if self.calls_modules else nullcontext():
                for call, source in self.calls:
                    values.append(call(values[source]))
            return [_array(values[slot]) if slot else flat for slot in slots]
        except Exception:
            return None

    def _unrolled(self, module: nn.Module) -> list[nn.Module]:
        if isinstance(module, BothForms) and not self.has_raw:
            return self._unrolled(module.parts[0])
        if links := links_of(module):
            return [leaf for link in links for leaf in self._unrolled(link)]
        return [] if type(module) is nn.Identity else [module]

    def _slot(self, links: list[nn.Module]) -> int:
        slot = 0
        for link in links:
            if (id(link), slot) not in self._slots:
                self._slots[id(link), slot] = self._add(link, slot)
            slot = self._slots[id(link), slot]
        return slot

    def _add(self, module: nn.Module, source: int) -> int:
        if isinstance(module, RawRow):
            return 1
        if isinstance(module, BothForms):
            forms = [self._slot(self._unrolled(part)) for part in module.parts]
            self.calls.append((partial(_joined, module, forms, self.like), slice(None)))
            return len(self.calls) + 1
        if isinstance(module, Fitted):
            self._inputs[module] = source
        quick = module.on_arrays(self.like) if isinstance(module, Step) else None
        if quick is np.asarray and source in self._rows:
            return source
        call: Callable[[Any], Any]
        if quick is None:
            self.calls_modules, call = True, partial(_on_tensor, self._call_on_tensors(module))
        else:
            call = quick if source in self._rows else partial(_on_rows, quick, self.dtype)
            self._rows.add(len(self.calls) + 2)
        if is_small_layer(module, self.like.dtype):
            if source not in self._layers:
                self.calls.append((layers := SmallLayers(self.dtype), source))
                self._layers[source] = layers, len(self.calls) + 1
            layers, source = self._layers[source]
            call = layers.add(module, call)
        self.calls.append((call, source))
        return len(self.calls) + 1

    def _call_on_tensors(self, module: nn.Module) -> Callable[[Any], Any]:
        like, split = self.like, self.bank.split
        if split is not None and any(map(takes_pairs, module.modules())):
            return lambda x: Evaluation(like, split=split).run(module, Contexts(x))
        if isinstance(module, Concatenate):
            return lambda x: Evaluation(like).run(module, x)
        if isinstance(module, Step):
            return lambda x: module.forward((x if x.ndim == 2 else x.reshape(len(x), -1)).to(like))
        if first_weight(module) is None:
            return lambda x: module(x.clone() if isinstance(x, Tensor) else x)
        return lambda x: module(cast_for(x, module) if isinstance(x, Tensor) else x)


def _on_rows(call: Callable[[ndarray], ndarray], dtype: np.dtype, x: Tensor | ndarray) -> ndarray:
    return call(ascontiguousarray(_array(x).reshape(len(x), -1), dtype))


def _on_tensor(call: Callable[[Any], Any], x: Any) -> Any:
    return call(torch.from_numpy(x) if type(x) is ndarray else x)


def _array(values: Tensor | ndarray) -> ndarray:
    return values if isinstance(values, ndarray) else values.numpy()


def _joined(module: BothForms, slots: list[int], like: Tensor, values: list[Any]) -> Tensor:
    return module.join([torch.as_tensor(values[slot]).to(like) for slot in slots])


def _split(links: list[nn.Module]) -> tuple[list[nn.Module], Scale | None, list[float]]:
    """The links to call, and the scaling and the intercept that end the chain."""
    constant = [last.value] if links and type(last := links[-1]) is Intercept else []
    links = links[: len(links) - len(constant)]
    if links and isinstance(scale := links[-1], Scale) and not len(scale.ramps):
        return links[:-1], scale, constant
    return links, None, constant


def _scaling(scale: Scale | None, width: int) -> ndarray:
    """`[3, width]`"""
    if scale is None:
        return np.repeat([[0.0], [1.0], [np.inf]], width, 1)
    return np.broadcast_to(scale.scaling.numpy(), (3, width))


def is_small_layer(layer: nn.Module, dtype: torch.dtype) -> bool:
    if type(layer) is not nn.Linear or layer.weight.numel() > MOST_WEIGHTS:
        return False
    parts = [part.data for part in layer.parameters()]
    plain = all(part.dtype == dtype and part.is_contiguous() for part in parts)
    shapes = [(layer.out_features, layer.in_features), (layer.out_features,)]
    return plain and [part.shape for part in parts] == shapes and kernels.applies(*parts)


class SmallLayers:
    """Layers that read one input, in one kernel on views of their weights.

    Torch takes over where a layer has a hook, or its weights have been replaced.
    """

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.layers = dtype, list[Any]()
        self.in_torch: list[Callable[[Any], Any]] = []

    def add(self, layer: nn.Module, in_torch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Returns what picks this layer's output from the result of a call."""
        self.layers.append(layer)
        self.in_torch.append(in_torch)
        return itemgetter(len(self.layers) - 1)

    def __call__(self, x: Any) -> list[Any]:
        views, shapes, ends, hooks, places = self._found
        fits = type(x) is ndarray and x.dtype == self.dtype and {x.shape} == shapes
        if not fits or any(hooks) or self._places() != places:
            return [call(x) for call in self.in_torch]
        out = empty((1, ends[-1]), self.dtype)
        kernels.features.affine(views, ascontiguousarray(x), out)
        return [out[:, start:stop] for start, stop in pairwise(ends)]

    @cached_property
    def _found(self) -> tuple[Any, ...]:
        layers = self.layers
        views = [{name: x.detach().numpy() for name, x in y.named_parameters()} for y in layers]
        return (
            kernels.packs.Pack(layers=[kernels.packs.Pack(**each) for each in views]),
            {(1, each.in_features) for each in layers},
            list(accumulate((each.out_features for each in layers), initial=0)),
            [hooks for each in layers for hooks in (each._forward_hooks, each._forward_pre_hooks)],
            self._places(),
        )

    def _places(self) -> list[int]:
        return [part.data_ptr() for each in self.layers for part in each._parameters.values()]

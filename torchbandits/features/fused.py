"""A bank's maps on a few vectors, with as little as possible around the modules themselves."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torchbandits import kernels
from torchbandits.features.bank import FeatureBank
from torchbandits.features.inputs.actions import takes_pairs
from torchbandits.features.inputs.contexts import Contexts
from torchbandits.features.maps.compose import (
    Concatenate,
    Evaluation,
    cast_for,
    first_weight,
    links_of,
)
from torchbandits.features.maps.distances import keeps_length
from torchbandits.features.maps.robust import FEWEST_TO_WAKE, RobustScale
from torchbandits.features.maps.steps import Intercept, Step
from torchbandits.features.small_layers import SmallLayers, is_small_layer


class FusedMaps:
    """Gives what `bank` does, for as long as its statistics stay as they are.

    The maps are unrolled into a list of calls, with those that they share made once. The library's
    steps run on arrays where they can, and those that end the maps run in one kernel. On any fault
    it returns None, and the bank then names it.
    """

    def __init__(self, bank: FeatureBank, shape: tuple[int, ...]) -> None:
        """`bank` has read contexts of this `shape`, so it knows its widths."""
        self.bank, self.shape, self.like = bank, shape, bank.like
        self.dtype = bank.like.numpy().dtype
        self.unit = np.array([bank.unit_length and not keeps_length(m) for m in bank.maps])
        self.calls: list[tuple[Callable[[Any], Any], int]] = []  # each with its input's slot
        self.calls_modules = False
        self.outputs: list[int] = []  # each map's slot; the contexts are slot 0
        self._slots: dict[tuple[int, int], int] = {}
        self._layers: dict[int, tuple[SmallLayers, int]] = {}  # by their input, with their slot
        scalings, constants, self.widths = [], [], []
        for module, width in zip(bank.maps, bank.widths.tolist(), strict=True):
            links, scale, constant = _split(_unrolled(module))
            self.outputs.append(self._slot(links))
            self.widths.append(width - len(constant))
            scalings.append(_scaling(scale, self.widths[-1]))
            constants += [0.0] * self.widths[-1] + constant
        self.scaling = np.concatenate(scalings, 1).astype(self.dtype)
        self.ends = np.array([self.widths, bank.widths.tolist()]).cumsum(1)
        self.constants = np.zeros(bank.layout.columns, self.dtype)
        self.constants[: len(constants)] = constants
        self.quiet = self._quiet_inputs() if bank.seen else None
        self.finish = kernels.features.finish

    def __call__(self, numbers: ndarray) -> ndarray | None:
        """`[batch, *shape]` -> `[batch, columns]`"""
        if numbers.shape[1:] != self.shape:
            return None
        raw = numbers if numbers.ndim == 2 else numbers.reshape(len(numbers), -1)
        if self.outputs != [0]:
            if (values := self._run(numbers, raw)) is None:
                return None
            raw = np.concatenate([values[slot] for slot in self.outputs], 1)
        raw = np.ascontiguousarray(raw, self.dtype)
        columns = np.empty((len(raw), len(self.constants)), self.dtype)
        is_finite = self.finish(raw, self.scaling, self.ends, self.constants, self.unit, columns)
        return columns if is_finite else None

    def is_calm(self, numbers: ndarray) -> bool:
        """Whether a review of these contexts is sure to change nothing."""
        if self.quiet is None or numbers.shape[1:] != self.shape:
            return False
        flat = numbers.reshape(len(numbers), -1)
        return all(
            (flat[:, columns].astype(self.dtype) != usual).sum(0).max() < FEWEST_TO_WAKE
            for columns, usual in self.quiet
        )

    def _quiet_inputs(self) -> list[tuple[ndarray, ndarray]] | None:
        """For each step with quiet columns, those and their values; None if it reads a module."""
        firsts = {id(links[0]) for module in self.bank.maps if (links := _unrolled(module))}
        steps = [part for part in self.bank.maps.modules() if getattr(part, "has_quiet", False)]
        if not all(isinstance(step, RobustScale) and id(step) in firsts for step in steps):
            return None
        masks = [(step.get_buffer("quiet").numpy(), step.get_buffer("shift")) for step in steps]
        return [(quiet.nonzero()[0], shift.numpy()[quiet]) for quiet, shift in masks]

    def _run(self, numbers: ndarray, flat: ndarray) -> Any:
        """The value in each slot that ends a map, as an array."""
        if not math.isfinite(np.vdot(flat, flat)):
            return None
        values: list[Any] = [numbers]
        try:
            with self.bank.evaluating() if self.calls_modules else nullcontext():
                for call, source in self.calls:
                    values.append(call(values[source]))
            arrays = {slot: _array(values[slot]) if slot else flat for slot in self.outputs}
        except Exception:
            return None
        shapes = zip(self.outputs, self.widths, strict=True)
        return arrays if all(arrays[slot].shape == (len(flat), w) for slot, w in shapes) else None

    def _slot(self, links: list[nn.Module]) -> int:
        slot = 0
        for link in links:
            if (id(link), slot) not in self._slots:
                self._slots[id(link), slot] = self._add(link, slot)
            slot = self._slots[id(link), slot]
        return slot

    def _add(self, module: nn.Module, source: int) -> int:
        call = self._call(module)
        if is_small_layer(module, self.like.dtype):
            if source not in self._layers:
                self.calls.append((layers := SmallLayers(self.dtype), source))
                self._layers[source] = layers, len(self.calls)
            layers, source = self._layers[source]
            call = layers.add(module, call)
        self.calls.append((call, source))
        return len(self.calls)

    def _call(self, module: nn.Module) -> Callable[[Any], Any]:
        if isinstance(module, Step) and (quick := module.on_arrays(self.like)):
            return lambda x: quick(np.ascontiguousarray(_array(x).reshape(len(x), -1), self.dtype))
        self.calls_modules, call = True, self._call_on_tensors(module)
        return lambda x: call(torch.from_numpy(x) if type(x) is ndarray else x)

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


def _array(values: Tensor | ndarray) -> ndarray:
    return values if isinstance(values, ndarray) else values.numpy()


def _unrolled(module: nn.Module) -> list[nn.Module]:
    if links := links_of(module):
        return [leaf for link in links for leaf in _unrolled(link)]
    return [] if type(module) is nn.Identity else [module]


def _split(links: list[nn.Module]) -> tuple[list[nn.Module], RobustScale | None, list[float]]:
    """The links to call, and the scaling and the intercept that end the chain."""
    constant = [last.value] if links and type(last := links[-1]) is Intercept else []
    links = links[: len(links) - len(constant)]
    if links and isinstance(scale := links[-1], RobustScale):
        return links[:-1], scale, constant
    return links, None, constant


def _scaling(scale: RobustScale | None, width: int) -> ndarray:
    """`[3, width]`"""
    if scale is None:
        return np.repeat([[0.0], [1.0], [np.inf]], width, 1)
    return np.broadcast_to(scale.scaling.numpy(), (3, width))

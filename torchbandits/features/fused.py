"""A bank's maps on a few vectors, with as little as possible around the modules themselves."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torchbandits import kernels
from torchbandits.features.bank import FeatureBank
from torchbandits.features.inputs.actions import takes_pairs
from torchbandits.features.inputs.contexts import Contexts
from torchbandits.features.maps.compose import Concatenate, Evaluation, cast_for, links_of
from torchbandits.features.maps.robust import RobustScale
from torchbandits.features.maps.steps import Intercept, Step


class FusedMaps:
    """Gives what `bank` does, for as long as its statistics stay as they are.

    The maps are unrolled into a list of calls, with those that they share made once. The steps
    that end them run in one kernel. On any fault it returns None, and the bank then names it.
    """

    def __init__(self, bank: FeatureBank, shape: tuple[int, ...]) -> None:
        """`bank` has read contexts of this `shape`, so it knows its widths."""
        self.bank, self.shape, self.like = bank, shape, bank.like
        self.dtype, self.unit = bank.like.numpy().dtype, bank.unit_length
        self.calls: list[tuple[Callable[[Tensor], Any], int]] = []  # each with its input's slot
        self.outputs: list[int] = []  # each map's slot; the contexts are slot 0
        self._slots: dict[tuple[int, int], int] = {}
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
        self.finish = kernels.features.finish

    def __call__(self, numbers: ndarray) -> ndarray | None:
        """`[batch, *shape]` -> `[batch, columns]`"""
        if numbers.shape[1:] != self.shape:
            return None
        values = [numbers.reshape(len(numbers), -1)]
        if self.calls and (values := self._run(numbers, values[0])) is None:
            return None
        parts = [values[slot] for slot in self.outputs]
        raw = np.concatenate(parts, 1) if len(parts) > 1 else parts[0]
        raw = np.ascontiguousarray(raw, self.dtype)
        columns = self.finish(raw, self.scaling, self.ends, self.constants, self.unit)
        return columns if len(columns) else None

    def _run(self, numbers: ndarray, flat: ndarray) -> Any:
        """The value in each slot that ends a map, as an array."""
        if not math.isfinite(np.vdot(flat, flat)):
            return None
        values: list[Any] = [torch.from_numpy(numbers)]
        try:
            with self.bank.evaluating():
                for call, source in self.calls:
                    values.append(call(values[source]))
            arrays = {slot: values[slot].numpy() if slot else flat for slot in self.outputs}
        except Exception:
            return None
        shapes = zip(self.outputs, self.widths, strict=True)
        return arrays if all(arrays[slot].shape == (len(flat), w) for slot, w in shapes) else None

    def _slot(self, links: list[nn.Module]) -> int:
        slot = 0
        for link in links:
            if (id(link), slot) not in self._slots:
                self.calls.append((self._call(link), slot))
                self._slots[id(link), slot] = len(self.calls)
            slot = self._slots[id(link), slot]
        return slot

    def _call(self, module: nn.Module) -> Callable[[Any], Any]:
        like, split = self.like, self.bank.split
        if split is not None and any(map(takes_pairs, module.modules())):
            return lambda x: Evaluation(like, split=split).run(module, Contexts(x))
        if isinstance(module, Concatenate):
            return lambda x: Evaluation(like).run(module, x)
        if isinstance(module, Step):
            return lambda x: module.forward((x if x.ndim == 2 else x.reshape(len(x), -1)).to(like))
        if next(module.parameters(), None) is None:
            return lambda x: module(x.clone() if isinstance(x, Tensor) else x)
        return lambda x: module(cast_for(x, module) if isinstance(x, Tensor) else x)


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
    return np.broadcast_to(torch.stack([scale.shift, scale.gain, scale.limit]).numpy(), (3, width))

"""Linear layers whose products take far less time than calling them."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import nn

from torchbandits import kernels

MOST_WEIGHTS = 4_096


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
        fits = type(x) is np.ndarray and x.dtype == self.dtype and {x.shape} == shapes
        if not fits or any(hooks) or self._places() != places:
            return [call(x) for call in self.in_torch]
        out = np.empty((1, ends[-1]), self.dtype)
        kernels.features.affine(views, np.ascontiguousarray(x), out)
        return [out[:, start:stop] for start, stop in pairwise(ends)]

    @cached_property
    def _found(self) -> tuple[Any, ...]:
        layers = self.layers
        views = [(each.weight.detach().numpy(), each.bias.detach().numpy()) for each in layers]
        return (
            kernels.lists.listed(views),
            {(1, weight.shape[1]) for weight, _ in views},
            list(accumulate((len(weight) for weight, _ in views), initial=0)),
            [hooks for each in layers for hooks in (each._forward_hooks, each._forward_pre_hooks)],
            self._places(),
        )

    def _places(self) -> list[int]:
        return [part.data_ptr() for each in self.layers for part in each._parameters.values()]

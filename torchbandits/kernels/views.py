"""Tensors as the NumPy arrays that kernels take."""

from collections.abc import Callable
from operator import is_
from typing import Any, Generic, TypeVar

from torch import Tensor

Views = TypeVar("Views")


class KeptViews(Generic[Views]):
    """Keeps `make(*tensors)` until a tensor is replaced, since each view costs a microsecond.

    A copy or a pickle of it starts empty: copied views would no longer share memory.
    """

    def __init__(self, make: Callable[..., Views]) -> None:
        self.make = make
        self.kept: tuple[tuple[Tensor, ...], list[int], Views] | None = None

    def __call__(self, *tensors: Tensor) -> Views:
        kept, addresses = self.kept, list(map(Tensor.data_ptr, tensors))
        if kept is None or addresses != kept[1] or not all(map(is_, tensors, kept[0])):
            for tensor in tensors:
                if not tensor.is_contiguous():
                    tensor.data = tensor.contiguous()
            kept = self.kept = tensors, list(map(Tensor.data_ptr, tensors)), self.make(*tensors)
        return kept[2]

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptViews, (self.make,)

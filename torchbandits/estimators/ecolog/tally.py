"""A bounded memory of samples: sums for each distinct feature vector."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from torchbandits.kernels import KeptViews
from torchbandits.state import Stateful


class Tally(Stateful):
    """Keeps the first `slots` distinct vectors of each belief, at O(slots + dim) a sample.

    One more slot takes whatever is not kept, so that adding never branches on a GPU.
    """

    precise = ("_sums",)
    probe: Tensor
    keys: Tensor  # x·probe, which finds a row without comparing every entry; infinite if free
    used: Tensor
    _rows: Tensor
    _sums: Tensor

    def __init__(self, like: Tensor, slots: int, sums: int) -> None:
        """`like` is `[..., dim]`."""
        super().__init__()
        *batch, dim = like.shape
        self.slots = slots
        self._views = KeptViews(_as_arrays)
        probe = torch.arange(2, dim + 2, device=like.device).to(like).sqrt()
        self.register_buffer("probe", probe.expand_as(like).clone(), persistent=False)
        self.register_buffer("keys", like.new_full((*batch, slots + 1), torch.inf))
        self.register_buffer("used", like.new_zeros(*batch, 1, dtype=torch.long))
        self.register_buffer("_rows", like.new_zeros(*batch, slots + 1, dim))
        self.register_buffer("_sums", like.new_zeros(*batch, slots + 1, sums, dtype=torch.float64))

    @property
    def rows(self) -> Tensor:
        """`[..., at most slots, dim]`, with zeros in the free slots."""
        return self._rows[..., : self._in_use(), :]

    @property
    def sums(self) -> Tensor:
        """`[..., as many as rows, sums]`; a view, which may be written to."""
        return self._sums[..., : self._in_use(), :]

    def arrays(self, beliefs: int, dim: int) -> tuple[ndarray, ...]:
        """The probe, keys, slots used, rows and sums, each with one first axis of beliefs."""
        buffers: Any = self._buffers
        arrays = self._views(*buffers.values())
        if arrays[0].shape != (beliefs, dim):
            raise ValueError("the tally's shape does not fit its estimator's")
        return arrays

    def _in_use(self) -> int:
        """Slots past this are free. Finding out would make a GPU wait, and a graph recompile."""
        if not self.used.is_cpu or torch.compiler.is_compiling():
            return self.slots
        return max(int(self.used.max()), 1)

    def add(self, x: Tensor, values: Tensor, active: Tensor | None) -> None:
        """`x` is `[..., dim]`, and `values` is `[..., sums]`."""
        x = x.expand_as(self.probe).unsqueeze(-2)
        key = torch.linalg.vecdot(x, self.probe.unsqueeze(-2))
        distance, nearest = (self.keys[..., : self._in_use()] - key).abs_().min(-1, keepdim=True)
        known = (self._rows.gather(-2, nearest.unsqueeze(-1).expand_as(x)) == x).all(-1)
        known &= distance.isfinite()
        slot = nearest.where(known, self.used)
        if active is not None:
            slot = slot.where(active.unsqueeze(-1), self.slots)
        self.used.add_(slot == self.used).clamp_max_(self.slots)
        self.keys.scatter_(-1, slot, key)
        slot, values = slot.unsqueeze(-1), values.unsqueeze(-2)
        self._rows.scatter_(-2, slot.expand_as(x), x)
        self._sums.scatter_add_(-2, slot.expand_as(values), values)


def _as_arrays(
    probe: Tensor, keys: Tensor, used: Tensor, rows: Tensor, sums: Tensor
) -> tuple[ndarray, ...]:
    beliefs, slots, dim = used.numel(), keys.shape[-1], probe.shape[-1]
    return (
        probe.numpy().reshape(beliefs, dim),
        keys.numpy().reshape(beliefs, slots),
        used.numpy().reshape(beliefs),
        rows.numpy().reshape(beliefs, slots, dim),
        sums.numpy().reshape(beliefs, slots, 5),
    )

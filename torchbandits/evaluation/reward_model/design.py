"""One map's features of a log's rows, held in memory while that is small."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbandits.devices import require_memory

Features = Callable[[Tensor], Tensor]  # rows of the log, `[count]` -> `[count, width]`

BLOCK = 1_024  # rows; the maps' intermediate results then stay in the processor's cache
MOST_HELD = 2**28  # bytes, past which the map runs again for each pass over the rows


class Design:
    """The `features` at `rows`, centred, at a mean square length of 1, and ending in a 1.

    Positions count along `rows`. With no `features`, there is only the column of ones.
    """

    def __init__(self, features: Features | None, rows: Tensor, dtype: Any = np.float32) -> None:
        self.features, self.rows, self.dtype = features or _no_features, rows, np.dtype(dtype)
        self.held: np.ndarray | None = None
        first = self._raw(rows[:BLOCK])
        width = first.shape[1]
        require_memory(f"a map of {width:,} features", 32 * width * min(len(rows), width))
        if len(rows) * width * self.dtype.itemsize <= MOST_HELD:
            self.held = np.empty((len(rows), width + 1), dtype)
        # Sums about a rough centre lose no digits, and a constant column gives exact zeros.
        self.dim, self.rough = width + 1, first[0] + (first - first[0]).mean(0)
        total, squares = np.zeros(self.dim), 0.0
        for start in range(0, len(rows), BLOCK):
            part = slice(start, start + BLOCK)
            out = None if self.held is None else self.held[part]
            x = self._shifted(self._raw(rows[part]) if start else first, out)
            total += np.ones(len(x), dtype) @ x
            squares += float(np.vdot(x, x))
        mean = total / len(rows)
        length = max(squares / len(rows) - float(mean @ mean), 0) ** 0.5 or 1
        self.gain, self.mean = self.dtype.type(1 / length), mean.astype(dtype)
        for start in range(0, 0 if self.held is None else len(rows), BLOCK):
            self._finish(self.at(slice(start, start + BLOCK)))

    def at(self, positions: slice | np.ndarray) -> np.ndarray:
        """`[count, dim]`. For a slice it may be a view, which must not be written to."""
        if self.held is not None:
            return self.held[positions]
        if not len(rows := self.rows[positions]):
            return np.empty((0, self.dim), self.dtype)
        return self._finish(self._shifted(self._raw(rows)))

    def blocks(self, start: int, stop: int) -> Iterator[tuple[slice, np.ndarray]]:
        for first in range(start, stop, 4 * BLOCK):
            part = slice(first, min(first + 4 * BLOCK, stop))
            yield part, self.at(part)

    def _raw(self, rows: Tensor) -> np.ndarray:
        return self.features(rows).cpu().numpy()

    def _shifted(self, raw: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((len(raw), self.dim), self.dtype) if out is None else out
        np.subtract(raw, self.rough, out=out[:, :-1])
        out[:, -1] = 0
        return out

    def _finish(self, x: np.ndarray) -> np.ndarray:
        x -= self.mean
        x *= self.gain
        x[:, -1] = 1
        return x


def _no_features(rows: Tensor) -> Tensor:
    return torch.empty(len(rows), 0, device="cpu")

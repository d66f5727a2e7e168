"""One group lasso over all of a ranking's maps, on a sample of the log's rows."""

import math

import numpy as np
import torch
from torch import Tensor

from torchbandits.data.logs import Log
from torchbandits.devices import require_memory
from torchbandits.estimators.lasso.online import History, OnlineGroupLasso
from torchbandits.problem import Layout
from torchbandits.randomness import seeded_generator

ROWS_PER_ARM = 400
MOST_ROWS = 20_000
MARGIN = 1.2  # over σ/√n, the penalty at which a map of noise would enter


class LassoSample:
    """Fill `columns_of` with each map's features at `rows`, and then ask for the `norms`."""

    def __init__(self, log: Log, layout: Layout, seed: int) -> None:
        drawn = torch.randperm(len(log), generator=seeded_generator(seed, "lasso"), device="cpu")
        self.log, self.rows = log, drawn[: min(MOST_ROWS, ROWS_PER_ARM * len(log.arms))]
        widths = (layout.index >= 0).sum(-1).tolist()
        self.layout = Layout.side_by_side(list(layout.names), widths)  # no column is shared
        shape = len(self.rows), self.layout.columns
        require_memory(f"the features of {shape[0]:,} rows", 8 * math.prod(shape))
        self.columns = np.zeros(shape, np.float32)
        parts = np.split(self.columns, np.cumsum(widths), axis=1)
        self.columns_of = dict(zip(layout.names, parts, strict=False))

    def norms(self) -> Tensor:
        """‖θ_j‖, `[maps]`, for what the means of the arms and the slots leave unexplained."""
        log, rows, columns = self.log, self.rows, torch.from_numpy(self.columns)
        arm, residual = log.arm[rows], log.reward[rows]
        for group in [arm] if log.slot is None else [arm, log.slot[rows]]:
            residual = residual - (group.bincount(residual) / group.bincount().clamp_min(1))[group]
        noise, arms = float(residual.square().mean().sqrt()), len(log.arms)
        lasso = OnlineGroupLasso(self.layout, 1, arms, tol=1e-4, dtype=columns.dtype, device="cpu")
        lasso.start_with(History(columns[None], (residual[None] / (noise or 1)).float(), arm[None]))
        lasso.refit(MARGIN / math.sqrt(len(rows)))
        return lasso.norms[0].double().abs() * noise

"""Maximising many functions at once over the box [−1, 1]^d."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from torchbandits.randomness import seeded_generator

Objective = Callable[[Tensor], Tensor]  # `[..., count, d]` -> `[..., count]`

DIFFERENCE = 0.01  # half the span of a finite difference
STEP_LENGTHS = 8  # tried at once: from one that reaches a corner, each a third of the last


def sobol_points(count: int, dim: int, seed: int) -> Tensor:
    """A scrambled Sobol set, `[count, dim]`."""
    with torch.device("cpu"):
        engine = SobolEngine(dim, True, seeded_generator(seed, "sobol").initial_seed())
        return 2 * engine.draw(count, dtype=torch.float32) - 1


def shifted(points: Tensor, shift: Tensor) -> Tensor:
    """Points that leave the box come in at its other side, so the set stays evenly spread."""
    return (points + shift + 1).remainder(2) - 1


def climb(
    objective: Objective, points: Tensor, values: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Projected gradient ascent from `points`, `[..., d]`, whose `values` are `[...]`.

    Gradients are central differences, so the objective need not work under autograd. Each step
    takes the best of several lengths, and a point moves only if that raises its value.
    """
    axes = DIFFERENCE * torch.eye(points.shape[-1], dtype=points.dtype, device=points.device)
    lengths = 8 / 3 ** torch.arange(STEP_LENGTHS, dtype=points.dtype, device=points.device)
    for _ in range(steps):
        probes = (points.unsqueeze(-2) + torch.cat([axes, -axes])).clamp_(-1, 1)
        above, below = objective(probes).to(points).chunk(2, -1)
        direction = _within_box(above - below, points).unsqueeze(-2)
        trials = (points.unsqueeze(-2) + lengths[:, None] * direction).clamp_(-1, 1)
        highest, best = objective(trials).max(-1)
        reached = trials.take_along_dim(best[..., None, None], -2).squeeze(-2)
        points = reached.where((highest > values).unsqueeze(-1), points)
        values = torch.maximum(highest, values)
    return points, values


def _within_box(gradient: Tensor, points: Tensor) -> Tensor:
    """The gradient without the parts that leave the box, scaled to a largest entry of 1."""
    gradient = gradient.masked_fill((points.abs() == 1) & (gradient * points > 0), 0)
    return gradient / gradient.abs().amax(-1, keepdim=True).clamp_min(1e-20)

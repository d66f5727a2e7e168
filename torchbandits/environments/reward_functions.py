"""Reward functions of joined pairs, and the search for their maxima over the box [−1, 1]^d.

A function takes `[runs, count, inputs]` and gives `[runs, count]`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchbandits.checks import require_choice
from torchbandits.features.maps.compose import cast_for
from torchbandits.randomness import seeded_generator

RewardFunction = Callable[[Tensor, Tensor], Any]  # contexts and actions to `[batch]`

LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": torch.clone,
    "quadratic": torch.square,
    "cosine": lambda projection: (3 * projection).cos(),
}
NAMES = (*LINKS, "network")
HIDDEN = 32  # units in each of the network's two hidden layers
BIAS = 0.3
SCALING_POINTS = 4_096

Objective = Callable[[Tensor], Tensor]  # `[..., count, d]` -> `[..., count]`

DIFFERENCE = 0.01  # half the span of a finite difference
STEP_LENGTHS = 8  # tried at once: from one that reaches a corner, each a third of the last


class BuiltIn(nn.Module):
    """One of `NAMES`, drawn for each run and scaled to unit variance over the box."""

    direction: Tensor  # u, `[runs, inputs or HIDDEN, 1]`
    scale: Tensor

    def __init__(self, name: str, runs: int, inputs: int, seed: int) -> None:
        super().__init__()
        require_choice("function, unless it is a _target_,", name, NAMES)
        generator = seeded_generator(seed, "truth")

        def normal(*shape: int) -> Tensor:
            return torch.randn(runs, *shape, generator=generator, device="cpu", dtype=torch.float32)

        keep = partial(self.register_buffer, persistent=False)
        sizes = [inputs, HIDDEN, HIDDEN] if name == "network" else [inputs]
        self.name, self.layers = name, len(sizes) - 1
        for layer, size in enumerate(sizes[:-1]):
            keep(f"weight{layer}", normal(size, HIDDEN) * (2 / size) ** 0.5)
            keep(f"bias{layer}", normal(1, HIDDEN) * BIAS * (layer == 0))
        keep("direction", nn.functional.normalize(normal(sizes[-1], 1), dim=1))
        keep("scale", torch.ones_like(self.direction[:, 0]))
        points = self.scale.new_empty(SCALING_POINTS, inputs).uniform_(-1, 1, generator=generator)
        values = [self(block.expand(runs, -1, -1)) for block in points.split(256)]
        self.scale /= torch.cat(values, 1).std(1, keepdim=True).clamp_min(1e-6)

    def forward(self, x: Tensor) -> Tensor:
        for layer in range(self.layers):
            x = torch.baddbmm(getattr(self, f"bias{layer}"), x, getattr(self, f"weight{layer}"))
            x = x.relu_()
        return LINKS.get(self.name, torch.clone)((x @ self.direction).squeeze(-1)) * self.scale


class Given(nn.Module):
    """A user's function, the same in every run. Whatever it gets wrong is named."""

    def __init__(self, function: RewardFunction, context_dim: int) -> None:
        super().__init__()
        self.function, self.context_dim = function, context_dim
        named = function.func if isinstance(function, partial) else function
        self.name = getattr(named, "__name__", type(named).__name__)
        super().train(False)

    def train(self, mode: bool = True) -> Self:
        return self  # with dropout on, the truth would change from call to call

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        context, action = (
            cast_for(s, self) for s in x.flatten(0, 1).tensor_split([self.context_dim], 1)
        )
        named, count = f"the reward function {self.name}", len(action)
        try:
            values = self.function(context, action)
        except (ValueError, TypeError, RuntimeError, LookupError) as error:
            given = f"contexts {list(context.shape)} and actions {list(action.shape)}"
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"{named} failed on {given}: {cause}") from error
        values = torch.as_tensor(values) if hasattr(values, "__array__") else values
        if not (isinstance(values, Tensor) and values.shape in ((count,), (count, 1))):
            got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"{values!r:.60}"
            raise ValueError(
                f"{named} returned {got} for {count} pairs, not a tensor of shape [{count}]"
            )
        if not values.isfinite().all():
            raise ValueError(f"{named} returned NaN or infinity")
        return values.to(x).reshape(x.shape[:2])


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

"""Reward functions of joined pairs: `[runs, count, inputs]` -> `[runs, count]`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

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


class BuiltIn(nn.Module):
    """One of `NAMES`, drawn for each run and scaled to unit variance over the box."""

    direction: Tensor  # u, `[runs, inputs or HIDDEN, 1]`
    scale: Tensor

    def __init__(self, name: str, runs: int, inputs: int, seed: int) -> None:
        super().__init__()
        generator = seeded_generator(seed, "truth")

        def normal(*shape: int) -> Tensor:
            return torch.randn(runs, *shape, generator=generator, device="cpu", dtype=torch.float32)

        sizes = [inputs, HIDDEN, HIDDEN] if name == "network" else [inputs]
        self.name, self.layers = name, len(sizes) - 1
        for layer, size in enumerate(sizes[:-1]):
            self._keep(f"weight{layer}", normal(size, HIDDEN) * (2 / size) ** 0.5)
            self._keep(f"bias{layer}", normal(1, HIDDEN) * BIAS * (layer == 0))
        self._keep("direction", nn.functional.normalize(normal(sizes[-1], 1), dim=1))
        self._keep("scale", torch.ones_like(self.direction[:, 0]))
        points = self.scale.new_empty(SCALING_POINTS, inputs).uniform_(-1, 1, generator=generator)
        values = [self(block.expand(runs, -1, -1)) for block in points.split(256)]
        self.scale /= torch.cat(values, 1).std(1, keepdim=True).clamp_min(1e-6)

    def _keep(self, name: str, values: Tensor) -> None:
        self.register_buffer(name, values, persistent=False)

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
        pairs = x.flatten(0, 1)
        values, count = self._call(pairs), len(pairs)
        if not (isinstance(values, Tensor) and values.shape in ((count,), (count, 1))):
            got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise ValueError(
                f"the reward function {self.name} returned {got:.60} for {count} pairs, "
                f"not a tensor of shape [{count}]"
            )
        if not values.isfinite().all():
            raise ValueError(f"the reward function {self.name} returned NaN or infinity")
        return values.to(x).reshape(x.shape[:2])

    def _call(self, pairs: Tensor) -> Any:
        context, action = (
            cast_for(side, self) for side in pairs.tensor_split([self.context_dim], 1)
        )
        try:
            values = self.function(context, action)
        except (ValueError, TypeError, RuntimeError, LookupError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"the reward function {self.name} failed on contexts {list(context.shape)} and "
                f"actions {list(action.shape)}: {cause}"
            ) from error
        return torch.as_tensor(values) if hasattr(values, "__array__") else values

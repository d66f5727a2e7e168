"""The synthetic selection problem of Kassraie et al. (2023)."""

from functools import cached_property, partial

import torch
from torch import Tensor

from torchbandits.checks import require_choice, require_count, require_positive
from torchbandits.devices import require_memory
from torchbandits.environments.base import Environment, Outcome, drawn_reward
from torchbandits.features.maps.bases import LegendreMap, legendre_subsets
from torchbandits.limits import MAX_ARMS
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import Randomness

DEFAULT_HORIZON = 100
STRETCH = 1.1  # keeps the arms off ±1, where every polynomial peaks
SMALLEST_COEFFICIENT = 0.01


class Legendre(Environment):
    """Simulates rewards that are polynomials, so that the true map is known.

    Arms are `grid` points on [−1, 1], and each map is a set of `terms` polynomials.

    Each run draws its true map, and coefficients of length `scale`. Gaussian rewards have noise
    `scale`·`noise`, so `scale` is their unit. Bernoulli rewards take the value as a logit. With
    `true_terms` above `terms`, no map is the true one.
    """

    columns: Tensor
    index: Tensor
    model: Tensor
    theta: Tensor
    means: Tensor
    best: Tensor

    def __init__(
        self,
        degree: int = 10,
        terms: int = 2,
        grid: int = 500,
        noise: float = 0.01,
        reward: str = "gaussian",
        scale: float = 1.0,
        true_terms: int | None = None,
        *,
        runs: int = 1,
        seed: int = 0,
        horizon: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        require_count("runs", runs)
        require_count("grid", grid, least=2, most=MAX_ARMS)
        require_positive("noise", noise)
        require_positive("scale", scale)
        require_choice("reward", reward, ("gaussian", "bernoulli"))
        layout = legendre_subsets(degree, terms)
        true_terms = terms if true_terms is None else true_terms
        require_count("true_terms", true_terms, least=terms, most=degree + 1)
        require_memory(f"{runs:,} runs of {grid:,} arms", 24 * runs * (grid + degree))
        clicks, self.has_true_map = reward == "bernoulli", true_terms == terms
        self.problem = Problem(
            runs,
            grid,
            layout,
            reward="binary" if clicks else "real",
            noise=None if clicks else scale * noise,
            norm_bound=scale,
            horizon=horizon or DEFAULT_HORIZON,
            seed=seed,
            dtype=dtype,
        )
        points = torch.linspace(-1, 1, grid, dtype=torch.float64, device="cpu")
        columns = LegendreMap(range(degree + 1))(points[:, None] / STRETCH)
        model, theta = self._draw_truth(layout.index if self.has_true_map else None, true_terms)
        values = scale * theta @ columns.T
        means = (values.sigmoid() if clicks else values).to(dtype)
        self.register_fixed(columns=columns[None].to(dtype), index=layout.index, model=model)
        self.register_fixed(theta=(scale * theta).to(dtype), means=means, best=means.amax(-1))
        self.random = Randomness(seed, "rewards")

    def _draw_truth(self, maps: Tensor | None, terms: int) -> tuple[Tensor, Tensor]:
        """Each run's map, `[runs]`, and θ* of unit length, `[runs, columns]`."""
        runs, layout = self.problem.runs, self.problem.layout
        random = Randomness(self.problem.seed, "truth")
        theta = torch.zeros(runs, layout.columns, dtype=torch.float64, device="cpu")
        model = torch.randint(layout.models, (runs,), generator=random.generator, device="cpu")
        uniform = partial(random.uniform, like=theta)
        sizes = SMALLEST_COEFFICIENT + (1 - SMALLEST_COEFFICIENT) * uniform((runs, terms))
        signed = sizes.where(uniform((runs, terms)) < 0.5, -sizes)
        used = uniform(theta.shape).argsort()[:, :terms] if maps is None else maps[model]
        return model, theta.scatter_(1, used, signed / signed.norm(dim=-1, keepdim=True))

    @cached_property
    def views(self) -> Offer:
        return Offer(self.columns, self.index)

    def offer(self) -> Offer:
        return self.views

    def pay(self, arm: Tensor) -> Outcome:
        mean = self.means.gather(1, arm[:, None]).squeeze(1)
        return Outcome(drawn_reward(mean, self.problem.noise, self.random), self.best - mean)

    def true_model(self) -> Tensor | None:
        return self.model if self.has_true_map else None

    def true_theta(self) -> Tensor:
        return self.theta

    def facts(self) -> dict[str, float]:
        return {"maps": self.problem.layout.models}

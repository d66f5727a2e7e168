"""What ridge and ECOLog share: a Gaussian belief, checked updates and forgetting."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.compiler import is_compiling

from torchbandits import kernels
from torchbandits.checks import require_between, require_count, require_finite
from torchbandits.devices import Compiled
from torchbandits.estimators.gaussian import Gaussian, PerArmGaussian, Where
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Reindex, grid
from torchbandits.state import Stateful

Kernel = tuple[Callable[..., None], Any]  # and its argument after the belief and the samples

FAULTS = (
    "",
    "the feature vector x holds NaN or infinity",
    "reward or active holds NaN or infinity",
    "an arm is out of range",
)


class Forecast(NamedTuple):
    """How well a reward was predicted before it was learned. Both are `[...]`."""

    error: Tensor  # the reward less its predicted mean
    log_likelihood: Tensor


class OnlineEstimator(Stateful, ABC):
    """Independent estimators of θ along `batch_shape`, at O(dim²) a reward.

    With `arms`, each holds one θ for every arm, and scores contexts `[..., 1, dim]` where the
    shared form scores arms `[..., arms, dim]`. `discount` below 1 forgets old rewards.

    A subclass defines its update in torch, as `step`. It may offer the same as a `_kernel`, which
    `learn` then takes wherever `fuses` allows.
    """

    counters = ("updates",)
    certified = False  # whether `interval` holds at all rounds with a proven probability
    _steps_by_kernel = False

    def __init_subclass__(cls) -> None:
        """A kernel stands for the `step` of its own class, and not for one that overrides it."""
        if {"step", "_kernel"} & vars(cls).keys():
            cls._steps_by_kernel = "_kernel" in vars(cls)

    def __init__(
        self,
        dim: int,
        prior_variance: float,
        *,
        batch_shape: tuple[int, ...] = (),
        arms: int | None = None,
        prior_mean: Tensor | None = None,
        discount: float = 1.0,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        require_count("dim", dim)
        require_between("discount", discount, 0.5, 1)
        if arms is not None:
            require_count("arms", arms)
        self.dim, self.batch_shape, self.arms = dim, tuple(batch_shape), arms
        self.discount = discount
        self.updates = 0
        shape = (*batch_shape, dim) if arms is None else (*batch_shape, arms, dim)
        mean = torch.zeros(shape, dtype=dtype, device=device)
        if prior_mean is not None:
            require_finite("prior_mean", prior_mean)
            mean.copy_(prior_mean)
        self.belief = (Gaussian if arms is None else PerArmGaussian)(mean, prior_variance)

    @property
    def theta(self) -> Tensor:
        """The estimate, `[..., dim]` or `[..., arms, dim]`."""
        return self.belief.mean

    def radius(self, where: Where = ()) -> Tensor | float:
        """The confidence set's radius in standard deviations. Broadcasts with `[..., arms]`."""
        return 1.0

    def squared_radius(self) -> Tensor | float:
        """The square of `radius()`, which rounding may leave below 0. Do not write to it."""
        return self.radius() ** 2

    def add_bonus(self, mean: Tensor, spread: Tensor, where: Where = ()) -> Tensor:
        """Raise `mean`, `[..., arms]`, in place, to the scores of `UCB()`."""
        if isinstance(radius := self.radius(where), Tensor):
            return mean.addcmul_(spread, radius)
        return mean.add_(spread, alpha=radius)

    def sampled_scores(
        self, x: Tensor, scale: float, draws: int, random: Randomness, where: Where = ()
    ) -> Tensor:
        """x·θ′ for θ′ ~ N(θ, scale²·Σ): `[..., arms, dim]` -> `[..., draws, arms]`."""
        deviations = self.belief.deviations(x, draws, random, where)
        return self.belief.predict(x, where).unsqueeze(-2).add(deviations, alpha=scale)

    def link(self, score: Tensor) -> Tensor:
        """The expected reward at a score x·θ."""
        return score

    def predict(self, x: Tensor) -> Tensor:
        """Expected rewards: `[..., arms, dim]` -> `[..., arms]`."""
        return self.link(self.belief.predict(x))

    def interval(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on the expected rewards: `[..., arms, dim]` -> two of `[..., arms]`."""
        score, spread = self.belief.score(x)
        width = self.radius() * spread
        return self.link(score - width), self.link(score + width)

    def sample(self, draws: int = 1, generator: torch.Generator | None = None) -> Tensor:
        """Draws from N(θ, Σ), `[draws, *theta.shape]`."""
        self.belief.make_square()
        theta = self.theta
        noise = theta.new_empty(draws, *theta.shape).normal_(generator=generator)
        return theta + torch.einsum("n...i,...id->n...d", noise, self.belief.factor)

    def update(self, x: Tensor, reward: Tensor, arm: Tensor | None = None) -> Forecast:
        """Check, then learn one reward each: `x` is `[..., dim]`, the others `[...]`."""
        x, reward = (torch.as_tensor(v).to(self.theta).detach() for v in (x, reward))
        arm = None if arm is None else torch.as_tensor(arm, device=self.theta.device)
        self._check(x, reward, arm)
        return self.learn(x, reward, arm)

    def learn(
        self, x: Tensor, reward: Tensor, arm: Tensor | None = None, active: Tensor | None = None
    ) -> Forecast:
        """`update` without the checks that would wait for a GPU. Shapes may broadcast.

        Estimators where the boolean `active` is False stay as they are. In the per-arm form
        with no `arm`, `reward` and `active` are `[..., arms]`, and every arm learns.
        """
        forecast = self._advance(x, reward, arm, active)
        if not is_compiling():
            self.count_steps()
        return forecast

    def count_steps(self, steps: int = 1) -> None:
        """The host's part of `learn`. Whoever compiles `learn` calls this after the graph."""
        self.updates += steps
        # Forgetting costs O(dim³), so it is gathered up and done once in `dim` rewards.
        if self.discount < 1 and self.updates % self.dim == 0:
            self.belief.forget(max(self.discount**self.dim, 1e-6))

    def fuses(self, *inputs: Tensor | None) -> bool:
        """Whether `learn` takes the kernel for these tensors."""
        return self._steps_by_kernel and self.belief.fuses(*inputs)

    def take_over(self, old: Self, models: Reindex, arms: Reindex) -> None:
        """Copy what some estimators of `old` have learned. They may differ in their last features.

        Every buffer must start with `[runs, models]`, followed by `[arms]` in the per-arm form.
        """
        parts = [name for name, part in self.named_children() if isinstance(part, OnlineEstimator)]
        for name in parts:
            getattr(self, name).take_over(getattr(old, name), models, arms)
        if isinstance(self.belief, PerArmGaussian) and isinstance(old.belief, PerArmGaussian):
            self.belief.match(old.belief)
        axes = [models] if self.arms is None else [models, arms]
        source: Where = (slice(None), *grid([axis.source for axis in axes]))
        target: Where = (slice(None), *grid([axis.target for axis in axes]))
        for name, buffer in self.named_buffers():
            if name.partition(".")[0] in parts:
                continue
            kept = old.get_buffer(name)[source]
            if name == "belief.factor" and kept.shape[-2] > self.dim:
                kept = torch.linalg.qr(kept[..., : self.dim], mode="r").R  # the same FᵀF, square
            sizes = zip(kept.shape[len(source) :], buffer.shape[len(source) :], strict=True)
            corner: Where = tuple(slice(min(pair)) for pair in sizes)
            if name == "belief.factor" and buffer.shape[-2] < self.dim:
                buffer[target] = 0  # it may hold more rows than it is given
            buffer[*target, *corner] = kept[..., *corner]
        self.updates = max(self.updates, old.updates)

    def _advance(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        """The tensors' part of `learn`, and the one switch between the kernel and torch."""
        step = self._step_fused if self.fuses(x, reward, arm, active) else self.step
        return step(x, reward, arm, active)

    def _kernel(self) -> Kernel:
        """The fused `step`."""
        raise NotImplementedError

    def _step_fused(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        belief, dtype = self.belief, self.belief.views.mean.dtype
        every_arm = [self.arms] if self.arms and arm is None else []
        shape = (*self.batch_shape, *every_arm)
        arms = np.arange(*every_arm) if every_arm else arm if self.arms else 0
        forecasts = np.empty((2, *shape), dtype)
        samples = kernels.groups.Samples(
            _filled(x, (*self.batch_shape, self.dim), dtype).reshape(-1, self.dim),
            _filled(arms, shape, np.int64),
            _filled(reward, shape, dtype),
            _filled(1 if active is None else active, shape, dtype),
            forecasts.reshape(2, -1),
        )
        if fault := kernels.groups.find_fault(samples, self.arms or 1):
            raise ValueError(FAULTS[fault])
        belief.reserve_row()
        (kernel, argument), views, problems = self._kernel(), belief.views, len(samples.arm)
        work = problems * (3 * views.factor.shape[2] * self.dim + 1000)
        kernels.in_threads(kernel, problems, work, views, samples, argument)
        return Forecast(torch.from_numpy(forecasts[0, ...]), torch.from_numpy(forecasts[1, ...]))

    @abstractmethod
    def step(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        """The tensor work of `learn`. It reads no counter and no value on the host."""

    def compile_step(self) -> None:
        """Run `step` through `torch.compile`, as one graph of fixed shapes."""
        self.belief.make_square()
        for part in self.children():
            if isinstance(part, OnlineEstimator):
                part.compile_step()
        self.step = Compiled(self.step)  # type: ignore[method-assign, assignment]
        self._steps_by_kernel = False

    def _check(self, x: Tensor, reward: Tensor, arm: Tensor | None) -> None:
        batch = self.batch_shape
        if x.shape != (*batch, self.dim):
            raise ValueError(f"x has shape {list(x.shape)}, not {[*batch, self.dim]}")
        if reward.shape != batch:
            raise ValueError(f"reward has shape {list(reward.shape)}, not {list(batch)}")
        require_finite("the feature vector x", x)
        require_finite("the squared length of x", x.square().sum(-1))
        require_finite("reward", reward)
        if (arm is None) != (self.arms is None):
            raise ValueError("give an arm in the per-arm form (arms=…), and only there")
        if arm is not None and self.arms is not None:
            outside = ((arm < 0) | (arm >= self.arms)).any()
            if arm.shape != batch or arm.dtype != torch.long or outside:
                raise ValueError(f"arm must be {list(batch)} integers from 0 to {self.arms - 1}")


def _filled(values: Any, shape: tuple[int, ...], dtype: Any) -> ndarray:
    """`values`, broadcast to `shape`, as a flat copy."""
    array = np.empty(shape, dtype)
    try:
        array[...] = values.numpy() if isinstance(values, Tensor) else values
    except ValueError as error:
        raise ValueError(f"the samples do not fit the estimator's batch: {error}") from None
    return array.ravel()

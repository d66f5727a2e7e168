"""What ridge and ECOLog share: a Gaussian belief, checked updates and forgetting."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits.checks import require_between, require_count, require_finite
from torchbandits.compiling import compiled
from torchbandits.estimators.fused import Block
from torchbandits.estimators.gaussian import Gaussian, Where
from torchbandits.estimators.per_arm import PerArmGaussian
from torchbandits.state import Stateful


class Forecast(NamedTuple):
    """How well a reward was predicted before it was learned. Both are `[...]`."""

    error: Tensor  # the reward less its predicted mean
    log_likelihood: Tensor


class OnlineEstimator(Stateful, ABC):
    """Independent estimators of θ along `batch_shape`, at O(dim²) a reward.

    With `arms`, each holds one θ for every arm, and scores contexts `[..., 1, dim]` where the
    shared form scores arms `[..., arms, dim]`. `discount` below 1 forgets old rewards.
    """

    counters = ("updates",)
    certified = False  # whether `interval` holds at all rounds with a proven probability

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
        if isinstance(self.belief, PerArmGaussian):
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
        forecast = self.step(x, reward, arm, active)
        self._count(1)
        return forecast

    def learn_block(
        self, x: Tensor, reward: Tensor, arm: Tensor | None = None, active: Tensor | None = None
    ) -> Forecast:
        """`learn` for each row in turn, with the same bits. All have a first axis of rows."""
        parts = x, reward, arm, active
        if not len(x) or any(part is not None and len(part) != len(x) for part in parts):
            raise ValueError("x, reward, arm and active need the same number of rows, at least 1")
        if self.fuses(*parts):
            arrays: list[Any] = [part if part is None else part.numpy() for part in parts]
            return Forecast(*torch.from_numpy(self.learn_arrays(Block(*arrays))))
        rows: Any = ([part if part is None else part[at] for part in parts] for at in range(len(x)))
        return Forecast(*map(torch.stack, zip(*(self.learn(*row) for row in rows), strict=True)))

    def fuses(self, *inputs: Tensor | None) -> bool:
        """Whether `learn_arrays` does just what `learn` does with these tensors."""
        return False

    def learn_arrays(self, block: Block) -> ndarray:
        """`learn_block` without tensors, where `fuses()` holds. Returns `[2, rows, ...]`."""
        rows, done, forecasts = len(block.x), 0, []
        if rows > 1:  # a bad row is refused before any is learned
            self._run_kernel(block, check_only=True)
        while done < rows:
            stop = rows if rows == 1 else done + self._stretch(rows - done)
            forecasts.append(
                self._step_arrays(block if stop - done == rows else block.rows(done, stop))
            )
            self._count(stop - done)
            done = stop
        return forecasts[0] if len(forecasts) == 1 else np.concatenate(forecasts, 1)

    def _kernel(self) -> tuple[Callable[..., int], tuple[Any, ...]]:
        """The fused `step`, and the arguments that follow the belief, samples and forecasts."""
        raise NotImplementedError

    def _run_kernel(self, block: Block, check_only: bool = False) -> ndarray:
        (kernel, constants), belief = self._kernel(), self.belief
        prior = float(belief.prior_variance)
        return belief.views().learn(kernel, block, prior, *constants, check_only=check_only)

    def _step_arrays(self, block: Block) -> ndarray:
        belief = self.belief
        if not belief.room():
            self._run_kernel(block, check_only=True)
            belief.make_room()
        forecasts = self._run_kernel(block)
        belief.fill(len(block.x))
        return forecasts

    def _step_fused(self, *parts: Tensor | None) -> Forecast:
        forecasts = self._step_arrays(Block.of_one(*parts))
        return Forecast(
            torch.from_numpy(forecasts[0, 0, ...]), torch.from_numpy(forecasts[1, 0, ...])
        )

    def _stretch(self, rows: int) -> int:
        """How many of `rows` can be learned before other work falls due; at least 1."""
        if self.discount < 1:
            rows = min(rows, self.dim - self.updates % self.dim)
        if not self.belief.room():
            self.belief.make_room()
        return int(min(rows, self.belief.room()))

    def _count(self, updates: int) -> None:
        """Count steps that were taken, and do the work that is then due."""
        self.updates += updates
        # Forgetting costs O(dim³), so it is gathered up and done once in `dim` rewards.
        if self.discount < 1 and self.updates % self.dim == 0:
            self.belief.forget(max(self.discount**self.dim, 1e-6))

    def _steps_as(self, kind: type["OnlineEstimator"]) -> bool:
        """Whether no subclass, and no compiling, has replaced the way that `kind` learns."""
        mine = type(self)
        return mine.step is kind.step and mine.learn is kind.learn and "step" not in vars(self)

    @abstractmethod
    def step(
        self, x: Tensor, reward: Tensor, arm: Tensor | None, active: Tensor | None
    ) -> Forecast:
        """The tensor work of `learn`. It reads no counter and no value on the host."""

    def compile_step(self) -> None:
        """Run `step` through `torch.compile`, as one graph of fixed shapes."""
        if isinstance(self.belief, PerArmGaussian):
            self.belief.make_square()
        self.step = compiled(self.step)  # type: ignore[method-assign]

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

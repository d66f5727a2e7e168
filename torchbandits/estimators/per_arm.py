"""One Gaussian belief for each arm, all over the same features of the context."""

import torch
from torch import Tensor

from torchbandits.estimators.gaussian import Gaussian, Projection, Where, project, shrink
from torchbandits.randomness import Randomness

RANK_STEP = 16  # rows added to the low-rank factor at a time
LARGE = 16_384  # numbers in one run's factors, from which visiting them beats copying them


class PerArmGaussian(Gaussian):
    """`mean` is `[..., arms, dim]`, `factor` is `[..., arms, rank, dim]`, x is `[..., 1, dim]`.

    An arm pulled n < dim times needs only n rows U, with Σ = p·I − UᵀU. Once the busiest arm
    needs `dim` rows, all arms change to the square form Σ = FᵀF.
    """

    counters = ("spare_rows",)
    pulls: Tensor

    def __init__(self, prior_mean: Tensor, prior_variance: float) -> None:
        super().__init__(prior_mean, prior_variance)
        self.register_buffer("pulls", self.mean.new_zeros(self.mean.shape[:-1], dtype=torch.long))
        self.spare_rows = 0  # at least this many more updates fit, whichever arms they go to

    def _first_factor(self) -> Tensor:
        return self.mean.new_zeros(*self.mean.shape[:-1], 0, self.mean.shape[-1])

    @property
    def low_rank(self) -> bool:
        return self.factor.shape[-2] < self.factor.shape[-1]

    def covariance(self) -> Tensor:
        gram = super().covariance()
        return self._prior_minus(gram) if self.low_rank else gram

    def predict(self, x: Tensor, where: Where = ()) -> Tensor:
        return (x @ self.mean[where].mT).squeeze(-2)

    def variance(self, x: Tensor, where: Where = ()) -> Tensor:
        factor = self.factor[where]
        whitened = (x @ factor.flatten(-3, -2).mT).squeeze(-2).unflatten(-1, factor.shape[-3:-1])
        squares = torch.linalg.vecdot(whitened, whitened)
        if self.low_rank:
            return (self.prior_variance * torch.linalg.vecdot(x, x) - squares).clamp_min_(0)
        return squares

    def deviations(self, x: Tensor, draws: int, random: Randomness, where: Where = ()) -> Tensor:
        spread = self.spread(x, where).unsqueeze(-2)  # arms are independent
        return spread * random.normal((*spread.shape[:-2], draws, spread.shape[-1]), spread)

    def locate(self, arm: Tensor | None) -> Where:
        """An index that takes `arm`, `[...]`, from any `[..., arms]` tensor. None takes all."""
        batch = self.mean.shape[:-2]
        if arm is None:
            return ()
        if arm.numel() == 1 and arm.is_cpu and not torch.compiler.is_compiling():
            return (*[slice(None)] * len(batch), int(arm))  # a view, where the rest is a copy
        axes = [torch.arange(size, device=arm.device) for size in batch]
        grid = torch.meshgrid(*axes, indexing="ij") if axes else ()
        return (*grid, arm.expand(batch))

    def project(self, x: Tensor, arm: Tensor | None = None) -> Projection:
        """`x` is `[..., dim]`. With no `arm` the result has a last batch axis of all arms."""
        if self.low_rank and self.spare_rows == 0:
            self._make_room()
        at = self.locate(arm)
        x = x.unsqueeze(-2) if arm is None else x
        if self._visits_runs(arm):
            along = self._project_runs(x, at)
        else:
            along = project(self.mean[at], self.factor[at], x, at)
        if not self.low_rank:
            return along
        gain = self.prior_variance * x - along.gain
        return along._replace(gain=gain, variance=torch.linalg.vecdot(gain, x).clamp_min_(0))

    def absorb(self, along: Projection, step: Tensor, curvature: Tensor) -> None:
        at = along.at
        if _copies(at):
            self.mean[at] = torch.addcmul(self.mean[at], along.gain, step.unsqueeze(-1))
        else:
            self.mean[at].addcmul_(along.gain, step.unsqueeze(-1))
        if self.low_rank:
            self._append_rows(along, curvature)
        elif _copies(at) and along.factor is self.factor:
            self._shrink_runs(along, curvature)
        else:
            shrink(along, curvature)
            if _copies(at):
                self.factor[at] = along.factor

    def make_square(self) -> None:
        """Leave the low-rank form for good."""
        if not self.low_rank:
            return
        square = self.mean.new_empty(*self.mean.shape, self.mean.shape[-1])
        for arm in range(self.mean.shape[-2]):  # an arm at a time bounds the float64 copies
            rows = self.factor[..., arm, :, :].double()
            square[..., arm, :, :] = self._root(self._prior_minus(rows.mT @ rows))
        self.factor = square

    def reserve(self, rank: int) -> None:
        """Widen the low-rank factor, so that rows from another belief can be written into it."""
        if self.low_rank:
            self.factor = torch.nn.functional.pad(
                self.factor, (0, 0, 0, rank - self.factor.shape[-2])
            )
            self.spare_rows = 0

    def forget(self, discount: float) -> None:
        self.make_square()
        super().forget(discount)

    def _visits_runs(self, arm: Tensor | None) -> bool:
        """Whether to work on each run's factors where they lie. A run has one `arm`."""
        if arm is None or not arm.is_cpu or torch.compiler.is_compiling() or arm.numel() == 1:
            return False
        one_each = arm.ndim == self.mean.ndim - 2 and len(arm) == arm.numel() == len(self.mean)
        return one_each and self.factor[0, ..., 0, :, :].numel() >= LARGE

    def _run_factors(self, at: Where) -> list[Tensor]:
        arms = at[-1].reshape(len(self.mean), -1)[:, 0].tolist()
        return [self.factor[run, ..., arm, :, :] for run, arm in enumerate(arms)]

    def _project_runs(self, x: Tensor, at: Where) -> Projection:
        """The result's `factor` is the whole of this belief's."""
        mean = self.mean[at]
        x, gain = x.expand_as(mean), torch.empty_like(mean)
        whitened = mean.new_empty(*mean.shape[:-1], self.factor.shape[-2])
        for run, factor in enumerate(self._run_factors(at)):
            whitened[run] = row = (factor @ x[run].unsqueeze(-1)).squeeze(-1)
            gain[run] = (row.unsqueeze(-2) @ factor).squeeze(-2)
        dot = torch.linalg.vecdot
        return Projection(dot(mean, x), dot(whitened, whitened), gain, whitened, self.factor, at)

    def _shrink_runs(self, along: Projection, curvature: Tensor) -> None:
        curvature = curvature.expand_as(along.variance)
        for run, factor in enumerate(self._run_factors(along.at)):
            mean, variance, gain, whitened = (part[run] for part in along[:4])
            shrink(Projection(mean, variance, gain, whitened, factor, ()), curvature[run])

    def _append_rows(self, along: Projection, curvature: Tensor) -> None:
        row = along.gain * (curvature / (1 + curvature * along.variance)).sqrt_().unsqueeze(-1)
        pulls = self.pulls[along.at]
        if _copies(along.at):
            self.factor[(*along.at, pulls)] = row
            self.pulls[along.at] = pulls + (curvature > 0)
        else:
            row = row.unsqueeze(-2)
            along.factor.scatter_(-2, pulls[..., None, None].expand_as(row), row)
            pulls.add_(curvature > 0)
        self.spare_rows -= 1

    def _root(self, covariance: Tensor) -> Tensor:
        """An F with FᵀF = `covariance`, which rounding may have left slightly indefinite."""
        root, failed = torch.linalg.cholesky_ex(covariance, upper=True)
        if not failed.any():
            return root
        values, vectors = torch.linalg.eigh(covariance)
        floor = self.prior_variance * torch.finfo(self.mean.dtype).eps
        return (vectors * values.clamp_min(floor).sqrt().unsqueeze(-2)).mT

    def _make_room(self) -> None:
        used, (rank, dim) = int(self.pulls.max()), self.factor.shape[-2:]
        if rank - used < RANK_STEP // 4:
            if rank + RANK_STEP >= dim:
                self.make_square()
                return
            self.factor = torch.nn.functional.pad(self.factor, (0, 0, 0, RANK_STEP))
        self.spare_rows = self.factor.shape[-2] - used

    def _prior_minus(self, gram: Tensor) -> Tensor:
        gram.neg_().diagonal(dim1=-2, dim2=-1).add_(self.prior_variance)
        return gram


def _copies(at: Where) -> bool:
    """Whether indexing by `at` gives a copy, and not a view."""
    return bool(at) and isinstance(at[-1], Tensor)

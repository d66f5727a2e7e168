"""One Gaussian belief for each arm, all over the same features of the context."""

import torch
from torch import Tensor

from torchbandits.estimators.gaussian import Gaussian, Projection, Where, project, shrink
from torchbandits.randomness import Randomness

RANK_STEP = 16  # rows added to the low-rank factor at a time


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
        rank, dim = self.factor.shape[-2:]
        return rank < dim

    def covariance(self) -> Tensor:
        gram = super().covariance()
        return self._prior_minus(gram) if self.low_rank else gram

    def _suits_kernel(self, x: Tensor) -> bool:
        return x.shape[-2] == 1

    def _predict(self, x: Tensor, where: Where) -> Tensor:
        return (x @ self.mean[where].mT).squeeze(-2)

    def _variance(self, x: Tensor, where: Where) -> Tensor:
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
        axes = [torch.arange(size, device=arm.device) for size in batch]
        grid = torch.meshgrid(*axes, indexing="ij") if axes else ()
        return (*grid, arm.expand(batch))

    def project(self, x: Tensor, arm: Tensor | None = None) -> Projection:
        """`x` is `[..., dim]`. With no `arm` the result has a last batch axis of all arms."""
        if self.low_rank and self.spare_rows == 0:
            self.make_room()
        at = self.locate(arm)
        x = x.unsqueeze(-2) if arm is None else x
        along = project(self.mean[at], self.factor[at], x, at)
        if not self.low_rank:
            return along
        gain = self.prior_variance * x - along.gain
        return along._replace(gain=gain, variance=torch.linalg.vecdot(gain, x).clamp_min_(0))

    def absorb(self, along: Projection, step: Tensor, curvature: Tensor) -> None:
        at = along.at
        self.mean[at] = torch.addcmul(self.mean[at], along.gain, step.unsqueeze(-1))
        if self.low_rank:
            self._append_rows(along, curvature)
            return
        shrink(along, curvature)
        if at:  # indexing by arm made a copy
            self.factor[at] = along.factor

    def make_room(self) -> None:
        used, (rank, dim) = int(self.pulls.max()), self.factor.shape[-2:]
        if rank - used < RANK_STEP // 4:
            if rank + RANK_STEP >= dim:
                self.make_square()
                return
            self.factor = torch.nn.functional.pad(self.factor, (0, 0, 0, RANK_STEP))
        self.spare_rows = self.factor.shape[-2] - used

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

    def _append_rows(self, along: Projection, curvature: Tensor) -> None:
        row = along.gain * (curvature / (1 + curvature * along.variance)).sqrt_().unsqueeze(-1)
        pulls = self.pulls[along.at]
        if along.at:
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

    def _prior_minus(self, gram: Tensor) -> Tensor:
        gram.neg_().diagonal(dim1=-2, dim2=-1).add_(self.prior_variance)
        return gram

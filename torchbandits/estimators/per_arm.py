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
        spread = self.variance(x, where).sqrt_().unsqueeze(-2)  # arms are independent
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
        along = project(self.mean[at], self.factor[at], x, at)
        if not self.low_rank:
            return along
        gain = self.prior_variance * x - along.gain
        return along._replace(gain=gain, variance=torch.linalg.vecdot(gain, x).clamp_min_(0))

    def absorb(self, along: Projection, step: Tensor, curvature: Tensor) -> None:
        self.mean[along.at] = torch.addcmul(self.mean[along.at], along.gain, step.unsqueeze(-1))
        if self.low_rank:
            row = along.gain * (curvature / (1 + curvature * along.variance)).sqrt().unsqueeze(-1)
            position = self.pulls[along.at][..., None, None].expand(*row.shape[:-1], 1, -1)
            along.factor.scatter_(-2, position.expand_as(row.unsqueeze(-2)), row.unsqueeze(-2))
            self.pulls[along.at] += (curvature > 0).long()
            self.spare_rows -= 1
        else:
            shrink(along, curvature)
        if along.at and isinstance(along.at[-1], Tensor):
            self.factor[along.at] = along.factor

    def make_square(self) -> None:
        """Leave the low-rank form for good."""
        if not self.low_rank:
            return
        square = self.mean.new_empty(*self.mean.shape, self.mean.shape[-1])
        for arm in range(self.mean.shape[-2]):  # an arm at a time bounds the float64 copies
            rows = self.factor[..., arm, :, :].double()
            values, vectors = torch.linalg.eigh(self._prior_minus(rows.mT @ rows))
            floor = self.prior_variance * torch.finfo(square.dtype).eps
            square[..., arm, :, :] = (vectors * values.clamp_min(floor).sqrt().unsqueeze(-2)).mT
        self.factor = square

    def forget(self, discount: float) -> None:
        self.make_square()
        super().forget(discount)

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

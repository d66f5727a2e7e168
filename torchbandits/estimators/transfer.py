"""Copying what some estimators of a batch have learned into another batch."""

import torch

from torchbandits.estimators.gaussian import Where
from torchbandits.estimators.online import OnlineEstimator
from torchbandits.estimators.per_arm import PerArmGaussian
from torchbandits.reindexing import Reindex, grid


def transfer(old: OnlineEstimator, new: OnlineEstimator, models: Reindex, arms: Reindex) -> None:
    """Both have the batch shape `[runs, models]`, and may differ in their last features.

    Every buffer must start with those axes, followed by `[arms]` in the per-arm form.
    """
    parts = [name for name, part in new.named_children() if isinstance(part, OnlineEstimator)]
    for name in parts:
        transfer(getattr(old, name), getattr(new, name), models, arms)
    _match_factors(old, new)
    axes = [models] if new.arms is None else [models, arms]
    source: Where = (slice(None), *grid([axis.source for axis in axes]))
    target: Where = (slice(None), *grid([axis.target for axis in axes]))
    for name, buffer in new.named_buffers():
        if name.partition(".")[0] in parts:
            continue
        kept = old.get_buffer(name)[source]
        if name == "belief.factor" and kept.shape[-2] > new.dim:
            kept = torch.linalg.qr(kept[..., : new.dim], mode="r").R  # the same FᵀF, and square
        sizes = zip(kept.shape[len(source) :], buffer.shape[len(source) :], strict=True)
        corner = [slice(min(pair)) for pair in sizes]
        source_corner: Where = (..., *corner)
        if name == "belief.factor" and getattr(new.belief, "low_rank", False):
            buffer[target] = 0  # `new` may hold more rows than it is given
        buffer[(*target, *corner)] = kept[source_corner]
    new.updates = max(new.updates, old.updates)


def _match_factors(old: OnlineEstimator, new: OnlineEstimator) -> None:
    """Bring both per-arm factors to the low-rank form, with room enough, or both to the square."""
    source, target = old.belief, new.belief
    if not (isinstance(source, PerArmGaussian) and isinstance(target, PerArmGaussian)):
        return
    rank = max(source.factor.shape[-2], target.factor.shape[-2])
    same_prior = source.prior_variance == target.prior_variance
    if source.low_rank and rank < new.dim and same_prior:
        target.reserve(rank)
    else:
        source.make_square()
        target.make_square()

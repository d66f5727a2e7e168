"""How far each feature should count in a distance, judged by the rewards so far."""

from torch import Tensor
from torch.nn import functional

LEAST_RELEVANCE = 0.05  # of the most relevant feature's: one may matter only together with others
TINY = 1e-30


def relevance(x: Tensor, groups: Tensor, rewards: Tensor, count: int) -> Tensor:
    """Each feature's squared correlation with the reward, summed over `count` groups of rows.

    `x` is `[runs, rows, width]`, and the others are `[runs, rows]`. A row of group -1 is left out.
    """
    member = functional.one_hot(groups + 1, count + 1)[..., 1:].to(x)
    means = (member * rewards[..., None]).sum(1, True) / member.sum(1, True).clamp_min(1)
    surprises = member * (rewards[..., None] - means)
    surprises = surprises / surprises.norm(dim=1, keepdim=True).clamp_min(TINY)
    centred = x - x.mean(1, keepdim=True)
    scores = (surprises.mT @ centred).square().sum(1) / centred.square().sum(1).clamp_min(TINY)
    return scores + LEAST_RELEVANCE * scores.amax(-1, keepdim=True) + TINY


def scales_for(x: Tensor, weights: Tensor, absolute: bool) -> Tensor:
    """Scales, `[runs, width]`, that weigh the features and give two rows a mean distance of 1.

    The distance is the sum of absolute differences, or else half the sum of squared ones.
    """
    gaps = x - x.roll(1, 1)
    sizes = (gaps.abs() if absolute else gaps.square() / 2).mean(1)
    weights = weights / weights.amax(-1, keepdim=True)
    usual = (weights * sizes).sum(-1, keepdim=True)
    scales = weights / usual.where(usual > 1e-12, 1)
    return scales if absolute else scales.sqrt()

"""From the stack's means and spreads to a choice. `docs/policies.md` gives the reasons."""

import torch
from torch import Tensor

from torchbandits.kernels import constants as c
from torchbandits.policies.base import mark_best
from torchbandits.policies.selection.stacking.tally import Tally


def choose(tally: Tally, found: Tensor, available: Tensor | None) -> Tensor:
    """Means and spreads, `[2, runs, arms]` -> probabilities, scores, lows and highs."""
    overall, by_arm, facts = tally.overall.T[..., None], tally.by_arm.transpose(0, 1), tally.known
    spreads, means = found[1], overall[c.CENTRE] + found[0]
    gap, sums_to_one = 1 - means.sum(-1, keepdim=True), _sums_to_one(tally)
    neglect = _neglect(tally, spreads)
    if facts[c.BINARY]:
        damping = (1 - sums_to_one * (1 - (gap + 0.3).clamp(0.1, 1))) * (1 - facts[c.MANY_ARMS])
        noise = _noise_of_clicks(tally, means, spreads + neglect.sqrt())
        # Without an end, an agent that foresees this arm's failures would gain all the weight.
        untried = (by_arm[c.WINS] == 0) & (by_arm[c.PULLS] < c.PATIENCE * spreads.shape[-1])
        bonus = damping * spreads.where(~untried, c.UNPAID * spreads)
        bonus = bonus.hypot(neglect.sqrt() * (damping / 2 if facts[c.EXCLUSIVE] else 1))
    else:
        # What the context adds to a spread stays apart, or a wide map's would drown the neglect.
        noise, plain = _noise_of_real_rewards(tally), spreads.minimum((by_arm[c.PULLS] + 1).rsqrt())
        bonus = plain.hypot(neglect.sqrt()) + spreads - plain
        if not facts[c.KNOWN_NOISE]:  # a rare, large reward may not have shown itself yet
            bonus += (c.SKEW * neglect).where(by_arm[c.WINS] > 0, c.UNVARIED_SKEW * neglect)
    bonus = noise * bonus + _discovery(tally, spreads)
    bonus += (by_arm[c.TRIAL] > 0) * by_arm[c.WITHHELD] / (by_arm[c.PULLS] + 1)
    variances = spreads.square() + 1e-4
    missing = sums_to_one * gap * variances / variances.sum(-1, keepdim=True)
    best = mark_best(found[0] + missing + facts[c.EXPLORATION] * bonus, available)
    width = c.BOUND * noise.where(noise > 0, 1) * spreads
    estimates = torch.stack([means, means - width, means + width])
    estimates = estimates.clamp_(0, 1) if facts[c.BINARY] else estimates
    return torch.cat([(best / best.sum(-1, keepdim=True))[None], estimates])


def _sums_to_one(tally: Tally) -> Tensor:
    """From 0 to 1, `[runs, 1]`: how far to trust that the arms' chances add up to 1."""
    facts, total = tally.known, tally.overall[:, c.TOTAL, None]
    trust = (1.5 - 4 * (total - 1).abs()).clamp(facts[c.EXCLUSIVE], 1)
    return trust * facts[c.BINARY] * facts[c.PER_ARM] * (1 - facts[c.MANY_ARMS])


def _neglect(tally: Tally, spreads: Tensor) -> Tensor:
    """The square of anytime MOSS's bonus, which grows while an arm has under its share of plays."""
    counts, rivals = tally.by_arm[:, c.PULLS] + 1, float(spreads.shape[-1])
    if not tally.known[c.PER_ARM]:  # an arm also learns from the plays of others
        counts = counts.maximum(1 / spreads.square().clamp_min(1e-30))
        rivals = min(rivals, c.MOST_RIVALS)
    return ((tally.overall[:, c.CLOCK, None] + 1) / (rivals * counts)).clamp_min(1).log() / counts


def _noise_of_clicks(tally: Tally, means: Tensor, bonus: Tensor) -> Tensor:
    """Where clicks are rare, their variance is in proportion to their chance."""
    overall, noise = tally.overall.T[..., None], tally.noise[:, None]
    rate = (overall[c.PAID] + 1) / (overall[c.CLOCK] + 2)
    hopeful = ((means + noise * bonus / 2) / rate).clamp(0.25, 4)
    return noise * (1 + (1 - rate / c.RARE).clamp_min(0) * (hopeful - 1)).sqrt()


def _noise_of_real_rewards(tally: Tally) -> Tensor:
    """An arm's own noise counts where it is above that of all arms."""
    noise, by_arm = tally.noise[:, None], tally.by_arm.transpose(0, 1)
    if tally.known[c.KNOWN_NOISE]:
        return noise
    return ((by_arm[c.OWN_SQUARES] + 4 * noise**2) / (by_arm[c.PULLS] + 4)).sqrt().maximum(noise)


def _discovery(tally: Tally, spreads: Tensor) -> Tensor:
    """Where one arm is right, one that has found its contexts is unlikely to be right elsewhere.

    The bonus fades for an arm that wins far less often than a blind guess would.
    """
    size = c.DISCOVERY + tally.known[c.MANY_ARMS] * (c.DISCOVERY_AMONG_MANY - c.DISCOVERY)
    relative = spreads / spreads.amax(-1, keepdim=True).clamp_min(1e-12)
    wins, pulls = 1 + tally.by_arm[:, c.WINS], 1 + tally.by_arm[:, c.PULLS]
    patience = (c.PATIENCE * spreads.shape[-1] * wins / pulls).clamp_max(1)
    return tally.known[c.EXCLUSIVE] * size * patience * relative / wins.sqrt()

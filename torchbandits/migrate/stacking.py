"""The state of version 0.2.0's `stacking`, as `Stacking.stored` keys it.

Its processes keep their state and their weights. Its means of the arms become the trackers with no
context. It had no other trackers, so those start afresh.
"""

from typing import Any

import torch
from torch import Tensor

from torchbandits.estimators.trackers import COUNT, MODERATION
from torchbandits.migrate.old import Old
from torchbandits.state import Tensors, prefixed, under

# What the learned state of each kind of process rests on, as a section of a recipe.
SPEEDS = [[0, 1], [3e-5, 0.35], [2.5e-4, 0.025], [0.02, 0.002]]
KINDS: dict[str, Any] = {
    "ridge": {"priors": [0.1, 2, 100], "floors": [0, 0, 0.02], "constant": 1.0},
    "wide": {"priors": [2, 30], "floors": [0, 0.05], "rate": 0.5, "constant": 0.03},
    "narrow": {"priors": [10], "floors": [0], "rate": 3.0, "constant": 0.03},
    "forest": {"priors": [2, 30], "floors": [0, 0.05], "rate": 1.0, "constant": 0.03},
    "embedding": {"priors": [0.7, 10], "floors": [0, 0.05], "rate": 0.75, "constant": 0.03},
    "widest": 160,
    "level_speeds": SPEEDS,
}


def stacking_state(old: Old, tensors: Tensors) -> Tensors:
    old.recipe["stacking agents"] = dict(KINDS)
    rounds, binary = int(tensors["rounds"]), bool(tensors["tally/limits"].isfinite().all())
    centre, reach, squares, count, clock, paid, total = tensors["tally/overall"].T[:7]
    pulls, wins, last, own_squares = tensors["tally/by_arm"].transpose(0, 1)[:4]
    noise, known = squares / count.clamp_min(1), None if old.is_job else old.settings.get("noise")
    noise = noise if known is None else torch.full_like(noise, known**2)
    level = centre * binary  # the centre of clicks is now the level of the processes
    tally = {"count": 0 * count + rounds, "noise": noise, "centre": centre - level, "reach": reach}
    tally |= {"total": total, "rate": (paid + 1) / (clock + 2), "pulls": pulls, "wins": wins}
    tally["trust"] = (1.5 - 4 * (total - 1).abs()).clamp(0, 1) * _may_be_exclusive(tensors, binary)
    tally |= {"last": last, "squares": own_squares}
    tally |= {name: torch.zeros_like(pulls) for name in ("idle", "youth", "risen")}
    found = {"rounds": tensors["rounds"]} | prefixed("tally/", tally)
    if len(tensors["opening/columns"]):
        arms, targets, _, rewards = tensors["opening/outcomes"][:rounds].transpose(0, 1)
        first = {"played": tensors["opening/columns"][:rounds, :, 0], "arms": arms.long()}
        found |= prefixed("first_rounds/", first | {"rewards": rewards, "targets": targets + level})
    shares, block = tensors["stack/shares"], under("agents/blocks/0/", tensors)
    blind = _no_context(block, shares[..., :1], level, noise, binary)
    found |= prefixed("agent/no_context/trackers/", blind)
    agent = 1
    for number, process in enumerate(_processes(tensors)):
        own = shares[..., agent : (agent := agent + process["coefficients"].shape[2])]
        found |= prefixed(f"process/{number}/", process | _mixed(own, level, noise))
    return found


def _may_be_exclusive(tensors: Tensors, binary: bool) -> bool:
    """It takes clicks, and a process for each arm."""
    return binary and tensors["agents/blocks/1/sizes"].shape[-1] > 1


def _processes(tensors: Tensors) -> list[Tensors]:
    """One for each map of each block. The file does not say which maps those are."""
    found, number = [], 1
    while block := under(f"agents/blocks/{number}/", tensors):
        number += 1
        for model in range(block["sizes"].shape[1]):
            own = {name: part[:, model] for name, part in block.items()}
            for name in "whitener", "factor":
                rows, columns = torch.tril_indices(*own[name].shape[-2:], device="cpu")
                own[name] = own[name][..., rows, columns]
            budget = own["sizes"].new_tensor(own["rows"].shape[-2])
            found.append(own | {"budget": budget, "taught": own["sizes"][0] >= 0})
    return found


def _mixed(shares: Tensor, level: Tensor, noise: Tensor) -> Tensors:
    """What a mixture keeps of some agents, whose `shares` are `[2, runs, agents]`."""
    ones, chances = torch.ones_like(shares[0]), shares.new_tensor(SPEEDS)[:, 1, None, None]
    found = {"weights": shares[0], "shares": shares[0], "leads": shares[1]}
    found |= {"noise": noise[:, None] * ones, "level": level[:, None] * ones}
    walks = found["level"].expand(len(SPEEDS), -1, -1)
    found |= {"level_variance": 0 * ones, "walks": walks, "walk_variances": 0 * walks}
    return found | {"walk_weights": chances / chances.sum() * ones}


def _no_context(
    block: Tensors, shares: Tensor, level: Tensor, noise: Tensor, binary: bool
) -> Tensors:
    """Every tracker starts from the same mean of each arm."""
    means = block["coefficients"][:, 0, :, 0] + level[:, None, None]  # `[runs, arms, 1]`
    variances = block["factor"][:, 0, :, 0, 0].double().square()
    if binary:
        means, noise = means.clamp(0.005, 0.995), torch.ones_like(noise)
        variances = (variances / (means * (1 - means))).clamp_max(1)
        means = means.logit() * (1 + MODERATION * variances).sqrt()
    level = means.mean((1, 2))
    (runs, arms, _), like = means.shape, block["coefficients"]
    found = {
        "intercepts": (means - level[:, None, None]).expand(-1, -1, COUNT).to(like),
        "intercept_variances": variances.expand(-1, -1, COUNT).to(like),
        "taught": like.new_ones(arms, dtype=torch.bool),
        "youth": like.new_zeros(runs, COUNT),
        "youth_variances": like.new_full((runs, COUNT), 1 if binary else 0.1),
    }
    found |= dict.fromkeys(("slopes", "unknown", "centres"), like.new_zeros(runs, arms, 0, COUNT))
    found |= dict.fromkeys(("priors", "shared", "shared_variances"), like.new_zeros(runs, 0, COUNT))
    return found | _mixed(shares.expand(-1, -1, COUNT) / COUNT, level, noise)

"""Each arm's expected reward and bounds, by a policy's leading agent."""

from typing import NamedTuple

import torch

from torchbandits.policies import Policy, SingleAgent
from torchbandits.policies.selection import Selector
from torchbandits.problem import Offer


class Estimates(NamedTuple):
    """The lists are by arm, in the rewards' units, and empty for a policy without agents."""

    scores: list[float]
    lows: list[float]
    highs: list[float]
    certified: bool
    map: str | None  # None if the agent is not on one map


def estimate(policy: Policy, offer: Offer) -> Estimates:
    names = policy.problem.layout.names
    if isinstance(policy, SingleAgent):
        offer, model = policy.view(offer), 0
        name = names[0] if len(names) == 1 else policy.map
    elif isinstance(policy, Selector):
        model = int(policy.weights().argmax())
        name = names[model]
    else:
        return Estimates([], [], [], False, None)
    estimator, where = policy.agents.estimator, (slice(0, 1), slice(model, model + 1))
    x = policy.agents.features(offer, where)
    score = estimator.belief.predict(x, where)
    width = estimator.belief.variance(x, where).sqrt_().mul_(estimator.radius(where))
    values = estimator.link(torch.cat([score, score - width, score + width])[:, 0])
    if policy.units is not None:
        unit = policy.units.unit  # 0 until two rewards differ, which would close the bounds
        values = policy.units.mean + unit.where(unit > 0, 1) * values
    elif policy.problem.reward == "binary":
        values = values.clamp_(0, 1)
    # The proof needs a true model and a true bound on θ. A map picked by the data has neither.
    trusted = policy.problem.norm_bound is not None and policy.agents.shape[1] == 1
    scores, lows, highs = values.tolist()
    return Estimates(scores, lows, highs, estimator.certified and trusted, name)

"""Each arm's expected reward and bounds, by a policy's leading agent."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbandits.estimators.gaussian import Noted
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


def consult(policy: Policy, offer: Offer) -> tuple[Tensor, Estimates]:
    """The policy's distribution, `[1, arms]`, and its estimates.

    The arms' spreads are most of a large agent's work, so those that the policy found are reused.
    """
    if not isinstance(policy, SingleAgent | Selector):
        return policy.distribution(offer), Estimates([], [], [], False, None)
    belief = policy.agents.estimator.belief
    noted = belief.noted = []
    try:
        chances = policy.distribution(offer)
    finally:
        belief.noted = None
    return chances, _estimates(policy, offer, noted)


def _estimates(policy: SingleAgent | Selector, offer: Offer, noted: Noted) -> Estimates:
    names, agents = policy.problem.layout.names, policy.agents
    name: str | None
    if isinstance(policy, SingleAgent):
        offer, model = policy.view(offer), 0
        name = names[0] if len(names) == 1 else policy.map
    else:
        model = 0 if len(names) == 1 else int(policy.weights().argmax())
        name = names[model]
    where = () if agents.shape[1] == 1 else (slice(0, 1), slice(model, model + 1))
    estimator, x = agents.estimator, agents.features(offer, where)
    score, spread = estimator.belief.predict(x, where), _noted_spread(noted, model)
    if spread is None:
        spread = estimator.belief.spread(x, where)
    width = spread * estimator.radius(where)
    values = estimator.link(torch.cat([score, score - width, score + width]).squeeze(1))
    if policy.units is not None:
        unit = policy.units.unit  # 0 until two rewards differ, which would close the bounds
        values = policy.units.mean + unit.where(unit > 0, 1) * values
    elif policy.problem.reward == "binary":
        values = values.clamp_(0, 1)
    # The proof needs a true model and a true bound on θ. A map picked by the data has neither.
    trusted = policy.problem.norm_bound is not None and agents.shape[1] == 1
    scores, lows, highs = values.tolist()
    return Estimates(scores, lows, highs, estimator.certified and trusted, name)


def _noted_spread(noted: Noted, model: int) -> Tensor | None:
    for where, spread in noted:
        models = where[1] if where else slice(0, spread.shape[1])
        if isinstance(models, slice) and models.start <= model < models.stop:
            return spread.select(1, model - models.start)
    return None

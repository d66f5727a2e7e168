"""A new bandit's arms, maps and policy, from the arguments that a user gave."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.catalogue.catalogue import Catalogue, Shortlist
from torchbandits.bandit.features import Features
from torchbandits.bandit.inputs import (
    ArmChange,
    Entries,
    as_costs,
    as_names,
    features_for,
    snapshots,
)
from torchbandits.bandit.learner import EveryArm, Learner, Rebuilt
from torchbandits.bandit.maps import Maps
from torchbandits.bandit.model import History, Model
from torchbandits.bandit.settings import Settings
from torchbandits.bandit.spending import Spending
from torchbandits.limits import MAX_ARMS
from torchbandits.policies.catalogue import PolicyFactory

SHORTLIST = 32
LONG_SHORTLIST = 256  # for a user's own maps, which may rank items unlike the retriever


class GivenArms(NamedTuple):
    """The arguments of `Bandit` that are about its arms, unchecked."""

    names: Any
    descriptions: Any
    features: Any
    costs: Any
    shortlist: int | None


def assemble(
    settings: Settings,
    given: GivenArms,
    maps: Any,
    make: PolicyFactory,
    device: torch.device,
    sample: Any,
) -> Learner:
    arms, descriptions, features, costs, shortlist = given
    names, own, costs = as_names(arms, "arms"), Maps.of(maps), as_costs(costs)
    entries = None if features is None or features is False else features_for(names, features)
    if entries is not None and descriptions not in (None, False):
        raise ValueError("give the arms descriptions or arm_features, not both")
    if shortlist is None:
        shortlist = _usual_shortlist(settings, entries, bool(own.names))
    elif shortlist and names and entries is None:
        raise ValueError("a shortlist is picked by the arms' features: pass arm_features=…")
    settings = replace(settings, shortlist=shortlist)
    if shortlist:
        policy_arms: Arms = Shortlist.of_size(shortlist)
    else:
        by_arm = None if entries is None else dict(zip(names, entries, strict=True))
        policy_arms = Arms.of(names, descriptions, by_arm)
    model = Model(Features(settings, device, policy_arms, own), make, History.new(settings.memory))
    spending = None if settings.budget is None else Spending(settings.budget, costs is not None)
    learner = Learner(Catalogue.empty(model) if shortlist else EveryArm(model), spending)
    if spending is not None:
        spending.check(ArmChange(names, costs=costs), known=())
    first = ArmChange(names, entries, costs=costs) if shortlist else ArmChange(costs=costs)
    learner.apply([learner.checked(first)])
    if sample is not None:
        if not (contexts := snapshots(sample)):
            raise ValueError("sample must hold at least one context")
        learner.apply([Rebuilt(learner.source.fitted(contexts))])
    elif settings.policy is not None:  # bad options must fail now, and not at the first context
        model.try_options()
    return learner


def _usual_shortlist(settings: Settings, entries: Entries | None, own_maps: bool) -> int:
    """0, which scores every arm, for the calls that rely on that and have few enough arms.

    Other policies may learn from the whole offer. A user's maps may count on the columns of rows
    as the pipeline lays them out, or on whole numbers as ids.
    """
    if entries is None:
        return 0
    length = LONG_SHORTLIST if own_maps else SHORTLIST
    if not 0 < len(entries) <= MAX_ARMS:
        return length
    first = entries[0]
    if not isinstance(first, np.ndarray | dict):
        return length
    reads_as_given = own_maps and (isinstance(first, dict) or first.dtype.kind != "f")
    return 0 if reads_as_given or settings.policy != "stacking" else length

"""A new bandit's arms, maps and policy, from the arguments that a user gave."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchbandits.bandit.catalogue.places import Places
from torchbandits.bandit.inputs.arms import Arms
from torchbandits.bandit.inputs.candidates import Candidates
from torchbandits.bandit.inputs.tables import (
    ArmChange,
    Entries,
    as_costs,
    as_names,
    features_for,
)
from torchbandits.bandit.learning.features import Features
from torchbandits.bandit.learning.live import LivePolicy
from torchbandits.bandit.serving.server import Server
from torchbandits.bandit.settings import Settings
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
    settings: Settings, given: GivenArms, maps: Any, make: PolicyFactory, device: torch.device
) -> Server:
    arms, descriptions, features, costs, shortlist = given
    names, candidates, costs = as_names(arms, "arms"), Candidates.of(maps), as_costs(costs)
    entries = None if features is None or features is False else features_for(names, features)
    if entries is not None and descriptions not in (None, False):
        raise ValueError("give the arms descriptions or arm_features, not both")
    if shortlist is None:
        shortlist = _usual_shortlist(settings, entries, bool(candidates.names))
    elif shortlist and names and entries is None:
        raise ValueError("a shortlist is picked by the arms' features: pass arm_features=…")
    settings = replace(settings, shortlist=shortlist)
    if shortlist:
        policy_arms: Arms = Places.for_shortlist(shortlist)
    else:
        by_arm = None if entries is None else dict(zip(names, entries, strict=True))
        policy_arms = Arms.of(names, descriptions, by_arm)
    live = LivePolicy(Features(settings, device, policy_arms, candidates), make)
    server = Server(live, costs_are_stated=costs is not None)
    if shortlist:
        server.change(ArmChange(names, entries, costs=costs))
    else:
        if server.spending is not None:
            server.spending.check(ArmChange(names, costs=costs), known=())
        server.change(ArmChange(costs=costs))
    return server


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

"""Learned maps under evidence weights as the first edition plays them, to the last bit."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchbandits.editions import FIRST_EDITION
from torchbandits.features.maps.learned import feeds_a_network
from torchbandits.policies.base import Policy, Round
from torchbandits.policies.learned.columns import alone
from torchbandits.policies.learned.networks import RewardNetworks
from torchbandits.policies.learned.trained_map import TrainedMap
from torchbandits.policies.learned.training import Training
from torchbandits.policies.selection import Evidence
from torchbandits.problem import Layout, Offer, Problem


def applies(problem: Problem, make: Callable[..., Any]) -> bool:
    """Whether the first edition could play this at all."""
    if problem.edition != FIRST_EDITION or not problem.per_arm:
        return False
    if any(map(feeds_a_network, problem.layout.names)):
        return False
    return isinstance(make(replace(problem, runs=1)), Evidence)


class FirstTrainedMap(TrainedMap):
    """It starts with a random head, keeps every row, and takes any weights that are finite."""

    @property
    def memory(self) -> int:
        return sys.maxsize

    def _first_networks(self) -> RewardNetworks:
        return RewardNetworks(self.recipe, self.source.sizes, self.problem, self.name).eval()

    def _training(self) -> Training:
        return replace(super()._training(), allowed_rise=math.inf)

    def _targets(self, rewards: Tensor) -> Tensor:
        return rewards


class EvidenceInParts(Policy):
    """One `Evidence` policy for the fixed maps, and one for each of the `learned` ones."""

    def __init__(self, make: Callable[..., Any], learned: Sequence[str], problem: Problem) -> None:
        super().__init__(problem)
        layout = problem.layout
        own = [replace(alone(problem, n), prior_mean=None) for n in layout.names if n in learned]
        self.widths = [each.layout.width for each in own]
        if fixed := layout.models - len(own):
            width = int(layout.widths[:fixed].max())
            first = Layout(layout.names[:fixed], layout.index[:fixed, :width], layout.columns)
            prior = None if problem.prior_mean is None else problem.prior_mean[:fixed, :, :width]
            own.insert(0, replace(problem, layout=first, prior_mean=prior))
        self.parts: Sequence[Evidence] = nn.ModuleList(map(make, own))  # type: ignore[assignment]

    def weights(self) -> Tensor:
        evidence = torch.cat([part.log_evidence() for part in self.parts], -1)
        shares = evidence.softmax(-1).split([part.agents.shape[1] for part in self.parts], -1)
        by_map = [part.agents.by_map(share) for part, share in zip(self.parts, shares, strict=True)]
        return torch.cat(by_map, -1).to(self.problem.dtype)

    def distribution(self, offer: Offer) -> Tensor:
        shares = self.weights().split([part.problem.layout.models for part in self.parts], -1)
        parts = zip(self.parts, self._views(offer), shares, strict=True)
        plays = [part.distribution(view) * q.sum(-1, keepdim=True) for part, view, q in parts]
        return sum(plays[1:], plays[0])

    def update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        for part, view in zip(self.parts, self._views(offer), strict=True):
            part.update(view, arm, reward)
        super().update(offer, arm, reward)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        pass

    def renew_maps(self, trainees: Self, rounds: Iterable[Round]) -> None:
        agents, names = trainees.parts[0].agents, trainees.problem.layout.names
        for offer, arm, reward in rounds:
            agents.learn(offer, arm, reward.to(offer.columns))
        part = next(part for part in self.parts if part.problem.layout.names == names)
        agents.random, part.agents = part.agents.random, agents

    def compile_rounds(self) -> None:
        self.parts[0].compile_rounds()

    def _views(self, offer: Offer) -> list[Offer]:
        fixed = self.parts[0].problem.layout
        views = [Offer(offer.columns, offer.index[: fixed.models, : fixed.width], offer.available)]
        for index, width in zip(offer.index[fixed.models :], self.widths, strict=True):
            own = torch.arange(width, device=index.device)[None]
            views.append(Offer(offer.columns[..., index[:width]], own, offer.available))
        return views


def rename_keys(state: dict[str, Any], prefix: str) -> None:
    """Bring a state of version 0.1.0 to today's names, in place. Any other is left alone."""
    old = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    if "fixed.rounds" not in old:
        return
    for key, value in old.items():
        if key.startswith(("fixed.", "_learners.")):
            del state[prefix + key]
            state |= {prefix + name: tensor for name, tensor in _renamed(key, value, old).items()}
        else:
            state[f"{prefix}policy.{key}"] = value


def _renamed(key: str, value: Tensor, old: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if (match := re.fullmatch(r"_learners\.(\d+)\.(.+)", key)) is None:
        return {key.replace("fixed.", "policy.parts.0.", 1): value}
    number, rest = int(match[1]), match[2]
    if rest.startswith("policy."):
        return {rest.replace("policy.", f"policy.parts.{number + 1}.", 1): value}
    if rest.startswith("networks."):
        own = {rest: value}
    elif rest != "stored":
        own = {"history.columns" if rest == "inputs" else f"history.{rest}": value}
    else:  # the history had room for just the rewards until the next training
        runs, due = old[f"_learners.{number}.arms"].shape
        own = dict.fromkeys(("history.stored", "seen", "began", "learned"), value)
        own |= {"taken": torch.zeros_like(value), "due": value.new_tensor(due)}
        own["losses"] = torch.zeros(2, runs, device="cpu")
    return {f"trained_maps.{number}.{name}": tensor for name, tensor in own.items()}

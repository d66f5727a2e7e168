"""Evidence weights over fixed maps and learned ones."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from torchbandits.features.maps.learned import LearnedMap
from torchbandits.policies.base import Policy
from torchbandits.policies.learned.trained_map import Train, TrainedMap
from torchbandits.policies.selection import Evidence
from torchbandits.problem import Layout, Offer, Problem


class WithLearnedMaps(Policy):
    """`make` builds an `Evidence` policy: one for the fixed maps, and one for each learned map.

    A reward is scored before any network is trained on it, so a network gains no weight by
    fitting its history. `self.problem` names the learned maps after the fixed ones.
    """

    def __init__(
        self,
        problem: Problem,
        maps: Mapping[str, LearnedMap],
        train: Train,
        make: Callable[[Problem], Evidence] = Evidence,
    ) -> None:
        if not problem.per_arm:
            raise ValueError("learned maps need features of the context alone, as env=table has")
        if twice := maps.keys() & set(problem.layout.names):
            raise ValueError(f"two feature maps are named {min(twice)!r}")
        fixed = make(problem)
        if not isinstance(fixed, Evidence):
            raise ValueError(
                "a learned map changes as it trains, and only policy=evidence can weigh one: "
                "use that, or fixed maps (features=auto)"
            )
        trained_maps = [
            _trained_map(name, recipe, make, problem, train) for name, recipe in maps.items()
        ]
        widths = [*problem.layout.widths.tolist(), *(each.networks.width for each in trained_maps)]
        layout = Layout.side_by_side([*problem.layout.names, *maps], widths)
        super().__init__(replace(problem, layout=layout, prior_mean=None))
        self.fixed, self.trained_maps = fixed, trained_maps
        self._learners = nn.ModuleList(trained_maps)  # checkpoints hold this name

    def weights(self) -> Tensor:
        policies = [self.fixed, *(trained.policy for trained in self.trained_maps)]
        evidence = torch.cat([policy.log_evidence() for policy in policies], -1)
        shares = evidence.softmax(-1).split([policy.agents.shape[1] for policy in policies], -1)
        by_map = [p.agents.by_map(share) for p, share in zip(policies, shares, strict=True)]
        return torch.cat(by_map, -1).to(self.problem.dtype)

    def distribution(self, offer: Offer) -> Tensor:
        fixed, *learned = self.weights().split(
            [self._fixed_maps, *[1] * len(self.trained_maps)], -1
        )
        mixture = self.fixed.distribution(offer) * fixed.sum(-1, keepdim=True)
        for weight, trained in zip(learned, self.trained_maps, strict=True):
            mixture += weight * trained.policy.distribution(trained.view(offer))
        return mixture

    def update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self.fixed.update(offer, arm, reward)
        for trained in self.trained_maps:
            trained.policy.update(trained.view(offer), arm, reward)
        super().update(offer, arm, reward)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        for trained in self.trained_maps:
            trained.remember(offer, arm, reward)

    def diagnostics(self) -> dict[str, Tensor]:
        return {"learned/weight": self.weights()[:, self._fixed_maps :].sum(-1)}

    def compile_rounds(self) -> None:
        self.fixed.compile_rounds()

    @property
    def _fixed_maps(self) -> int:
        return self.fixed.problem.layout.models


def _trained_map(
    name: str,
    recipe: LearnedMap,
    make: Callable[[Problem], Evidence],
    problem: Problem,
    train: Train,
) -> TrainedMap:
    try:
        return TrainedMap(name, recipe, make, problem, train)
    except (ValueError, TypeError) as error:
        raise ValueError(f"learned map {name!r}: {error}") from error

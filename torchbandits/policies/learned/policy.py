"""Evidence weights over fixed maps and learned ones."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from torchbandits.features.learned import LearnedMap
from torchbandits.policies.base import Policy
from torchbandits.policies.learned.learner import Learner, Train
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
        learners = [_learner(name, recipe, make, problem, train) for name, recipe in maps.items()]
        widths = [*problem.layout.widths.tolist(), *(each.networks.width for each in learners)]
        layout = Layout.side_by_side([*problem.layout.names, *maps], widths)
        super().__init__(replace(problem, layout=layout, prior_mean=None))
        self.fixed, self.learners = fixed, learners
        self._learners = nn.ModuleList(learners)

    def weights(self) -> Tensor:
        evidence = [self.fixed.log_evidence()]
        evidence += [learner.policy.log_evidence() for learner in self.learners]
        return torch.cat(evidence, -1).softmax(-1).to(self.problem.dtype)

    def distribution(self, offer: Offer) -> Tensor:
        fixed, *learned = self.weights().split([self._fixed_maps, *[1] * len(self.learners)], -1)
        mixture = self.fixed.distribution(offer) * fixed.sum(-1, keepdim=True)
        for weight, learner in zip(learned, self.learners, strict=True):
            mixture += weight * learner.policy.distribution(learner.view(offer))
        return mixture

    def update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self.fixed.update(offer, arm, reward)
        for learner in self.learners:
            learner.policy.update(learner.view(offer), arm, reward)
        super().update(offer, arm, reward)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        for learner in self.learners:
            learner.remember(offer, arm, reward)

    def diagnostics(self) -> dict[str, Tensor]:
        return {"learned/weight": self.weights()[:, self._fixed_maps :].sum(-1)}

    def compile_rounds(self) -> None:
        self.fixed.compile_rounds()

    @property
    def _fixed_maps(self) -> int:
        return self.fixed.problem.layout.models


def _learner(
    name: str,
    recipe: LearnedMap,
    make: Callable[[Problem], Evidence],
    problem: Problem,
    train: Train,
) -> Learner:
    try:
        return Learner(name, recipe, make, problem, train)
    except (ValueError, TypeError) as error:
        raise ValueError(f"learned map {name!r}: {error}") from error

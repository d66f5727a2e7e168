"""Data in which every arm's reward is known for every row, as it is for a router's models."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchbandits.environments.base import Outcome, Terms
from torchbandits.environments.shuffled_rows import ShuffledRows, as_batch
from torchbandits.features import linear_maps
from torchbandits.features.maps.families import AUTO
from torchbandits.limits import LARGEST_REWARD, MAX_ARMS, require_within


class KnownRewards(ShuffledRows):
    """Plays contexts for which the reward of every arm is known.

    `rewards` is `[rows, arms]`. Regret is against each row's best arm.

    The rewards count as clicks if all of them are 0 or 1, and otherwise as real numbers.
    `contexts` may be None. `slate` arms are played for each row, against as many best ones.
    `costs` are by arm or in the arms' order, and `budget` is the highest mean cost of a decision.
    `ShuffledRows` explains the other arguments, and `options` are its own.
    """

    precise = ("rewards",)
    rewards: Tensor

    def __init__(
        self,
        contexts: Any,
        rewards: Tensor,
        arms: Sequence[str] | None = None,
        *,
        slate: int = 1,
        costs: Sequence[float] | Mapping[str, float] | None = None,
        budget: float | None = None,
        features: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        rewards = torch.as_tensor(rewards, dtype=torch.float64, device="cpu")
        names = _arm_names(rewards, arms)
        terms = Terms.of(len(names), slate, _in_order(costs, names), budget)
        if contexts is None:  # an intercept is all that there is to learn
            contexts = torch.zeros(len(rewards), 1, device="cpu")
            features = linear_maps() if features in (None, {AUTO: AUTO}) else features
        if len(contexts := as_batch(contexts)) != len(rewards):
            raise ValueError(f"there are {len(contexts):,} contexts and {len(rewards):,} rewards")
        clicks = ((rewards == 0) | (rewards == 1)).all()
        options |= {"reward": "binary" if clicks else "real", "features": features}
        super().__init__(contexts, rewards, names, **options)
        self.terms = terms
        self.register_buffer("rewards", rewards, persistent=False)

    def pay(self, arm: Tensor) -> Outcome:
        rewards = self.rewards[self.order[:, self.round]]
        won = rewards.gather(1, arm.view(len(arm), -1))
        self.round += 1
        return Outcome(
            won.to(self.columns.dtype).view(arm.shape), self._best(rewards) - won.sum(-1)
        )

    def facts(self) -> dict[str, float]:
        """The best fixed arms are picked in hindsight, in each run for the rows that it shows."""
        if self.terms.budget is not None:  # which they might break
            return super().facts() | {"budget": self.terms.budget}
        shown = (self.rewards[rows] for rows in self.order)
        regrets = [float(self._best(each).sum() - self._best(each.sum(0))) for each in shown]
        return super().facts() | {"best_fixed_arm_regret": sum(regrets) / len(regrets)}

    def _best(self, rewards: Tensor) -> Tensor:
        return rewards.topk(self.terms.slate).values.sum(-1)


def _in_order(costs: Any, names: Sequence[str]) -> Any:
    if not isinstance(costs, Mapping):
        return costs
    by_name = {str(name): cost for name, cost in costs.items()}
    if odd := by_name.keys() ^ set(names):
        raise ValueError(f"`costs` must name just the arms, and {min(odd)!r} is not in both")
    return [by_name[name] for name in names]


def _arm_names(rewards: Tensor, arms: Sequence[str] | None) -> tuple[str, ...]:
    if rewards.ndim != 2 or len(rewards) == 0 or rewards.shape[1] < 2:
        raise ValueError(
            f"rewards must be [rows, arms], with two arms or more, not {list(rewards.shape)}"
        )
    count = rewards.shape[1]
    require_within(MAX_ARMS, count, "the data", "arms")
    if not (rewards.abs() <= LARGEST_REWARD).all():
        raise ValueError(f"every reward must be a finite number within ±{LARGEST_REWARD:g}")
    names = tuple(map(str, range(count) if arms is None else arms))
    if len(set(names)) != count or len(names) != count:
        raise ValueError(f"`arms` must give each of the {count} columns of rewards its own name")
    return names

"""Classification as a bandit: each class is an arm, and the right one pays 1."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchbandits.environments.base import Outcome
from torchbandits.environments.shuffled_rows import ShuffledRows, as_batch
from torchbandits.features.bank import SUFFIX, Descriptions
from torchbandits.features.pipeline import BLOCK
from torchbandits.limits import MAX_ARMS, require_within


class Labelled(ShuffledRows):
    """Plays labelled contexts: each class is an arm, and the right one pays 1.

    `labels`, `[rows]`, counts the classes `arms` from 0. Regret counts mistakes.

    `ShuffledRows` explains the other arguments, and `options` are its own.
    """

    labels: Tensor

    def __init__(
        self,
        contexts: Any,
        labels: Tensor,
        arms: Sequence[str] | None = None,
        *,
        features: Mapping[str, Any] | None = None,
        describe_arms: Descriptions = False,
        exclusive: bool = False,
        runs: int = 1,
        seed: int = 0,
        horizon: int | None = None,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> None:
        contexts, labels = as_batch(contexts), torch.as_tensor(labels, device="cpu")
        names = _arm_names(labels, arms, len(contexts))
        options |= {"features": features, "describe_arms": describe_arms, "exclusive": exclusive}
        options |= {"runs": runs, "seed": seed, "horizon": horizon, "dtype": dtype}
        super().__init__(contexts, labels, names, "binary", **options)
        self.register_buffer("labels", labels.long(), persistent=False)

    def pay(self, arm: Tensor) -> Outcome:
        reward = (arm == self.labels[self.order[:, self.round]]).to(self.columns.dtype)
        self.round += 1
        return Outcome(reward, 1 - reward)

    def facts(self) -> dict[str, float]:
        facts = super().facts()
        if (prior_mean := self.problem.prior_mean) is not None:
            names = self.problem.layout.names
            twins = [model for model, name in enumerate(names) if name.endswith(SUFFIX)]
            mistakes = [self._mistakes(model, prior_mean[model]) for model in twins]
            facts["nearest_description_mistakes"] = min(mistakes)
        return facts

    def _mistakes(self, model: int, theta: Tensor) -> float:
        """The mean over runs for a fixed θ, `[arms, width]`, which never learns."""
        theta, blocks = theta.to(self.columns), self.columns.split(BLOCK)
        best = torch.cat([(block[:, self.index[model]] @ theta.T).argmax(-1) for block in blocks])
        return int((best[self.slots] != self.labels[self.order]).sum()) / self.problem.runs


def _arm_names(labels: Tensor, arms: Sequence[str] | None, rows: int) -> tuple[str, ...]:
    if labels.shape != (rows,) or labels.is_floating_point() or labels.min() < 0:
        raise ValueError(f"labels must be {rows:,} whole numbers from 0, one for each context")
    count = int(labels.max()) + 1
    require_within(MAX_ARMS, max(count, len(arms or ())), "the data", "classes")
    names = tuple(map(str, range(count) if arms is None else arms))
    if len(names) < max(count, 2):
        raise ValueError(f"the data needs {max(count, 2)} classes or more, and has {len(names)}")
    return names

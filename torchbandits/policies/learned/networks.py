"""A learned map's networks, one for each run, and the loss that trains them."""

import math
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbandits.editions import FIRST_EDITION
from torchbandits.features.maps.learned import LearnedMap
from torchbandits.features.maps.steps import unit_length
from torchbandits.policies.learned.drawing import OwnGenerator
from torchbandits.problem import Problem
from torchbandits.randomness import seeded_generator
from torchbandits.reindexing import Change

LARGEST_SCORE = 1e3  # in standard units; a wild prediction must not overflow an agent's sums


class RewardNetworks(nn.Module):
    """Each has a user's body, and a linear head that predicts rewards.

    The head has an output for each arm in the per-arm form, and one in the shared form.
    """

    def __init__(self, recipe: LearnedMap, sizes: list[int], problem: Problem, name: str) -> None:
        """`sizes` holds the number of inputs in each of a body's arguments."""
        super().__init__()
        self.sizes, inputs = sizes, sum(sizes)
        # From a mean square length of 1 to about unit variance.
        self.gain = math.sqrt(inputs) if recipe.adapts_to_inputs else 1.0
        self.binary, self.per_arm = problem.reward == "binary", problem.per_arm
        self.exclusive = problem.exclusive and problem.per_arm
        outputs = problem.arms if problem.per_arm else 1
        self.bodies, self.heads = nn.ModuleList(), nn.ModuleList()
        for run in range(problem.runs):
            generator = seeded_generator(problem.seed, f"{name}/{run}")
            with OwnGenerator(generator), torch.device("cpu"), torch.inference_mode(False):
                body = recipe.build(inputs, problem.edition)
                self.bodies.append(body.to("cpu", problem.dtype).eval())
                hidden = _width(self.bodies[run], sizes, problem.dtype)
                self.heads.append(nn.Linear(hidden, outputs, dtype=problem.dtype))
        self.width = hidden + outputs
        # One product for all runs rounds differently, so the first edition does without.
        is_plain = recipe.is_perceptron and not self.bodies[0][1].state_dict()  # type: ignore[index]
        self.is_batched = is_plain and problem.runs > 1 and problem.edition != FIRST_EDITION
        self.register_state_dict_post_hook(_untie)

    def features(self, x: Tensor) -> Tensor:
        """The last layer and the predictions: `[runs, batch, inputs]` -> `[runs, batch, width]`."""
        hidden, scores = self._evaluate(x)
        if self.binary:
            scores = scores.softmax(-1) if self.exclusive else scores.sigmoid()
        return torch.cat([unit_length(hidden), scores.clamp(-LARGEST_SCORE, LARGEST_SCORE)], -1)

    def forward(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        """The sum of the runs' mean losses. `arm` and `reward` are `[runs, batch]`."""
        return self._loss(self._played(x, arm), reward, "mean") * len(reward)

    def losses(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        """Of each row, `[runs, batch]`."""
        return self._loss(self._played(x, arm), reward, "none")

    def blank_loss(self, reward: Tensor) -> Tensor:
        """The mean loss of a score of 0, `[runs]`."""
        return self._loss(torch.zeros_like(reward), reward, "none").mean(-1)

    def silence_heads(self) -> None:
        """An untrained head's predictions would be noise for a selector to fit."""
        for weight in self.heads.parameters():
            nn.init.zeros_(weight)

    def is_finite(self, run: int) -> bool:
        state = [*self.bodies[run].state_dict().values(), *self.heads[run].parameters()]
        return all(part.isfinite().all() for part in state if isinstance(part, Tensor))

    def take_run(self, other: "RewardNetworks", run: int) -> None:
        self.bodies[run], self.heads[run] = other.bodies[run], other.heads[run]

    @torch.no_grad()
    def inherit(self, old: Self, change: Change) -> None:
        """Weights are replaced and never written to, so the bodies can be shared."""
        source, target = (change.arms.source, change.arms.target) if self.per_arm else ([0], [0])
        self.bodies = old.bodies
        for new, kept in zip(self.heads.parameters(), old.heads.parameters(), strict=True):
            new[target] = kept[source]

    def _played(self, x: Tensor, arm: Tensor) -> Tensor:
        scores, arm = self._evaluate(x)[1], arm.unsqueeze(-1)
        if not self.per_arm:
            return scores.squeeze(-1)
        played = scores.gather(-1, arm).squeeze(-1)
        if self.exclusive:  # the log odds of the played arm under a softmax
            played = played - scores.scatter(-1, arm, -torch.inf).logsumexp(-1)
        return played

    def _loss(self, scores: Tensor, reward: Tensor, reduction: str) -> Tensor:
        loss = functional.binary_cross_entropy_with_logits if self.binary else functional.mse_loss
        return loss(scores, reward, reduction=reduction)

    def _evaluate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_batched:
            x = x * self.gain
            for layers in zip(*self.bodies, strict=True):
                x = _linear(layers, x) if isinstance(layers[0], nn.Linear) else layers[0](x)
            return x, _linear(self.heads, x)
        pairs = zip(self.bodies, x, strict=True)
        hidden = [
            body(*(part * self.gain for part in z.split(self.sizes, -1))) for body, z in pairs
        ]
        scores = [head(rows) for head, rows in zip(self.heads, hidden, strict=True)]
        return torch.stack(hidden), torch.stack(scores)


def _linear(layers: Iterable[Any], x: Tensor) -> Tensor:
    """Each run's `nn.Linear` on its own rows, `[runs, batch, inputs]`, in one product."""
    weights, biases = zip(*((layer.weight, layer.bias) for layer in layers), strict=True)
    return torch.baddbmm(torch.stack(biases).unsqueeze(1), x, torch.stack(weights).mT)


def _untie(_module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """A safetensors file takes no two tensors that share memory, as tied weights do."""
    own = (item for item in state.items() if item[0].startswith(prefix))
    state.update({key: value.clone() for key, value in own if isinstance(value, Tensor)})


def _width(body: nn.Module, sizes: list[int], dtype: torch.dtype) -> int:
    inputs = " and ".join(map(str, sizes))
    try:
        with torch.no_grad():
            output = body(*(torch.zeros(2, size, dtype=dtype, device="cpu") for size in sizes))
    except (RuntimeError, TypeError, IndexError) as error:
        raise ValueError(f"its network fails on {inputs} inputs: {error}") from error
    if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2):
        raise ValueError(f"its network must turn [batch, {inputs}] into [batch, width]")
    return output.shape[1]

"""A learned map's networks, one for each run, and the loss that trains them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbandits.features.maps.steps import unit_length
from torchbandits.problem import Problem
from torchbandits.randomness import seeded_generator


class RewardNetworks(nn.Module):
    """Each has a user's body, and a linear head that predicts the reward of every arm."""

    def __init__(
        self, body: Callable[[int], nn.Module], inputs: int, problem: Problem, name: str
    ) -> None:
        super().__init__()
        self.gain = math.sqrt(inputs)  # from unit length to about unit variance
        self.binary, self.exclusive = problem.reward == "binary", problem.exclusive
        self.bodies, self.heads = nn.ModuleList(), nn.ModuleList()
        for run in range(problem.runs):
            with seeded_modules(problem.seed, f"{name}/{run}"), torch.device("cpu"):
                self.bodies.append(body(inputs))
                hidden = _width(self.bodies[run].to(problem.dtype).eval(), inputs, problem.dtype)
                self.heads.append(nn.Linear(hidden, problem.arms, dtype=problem.dtype))
        self.width = hidden + problem.arms

    def features(self, x: Tensor) -> Tensor:
        """The last layer and the predictions: `[runs, batch, inputs]` -> `[runs, batch, width]`."""
        hidden, scores = self._evaluate(x)
        if self.binary:
            scores = scores.softmax(-1) if self.exclusive else scores.sigmoid()
        return torch.cat([unit_length(hidden), scores], -1)

    def forward(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        """The sum of the runs' mean losses. `arm` and `reward` are `[runs, batch]`."""
        scores, arm = self._evaluate(x)[1], arm.unsqueeze(-1)
        played = scores.gather(-1, arm).squeeze(-1)
        if self.exclusive:  # the log odds of the played arm under a softmax
            played = played - scores.scatter(-1, arm, -torch.inf).logsumexp(-1)
        loss = functional.binary_cross_entropy_with_logits if self.binary else functional.mse_loss
        return loss(played, reward) * len(reward)

    def _evaluate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = [body(rows) for body, rows in zip(self.bodies, x * self.gain, strict=True)]
        scores = [head(rows) for head, rows in zip(self.heads, hidden, strict=True)]
        return torch.stack(hidden), torch.stack(scores)


@contextmanager
def seeded_modules(seed: int, stream: str) -> Iterator[None]:
    """Modules draw first weights and dropout from torch's global generator. It is put back."""
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seeded_generator(seed, stream).initial_seed())
        yield


def _width(body: nn.Module, inputs: int, dtype: torch.dtype) -> int:
    try:
        with torch.no_grad():
            output = body(torch.zeros(2, inputs, dtype=dtype, device="cpu"))
    except RuntimeError as error:
        raise ValueError(f"its network fails on {inputs} inputs: {error}") from error
    if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2):
        raise ValueError(f"its network must turn [batch, {inputs}] into [batch, width]")
    return output.shape[1]

"""One training of a learned map's networks. It works on copies, so any thread may run it."""

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from torchbandits.features.maps.learned import LearnedMap, Schedule
from torchbandits.policies.learned.drawing import drawing_from
from torchbandits.policies.learned.history import Rows
from torchbandits.policies.learned.networks import RewardNetworks

# Given a module that turns a batch into its loss, the batches, their number and a learning rate.
Train = Callable[[nn.Module, Iterable[tuple[Tensor, ...]], int, float], None]
# Within it, the random numbers that modules draw on the device come from the generator.
Drawing = Callable[[torch.Generator, torch.device], AbstractContextManager[object]]

WEIGHT_DECAY = 0.05
ALLOWED_RISE = 0.2  # of the loss, as a share of that of predicting nothing


def optimiser_for(
    loss: nn.Module, steps: int, learning_rate: float
) -> tuple[torch.optim.Optimizer, LRScheduler]:
    """AdamW, at a rate that falls to 0 over `steps`."""
    weights = loss.parameters()
    optimiser = torch.optim.AdamW(weights, learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
    return optimiser, CosineAnnealingLR(optimiser, steps)


def train_in_torch(
    loss: nn.Module, batches: Iterable[tuple[Tensor, ...]], steps: int, learning_rate: float
) -> None:
    """Minimise `loss(*batch)` over the `steps` batches."""
    optimiser, schedule = optimiser_for(loss, steps, learning_rate)
    with torch.enable_grad():
        for batch in batches:
            loss(*batch).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()


class Trained(NamedTuple):
    """Where training has failed, `networks` has a run's old weights, and `fault` says why."""

    networks: RewardNetworks
    training_loss: Tensor  # of the new weights on all rows, `[runs]`
    validation_loss: Tensor  # of the old weights on the rows that they were not trained on
    fault: str | None


@dataclass(frozen=True, eq=False)
class Training:
    """`networks` is a copy that nothing else uses. It has not seen the last `unseen` rows."""

    networks: RewardNetworks
    rows: Rows
    unseen: int
    recipe: LearnedMap
    schedule: Schedule
    generator: torch.Generator
    allowed_rise: float = ALLOWED_RISE

    @torch.inference_mode(False)
    def run(self, train: Train, drawing: Drawing = drawing_from) -> Trained:
        old = self.networks
        losses, new = self._losses(old), copy.deepcopy(old)
        before, validation = losses.mean(-1), losses[:, -self.unseen :].mean(-1)
        try:
            self._fit(new, train, drawing)
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            return Trained(old, before, validation, f"failed in training ({cause})")
        after = self._losses(new).mean(-1)
        limit = before.nan_to_num(math.inf) + self.allowed_rise * old.blank_loss(self.rows.rewards)
        is_good = after.isfinite() & ~(after > limit)
        diverged = [run for run, good in enumerate(is_good) if not (good and new.is_finite(run))]
        for run in diverged:
            new.take_run(old, run)
            after[run] = before[run]
        fault = "diverged or gave NaN (try a lower learning_rate)" if diverged else None
        return Trained(new, after, validation, fault)

    def _fit(self, networks: RewardNetworks, train: Train, drawing: Drawing) -> None:
        recipe, rows, generator = self.recipe, self.rows, self.generator.clone_state()
        passes = math.ceil(recipe.epochs * rows.size / recipe.batch_size)
        steps = min(max(passes, self.schedule.min_steps), recipe.max_steps)
        picks = torch.randint(
            rows.size, (steps, recipe.batch_size), generator=generator, device="cpu"
        )
        batches = (tuple(rows.at(batch)) for batch in picks.to(rows.arms.device))
        with drawing(generator, rows.arms.device):
            train(networks.train(), batches, steps, self.schedule.learning_rate)
        networks.eval()

    @torch.no_grad()
    def _losses(self, networks: RewardNetworks) -> Tensor:
        return torch.cat([networks.losses(*block) for block in self.rows.blocks()], -1)


# Begins a training, and returns a function that waits for its outcome.
Start = Callable[[Training, Train], Callable[[], Trained]]

"""One learned map in play: its networks, its history, and when they are trained."""

import copy
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from torchbandits.features.maps.learned import LearnedMap
from torchbandits.policies.base import SPREAD
from torchbandits.policies.learned.columns import Source
from torchbandits.policies.learned.history import History, Rows
from torchbandits.policies.learned.networks import RewardNetworks
from torchbandits.policies.learned.training import Start, Train, Trained, Training
from torchbandits.problem import Problem
from torchbandits.randomness import seeded_generator
from torchbandits.reindexing import Change, inherit_state
from torchbandits.state import Stateful


class TrainedMap(Stateful):
    """Training begins when `seen` rewards reach `due`, on the `taken` rows of the history.

    Its outcome takes effect at once. With a `background` to start it in, that is `recipe.delay`
    rewards later, so the time that it takes changes no decision.
    """

    counters = ("seen", "due", "began", "taken", "learned")
    losses: Tensor  # in training and in validation, `[2, runs]`

    def __init__(
        self,
        name: str,
        recipe: LearnedMap,
        problem: Problem,
        train: Train,
        background: Start | None = None,
    ) -> None:
        super().__init__()
        self.name, self.recipe, self.problem = name, recipe, problem
        self.schedule = recipe.schedule(problem.edition)
        self.train_networks, self.background = train, background
        self.source = Source(problem.layout, name, recipe)
        self.networks = self._first_networks()
        self.width = self.networks.width + problem.layout.shared
        self.history = History(problem, self.source.inputs + problem.layout.shared)
        losses = torch.zeros(2, problem.runs, dtype=problem.dtype, device="cpu")
        self.register_buffer("losses", losses)
        self.seen, self.due, self.taken = 0, self.schedule.first_refresh, 0
        self.began = self.learned = 0  # `seen` as the last training began, and the last to end
        self._outcome: Callable[[], Trained] | None = None

    @property
    def memory(self) -> int:
        return self.recipe.memory

    def train(self, mode: bool = True) -> Self:
        """A parent's `train()` must not turn dropout on."""
        return self

    def features(self, inputs: Tensor) -> Tensor:
        """From `source`'s columns: `[runs or 1, batch, columns]` -> `[runs, batch, width]`."""
        inputs, count = inputs.expand(self.problem.runs, -1, -1), self.source.inputs
        with torch.set_grad_enabled(inputs.requires_grad):
            features = self.networks.features(inputs[..., :count])
        if not features.is_cpu:  # looking would wait for the device; training reports the fault
            features = features.nan_to_num(0, 0, 0)
        elif not math.isfinite(features.detach().sum()):
            self._warn("gave NaN or infinity, which count as 0")
            features = features.nan_to_num(0, 0, 0)
        shared = inputs[..., count:]
        return torch.cat([features, shared], -1) if shared.numel() else features

    def remember(self, columns: Tensor, arm: Tensor, reward: Tensor) -> None:
        """Store a round that the policy has been scored on. `columns` is the played arms'."""
        self.history.append(self.source(columns), arm, reward)
        self.seen += 1

    def refresh(self) -> bool:
        """Do what is due after a reward. Says whether the weights have changed."""
        if self.began == self.learned:
            if self.seen < self.due:
                return False
            self.begin()
        delay = 0 if self.background is None else self.recipe.delay
        if self.seen < min(self.began + delay, self.due - 1):
            self._outcome = self._outcome or self._start()  # a saved state holds no thread
            return False
        self.finish()
        return True

    def begin(self) -> None:
        self.history.keep_last(self.memory)
        self.began, self.taken = self.seen, self.history.stored
        self.due = self.seen + math.ceil(self.taken * self.schedule.growth) - self.taken

    def finish(self) -> None:
        trained = (self._outcome or self._start())()
        self.networks, self.learned, self._outcome = trained.networks, self.began, None
        self.losses = torch.stack([trained.training_loss, trained.validation_loss])
        if trained.fault is not None:
            self._warn(f"{trained.fault} after {self.began:,} rewards: it keeps its last weights")

    def inherit(self, old: Self, change: Change) -> None:
        """A training that was under way begins again, on the arms that there are now."""
        inherit_state(self, old, change)
        self.taken = old.history.carried(old.history.rows.at(slice(old.taken)), change.arms).size
        if not self.taken:
            self.began = self.learned

    def diagnostics(self) -> dict[str, Tensor]:
        if not (self.taken and self.learned):
            return {}
        tags = f"learned/{self.name}/training_loss", f"learned/{self.name}/validation_loss"
        return dict(zip(tags, self.losses, strict=True))

    def _first_networks(self) -> RewardNetworks:
        networks = RewardNetworks(self.recipe, self.source.sizes, self.problem, self.name)
        networks.silence_heads()
        return networks.eval()

    def _start(self) -> Callable[[], Trained]:
        if self.background is None:
            return partial(self._training().run, self.train_networks)
        return self.background(self._training(), self.train_networks)

    def _training(self) -> Training:
        columns, arms, rewards = self.history.rows.at(slice(self.taken))
        rows = Rows(columns[..., : self.source.inputs], arms, self._targets(rewards).to(columns))
        generator = seeded_generator(self.problem.seed, f"{self.name}/at {self.began}")
        with torch.inference_mode(False):
            networks = copy.deepcopy(self.networks)
        unseen = self.began - self.learned
        return Training(networks, rows, unseen, self.recipe, self.schedule, generator)

    def _targets(self, rewards: Tensor) -> Tensor:
        """Real rewards in standard units, whatever their own."""
        if self.problem.reward == "binary":
            return rewards
        spread, mean = torch.std_mean(rewards, -1, correction=0, keepdim=True)
        return (rewards - mean) * SPREAD / spread.where(spread > 0, 1)

    def _warn(self, fault: str) -> None:
        warnings.warn(f"learned map {self.name!r} {fault}", stacklevel=2)

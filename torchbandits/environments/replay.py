"""A log as an environment, by rejection sampling (Li et al. 2011; Langford et al. 2008)."""

import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_count
from torchbandits.data.logs import Log, read_log
from torchbandits.devices import require_memory
from torchbandits.environments.base import Outcome
from torchbandits.environments.rows import DEFAULT_HORIZON, OnData
from torchbandits.features.pipeline import Switches
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import seeded_generator
from torchbandits.recipe import Recipe

SPARE_DEVIATIONS = 4.5  # a run then has less than 1 chance in 20,000 of running out of rows


class Replay(OnData):
    """Shows each run the log's rows until its policy picks the logged arm. That is one round.

    A row is kept with probability `floor`/propensity, so that every context and arm becomes a
    round equally often, whatever the logging policy preferred. `floor` is the log's least
    propensity; a higher one gives more rounds, and a bias. `path` may be a `Log`, and `options`
    are `read_log`'s. The best arm is unknown, so regret is the log's top reward less the one won.
    Of a log of slates, the first slots are replayed. Without `shuffle`, rows come in the order of
    their decisions.
    """

    queue: Tensor  # each run's rows in order, `[runs, longest + 1]`, padded with -1
    cursor: Tensor
    logged_arm: Tensor
    logged_reward: Tensor
    available: Tensor | None

    def __init__(
        self,
        path: Any,
        floor: float | None = None,
        *,
        features: Mapping[str, Any] | None = None,
        runs: int = 1,
        seed: int = 0,
        horizon: int | None = None,
        dtype: torch.dtype = torch.float32,
        preparation: Switches = None,
        shuffle: bool = True,
        recipe: Recipe | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        require_count("runs", runs)
        log = path if isinstance(path, Log) else read_log(path, **options)
        log, recipe = log.first_slots().unweighted(seed), recipe or Recipe()
        log = self.log = log if shuffle else log.in_order()
        self.floor = _checked_floor(log, floor)
        keep = (self.floor / log.require_propensity()).clamp_max(1)
        self.most_rounds, self.top_reward = _most_rounds(log, keep), log.reward_range[1]
        horizon = self._checked_horizon(horizon)
        used, queue = _queues(keep, runs, seed, shuffle)
        columns, layout = log.features(
            features, rows=used, seed=seed, dtype=dtype, preparation=preparation, recipe=recipe
        )
        available = None if log.available is None else log.available[used]
        self.register_fixed(queue=queue, columns=columns, index=layout.index, available=available)
        self.register_fixed(logged_arm=log.arm[used], logged_reward=log.reward[used].to(dtype))
        self.register_buffer("cursor", torch.zeros(runs, 1, dtype=torch.long, device="cpu"))
        logged = (
            each.numpy().tobytes() for each in (log.arm, log.reward, log.require_propensity())
        )
        self.fingerprint = hashlib.sha256(b"".join(logged)).digest()
        self.problem = Problem(
            runs,
            len(log.arms),
            layout,
            per_arm=True,
            reward="binary" if log.binary else "real",
            horizon=horizon,
            seed=seed,
            dtype=dtype,
            recipe=recipe,
        )

    def offer(self) -> Offer:
        rows = self._rows()
        available = None if self.available is None else self.available[rows]
        return Offer(self.columns[rows].unsqueeze(1), self.index, available)

    def agree(self, choose: Callable[[Offer], Tensor]) -> tuple[Offer, Tensor]:
        """A run that has picked its row's arm waits at that row for the others."""
        waiting = torch.zeros_like(self.cursor[:, 0], dtype=torch.bool)
        while True:
            offer, logged = self.offer(), self.logged_arm[self._rows()]
            waiting |= choose(offer) == logged
            if waiting.all():
                return offer, logged
            self.cursor += ~waiting[:, None]

    def pay(self, arm: Tensor) -> Outcome:
        rows = self._rows()
        if not arm.equal(self.logged_arm[rows]):
            raise ValueError("a log knows the logged arm's reward only: take the arm from `agree`")
        self.cursor += 1
        self.round += 1
        return Outcome(self.logged_reward[rows], self.top_reward - self.logged_reward[rows])

    def facts(self) -> dict[str, float]:
        """Regret is counted from the top reward, and not from the best arm's, which is unknown."""
        log = self.log
        return {
            "rows": len(log),
            "arms": len(log.arms),
            "regret_is_shortfall_from_reward": self.top_reward,
            "logging_policy_regret_per_round": self.top_reward - float(log.reward.mean()),
            "most_rounds": self.most_rounds,
            "propensity_floor": self.floor,
            **({"propensities_are_estimated": 1} if log.estimated else {}),
            "rows_below_floor": int((log.require_propensity() < self.floor).sum()),
        }

    def _rows(self) -> Tensor:
        rows = self.queue.gather(1, self.cursor).squeeze(1)
        if (rows < 0).any():
            raise ValueError(
                f"the log ran out after {self.round:,} rounds, because the policy picks arms that "
                f"it seldom holds: set horizon={self.round} or less"
            )
        return rows

    def _checked_horizon(self, horizon: int | None) -> int:
        supply = (
            f"the log's {len(self.log):,} rows, at a propensity floor of {self.floor:.2g}, "
            f"are sure to give only {self.most_rounds:,} rounds"
        )
        more = "a longer log, or a higher `floor`, which adds a bias"
        if self.most_rounds == 0:
            raise ValueError(f"{supply}: use `rank_maps`, {more}")
        if horizon is None:
            return min(self.most_rounds, DEFAULT_HORIZON)
        require_count("horizon", horizon)
        if horizon > self.most_rounds:
            raise ValueError(f"{supply}: set horizon={self.most_rounds} or less, or use {more}")
        return horizon


def _checked_floor(log: Log, floor: float | None) -> float:
    """With no `floor`, each arm must occur as often as the least propensity implies."""
    propensity = log.require_propensity()
    if len(log.arms) < 2:
        raise ValueError("the log has one arm, so there is nothing to choose: check `arm`")
    if floor is not None:
        require_between("`floor`", floor, 1e-12, 1)
        return float(floor)
    floor = float(propensity.min())
    offered = len(log) if log.available is None else log.available.sum(0)
    due = floor * offered * torch.ones(len(log.arms), device="cpu")
    kept = log.arm.bincount(floor / propensity, minlength=len(log.arms))
    if (short := kept < due - SPARE_DEVIATIONS * due.sqrt()).any():
        raise ValueError(
            f"the arm {log.arms[int(short.nonzero()[0])]!r} is rarer than the log's propensities "
            "imply, so some rows gave it no chance and a replay would be biased: check "
            "`propensity`, set `available`, or accept the bias with `floor`"
        )
    return floor


def _most_rounds(log: Log, keep: Tensor) -> int:
    """A kept row becomes a round with probability 1/arms, so the count is about binomial."""
    choices = len(log.arms) if log.available is None else log.available.sum(-1)
    expected = float((keep / choices).sum())
    return max(0, math.floor(expected - SPARE_DEVIATIONS * math.sqrt(expected)))


def _queues(keep: Tensor, runs: int, seed: int, shuffle: bool) -> tuple[Tensor, Tensor]:
    """The rows that some run keeps, and each run's rows in turn as positions among those."""
    require_memory(f"{runs:,} runs of the log", 40 * runs * float(keep.sum()))
    queues = []
    for run in range(runs):
        generator = seeded_generator(seed, f"rows/{run}")
        order = torch.randperm(len(keep), generator=generator, device="cpu")
        order = order if shuffle else order.sort().values
        level = torch.rand(len(keep), generator=generator, dtype=keep.dtype, device="cpu")
        queues.append(order[level < keep[order]])
    padded = torch.nn.utils.rnn.pad_sequence(queues, batch_first=True, padding_value=-1)
    used, positions = torch.nn.functional.pad(padded, (0, 1), value=-1).unique(return_inverse=True)
    return used[1:], positions - 1

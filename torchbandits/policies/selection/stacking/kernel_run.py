"""One run of `Stacking` on NumPy arrays, as `Bandit` plays it."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy import ndarray

from torchbandits import kernels
from torchbandits.policies.base import Compare, HostAnswer, OneRun, Records
from torchbandits.policies.selection.stacking.rule import choose
from torchbandits.state import uninterrupted

if TYPE_CHECKING:
    from torchbandits.policies.selection.stacking.policy import Stacking

ALL_ARMS = np.empty((0, 0), bool)
MOST_ROWS = 256  # in one call, since other threads and Ctrl-C wait for its end


class KernelRun(OneRun):
    """One kernel call for a choice, for many rewards, or for the scores of many rows."""

    policy: "Stacking"

    def __init__(self, policy: "Stacking") -> None:
        super().__init__(policy)
        schedule = policy.schedule
        self.stops, self.review = {*schedule.recentre, *schedule.rescale}, schedule.review
        self.arm, self.reward = np.zeros((1, 1), np.int64), np.zeros((1, 1))

    @property
    def held(self) -> Any:
        return self.policy.views if kernels.kernels_enabled() else None

    def answer(self, columns: ndarray, available: ndarray | None) -> HostAnswer:
        if (held := self.held) is None:
            return super().answer(columns, available)
        self.check(columns, available)
        out = np.empty((4, 1, self.arms))
        mask = ALL_ARMS if available is None else available[None]
        leader = kernels.stack.decide(held, columns[None], mask, out)
        return HostAnswer(out[0, 0], out[1:, 0], False, self.policy.candidates[leader])

    def update(self, columns: ndarray, available: ndarray | None, arm: int, reward: float) -> None:
        if (held := self.held) is None:
            return super().update(columns, available, arm, reward)
        self.check(columns, available, arm, reward)
        self.arm[0, 0], self.reward[0, 0] = arm, reward
        return self._teach(held, columns[None, None], self.arm, self.reward)

    def update_block(self, columns: ndarray, arms: ndarray, rewards: ndarray) -> None:
        if self.held is None or not len(arms):
            return super().update_block(columns, arms, rewards)
        if not len(columns) == len(arms) == len(rewards):
            raise ValueError("there must be an arm and a reward for each row of columns")
        for arm, reward in (arms.min(), rewards.min()), (arms.max(), rewards.max()):
            self.check(columns[0], None, arm, reward)
        given = np.ascontiguousarray(columns), arms.astype(np.int64), rewards.astype(float)
        done = self.policy.rounds
        stops = {at - done for at in self.stops if 0 < at - done < len(arms)}
        for start, stop in pairwise(sorted({*range(0, len(arms), MOST_ROWS), *stops, len(arms)})):
            self._teach(self.held, *(part[start:stop, None] for part in given))
        return None

    def scores(self, columns: ndarray) -> ndarray | None:
        if (held := self.held) is None or not len(columns):
            return super().scores(columns)
        self.check(columns[0])
        out = np.empty((len(columns), self.arms))
        for start in range(0, len(columns), MOST_ROWS):
            part = slice(start, start + MOST_ROWS)
            kernels.stack.score_rows(held, np.ascontiguousarray(columns[part]), out[part])
        return out

    @torch.no_grad()
    def compare(self, columns: ndarray, records: Records) -> Compare:
        """An item's own record adds to its variance."""
        policy, held, items = self.policy, self.held, len(columns)
        if policy.problem.per_arm:
            return super().compare(columns, records)
        self.check(columns[:1])
        if held is None:
            sums = policy.item_sums(self.offer(columns, None).columns).cpu().numpy()
        else:
            by_item = np.empty((items, 1, 4))
            kernels.stack.sum_items(held, np.ascontiguousarray(columns[:, None]), by_item)
            sums = by_item.T
        sums[2] += policy.tally.noise.item() * records.variances
        leader = policy.candidates[int(policy.mixture.by_owner(len(policy.candidates)).argmax())]

        def among(available: ndarray) -> HostAnswer:
            if available.shape != (items,):
                raise ValueError(f"`available` must be booleans of shape [{items}]")
            if held is None:
                given = [
                    torch.from_numpy(x).to(policy.layout_index.device) for x in (sums, available)
                ]
                out = choose(policy.tally, given[0], given[1], of_arms=False).cpu().numpy()
            else:
                out = np.empty(sums.shape)
                kernels.stack.choose_items(held, by_item[:, 0], available[None], out)
            return HostAnswer(out[0, 0], out[1:, 0], False, leader)

        return among

    def _teach(self, held: Any, columns: ndarray, arms: ndarray, rewards: ndarray) -> None:
        """Only the last of these rounds may be one after which all is learned again."""
        policy, teach = self.policy, kernels.stack.teach
        first, last = policy.rounds + 1, policy.rounds + len(arms)
        if last in self.stops:
            with uninterrupted():
                teach(held, columns, arms, rewards, first, self.review)
                policy.rounds = last
                policy.learn_again()
            return
        # Python hears Ctrl-C only after a call, so nothing comes between the count and the kernel.
        vars(policy)["rounds"] = last
        teach(held, columns, arms, rewards, first, self.review)

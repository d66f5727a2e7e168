"""One run of `Stacking` on NumPy arrays, as `Bandit` plays it."""

from itertools import pairwise
from math import isfinite
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy import empty, ndarray

from torchbandits import kernels
from torchbandits.kernels import kernels_enabled
from torchbandits.policies.base import Compare, HostAnswer, OneRun, Records
from torchbandits.policies.selection.stacking.rule import choose
from torchbandits.state import uninterrupted

if TYPE_CHECKING:
    from torchbandits.policies.selection.stacking.policy import Stacking

ALL_ARMS = empty((0, 0), bool)
MOST_ROWS = 256  # in one call, since other threads and Ctrl-C wait for its end


class KernelRun(OneRun):
    """One kernel call for a choice, for many rewards, or for the scores of many rows.

    A round's kernels take only microseconds, so `answer` and `update` spare what calls they can.
    """

    policy: "Stacking"

    def __init__(self, policy: "Stacking") -> None:
        super().__init__(policy)
        schedule = policy.schedule
        self.stops, self.review = {*schedule.recentre, *schedule.rescale}, schedule.review
        self.every_arm, self.candidates = np.ones(self.arms, bool), policy.candidates

    @property
    def held(self) -> Any:
        return self.policy.views if kernels_enabled() else None

    def answer(self, columns: ndarray, available: ndarray | None) -> HostAnswer:
        if not kernels_enabled() or (held := self.policy.views) is None:
            return super().answer(columns, available)
        if available is not None or columns.shape not in self.shapes:
            self.check(columns, available)
        out, mask = empty((4, self.arms)), self.every_arm if available is None else available
        leader = kernels.stack.decide_one(held, columns, mask, out)
        return HostAnswer(out[0], out[1:], False, self.candidates[leader])

    def update(self, columns: ndarray, available: ndarray | None, arm: int, reward: float) -> None:
        if not kernels_enabled() or (held := self.policy.views) is None:
            return super().update(columns, available, arm, reward)
        fits = columns.shape in self.shapes and 0 <= arm < self.arms and isfinite(reward)
        if available is not None or not fits:
            self.check(columns, available, arm, reward)
        teach, state = kernels.stack.teach_one, self.policy.__dict__
        number, reward = state["rounds"] + 1, float(reward)
        if number not in self.stops:
            # Python hears Ctrl-C only after a call, so nothing parts the count from the kernel.
            state["rounds"] = number
            return teach(held, columns, arm, reward, number, self.review)
        with uninterrupted():
            teach(held, columns, arm, reward, number, self.review)
            state["rounds"] = number
            return self.policy.learn_again()

    def update_block(self, columns: ndarray, arms: ndarray, rewards: ndarray) -> None:
        if self.held is None or not len(arms):
            return super().update_block(columns, arms, rewards)
        if not len(columns) == len(arms) == len(rewards):
            raise ValueError("there must be an arm and a reward for each row of columns")
        for arm, reward in (arms.min(), rewards.min()), (arms.max(), rewards.max()):
            self.check(columns[0], None, arm, reward)
        given = np.ascontiguousarray(columns), arms.astype(np.int64), rewards.astype(float)
        teach, state, done = kernels.stack.teach, vars(self.policy), self.policy.rounds
        # A row after which all is learned again goes alone.
        alone = [at - done - 1 for at in self.stops if 0 < at - done <= len(arms)]
        ends = {*range(0, len(arms), MOST_ROWS), *alone, *(row + 1 for row in alone), len(arms)}
        for start, stop in pairwise(sorted(ends)):
            if start in alone:
                self.update(given[0][start], None, given[1][start], given[2][start])
                continue
            arguments = self.held, *(part[start:stop, None] for part in given), done + start + 1
            state["rounds"] = done + stop
            teach(*arguments, self.review)
        return None

    def scores(self, columns: ndarray) -> ndarray | None:
        if (held := self.held) is None or not len(columns):
            return super().scores(columns)
        self.check(columns[0])
        out = empty((len(columns), self.arms))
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
            sums = policy.item_sums(self.offer(columns, None).columns).cpu().numpy().T
        else:
            sums = empty((items, 1, 4))
            kernels.stack.sum_items(held, np.ascontiguousarray(columns[:, None]), sums)
        sums[:, 0, 2] += policy.tally.noise.item() * records.variances
        leader = policy.candidates[int(policy.mixture.by_owner(len(policy.candidates)).argmax())]

        def among(available: ndarray) -> HostAnswer:
            if available.shape != (items,):
                raise ValueError(f"`available` must be booleans of shape [{items}]")
            if held is None:
                device = policy.layout_index.device
                own, mask = (torch.from_numpy(x).to(device) for x in (sums.T, available))
                out = choose(policy.tally, own, mask, of_arms=False)[:, 0].cpu().numpy()
            else:
                kernels.stack.choose_items(held, sums[:, 0], available, out := empty((4, items)))
            return HostAnswer(out[0], out[1:], False, leader)

        return among

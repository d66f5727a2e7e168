"""One run of `Stacking` on NumPy arrays, as `Bandit` plays it."""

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


class KernelRun(OneRun):
    """One kernel call for a choice, for many rewards, or for the scores of many rows."""

    policy: "Stacking"

    def __init__(self, policy: "Stacking") -> None:
        super().__init__(policy)
        schedule = policy.schedule
        self.stops, self.review = {*schedule.recentre, *schedule.rescale}, schedule.review

    @property
    def held(self) -> Any:
        return self.policy.views if kernels.kernels_enabled() else None

    def answer(self, columns: ndarray, available: ndarray | None) -> HostAnswer:
        if (held := self.held) is None:
            return super().answer(columns, available)
        self.check(columns, available)
        out = np.empty((4, 1, self.policy.problem.arms))
        mask = ALL_ARMS if available is None else available[None]
        leader = kernels.stack.decide(held, columns[None], mask, out)
        return HostAnswer(out[0, 0], out[1:, 0], False, self.policy.candidates[leader])

    def update(self, columns: ndarray, available: ndarray | None, arm: int, reward: float) -> None:
        if self.held is None:
            return super().update(columns, available, arm, reward)
        self.check(columns, available, arm, reward)
        return self._teach(columns[None, None], np.array([[arm]]), np.array([[reward]], float))

    def update_block(self, columns: ndarray, arms: ndarray, rewards: ndarray) -> None:
        if self.held is None or not len(arms):
            return super().update_block(columns, arms, rewards)
        if not len(columns) == len(arms) == len(rewards):
            raise ValueError("there must be an arm and a reward for each row of columns")
        for arm, reward in (arms.min(), rewards.min()), (arms.max(), rewards.max()):
            self.check(columns[0], None, arm, reward)
        given = np.ascontiguousarray(columns), arms.astype(np.int64), rewards.astype(float)
        done = self.policy.rounds
        ends = sorted({at - done for at in self.stops if 0 < at - done < len(arms)})
        for start, stop in zip([0, *ends], [*ends, len(arms)], strict=True):
            self._teach(*(part[start:stop, None] for part in given))
        return None

    def scores(self, columns: ndarray) -> ndarray | None:
        if (held := self.held) is None or not len(columns):
            return super().scores(columns)
        self.check(columns[0])
        out = np.empty((len(columns), self.policy.problem.arms))
        kernels.stack.score_rows(held, np.ascontiguousarray(columns), out)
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
            sums = np.empty((4, 1, items))
            kernels.stack.sum_items(held, np.ascontiguousarray(columns), sums[:, 0])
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
                kernels.stack.choose_items(held, sums[:, 0], available[None], out := 0 * sums)
            return HostAnswer(out[0, 0], out[1:, 0], False, leader)

        return among

    def _teach(self, columns: ndarray, arms: ndarray, rewards: ndarray) -> None:
        """Only the last of these rounds may be one after which all is learned again."""
        policy = self.policy
        first, last = policy.rounds + 1, policy.rounds + len(arms)
        if last in self.stops:
            with uninterrupted():
                kernels.stack.teach(policy.views, columns, arms, rewards, first, self.review)
                policy.rounds = last
                policy.learn_again()
            return
        teach, held = kernels.stack.teach, policy.views
        # Python hears Ctrl-C only after a call, so nothing comes between the count and the kernel.
        vars(policy)["rounds"] = last
        teach(held, columns, arms, rewards, first, self.review)

"""A group lasso over a layout of maps, on a history that grows by one row a round."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbandits.checks import require_count, require_finite, require_positive
from torchbandits.estimators.lasso.fit import (
    MAX_STEPS,
    Design,
    check_options,
    gap_unit,
    relative_gap,
    thresholds_for,
)
from torchbandits.estimators.lasso.newton import FEW_COLUMNS, GramSystem, second_moments
from torchbandits.estimators.lasso.task import Goal, Groups, Solution
from torchbandits.estimators.mle import LogisticLoss
from torchbandits.problem import Layout
from torchbandits.state import Stateful, Tensors, stored_by_name

FIRST_CAPACITY, GROWTH = 32, 1.25
PAST = "past_columns", "past_rewards", "past_arms"


class History(NamedTuple):
    columns: Tensor  # `[runs, rounds, columns]`
    rewards: Tensor  # `[runs, rounds]`
    arms: Tensor | None  # `[runs, rounds]`, in the per-arm form


class OnlineGroupLasso(Stateful):
    """One group lasso for each run, with a group for each map of `layout`.

    With `arms`, a map has one θ for each arm, and its group holds them all. After `refit`,
    `norms` is ‖θ_j‖, `[runs, models]`, and `gap` is the relative duality gap, `[runs]`. `coef` is
    each column's coefficient, summed over the maps that share it: `[runs, columns]`, or
    `[runs, arms, columns]`.
    """

    counters = ("rounds", "fitted")
    precise = ("moments", "thresholds")
    past_columns: Tensor
    past_rewards: Tensor
    past_arms: Tensor
    moments: Tensor
    coef: Tensor
    norms: Tensor
    gap: Tensor
    thresholds: Tensor  # n·α·w_j of the last fit, which saw the first n = `fitted` rows

    def __init__(
        self,
        layout: Layout,
        runs: int,
        arms: int | None = None,
        loss: str = "squared",
        tol: float = 1e-6,
        *,
        max_steps: int = MAX_STEPS,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_options(loss, tol, max_steps)
        require_count("runs", runs)
        if arms is not None:
            require_count("arms", arms)
        self.layout, self.runs, self.arms = layout, runs, arms
        self.loss, self.tol, self.max_steps = loss, tol, max_steps
        self.rounds = self.fitted = 0
        columns, index = layout.columns, (layout.index % layout.columns).to(device)
        self.from_moments = arms is None and loss == "squared" and columns <= FEW_COLUMNS
        self._groups = Groups.of(index, columns)
        like = index.new_zeros((), dtype=dtype or torch.get_default_dtype())
        side = columns + 1 if self.from_moments else 0
        self.register_buffer("past_columns", like.new_zeros(runs, 0, columns))
        self.register_buffer("past_rewards", like.new_zeros(runs, 0))
        self.register_buffer("past_arms", index.new_zeros(runs, 0))
        self.register_buffer("moments", like.new_zeros(runs, side, side, dtype=torch.float64))
        self.register_buffer("coef", like.new_zeros(runs, *([arms] if arms else []), columns))
        self.register_buffer("norms", like.new_zeros(runs, layout.models))
        self.register_buffer("gap", like.new_zeros(runs))
        self.register_buffer("thresholds", torch.zeros_like(self.norms, dtype=torch.float64))

    @property
    def groups(self) -> Groups:
        if self._groups.index.device != self.coef.device:
            self._groups = Groups.of(self._groups.index.to(self.coef.device), self.layout.columns)
        return self._groups

    @property
    def history(self) -> History:
        """Views of the rows so far."""
        arms = None if self.arms is None else self.past_arms[:, : self.rounds]
        columns, rewards = self.past_columns[:, : self.rounds], self.past_rewards[:, : self.rounds]
        return History(columns, rewards, arms)

    def append(self, columns: Tensor, reward: Tensor, arm: Tensor | None = None) -> None:
        """Add a row: `[runs, columns]`, `[runs]`, and `[runs]` in the per-arm form.

        Only shapes are checked here, so that a round does not wait for the device.
        """
        self._check_row(columns, reward, arm)
        if self.rounds == self.past_rewards.shape[1]:
            self._make_room()
        self.past_columns[:, self.rounds] = columns = columns.detach()
        self.past_rewards[:, self.rounds] = reward = reward.detach()
        if self.arms is not None and arm is not None:
            self.past_arms[:, self.rounds] = arm
        if self.from_moments:
            row = torch.cat([columns, reward.unsqueeze(1)], dim=1).double()
            self.moments.addcmul_(row.unsqueeze(2), row.unsqueeze(1))
        self.rounds += 1

    def start_with(self, history: History) -> None:
        """Take these rows, without a copy, in place of those so far."""
        self.past_columns, self.past_rewards, arms = history
        self.rounds = self.past_rewards.shape[1]
        self.past_arms = self.past_arms.new_zeros(self.runs, self.rounds) if arms is None else arms
        if self.from_moments:
            self.moments = second_moments(self.past_columns, self.past_rewards)

    def keep_last(self, rounds: int) -> None:
        """Drop the older rows. Call `refit` next, since the last fit has seen them."""
        if rounds < self.rounds:
            kept = (getattr(self, name)[:, self.rounds - rounds : self.rounds] for name in PAST)
            self.start_with(History(*map(torch.clone, kept)))

    def stored(self) -> Tensors:
        """Without the room for later rows."""
        rows = {name: getattr(self, name)[:, : self.rounds].contiguous() for name in PAST}
        return stored_by_name(self) | rows

    def refit(self, penalty: float | Tensor, weights: Tensor | None = None) -> None:
        """Solve from the last fit. `penalty` is α, or `[runs]`; `weights` is `[runs, models]`."""
        start = Solution(self.coef.double(), self.norms.double(), self.gap)
        thresholds = thresholds_for(penalty, weights, self.rounds, start.norms)
        if self.rounds == 0:
            return
        with torch.inference_mode():
            fixed = None if weights is None else self._design().fixed_eta(thresholds)
            end, unit = self._solve(thresholds, fixed, start)
        if end.gap.is_cpu and not np.isfinite(end.gap.numpy()).all():  # name the cause
            require_finite("the history of features", self.history.columns)
            require_finite("the history of rewards", self.history.rewards)
        self.gap.copy_(relative_gap(end.gap, unit, self.tol))
        self.coef.copy_(end.coef)
        self.norms.copy_(end.norms)
        self.thresholds.copy_(thresholds)
        self.fitted = self.rounds

    def predict(self, columns: Tensor) -> Tensor:
        """Expected rewards: `[runs or 1, arms or 1, columns]` -> `[runs, arms]`."""
        return self.link(self.scores(columns, self.coef))

    def scores(self, columns: Tensor, coef: Tensor) -> Tensor:
        """`predict` before `link`, for any `coef` of the shape of this lasso's."""
        if self.arms is None and len(columns) == 1:  # one product serves all runs
            return coef @ columns[0].T
        return torch.einsum("rkc,rc->rk" if self.arms is None else "rkc,rkc->rk", columns, coef)

    def link(self, scores: Tensor) -> Tensor:
        return scores.sigmoid() if self.loss == "logistic" else scores

    def mean_squares(self) -> Tensor:
        """The mean squared length of each map's features so far, `[runs, models]`."""
        return (self._design().energies() / max(self.rounds, 1)).to(self.norms.dtype)

    def fitted_moments(self) -> Tensor:
        """[X y]ᵀ[X y] of the rows of the last fit, `[runs, columns + 1, columns + 1]`."""
        if self.from_moments and self.fitted == self.rounds:
            return self.moments
        rows = slice(self.fitted)
        return second_moments(self.past_columns[:, rows], self.past_rewards[:, rows])

    def _design(self) -> Design:
        columns, _, arm = self.history
        return Design(columns, self.groups, self.arms, arm)

    def _solve(
        self, thresholds: Tensor, fixed: Tensor | None, start: Solution
    ) -> tuple[Solution, Tensor]:
        """The solution, and the unit of its gap."""
        if self.from_moments:
            unit = self.moments[:, -1, -1]
            goal = Goal(thresholds, self.tol * unit, self.max_steps, fixed)
            return GramSystem(self.moments, self.groups).solve(goal, start.norms), unit
        targets = self.history.rewards.double()
        unit = gap_unit(targets, self.loss)
        goal = Goal(thresholds, self.tol * unit, self.max_steps, fixed)
        return self._design().solve(targets, self.loss, goal, start), unit

    def _make_room(self) -> None:
        capacity = max(FIRST_CAPACITY, int(self.rounds * GROWTH))
        for name in PAST:
            past = getattr(self, name)
            larger = past.new_zeros(self.runs, capacity, *past.shape[2:])
            larger[:, : self.rounds] = past
            setattr(self, name, larger)

    def _check_row(self, columns: Tensor, reward: Tensor, arm: Tensor | None) -> None:
        wanted = [self.runs, self.layout.columns]
        if list(columns.shape) != wanted:
            raise ValueError(f"columns has shape {list(columns.shape)}, not {wanted}")
        if reward.shape != (self.runs,):
            raise ValueError(f"reward has shape {list(reward.shape)}, not {[self.runs]}")
        if self.arms is not None and (arm is None or arm.shape != (self.runs,)):
            raise ValueError(f"the per-arm form needs an arm of shape {[self.runs]}")


def fit_on_support(lasso: OnlineGroupLasso, ridge: float) -> Tensor:
    """Minimise the summed loss plus `ridge`·‖θ‖²/2 over the maps of the last fit's support.

    That undoes the lasso's shrinkage. The loss is the lasso's own, on the rows of that fit.
    The result is shaped like `lasso.coef`.
    """
    require_positive("ridge", ridge)
    # A column that m selected maps share acts as one column times √m.
    gains = (lasso.groups.spread((lasso.norms > 0).double()) / ridge).sqrt_()
    if lasso.from_moments:
        both = torch.nn.functional.pad(gains, (0, 1), value=1)
        moments = lasso.fitted_moments() * both.unsqueeze(1) * both.unsqueeze(2)
        return (gains * _least_squares(moments)).to(lasso.coef.dtype)
    gains, picked = gains.topk(int(gains.count_nonzero(-1).max()))
    coef = torch.zeros_like(lasso.coef)
    if not picked.numel():
        return coef
    rows, rewards = lasso.past_columns[:, : lasso.fitted], lasso.past_rewards[:, : lasso.fitted]
    if lasso.arms is None:
        x = rows.take_along_dim(picked.unsqueeze(1), 2) * gains.unsqueeze(1)
        return coef.scatter_(1, picked, (gains * _fit(x, rewards, lasso.loss)).to(coef.dtype))
    for run, played in enumerate(lasso.past_arms[:, : lasso.fitted]):
        for arm in played.unique().tolist():
            x = rows[run, played == arm][None, :, picked[run]] * gains[run]
            found = _fit(x, rewards[run, played == arm][None], lasso.loss)[0]
            coef[run, arm, picked[run]] = (gains[run] * found).to(coef.dtype)
    return coef


def _fit(x: Tensor, rewards: Tensor, loss: str) -> Tensor:
    """With a ridge of 1: `[batch, n, columns]` in float64 -> `[batch, columns]`."""
    if x.shape[2] > x.shape[1]:  # the solution lies in the span of the rows
        basis, coordinates = torch.linalg.qr(x.mT)
        return (basis @ _fit(coordinates.mT, rewards, loss).unsqueeze(2)).squeeze(2)
    if loss == "squared":
        return _least_squares(second_moments(x, rewards))
    zero, clicks = torch.zeros_like(x[:, 0]), rewards.double()
    penalised = LogisticLoss(x, clicks, torch.ones_like(clicks), torch.diag_embed(zero + 1), zero)
    return penalised.minimise(zero).point[:, 0]


def _least_squares(moments: Tensor) -> Tensor:
    """Overwrites `moments`, which is [X y]ᵀ[X y]."""
    gram = moments[:, :-1, :-1]
    gram.diagonal(dim1=1, dim2=2).add_(1)
    return torch.linalg.solve_ex(gram, moments[:, :-1, -1:]).result.squeeze(2)

"""Moving what a policy has learned into one built for other arms or other maps.

This rests on two conventions. Every buffer of an agents' estimator starts with the axes
`[runs, models]`, followed by `[arms]` in the per-arm form. A selector's own matrices are
`[runs, models]`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchbandits.estimators import OnlineEstimator
from torchbandits.estimators.gaussian import Where
from torchbandits.estimators.lasso import OnlineGroupLasso
from torchbandits.estimators.per_arm import PerArmGaussian
from torchbandits.policies import Policy, SingleAgent, Uniform
from torchbandits.policies.selection import ALEXP, Corral, EqualWeights, Evidence, Selector
from torchbandits.problem import Offer

MOVED_APART = ("agents.estimator.", "model.", "joint.")
MOVABLE = (ALEXP, Corral, EqualWeights, Evidence, SingleAgent, Uniform)


class Moves(NamedTuple):
    """The entry at `source[i]` of an old axis goes to `target[i]` of the new one."""

    source: list[int]
    target: list[int]

    @classmethod
    def between(cls, old: Sequence[object], new: Sequence[object]) -> "Moves":
        places = {name: place for place, name in enumerate(new)}
        kept = [place for place, name in enumerate(old) if name in places]
        return cls(kept, [places[old[place]] for place in kept])


def require_movable(policy: Policy, maps_change: bool, joins_maps: bool) -> None:
    what = "maps" if maps_change else "arms"
    if type(policy) not in MOVABLE:
        raise ValueError(
            f"{type(policy).__name__} cannot add or remove {what} once it has started; "
            'policy="evidence" can'
        )
    if maps_change and joins_maps:
        raise ValueError(
            "this policy has one agent on all maps joined, so it cannot add or remove maps once "
            'it has started; use policy="evidence", or name one map in options={"map": …}'
        )


def move_policy(old: Policy, new: Policy, arms: Moves) -> None:
    """Fill the fresh policy `new`. What `old` knew nothing of stays at its prior."""
    models = Moves.between(old.problem.layout.names, new.problem.layout.names)
    state = new.state_dict()
    for name, tensor in old.state_dict().items():
        if isinstance(old, Selector) and "." not in name and tensor.ndim == 2:
            state[name][:, models.target] = tensor[:, models.source]
        elif not name.startswith(MOVED_APART):
            state[name] = tensor  # counters, units and random streams
    new.load_state_dict(state)
    if isinstance(old, SingleAgent) and isinstance(new, SingleAgent):
        move_estimator(old.agents.estimator, new.agents.estimator, Moves([0], [0]), arms)
    if isinstance(old, Selector) and isinstance(new, Selector):
        move_estimator(old.agents.estimator, new.agents.estimator, models, arms)
        _admit_newcomers(new, models.target)
    if isinstance(old, ALEXP) and isinstance(new, ALEXP):
        _move_history(old.model.lasso, new, models, arms)


def move_estimator(old: OnlineEstimator, new: OnlineEstimator, models: Moves, arms: Moves) -> None:
    """Copy the agents that `models` picks. Widths differ if the widest map has come or gone."""
    _match_factors(old, new)
    axes = [models] if new.arms is None else [models, arms]
    source, target = (_grid([getattr(axis, end) for axis in axes]) for end in Moves._fields)
    for name, buffer in new.named_buffers():
        kept = old.get_buffer(name)[source]
        if name == "belief.factor" and kept.shape[-2] > new.dim:
            kept = torch.linalg.qr(kept[..., : new.dim], mode="r").R  # the same FᵀF, and square
        rest = len(source)
        corner = [
            slice(min(a, b)) for a, b in zip(kept.shape[rest:], buffer.shape[rest:], strict=True)
        ]
        source_corner: Where = (..., *corner)
        buffer[(*target, *corner)] = kept[source_corner]
    new.updates = max(new.updates, old.updates)


def _grid(positions: list[list[int]]) -> tuple[slice | Tensor, ...]:
    """An index of all runs, and of every combination of `positions` along the next axes."""
    axes = [torch.tensor(axis, dtype=torch.long, device="cpu") for axis in positions]
    return (slice(None), *torch.meshgrid(*axes, indexing="ij"))


def _match_factors(old: OnlineEstimator, new: OnlineEstimator) -> None:
    """Bring both per-arm factors to the low-rank form, with room enough, or both to the square."""
    source, target = old.belief, new.belief
    if not (isinstance(source, PerArmGaussian) and isinstance(target, PerArmGaussian)):
        return
    rank = max(source.factor.shape[-2], target.factor.shape[-2])
    same_prior = source.prior_variance == target.prior_variance
    if source.low_rank and rank < new.dim and same_prior:
        target.reserve(rank)
    else:
        source.make_square()
        target.make_square()


def _admit_newcomers(selector: Selector, veterans: list[int]) -> None:
    """A new map starts level with the leader: it answers for no reward from before its time."""
    new = [model for model in range(selector.problem.layout.models) if model not in veterans]
    if isinstance(selector, Evidence):
        selector.losses[:, new] = selector.losses[:, veterans].amin(-1, keepdim=True)
    elif isinstance(selector, ALEXP):
        selector.gains[:, new] = selector.gains[:, veterans].amax(-1, keepdim=True)
    elif isinstance(selector, Corral):
        selector.shares[:, new] = selector.shares[:, veterans].amax(-1, keepdim=True)
        selector.shares /= selector.shares.sum(-1, keepdim=True)


def _move_history(lasso: OnlineGroupLasso, new: ALEXP, models: Moves, arms: Moves) -> None:
    """A new map's past features are zeros, and a removed arm's rows are left out."""
    before, after = lasso.layout, new.problem.layout
    width = min(before.width, after.width)
    source, target = before.index[models.source, :width], after.index[models.target, :width]
    source, target = source[source >= 0], target[source >= 0]
    columns, rewards, played = lasso.history
    index, places = after.index.to(columns.device), dict(zip(*arms, strict=True))
    for step in range(lasso.rounds):
        place = 0 if played is None else places.get(int(played[0, step]))
        if place is not None:
            row = columns.new_zeros(1, 1, after.columns)
            row[:, 0, target] = columns[:, step, source]
            outcome = Offer(row, index), index.new_full((1,), place), rewards[:, step]
            new.model.append(*outcome)
            if new.joint is not None:
                new.joint.learn(*outcome)
    if new.model.lasso.rounds:
        new.model.refit()

"""Any policy, over fixed maps and learned ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor, nn

from torchbandits.features.maps.learned import LearnedMap
from torchbandits.policies.base import Answer, Compare, HostAnswer, Policy, Records, Round
from torchbandits.policies.learned import first_edition
from torchbandits.policies.learned.columns import alone, with_learned_maps
from torchbandits.policies.learned.history import History, Rows
from torchbandits.policies.learned.trained_map import TrainedMap
from torchbandits.policies.learned.training import Start, Train, train_in_torch
from torchbandits.policies.selection import Evidence
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import continue_streams
from torchbandits.reindexing import Change


class WithLearnedMaps(Policy):
    """`make` builds `policy`, which sees the learned maps as further columns of each offer.

    It learns each reward before any network is trained on it. When a network has changed, a
    policy that selects keeps its weights, and only that map's agents learn the history again: so
    a network gains no weight by fitting its history. Any other policy is built and taught anew.
    If it reads only a fixed map, the networks are neither run nor trained. `self.problem` names
    the learned maps after the fixed ones.
    """

    kept: Tensor  # the bank's columns that `policy` sees

    def __init__(
        self,
        problem: Problem,
        maps: Mapping[str, LearnedMap],
        train: Train = train_in_torch,
        make: Callable[[Problem], Policy] = Evidence,
        background: Start | None = None,
    ) -> None:
        if twice := maps.keys() & set(problem.layout.names):
            raise ValueError(f"two feature maps are named {min(twice)!r}")
        in_parts = background is None and first_edition.applies(problem, make)
        kind = first_edition.FirstTrainedMap if in_parts else TrainedMap
        trained_maps = [_built(kind, *entry, problem, train, background) for entry in maps.items()]
        joined, kept = with_learned_maps(problem, {each.name: each.width for each in trained_maps})
        super().__init__(joined)
        self.in_parts, self.compiles, self.offer_width = in_parts, False, problem.layout.columns
        self.make = partial(first_edition.EvidenceInParts, make, list(maps)) if in_parts else make
        self.policy = self._policy_for(joined)
        self.trained_maps: Sequence[TrainedMap] = nn.ModuleList(trained_maps)  # type: ignore[assignment]
        self.selects = self.policy.weights() is not None
        self.fixed_history = None if self.selects else History(problem, len(kept))
        self.is_unused = not (self.selects or self.policy.reliance()[:, -len(maps) :].any())
        self.register_buffer("kept", kept, persistent=False)
        self._last_view: list[Offer] = []

    def view(self, offer: Offer) -> Offer:
        """The offer as `policy` sees it. Gradients flow through it to `offer.columns`."""
        if not self._last_view or self._last_view[0] is not offer:
            used = () if self.is_unused else self.trained_maps
            learned = [each.features(each.source(offer.columns)) for each in used]
            columns = self._joined(offer.columns[..., self.kept], learned)
            self._last_view[:] = offer, Offer(columns, self.layout_index, offer.available)
        return self._last_view[1]

    def distribution(self, offer: Offer) -> Tensor:
        return self.policy.distribution(self.view(offer))

    def preferences(self, offer: Offer) -> Tensor | None:
        return self.policy.preferences(self.view(offer))

    def answer(self, offer: Offer) -> Answer:
        return self.policy.answer(self.view(offer))

    def update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self.policy.update(self.view(offer), arm, reward)
        if self.in_parts:  # its history is in the standard units of each reward's own time
            super().update(offer, arm, reward)
        else:
            self.rounds += 1
            self.learn(offer, arm, reward)

    def answer_arrays(self, columns: ndarray, available: ndarray | None) -> HostAnswer:
        return self.policy.answer_arrays(self._view_array(columns), available)

    def compare(self, columns: ndarray, records: Records) -> Compare:
        return self.policy.compare(self._view_array(columns), records)

    def update_arrays(
        self, columns: ndarray, available: ndarray | None, arm: int, reward: float
    ) -> None:
        if self.in_parts:
            super().update_arrays(columns, available, arm, reward)
            return
        self.policy.update_arrays(self._view_array(columns), available, arm, reward)
        self.rounds += 1
        self.learn(*self.round_of(columns, available, arm, reward))

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        if self.is_unused:
            return
        played = offer.played(arm)
        if self.fixed_history is not None:
            self.fixed_history.append(played[:, self.kept], arm, reward)
        for trained in self.trained_maps:
            trained.remember(played, arm, reward)
        if changed := [trained for trained in self.trained_maps if trained.refresh()]:
            self._relearn(changed)

    @property
    def candidates(self) -> tuple[str, ...]:
        return self.policy.candidates

    def inherit(self, old: Policy, change: Change) -> None:
        """`old` may be a policy that has no learned maps."""
        self.policy.inherit(without_learned_maps(old, change), change)
        self.rounds = old.rounds
        if not isinstance(old, WithLearnedMaps):
            _require_selecting(old, change)
            return
        veterans = {trained.name: trained for trained in old.trained_maps}
        for trained in self.trained_maps:
            if trained.name in veterans:
                trained.inherit(veterans[trained.name], change)
        if self.fixed_history is not None and old.fixed_history is not None:
            self.fixed_history.inherit(old.fixed_history, change)
        # Each arm's prediction is a feature.
        if change.arms.changes and self.problem.per_arm and not self.is_unused:
            self._relearn(self.trained_maps)

    def train_newcomers(self, trainees: Policy, rounds: Iterable[Round]) -> None:
        self.policy.train_newcomers(trainees, rounds)

    def catch_up(self, name: str, rounds: Iterable[Round]) -> None:
        """Give past rounds to a learned map that was just added, and to its agents."""
        (trained,) = (each for each in self.trained_maps if each.name == name)
        for offer, arm, reward in rounds:
            trained.remember(offer.played(arm), arm, reward)
        self._relearn([trained])

    def weights(self) -> Tensor | None:
        return self.policy.weights()

    def reliance(self) -> Tensor:
        return self.policy.reliance()

    def in_reward_units(self, values: Tensor) -> Tensor:
        return self.policy.in_reward_units(values)

    def diagnostics(self) -> dict[str, Tensor]:
        figures = self.policy.diagnostics()
        if (weights := self.weights()) is not None:
            learned = weights[:, : self.problem.layout.models][:, -len(self.trained_maps) :]
            figures = figures | {"learned/weight": learned.sum(-1)}
        for trained in self.trained_maps:
            figures = figures | trained.diagnostics()
        return figures

    def compile_rounds(self) -> None:
        self.policy.compile_rounds()
        self.compiles = True

    def _policy_for(self, problem: Problem) -> Policy:
        policy = self.make(problem)
        if not isinstance(policy, Policy):
            raise ValueError(f"the policy factory must return a Policy, not {policy!r:.60}")
        return policy

    def _view_array(self, columns: ndarray) -> ndarray:
        return self.view(self.offer_of(columns, None)).columns[0].cpu().numpy()

    def _joined(self, fixed: Tensor, learned: list[Tensor]) -> Tensor:
        parts = [fixed.expand(self.problem.runs, -1, -1), *learned]
        zeros = self.problem.layout.columns - sum(part.shape[-1] for part in parts)
        return torch.cat([*parts, fixed.new_zeros(*parts[0].shape[:2], zeros)], -1)

    @torch.no_grad()
    def _relearn(self, changed: Sequence[TrainedMap]) -> None:
        self._last_view.clear()
        if self.fixed_history is not None:
            self._rebuild(self.fixed_history)
            return
        for trained in changed:
            trainees = self._policy_for(alone(self.problem, trained.name)).to(self.kept.device)
            blocks = trained.history.rows.blocks()
            past = (rows._replace(columns=trained.features(rows.columns)) for rows in blocks)
            self.policy.renew_maps(trainees, _rounds(past, trainees))

    def _rebuild(self, history: History) -> None:
        policy = self._policy_for(self.problem).to(self.kept.device)
        history.keep_last(min(trained.history.stored for trained in self.trained_maps))
        for past in _rounds(self._joined_blocks(history.rows), policy):
            policy.update(*past)
        continue_streams(policy, self.policy)
        policy.rounds, self.policy = self.policy.rounds, policy
        if self.compiles:
            policy.compile_rounds()

    def _joined_blocks(self, fixed: Rows) -> Iterator[Rows]:
        inputs = [trained.history.rows.last(fixed.size).blocks() for trained in self.trained_maps]
        for rows, *blocks in zip(fixed.blocks(), *inputs, strict=True):
            pairs = zip(self.trained_maps, blocks, strict=True)
            learned = [trained.features(block.columns) for trained, block in pairs]
            yield rows._replace(columns=self._joined(rows.columns, learned))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        first_edition.rename_keys(state_dict, prefix)
        self._last_view.clear()
        super()._load_from_state_dict(state_dict, prefix, *args)


def without_learned_maps(policy: Policy, change: Change) -> Policy:
    """What the policy that follows `policy` after `change` is to inherit from."""
    if not isinstance(policy, WithLearnedMaps):
        return policy
    _require_selecting(policy, change)
    return policy.policy


def _require_selecting(policy: Policy, change: Change) -> None:
    if change.maps.changes and policy.weights() is None:
        raise ValueError("with learned maps, only a policy that selects can add or remove maps")


def _rounds(blocks: Iterator[Rows], policy: Policy) -> Iterator[Round]:
    """Only the played arm's columns were kept, so in the shared form every arm shows those."""
    problem, index = policy.problem, policy.layout_index
    unknown_units = problem.reward == "real" and problem.noise is None
    for columns, arms, rewards in blocks:
        columns = columns.unsqueeze(2).expand(-1, -1, 1 if problem.per_arm else problem.arms, -1)
        rewards = rewards if unknown_units else rewards.to(columns)
        for row, arm, reward in zip(*(p.unbind(1) for p in (columns, arms, rewards)), strict=True):
            yield Offer(row, index), arm, reward


def _built(kind: type[TrainedMap], name: str, *arguments: Any) -> TrainedMap:
    try:
        return kind(name, *arguments)
    except (ValueError, TypeError) as error:
        raise ValueError(f"learned map {name!r}: {error}") from error

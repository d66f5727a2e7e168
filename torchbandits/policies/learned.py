"""Feature maps that are trained on the rewards, in competition with the fixed ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from urllib.parse import quote

import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn import functional

from torchbandits.features.maps.learned import LearnedMap, feeds_a_network
from torchbandits.policies.base import Answer, Compare, HostAnswer, OneRun, Policy, Records, Round
from torchbandits.policies.history import History, Rows
from torchbandits.policies.selection import Evidence
from torchbandits.policies.training import TrainedMap
from torchbandits.problem import LastOffer, Layout, Offer, Problem
from torchbandits.randomness import continue_streams
from torchbandits.reindexing import Change
from torchbandits.state import Tensors, restore, stored, under, uninterrupted


class WithLearnedMaps(Policy):
    """`make` builds `policy`, which sees the learned maps as further columns of each offer.

    It learns each reward before any network is trained on it. When a network has changed, a
    policy that selects keeps its weights, and only that map's agents learn the history again: so
    a network gains no weight by fitting its history. Any other policy is built and taught anew.
    If it reads only a fixed map, the networks are neither run nor trained. `self.problem` names
    the learned maps after the fixed ones. With `background`, they are trained in threads.
    """

    kept: Tensor  # the bank's columns that `policy` sees

    def __init__(
        self,
        problem: Problem,
        maps: Mapping[str, LearnedMap],
        make: Callable[[Problem], Policy] = Evidence,
        background: bool = False,
    ) -> None:
        if twice := maps.keys() & set(problem.layout.names):
            raise ValueError(f"two feature maps are named {min(twice)!r}")
        trained_maps = []
        for name, learned in maps.items():
            try:
                trained_maps.append(TrainedMap(name, learned, problem, background))
            except (ValueError, TypeError) as error:
                raise ValueError(f"learned map {name!r}: {error}") from error
        joined, kept = _joined_problem(problem, {each.name: each.width for each in trained_maps})
        super().__init__(joined)
        self.make, self.compiles, self.offer_width = make, False, problem.layout.columns
        self.policy = self._policy_for(joined)
        self.units, self.reward_dtype = None, self.policy.reward_dtype
        self.trained_maps: Sequence[TrainedMap] = nn.ModuleList(trained_maps)  # type: ignore[assignment]
        self.selects = self.policy.weights() is not None
        self.fixed_history = None if self.selects else History(problem, len(kept))
        self.is_unused = not (self.selects or self.policy.reliance()[:, -len(maps) :].any())
        self.register_buffer("kept", kept, persistent=False)
        self._seen = LastOffer[Offer]()

    def view(self, offer: Offer) -> Offer:
        """The offer as `policy` sees it. Gradients flow through it to `offer.columns`."""
        return self._seen.derived(offer, self._with_learned_columns)

    @cached_property
    def views(self) -> OneRun:
        """`policy` on arrays."""
        return self.policy.one_run()

    def drop_views(self) -> None:
        super().drop_views()
        self._seen = LastOffer()

    def distribution(self, offer: Offer) -> Tensor:
        return self.policy.distribution(self.view(offer))

    def preferences(self, offer: Offer) -> Tensor | None:
        return self.policy.preferences(self.view(offer))

    def answer(self, offer: Offer) -> Answer:
        return self.policy.answer(self.view(offer))

    def update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        arm = self.checked_arm(offer, arm, reward)
        self.policy.update(self.view(offer), arm, reward)
        self.rounds += 1
        self.learn(offer, arm, reward)

    def one_run(self) -> OneRun:
        return _OneRunOfLearnedMaps(self)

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
        self.drop_views()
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

    def stored(self) -> Tensors:
        parts = self._parts().items()
        return {key + name: each for key, part in parts for name, each in stored(part).items()}

    def restore(self, tensors: Tensors) -> None:
        for key, part in self._parts().items():
            restore(part, under(key, tensors))
        self.rounds = self.policy.rounds
        self.drop_views()

    def _policy_for(self, problem: Problem) -> Policy:
        policy = self.make(problem)
        if not isinstance(policy, Policy):
            raise ValueError(f"the policy factory must return a Policy, not {policy!r:.60}")
        return policy

    def _with_learned_columns(self, offer: Offer) -> Offer:
        used = () if self.is_unused else self.trained_maps
        learned = [each.features(each.source(offer.columns)) for each in used]
        columns = self._joined(offer.columns[..., self.kept], learned)
        return Offer(columns, self.layout_index, offer.available)

    def _joined(self, fixed: Tensor, learned: list[Tensor]) -> Tensor:
        parts = [fixed.expand(self.problem.runs, -1, -1), *learned]
        zeros = self.problem.layout.columns - sum(part.shape[-1] for part in parts)
        return torch.cat([*parts, fixed.new_zeros(*parts[0].shape[:2], zeros)], -1)

    @torch.no_grad()
    def _relearn(self, changed: Sequence[TrainedMap]) -> None:
        self.drop_views()
        if self.fixed_history is not None:
            self._rebuild(self.fixed_history)
            return
        for trained in changed:
            trainees = self._policy_for(_alone(self.problem, trained.name)).to(self.kept.device)
            self.policy.renew_maps(trainees, _rounds(trained.past(), trainees))

    def _rebuild(self, history: History) -> None:
        policy = self._policy_for(self.problem).to(self.kept.device)
        history.keep_last(min(trained.history.size for trained in self.trained_maps))
        fixed = history.rows
        learned = [trained.past().last(fixed.size).columns for trained in self.trained_maps]
        for past in _rounds(fixed._replace(columns=self._joined(fixed.columns, learned)), policy):
            policy.update(*past)
        continue_streams(policy, self.policy)
        policy.rounds, self.policy = self.policy.rounds, policy
        if self.compiles:
            policy.compile_rounds()

    def _parts(self) -> dict[str, nn.Module]:
        parts: dict[str, nn.Module] = {"policy/": self.policy}
        if self.fixed_history is not None:
            parts["fixed_history/"] = self.fixed_history
        return parts | {learned_key(each.name): each for each in self.trained_maps}


class _OneRunOfLearnedMaps(OneRun):
    """Adds the learned columns, and hands over to the inner policy's own `OneRun`."""

    policy: WithLearnedMaps

    def answer(self, columns: ndarray, available: ndarray | None) -> HostAnswer:
        self.check(columns, available)
        return self.policy.views.answer(self._seen(columns), available)

    def update(self, columns: ndarray, available: ndarray | None, arm: int, reward: float) -> None:
        self.check(columns, available, arm, reward)
        policy, seen = self.policy, self._seen(columns)
        with torch.no_grad(), uninterrupted():
            policy.views.update(seen, available, arm, reward)
            policy.rounds += 1
            policy.learn(*self.round(columns, available, arm, reward))

    def scores(self, columns: ndarray) -> ndarray | None:
        seen = self._seen(columns.reshape(-1, columns.shape[-1]))
        return self.policy.views.scores(seen.reshape(*columns.shape[:2], seen.shape[-1]))

    def compare(self, columns: ndarray, records: Records) -> Compare:
        return self.policy.views.compare(self._seen(columns), records)

    def _seen(self, columns: ndarray) -> ndarray:
        return self.policy.view(self.offer(columns, None)).columns[0].cpu().numpy()


def learned_key(name: str) -> str:
    """The prefix of a learned map's tensors in a file."""
    return f"learned/{quote(name, safe=' ')}/"


def without_learned_maps(policy: Policy, change: Change) -> Policy:
    """What the policy that follows `policy` after `change` is to inherit from."""
    if not isinstance(policy, WithLearnedMaps):
        return policy
    _require_selecting(policy, change)
    return policy.policy


def _require_selecting(policy: Policy, change: Change) -> None:
    if change.maps.changes and policy.weights() is None:
        raise ValueError("with learned maps, only a policy that selects can add or remove maps")


def _rounds(rows: Rows, policy: Policy) -> Iterator[Round]:
    """Only the played arm's columns were kept, so in the shared form every arm shows those."""
    shown = 1 if policy.problem.per_arm else policy.problem.arms
    for columns, arm, reward in zip(*(part.unbind(1) for part in rows), strict=True):
        offer = Offer(columns.unsqueeze(1).expand(-1, shown, -1), policy.layout_index)
        yield offer, arm, reward.to(policy.reward_dtype)


def _joined_problem(problem: Problem, widths: Mapping[str, int]) -> tuple[Problem, Tensor]:
    """The problem with the fixed maps that compete, and then learned ones of these `widths`.

    Its columns are those of the bank that are returned with it, then each learned map's, and
    then a column of zeros if the widths differ.
    """
    layout = problem.layout
    fixed = [model for model, name in enumerate(layout.names) if not feeds_a_network(name)]
    rows = [row[row >= 0] for row in layout.index[fixed]]
    kept = torch.cat([layout.index[0, :0], *rows]).unique()
    learned = len(kept) + torch.arange(sum(widths.values()), device="cpu")
    rows = [*(torch.searchsorted(kept, row) for row in rows), *learned.split(list(widths.values()))]
    index = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    columns = len(kept) + len(learned) + bool((index < 0).any())
    joined = Layout((*(layout.names[model] for model in fixed), *widths), index, columns)
    joined, prior_mean = replace(joined, kernels=layout.kernels), problem.prior_mean
    if prior_mean is not None:
        padding = 0, joined.width - layout.width, 0, 0, 0, len(widths)
        prior_mean = functional.pad(prior_mean[fixed], padding)
    return replace(problem, layout=joined, prior_mean=prior_mean), kept


def _alone(problem: Problem, name: str) -> Problem:
    """The problem with only the learned map `name`."""
    model = problem.layout.position(name)
    width, prior_mean = int(problem.layout.widths[model]), problem.prior_mean
    prior_mean = None if prior_mean is None else prior_mean[model, None, :, :width]
    return replace(problem, layout=Layout.side_by_side([name], [width]), prior_mean=prior_mean)

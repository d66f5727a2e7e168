"""Feature maps that are trained on the rewards, in competition with the fixed ones."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self
from urllib.parse import quote

import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn import functional

from torchbandits.features.maps.learned import (
    ACTIONS,
    INPUTS,
    LearnedMap,
    feeds_a_network,
    linear_or_first,
)
from torchbandits.policies.base import (
    SPREAD,
    Answer,
    Compare,
    HostAnswer,
    OneRun,
    Policy,
    Records,
    Round,
)
from torchbandits.policies.history import BLOCK, History, Rows
from torchbandits.policies.selection import Evidence
from torchbandits.policies.training import (
    RewardNetworks,
    Start,
    Train,
    Trained,
    Training,
    train_in_torch,
)
from torchbandits.problem import LastOffer, Layout, Offer, Problem
from torchbandits.randomness import continue_streams, seeded_generator
from torchbandits.reindexing import Change, inherit_state
from torchbandits.state import Stateful, Tensors, restore, stored, under, uninterrupted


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
        trained_maps = [_built(*entry, problem, train, background) for entry in maps.items()]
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
    def _relearn(self, changed: Sequence["TrainedMap"]) -> None:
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


def _built(name: str, *arguments: Any) -> "TrainedMap":
    try:
        return TrainedMap(name, *arguments)
    except (ValueError, TypeError) as error:
        raise ValueError(f"learned map {name!r}: {error}") from error


class TrainedMap(Stateful):
    """Training begins when `seen` rewards reach `due`, on the `taken` rows of the history.

    Its outcome takes effect at once. With a `background` to start it in, that is `options.delay`
    rewards later, so the time that it takes changes no decision.
    """

    counters = ("seen", "due", "began", "taken", "learned")
    losses: Tensor  # in training and in validation, `[2, runs]`

    def __init__(
        self,
        name: str,
        learned: LearnedMap,
        problem: Problem,
        train: Train,
        background: Start | None = None,
    ) -> None:
        super().__init__()
        self.name, self.problem, self.options = name, problem, learned.options(name, problem.recipe)
        if learned.inputs is None:
            learned = replace(learned, inputs=self.options.inputs)
        self.train_networks, self.background = train, background
        self.source = Source(problem.layout, name, learned)
        self.networks = RewardNetworks(name, learned, self.source.sizes, problem).eval()
        self.width = self.networks.width + problem.layout.shared
        self.history = History(problem, self.source.inputs + problem.layout.shared)
        losses = torch.zeros(2, problem.runs, dtype=problem.dtype, device="cpu")
        self.register_buffer("losses", losses)
        self.seen, self.due, self.taken = 0, self.options.first_refresh, 0
        self.began = self.learned = 0  # `seen` as the last training began, and the last to end
        self._outcome: Callable[[], Trained] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds no thread, and so starts an unfinished training again."""
        return super().__getstate__() | {"_outcome": None}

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

    def past(self) -> Rows:
        """The history, with the features that the networks give now."""
        rows = self.history.rows
        if not rows.size:
            return rows._replace(columns=rows.columns.new_zeros(*rows.arms.shape, self.width))
        blocks = [self.features(block) for block in rows.columns.split(BLOCK, 1)]
        return rows._replace(columns=torch.cat(blocks, 1))

    def remember(self, columns: Tensor, arm: Tensor, reward: Tensor) -> None:
        """Store a round that the policy has been scored on. `columns` is the played arms'."""
        self.history.append(self.source(columns), arm, reward)
        self.seen += 1

    def refresh(self) -> bool:
        """Do what is due after a reward. Says whether the weights have changed."""
        if self.began == self.learned:
            if self.seen < self.due:
                return False
            self.history.keep_last(self.options.memory)
            self.began, self.taken = self.seen, self.history.size
            self.due = self.seen + math.ceil(self.taken * self.options.growth) - self.taken
        self._outcome = self._outcome or self._start()  # a saved state holds no thread
        delay = 0 if self.background is None else self.options.delay
        if self.seen < min(self.began + delay, self.due - 1):
            return False
        trained = self._outcome()
        self.networks, self.learned, self._outcome = trained.networks, self.began, None
        self.losses = torch.stack([trained.training_loss, trained.validation_loss])
        if trained.fault is not None:
            self._warn(f"{trained.fault} after {self.began:,} rewards: it keeps its last weights")
        return True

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

    def _start(self) -> Callable[[], Trained]:
        columns, arms, rewards = self.history.rows.at(slice(self.taken))
        if self.problem.reward == "real":  # in standard units, whatever their own
            spread, mean = torch.std_mean(rewards, -1, correction=0, keepdim=True)
            rewards = (rewards - mean) * SPREAD / spread.where(spread > 0, 1)
        rows = Rows(columns[..., : self.source.inputs], arms, rewards.to(columns))
        generator = seeded_generator(self.problem.seed, f"{self.name}/at {self.began}")
        with torch.inference_mode(False):
            networks = copy.deepcopy(self.networks)
        training = Training(networks, rows, self.began - self.learned, self.options, generator)
        if self.background is None:
            return partial(training.run, self.train_networks)
        return self.background(training, self.train_networks)

    def _warn(self, fault: str) -> None:
        warnings.warn(f"learned map {self.name!r} {fault}", stacklevel=2)


class Source(nn.Module):
    """Reads a network's `inputs` from a bank's columns, followed by those that all maps share.

    `names` are the maps that it reads, one for each of the network's arguments, of these `sizes`.
    """

    picked: Tensor
    divisors: Tensor | None  # the column of each input's constant, which was 1 before any scaling

    def __init__(self, layout: Layout, name: str, learned: LearnedMap) -> None:
        super().__init__()
        self.names = source_names(layout.names, name, learned)
        rows = [row[row >= 0] for row in (layout.index[layout.position(n)] for n in self.names)]
        own, divisors = [row[: len(row) - layout.shared] for row in rows], None
        shared = rows[0][len(own[0]) :]
        if feeds_a_network(self.names[0]):
            divisors = torch.cat([row[-1].repeat(len(row) - 1) for row in own])
            own = [row[:-1] for row in own]
        self.sizes = [len(row) for row in own]
        self.inputs = sum(self.sizes)
        self.register_buffer("picked", torch.cat([*own, shared]), persistent=False)
        self.register_buffer("divisors", divisors, persistent=False)

    def forward(self, columns: Tensor) -> Tensor:
        """`[..., bank's columns]` -> `[..., inputs + shared]`"""
        picked = columns.index_select(-1, self.picked)
        if self.divisors is not None:
            picked[..., : self.inputs] /= columns.index_select(-1, self.divisors)
        return picked


def source_names(names: Sequence[str], name: str, learned: LearnedMap) -> list[str]:
    """Which of the maps `names` the learned map `name` reads."""
    if isinstance(learned.inputs, str | int):
        return [str(learned.inputs)]
    if own := [name + suffix for suffix in (INPUTS, ACTIONS) if name + suffix in names]:
        return own
    if learned.inputs is not None:
        raise ValueError("nothing evaluates its inputs: pass the features through split_learned")
    return [linear_or_first([each for each in names if not feeds_a_network(each)])]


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

"""A policy in service, with the features that it sees and the rewards that it remembers."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.features import Features
from torchbandits.bandit.inputs import Arm, blanks_like, unknown
from torchbandits.bandit.maps import Watch
from torchbandits.bandit.pending import Trial
from torchbandits.data.codec import Context, ContextCodec
from torchbandits.devices import moved
from torchbandits.features.bank import SUFFIX
from torchbandits.features.maps.matching import appended_values
from torchbandits.features.maps.steps import WARM_UP
from torchbandits.policies import Policy
from torchbandits.policies.base import Compare, HostAnswer, OneRun, Records, Round
from torchbandits.policies.catalogue import PolicyFactory
from torchbandits.policies.learned import WithLearnedMaps, without_learned_maps
from torchbandits.problem import Layout
from torchbandits.randomness import continue_streams
from torchbandits.recipe import Recipe
from torchbandits.reindexing import Change, Reindex
from torchbandits.state import restore, stored

REVIEW_EVERY = 32  # rewards
BLOCK = 256  # rows of features that are held at a time


@dataclass(slots=True)
class Example:
    """A reward as the policy has learned it. `id` and `time` say what `prune` may erase."""

    context: Context
    arm: Arm
    reward: float
    slot: int = 0
    record: float = 0.0  # how far the item had paid above what its features said
    id: str | None = None
    time: float = 0.0
    tentative: bool = False

    def packed(self, codec: ContextCodec) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in self.__match_args__}
        return fields | {"context": codec.pack(self.context)}

    @classmethod
    def unpacked(cls, record: dict[str, Any], codec: ContextCodec) -> Self:
        return cls(**record | {"context": codec.unpack(record["context"])})


class Logged(NamedTuple):
    """An example, and what else its log says of it."""

    example: Example
    shown: Context = None  # the arm's features
    cost: float | None = None


@dataclass(eq=False)
class History:
    """The raw contexts that a bandit keeps. A new map learns from those in `memory`.

    Until the statistics are `settled`, `unreviewed` holds every example, and they are fitted anew
    each time its length doubles. After that it holds those since the last review. `sample` gives
    statistics to a map that is added before rewards are many.
    """

    memory: deque[Example]
    unreviewed: list[Example] = field(default_factory=list)
    settled: bool = False
    sample: list[Context] = field(default_factory=list)
    count: int = 0  # examples so far

    def __post_init__(self) -> None:
        count = len(self.unreviewed)
        review = count + REVIEW_EVERY - count % REVIEW_EVERY
        due_at = review if self.settled else min(review, 1 << count.bit_length())
        self.until_review = due_at - count  # examples

    @classmethod
    def new(cls, memory: int, sample: Sequence[Context] = ()) -> Self:
        count = min(len(sample), WARM_UP, memory)
        kept = [sample[step * len(sample) // count] for step in range(count)]
        return cls(deque(maxlen=memory), settled=bool(sample), sample=kept)

    def remember(self, example: Example) -> None:
        self.memory.append(example)
        self.unreviewed.append(example)
        self.count += 1
        self.until_review -= 1
        if self.sample and len(self.memory) >= len(self.sample):
            self.sample = []

    def note_review(self) -> None:
        if self.settled or len(self.unreviewed) >= WARM_UP:
            self.settled, self.unreviewed = True, []
        self.__post_init__()

    def latest_contexts(self) -> list[Context]:
        return [*self.sample, *(example.context for example in self.memory)][-WARM_UP:]

    def keeping(self, is_kept: Callable[[Example], bool]) -> Self:
        memory = deque(filter(is_kept, self.memory), self.memory.maxlen)
        return replace(self, memory=memory, unreviewed=list(filter(is_kept, self.unreviewed)))


@dataclass(eq=False)
class Model:
    """A policy on its features. There is none before the first context gives the maps' widths.

    Only `teach` and a review change a model. Every other change returns a new one, with a policy
    that has inherited what this one learned. So a change that fails leaves no trace.
    """

    features: Features
    make: PolicyFactory
    history: History
    policy: Policy = None  # type: ignore[assignment]
    watch: Watch = field(default_factory=Watch)
    fallback: Policy | None = None  # during a trial, one that has not learned its examples

    @cached_property
    def run(self) -> OneRun:
        return self.policy.one_run()

    @cached_property
    def block(self) -> int:
        """How many contexts to give the maps at a time."""
        return max(1, BLOCK // len(self.features.arms.features or [None]))

    def try_options(self) -> None:
        """Build the policy on a stand-in for the maps, and throw it away."""
        name = self.features.settings.options.get("map") or "any"
        problem = self.features.problem(Layout.side_by_side([name], [1]))
        self.make(replace(problem, recipe=Recipe()))

    def on(self, features: Features) -> Self:
        """With a fresh policy."""
        problem, learned = features.problem(), features.maps.learned
        if learned:
            policy: Policy = WithLearnedMaps(problem, learned, make=self.make, background=True)
        else:
            policy = self.make(problem)
        if not isinstance(policy, Policy):
            raise ValueError(f"the policy factory must return a Policy, not {policy!r:.60}")
        policy, watch = moved(policy, features.device), self.watch.following(features.maps)
        return replace(self, features=features, policy=policy, watch=watch)

    def started(self, context: Context) -> Self:
        features = self.features.start(context)
        features.columns([context])
        return self.on(features)

    def unstarted(self, arms: Arms) -> Self:
        features = replace(self.features, arms=arms).unstarted()
        return type(self)(features, self.make, History.new(features.settings.memory))

    def fitted(self, sample: Sequence[Context]) -> Self:
        """Fresh, with the statistics of a sample."""
        history = History.new(self.features.settings.memory, sample)
        return replace(self.on(self.features.fitted(sample)), history=history)

    def changed(
        self, features: Features, trainees: Policy | None = None, widened: bool = False
    ) -> Self:
        """With other arms, other maps or wider ones."""
        if self.policy is None:
            return replace(self, features=features)
        new = self.on(features)
        arms = Reindex.between(self.features.arms.names, features.arms.names)
        maps = Reindex.between(self.policy.problem.layout.names, new.policy.problem.layout.names)

        def heir(policy: Policy, old: Policy, change: Change) -> Policy:
            policy.inherit(
                old if features.maps.learned else without_learned_maps(old, change), change
            )
            return policy

        heir(new.policy, self.policy, Change(arms, maps, widened, trainees))
        if self.fallback is not None:
            new.fallback = heir(
                self.on(features).policy, self.fallback, Change(arms, maps, widened)
            )
        return new

    def without_map(self, name: str) -> Self:
        features, names = self.features, self.features.map_names
        if name not in names:
            raise unknown("feature map", name, names)
        if len(names) == 1 and (features.started or not features.maps.defaults):
            raise ValueError(f"{name!r} is the only feature map: add another first")
        return self.changed(features.with_maps(features.maps.without(name), {}))

    def answer(self, columns: np.ndarray, available: np.ndarray | None) -> HostAnswer:
        """`columns` is `[arms or 1, columns]`."""
        if self.features.appended_at is not None:
            columns = self.features.with_appended(columns)
        answer = self.run.answer(columns, available)
        return self._if_certified(answer) if answer.certified else answer

    def compare(self, pairs: np.ndarray, standing: np.ndarray, records: Records) -> Compare:
        """Score a shortlist for a first slot. `pairs` holds the context joined to each item."""
        values = appended_values([0] * len(pairs), standing)
        columns = self.features.with_appended(self.features.columns(list(pairs))[:, 0], values)
        among = self.run.compare(columns, records)
        return lambda available: self._if_certified(among(available))

    def weights(self) -> dict[str, float]:
        features = self.features
        if self.policy is not None:
            shares = self.policy.reliance()[0].tolist()
            return dict(zip(self.policy.candidates, shares, strict=True))
        names, only = features.map_names, features.settings.options.get("map")
        names += [name + SUFFIX for name in names if features.arms.descriptions is not None]
        return {name: 1 / len(names) if only is None else float(name == only) for name in names}

    @property
    def trained_maps(self) -> Sequence[Any]:
        return self.policy.trained_maps if isinstance(self.policy, WithLearnedMaps) else ()

    def losses(self) -> dict[str, float]:
        """Of each learned map's last training, by TensorBoard tag."""
        figures = (each.diagnostics() for each in self.trained_maps)
        return {tag: float(loss) for each in figures for tag, loss in each.items()}

    def with_room_for(self, examples: Sequence[Example]) -> Self:
        """With columns for slots and records in every agent, once an example has either."""
        features = self.features
        if features.appended_at is None and any(each.slot or each.record for each in examples):
            try:
                wider = replace(features, appended_at=features.pipeline.late_width)
                return self.changed(wider, widened=True)
            except ValueError as error:
                warnings.warn(f"slots and items' records are not learned: {error}", stacklevel=2)
        return self

    def teach(self, example: Example, columns: np.ndarray, available: np.ndarray | None) -> None:
        features = self.features
        if features.appended_at is not None:
            columns = self._completed([example], columns[None])[0]
        self.run.update(columns, available, features.arms.positions[example.arm], example.reward)
        self.history.remember(example)

    def reviewed(
        self, on_failure: Callable[[str], None], untaught: list[Example] | None = None
    ) -> Self:
        """With the statistics brought up to date. If a map fails on new ones, the old ones stay.

        `untaught` examples are remembered already. They are taught before any column changes.
        """
        model, history, features = self, self.history, self.features
        self.watch.check()
        contexts = [example.context for example in history.unreviewed]
        refits = not history.settled and len(contexts).bit_count() == 1
        try:
            if refits and features.depends_on_contexts:
                self._catch_up(untaught)
                model = self._relearned(features.refitted(contexts), history.unreviewed)
            elif len(contexts) % REVIEW_EVERY == 0:
                new = features.reviewed(contexts[-REVIEW_EVERY:])
                if new.stamp is not features.stamp:
                    self._catch_up(untaught)
                if new.pipeline.late_width > features.pipeline.late_width:
                    model = self.changed(new, widened=True)
                elif new is not features:
                    (model := copy.copy(self)).features = new  # which keeps its `run`
        except ValueError as error:
            on_failure(f"the features' statistics were not updated: {error}")
        history.note_review()
        return model

    def in_trial(self, step: Trial) -> Self:
        history = self.history
        if step is Trial.FORGET:
            history = history.keeping(lambda example: not example.tentative)
            return replace(
                self, policy=self.fallback or self.policy, fallback=None, history=history
            )
        memory, unreviewed = (
            [replace(each, tentative=False) for each in part]
            for part in (history.memory, history.unreviewed)
        )
        history = replace(
            history, memory=deque(memory, history.memory.maxlen), unreviewed=unreviewed
        )
        fallback = self._copy_of(self.policy) if step is Trial.BEGIN else None
        return replace(self, fallback=fallback, history=history)

    def _copy_of(self, policy: Policy) -> Policy:
        twin = self.on(self.features).policy
        restore(twin, {key: each.clone() for key, each in stored(policy).items()})
        return twin

    def erased(self, is_erased: Callable[[Example], bool]) -> Self:
        """Without these examples, the sample and the first context. The policy is the same."""
        history = self.history.keeping(lambda example: not is_erased(example))
        # A refit would learn again from only those that are left.
        settled = history.settled or len(history.unreviewed) < len(self.history.unreviewed)
        history = replace(history, settled=settled, sample=[])
        if self.policy is None:
            return replace(self, history=history)
        for first in [
            *blanks_like(self.features.first, self.features.settings.text),
            *history.latest_contexts()[-1:],
        ]:
            with suppress(ValueError):
                self.features.columns([first])
                return replace(self, features=replace(self.features, first=first), history=history)
        raise ValueError("the maps read no blank context, so at least one example must stay")

    def warmed(self, examples: Sequence[Example]) -> Self:
        """A copy that has learned these too. A long first log also settles the statistics."""
        contexts, history = [example.context for example in examples], self.history
        if history.settled or history.unreviewed:
            model = replace(
                self,
                policy=self._copy_of(self.policy),
                fallback=self.fallback and self._copy_of(self.fallback),
                history=history.keeping(lambda _: True),
            )
        elif len(contexts) >= WARM_UP:
            model = self.fitted(contexts)
        else:
            model = self.unstarted(self.features.arms).started(contexts[0])
        model, untaught = model.with_room_for(examples), list[Example]()
        for example in examples:
            model.history.remember(example)
            untaught.append(example)
            if len(untaught) == model.block:
                model._catch_up(untaught)
            if model.history.until_review <= 0:
                model = model.reviewed(warnings.warn, untaught)
        model._catch_up(untaught)
        return model

    def _catch_up(self, untaught: list[Example] | None) -> None:
        """Teach these together, which is quicker than one by one, and empty the list."""
        if untaught:
            for block in self.blocks(untaught):
                self.run.update_block(*block)
                if self.fallback is not None:
                    self.fallback.one_run().update_block(*block)
            untaught.clear()

    def _relearned(self, features: Features, examples: Sequence[Example]) -> Self:
        """What agents learned under other statistics is stale, so fresh ones learn it again."""
        model = self.on(features)
        for block in model.blocks(examples):
            model.run.update_block(*block)
        continue_streams(model.policy, self.policy)
        if self.fallback is not None:
            sure = [example for example in examples if not example.tentative]
            model.fallback = replace(self, fallback=None)._relearned(features, sure).policy
        return model

    def blocks(
        self, examples: Sequence[Example]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The columns, arms and rewards of examples, but for those of arms that were removed."""
        features = self.features
        examples = [example for example in examples if example.arm in features.arms.positions]
        for start in range(0, len(examples), self.block):
            block = examples[start : start + self.block]
            columns = features.columns([example.context for example in block])
            yield self._completed(block, columns), *_outcomes(block, features.arms)

    def rounds(self, examples: Sequence[Example]) -> Iterator[Round]:
        for columns, arms, rewards in self.blocks(examples):
            for row, arm, reward in zip(columns, arms.tolist(), rewards.tolist(), strict=True):
                yield self.run.round(row, None, arm, reward)

    def _completed(self, examples: Sequence[Example], columns: np.ndarray) -> np.ndarray:
        """`columns`, `[examples, arms or 1, columns]`, with the examples' slots and records."""
        if (features := self.features).appended_at is None:
            return columns
        slots, records = [each.slot for each in examples], [each.record for each in examples]
        values = appended_values(slots, records, features.slot_step)
        return features.with_appended(columns, values[:, None])

    def _if_certified(self, answer: HostAnswer) -> HostAnswer:
        """The bound on θ does not hold for features that were prepared or added to."""
        features = self.features
        added_to = features.pipeline.late_width or features.appended_at is not None
        changed = features.settings.prepares_outputs or added_to
        return replace(answer, certified=False) if answer.certified and changed else answer


def _outcomes(examples: Sequence[Example], arms: Arms) -> tuple[np.ndarray, np.ndarray]:
    played = [arms.positions[example.arm] for example in examples]
    return np.array(played), np.array([example.reward for example in examples])

"""A policy in service: it is built anew, with what it has learned, when its features change."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from torchbandits.bandit.errors import unknown
from torchbandits.bandit.inputs.arms import Arms, Names
from torchbandits.bandit.inputs.contexts import Context
from torchbandits.bandit.inputs.examples import Example
from torchbandits.bandit.learning.background import InBackground
from torchbandits.bandit.learning.features import Features
from torchbandits.bandit.learning.history import REVIEW_EVERY, History
from torchbandits.bandit.learning.watching import Watch
from torchbandits.devices import moved
from torchbandits.features.bank import SUFFIX
from torchbandits.features.maps.matching import appended_values
from torchbandits.features.maps.steps import WARM_UP
from torchbandits.policies import Policy
from torchbandits.policies.base import Compare, HostAnswer, Records
from torchbandits.policies.catalogue import PolicyFactory
from torchbandits.policies.learned import WithLearnedMaps, without_learned_maps
from torchbandits.problem import Layout
from torchbandits.randomness import continue_streams
from torchbandits.reindexing import Change, Reindex

Teach = Callable[[Example, np.ndarray, Names], None]

RELEARN_AT = (32, WARM_UP)  # contexts after which the first edition learns its rewards again
BLOCK = 256  # rows of features that are held at a time


class LivePolicy:
    """There is no `policy` before the first context, which gives the maps their widths.

    Columns stay valid until `version` changes. A method that raises on bad input changes nothing.
    """

    policy: Policy = None  # type: ignore[assignment]

    def __init__(self, features: Features, make: PolicyFactory) -> None:
        self.features, self.make, self.settings = features, make, features.settings
        self.history = History(self.settings.memory)
        self.version, self.watch = 0, Watch()
        self.adapts_on_choice = False

    @property
    def arms(self) -> Arms:
        return self.features.arms

    def try_options(self) -> None:
        """Build the policy on a stand-in for the maps, and throw it away."""
        name = self.settings.options.get("map") or "any"
        self.make(self.features.problem(Layout.side_by_side([name], [1])))

    def fit(self, sample: Sequence[Context]) -> None:
        """Settle the statistics on a sample of contexts."""
        self.adopt(self.features.fitted(sample))
        self.history = History(self.settings.memory, sample)

    def observe(self, contexts: Sequence[Context]) -> np.ndarray:
        """The columns of new contexts, `[contexts, arms or 1, columns]`."""
        if self.policy is None:
            features = self.features.start(contexts[0])
            columns = (features.adapt if self.adapts_on_choice else features.columns)(contexts)
            self.adopt(features)
            return columns
        return self._adapt(contexts) if self.adapts_on_choice else self.features.columns(contexts)

    def answer(self, columns: np.ndarray, offered: Names) -> HostAnswer:
        """`columns` is `[arms or 1, columns]`."""
        available, settings = self.features.arms.mask(offered), self.settings
        answer = self.answer_among(columns, available)
        if floor := settings.floor:
            uniform = (1 if available is None else available) / len(offered)
            answer = answer._replace(
                probabilities=(1 - floor) * answer.probabilities + floor * uniform
            )
        return answer

    def answer_among(self, columns: np.ndarray, available: np.ndarray | None) -> HostAnswer:
        """`answer` for a mask of arms, and without the floor."""
        if self.features.appended_at is not None:
            columns = self.features.with_appended(columns)
        answer = self.policy.answer_arrays(columns, available)
        return self._if_certified(answer) if answer.certified else answer

    def compare(self, pairs: np.ndarray, standing: np.ndarray, records: Records) -> Compare:
        """Score a shortlist for a first slot. `pairs` holds the context joined to each item."""
        values = appended_values([0] * len(pairs), standing)
        columns = self.features.with_appended(self.features.columns(list(pairs))[:, 0], values)
        among = self.policy.compare(columns, records)
        return lambda available: self._if_certified(among(available))

    def _if_certified(self, answer: HostAnswer) -> HostAnswer:
        """The bound on θ does not hold for features that were prepared or added to."""
        features = self.features
        added_to = features.pipeline.late_width or features.appended_at is not None
        changed = self.settings.prepares_outputs or added_to
        return answer._replace(certified=False) if answer.certified and changed else answer

    def teach(self, example: Example, columns: np.ndarray, offered: Names) -> None:
        arms = self.features.arms
        if example.slot or example.record or self.features.appended_at is not None:
            self._append_columns([example])
            columns = _completed(self.features, [example], columns[None])[0]
        self.policy.update_arrays(
            columns, arms.mask(offered), arms.positions[example.arm], example.reward
        )
        self._remember([example])

    @contextmanager
    def in_blocks(self) -> Iterator[Teach]:
        """A `teach` that gathers examples, and has taught them all when the block ends."""
        examples: list[Example] = []
        rows: list[np.ndarray] = []

        def flush() -> None:
            if examples:
                block, columns = examples.copy(), np.array(rows)
                del examples[:], rows[:]
                self._teach_block(block, columns)

        def teach(example: Example, columns: np.ndarray, offered: Names) -> None:
            widens = (example.slot or example.record) and self.features.appended_at is None
            is_usual = self.arms.mask(offered) is None and not widens
            if len(examples) + 1 < self._until_due and is_usual:
                examples.append(example)
                rows.append(columns)
            else:
                flush()
                self.teach(example, columns, offered)

        try:
            yield teach
        finally:
            flush()

    def _teach_block(self, examples: Sequence[Example], columns: np.ndarray) -> None:
        self._append_columns(examples)
        columns = _completed(self.features, examples, columns)
        self.policy.update_block_arrays(columns, *_outcomes(examples, self.arms))
        self._remember(examples)

    def _append_columns(self, examples: Sequence[Example]) -> None:
        """Make room in every agent for slots and records, once an example has either."""
        features = self.features
        if features.appended_at is None and any(each.slot or each.record for each in examples):
            try:
                self.change(
                    replace(features, appended_at=features.pipeline.late_width), widened=True
                )
            except ValueError as error:
                warnings.warn(f"slots and items' records are not learned: {error}", stacklevel=2)

    @property
    def _until_due(self) -> int:
        """How many examples can be taught now, before the statistics may change."""
        return self._block if self.adapts_on_choice else min(self._block, self.history.until_due)

    def warm_start(self, examples: Sequence[Example]) -> None:
        contexts, fresh = [example.context for example in examples], not self.features.started
        if not self.adapts_on_choice:
            fresh = not (self.history.settled or self.history.unreviewed)
        if not fresh:
            for _ in self.blocks(self.features, examples):
                pass  # bad input must fail before anything is learned
            self._teach_all(examples, observe=True)
            return
        with self.undone_on_error():
            if len(contexts) >= WARM_UP:  # a shorter log must not settle the statistics
                self.fit(contexts)
            else:
                self.restart(self.features)
                self.observe(contexts)
            self._teach_all(examples, observe=False)

    def restart(self, features: Features) -> None:
        """Go back to before the first context, with these arms and maps."""
        self.features, self.history = features.unstarted(), History(self.settings.memory)
        self.policy = None  # type: ignore[assignment]

    def change_arms(self, arms: Arms) -> None:
        self.change(self.features.with_arms(arms))

    def remove_map(self, name: str) -> None:
        features, names = self.features, self.features.map_names
        if name not in names:
            raise unknown("feature map", name, names)
        if len(names) == 1 and (features.started or not features.candidates.defaults):
            raise ValueError(f"{name!r} is the only feature map: add another first")
        self.change(features.with_maps(features.candidates.without(name), {}))

    def weights(self) -> dict[str, float]:
        if self.features.started:
            shares = self.policy.reliance()[0].tolist()
            return dict(zip(self.policy.candidates, shares, strict=True))
        names, only = self.features.map_names, self.settings.options.get("map")
        names += [name + SUFFIX for name in names if self.arms.descriptions is not None]
        return {name: 1 / len(names) if only is None else float(name == only) for name in names}

    def losses(self) -> dict[str, float]:
        """Of each learned map's last training, by TensorBoard tag."""
        maps = self.policy.trained_maps if isinstance(self.policy, WithLearnedMaps) else ()
        return {tag: float(loss) for each in maps for tag, loss in each.diagnostics().items()}

    def adopt(self, features: Features, policy: Policy | None = None) -> None:
        """Go on with these features, and with a fresh policy unless one is given."""
        self.policy = self.build(features) if policy is None else policy
        self.features, self.version = features, self.version + 1
        self.watch.follow(features.candidates)

    def build(self, features: Features) -> Policy:
        problem, learned = features.problem(), features.candidates.learned
        if learned:
            policy: Policy = WithLearnedMaps(
                problem, learned, make=self.make, background=InBackground
            )
        else:
            policy = self.make(problem)
        if not isinstance(policy, Policy):
            raise ValueError(f"the policy factory must return a Policy, not {policy!r:.60}")
        return moved(policy, features.device)

    def change(
        self, features: Features, trainees: Policy | None = None, widened: bool = False
    ) -> None:
        if not features.started:
            self.features = features
            return
        policy = self.build(features)
        arms = Reindex.between(self.arms.names, features.arms.names)
        maps = Reindex.between(self.policy.problem.layout.names, policy.problem.layout.names)
        change, old = Change(arms, maps, widened, trainees), self.policy
        policy.inherit(
            old if features.candidates.learned else without_learned_maps(old, change), change
        )
        self.adopt(features, policy)

    def _adapt(self, contexts: Sequence[Context]) -> np.ndarray:
        """The first edition takes its statistics from the contexts that it chooses for."""
        features, memory = self.features, self.history.memory
        before, columns = features.pipeline.bank.seen, features.adapt(contexts)
        is_due = any(before < count <= features.pipeline.bank.seen for count in RELEARN_AT)
        if is_due and self.policy.rounds <= len(memory) and features.pipeline.has_statistics:
            self._relearn(features, list(memory))
        return columns

    def _remember(self, examples: Sequence[Example]) -> None:
        if self.history.remember(examples, for_review=not self.adapts_on_choice):
            self._update_statistics()
        self.watch.count(len(examples))

    def _update_statistics(self) -> None:
        """A map that fails on new statistics keeps the old ones: a reward must not be lost."""
        history = self.history
        contexts = [example.context for example in history.unreviewed]
        try:
            if history.refit_is_due and self.features.depends_on_contexts:
                self._relearn(self.features.refitted(contexts), history.unreviewed)
            elif len(contexts) % REVIEW_EVERY == 0 and self.features.review(
                contexts[-REVIEW_EVERY:]
            ):
                self.version += 1
                self._widen()
        except ValueError as error:
            warnings.warn(f"the features' statistics were not updated: {error}", stacklevel=2)
        if history.settled or len(contexts) >= WARM_UP:
            history.settled, history.unreviewed = True, []

    def _widen(self) -> None:
        """Make room in every agent for the late columns."""
        late = self.features.pipeline.rows.late
        if late is not None and (before := late.width) < late.width_needed:
            late.width = late.width_needed
            try:
                self.change(self.features, widened=True)
            except ValueError:
                late.width = before
                raise

    def _relearn(self, features: Features, examples: Sequence[Example]) -> None:
        """What agents learned under other statistics is stale, so fresh ones learn it again."""
        policy = self.build(features)
        for block in self.blocks(features, examples):
            policy.update_block_arrays(*block)
        if not self.adapts_on_choice:  # or the same random numbers would be drawn again
            continue_streams(policy, self.policy)
        self.adopt(features, policy)

    def _teach_all(self, examples: Sequence[Example], observe: bool) -> None:
        start = 0
        while start < len(examples):
            block = examples[start : start + self._until_due]
            contexts, start = [example.context for example in block], start + len(block)
            self._teach_block(block, (self.observe if observe else self.features.columns)(contexts))

    def blocks(
        self, features: Features, examples: Sequence[Example]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The columns, arms and rewards of examples, but for those of arms that were removed."""
        examples = [example for example in examples if example.arm in features.arms.positions]
        for start in range(0, len(examples), self._block):
            block = examples[start : start + self._block]
            columns = features.columns([example.context for example in block])
            yield _completed(features, block, columns), *_outcomes(block, features.arms)

    @property
    def _block(self) -> int:
        return max(1, BLOCK // len(self.arms.features or [None]))

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """For a block that replaces the features, the policy and the history before it teaches."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise


def _completed(features: Features, examples: Sequence[Example], columns: np.ndarray) -> np.ndarray:
    """`columns`, `[examples, arms or 1, columns]`, with the examples' slots and records."""
    if features.appended_at is None:
        return columns
    values = appended_values([each.slot for each in examples], [each.record for each in examples])
    return features.with_appended(columns, values[:, None])


def _outcomes(examples: Sequence[Example], arms: Arms) -> tuple[np.ndarray, np.ndarray]:
    played = [arms.positions[example.arm] for example in examples]
    return np.array(played), np.array([example.reward for example in examples])

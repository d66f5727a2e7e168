"""A policy in service: it is built anew, with what it has learned, when its features change."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from torchbandits.bandit.errors import unknown
from torchbandits.bandit.features import Features
from torchbandits.bandit.history import REVIEW_EVERY, History
from torchbandits.bandit.inputs.arms import Arms, Names
from torchbandits.bandit.inputs.contexts import Context
from torchbandits.bandit.inputs.examples import Example
from torchbandits.editions import FIRST_EDITION
from torchbandits.features.described import SUFFIX
from torchbandits.features.maps.steps import WARM_UP
from torchbandits.features.pipeline import Modules
from torchbandits.policies import Answer, Policy
from torchbandits.policies.base import Round
from torchbandits.policies.catalogue import PolicyFactory
from torchbandits.problem import Layout, Offer
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change, Reindex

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
        self.version = 0
        self.adapts_on_choice = self.settings.edition == FIRST_EDITION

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

    def observe(self, contexts: Sequence[Context]) -> Tensor:
        """The columns of new contexts, `[contexts, arms or 1, columns]`."""
        features = self.features if self.features.started else self.features.start(contexts[0])
        seen = features.pipeline.bank.seen
        columns = (features.adapt if self.adapts_on_choice else features.columns)(contexts)
        if features is not self.features:
            self.adopt(features)
        elif self.adapts_on_choice and any(
            seen < n <= features.pipeline.bank.seen for n in RELEARN_AT
        ):
            memory = self.history.memory
            if self.policy.rounds <= len(memory) and features.pipeline.has_statistics:
                self._relearn(features, list(memory))
        return columns

    def answer(self, columns: Tensor, offered: Names) -> Answer:
        """`columns` is `[1, arms or 1, columns]`."""
        offer = self._offer(columns, offered)
        answer = self.policy.answer(offer)
        if self.settings.floor:
            mixed = answer.probabilities.lerp(self.policy.uniform(offer), self.settings.floor)
            answer = answer._replace(probabilities=mixed)
        if answer.certified and (
            self.settings.prepares_outputs or self.features.pipeline.late_width
        ):
            answer = answer._replace(certified=False)  # the bound on θ was for other features
        return answer

    def teach(self, example: Example, columns: Tensor, offered: Names) -> None:
        self.policy.update(self._offer(columns, offered), *self._outcome(example))
        self.history.remember(example)
        if not self.adapts_on_choice:
            due = self.history.until_due == 1
            self.history.unreviewed.append(example)
            if due:
                self._update_statistics()

    def warm_start(self, examples: Sequence[Example]) -> None:
        contexts, fresh = [example.context for example in examples], not self.features.started
        if not self.adapts_on_choice:
            fresh = not (self.history.settled or self.history.unreviewed)
        if not fresh:
            for _ in self._rounds(self.features, examples):
                pass  # bad input must fail before anything is learned
            self._teach_all(examples, observe=True)
            return
        with self._undone_on_error():
            if len(contexts) >= WARM_UP:  # a shorter log must not settle the statistics
                self.fit(contexts)
            else:
                self.features, self.history = (
                    self.features.unstarted(),
                    History(self.settings.memory),
                )
                self.observe(contexts)
            self._teach_all(examples, observe=False)

    def change_arms(self, arms: Arms) -> None:
        self._change(self.features.with_arms(arms))

    def add_maps(self, added: Modules) -> None:
        features, prepared, trainees = self.features, {}, None
        if taken := added.keys() & features.map_names:
            raise ValueError(f"there is a feature map {min(taken)!r} already")
        if features.started:
            newcomers = features.only(added, self.history.latest_contexts())
            prepared, trainees = newcomers.pipeline.modules, self._trainees(newcomers)
        self._change(features.with_maps(features.candidates.with_maps(added), prepared), trainees)

    def remove_map(self, name: str) -> None:
        features, names = self.features, self.features.map_names
        if name not in names:
            raise unknown("feature map", name, names)
        if len(names) == 1 and (features.started or not features.candidates.defaults):
            raise ValueError(f"{name!r} is the only feature map: add another first")
        self._change(features.with_maps(features.candidates.without(name), {}))

    def weights(self) -> dict[str, float]:
        if self.features.started:
            shares = self.policy.reliance()[0].tolist()
            return dict(zip(self.policy.problem.layout.names, shares, strict=True))
        names, only = self.features.map_names, self.settings.options.get("map")
        names += [name + SUFFIX for name in names if self.arms.descriptions is not None]
        return {name: 1 / len(names) if only is None else float(name == only) for name in names}

    def adopt(self, features: Features, policy: Policy | None = None) -> None:
        """Go on with these features, and with a fresh policy unless one is given."""
        self.policy = self._build(features) if policy is None else policy
        self.features, self.version = features, self.version + 1
        self.index = self.policy.problem.layout.index.to(features.device)

    def _build(self, features: Features) -> Policy:
        policy = self.make(features.problem())
        if not isinstance(policy, Policy):
            raise ValueError(f"the policy factory must return a Policy, not {policy!r:.60}")
        return policy.to(features.device)

    def _change(
        self, features: Features, trainees: Policy | None = None, widened: bool = False
    ) -> None:
        if not features.started:
            self.features = features
            return
        policy = self._build(features)
        arms = Reindex.between(self.arms.names, features.arms.names)
        maps = Reindex.between(self.policy.problem.layout.names, policy.problem.layout.names)
        policy.inherit(self.policy, Change(arms, maps, widened, trainees))
        self.adopt(features, policy)

    def _trainees(self, newcomers: Features) -> Policy | None:
        """A policy on new maps alone, which has learned the remembered examples."""
        if self.policy.weights() is None:
            return None
        trainees = self._build(newcomers)
        rounds = self._rounds(newcomers, list(self.history.memory), trainees)
        self.policy.train_newcomers(trainees, rounds)
        return trainees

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
                self._change(self.features, widened=True)
            except ValueError:
                late.width = before
                raise

    def _relearn(self, features: Features, examples: Sequence[Example]) -> None:
        """What agents learned under other statistics is stale, so fresh ones learn it again."""
        policy = self._build(features)
        for past in self._rounds(features, examples, policy):
            policy.update(*past)
        if not self.adapts_on_choice:  # or the same random numbers would be drawn again
            streams = dict(self.policy.named_modules())
            for name, module in policy.named_modules():
                if isinstance(module, Randomness) and name in streams:
                    module.set_extra_state(streams[name].get_extra_state())
        self.adopt(features, policy)

    def _teach_all(self, examples: Sequence[Example], observe: bool) -> None:
        start = 0
        while start < len(examples):
            size = (
                self._block if self.adapts_on_choice else min(self._block, self.history.until_due)
            )
            block, start = examples[start : start + size], start + size
            contexts = [example.context for example in block]
            columns = (self.observe if observe else self.features.columns)(contexts)
            for example, row in zip(block, columns.split(1), strict=True):
                self.teach(example, row, self.arms.names)

    def _rounds(
        self, features: Features, examples: Sequence[Example], policy: Policy | None = None
    ) -> Iterator[Round]:
        """Examples as `policy` is to learn them, but for those of arms that have been removed."""
        index = self.index if policy is None else policy.problem.layout.index.to(features.device)
        examples = [example for example in examples if example.arm in self.arms.positions]
        for start in range(0, len(examples), self._block):
            block = examples[start : start + self._block]
            columns = features.columns([example.context for example in block])
            for example, row in zip(block, columns.split(1), strict=True):
                yield Offer(row, index), *self._outcome(example)

    @property
    def _block(self) -> int:
        return max(1, BLOCK // len(self.arms.features or [None]))

    def _offer(self, columns: Tensor, offered: Names) -> Offer:
        if offered == self.arms.names:
            return Offer(columns, self.index)
        names = set(offered)
        mask = [[name in names for name in self.arms.names]]
        return Offer(columns, self.index, torch.tensor(mask, device=columns.device))

    def _outcome(self, example: Example) -> tuple[Tensor, Tensor]:
        """The arm and the reward, both `[1]`."""
        dtype = self.policy.problem.dtype if self.policy.units is None else torch.float64
        arm = self.index.new_full((1,), self.arms.positions[example.arm])
        return arm, arm.new_full((1,), example.reward, dtype=dtype)

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """For a block that replaces the features, the policy and the history before it teaches."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

"""`Bandit`: choose an arm now, and learn its reward later."""

import inspect
import math
import operator
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self, TypeVar
from weakref import WeakSet

import numpy as np
import torch
from torch import is_inference_mode_enabled

from torchbandits.bandit import files, saving
from torchbandits.bandit.adding import NewMap
from torchbandits.bandit.assembly import GivenArms, assemble
from torchbandits.bandit.board import Board
from torchbandits.bandit.decisions import Decision, Request
from torchbandits.bandit.inputs import PLAIN, Arm, ArmChange, as_name, snapshot, snapshots
from torchbandits.bandit.learner import (
    Erasure,
    Event,
    Learner,
    Make,
    OwnChoices,
    Rebuilt,
    Source,
)
from torchbandits.bandit.logs import DecisionLog, warm_start
from torchbandits.bandit.model import Model
from torchbandits.bandit.settings import FREE_SETTINGS, Settings
from torchbandits.checks import require_between, require_choice, require_count
from torchbandits.devices import pick_device
from torchbandits.features.encoders import uncached
from torchbandits.policies import Policy
from torchbandits.policies.catalogue import PolicyFactory, policy_factory

if TYPE_CHECKING:
    import pandas as pd

    from torchbandits.bandit.store import Store

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _ordinary_tensors() -> torch.inference_mode:
    """State that was made in a caller's inference mode could not be updated outside it."""
    return torch.inference_mode(False)


def _locked(
    method: Callable[Concatenate["Bandit", Arguments], Result],
) -> Callable[Concatenate["Bandit", Arguments], Result]:
    @wraps(method)
    def guarded(self: "Bandit", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._alone(operator.call, partial(method, self, *args, **kwargs))

    return guarded


class InMemory:
    """Keeps a learner without a database. `Store` has the same methods."""

    def __init__(self, learner: Learner, log: str | Path | None) -> None:
        self.learner, self.log = learner, None if log is None else DecisionLog(log, learner)
        self.listener: Callable[[Sequence[Event], Learner], None] | None = None

    def current(self, with_arrivals: bool = False) -> Learner:
        self.learner.finish()
        return self.learner

    def now(self) -> float:
        return time.time()

    def decide(self, requests: Sequence[Request]) -> list[Decision]:
        """A choice learns from what has expired before it, and may leave too many waiting."""
        learner, now = self.learner, time.time()
        if learner.unfinished is not None:
            learner.finish()
        if learner.settings.expire_after is not None:
            self._apply(learner.overdue(now), now)
        decisions, events = learner.decide(requests, now, learner.random)
        self._apply(events, now)
        if learner.is_crowded():
            self._apply(learner.overdue(None), now)
        return decisions

    def learn(self, calls: Sequence[tuple[str, Any, Any]], skips_unknown: bool = False) -> int:
        learner, now = self.learner, time.time()
        if learner.unfinished is not None:
            learner.finish()
        self._apply(outcomes := learner.outcomes(calls, now, skips_unknown), now)
        return len(outcomes)

    def change(self, make: Make) -> Sequence[Event]:
        self._apply(events := make(self.current(), now := time.time()), now)
        return events

    def has_added(self, name: str, module: Any) -> bool:
        return False

    def prune(self, erasure: Erasure) -> set[str]:
        self.change(lambda learner, now: learner.erasing(erasure))
        return self.learner.erased

    def renew_randomness(self) -> None:
        """A fork goes on with the seed's numbers, as any copy does."""

    def disconnect(self) -> None:
        """The log is opened for each write."""

    def _apply(self, events: Sequence[Event], now: float) -> None:
        learner, log = self.learner, self.log
        if log is not None:
            log.write(events, learner)
        learner.apply(events)
        if learner.inferred:
            inferred, learner.inferred = learner.inferred, []
            if log is not None:
                log.write_inferred(inferred, learner, now)
        if self.listener is not None:
            self.listener(events, learner)


class _Setting:
    """An attribute of a `Bandit` that can be set while it is in use."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, bandit: "Bandit | None", owner: object = None) -> Any:
        return self if bandit is None else getattr(bandit._keeper.learner.settings, self.name)

    def __set__(self, bandit: "Bandit", value: Any) -> None:
        with bandit._lock:
            learner = bandit._keeper.learner
            learner.settings = replace(learner.settings, **{self.name: value})


class Bandit:
    """A contextual bandit that learns which of its feature maps to trust.

    `features` names torch modules that turn a batch of contexts into `[batch, width]`; None
    takes the default maps for the kind of context. `docs/application.md` explains the other
    arguments. Any thread may call any method, and one that raises on bad input changes nothing.
    """

    _keeper: "InMemory | Store"
    floor, max_pending, expire_after, expired_reward = map(_Setting, FREE_SETTINGS)

    def __init__(
        self,
        arms: Iterable[Arm],
        features: Mapping[str, Any] | None = None,
        reward: Literal["binary", "real"] = "binary",
        seed: int = 0,
        *,
        policy: str | PolicyFactory | None = None,
        options: Mapping[str, Any] | None = None,
        floor: float = 0.0,
        descriptions: Mapping[Arm, str] | bool | None = None,
        arm_features: Any = None,
        shortlist: int | None = None,
        costs: Mapping[Arm, float] | None = None,
        budget: float | None = None,
        text: str | None = None,
        sample: Any = None,
        standardise: bool | None = None,
        exclusive: bool = False,
        noise: float | None = None,
        norm_bound: float | None = None,
        horizon: int | None = None,
        max_pending: int | None = None,
        expire_after: float | None = None,
        expired_reward: float | None = None,
        memory: int = 1_000,
        log: str | Path | None = None,
        tensorboard: str | Path | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        preparation: Mapping[str, bool | None] | None = None,
        store: str | Path | None = None,
        spare_features: Mapping[str, Any] | None = None,
    ) -> None:
        if standardise is None:
            standardise = norm_bound is None
        if policy is None:
            policy = "stacking" if noise is None and norm_bound is None else "evidence"
        if callable(policy) and options:
            raise ValueError("options are for a policy given by name; a factory sets its own")
        settings = Settings(
            reward=reward,
            policy=None if callable(policy) else policy,
            options=dict(options or {}),
            floor=floor,
            text=text,
            standardise=standardise,
            exclusive=exclusive,
            noise=noise,
            norm_bound=norm_bound,
            horizon=horizon,
            max_pending=max_pending,
            expire_after=expire_after,
            expired_reward=expired_reward,
            memory=memory,
            seed=seed,
            dtype=str(dtype).removeprefix("torch."),
            preparation=dict(preparation) if isinstance(preparation, Mapping) else preparation,
            budget=budget,
        )
        make = policy if callable(policy) else policy_factory(policy, settings.options)
        given = GivenArms(arms, descriptions, arm_features, costs, shortlist)
        with _ordinary_tensors():
            learner = assemble(settings, given, features, make, pick_device(device), sample)
        self._begin(learner, log, tensorboard, store, features, spare_features)

    def _begin(
        self,
        learner: Learner,
        log: Any = None,
        tensorboard: Any = None,
        store: Any = None,
        maps: Any = None,
        spares: Any = None,
    ) -> None:
        if store is None:
            if spares is not None:
                raise ValueError("spare_features are for the workers of a store: pass store=…")
            self._keeper = InMemory(learner, log)
        elif log is not None:
            raise ValueError("a store is a log already, which read_log reads: leave out log=…")
        else:
            from torchbandits.bandit.store import Store

            with _ordinary_tensors():
                self._keeper = Store(store, learner, maps, spares)
        self._lock, self._board, self._decide = threading.RLock(), None, self._keeper.decide
        if tensorboard is not None:
            self._board = Board(tensorboard, self._keeper.learner.pending.heard)
            self._keeper.listener = self._board.count_rewards
            self._decide = self._charted
        _IN_USE.add(self)

    def choose(
        self, context: Any = None, available: Iterable[Any] | None = None, *, candidates: Any = None
    ) -> Decision:
        """Pick an arm for `context`, and return the `Decision`.

        `available` holds the arms on offer, as names or as one flag for each arm.

        `candidates` brings the arms with the request instead, as a dict of their features.
        """
        return self._alone(self._decide, [Request(snapshot(context), available, candidates)])[0]

    @_locked
    def choose_slate(
        self,
        context: Any = None,
        size: int = 5,
        available: Iterable[Any] | None = None,
        *,
        candidates: Any = None,
    ) -> list[Decision]:
        """`size` different arms, from the top slot down. Each decision takes its own reward."""
        require_count("size", size)
        return self._decide([Request(snapshot(context), available, candidates, int(size))])

    @_locked
    def choose_batch(self, contexts: Any, available: Sequence[Any] | None = None) -> list[Decision]:
        """Run the maps once for all `contexts`. `available` has an entry for each."""
        contexts = snapshots(contexts)
        requests = list(map(Request, contexts, _for_each(available, len(contexts))))
        with uncached():
            return self._decide(requests) if requests else []

    @_locked
    def predict(self, contexts: Any) -> "pd.DataFrame":
        """The expected reward of each arm, with a row for each context. It decides nothing."""

        def scores(source: Source, block: list[Any], rows: slice) -> np.ndarray:
            if (found := source.scores(block)) is None:
                raise ValueError("this policy estimates no rewards, so it cannot predict them")
            return found

        return self._table(_sized(contexts), scores)

    @_locked
    def probabilities(
        self, contexts: Any, available: Sequence[Any] | None = None
    ) -> "pd.DataFrame":
        """The chance that `choose` would give each arm, in the form of `predict`."""
        offers = _for_each(available, len(contexts := _sized(contexts)))

        def chances(source: Source, block: list[Any], rows: slice) -> list[np.ndarray]:
            requests = list(map(Request, block, offers[rows]))
            return list(self._keeper.learner.probabilities(source, requests))

        return self._table(contexts, chances)

    def learn(self, id: str, reward: float, cost: float | None = None) -> None:
        """Reward a pending decision. An unknown, expired or rewarded id raises `UnknownError`.

        `cost` is what the decision has turned out to cost, for a bandit with a budget.
        """
        self._alone(self._keeper.learn, [(id, reward, cost)])

    @_locked
    def learn_batch(
        self,
        ids: Iterable[str],
        rewards: Iterable[float],
        costs: Iterable[float | None] | None = None,
        unknown: Literal["raise", "skip"] = "raise",
    ) -> int:
        """Reward many pending decisions, all or none, and return their number.

        `unknown="skip"` leaves out the ids that are not pending, so an upload can be sent twice.
        """
        require_choice("unknown", unknown, ("raise", "skip"))
        ids, rewards = list(ids), list(rewards)
        costs = [None] * len(ids) if costs is None else list(costs)
        for name, count in {"rewards": len(rewards), "costs": len(costs)}.items():
            if count != len(ids):
                raise ValueError(f"there are {len(ids)} ids and {count} {name}")
        return self._keeper.learn(list(zip(ids, rewards, costs, strict=True)), unknown == "skip")

    @_locked
    def warm_start(self, log: Any, **columns: Any) -> None:
        """Learn from any policy's decisions.

        `log` is a file or a DataFrame, for which `columns` are the arguments of `read_log`; or
        rows `(context, arm, reward)`, each of which may end in a propensity.
        """
        self._keeper.change(lambda learner, now: warm_start(log, columns, learner, now))

    @_locked
    def expire(self) -> int:
        """Expire the decisions that are overdue, as `choose` does, and return their number."""
        return len(self._keeper.change(Learner.overdue))

    @_locked
    def weights(self) -> dict[str, float]:
        """q_t by map. Default maps appear with the first context, whose kind selects them."""
        return self._keeper.current().source.model.weights()

    @_locked
    def status(self) -> dict[str, int]:
        """Counts of `decisions` and `rewards`, and of those `pending`, `expired` and `dropped`.

        `held` rewards wait for their turn to be learned, and `inferred` misses came from silence.
        """
        return self._keeper.current(with_arrivals=True).status()

    @property
    def arms(self) -> list[Arm]:
        """The names of the arms."""
        return list(self._current().source.arms.names)

    @property
    def pending(self) -> int:
        """The number of decisions that wait for a reward."""
        return self.status()["pending"]

    @property
    def policy(self) -> Policy | None:
        """For reading. It is built at the first context, and again when its features change."""
        return self._current().source.model.policy

    @_locked
    def add_arm(
        self,
        arm: Arm,
        description: str | None = None,
        features: Any = None,
        cost: float | None = None,
    ) -> None:
        """Put one more arm on offer. The others keep what they have learned."""
        arm = as_name(arm)
        change = ArmChange.of({arm: features}, None, None if cost is None else {arm: cost})
        change = change._replace(descriptions=None if description is None else [description])

        def adding(learner: Learner, now: float) -> list[Event]:
            if arm in learner.source.arms.positions:
                raise ValueError(f"two arms are named {str(arm)!r}")
            return [learner.checked(change)]

        self._keeper.change(adding)

    @_locked
    def remove_arm(self, arm: Arm) -> None:
        """Take an arm off the offer.

        Its pending decisions can still be rewarded.
        """
        self.update_arms(remove=[as_name(arm)])

    @_locked
    def update_arms(
        self,
        add: Any = None,
        remove: Iterable[Arm] | None = None,
        costs: Mapping[Arm, float] | None = None,
    ) -> None:
        """Add, change and remove many arms at once.

        `add` holds names, or each name's features or description. A known arm gets new ones.
        """
        described = self._keeper.learner.source.model.features.arms.descriptions is not None
        change = ArmChange.of(add, remove, costs, described)
        self._keeper.change(lambda learner, now: [learner.checked(change)])

    def add_map(self, name: str, module: Any) -> None:
        """Let one more feature map compete.

        Its agent learns the last `memory` rewards, and starts level with the leader.

        Other threads go on choosing and learning meanwhile.
        """
        with _ordinary_tensors():
            with self._lock:
                if self._keeper.has_added(name, module):
                    return
                new = NewMap(self._keeper.current().source.model, name, module)
                trains_apart = new.can_train_apart
            if trains_apart:
                new.train()
            with self._lock:
                self._rebuild(new.added_to)

    @_locked
    def remove_map(self, name: str) -> None:
        """Drop a map and its agents. The others keep what they have learned."""
        self._rebuild(lambda model: model.without_map(name))

    @_locked
    def save(self, path: str | Path) -> None:
        """Write all state but fixed maps' weights. `path` is replaced whole or not at all."""
        files.write(path, saving.pack(self._keeper.current(with_arrivals=True)))

    @_locked
    def prune(self, older_than: float | None = None, *, ids: Iterable[str] | None = None) -> int:
        """Erase the raw contexts of some decisions for good, and return their number.

        Those are the decisions that ended over `older_than` seconds ago, and those of `ids`.
        """
        if older_than is None and ids is None:
            raise ValueError("prune needs older_than=SECONDS, or ids=[…]")
        if older_than is not None:
            require_between("older_than", older_than, 0)
        named = [] if ids is None else [ids] if isinstance(ids, str) else list(ids)
        if not all(isinstance(id, str) and id.isprintable() for id in named):
            raise ValueError("ids must hold the ids of decisions, which are strings")
        self._keeper.current()
        before = -math.inf if older_than is None else self._keeper.now() - older_than
        return len(self._keeper.prune(Erasure(frozenset(named), before)))

    @classmethod
    def load(
        cls,
        path: str | Path,
        features: Mapping[str, Any] | None = None,
        *,
        policy: PolicyFactory | None = None,
        log: str | Path | None = None,
        tensorboard: str | Path | None = None,
        device: torch.device | str = "cpu",
        store: str | Path | None = None,
        spare_features: Mapping[str, Any] | None = None,
    ) -> Self:
        """Open a bandit that `save` wrote.

        Pass the user's own maps again, and the `policy` if a factory made it.

        A new `store` begins with the file's state, and one that exists keeps its own.
        """
        with _ordinary_tensors():
            learner = saving.unpack(files.read(path), features, policy, pick_device(device))
        bandit = cls.__new__(cls)
        bandit._begin(learner, log, tensorboard, store, features, spare_features)
        return bandit

    @_locked
    def close(self) -> None:
        """Close the log and TensorBoard's file. The bandit goes on working without them."""
        if self._board is not None:
            self._board.close(self._keeper.learner)
        if isinstance(self._keeper, InMemory):
            self._keeper.log = None
        self._board = self._keeper.listener = None
        self._decide = self._keeper.decide
        self._keeper.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = name in _ARGUMENTS and name not in FREE_SETTINGS
        if is_fixed and type(self) is Bandit:  # a subclass may keep its own
            raise AttributeError(f"{name} cannot be set, only {', '.join(FREE_SETTINGS)}")
        super().__setattr__(name, value)

    @_locked
    def __getstate__(self) -> tuple[Any, ...]:
        """A copy is a bandit in memory, with no store, log or charts."""
        learner = self._keeper.current(with_arrivals=True)
        features, make = learner.source.model.features, learner.source.model.make
        maps, factory = (
            replace(features.maps, default_maps=None),
            None if features.settings.policy else make,
        )
        return files.to_bytes(saving.pack(learner)), maps, factory, features.device

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with _ordinary_tensors():
            self._begin(saving.unpack(files.from_bytes(state[0], "the pickle"), *state[1:]))

    def _alone(self, call: Callable[[Any], Result], argument: Any) -> Result:
        """One thread at a time. `choose` and `learn` call this, as `_locked` would slow them."""
        with self._lock:
            if not is_inference_mode_enabled():
                return call(argument)
            with _ordinary_tensors():
                return call(argument)

    @_locked
    def _current(self) -> Learner:
        return self._keeper.current()

    def _charted(self, requests: Sequence[Request]) -> list[Decision]:
        start = time.perf_counter()
        decisions = self._keeper.decide(requests)
        seconds, waiting = time.perf_counter() - start, self._keeper.learner.pending.waiting
        if self._board is not None:  # another thread may have closed it
            self._board.count_decisions(decisions, seconds, len(waiting))
        return decisions

    def _rebuild(self, change: Callable[[Model], Model]) -> None:
        def rebuilt(learner: Learner, now: float) -> list[Event]:
            return [Rebuilt(replace(learner.source, model=change(learner.source.model)))]

        self._keeper.change(rebuilt)

    def _table(
        self, contexts: Any, compute: Callable[[Source, list[Any], slice], Any]
    ) -> "pd.DataFrame":
        """A row for each context, worked out in blocks, and with no change of state."""
        import pandas as pd

        learner = self._keeper.current()
        source, choices = learner.source, OwnChoices(learner.settings.seed)
        table, size = np.empty((len(contexts), len(source.arms.names))), 4 * source.model.block
        for start in range(0, len(contexts), size):
            rows = slice(start, start + size)
            part = getattr(contexts, "iloc", contexts)[rows]
            is_matrix = type(part) is np.ndarray and part.ndim > 1 and part.dtype in PLAIN
            block: Any = snapshot(part) if is_matrix else snapshots(part)
            source = source.started(Request(block[0])) if source.model.policy is None else source
            with uncached(), choices.of(source.model):
                table[rows] = compute(source, block, rows)
        index = contexts.index if hasattr(contexts, "iloc") else None
        return pd.DataFrame(table, index, list(source.arms.names), copy=False)


def _sized(contexts: Any) -> Any:
    is_sliced = hasattr(contexts, "shape") or isinstance(contexts, list | tuple)
    return contexts if is_sliced else snapshots(contexts)


def _for_each(available: Sequence[Any] | None, contexts: int) -> Sequence[Any]:
    if available is not None and len(available) != contexts:
        raise ValueError(f"available has {len(available)} entries for {contexts} contexts")
    return [None] * contexts if available is None else available


def _before_fork() -> None:
    """A child must inherit no call half done, and no connection, whose socket it would share."""
    for bandit in list(_IN_USE):
        bandit._lock.acquire()
        _FORKING.append(bandit)
        bandit._keeper.disconnect()


def _after_fork(is_child: bool) -> None:
    while _FORKING:
        bandit = _FORKING.pop()
        if is_child:
            bandit._keeper.learner.pending.ids.renew()
            bandit._keeper.renew_randomness()
        bandit._lock.release()


_ARGUMENTS = frozenset(inspect.signature(Bandit).parameters)
_IN_USE: WeakSet[Bandit] = WeakSet()
_FORKING: list[Bandit] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(is_child=False),
        after_in_child=lambda: _after_fork(is_child=True),
    )

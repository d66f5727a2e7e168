"""`Bandit`: choose an arm now, and learn its reward later."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self, TypeVar

import numpy as np
import torch

from torchbandits.bandit.assembly import GivenArms, assemble
from torchbandits.bandit.decisions import Decision
from torchbandits.bandit.inputs.arms import Arm, Names
from torchbandits.bandit.inputs.contexts import Context, snapshot, snapshots
from torchbandits.bandit.inputs.examples import examples_in
from torchbandits.bandit.inputs.tables import ArmChange, as_name
from torchbandits.bandit.live import Teach
from torchbandits.bandit.newcomers import add_learned_map, add_maps
from torchbandits.bandit.pending import Pending, Ticket
from torchbandits.bandit.reporting import Reports
from torchbandits.bandit.serving.every_arm import Lesson
from torchbandits.bandit.serving.offers import Request
from torchbandits.bandit.settings import Settings
from torchbandits.bandit.storage.saving import State, load_state, save_state
from torchbandits.bandit.unreported import CHECKED_AT, check_for_only_clicks
from torchbandits.checks import require_count
from torchbandits.devices import pick_device
from torchbandits.editions import CURRENT_EDITION, FIRST_EDITION
from torchbandits.features.bank import flatten
from torchbandits.features.encoders.surroundings import uncached
from torchbandits.features.maps.learned import LearnedMap
from torchbandits.policies import Policy
from torchbandits.policies.base import draw_one
from torchbandits.policies.catalogue import PolicyFactory, default_policy, policy_factory
from torchbandits.policies.regimes import regime_for
from torchbandits.randomness import UniformNumbers

if TYPE_CHECKING:
    from torchbandits.bandit.store.store import Store

NO_FLOOR = (
    "with floor=0 most arms have no chance of being played, so this log will not support "
    "off-policy estimates; pass floor=0.05, say, if you will want them"
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _ordinary_tensors() -> torch.inference_mode:
    """State that was made in a caller's inference mode could not be updated outside it."""
    return torch.inference_mode(False)


def _locked(
    method: Callable[Concatenate["Bandit", Arguments], Result],
) -> Callable[Concatenate["Bandit", Arguments], Result]:
    """One thread at a time. A bandit with a store leaves the call to that."""

    @wraps(method)
    def guarded(self: "Bandit", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        store = self._store
        call = method.__get__(self) if store is None else getattr(store, method.__name__)
        with self._lock:
            if not torch.is_inference_mode_enabled():
                return call(*args, **kwargs)
            with _ordinary_tensors():
                return call(*args, **kwargs)

    return guarded


def same_lengths(
    ids: Iterable[str], rewards: Iterable[Any], costs: Iterable[Any] | None
) -> tuple[list[str], list[Any], list[Any]]:
    ids, rewards = list(ids), list(rewards)
    costs = [None] * len(ids) if costs is None else list(costs)
    for name, values in {"rewards": rewards, "costs": costs}.items():
        if len(values) != len(ids):
            raise ValueError(f"there are {len(ids)} ids and {len(values)} {name}")
    return ids, rewards, costs


class Bandit:
    """A contextual bandit that learns which of its feature maps to trust.

    `features` names torch modules that turn a batch of contexts into `[batch, width]`; None
    takes the default maps for the kind of context. `docs/application.md` explains the other
    arguments. Any thread may call any method, and one that raises on bad input changes nothing.
    """

    _store: "Store | None" = None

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
        max_pending: int = 100_000,
        expire_after: float | None = None,
        expired_reward: float | None = None,
        memory: int = 1_000,
        log: str | Path | None = None,
        tensorboard: str | Path | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        preparation: Mapping[str, bool | None] | None = None,
        edition: int = CURRENT_EDITION,
        store: str | Path | None = None,
        spare_features: Mapping[str, Any] | None = None,
    ) -> None:
        if standardise is None:
            standardise = regime_for(reward, noise, norm_bound).prepares_features
        if policy is None:
            knows_the_model = noise is not None or norm_bound is not None
            policy = default_policy(dict(options or {}), edition, knows_the_model)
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
            edition=edition,
            budget=budget,
        )
        make = policy if callable(policy) else policy_factory(policy, settings.options)
        given = GivenArms(arms, descriptions, arm_features, costs, shortlist)
        with _ordinary_tensors():
            server = assemble(settings, given, features, make, pick_device(device))
            if sample is not None:
                if not (contexts := snapshots(sample)):
                    raise ValueError("sample must hold at least one context")
                server.source.fit(contexts)
            elif not callable(policy):  # bad options must fail now, and not at the first context
                server.live.try_options()
        if log is not None and not floor and edition != FIRST_EDITION:
            warnings.warn(NO_FLOOR, stacklevel=2)
        state = State(server, Pending(settings), UniformNumbers(seed, "arms"), 0)
        self._begin(state, log, tensorboard, store, features, spare_features)

    def _begin(
        self, state: State, log: Any, tensorboard: Any, store: Any, maps: Any, spares: Any
    ) -> None:
        if store is None:
            if spares is not None:
                raise ValueError("spare_features are for the workers of a store: pass store=…")
            self._open(state, log, tensorboard)
        elif log is not None:
            raise ValueError("a store is a log already, which read_log reads: leave out log=…")
        else:
            from torchbandits.bandit.store.store import Store

            with _ordinary_tensors():
                self._store = Store(store, state, maps, spares, tensorboard)
            self._lock = threading.RLock()
        if (board := self._in_memory()._reports.board) is not None:
            board.watch(self, lambda: self._in_memory().pending)

    def _in_memory(self) -> "Bandit":
        """As `_current`, but without asking the store for news."""
        return self if self._store is None else self._store.replica.bandit

    def _open(self, state: State, log: str | Path | None, tensorboard: str | Path | None) -> None:
        self._server, self._pending, self._random, rewards = state
        self._live, self._source = state.live, self._server.source
        self._settings, self._lock = self._live.settings, threading.RLock()
        self._reports = Reports(rewards, log, tensorboard, self._settings.edition)
        if self._reports.log is not None:
            self._reports.log.recall(self._pending.tickets)

    @_locked
    def choose(
        self, context: Any = None, available: Iterable[Any] | None = None, *, candidates: Any = None
    ) -> Decision:
        """Pick an arm for `context`, and return the `Decision`.

        `available` holds the arms on offer, as names or as one flag for each arm.

        `candidates` brings the arms with the request instead, as a dict of their features.
        """
        if candidates is not None or not self._server.is_plain:
            return self._serve([Request(snapshot(context), available, candidates)])[0]
        live, context = self._live, snapshot(context)
        offered = live.features.arms.offered(available)
        return self._decide(context, live.observe([context])[0], live.version, offered)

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
        return self._serve([Request(snapshot(context), available, candidates, int(size))])

    @_locked
    def choose_batch(self, contexts: Any, available: Sequence[Any] | None = None) -> list[Decision]:
        """Run the maps once for all `contexts`. `available` has an entry for each."""
        contexts = snapshots(contexts)
        available = [None] * len(contexts) if available is None else available
        if len(available) != len(contexts):
            raise ValueError(f"available has {len(available)} entries for {len(contexts)} contexts")
        if not contexts:
            return []
        with uncached():
            if not self._server.is_plain:
                return self._serve(list(map(Request, contexts, available)))
            offers = [self._live.arms.offered(entry) for entry in available]
            columns, version = self._live.observe(contexts), self._live.version
        each = zip(contexts, columns, offers, strict=True)
        return [
            self._decide(context, row.copy(), version, offered) for context, row, offered in each
        ]

    @_locked
    def learn(self, id: str, reward: float, cost: float | None = None) -> None:
        """Reward a pending decision. An unknown, expired or rewarded id raises `UnknownError`.

        `cost` is what the decision has turned out to cost, for a bandit with a budget.
        """
        if cost is not None:
            self._learn([id], [reward], [cost])
            return
        ticket = self._pending.find(id)
        self._settle(id, ticket, self._settings.checked_reward(reward), self._live.teach)

    @_locked
    def learn_batch(
        self,
        ids: Iterable[str],
        rewards: Iterable[float],
        costs: Iterable[float | None] | None = None,
    ) -> None:
        """Reward many pending decisions, in less time than one by one."""
        self._learn(*same_lengths(ids, rewards, costs))

    @_locked
    def warm_start(self, log: Any, **columns: Any) -> None:
        """Learn from any policy's decisions.

        `log` is a file or a DataFrame, for which `columns` are the arguments of `read_log`; or
        rows `(context, arm, reward)`, each of which may end in a propensity.
        """
        pending = self._pending
        if rows := examples_in(log, columns, self._source.arms, self._settings, pending.is_done):
            self._server.warm_start(rows)
            pending.mark_done([row.id for row in rows if row.id is not None])

    @_locked
    def expire(self) -> int:
        """Expire the decisions that are overdue, as `choose` does, and return their number."""
        return self._expire()

    @_locked
    def weights(self) -> dict[str, float]:
        """q_t by map. Default maps appear with the first context, whose kind selects them."""
        return self._live.weights()

    @property
    def arms(self) -> list[Arm]:
        """The names of the arms."""
        return list(self._current()._source.arms.names)

    @property
    def pending(self) -> int:
        """The number of decisions that wait for a reward."""
        return len(self._current()._pending.tickets)

    @property
    def policy(self) -> Policy | None:
        """For reading. It is built at the first context, and again when its features change."""
        return self._current()._live.policy

    @_locked
    def add_arm(
        self,
        arm: Arm,
        description: str | None = None,
        features: Any = None,
        cost: float | None = None,
    ) -> None:
        """Put one more arm on offer. The others keep what they have learned."""
        if (arm := as_name(arm)) in self._source.arms.positions:
            raise ValueError(f"two arms are named {str(arm)!r}")
        change = ArmChange.of({arm: features}, None, None if cost is None else {arm: cost})
        self._server.change(
            change._replace(descriptions=None if description is None else [description])
        )

    @_locked
    def remove_arm(self, arm: Arm) -> None:
        """Take an arm off the offer.

        Its pending decisions can still be rewarded.
        """
        self._server.change(ArmChange(removed=(as_name(arm),)))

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
        described = self._live.arms.descriptions is not None
        self._server.change(ArmChange.of(add, remove, costs, described))

    def add_map(self, name: str, module: Any) -> None:
        """Let one more feature map compete.

        Its agent learns the last `memory` rewards, and starts level with the leader.

        Without a store, other threads go on choosing and learning meanwhile.
        """
        with _ordinary_tensors():
            if self._store is not None:
                with self._lock:
                    self._store.add_map(name, module)
            elif isinstance(module, LearnedMap):
                with self._lock:
                    add_learned_map(self._live, name, module)
            else:
                add_maps(self._live, flatten({name: module}), self._lock)

    @_locked
    def remove_map(self, name: str) -> None:
        """Drop a map and its agents. The others keep what they have learned."""
        self._live.remove_map(name)

    @_locked
    def save(self, path: str | Path) -> None:
        """Write all state but fixed maps' weights. `path` is replaced whole or not at all."""
        save_state(self._state(), path)

    @_locked
    def prune(self, older_than: float) -> int:
        """Delete the store's decisions that ended over `older_than` seconds ago, and count them."""
        raise ValueError("only a store can be pruned, and this bandit was made without store=…")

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
            state = load_state(path, features, policy, pick_device(device))
        bandit = cls.__new__(cls)
        bandit._begin(state, log, tensorboard, store, features, spare_features)
        return bandit

    @_locked
    def close(self) -> None:
        """Close the log and TensorBoard's file. The bandit goes on working without them."""
        self._reports.close(self._live.weights())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _current(self) -> "Bandit":
        if self._store is None:
            return self
        with self._lock, _ordinary_tensors():
            return self._store.current()

    def _state(self) -> State:
        return State(self._server, self._pending, self._random, self._reports.step)

    def _serve(self, requests: Sequence[Request]) -> list[Decision]:
        decisions, pending = [], self._pending
        for request, score in zip(requests, self._source.prepare(requests), strict=True):
            self._expire(room=request.size or 1)
            decisions += self._server.decide(request, score(), pending, self._random)
        return decisions

    def _decide(
        self, context: Context, columns: np.ndarray, version: int, offered: Names
    ) -> Decision:
        """What `_serve` does for a plain bandit, in less time.

        `columns`, `[arms or 1, columns]`, are from that `version` of the features.
        """
        live, pending = self._live, self._pending
        if pending.may_be_overdue():
            self._expire(room=1)
        if live.version != version:  # an expired decision's reward has moved the statistics
            columns = live.features.columns([context])[0]
        answer, names = live.answer(columns, offered), live.features.arms.names
        position = draw_one(answer.probabilities, self._random.next())
        arm, propensity = names[position], min(answer.probabilities.item(position), 1.0)
        id = pending.issue(context, arm, propensity, offered)
        pending.keep(id, columns, live.version)
        return Decision.of(id, arm, propensity, answer, names)

    def _learn(self, ids: Sequence[str], rewards: Sequence[Any], costs: Sequence[Any]) -> None:
        tickets = [self._pending.find(id) for id in ids]
        if len(set(ids)) < len(ids):
            raise ValueError("an id occurs twice among the rewards")
        rewards = [self._settings.checked_reward(reward) for reward in rewards]
        costs = list(map(self._server.checked_cost, costs))
        rewarded = list(zip(ids, tickets, rewards, costs, strict=True))
        if self._reports.log is not None:
            for id, ticket, *_ in rewarded:
                self._lesson(id, ticket)  # a map that fails must do so before rows are written
            self._reports.write(
                (id, ticket if cost is None else ticket._replace(cost=cost), reward)
                for id, ticket, reward, cost in rewarded
            )
        with self._live.in_blocks() as teach:
            for id, ticket, reward, cost in rewarded:
                self._apply(id, reward, self._lesson(id, ticket), teach)
                self._server.learn_cost(ticket, cost)

    def _expire(self, room: int = 0) -> int:
        expired, log = self._pending.overdue(room), self._reports.log
        logged = {} if log is None else log.earlier
        for id, ticket in expired:
            try:
                if (reward := logged.get(id, self._settings.expired_reward)) is not None:
                    self._settle(id, ticket, float(reward), self._live.teach)
            except ValueError as error:  # a newer map cannot read it; it must not block the rest
                warnings.warn(f"the expired decision {id} was dropped: {error}", stacklevel=2)
            self._pending.forget(id)
        return len(expired)

    def _settle(self, id: str, ticket: Ticket, reward: float, teach: Teach) -> None:
        lesson = self._lesson(id, ticket)
        self._reports.write([(id, ticket, reward)])
        self._apply(id, reward, lesson, teach)

    def _lesson(self, id: str, ticket: Ticket) -> Lesson | None:
        return self._source.lesson(ticket, self._pending.valid_columns(self._live.version).get(id))

    def _apply(self, id: str, reward: float, lesson: Lesson | None, teach: Teach) -> None:
        self._pending.forget(id)
        if lesson is not None:
            lesson(reward, teach)
        self._reports.count(reward, self._live.weights, self._live.losses)
        if (step := self._reports.step) in CHECKED_AT:
            check_for_only_clicks(step, self._settings, self._live.history, self._pending)

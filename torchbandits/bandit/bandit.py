"""`Bandit`: choose an arm now, and learn its reward later."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self, TypeVar

import torch

from torchbandits.bandit.assembly import GivenArms, assemble
from torchbandits.bandit.decisions import Decision
from torchbandits.bandit.in_memory import InMemory
from torchbandits.bandit.inputs.arms import Arm
from torchbandits.bandit.inputs.contexts import snapshots
from torchbandits.bandit.pending import Pending
from torchbandits.bandit.settings import Settings
from torchbandits.bandit.storage.saving import State, load_state, save_state
from torchbandits.devices import pick_device
from torchbandits.policies import Policy
from torchbandits.policies.catalogue import PolicyFactory, policy_factory
from torchbandits.policies.defaults import regime_for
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
    """One thread at a time."""

    @wraps(method)
    def guarded(self: "Bandit", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with self._lock:
            if not torch.is_inference_mode_enabled():
                return method(self, *args, **kwargs)
            with _ordinary_tensors():
                return method(self, *args, **kwargs)

    return guarded


class Bandit:
    """A contextual bandit that learns which of its feature maps to trust.

    `features` names torch modules that turn a batch of contexts into `[batch, width]`; None
    takes the default maps for the kind of context. `docs/application.md` explains the other
    arguments. Any thread may call any method, and one that raises on bad input changes nothing.
    """

    _keeper: "InMemory | Store"  # holds the state, and does the work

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
        store: str | Path | None = None,
        spare_features: Mapping[str, Any] | None = None,
    ) -> None:
        if standardise is None:
            standardise = regime_for(reward, noise, norm_bound).prepares_features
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
            server = assemble(settings, given, features, make, pick_device(device))
            if sample is not None:
                if not (contexts := snapshots(sample)):
                    raise ValueError("sample must hold at least one context")
                server.source.fit(contexts)
            elif not callable(policy):  # bad options must fail now, and not at the first context
                server.live.try_options()
        if log is not None and not floor:
            warnings.warn(NO_FLOOR, stacklevel=2)
        state = State(server, Pending(settings), UniformNumbers(seed, "arms"), 0)
        self._begin(state, log, tensorboard, store, features, spare_features)

    def _begin(
        self, state: State, log: Any, tensorboard: Any, store: Any, maps: Any, spares: Any
    ) -> None:
        if store is None:
            if spares is not None:
                raise ValueError("spare_features are for the workers of a store: pass store=…")
            self._keeper = InMemory(state, log, tensorboard)
        elif log is not None:
            raise ValueError("a store is a log already, which read_log reads: leave out log=…")
        else:
            from torchbandits.bandit.store.store import Store

            with _ordinary_tensors():
                self._keeper = Store(store, state, maps, spares, tensorboard)
        self._lock = threading.RLock()
        if (board := self._keeper.local.reports.board) is not None:
            board.watch(self, lambda: len(self._keeper.local.pending.tickets))

    @_locked
    def choose(
        self, context: Any = None, available: Iterable[Any] | None = None, *, candidates: Any = None
    ) -> Decision:
        """Pick an arm for `context`, and return the `Decision`.

        `available` holds the arms on offer, as names or as one flag for each arm.

        `candidates` brings the arms with the request instead, as a dict of their features.
        """
        return self._keeper.choose(context, available, candidates)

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
        return self._keeper.choose_slate(context, size, available, candidates)

    @_locked
    def choose_batch(self, contexts: Any, available: Sequence[Any] | None = None) -> list[Decision]:
        """Run the maps once for all `contexts`. `available` has an entry for each."""
        return self._keeper.choose_batch(contexts, available)

    @_locked
    def learn(self, id: str, reward: float, cost: float | None = None) -> None:
        """Reward a pending decision. An unknown, expired or rewarded id raises `UnknownError`.

        `cost` is what the decision has turned out to cost, for a bandit with a budget.
        """
        self._keeper.learn(id, reward, cost)

    @_locked
    def learn_batch(
        self,
        ids: Iterable[str],
        rewards: Iterable[float],
        costs: Iterable[float | None] | None = None,
    ) -> None:
        """Reward many pending decisions, in less time than one by one."""
        ids, rewards = list(ids), list(rewards)
        costs = [None] * len(ids) if costs is None else list(costs)
        for name, count in {"rewards": len(rewards), "costs": len(costs)}.items():
            if count != len(ids):
                raise ValueError(f"there are {len(ids)} ids and {count} {name}")
        self._keeper.learn_batch(ids, rewards, costs)

    @_locked
    def warm_start(self, log: Any, **columns: Any) -> None:
        """Learn from any policy's decisions.

        `log` is a file or a DataFrame, for which `columns` are the arguments of `read_log`; or
        rows `(context, arm, reward)`, each of which may end in a propensity.
        """
        self._keeper.warm_start(log, columns)

    @_locked
    def expire(self) -> int:
        """Expire the decisions that are overdue, as `choose` does, and return their number."""
        return self._keeper.expire()

    @_locked
    def weights(self) -> dict[str, float]:
        """q_t by map. Default maps appear with the first context, whose kind selects them."""
        return self._keeper.weights()

    @property
    def arms(self) -> list[Arm]:
        """The names of the arms."""
        return list(self._current().source.arms.names)

    @property
    def pending(self) -> int:
        """The number of decisions that wait for a reward."""
        return len(self._current().pending.tickets)

    @property
    def policy(self) -> Policy | None:
        """For reading. It is built at the first context, and again when its features change."""
        return self._current().live.policy

    @_locked
    def add_arm(
        self,
        arm: Arm,
        description: str | None = None,
        features: Any = None,
        cost: float | None = None,
    ) -> None:
        """Put one more arm on offer. The others keep what they have learned."""
        self._keeper.add_arm(arm, description, features, cost)

    @_locked
    def remove_arm(self, arm: Arm) -> None:
        """Take an arm off the offer.

        Its pending decisions can still be rewarded.
        """
        self._keeper.remove_arm(arm)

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
        self._keeper.update_arms(add, remove, costs)

    def add_map(self, name: str, module: Any) -> None:
        """Let one more feature map compete.

        Its agent learns the last `memory` rewards, and starts level with the leader.

        Without a store, other threads go on choosing and learning meanwhile.
        """
        with _ordinary_tensors():
            self._keeper.add_map(name, module, self._lock)

    @_locked
    def remove_map(self, name: str) -> None:
        """Drop a map and its agents. The others keep what they have learned."""
        self._keeper.remove_map(name)

    @_locked
    def save(self, path: str | Path) -> None:
        """Write all state but fixed maps' weights. `path` is replaced whole or not at all."""
        save_state(self._keeper.current().state, path)

    @_locked
    def prune(self, older_than: float) -> int:
        """Delete the store's decisions that ended over `older_than` seconds ago, and count them."""
        return self._keeper.prune(older_than)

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
        self._keeper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @_locked
    def _current(self) -> InMemory:
        return self._keeper.current()

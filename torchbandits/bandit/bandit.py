"""`Bandit`: choose an arm now, and learn its reward later."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

import torch

from torchbandits.bandit.arms import Arm, Arms
from torchbandits.bandit.candidates import Candidates
from torchbandits.bandit.catalogue import PolicyFactory, policy_factory
from torchbandits.bandit.contexts import snapshot, snapshots
from torchbandits.bandit.decisions import Decision
from torchbandits.bandit.desk import Desk
from torchbandits.bandit.examples import examples_in
from torchbandits.bandit.saving import load_desk, save_desk
from torchbandits.bandit.settings import Settings
from torchbandits.policies import Policy

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _in_turn(
    method: Callable[Concatenate["Bandit", Arguments], Result],
) -> Callable[Concatenate["Bandit", Arguments], Result]:
    """One thread at a time, and without autograd's bookkeeping."""

    @wraps(method)
    def guarded(self: "Bandit", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with self._lock, torch.inference_mode():
            return method(self, *args, **kwargs)

    return guarded


class Bandit:
    """A contextual bandit that learns which of its feature maps to trust.

    `features` names torch modules that turn a batch of contexts into `[batch, width]`; None
    takes the default maps for the kind of context. `docs/application.md` explains the other
    arguments. Any thread may call any method, and one that raises on bad input changes nothing.
    """

    def __init__(
        self,
        arms: Iterable[Arm],
        features: Mapping[str, Any] | None = None,
        reward: Literal["binary", "real"] = "binary",
        seed: int = 0,
        *,
        policy: str | PolicyFactory = "evidence",
        options: Mapping[str, Any] | None = None,
        floor: float = 0.0,
        descriptions: Mapping[Arm, str] | bool | None = None,
        arm_features: Mapping[Arm, Any] | None = None,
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
    ) -> None:
        settings = Settings(
            reward=reward,
            policy=None if callable(policy) else policy,
            options=dict(options or {}),
            floor=floor,
            text=text,
            standardise=norm_bound is None if standardise is None else standardise,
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
        )
        with torch.inference_mode():
            desk = Desk(
                settings,
                policy_factory(settings, policy if callable(policy) else None),
                Candidates.of(features),
                Arms.of(arms, descriptions, arm_features),
                torch.device(device),
            )
            desk.prepare(None if sample is None else snapshots(sample))
        self._open(desk, log, tensorboard)

    def _open(self, desk: Desk, log: str | Path | None, tensorboard: str | Path | None) -> None:
        desk.reports.open(log, tensorboard)
        self._desk, self._lock = desk, threading.RLock()

    @_in_turn
    def choose(self, context: Any = None, available: Iterable[Any] | None = None) -> Decision:
        """`available` holds the arms on offer, as names or as one flag for each arm."""
        return self._desk.choose([snapshot(context)], [self._desk.arms.offered(available)])[0]

    @_in_turn
    def choose_batch(self, contexts: Any, available: Sequence[Any] | None = None) -> list[Decision]:
        """Run the maps once for all `contexts`. `available` has an entry for each."""
        contexts = snapshots(contexts)
        available = [None] * len(contexts) if available is None else available
        if len(available) != len(contexts):
            raise ValueError(f"available has {len(available)} entries for {len(contexts)} contexts")
        offers = [self._desk.arms.offered(entry) for entry in available]
        return self._desk.choose(contexts, offers) if contexts else []

    @_in_turn
    def learn(self, id: str, reward: float) -> None:
        """Reward a pending decision. An unknown, expired or rewarded id raises `UnknownError`."""
        self._desk.learn([id], [reward])

    @_in_turn
    def learn_batch(self, ids: Iterable[str], rewards: Iterable[float]) -> None:
        ids, rewards = list(ids), list(rewards)
        if len(ids) != len(rewards):
            raise ValueError(f"there are {len(ids)} ids and {len(rewards)} rewards")
        self._desk.learn(ids, rewards)

    @_in_turn
    def warm_start(self, log: Any, **columns: Any) -> None:
        """Learn from any policy's decisions.

        `log` is a file or a DataFrame, for which `columns` are the arguments of `read_log`; or
        rows `(context, arm, reward)`, each of which may end in a propensity.
        """
        if examples := examples_in(log, columns, self._desk.arms, self._desk.settings):
            self._desk.warm_start(examples)

    @_in_turn
    def expire(self) -> int:
        """Expire the decisions that are overdue, as `choose` does, and return their number."""
        return self._desk.expire()

    @_in_turn
    def weights(self) -> dict[str, float]:
        """q_t by map. Default maps appear with the first context, whose kind selects them."""
        return self._desk.weights()

    @property
    def arms(self) -> list[Arm]:
        return list(self._desk.arms.names)

    @property
    def pending(self) -> int:
        """The number of decisions that wait for a reward."""
        return len(self._desk.pending.tickets)

    @property
    def policy(self) -> Policy | None:
        """For reading. It is built at the first context, and again when arms or maps change."""
        return None if self._desk.learner is None else self._desk.learner.policy

    @_in_turn
    def add_arm(self, arm: Arm, description: str | None = None, features: Any = None) -> None:
        self._desk.change_arms(self._desk.arms.with_arm(arm, description, features))

    @_in_turn
    def remove_arm(self, arm: Arm) -> None:
        """Its pending decisions can still be rewarded: they are logged, and teach nothing."""
        self._desk.change_arms(self._desk.arms.without(arm))

    @_in_turn
    def add_map(self, name: str, module: Any) -> None:
        """Its agent learns the last `memory` rewards, and starts level with the leader."""
        self._desk.add_map(name, module)

    @_in_turn
    def remove_map(self, name: str) -> None:
        self._desk.remove_map(name)

    @_in_turn
    def save(self, path: str | Path) -> None:
        """Write all state but the maps' own weights. `path` is replaced whole or not at all."""
        save_desk(self._desk, path)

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
    ) -> Self:
        """Pass the user's own maps again, and the `policy` if a factory made it."""
        with torch.inference_mode():
            desk = load_desk(path, features, policy, torch.device(device))
        bandit = cls.__new__(cls)
        bandit._open(desk, log, tensorboard)
        return bandit

    @_in_turn
    def close(self) -> None:
        """Close the log and TensorBoard's file. The bandit goes on working without them."""
        self._desk.reports.close(self._desk.weights())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

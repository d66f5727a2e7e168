"""The bare loop of a policy against an environment, whose rewards may come late."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchbandits import kernels
from torchbandits.checks import DeferredChecks, require_count, require_values
from torchbandits.devices import require_memory
from torchbandits.environments.base import Environment, Outcome, SlateRules
from torchbandits.evaluation.slates import Slates
from torchbandits.policies.base import Policy, draw
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.state import Stateful, Tensors, prefixed, under

Play = tuple[Offer, Tensor, Tensor]  # an offer, the arms played and their rewards

NOT_FINITE = "the environment's {} holds NaN or infinity"
NO_ARM = "the environment's offer leaves a run with no available arm"


def build_policy(make: Callable[..., Policy], environment: Environment) -> Policy:
    """Call `make` on the environment's problem, and on its true maps if it is an oracle.

    This is the only place where the truth is handed to a policy.
    """
    if "true_model" not in inspect.signature(make).parameters:
        return make(environment.problem)
    true_model = environment.true_model()
    if true_model is None:
        raise ValueError(
            "`Oracle` needs a true feature map, and this environment has none; "
            'use `policy="evidence"`, or `policy="ucb"` with `map=NAME` for one map'
        )
    return make(environment.problem, true_model=true_model.cpu())


class Simulation(Stateful):
    """A policy, an environment and the regret so far: all that a checkpoint must hold.

    The policy hears each reward `delay` rounds late, and hears rewards only after every
    `batch`-th round. Regret is counted at once.
    """

    precise = ("regret",)
    regret: Tensor

    def __init__(
        self, policy: Policy, environment: Environment, delay: int = 0, batch: int = 1
    ) -> None:
        super().__init__()
        require_count("delay", delay, least=0)
        require_count("batch", batch)
        self.policy, self.environment = policy, environment
        problem = environment.problem
        self.random = Randomness(problem.seed, "arms")
        rules = environment.rules
        self.slates = None if rules == SlateRules() else Slates(rules, problem.runs, problem.arms)
        self.late = None
        if delay or batch > 1:
            _require_patient(policy)
            self.late = LateRewards(problem, delay, batch)
        steps = type(self).round, type(self).choose
        is_own = steps == (Simulation.round, Simulation.choose)
        self._has_plain_rounds = is_own and not (self.slates or self.late)
        self.checks = DeferredChecks()
        self._checked: Offer | None = None
        self.register_buffer("regret", torch.zeros(problem.runs, dtype=torch.float64, device="cpu"))

    def choose(self, offer: Offer) -> Tensor:
        if offer is not self._checked:
            _check_offer(offer)
            self._checked = offer
        return draw(self.policy.distribution(offer), self.random)

    def round(self) -> Outcome:
        """On a GPU, a fault in its values is raised only by `self.checks.finish()`."""
        slates = self.slates
        with self.checks:
            self.environment.refine(self.policy.preferences)
            outcome, plays = self._play_arm() if slates is None else self._play_slate(slates)
            require_values(outcome.reward, _is_finite, NOT_FINITE.format("reward"))
            for play in plays if self.late is None else self.late.after(plays):
                self.policy.update(*play)
        _add(self.regret, outcome.regret)
        return outcome

    def advance(self, most: int, held: Tensor | None = None) -> Tensor:
        """Play from 1 to `most` rounds. Returns the regret so far after each, `[rounds, runs]`.

        Several are played if the environment has `fixed_clicks` and the policy `play_rounds`.
        `held`, `[runs]`, is cleared where a certified set misses θ* between those rounds.
        """
        clicks = self.environment.fixed_clicks() if self._has_plain_rounds else None
        if clicks is not None:
            regrets = self.policy.play_rounds(clicks, self.random, self.regret, most, held)
            if regrets is not None:
                return regrets
        self.round()
        return self.regret[None].clone()

    def diagnostics(self) -> dict[str, Tensor]:
        """The policy's figures, and the budget's."""
        spending = {} if self.slates is None else self.slates.diagnostics()
        return self.policy.diagnostics() | spending

    @torch.no_grad()
    def play(self, rounds: int) -> Tensor:
        """Play on, and return each run's cumulative regret, `[runs]`."""
        while rounds > 0:
            rounds -= len(self.advance(rounds))
        self.checks.finish()
        return self.regret.clone()

    def _play_arm(self) -> tuple[Outcome, list[Play]]:
        offer, arm = self.environment.agree(self.choose)
        offer = self._lasting(offer)
        outcome = self.environment.pay(arm)
        return outcome, [(offer, arm, outcome.reward)]

    def _play_slate(self, slates: Slates) -> tuple[Outcome, list[Play]]:
        environment = self.environment
        _check_offer(offer := environment.offer())
        slots = slates.choose(self.policy, self._lasting(offer), self.random)
        outcome = environment.pay(torch.stack([arm for _, arm in slots], -1))
        rewards = outcome.reward.T.contiguous()
        return outcome, [
            (environment.in_slot(rest, slot), arm, rewards[slot])
            for slot, (rest, arm) in enumerate(slots)
        ]

    def _lasting(self, offer: Offer) -> Offer:
        return offer if self.late is None else self.late.copy_of(offer)


class Waiting(NamedTuple):
    round: int
    offer: Offer
    arm: Tensor
    reward: Tensor


class LateRewards(nn.Module):
    """The plays that the policy has yet to hear of, oldest first.

    That of round t is heard after round ⌈(t + `delay`) / `batch`⌉·`batch`. Those that still wait
    at the horizon go on waiting, so a job can be resumed with more rounds.
    """

    index: Tensor

    def __init__(self, problem: Problem, delay: int, batch: int) -> None:
        super().__init__()
        self.delay, self.batch, self.rounds = delay, batch, 0
        self.most_rounds = min(delay + batch, problem.horizon or delay + batch)
        self.waiting: deque[Waiting] = deque()
        self.register_buffer("index", problem.layout.index, persistent=False)
        self._last: tuple[Offer, Offer] | None = None
        self._copies = 0

    def copy_of(self, offer: Offer) -> Offer:
        """An environment may write over its tensors. Fixed arms are copied only once."""
        if self._last is None or self._last[0] is not offer:
            self._copies += 1
            if self._copies == 2:  # so the arms are not fixed
                needed = self.most_rounds * offer.columns.nbytes
                require_memory(f"{self.most_rounds:,} waiting rounds", needed, self.index.device)
            available = None if offer.available is None else offer.available.clone()
            self._last = offer, Offer(offer.columns.clone(), offer.index, available)
        return self._last[1]

    def after(self, plays: list[Play]) -> Iterator[Play]:
        """Take in a round's plays, and give out those that are heard after it."""
        self.rounds += 1
        self.waiting += [Waiting(self.rounds, o, arm.clone(), r.clone()) for o, arm, r in plays]
        if self.rounds % self.batch == 0:
            while self.waiting and self.waiting[0].round + self.delay <= self.rounds:
                yield self.waiting.popleft()[1:]

    def get_extra_state(self) -> Tensors:
        return self.stored()

    def set_extra_state(self, state: Tensors) -> None:
        self.restore(state)

    def stored(self) -> Tensors:
        tensors = {"rounds": torch.tensor(self.rounds, device="cpu")}
        if not self.waiting:
            return tensors
        rounds, offers, arms, rewards = zip(*self.waiting, strict=True)
        numbers = {offer: number for number, offer in enumerate(dict.fromkeys(offers))}
        tensors |= prefixed("columns/", {str(n): offer.columns for offer, n in numbers.items()})
        masks = {str(n): o.available for o, n in numbers.items() if o.available is not None}
        tensors |= prefixed("available/", masks)
        tensors["round"] = torch.tensor(rounds, device="cpu")
        tensors["offer"] = torch.tensor([numbers[offer] for offer in offers], device="cpu")
        return tensors | {"arm": torch.stack(arms), "reward": torch.stack(rewards)}

    def restore(self, tensors: Tensors) -> None:
        tensors = {key: tensor.to(self.index.device) for key, tensor in tensors.items()}
        self.rounds, self.waiting = int(tensors["rounds"]), deque()
        if "round" in tensors:
            offers = {
                int(number): Offer(columns, self.index, tensors.get(f"available/{number}"))
                for number, columns in under("columns/", tensors).items()
            }
            shown = [offers[number] for number in tensors["offer"].tolist()]
            rounds = tensors["round"].tolist()
            self.waiting += map(Waiting, rounds, shown, tensors["arm"], tensors["reward"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.restore({key: fn(tensor) for key, tensor in self.stored().items()})
        self._last, self._copies = None, 0
        return self


def _require_patient(policy: Policy) -> None:
    for part in policy.modules():
        if getattr(part, "needs_each_reward", False):
            raise ValueError(
                f"{type(part).__name__} needs each reward before its next choice, "
                "so it takes no delay and no batch"
            )


def _add(total: Tensor, values: Tensor) -> None:
    """NumPy adds across dtypes in a fraction of torch's time."""
    if kernels.applies(total, values):
        in_place = total.numpy()
        in_place += values.numpy()
    else:
        total.add_(values)


def _check_offer(offer: Offer) -> None:
    if offer.columns.is_cpu:  # a GPU would have to keep a copy of every offer for the check
        require_values(offer.columns, _is_finite, NOT_FINITE.format("offer"))
    if offer.available is not None:
        require_values(offer.available, lambda mask: mask.any(-1).all(), NO_ARM)


def _is_finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all())

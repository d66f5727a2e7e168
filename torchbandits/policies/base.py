"""The interface of every policy, and the one place where an arm is drawn."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.compiler import is_compiling

from torchbandits import kernels
from torchbandits.checks import require_values
from torchbandits.problem import FixedClicks, Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.recipe import Recipe
from torchbandits.reindexing import Change, inherit_state
from torchbandits.state import Stateful, uninterrupted

Function = TypeVar("Function", bound=Callable[..., Any])
Round = tuple[Offer, Tensor, Tensor]  # an offer, the arms played and their rewards

NO_CHANCE = "no arm has a probability above 0: none is available, or a score is NaN"
BAD_REWARD = "the reward holds NaN or infinity"
SPREAD = 0.5  # the standard deviation of a fair click


def defaults_of(function: Callable[..., Any], recipe: Recipe) -> dict[str, Any]:
    """The plain default arguments of a function or a class, as `recipe` first recorded them."""
    parameters = inspect.signature(function).parameters.values()
    today = {
        p.name: p.default for p in parameters if isinstance(p.default, float | int | str | None)
    }
    if not today:
        return {}
    section = function.__qualname__.removesuffix(".__init__")
    recorded = recipe.sections[section] = today | recipe.sections.get(section, {})
    return {name: recorded[name] for name in today}


def saved_defaults(function: Function) -> Function:
    """A function of a `problem` takes the arguments that it is not given from `defaults_of`."""
    signature = inspect.signature(function)

    @wraps(function)
    def with_saved(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        saved = defaults_of(function, given["problem"].recipe)
        return function(*arguments, **options, **{k: v for k, v in saved.items() if k not in given})

    return cast(Function, with_saved)


class Answer(NamedTuple):
    """A policy's distribution, and the estimates behind it if it has any. All are `[runs, arms]`.

    `scores` are expected rewards, and `lows` and `highs` bound them. `certified` says that the
    bounds hold at all rounds with a proven probability. `maps` names each run's leading map.
    """

    probabilities: Tensor
    scores: Tensor | None = None
    lows: Tensor | None = None
    highs: Tensor | None = None
    certified: bool = False
    maps: tuple[str | None, ...] | None = None


@dataclass(slots=True)
class HostAnswer:
    """The `Answer` of a single run, as arrays that no later call writes to."""

    probabilities: ndarray  # `[arms]`
    estimates: ndarray | None = None  # the scores, lows and highs, `[3, arms]`
    certified: bool = False
    map: str | None = None


class Records(NamedTuple):
    """What each of some items has paid before, all `[items]`."""

    variances: ndarray  # of the item's own effect, in units of the noise's
    counts: ndarray
    wins: ndarray


Compare = Callable[[ndarray], HostAnswer]  # answers for any mask of available arms


class Policy(Stateful, ABC):
    """Yields a distribution over arms in each of `problem.runs` independent runs.

    A subclass defines `distribution` and `learn`, and keeps its state in buffers and `counters`.
    It may add `answer` to show its estimates, `weights` if it selects among the maps, and
    `diagnostics`. Callers teach it through `update`. The other methods serve special uses, and
    work as they are.
    """

    counters: ClassVar[tuple[str, ...]] = ("rounds",)
    # Counters and buffers that a choice changes. Workers that share a store put them back after it.
    moved_by_choice: ClassVar[tuple[str, ...]] = ()
    layout_index: Tensor

    def __init_subclass__(cls) -> None:
        """Every policy checks its offers, and those of this package record their defaults."""
        own = vars(cls)
        for name in {"distribution", "answer"} & own.keys():
            setattr(cls, name, _checking_offers(own[name]))
        in_package = cls.__module__.startswith("torchbandits.") and "__init__" in own
        if in_package and "problem" in inspect.signature(own["__init__"]).parameters:
            cls.__init__ = saved_defaults(own["__init__"])  # type: ignore[method-assign]

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem, self.offer_width = problem, problem.layout.columns
        self.rounds = 0  # rewards learned so far
        unknown_units = problem.reward == "real" and problem.noise is None
        self.units = RunningUnits(problem.runs) if unknown_units else None
        self.reward_dtype = torch.float64 if unknown_units else problem.dtype
        self.register_buffer("layout_index", problem.layout.index, persistent=False)

    @abstractmethod
    def distribution(self, offer: Offer) -> Tensor:
        """The probability of each arm, `[runs, arms]`; 0 for an arm that is not available."""

    @abstractmethod
    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        """The work of `update`, once it has checked the round and `rounds` counts it."""

    def answer(self, offer: Offer) -> Answer:
        """`distribution`, with the estimates behind it."""
        return Answer(self.distribution(offer))

    def weights(self) -> Tensor | None:
        """q_t, `[runs, candidates]`, if this policy selects among the feature maps."""
        return None

    def diagnostics(self) -> dict[str, Tensor]:
        """Figures worth a chart, each `[runs]`, by TensorBoard tag. Changes no state."""
        return {}

    def update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        """Learn that `arm` paid `reward`, both `[runs]`. Any policy may have chosen the arm.

        A round that does not fit the problem raises `ValueError`, and changes nothing.
        """
        if not is_compiling():  # whoever compiles this does the host's part before the graph
            arm = self.checked_arm(offer, arm, reward)
            self.rounds += 1
        if self.units is not None:
            reward = self.units.standardise(reward).to(offer.columns.dtype)
        self.learn(offer, arm, reward)

    def uniform(self, offer: Offer) -> Tensor:
        """Equal shares of the available arms, `[runs, arms]`."""
        return share_best(offer.columns.new_zeros(self.problem.runs, self.problem.arms), offer)

    def in_reward_units(self, values: Tensor) -> Tensor:
        """Estimates, `[..., runs, arms]`, from the units in which `learn` is given rewards."""
        if self.units is not None:
            return self.units.revert(values)
        return values.clamp(0, 1) if self.problem.reward == "binary" else values

    def check_offer(self, offer: Offer, played_only: bool = False) -> None:
        """With `played_only`, the offer may hold just the columns of the arm that was played."""
        problem, shape = self.problem, offer.columns.shape
        runs, arms = problem.runs, 1 if problem.per_arm else problem.arms
        fits = len(shape) == 3 and shape[0] in (1, runs) and shape[2] == self.offer_width
        if not (fits and (shape[1] == arms or (played_only and shape[1] == 1))):
            wanted = [runs, arms, self.offer_width]
            raise ValueError(f"the offer's columns have shape {[*shape]}, not {wanted}")
        if (mask := offer.available) is not None:
            wanted = [runs, problem.arms]
            if mask.dtype != torch.bool or [*mask.shape] not in (wanted, [1, problem.arms]):
                raise ValueError(f"the offer's `available` must be booleans of shape {wanted}")

    def checked_arm(self, offer: Offer, arm: Tensor, reward: Tensor) -> Tensor:
        """Check a round. On a GPU its error may be deferred, so the arms are brought in range."""
        self.check_offer(offer, played_only=True)
        runs, arms = self.problem.runs, self.problem.arms
        if arm.shape != (runs,) or reward.shape != (runs,) or arm.dtype != torch.long:
            raise ValueError(f"arm and reward must have shape [{runs}], and arm the dtype int64")
        require_values(reward, _all_finite, BAD_REWARD)
        # Read as unsigned, a negative arm is a very large one.
        require_values(arm, lambda values: values.view(np.uint64).max() < arms, _bad_arm(arms))
        return arm if arm.is_cpu else arm.clamp(0, arms - 1)

    # For jobs.

    def preferences(self, offer: Offer) -> Tensor | None:
        """The scores by which the next choice will rank arms, `[runs, scores, arms]`, if any.

        A search of continuous actions climbs them. So `offer` may have any number of arms, and
        no state changes.
        """
        return None

    def play_rounds(
        self,
        clicks: FixedClicks,
        random: Randomness,
        regret: Tensor,
        most: int,
        held: Tensor | None,
    ) -> Tensor | None:
        """Play 1 to `most` rounds at once, as single rounds would; or return None if it cannot.

        `regret`, `[runs]`, grows in place. Returns its value after each round, `[rounds, runs]`.
        `held`, `[runs]`, is cleared where a certified set misses θ* between those rounds.
        """
        return None

    def compile_rounds(self) -> None:
        """Run the rounds' tensor work through `torch.compile`."""
        raise ValueError("`compile_rounds` needs `stacking`, or a policy of ridge or ECOLog agents")

    @property
    def candidates(self) -> tuple[str, ...]:
        """What `weights` weighs: the feature maps, and after them any of the policy's own."""
        return self.problem.layout.names

    def reliance(self) -> Tensor:
        """`weights`, or for a policy that does not select, the fixed share of each map."""
        if (weights := self.weights()) is not None:
            return weights
        shape = self.problem.runs, self.problem.layout.models
        return torch.full(shape, 1 / shape[1], dtype=torch.float64, device="cpu")

    # For a `Bandit`, whose arms and maps change, and for learned maps.

    def one_run(self) -> "OneRun":
        """This policy on arrays. Ask again once its state has been restored or inherited."""
        return OneRun(self)

    def inherit(self, old: Self, change: Change) -> None:
        """Take over what `old` has learned. This policy is fresh, and has other arms or maps.

        Counters and buffers are carried over, and re-indexed along any axis that has an entry
        for each arm or map. Override this for state of other forms, or to start a new entry
        elsewhere than at its first value.
        """
        inherit_state(self, old, change)

    def train_newcomers(self, trainees: Self, rounds: Iterable[Round]) -> None:
        """Teach past rounds to `trainees`, a fresh policy on maps that are about to be added."""

    def renew_maps(self, trainees: Self, rounds: Iterable[Round]) -> None:
        """The maps of `trainees`, a fresh policy, have been trained, and give other features now.

        `rounds` is the past with the new features. A policy that selects may learn from them
        again, but must not judge the maps by them: the maps have seen those rewards.
        """


def _checking_offers(method: Function) -> Function:
    @wraps(method)
    def checked(self: Policy, offer: Offer, *arguments: Any, **options: Any) -> Any:
        self.check_offer(offer)
        return method(self, offer, *arguments, **options)

    return cast(Function, checked)


def _all_finite(values: ndarray) -> object:
    return np.isfinite(values).all()


def _bad_arm(arms: int) -> str:
    return f"an arm is out of range: arms count from 0 to {arms - 1}"


class OneRun:
    """A policy of one run on NumPy arrays, which is how a `Bandit` plays it.

    This one wraps the policy's `answer` and `update`. A policy offers its own only to save the
    time that tensors take. `columns` is `[arms or 1, columns]`, and `available` is `[arms]`.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy, self.arms, width = policy, policy.problem.arms, policy.offer_width
        self.shapes = (1 if policy.problem.per_arm else self.arms, width), (1, width)

    @torch.no_grad()
    def answer(self, columns: ndarray, available: ndarray | None) -> HostAnswer:
        answer = self.policy.answer(self.offer(columns, available))
        parts = [part for part in (answer.scores, answer.lows, answer.highs) if part is not None]
        return HostAnswer(
            answer.probabilities[0].cpu().numpy().copy(),
            torch.cat(parts).cpu().numpy() if parts else None,
            answer.certified,
            None if answer.maps is None else answer.maps[0],
        )

    @torch.no_grad()
    def update(self, columns: ndarray, available: ndarray | None, arm: int, reward: float) -> None:
        """Ctrl-C waits until it is done, so `policy.rounds` counts whole updates."""
        with uninterrupted():
            self.policy.update(*self.round(columns, available, arm, reward))

    def update_block(self, columns: ndarray, arms: ndarray, rewards: ndarray) -> None:
        """`update` for each row in turn, with all arms available. A bad row changes nothing."""
        rows = list(zip(columns, arms.tolist(), rewards.tolist(), strict=True))
        for row, arm, reward in rows:
            self.check(row, None, arm, reward)
        for row, arm, reward in rows:
            self.update(row, None, arm, reward)

    def scores(self, columns: ndarray) -> ndarray | None:
        """Those of `answer`, `[rows, arms or 1, columns]` -> `[rows, arms]`."""
        found = [self.answer(row, None).estimates for row in columns]
        scores = [estimates[0] for estimates in found if estimates is not None]
        return (
            np.reshape(scores, (-1, self.policy.problem.arms))
            if len(scores) == len(found)
            else None
        )

    def compare(self, columns: ndarray, records: Records) -> Compare:
        """`answer` for items that have no arms of their own. `columns` has a row for each.

        The items stand in for the first arms, so there must be no more of them than arms.
        """
        items, spare = len(columns), self.policy.problem.arms - len(columns)
        if spare < 0:
            raise ValueError(f"a slate of this size needs shortlist={items} or more")
        padded = np.pad(columns, ((0, spare), (0, 0)), "edge")

        def among(available: ndarray) -> HostAnswer:
            found = self.answer(padded, np.pad(available, (0, spare)))
            estimates = None if found.estimates is None else found.estimates[:, :items]
            return replace(found, probabilities=found.probabilities[:items], estimates=estimates)

        return among

    def offer(self, columns: ndarray, available: ndarray | None) -> Offer:
        index = self.policy.layout_index
        mask = None if available is None else torch.from_numpy(available[None]).to(index.device)
        return Offer(torch.from_numpy(columns[None]).to(index.device), index, mask)

    def round(self, columns: ndarray, available: ndarray | None, arm: int, reward: float) -> Round:
        offer, dtype = self.offer(columns, available), self.policy.reward_dtype
        played = offer.index.new_full((1,), arm)
        return offer, played, played.new_full((1,), reward, dtype=dtype)

    def check(
        self, columns: ndarray, available: ndarray | None = None, arm: int = 0, reward: float = 0.0
    ) -> None:
        """The checks of `Policy.update`, for a subclass whose kernels do not go through that."""
        if columns.shape not in self.shapes:
            raise ValueError(f"the columns have shape {[*columns.shape]}, not {[*self.shapes[0]]}")
        if available is not None and available.shape != (self.arms,):
            raise ValueError(f"`available` must be booleans of shape [{self.arms}]")
        if not 0 <= arm < self.arms:
            raise ValueError(_bad_arm(self.arms))
        if not math.isfinite(reward):
            raise ValueError(BAD_REWARD)


class RunningUnits(Stateful):
    """Centres and scales each run's rewards by the mean and deviation of those seen so far."""

    precise = ("count", "mean", "squares")
    count: Tensor
    mean: Tensor
    squares: Tensor

    def __init__(self, runs: int) -> None:
        super().__init__()
        for name, shape in zip(self.precise, ((), (runs,), (runs,)), strict=True):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64, device="cpu"))

    @property
    def unit(self) -> Tensor:
        """One standard unit, in the rewards' own, `[runs]`; 1 until they differ."""
        unit = (self.squares / self.count.clamp_min(1)).sqrt() / SPREAD
        return unit.where(unit > 0, 1)

    def standardise(self, reward: Tensor) -> Tensor:
        """Count `reward`, `[runs]`, in, and return it in standard units."""
        surprise = reward - self.mean
        self.mean.addcdiv_(surprise, self.count.add_(1))
        self.squares.addcmul_(surprise, reward - self.mean)
        return self.convert(reward)

    def convert(self, reward: Tensor) -> Tensor:
        """`reward`, `[runs]`, in standard units."""
        return ((reward - self.mean) / self.unit).to(reward.dtype)

    def revert(self, values: Tensor) -> Tensor:
        """Standardised values, `[..., runs, arms]`, in the rewards' own units."""
        return self.mean[:, None] + self.unit[:, None] * values


class Uniform(Policy):
    """Plays every available arm equally often, and learns nothing."""

    def distribution(self, offer: Offer) -> Tensor:
        return self.uniform(offer)

    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        pass


def mark_best(scores: Tensor, available: Tensor | None) -> Tensor:
    """Overwrite `scores`, `[runs, ..., arms]`, with 1 at the best available arms, else 0."""
    if available is not None:
        hidden = ~available.view(len(available), *[1] * (scores.ndim - 2), -1)
        scores.masked_fill_(hidden, -torch.inf)
    return scores.ge_(scores.amax(-1, keepdim=True))


def share_best(scores: Tensor, offer: Offer) -> Tensor:
    """Overwrite `scores`, `[runs, ..., arms]`, with equal shares of the best available arms."""
    best = mark_best(scores, offer.available)
    return best.div_(best.sum(-1, keepdim=True))


def draw(probabilities: Tensor, random: Randomness) -> Tensor:
    """One index from each row, `[runs, choices]` -> `[runs]`; never one of probability 0."""
    runs = probabilities.shape[0]
    uniform = random.uniform((runs, 1), probabilities)
    if kernels.applies(probabilities):
        chosen = np.empty(runs, np.int64)
        if not kernels.drawing.draw(kernels.array(probabilities), uniform.numpy(), chosen):
            raise ValueError(NO_CHANCE)
        return torch.from_numpy(chosen)
    cumulative = probabilities.cumsum(-1)
    level = (1 - uniform) * cumulative[:, -1:]
    require_values(level, lambda values: (values > 0).all(), NO_CHANCE)
    reached = torch.searchsorted(cumulative, level).squeeze(-1)
    return reached.clamp_max_(probabilities.shape[-1] - 1)  # a NaN's error may be deferred

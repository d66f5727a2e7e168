"""The interface of every policy, and the one place where an arm is drawn."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchbandits import kernels
from torchbandits.policies.units import RunningUnits
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.reindexing import Change, inherit_state
from torchbandits.state import Stateful

Round = tuple[Offer, Tensor, Tensor]  # an offer, the arms played and their rewards

NO_CHANCE = "no arm has a probability above 0: none is available, or a score is NaN"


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


class HostAnswer(NamedTuple):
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

    `Bandit` plays one run, through the three methods that end in `_arrays`. They stand for
    `answer` and `update`, and a policy need override them only to save the time that tensors take.
    """

    counters: ClassVar[tuple[str, ...]] = ("rounds",)
    # Counters and buffers that a choice changes. Workers that share a store put them back after it.
    moved_by_choice: ClassVar[tuple[str, ...]] = ()
    layout_index: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem
        self.rounds = 0  # rewards learned so far
        unknown_units = problem.reward == "real" and problem.noise is None
        self.units = RunningUnits(problem.runs) if unknown_units else None
        self.register_buffer("layout_index", problem.layout.index, persistent=False)

    @abstractmethod
    def distribution(self, offer: Offer) -> Tensor:
        """The probability of each arm, `[runs, arms]`; 0 for an arm that is not available."""

    def answer(self, offer: Offer) -> Answer:
        """`distribution`, with the estimates behind it."""
        return Answer(self.distribution(offer))

    def preferences(self, offer: Offer) -> Tensor | None:
        """The scores by which the next choice will rank arms, `[runs, scores, arms]`, if any.

        A search of continuous actions climbs them. So `offer` may have any number of arms, and
        no state changes.
        """
        return None

    def update(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        """Learn that `arm` paid `reward`, both `[runs]`. Any policy may have chosen the arm."""
        self.rounds += 1
        if self.units is not None:
            reward = self.units.standardise(reward).to(offer.columns.dtype)
        self.learn(offer, arm, reward)

    @abstractmethod
    def learn(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        """The work of `update`, once `rounds` counts this reward."""

    @torch.no_grad()
    def answer_arrays(self, columns: ndarray, available: ndarray | None) -> HostAnswer:
        """`columns` is `[arms or 1, columns]`, and `available` is `[arms]`."""
        answer = self.answer(self.offer_of(columns, available))
        parts = [part for part in (answer.scores, answer.lows, answer.highs) if part is not None]
        return HostAnswer(
            answer.probabilities[0].cpu().numpy().copy(),
            torch.cat(parts).cpu().numpy() if parts else None,
            answer.certified,
            None if answer.maps is None else answer.maps[0],
        )

    @torch.no_grad()
    def update_arrays(
        self, columns: ndarray, available: ndarray | None, arm: int, reward: float
    ) -> None:
        self.update(*self.round_of(columns, available, arm, reward))

    def update_block_arrays(self, columns: ndarray, arms: ndarray, rewards: ndarray) -> None:
        """`update_arrays` for each row in turn, with all arms available."""
        for row, arm, reward in zip(columns, arms.tolist(), rewards.tolist(), strict=True):
            self.update_arrays(row, None, arm, reward)

    def compare(self, columns: ndarray, records: Records) -> Compare:
        """`answer_arrays` for items that have no arms of their own. `columns` has a row for each.

        The items stand in for the first arms, so there must be no more of them than arms.
        """
        items, spare = len(columns), self.problem.arms - len(columns)
        if spare < 0:
            raise ValueError(f"a slate of this size needs shortlist={items} or more")
        padded = np.pad(columns, ((0, spare), (0, 0)), "edge")

        def among(available: ndarray) -> HostAnswer:
            chances, estimates, *rest = self.answer_arrays(padded, np.pad(available, (0, spare)))
            estimates = None if estimates is None else estimates[:, :items]
            return HostAnswer(chances[:items], estimates, *rest)  # type: ignore[arg-type]

        return among

    def offer_of(self, columns: ndarray, available: ndarray | None) -> Offer:
        index = self.layout_index
        mask = None if available is None else torch.from_numpy(available[None]).to(index.device)
        return Offer(torch.from_numpy(columns[None]).to(index.device), index, mask)

    def round_of(
        self, columns: ndarray, available: ndarray | None, arm: int, reward: float
    ) -> Round:
        offer = self.offer_of(columns, available)
        dtype = self.problem.dtype if self.units is None else torch.float64
        return (
            offer,
            offer.index.new_full((1,), arm),
            offer.index.new_full((1,), reward, dtype=dtype),
        )

    @property
    def candidates(self) -> tuple[str, ...]:
        """What `weights` weighs: the feature maps, and after them any of the policy's own."""
        return self.problem.layout.names

    def weights(self) -> Tensor | None:
        """q_t, `[runs, candidates]`, if this policy selects among the feature maps."""
        return None

    def reliance(self) -> Tensor:
        """`weights`, or for a policy that does not select, the fixed share of each map."""
        if (weights := self.weights()) is not None:
            return weights
        shape = self.problem.runs, self.problem.layout.models
        return torch.full(shape, 1 / shape[1], dtype=torch.float64, device="cpu")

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

    def in_reward_units(self, values: Tensor) -> Tensor:
        """Estimates, `[..., runs, arms]`, from the units in which `learn` is given rewards."""
        if self.units is not None:
            return self.units.restore(values)
        return values.clamp(0, 1) if self.problem.reward == "binary" else values

    def diagnostics(self) -> dict[str, Tensor]:
        """Figures worth a chart, each `[runs]`, by TensorBoard tag. Changes no state."""
        return {}

    def compile_rounds(self) -> None:
        """Run the rounds' tensor work through `torch.compile`."""
        raise ValueError("`compile_rounds` needs a policy of ridge or ECOLog agents")

    def uniform(self, offer: Offer) -> Tensor:
        """Equal shares of the available arms, `[runs, arms]`."""
        return share_best(offer.columns.new_zeros(self.problem.runs, self.problem.arms), offer)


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
    return torch.searchsorted(cumulative, (1 - uniform) * cumulative[:, -1:]).squeeze(-1)


def draw_one(probabilities: ndarray, uniform: float) -> int:
    """`draw` for a single row, given its uniform number."""
    if probabilities[likeliest := int(probabilities.argmax())] == 1:  # the usual case of UCB
        return likeliest
    cumulative = np.add.accumulate(probabilities, dtype=np.float64)
    return int(cumulative.searchsorted((1 - uniform) * cumulative[-1]))

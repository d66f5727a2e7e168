"""Telling from the ages at which rewards come whether one outcome is heard sooner than the other.

The two outcomes are a *miss*, which is a reward of 0, and a *hit*, which is any other. An age is
counted in decisions, so that every worker of a store finds the same.
"""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Patience:
    """How much evidence each conclusion takes."""

    deviations: float = 4.0  # between the mean ages; high, since it is tested at every reward
    usual_deviations: float = 3.0  # above the mean age, by which nearly all rewards have come
    half_life: int = 4_096  # rewards, of the ages
    unlikely: float = 1e-4  # the chance below which a run of one outcome is no luck
    fewest_jumps: int = 4  # rewards of such a run that overtook the decision before theirs
    hits_to_infer: int = 16  # with no miss among them, before silence counts as one
    hits_to_judge: int = 32  # after the first miss, before the inferred misses are judged
    fewer_misses: float = 8.0  # times fewer than were inferred for each hit, which refutes them
    relearned: int = 4_096  # rewards that are kept to be learned again in that case


@dataclass
class Ages:
    """Those of one outcome. `total` counts its rewards, and the other sums fade."""

    total: int = 0
    count: float = 0.0
    sum: float = 0.0
    squares: float = 0.0
    longest: int = 0

    @property
    def mean(self) -> float:
        return self.sum / self.count

    @property
    def scatter(self) -> float:
        """Σ(age − mean)²"""
        return max(self.squares - self.sum * self.mean, 0.0)


@dataclass
class Timing:
    """`ages` has the misses' and then the hits'. `known` counts both in what was learned before.

    `run` counts the latest rewards while they are all hits, or all misses. `jumps` counts those of
    them that came before the reward of the decision just before theirs.
    """

    patience: Patience
    ages: tuple[Ages, Ages] = field(default_factory=lambda: (Ages(), Ages()))
    known: tuple[int, int] = (0, 0)
    run_is_hits: bool = False
    run: int = 0
    jumps: int = 0
    first_heard: int | None = None  # the number of decisions at the first reward

    def note(self, is_hit: bool, age: int, jumped: bool, decisions: int) -> None:
        if is_hit is not self.run_is_hits:
            self.run_is_hits, self.run, self.jumps = is_hit, 0, 0
        if self.first_heard is None:
            self.first_heard = decisions
        self.run += 1
        self.jumps += jumped
        ages = self.ages[is_hit]
        ages.total += 1
        ages.count += 1
        ages.sum += age
        ages.squares += age * age
        if age > ages.longest:
            ages.longest = age
        if (self.ages[0].total + self.ages[1].total) % self.patience.half_life == 0:
            for each in self.ages:
                if each.count > 1:
                    each.count, each.sum, each.squares = (
                        each.count / 2,
                        each.sum / 2,
                        each.squares / 2,
                    )

    def comes_sooner(self, is_hit: bool) -> bool:
        """Welch's test of the mean ages. A few ages borrow the variance of all."""
        ours, theirs = self.ages[is_hit], self.ages[not is_hit]
        if not (ours.total and theirs.total) or (lead := theirs.mean - ours.mean) < 1:
            return False
        pooled = (ours.scatter + theirs.scatter) / (ours.count + theirs.count)
        variance = sum((each.scatter + pooled) / each.count**2 for each in (ours, theirs))
        return lead > self.patience.deviations * math.sqrt(variance)

    def is_one_sided(self, is_hit: bool) -> bool:
        """Whether the present run is of this outcome, too long for luck, and skips decisions.

        A bandit that is always right also has a long run of hits, but few of them jump.
        """
        patience = self.patience
        if is_hit is not self.run_is_hits or self.jumps < patience.fewest_jumps:
            return False
        if is_hit and 3 * self.jumps < self.run:
            return False
        alike = self.known[is_hit] + self.ages[is_hit].total - self.run
        others = self.known[not is_hit] + self.ages[not is_hit].total
        return (alike / (alike + others + 1)) ** self.run < patience.unlikely

    def usual_age(self, is_hit: bool) -> float:
        """By which nearly all of an outcome's rewards have come; infinite if none has."""
        ages = self.ages[is_hit]
        if not ages.total:
            return math.inf
        spread = self.patience.usual_deviations * math.sqrt(ages.scatter / ages.count)
        return min(ages.mean + spread, ages.longest)

    def hits_come_first(self, decisions: int) -> bool:
        """Whether enough of them have come, sooner than the misses or without any.

        One upload shows nothing of the delays, so decisions must have been made since the first.
        """
        return (
            self.ages[1].total >= self.patience.hits_to_infer
            and (self.comes_sooner(True) or self.is_one_sided(True))
            and decisions - (self.first_heard or 0) > self.usual_age(True) / 2
        )

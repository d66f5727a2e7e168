"""How soon hits and misses are heard, and what can be concluded from that.

A *miss* is a reward of 0, and a *hit* is any other. A reward's *age* is counted in decisions, so
that every worker of a store finds the same.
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
    fewest_grades: int = 3  # misses, from which on the rewards may be grades for a sample
    long_silence: int = 256  # decisions, after which fewer hits will do
    hits_to_judge: int = 32  # after the first miss, before the inferred misses are judged
    fewer_misses: float = 8.0  # times fewer than were inferred for each hit, which refutes them
    relearned: int = 4_096  # rewards that are kept to be learned again in that case


@dataclass(slots=True)
class Ages:
    """Those of one outcome. `total` counts its rewards, and the other sums fade."""

    total: int = 0
    count: float = 0.0
    sum: float = 0.0
    squares: float = 0.0
    longest: int = 0

    def add(self, age: int, half_life: int) -> None:
        self.total += 1
        self.count += 1
        if age:
            self.sum += age
            self.squares += age * age
            self.longest = max(self.longest, age)
        if self.total % half_life == 0:
            self.fade()

    def fade(self) -> None:
        if self.count > 1:
            self.count, self.sum, self.squares = self.count / 2, self.sum / 2, self.squares / 2

    @property
    def mean(self) -> float:
        return self.sum / self.count

    @property
    def scatter(self) -> float:
        """Σ(age − mean)²"""
        return max(self.squares - self.sum * self.mean, 0.0)

    def usual(self, deviations: float) -> float:
        """The age by which nearly all have come; infinite if none has."""
        if not self.total:
            return math.inf
        return min(self.mean + deviations * math.sqrt(self.scatter / self.count), self.longest)


@dataclass(slots=True)
class Timing:
    """`ages` has the misses' and then the hits'. `known` counts both in what was learned before.

    `run` counts the latest rewards while they are all hits, or all misses. `jumps` counts those of
    them that came before the reward of the decision just before theirs. An *upload* is the hits of
    such a run between two decisions, and `uploads` has the ages of their youngest.
    """

    patience: Patience
    ages: tuple[Ages, Ages] = field(default_factory=lambda: (Ages(), Ages()))
    uploads: Ages = field(default_factory=Ages)
    youngest: int | None = None  # of the present upload
    known: tuple[int, int] = (0, 0)
    run_is_hits: bool = False
    run: int = 0
    jumps: int = 0
    run_began: int = 0  # the number of decisions at its first reward, and at its latest
    last_heard: int = 0
    turned_at: int = 0  # the number of decisions at the reward before the run
    longest_hits: int = 0  # of the runs that a miss has ended

    def note(self, is_hit: bool, age: int, jumped: bool, decisions: int) -> None:
        if is_hit is not self.run_is_hits:
            if not is_hit and self.run > self.longest_hits:
                self.longest_hits = self.run
            self.run_is_hits, self.run, self.jumps = is_hit, 0, 0
            self.turned_at, self.run_began = self.last_heard, decisions
        self.run += 1
        self.jumps += jumped
        self.last_heard = decisions
        if is_hit and self.jumps and (self.youngest is None or age < self.youngest):
            self.youngest = age
        (ages := self.ages[is_hit]).add(age, self.patience.half_life)
        if ages.total % self.patience.half_life == 0:  # so that both cover the same time
            self.ages[not is_hit].fade()

    def comes_sooner(self, is_hit: bool) -> bool:
        """Welch's test of the mean ages. A few ages borrow the variance of all."""
        ours, theirs = self.ages[is_hit], self.ages[not is_hit]
        if not (ours.total and theirs.total) or (lead := theirs.mean - ours.mean) < 1:
            return False
        pooled = (ours.scatter + theirs.scatter) / (ours.count + theirs.count)
        variance = sum((each.scatter + pooled) / each.count**2 for each in (ours, theirs))
        return lead > self.patience.deviations * math.sqrt(variance)

    def is_one_sided(self, is_hit: bool, fewest_jumps: int | None = None) -> bool:
        """Whether the present run is of this outcome, too long for luck, and skips decisions.

        A bandit that is always right also has a long run of hits, but few of them jump.
        """
        patience = self.patience
        if is_hit is not self.run_is_hits or self.jumps < (fewest_jumps or patience.fewest_jumps):
            return False
        if is_hit and 3 * self.jumps < self.run:
            return False
        known = self.known if all(self.known) else (0, 0)  # a log of clicks says nothing of luck
        alike = known[is_hit] + self.ages[is_hit].total - self.run
        others = known[not is_hit] + self.ages[not is_hit].total
        return (alike / (alike + others + 1)) ** self.run < patience.unlikely

    def usual_age(self, is_hit: bool) -> float:
        return self.ages[is_hit].usual(self.patience.usual_deviations)

    def hears_only_hits(self, decisions: int, rewards: int, is_certain: bool) -> bool:
        """A long silence counts too, as a policy that learns no miss may stay on a dead arm."""
        patience, silence, age = self.patience, decisions - self.last_heard, self.usual_age(True)
        silent = decisions - rewards - age  # but for those that may be on their way
        if silent < max(self.run, patience.hits_to_infer) / 2:
            return False
        if not is_certain and (self.run <= 2 * self.longest_hits or self._are_grades()):
            return False
        if is_certain or self.run >= patience.hits_to_infer:
            jumps = 1 if is_certain else None
            # One upload shows nothing of the delays.
            return self.is_one_sided(True, jumps) and decisions - self.run_began > age / 2
        is_long = silence > patience.long_silence + 4 * self.ages[1].longest
        return is_long and not self.ages[0].total and self.is_one_sided(True, fewest_jumps=2)

    def _are_grades(self) -> bool:
        """Whether as many decisions get a reward in the run of hits as before it.

        Misses that are no longer reported would lower that share, and a bandit that has learned
        to be right does not. This is the z-test of two proportions.
        """
        if self.ages[0].total < self.patience.fewest_grades:
            return False
        before, since = max(self.turned_at, 1), max(self.last_heard - self.turned_at, 1)
        rewards = self.ages[0].total + self.ages[1].total
        share = min(rewards / (before + since), 1)
        deviation = math.sqrt(share * (1 - share) * (1 / before + 1 / since))
        fall = (rewards - self.run) / before - self.run / since
        return fall <= self.patience.deviations * deviation

    def end_upload(self) -> None:
        if self.youngest is not None:
            self.uploads.add(self.youngest, self.patience.half_life)
            self.youngest = None

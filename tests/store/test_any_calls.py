"""Every public call, mixed at random with saves, loads, failing maps and interrupts."""

import copy
import random
from contextlib import suppress

import pytest
from torch import nn

from tests.bandit.test_operating import interrupted
from tests.store.workers import ARMS, CONTEXTS, assert_same_state
from torchbandits import Bandit

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Failing(nn.Module):
    fails = False

    def forward(self, x):
        if Failing.fails:
            raise RuntimeError("out of memory")
        return x


class Calls:
    """Makes calls through any of `workers`, and keeps its own count of the rewards."""

    def __init__(self, seed, address, folder):
        self.chance, self.address, self.file = random.Random(seed), address, folder / "saved"
        self.maps = {"plain": Failing()}
        self.workers = [self.open() for _ in range(2 if address else 1)]
        self.waiting, self.rewarded, self.logged = [], [], 0

    def open(self):
        spares = {"spare_features": {"tanh": nn.Tanh()}} if self.address else {}
        bandit = Bandit(ARMS, dict(self.maps), store=self.address, sample=CONTEXTS[:8], **spares)
        if self.address:  # the way in that only PostgreSQL takes by itself
            bandit._keeper.journal.takes_arrivals = True
        return bandit

    def contexts(self, most=4):
        return [self.chance.choice(CONTEXTS) for _ in range(self.chance.randint(1, most))]

    def choose(self, bandit):
        self.waiting.append(bandit.choose(self.contexts()[0], ARMS).id)

    def choose_batch(self, bandit):
        contexts = self.contexts(12)
        self.waiting += [each.id for each in bandit.choose_batch(contexts, [ARMS] * len(contexts))]

    def choose_slate(self, bandit):
        self.waiting += [each.id for each in bandit.choose_slate(self.contexts()[0], 2, ARMS)]

    def learn(self, bandit):
        if self.waiting:
            self.send(bandit, [self.waiting[-1]], lambda ids, rewards: bandit.learn(*ids, *rewards))

    def learn_batch(self, bandit):
        ids = self.chance.sample(self.waiting, min(len(self.waiting), 5))
        self.send(bandit, ids, bandit.learn_batch)

    def send(self, bandit, ids, call):
        """After a failure it sends them again, as a caller who cannot know would."""
        rewards = [self.chance.random() < 0.4 for _ in ids]
        self.waiting = [id for id in self.waiting if id not in ids]
        self.rewarded += ids
        self.again = lambda: bandit.learn_batch(ids, rewards, unknown="skip")
        call(ids, rewards)

    def warm_start(self, bandit):
        rows = [(x, "a", self.chance.random() < 0.4) for x in self.contexts()]
        bandit.warm_start(rows)
        self.logged += len(rows)

    def change_arms(self, bandit):
        if "d" in bandit.arms:
            bandit.update_arms(remove=["d"]) if self.chance.random() < 0.5 else bandit.remove_arm(
                "d"
            )
        else:
            bandit.add_arm("d")

    def change_maps(self, bandit):
        if "tanh" in bandit.weights():
            bandit.remove_map("tanh")
        else:
            bandit.add_map("tanh", nn.Tanh())

    def read(self, bandit):
        bandit.predict(self.contexts())
        bandit.probabilities(self.contexts())
        bandit.expire()

    def prune(self, bandit):
        bandit.prune(self.chance.choice([0, 100]), ids=self.rewarded[-2:])

    def reopen(self, bandit):
        bandit.close()
        self.workers[self.workers.index(bandit)] = (
            self.open() if self.address else self.reloaded(bandit)
        )

    def reloaded(self, bandit):
        bandit.save(self.file)
        return Bandit.load(
            self.file, self.maps | ({"tanh": nn.Tanh()} if "tanh" in bandit.weights() else {})
        )

    def step(self):
        calls = [
            self.choose,
            self.choose_batch,
            self.choose_slate,
            self.learn,
            self.learn_batch,
        ] * 2
        calls += [self.change_arms, self.change_maps, self.read, self.prune]
        bandit, trouble = self.chance.choice(self.workers), self.chance.random()
        self.again = lambda: None
        if trouble < 0.2:
            call = self.chance.choice(calls)
            interrupted(lambda: call(bandit), int(2 ** self.chance.uniform(0, 8)))
        elif trouble < 0.3:
            Failing.fails = True
            with suppress(ValueError):
                self.chance.choice([*calls, self.warm_start])(bandit)
            Failing.fails = False
        else:
            self.chance.choice([*calls, self.warm_start, self.reopen])(bandit)
        self.again()

    def check(self):
        first = self.workers[0]
        assert_same_state(*self.workers, self.reloaded(first))
        status = first.status()
        assert (status["rewards"], status["inferred"]) == (len(self.rewarded), 0)
        assert first.policy.rounds + status["held"] == len(self.rewarded) + self.logged
        assert status["pending"] == status["decisions"] - status["rewards"] >= len(self.waiting)


def run(calls, steps):
    for _ in range(steps):
        calls.step()
        calls.check()
    assert_same_state(calls.workers[0], copy.deepcopy(calls.workers[-1]))
    for bandit in calls.workers:
        bandit.close()


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]


@pytest.mark.parametrize("seed", SEEDS)
def test_in_memory(seed, tmp_path):
    run(Calls(seed, None, tmp_path), 80)


@pytest.mark.parametrize("seed", SEEDS)
def test_over_two_workers(seed, address, tmp_path):
    run(Calls(seed, address, tmp_path), 80)

"""Whether the default keeps trying arms, follows a change, has true bounds and uses advice."""

import argparse
from collections.abc import Callable
from functools import partial

import default_problems
import numpy as np
import real_data
import timing
import torch
from bench_traffic import one_by_one
from regret import MakePolicy, cell, regrets
from torch import Tensor
from traffic_problems import Traffic, season

from torchbandits import Bandit
from torchbandits.policies import SingleAgent
from torchbandits.policies.base import draw
from torchbandits.policies.selection import Stacking
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.randomness import Randomness

PAIRS = {  # the chances of two arms, and what they pay. The second is the better
    "clicks of 0.3 and 0.5": ((0.3, 0.5), (1, 1)),
    "clicks of 0.5 and 0.7": ((0.5, 0.7), (1, 1)),
    "clicks of 0.7 and 0.9": ((0.7, 0.9), (1, 1)),
    "prices of 10 and 30": ((0.5, 0.3), (10, 30)),
}
STUCK_AFTER, STUCK_WINDOW = (400, 5_000), 200
SWAP_AT, SWAP_WINDOW = 5_000, 100
SETTLED, BOUNDS_EVERY, BOUNDS_RUNS = 1_000, 10, 3


def two_arms(make: MakePolicy, chances: Tensor, prices: tuple, runs: int, seed: int) -> Tensor:
    """The arms played with no context, `[rounds, runs]`. `chances` is `[rounds, 2]`."""
    layout, random = Layout.side_by_side(["mean"], [1]), Randomness(seed, "two arms")
    reward = "binary" if prices == (1, 1) else "real"
    policy = make(Problem(runs, 2, layout, True, reward, seed=seed))
    offer, pays, played = Offer(torch.ones(1, 1, 1), layout.index), torch.tensor(prices), []
    for chance in chances:
        played.append(arm := draw(policy.distribution(offer), random))
        sold = random.uniform((runs,), chance) < chance[arm]
        policy.update(offer, arm, (sold * pays[arm]).float())
    return torch.stack(played)


def lock_in(arguments: argparse.Namespace) -> str:
    """A run is stuck if the better arm has under a tenth of its last 200 rounds."""
    policies = {"`stacking`": Stacking, "`ucb`": SingleAgent}
    rows = []
    for name, (chances, prices) in PAIRS.items():
        rows.append([name])
        schedule = torch.tensor(chances).expand(STUCK_AFTER[-1], 2)
        for make in policies.values():
            played = two_arms(make, schedule, prices, 200, arguments.seed).float()
            stuck = (played[end - STUCK_WINDOW : end].mean(0) < 0.1 for end in STUCK_AFTER)
            rows[-1].append(", ".join(f"{runs.float().mean():.1%}" for runs in stuck))
    return timing.markdown_table(["Stuck at 400, and at 5,000", *policies], rows)


def swap(arguments: argparse.Namespace) -> str:
    """The rounds after the swap until the new best arm has most of the last 100 plays."""
    schedule = torch.tensor([[0.6, 0.3]] * SWAP_AT + [[0.3, 0.6]] * 1_500)
    after = two_arms(Stacking, schedule, (1, 1), 50, arguments.seed)[SWAP_AT:].float()
    leads = after.unfold(0, SWAP_WINDOW, 1).mean(-1) > 0.5
    waits = (leads.cumsum(0) == 0).sum(0) + SWAP_WINDOW
    row = [f"{waits.median()}", f"{waits.max()}", f"{after.mean(0).min():.0%}"]
    header = ["Median wait", "Longest wait", "Least share of the 1,500 rounds after the swap"]
    return timing.markdown_table(header, [row])


def coverage(arguments: argparse.Namespace) -> str:
    """Of all arms' bounds, after the first thousand decisions."""

    def bounds_in(traffic: Traffic, seed: int) -> tuple[float, float]:
        bandit, bounds = Bandit(range(traffic.means.shape[1]), reward=traffic.reward, seed=seed), []

        def choose(step: int, _: np.ndarray) -> tuple:
            decision = bandit.choose(traffic.contexts[step])
            if step >= SETTLED and step % BOUNDS_EVERY == 0:
                bounds.append(list(decision.bounds.values()))
            return decision.arm, decision.id

        one_by_one(traffic, choose, bandit.learn)
        (low, high), means = np.moveaxis(bounds, -1, 0), traffic.means[SETTLED::BOUNDS_EVERY]
        return np.mean((low <= means) & (means <= high)), np.median(high - low)

    def at_once(draw: Callable, reward: str, random: np.random.Generator) -> Traffic:
        x, means, rewards = draw(random)
        return Traffic(x, means, rewards, np.zeros(len(x), int), reward=reward)

    cases = {
        "N1": partial(at_once, default_problems.ab_test, "binary"),
        "N2": partial(at_once, default_problems.rare_clicks, "binary"),
        "N3": partial(at_once, default_problems.linear_rewards, "real"),
        "N4": partial(at_once, default_problems.offset_rewards, "real"),
        "season": season,
    }
    rows, seeds = [], range(arguments.seed, arguments.seed + BOUNDS_RUNS)
    for name, make in cases.items():
        found = [bounds_in(make(np.random.default_rng(seed)), seed) for seed in seeds]
        held, width = np.mean(found, 0)
        rows.append([name, f"{held:.1%}", f"{width:.2g}"])
    return timing.markdown_table(["Problem", "Hold the true mean", "Median width"], rows)


def knowledge(arguments: argparse.Namespace) -> str:
    """What a user can tell the policy: that one arm is right, and what the arms mean."""
    make = partial(real_data.available(arguments.data)["BANKING77"], features={"auto": "kernels"})
    rows = []
    for told in "exclusive", "describe_arms":
        environment = make(runs=arguments.runs, seed=arguments.seed, **{told: True})
        rows.append([f"`{told}`", cell(regrets(Stacking, environment, arguments.device))])
    nearest = environment.facts()["nearest_description_mistakes"]
    rows.append(["nearest description, no learning", f"{nearest:,.0f}"])
    return timing.markdown_table(["Told on BANKING77", "Mistakes"], rows)


def main() -> None:
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--runs", type=int, default=9, help="on BANKING77")
    tables = [lock_in, swap, coverage]
    tables += [knowledge] if options.parse_known_args()[0].data else []
    timing.print_tables(options, {table.__name__: table for table in tables})


if __name__ == "__main__":
    main()

"""Batched rounds beside NumPy, the torch path, a GPU and the machine's limits."""

import argparse
from functools import partial

import numpy as np
import timing
import torch
from regret import MakeEnvironment, MakePolicy, regrets, simulation

from torchbandits.environments import Digits, Legendre, Logistic
from torchbandits.evaluation import Simulation
from torchbandits.kernels import use_kernels
from torchbandits.policies import Policy, SingleAgent
from torchbandits.policies.logistic import ofu_ecolog
from torchbandits.policies.selection import ALEXP, Evidence
from torchbandits.problem import Problem

S1 = partial(Legendre, degree=10, terms=2)
L1 = partial(Logistic, dim=2, arms=20, norm=5)
L2 = partial(Logistic, dim=10, arms=100, norm=5)
LOOPED_RUNS = 10  # NumPy plays these, and its time is scaled to all runs
CASES = {
    "S1": (ALEXP, partial(S1, runs=100)),
    "S4": (ALEXP, partial(Legendre, degree=40, terms=3, runs=10)),
    "L1": (ofu_ecolog, partial(L1, runs=1000)),
    "L2": (ofu_ecolog, partial(L2, runs=1000)),
}
TITLES = {
    "S1": "`alexp`, S1, 100 runs",
    "S4": "`alexp`, S4, 10 runs",
    "L1": "`ofu_ecolog`, L1, 1,000 runs",
    "L2": "`ofu_ecolog`, L2, 1,000 runs",
}


def two_threads(arguments: argparse.Namespace) -> str:
    """By the wall clock, so it needs two idle cores."""
    rows = []
    for case in arguments.cases:
        (policy, make), found = CASES[case], []
        for threads in (1, 2):
            torch.set_num_threads(threads)
            work = partial(lambda p, m: regrets(p, m(), arguments.device), policy, make)
            found.append(timing.measure(work, arguments.repeats, clock="wall"))
        one, two = found
        times = map(timing.duration, (one.seconds, two.seconds))
        same = "yes" if one.result.equal(two.result) else "no"
        rows.append([TITLES[case], *times, f"{one.seconds / two.seconds:.2f}×", same])
    torch.set_num_threads(arguments.threads)
    return timing.markdown_table(["Work", "One thread", "Two", "Ratio", "Same regret"], rows)


def beside_cpu(arguments: argparse.Namespace) -> str:
    """A round on `--device`, against one of the CPU's kernels."""
    cases = {
        "`alexp`, S4, 100 runs": (ALEXP, partial(Legendre, degree=40, terms=3, runs=100), 5),
        "`evidence`, S1, 1,000 runs": (Evidence, partial(S1, runs=1000), 15),
        "`ofu_ecolog`, L2, 10,000 runs": (ofu_ecolog, partial(L2, runs=10_000), 50),
    }
    rows = []
    for name, (policy, make, rounds) in cases.items():
        contenders = (
            (policy, "cpu"),
            (policy, arguments.device),
            (compiled(policy), arguments.device),
        )
        host, *others = (
            round_seconds(simulation(each, make(), torch.device(device)), rounds, arguments)
            for each, device in contenders
        )
        rows.append([name, *map(timing.duration, (host, *others)), f"{host / min(others):.1f}×"])
    device = str(arguments.device)
    return timing.markdown_table(
        ["A round of", "CPU", device, f"{device}, compiled", "Ratio"], rows
    )


def compiled(policy: MakePolicy) -> MakePolicy:
    def make(problem: Problem) -> Policy:
        made = policy(problem)
        made.compile_rounds()
        return made

    return make


def beside_numpy(arguments: argparse.Namespace) -> str:
    import numpy_policies

    measure = partial(timing.measure, repeats=arguments.repeats, clock=arguments.clock)
    legendre, logistic = S1(runs=100), L1(runs=1000)
    features = legendre.columns[0][:, legendre.index].transpose(0, 1).double().numpy().copy()
    means, like = legendre.means.double().numpy(), ALEXP(legendre.problem)
    arms, truths = logistic.arms.double().numpy(), logistic.theta.double().numpy()
    limits = logistic.problem.norm_bound, logistic.problem.horizon
    runs = range(LOOPED_RUNS)
    alexp = measure(lambda: [numpy_policies.alexp(features, means[r], like, r) for r in runs])
    ecolog = measure(
        lambda: [numpy_policies.ofu_ecolog(arms[r], truths[r], *limits, r) for r in runs]
    )

    def row(name: str, policy: MakePolicy, make: MakeEnvironment, peer: timing.Timing) -> list[str]:
        def batched() -> torch.Tensor:
            return regrets(policy, make(), arguments.device)

        simulation(policy, make(), arguments.device).play(3)  # compiles the kernels
        added, ours = timing.peak_megabytes(batched, arguments.device), measure(batched, warmups=0)
        scaled = peer.seconds * len(ours.result) / LOOPED_RUNS
        times = map(timing.duration, (ours.seconds, scaled))
        both = f"{ours.result.mean():.1f}, {sum(peer.result) / LOOPED_RUNS:.1f}"
        return [name, *times, f"{scaled / ours.seconds:.1f}×", both, f"{added:.0f} MB"]

    plain, many = partial(ofu_ecolog, memory=0), partial(L1, runs=1000)
    rows = [
        row("`alexp`, S1, 100 runs", ALEXP, partial(S1, runs=100), alexp),
        row("`ofu_ecolog memory=0`, L1, 1,000 runs", plain, many, ecolog),
        row("`ofu_ecolog`, L1, 1,000 runs", ofu_ecolog, many, ecolog),
    ]
    header = ["Work", "Batched", "NumPy, looped", "Ratio", "Regret of each", "Memory added"]
    return timing.markdown_table(header, rows)


def round_seconds(playing: Simulation, rounds: int, arguments: argparse.Namespace) -> float:
    work = partial(playing.play, rounds)
    return timing.measure(work, arguments.repeats, clock=arguments.clock).seconds / rounds


def compiling(arguments: argparse.Namespace) -> str:
    cases = {
        f"`ofu_ecolog`, {name}, {runs:,} runs": (ofu_ecolog, partial(make, runs=runs))
        for name, make in {"L1": L1, "L2": L2}.items()
        for runs in (10, 1000)
    }
    cases["`evidence`, S1, 100 runs"] = Evidence, partial(S1, runs=100, horizon=10_000)
    cases["`ucb`, S1, 100 runs"] = SingleAgent, partial(S1, runs=100, horizon=10_000)
    rows = []
    for name, (policy, make) in cases.items():
        games = [
            simulation(each, make(), arguments.device)
            for each in (policy, policy, compiled(policy))
        ]
        seconds = [round_seconds(games[0], 200, arguments)]
        with use_kernels(False):
            seconds += [round_seconds(game, 200, arguments) for game in games[1:]]
        rows.append([name, *map(timing.duration, seconds)])
    return timing.markdown_table(["A round of", "Kernels", "Torch", "Torch, compiled"], rows)


def square_roots_per_second(arguments: argparse.Namespace) -> float:
    values = np.ones(8192, np.float32)
    seconds = timing.measure(
        lambda: [np.sqrt(values, out=values) for _ in range(2000)], clock=arguments.clock
    ).seconds
    return 2000 * values.size / seconds


def roofline(arguments: argparse.Namespace) -> str:
    """The least traffic, products and square roots of a round, against the machine's rates."""
    bandwidth = timing.read_gigabytes_per_second(arguments.device, clock=arguments.clock)
    flops = timing.matmul_gigaflops(torch.float32, arguments.device, clock=arguments.clock)
    roots = square_roots_per_second(arguments) / 1e9 if arguments.device.type == "cpu" else np.inf
    cases = {TITLES[case]: (*CASES[case], 10 if "S" in case else 200) for case in arguments.cases}
    cases["`evidence negligible=0`, digits"] = partial(Evidence, negligible=0), Digits, 150
    rows = []
    for name, (policy, make, rounds) in cases.items():
        playing = simulation(policy, make(), arguments.device)
        playing.play(4 * rounds)
        problem, agents = playing.policy.problem, playing.policy.agents
        factors = [block.estimator.belief.factor for block in agents.blocks]
        numbers = sum(factor.numel() for factor in factors)
        offer = playing.environment.offer().columns
        floors = {
            "bytes": (numbers + offer.numel()) * offer.element_size() / bandwidth,
            "products": 2 * numbers * (1 if problem.per_arm else problem.arms) / flops,
            "square roots": agents.shape[0] * agents.shape[1] * problem.arms / roots,
        }
        limit = max(floors, key=floors.__getitem__)
        floor, seconds = floors[limit] / 1e9, round_seconds(playing, rounds, arguments)
        times = map(timing.duration, (seconds, floor))
        rows.append([name, *times, limit, f"{floor / seconds:.0%}"])
    table = timing.markdown_table(["A round of", "Takes", "Limit", "Set by", "Share"], rows)
    return f"{bandwidth:.1f} GB/s, {flops:.0f} GFLOP/s, {roots:.1f} G roots/s\n\n{table}"


def main() -> None:
    tables = (two_threads, beside_numpy, beside_cpu, compiling, roofline)
    options = timing.parser(__doc__)
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    timing.print_tables(options, {table.__name__: table for table in tables})


if __name__ == "__main__":
    main()

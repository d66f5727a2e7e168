"""Batched rounds beside NumPy, what `compile` gains, and how near the machine's limits they run."""

import argparse
from collections.abc import Callable
from functools import partial

import timing
import torch
from regret import MakeEnvironment, MakePolicy, regrets, simulation

from torchbandits.environments import Digits, Legendre, Logistic
from torchbandits.policies import SingleAgent
from torchbandits.policies.logistic import ofu_ecolog
from torchbandits.policies.selection import ALEXP, Evidence

S1 = partial(Legendre, degree=10, terms=2)
S4 = partial(Legendre, degree=40, terms=3)
L1 = partial(Logistic, dim=2, arms=20, norm=5)
L2 = partial(Logistic, dim=10, arms=100, norm=5)
LOOPED_RUNS = 10  # NumPy plays these, and its time is scaled to all runs


def beside_numpy(arguments: argparse.Namespace) -> str:
    import numpy_policies

    legendre, logistic = S1(runs=100), L1(runs=1000)
    features = legendre.columns[0][:, legendre.index].transpose(0, 1).double().numpy().copy()
    means, like = legendre.means.double().numpy(), ALEXP(legendre.problem)
    arms, truths = logistic.arms.double().numpy(), logistic.theta.double().expand(1000, 2).numpy()
    bound, horizon = logistic.problem.norm_bound, logistic.problem.horizon

    def row(name: str, policy: MakePolicy, make: MakeEnvironment, loop: Callable) -> list[str]:
        def batched() -> torch.Tensor:
            return regrets(policy, make(), arguments.device)

        measure = partial(timing.measure, repeats=arguments.repeats, clock=arguments.clock)
        ours, peer = measure(batched), measure(lambda: list(map(loop, range(LOOPED_RUNS))))
        scaled = peer.seconds * len(ours.result) / LOOPED_RUNS
        return [
            name,
            timing.duration(ours.seconds),
            timing.duration(scaled),
            f"{scaled / ours.seconds:.1f}×",
            f"{ours.result.mean():.1f}, {sum(peer.result) / LOOPED_RUNS:.1f}",
            f"{timing.peak_megabytes(batched, arguments.device):.0f} MB",
        ]

    def compiled(problem):
        policy = ofu_ecolog(problem)
        policy.compile_rounds()
        return policy

    def alexp_run(run: int) -> float:
        return numpy_policies.alexp(features, means[run], like, run)

    def ecolog_run(run: int) -> float:
        return numpy_policies.ofu_ecolog(arms[run], truths[run], bound, horizon, run)

    rows = [
        row("`alexp`, S1, 100 runs", ALEXP, partial(S1, runs=100), alexp_run),
        row("`ofu_ecolog`, L1, 1,000 runs", ofu_ecolog, partial(L1, runs=1000), ecolog_run),
        row("the same, compiled", compiled, partial(L1, runs=1000), ecolog_run),
    ]
    header = ["Work", "Batched", "NumPy, looped", "Ratio", "Regret of each", "Memory added"]
    return timing.markdown_table(header, rows)


def round_seconds(
    policy: MakePolicy,
    make: MakeEnvironment,
    rounds: int,
    arguments: argparse.Namespace,
    compiled: bool = False,
) -> float:
    playing = simulation(policy, make(), arguments.device)
    if compiled:
        torch.compiler.reset()
        playing.policy.compile_rounds()
    work = partial(playing.play, rounds)
    return timing.measure(work, arguments.repeats, clock=arguments.clock).seconds / rounds


def compiling(arguments: argparse.Namespace) -> str:
    cases = {
        f"`ofu_ecolog`, {name}, {runs:,} runs": (ofu_ecolog, partial(make, runs=runs))
        for name, make in {"L1": L1, "L2": L2}.items()
        for runs in (10, 1000)
    }
    cases["`ucb`, S1, 100 runs"] = SingleAgent, partial(S1, runs=100, horizon=10_000)
    rows = []
    for name, case in cases.items():
        eager, fused = (round_seconds(*case, 200, arguments, flag) for flag in (False, True))
        rows.append([name, timing.duration(eager), timing.duration(fused), f"{eager / fused:.1f}×"])
    return timing.markdown_table(["A round of", "Eager", "Compiled", "Gain"], rows)


def roofline(arguments: argparse.Namespace) -> str:
    """The least traffic and arithmetic that a round needs, against the machine's rates."""
    bandwidth = timing.read_gigabytes_per_second(arguments.device, clock=arguments.clock)
    flops = timing.matmul_gigaflops(torch.float32, arguments.device, clock=arguments.clock)
    cases = {
        "`alexp`, S1, 100 runs": (ALEXP, partial(S1, runs=100), 10),
        "`alexp`, S4, 10 runs": (ALEXP, partial(S4, runs=10), 3),
        "`ofu_ecolog`, L2, 1,000 runs": (ofu_ecolog, partial(L2, runs=1000), 50),
        "`evidence negligible=0`, digits": (partial(Evidence, negligible=0), Digits, 50),
    }
    rows = []
    for name, (policy, make, rounds) in cases.items():
        problem, seconds = make().problem, round_seconds(policy, make, rounds, arguments)
        agents, width = problem.runs * problem.layout.models, problem.layout.width
        factors = agents * (problem.arms if problem.per_arm else 1) * width**2
        operations = 2 * agents * problem.arms * width * (width + 2)
        floor = max(4 * factors / bandwidth, operations / flops) / 1e9
        rows.append(
            [name, timing.duration(seconds), timing.duration(floor), f"{floor / seconds:.0%}"]
        )
    table = timing.markdown_table(["A round of", "Takes", "Limit", "Share of the limit"], rows)
    return f"{bandwidth:.1f} GB/s, {flops:.0f} GFLOP/s in float32\n\n{table}"


def main() -> None:
    tables = {table.__name__: table for table in (beside_numpy, compiling, roofline)}
    options = timing.parser(__doc__)
    options.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    arguments = timing.parse(options)
    for name in arguments.only:
        print(tables[name](arguments) + "\n", flush=True)


if __name__ == "__main__":
    main()

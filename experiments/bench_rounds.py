"""Batched rounds beside NumPy, what `compile` gains, and how near the machine's limits they run."""

import argparse
from functools import partial

import timing
import torch
from regret import MakeEnvironment, MakePolicy, regrets, simulation

from torchbandits.environments import Digits, Legendre, Logistic
from torchbandits.evaluation import Simulation
from torchbandits.policies import Policy, SingleAgent
from torchbandits.policies.logistic import ofu_ecolog
from torchbandits.policies.selection import ALEXP, Evidence
from torchbandits.problem import Problem

S1 = partial(Legendre, degree=10, terms=2)
S4 = partial(Legendre, degree=40, terms=3)
L1 = partial(Logistic, dim=2, arms=20, norm=5)
L2 = partial(Logistic, dim=10, arms=100, norm=5)
LOOPED_RUNS = 10  # NumPy plays these, and its time is scaled to all runs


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

        added, ours = timing.peak_megabytes(batched, arguments.device), measure(batched, warmups=0)
        scaled = peer.seconds * len(ours.result) / LOOPED_RUNS
        times = map(timing.duration, (ours.seconds, scaled))
        both = f"{ours.result.mean():.1f}, {sum(peer.result) / LOOPED_RUNS:.1f}"
        return [name, *times, f"{scaled / ours.seconds:.1f}×", both, f"{added:.0f} MB"]

    plain, many = partial(ofu_ecolog, memory=0), partial(L1, runs=1000)
    rows = [
        row("`alexp`, S1, 100 runs", ALEXP, partial(S1, runs=100), alexp),
        row("`ofu_ecolog memory=0`, L1, 1,000 runs", plain, many, ecolog),
        row("the same, compiled", compiled(plain), many, ecolog),
        row("`ofu_ecolog`, L1, 1,000 runs", ofu_ecolog, many, ecolog),
        row("the same, compiled", compiled(ofu_ecolog), many, ecolog),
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
    cases["`ucb`, S1, 100 runs"] = SingleAgent, partial(S1, runs=100, horizon=10_000)
    rows = []
    for name, (policy, make) in cases.items():
        torch.compiler.reset()
        games = (simulation(each, make(), arguments.device) for each in (policy, compiled(policy)))
        eager, fused = (round_seconds(game, 200, arguments) for game in games)
        rows.append([name, timing.duration(eager), timing.duration(fused), f"{eager / fused:.1f}×"])
    return timing.markdown_table(["A round of", "Eager", "Compiled", "Gain"], rows)


def roofline(arguments: argparse.Namespace) -> str:
    """The least traffic and arithmetic that a round needs, against the machine's rates."""
    bandwidth = timing.read_gigabytes_per_second(arguments.device, clock=arguments.clock)
    flops = timing.matmul_gigaflops(torch.float32, arguments.device, clock=arguments.clock)
    cases = {
        "`alexp`, S1, 100 runs": (ALEXP, partial(S1, runs=100), 10),
        "`alexp`, S4, 10 runs": (ALEXP, partial(S4, runs=10), 2),
        "`ofu_ecolog`, L2, 1,000 runs": (ofu_ecolog, partial(L2, runs=1000), 50),
        "`evidence negligible=0`, digits": (partial(Evidence, negligible=0), Digits, 150),
    }
    rows = []
    for name, (policy, make, rounds) in cases.items():
        playing = simulation(policy, make(), arguments.device)
        playing.play(5 * rounds)
        problem, factor = playing.policy.problem, playing.policy.agents.estimator.belief.factor
        operations = 2 * factor.numel() * (1 if problem.per_arm else problem.arms)
        floor = max(factor.nbytes / bandwidth, operations / flops) / 1e9
        seconds = round_seconds(playing, rounds, arguments)
        rows.append(
            [name, timing.duration(seconds), timing.duration(floor), f"{floor / seconds:.0%}"]
        )
    table = timing.markdown_table(["A round of", "Takes", "Limit", "Share of the limit"], rows)
    return f"{bandwidth:.1f} GB/s, {flops:.0f} GFLOP/s in float32\n\n{table}"


def main() -> None:
    tables = {table.__name__: table for table in (beside_numpy, compiling, roofline)}
    options = timing.parser(__doc__)
    timing.print_tables(options, tables)


if __name__ == "__main__":
    main()

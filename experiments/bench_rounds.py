"""Batched rounds beside the machine's limits, NumPy, the torch path and a GPU."""

import argparse
import math
import statistics
from functools import partial

import launches
import numpy as np
import timing
import torch
from regret import MakeEnvironment, MakePolicy, regrets, simulation

from torchbandits.environments import Digits, Legendre, Logistic
from torchbandits.evaluation import Simulation
from torchbandits.features import kernel_maps
from torchbandits.harness.recorder import Recorder
from torchbandits.kernels import use_kernels
from torchbandits.policies import Policy
from torchbandits.policies.logistic import ofu_ecolog
from torchbandits.policies.selection import ALEXP, Evidence, Stacking
from torchbandits.problem import Problem

S1 = partial(Legendre, degree=10, terms=2)
L1 = partial(Logistic, dim=2, arms=20, norm=5)
L2 = partial(Logistic, dim=10, arms=100, norm=5)
LOOPED_RUNS = 10  # NumPy plays these, and its time is scaled to all runs
CHARTS = {"chart_points": 128, "chart_spacing": 4}  # as in conf/config.yaml
JOBS = {
    "`alexp`, S1, 100 runs": (ALEXP, partial(S1, runs=100)),
    "`alexp`, S4, 10 runs": (ALEXP, partial(Legendre, degree=40, terms=3, runs=10)),
    "`ofu_ecolog`, L1, 1,000 runs": (ofu_ecolog, partial(L1, runs=1000)),
    "`ofu_ecolog`, L2, 1,000 runs": (ofu_ecolog, partial(L2, runs=1000)),
}


def jobs(arguments: argparse.Namespace) -> str:
    """A job's rounds and figures, against their least traffic, products and square roots."""
    device, clock = arguments.device, arguments.clock
    bandwidth = timing.read_gigabytes_per_second(device, clock=clock)
    flops = timing.matmul_gigaflops(torch.float32, device, clock=clock)
    roots = square_roots_per_second(arguments) / 1e9 if device.type == "cpu" else math.inf
    rows = []
    for name, (policy, make) in JOBS.items():
        Recorder(simulation(policy, make(horizon=3), device), **CHARTS).play(math.inf)  # compiles
        times = []
        for _ in range(arguments.repeats):
            playing = simulation(policy, make(), device)
            work = partial(Recorder(playing, **CHARTS).play, math.inf)
            times.append(timing.measure(work, 1, warmups=0, clock=clock).seconds)
        problem, agents = playing.policy.problem, playing.policy.agents
        numbers = agents.estimator.belief.factor.numel()
        offer = playing.environment.offer().columns
        floors = {
            "bytes": (numbers + offer.numel()) * offer.element_size() / bandwidth,
            "products": 2 * numbers * problem.arms / flops,
            "square roots": math.prod(agents.shape) * problem.arms / roots,
        }
        limit, seconds = max(floors, key=floors.__getitem__), statistics.median(times)
        floor = floors[limit] * problem.horizon / 1e9
        cells = map(timing.duration, (seconds, floor))
        rows.append([name, f"{playing.regret.mean():.1f}", *cells, limit, f"{floor / seconds:.0%}"])
    table = timing.markdown_table(["Job", "Regret", "Takes", "Limit", "Set by", "Share"], rows)
    return f"{bandwidth:.1f} GB/s, {flops:.0f} GFLOP/s, {roots:.1f} G roots/s\n\n{table}"


def operators(arguments: argparse.Namespace) -> str:
    """What a round without `compile` asks of a GPU. It needs none."""
    cases = {
        "`evidence`, S1": (Evidence, S1(runs=20)),
        "`ofu_ecolog`, L1": (ofu_ecolog, L1(runs=20)),
        "`alexp`, S1": (ALEXP, S1(runs=20)),
        "`stacking`, digits": (Stacking, Digits(features=kernel_maps(), runs=3)),
    }
    rows = []
    for name, (policy, environment) in cases.items():
        found = launches.count(simulation(policy, environment, torch.device("cpu")))
        rows.append([name, round(found.operators), round(found.in_float64), f"{found.waits:.1f}"])
    return timing.markdown_table(["A round of", "Operators", "In float64", "Waits"], rows)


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
    once = partial(measure, repeats=1, warmups=0)  # ten runs already average
    legendre, logistic = S1(runs=100), L1(runs=1000)
    features = legendre.columns[0][:, legendre.index].transpose(0, 1).double().numpy().copy()
    means, like = legendre.means.double().numpy(), ALEXP(legendre.problem)
    arms, truths = logistic.arms.double().numpy(), logistic.theta.double().numpy()
    limits = logistic.problem.norm_bound, logistic.problem.horizon
    runs = range(LOOPED_RUNS)
    numpy_policies.alexp(features, means[0], like, 0)
    alexp = once(lambda: [numpy_policies.alexp(features, means[r], like, r) for r in runs])
    ecolog = once(lambda: [numpy_policies.ofu_ecolog(arms[r], truths[r], *limits, r) for r in runs])

    def row(name: str, policy: MakePolicy, make: MakeEnvironment, peer: timing.Timing) -> list[str]:
        def batched() -> torch.Tensor:
            return regrets(policy, make(), arguments.device)

        simulation(policy, make(), arguments.device).play(3)  # compiles the kernels
        ours = measure(batched, warmups=0)
        scaled = peer.seconds * len(ours.result) / LOOPED_RUNS
        times = map(timing.duration, (ours.seconds, scaled))
        both = f"{ours.result.mean():.1f}, {sum(peer.result) / LOOPED_RUNS:.1f}"
        return [name, *times, f"{scaled / ours.seconds:.1f}×", both]

    rows = [
        row("`alexp`, S1, 100 runs", ALEXP, partial(S1, runs=100), alexp),
        row("`ofu_ecolog`, L1, 1,000 runs", ofu_ecolog, partial(L1, runs=1000), ecolog),
    ]
    header = ["Work", "Batched", "NumPy, looped", "Ratio", "Regret of each"]
    return timing.markdown_table(header, rows)


def round_seconds(playing: Simulation, rounds: int, arguments: argparse.Namespace) -> float:
    work = partial(playing.play, rounds)
    return timing.measure(work, arguments.repeats, clock=arguments.clock).seconds / rounds


def compiling(arguments: argparse.Namespace) -> str:
    cases = {
        "`ofu_ecolog`, L2, 1,000 runs": (ofu_ecolog, partial(L2, runs=1000)),
        "`evidence`, S1, 100 runs": (Evidence, partial(S1, runs=100, horizon=10_000)),
    }
    rows = []
    for name, (policy, make) in cases.items():
        games = [
            simulation(each, make(), arguments.device)
            for each in (policy, policy, compiled(policy))
        ]
        seconds = [round_seconds(games[0], 50, arguments)]
        with use_kernels(False):
            seconds += [round_seconds(game, 50, arguments) for game in games[1:]]
        rows.append([name, *map(timing.duration, seconds)])
    return timing.markdown_table(["A round of", "Kernels", "Torch", "Torch, compiled"], rows)


def square_roots_per_second(arguments: argparse.Namespace) -> float:
    values = np.ones(8192, np.float32)
    seconds = timing.measure(
        lambda: [np.sqrt(values, out=values) for _ in range(2000)], clock=arguments.clock
    ).seconds
    return 2000 * values.size / seconds


def main() -> None:
    tables = (jobs, operators, beside_numpy, compiling, beside_cpu)
    timing.print_tables(timing.parser(__doc__), {table.__name__: table for table in tables})


if __name__ == "__main__":
    main()

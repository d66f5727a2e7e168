"""How time and memory grow with rounds and with maps."""

import argparse
import copy
from functools import partial

import timing
import torch
from regret import MakePolicy, regrets, simulation

from torchbandits.environments import Environment, Legendre, Logistic
from torchbandits.estimators import ECOLog
from torchbandits.evaluation import Simulation
from torchbandits.policies.logistic import LogUCB, ofu_ecolog
from torchbandits.policies.selection import ALEXP, Evidence

TIMED_ROUNDS = 100


def state_size(playing: Simulation) -> str:
    tensors = [value for value in playing.state_dict().values() if isinstance(value, torch.Tensor)]
    return f"{sum(tensor.nbytes for tensor in tensors) / 1024:,.0f} kB"


def late_rounds(arguments: argparse.Namespace) -> str:
    def row(name: str, policy: MakePolicy, environment: Environment, early: int) -> list[str]:
        playing = simulation(policy, environment, arguments.device)
        playing.play(early)
        stages = [copy.deepcopy(playing), playing]  # so that both are timed in the same minute
        playing.play(9 * early)
        measure = partial(timing.measure, repeats=arguments.repeats, clock=arguments.clock)
        first, second = (measure(partial(s.play, TIMED_ROUNDS)).seconds for s in stages)
        times = (timing.duration(seconds / TIMED_ROUNDS) for seconds in (first, second))
        sizes = ", ".join(map(state_size, stages))
        return [f"`{name}`", f"{early:,}", *times, f"{second / first:.2f}×", sizes]

    logistic = partial(Logistic, dim=2, arms=20, norm=5, runs=20, horizon=200_000)
    rows = [
        row("ofu_ecolog", ofu_ecolog, logistic(), 10_000),
        row("evidence", Evidence, Legendre(10, 2, runs=5, horizon=200_000), 10_000),
        row("log_ucb", LogUCB, logistic(), 1_000),
    ]
    return timing.markdown_table(["Policy", "t", "Round t", "Round 10 t", "Ratio", "State"], rows)


def whole_jobs(arguments: argparse.Namespace) -> str:
    def cost(policy: MakePolicy, **options: int) -> tuple[float, float]:
        def job() -> None:
            regrets(policy, Legendre(**options), arguments.device)

        added = timing.peak_megabytes(job, arguments.device)
        return timing.measure(job, 1, warmups=0, clock=arguments.clock).seconds, added

    maps = [{"degree": degree, "terms": 3, "runs": 30} for degree in (19, 40)]
    horizons = [
        {"degree": 10, "terms": 2, "runs": 20, "horizon": horizon} for horizon in (1000, 10_000)
    ]
    cases = {
        "`evidence`, 1,140 to 10,660 maps": (Evidence, maps),
        "`alexp`, 1,140 to 10,660 maps": (ALEXP, maps),
        "`alexp refit_growth=1.15`, 1,000 to 10,000 rounds": (
            partial(ALEXP, refit_growth=1.15),
            horizons,
        ),
    }
    rows = []
    for name, (policy, sizes) in cases.items():
        (small, less), (large, more) = (cost(policy, **size) for size in sizes)
        times = map(timing.duration, (small, large))
        rows.append([name, *times, f"{large / small:.1f}×", f"{less:.0f} MB, {more:.0f} MB"])
    return timing.markdown_table(["Job", "Small", "Large", "Ratio", "Memory added"], rows)


def million_updates(arguments: argparse.Namespace) -> str:
    """ECOLog in float32, on random unit vectors."""
    generator, runs, dim = torch.Generator().manual_seed(0), 20, 5
    truth = torch.full((dim,), 5 / dim**0.5)
    estimator, rows = ECOLog(dim, 6.0, memory=0, batch_shape=(runs,), dtype=torch.float32), []
    for thousands in range(1, 1001):
        xs = torch.nn.functional.normalize(
            torch.randn(1000, runs, dim, generator=generator), dim=-1
        )
        clicks = torch.bernoulli((xs @ truth).sigmoid(), generator=generator)
        estimator.learn_block(xs, clicks)
        if thousands in (10, 100, 1000):
            error, covered = (estimator.theta - truth).norm(dim=-1), estimator.covers(truth)
            rows.append(
                [f"{thousands:,},000", f"{error.mean():.3f}", f"{covered.float().mean():.0%}"]
            )
    return timing.markdown_table(["Updates", "‖θ − θ*‖", "Covered"], rows)


def main() -> None:
    tables = {table.__name__: table for table in (late_rounds, whole_jobs, million_updates)}
    options = timing.parser(__doc__)
    timing.print_tables(options, tables)


if __name__ == "__main__":
    main()

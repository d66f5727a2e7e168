"""The group lasso beside adelie, celer and skglm, at equal accuracy and threads, in float64.

Every solver, ours too, runs at the loosest of its own tolerances at which each fit's objective
is within 1e-6 of the least, relative to the loss of θ = 0. The least is bounded from below by a
dual point that this script checks in NumPy.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import timing
import torch
from torch import Tensor

from torchbandits.environments import Legendre
from torchbandits.estimators import OnlineGroupLasso, group_lasso
from torchbandits.evaluation.loop import Simulation
from torchbandits.policies.selection import ALEXP
from torchbandits.problem import Layout

ACCURACY = 1e-6
TOLERANCES = [10.0**-power for power in range(2, 15)]
DEFAULT_TOL = 1e-6


@dataclass
class Case:
    """Fits to the first n rows of each run, for each (n, α) of `fits` in turn."""

    name: str
    layout: Layout
    columns: Tensor  # `[runs, n, columns]`
    targets: Tensor  # `[runs, n]`
    fits: list[tuple[int, float]]
    online: bool = False

    @cached_property
    def features(self) -> Tensor:
        """`[runs, n, models, width]`, with shared columns written out."""
        return self.columns[..., self.layout.index]


def gaussian_cases(seed: int, device: torch.device) -> list[Case]:
    generator = torch.Generator().manual_seed(seed)
    normal = partial(torch.randn, generator=generator, dtype=torch.float64)
    columns, theta = normal(1, 500, 5000), normal(5)
    targets = columns[..., :5] @ (theta / theta.norm()) + 0.1 * normal(1, 500)
    largest = float((targets[0] @ columns[0]).view(-1, 5).norm(dim=1).max()) / 500
    layout = Layout.side_by_side([str(group) for group in range(1000)], [5] * 1000)
    data = layout, columns.to(device), targets.to(device)
    return [
        Case("G1", *data, [(500, largest / 20)]),
        Case("G1 at α_max/100", *data, [(500, largest / 100)]),
        Case("G2", *data, [(n, 0.6 / n**0.5) for n in range(1, 201)]),
    ]


def alexp_case(seed: int, device: torch.device) -> Case:
    """The rows and penalties that 20 runs of ALEXP meet on S1."""
    environment = Legendre(degree=10, terms=2, runs=20, seed=seed, dtype=torch.float64)
    policy = ALEXP(environment.problem)
    Simulation(policy, environment).play(100)
    columns, rewards, _ = policy.model.lasso.history
    fits = [(n, policy.model.penalty(n, environment.problem)) for n in range(1, 101)]
    data = policy.problem.layout, columns.to(device), rewards.to(device)
    return Case("G3 on S1", *data, fits, online=True)


def fit_ours(case: Case, tol: float) -> list[tuple[Tensor, Tensor]]:
    """Each fit's coefficients by column, `[runs, columns]`, and Σ_j ‖θ_j‖, `[runs]`."""
    results, fit = [], None
    if case.online:
        like = {"dtype": case.targets.dtype, "device": case.targets.device}
        lasso = OnlineGroupLasso(case.layout, len(case.targets), tol=tol, **like)
    for n, penalty in case.fits:
        if case.online:
            lasso.append(case.columns[:, n - 1], case.targets[:, n - 1])
            lasso.refit(penalty)
            results.append((lasso.coef.clone(), lasso.norms.sum(1)))
        else:
            fit = group_lasso(
                case.features[:, :n], case.targets[:, :n], penalty, start=fit, tol=tol
            )
            results.append((fit.coef.flatten(1), fit.norms.sum(1)))
    return results


class Judge:
    """Holds a lower bound on each fit's objective, and measures solutions against it."""

    def __init__(self, case: Case) -> None:
        self.case, self.columns = case, case.columns.cpu().numpy()
        self.targets, self.index = case.targets.cpu().numpy(), case.layout.index.numpy()
        tight = zip(case.fits, fit_ours(case, ACCURACY / 1000), strict=True)
        self.bounds = [self._dual(*fit, coef.cpu().numpy()) for fit, (coef, _) in tight]

    def excess(self, step: int, runs: slice, coef: np.ndarray, norm: np.ndarray) -> float:
        """The most by which fit number `step` is above its bound, relative to the loss at 0."""
        n, penalty = self.case.fits[step]
        objective = np.square(self._residual(n, runs, coef)).sum(1) / (2 * n) + penalty * norm
        at_zero = np.square(self.targets[runs, :n]).sum(1) / (2 * n)
        return float(((objective - self.bounds[step][runs]) / at_zero).max())

    def _residual(self, n: int, runs: slice, coef: np.ndarray) -> np.ndarray:
        return self.targets[runs, :n] - (self.columns[runs, :n] @ coef[..., None])[..., 0]

    def _dual(self, n: int, penalty: float, coef: np.ndarray) -> np.ndarray:
        residual = self._residual(n, slice(None), coef)
        lengths = np.linalg.norm(
            (residual[:, None] @ self.columns[:, :n])[:, 0, self.index], axis=2
        )
        point = residual / np.maximum(1, lengths.max(1, keepdims=True) / (n * penalty))
        return (point * (self.targets[:, :n] - point / 2)).sum(1) / n


def ours_is_accurate(judge: Judge, tol: float) -> bool:
    return all(
        judge.excess(step, slice(None), coef.cpu().numpy(), norm.cpu().numpy()) <= ACCURACY
        for step, (coef, norm) in enumerate(fit_ours(judge.case, tol))
    )


class Peer:
    """A peer looped over the first `runs` runs. Its copies in Fortran order are not timed."""

    def __init__(self, fit: Callable, judge: Judge, runs: int, args: argparse.Namespace) -> None:
        self.fit, self.judge, self.case, self.args = fit, judge, judge.case, args
        self.features = self.case.features[:runs].flatten(2).cpu().numpy()

    def time(self, tol: float, check: bool = False) -> float | None:
        """Seconds for all the case's runs. With `check`, None at the first inaccurate fit."""
        clock, seconds, width = timing.CLOCKS[self.args.clock], 0.0, self.case.layout.width
        for run, features in enumerate(self.features):
            coef = None
            for step, (n, penalty) in enumerate(self.case.fits):
                data = np.asfortranarray(features[:n]), self.judge.targets[run, :n].copy()
                start = clock()
                coef = self.fit(*data, penalty, width, coef, tol, self.args.threads)
                seconds += clock() - start
                if check and not self._excess(run, step, coef) <= ACCURACY:
                    return None
        return seconds * len(self.case.targets) / len(self.features)

    def best_time(self) -> tuple[float, float] | None:
        """The median time, and the tolerance. Only the quick cases are repeated."""
        for tol in TOLERANCES:
            if (seconds := self.time(tol, check=True)) is not None:
                repeats = self.args.repeats if len(self.case.fits) == 1 else 0
                return float(np.median([self.time(tol) for _ in range(repeats)] or seconds)), tol
        return None

    def _excess(self, run: int, step: int, coef: np.ndarray) -> float:
        by_column = np.bincount(self.judge.index.ravel(), coef, self.case.layout.columns)
        norm = np.linalg.norm(coef.reshape(self.judge.index.shape), axis=1).sum()
        return self.judge.excess(step, slice(run, run + 1), by_column[None], norm)


def compare(case: Case, peers: dict[str, Callable], args: argparse.Namespace) -> list[str]:
    judge = Judge(case)
    measure = partial(timing.measure, repeats=args.repeats, clock=args.clock)
    tol = next(tol for tol in TOLERANCES if ours_is_accurate(judge, tol))
    ours, default = (measure(partial(fit_ours, case, t)).seconds for t in (tol, DEFAULT_TOL))
    found = [Peer(fit, judge, args.peer_runs, args).best_time() for fit in peers.values()]
    fastest = min((seconds for seconds, _ in filter(None, found)), default=float("nan"))
    cells = [_with_tolerance(*each) if each else "not accurate" for each in [(ours, tol), *found]]
    certified = f"{timing.duration(default)}, {fastest / default:.1f}×"
    return [case.name, *cells, f"{fastest / ours:.1f}×", certified, _limit(case, ours, args)]


def _limit(case: Case, seconds: float, args: argparse.Namespace) -> str:
    """One fit must read its matrix twice: to find the support, and to check the solution."""
    if len(case.fits) > 1:
        return ""
    once = timing.measure(case.columns.sum, args.repeats, clock=args.clock).seconds
    return f"{timing.duration(2 * once)}, {2 * once / seconds:.0%}"


def _with_tolerance(seconds: float, tol: float) -> str:
    return f"{timing.duration(seconds)} ({tol:.0e})"


def main() -> None:
    options = timing.parser(__doc__)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--only", default="", help="the cases whose names hold this text")
    options.add_argument("--peer-runs", type=int, default=1, help="of G3's 20; times are scaled up")
    options.parse_args()  # answers --help without the peers
    from lasso_peers import PEERS

    args = timing.parse(options)
    cases = gaussian_cases(args.seed, args.device)
    cases.append(alexp_case(args.seed, args.device))
    rows = [compare(case, PEERS, args) for case in cases if args.only in case.name]
    header = [
        "Case",
        "Ours (tol)",
        *PEERS,
        "Fastest peer / ours",
        "Ours at tol=1e-06",
        "Limit, share",
    ]
    print(timing.markdown_table(header, rows))
    print(
        f"\nOn G3 the peers solved {args.peer_runs} of the 20 runs, and their times are scaled up."
    )


if __name__ == "__main__":
    main()

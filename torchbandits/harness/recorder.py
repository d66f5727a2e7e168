"""Playing rounds and keeping their figures, which are copied off the device in batches."""

import sys
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numba.core.event import install_recorder
from numpy.typing import NDArray
from torch import Tensor

from torchbandits.evaluation import Simulation
from torchbandits.evaluation.coverage import coverage_probe, lasso_coverage
from torchbandits.harness.curves import Arrays, Series, standard_error
from torchbandits.state import restore, stored

EXACT_ROUNDS = 131_072  # mean regret is kept for every round up to this horizon, then thinned
REGRET_NUMBERS = 2**20  # about how many numbers are kept of the separate runs' regret
QUANTILES = {"regret/p10": 0.1, "regret/median": 0.5, "regret/p90": 0.9}

MOST_RUNS = 1_024
ALL_WEIGHTS = 16_384  # runs times maps, up to which every weight is kept
LEADERS = 16  # beyond that, how many of each run's weights are

# These are kept as they are. Any other figure has an entry for each run, and its mean is kept.
BY_RUN = ("q_by_run", "maps_by_run", "true_map_by_run")
ARRAYS = ("q", "q_first_run", *BY_RUN)


class Recorder:
    """Plays a simulation. It only reads it, so the results are those of the bare loop."""

    def __init__(self, simulation: Simulation, chart_points: int, chart_spacing: int = 1) -> None:
        problem = simulation.environment.problem
        if problem.horizon is None:
            raise ValueError("this environment has no default horizon; set horizon")
        self.simulation, self.horizon = simulation, problem.horizon
        self.probe = coverage_probe(simulation)
        self.exact = Series(self.horizon, EXACT_ROUNDS)
        self.by_run = Series(self.horizon, min(EXACT_ROUNDS, REGRET_NUMBERS // problem.runs + 1))
        self.sampled = Series(self.horizon, chart_points, chart_spacing)
        self.series = {
            "rounds": self.exact,
            "regret_rounds": self.by_run,
            "sample_rounds": self.sampled,
        }
        self.played, self.seconds = 0, 0.0  # `seconds` is the time of the rounds alone

    @property
    def finished(self) -> bool:
        return self.played >= self.horizon

    @torch.no_grad()
    def play(self, seconds: float, signals: Collection[int] = (), timed: bool = True) -> None:
        """Play at least one round, and more until `seconds` have passed or `signals` has one.

        A round that imports a module, or loads or compiles a kernel, is left out of the timing.
        """
        deadline, regrets = time.perf_counter() + seconds, []
        samples: dict[str, dict[int, Tensor]] = defaultdict(dict)  # by name, then by round
        clock, held = {}, None if self.probe is None else self.probe.held
        with install_recorder("numba:compiler_lock") as compiled:
            stop = False
            while not stop:
                next_sample = self.sampled.rounds.item(self.sampled.count(self.played))
                loaded, start = len(sys.modules) + len(compiled.buffer), time.perf_counter()
                regrets.append(self.simulation.advance(next_sample - self.played, held))
                self.played += len(regrets[-1])
                stop = self.finished or time.perf_counter() > deadline or bool(signals)
                if not regrets[-1].is_cpu and (stop or self.played == next_sample):
                    regrets[-1].sum().item()  # waits for the work that a GPU has queued
                if timed and loaded == len(sys.modules) + len(compiled.buffer):
                    self.seconds += time.perf_counter() - start
                if self.probe is not None:
                    self.probe.observe()
                if self.played == next_sample:
                    clock[self.played] = self.seconds
                    for name, values in self._sample().items():
                        samples[name][self.played] = values.clone()
        self.simulation.checks.finish()
        self._keep_regret(torch.cat(regrets).cpu().numpy())
        for name, by_round in samples.items():
            stacked = torch.stack(list(by_round.values())).cpu().numpy()
            self.sampled.record(list(by_round), _kept(name, stacked))
        self.sampled.record(list(clock), {"loop_seconds": np.array(list(clock.values()))})

    def curves(self) -> Arrays:
        """The content of `curves.npz`."""
        curves: Arrays = {}
        for name, series in self.series.items():
            curves[name], values = series.until(self.played)
            curves |= values
        by_run = (name for name in ("regret", *BY_RUN) if name in curves)
        return curves | {name: curves[name].swapaxes(0, 1) for name in by_run}

    @torch.no_grad()
    def so_far(self) -> Arrays:
        """The samples, which may lie minutes apart, and then regret and weights as they are now."""
        rounds, values = self.sampled.until(self.played)
        curves = {name: curve for name, curve in values.items() if name not in BY_RUN}
        if rounds[-1] == self.played:
            return curves | {"sample_rounds": rounds}
        now = _regret_figures(self.simulation.regret[None].cpu().numpy())
        now["loop_seconds"] = np.array([self.seconds])
        for name, figure in self._weights().items():
            now |= _kept(name, figure[None].cpu().numpy())
        curves = {name: np.r_[curve, now.get(name, np.nan)] for name, curve in curves.items()}
        return curves | {"sample_rounds": np.r_[rounds, self.played]}

    def stored(self) -> dict[str, Any]:
        """The fields of a checkpoint that are not the simulation's."""
        curves = {}
        for name, series in self.series.items():
            rounds, values = series.until(self.played)
            curves[name] = torch.tensor(rounds), {k: torch.tensor(v) for k, v in values.items()}
        probe = {} if self.probe is None else {"probe": stored(self.probe)}
        return {"played": self.played, "seconds": self.seconds, "curves": curves, **probe}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        if self.probe is not None:
            restore(self.probe, checkpoint["probe"])
        self.played, self.seconds = checkpoint["played"], checkpoint["seconds"]
        for name, series in self.series.items():
            rounds, values = checkpoint["curves"][name]
            series.record(rounds.numpy(), {key: value.numpy() for key, value in values.items()})

    def _sample(self) -> dict[str, Tensor]:
        """Chart figures, `[runs]`, under tags with a slash; and the arrays of q_t."""
        figures = self.simulation.diagnostics() | self._weights()
        figures |= lasso_coverage(self.simulation, figures)
        return figures | (self.probe.diagnostics() if self.probe else {})

    def _weights(self) -> dict[str, Tensor]:
        """`q_by_run` is `[runs, kept]`. Unless it has all maps, `maps_by_run` says which it has."""
        if (weights := self.simulation.policy.weights()) is None:
            return {}
        # Several times quicker than `torch.special.entr`, which is not vectorised.
        logarithms = weights.clamp_min(torch.finfo(weights.dtype).tiny).log_()
        figures = {"q": weights.mean(0), "q_first_run": weights[0]}
        figures["q/entropy"] = -logarithms.mul_(weights).sum(-1)
        if (true_maps := self.simulation.environment.true_model()) is not None:
            figures["q/true_map"] = weights.gather(1, true_maps[:, None]).squeeze(1)
            figures["true_map_by_run"] = figures["q/true_map"][:MOST_RUNS]
        apart = figures["q_by_run"] = weights[:MOST_RUNS].float()
        if apart.numel() > ALL_WEIGHTS and apart.shape[1] > LEADERS:
            leading, maps = apart.topk(LEADERS)
            figures |= {"q_by_run": leading, "maps_by_run": maps.int()}
        return figures

    def _keep_regret(self, regret: NDArray) -> None:
        """`regret` is cumulative, `[rounds just played, runs]`."""
        rounds = np.arange(self.played - len(regret), self.played) + 1
        if not np.isfinite(regret[-1]).all():
            raise ValueError(f"the regret is not finite by round {self.played:,}")
        mean, error = regret.mean(-1), standard_error(regret)
        self.exact.record(rounds, {"regret_mean": mean, "regret_stderr": error})
        self.by_run.record(rounds, {"regret": regret})
        if (sampled := np.isin(rounds, self.sampled.rounds)).any():
            self.sampled.record(rounds[sampled], _regret_figures(regret[sampled]))


def _regret_figures(regret: NDArray) -> Arrays:
    """`regret` is `[rounds, runs]`."""
    levels = np.quantile(regret, list(QUANTILES.values()), axis=-1)
    return {"regret/mean": regret.mean(-1), **dict(zip(QUANTILES, levels, strict=True))}


def _kept(name: str, values: NDArray) -> Arrays:
    """Over runs, the mean of the finite values or else infinity, and the share of the others."""
    if name in ARRAYS:
        return {name: values}
    finite = np.isfinite(values)
    count = finite.sum(-1)
    total = np.where(finite, values, 0).sum(-1, dtype=np.float64)
    figures = {name: np.where(count > 0, total / count.clip(min=1), np.inf)}
    if (share := 1 - finite.mean(-1)).any():
        figures[f"{name}_share_infinite"] = np.where(share > 0, share, np.nan)
    return figures

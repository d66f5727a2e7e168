"""A finished job's figures, for `summary.json` and for the terminal."""

import math
from typing import Any

import numpy as np

from torchbandits.evaluation import Hindsight
from torchbandits.harness.jobs.curves import standard_error
from torchbandits.harness.jobs.recorder import Recorder
from torchbandits.harness.jobs.records import Job

SHOWN_MAPS = 3


def summarise(job: Job, recorder: Recorder) -> dict[str, Any]:
    simulation = recorder.simulation
    problem = simulation.policy.problem
    facts = simulation.environment.facts()
    summary = {
        "env": job.choices.get("env"),
        "policy": job.choices.get("policy"),
        "horizon": recorder.horizon,
        "runs": problem.runs,
        "seed": problem.seed,
        "maps": problem.layout.models,
        "facts": {name: value if math.isfinite(value) else None for name, value in facts.items()},
        "loop_seconds": recorder.seconds,
        **regret_figures("regret", simulation.regret.cpu().numpy()),
    }
    if (weights := simulation.policy.weights()) is not None:
        summary |= {
            "models": list(simulation.policy.candidates),
            "q": weights.double().mean(0).tolist(),
        }
        if (true_model := simulation.environment.true_model()) is not None:
            summary["true_model"] = true_model.tolist()
    if simulation.slates is not None and simulation.slates.pacer is not None:
        summary["mean_cost"] = float(simulation.slates.pacer.mean_cost.mean())
    if recorder.probe is not None and recorder.probe.covered is not None:
        summary["covered"] = recorder.probe.covered
    return summary


def hindsight_figures(hindsight: Hindsight, recorder: Recorder) -> dict[str, Any]:
    """Each run's regret less that of the map that did best in it. This replays the environment."""
    regret = recorder.simulation.regret
    alone = hindsight.regrets(recorder.horizon, regret.device)
    excess = (regret - alone.amin(-1)).cpu().numpy()
    by_map = dict(zip(hindsight.names, alone.mean(0).tolist(), strict=True))
    return regret_figures("hindsight_regret", excess) | {"single_map_regret": by_map}


def regret_figures(name: str, regret: np.ndarray) -> dict[str, Any]:
    return {
        f"{name}_mean": float(regret.mean()),
        f"{name}_stderr": float(standard_error(regret)),
        f"{name}_median": float(np.median(regret)),
        name: regret.tolist(),
    }


def headline(summary: dict[str, Any]) -> str:
    return (
        f"regret {summary['regret_mean']:.4g} ± {summary['regret_stderr']:.2g}, "
        f"median {summary['regret_median']:.4g} ({summary['runs']:,} runs of "
        f"{summary['horizon']:,} rounds, {summary['loop_seconds']:.1f} s)"
    )


def details(summary: dict[str, Any]) -> list[str]:
    lines = []
    if "q" in summary and "true_model" not in summary:
        top = np.argsort(summary["q"])[::-1][:SHOWN_MAPS]
        weights = (f"{summary['models'][j]} {summary['q'][j]:.2f}" for j in top)
        lines.append(f"top maps: {', '.join(weights)}")
    if "mean_cost" in summary:
        lines.append(f"a decision cost {summary['mean_cost']:.4g} on average")
    if "covered" in summary:
        lines.append(f"the confidence set held throughout in {summary['covered']:.1%} of runs")
    if "hindsight_regret" in summary:
        mean, error = summary["hindsight_regret_mean"], summary["hindsight_regret_stderr"]
        lines.append(f"regret against the best single map in hindsight: {mean:.4g} ± {error:.2g}")
    facts = {name: value for name, value in summary["facts"].items() if value is not None}
    if (top := facts.pop("regret_is_shortfall_from_reward", None)) is not None:
        lines.append(f"a log hides the best arm, so regret is the shortfall from {top:g} a round")
    if (fixed := facts.pop("best_fixed_arm_regret", None)) is not None:
        lines.append(f"always playing the arm that is best overall has regret {fixed:.4g}")
    if facts:
        lines.append(", ".join(f"{name}: {value:,.6g}" for name, value in facts.items()))
    return lines

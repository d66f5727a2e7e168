"""How policies stand over several problems, such as data sets, whose regrets differ in scale."""

from statistics import fmean, geometric_mean
from typing import Any

from torchbandits.harness.reports.results import Problems, Result


def ranks(jobs: dict[str, Result]) -> dict[str, float]:
    """1 is the least regret. Policies that tie share the mean of their ranks."""
    regrets = sorted(job.regret for job in jobs.values())
    return {
        policy: regrets.index(job.regret) + (regrets.count(job.regret) + 1) / 2
        for policy, job in jobs.items()
    }


def standings(problems: Problems) -> list[dict[str, Any]]:
    """A row for each policy, best first, over the problems that every policy finished.

    A regret of 0 would decide a geometric mean alone, so that leaves out the problems with one.
    """
    policies = list(dict.fromkeys(policy for jobs in problems.values() for policy in jobs))
    complete = [jobs for jobs in problems.values() if len(jobs) == len(policies)]
    if min(len(policies), len(complete)) < 2:
        return []
    positive = [jobs for jobs in complete if all(job.regret > 0 for job in jobs.values())]
    ranked, rows = [ranks(jobs) for jobs in complete], []
    for policy in policies:
        own = [each[policy] for each in ranked]
        row = {"policy": policy, "problems": len(complete), "mean_rank": fmean(own)}
        row |= {"wins": own.count(1), "geometric_mean_problems": len(positive)}
        if positive:
            row["geometric_mean"] = geometric_mean(jobs[policy].regret for jobs in positive)
        rows.append(row)
    return sorted(rows, key=lambda row: (row["mean_rank"], row.get("geometric_mean", 0)))


def explanation(row: dict[str, Any], problems: int) -> str:
    text = f"Ranks are over the {row['problems']} problems"
    if row["problems"] < problems:
        text += f" of {problems} that every policy finished"
    if left_out := row["problems"] - row["geometric_mean_problems"]:
        return f"{text}. The geometric mean leaves out {left_out} with a regret of 0 or less."
    return f"{text}, and so is the geometric mean of the regret."

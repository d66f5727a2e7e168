"""The parts of a job's output that only some policies and environments have."""

import re
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

LOGISTIC = ["env=logistic", "policy=ofu_ecolog", "runs=4", "device=cpu"]


def test_a_logistic_job_reports_coverage_kappa_and_its_pictures(shell):
    assert shell.run(*LOGISTIC, "horizon=40", "hydra.run.dir=whole").code == 0
    summary, tags = shell.summary("whole"), EventAccumulator("whole").Reload().Tags()
    assert summary["covered"] == 1
    assert summary["facts"]["kappa"] > 4
    assert "state/confidence/ellipse" in tags["images"]
    shell.job("selector", "policy=evidence")
    assert set(EventAccumulator("selector").Reload().Tags()["images"]) == {"q/heatmap", "q/leaders"}
    names = "estimation_error", "interval_width", "share_covered"
    assert {f"state/confidence/{name}" for name in names} <= set(tags["scalars"])


def test_regret_is_also_against_the_best_map_when_none_is_true(shell, without_pictures):
    assert "hindsight_regret" not in shell.job("specified", "policy=evidence")
    summary = shell.job("misspecified", "policy=evidence", "env.true_terms=4")
    best_overall = min(summary["single_map_regret"].values())
    assert len(summary["single_map_regret"]) == summary["maps"]
    assert summary["hindsight_regret_mean"] >= summary["regret_mean"] - best_overall - 1e-9


def test_the_lassos_radius_is_infinite_where_maps_share_columns(shell, without_pictures):
    shell.earlier_job("job")
    assert np.isinf(np.load(Path("job/curves.npz"))["lasso/radius_bound"]).all()


def test_on_a_table_of_rewards_the_best_fixed_arm_is_reported(shell, without_pictures):
    Path("routed.csv").write_text("size,small,large\n1,0.5,0.25\n2,0.5,1\n3,0,2\n4,1.5,0\n")
    table = ["env=rewards", "env.path=routed.csv", "env.arms=[small,large]", "features=linear"]
    finished = shell.run(*table, "policy=ucb", "hydra.run.dir=job")
    assert "best overall has regret 1.75" in finished.out, finished.err
    assert re.search(r"best fixed arm.*\| 1\.75 ", shell.report("job").out, re.DOTALL)


def test_a_job_with_a_budget_reports_what_it_spent(shell, without_pictures):
    Path("routed.csv").write_text("small,large\n" + "0,1\n" * 40)
    table = ["env=rewards", "env.path=routed.csv", "env.arms=[small,large]", "policy=ucb"]
    finished = shell.run(*table, "env.costs=[0,2]", "env.budget=1", "hydra.run.dir=job")
    spent = float(re.search(r"a decision cost (\S+) on average", finished.out)[1])
    assert 0.7 < spent <= 1
    assert np.load(Path("job/curves.npz"))["budget/mean_cost"][-1] == pytest.approx(spent, 1e-3)

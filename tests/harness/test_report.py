import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from torchbandits.harness import report
from torchbandits.harness.reports.results import read_jobs


def sweep(shell, *arguments):
    return shell.run("-m", *shell.small, "hydra.sweep.dir=sweep", *arguments)


def rows():
    with Path("sweep/report.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def regret(shell, pattern):
    (folder,) = Path("sweep").glob(pattern)
    return np.array(shell.summary(folder)["regret"])


@pytest.mark.usefixtures("without_pictures")
def test_policies_are_paired_within_each_problem(shell):
    sweep(shell, "policy=naive,uniform", "env.terms=1,2")
    assert shell.report("sweep", "--baseline", "uniform").code == 0
    table = {(row["problem"], row["policy"]): row for row in rows()}
    assert len(table) == 4
    for problem in ("env.terms=1", "env.terms=2"):
        naive, uniform = (regret(shell, f"{p},{problem[4:]}") for p in ("naive", "uniform"))
        row = table[problem, "naive"]
        assert float(row["regret_mean"]) == pytest.approx(naive.mean())
        assert float(row["regret_median"]) == pytest.approx(np.median(naive))
        assert float(row["regret_stderr"]) == pytest.approx(stats.sem(naive))
        score = float(row["difference_mean"]) / float(row["difference_stderr"])
        assert score == pytest.approx(stats.ttest_rel(naive, uniform).statistic)


@pytest.mark.usefixtures("without_pictures")
def test_seeds_are_pooled_and_paired_run_by_run(shell):
    seeds = {"evidence": (0, 1, 2), "uniform": (1, 2)}
    runs = {}
    for policy, seed in ((name, each) for name in seeds for each in seeds[name]):
        shell.job(f"sweep/{policy}{seed}", f"policy={policy}", f"seed={seed}")
        runs[policy, seed] = dict(np.load(f"sweep/{policy}{seed}/curves.npz"))
    assert "Ranks" not in shell.report("sweep", "--baseline", "uniform").out
    row, _ = rows()
    every = np.concatenate([runs["evidence", seed]["regret"] for seed in (0, 1, 2)])
    assert (row["policy"], row["runs"], row["seeds"]) == ("evidence", "9", "3")
    assert float(row["regret_stderr"]) == pytest.approx(stats.sem(every[:, -1]))
    blind = np.concatenate([runs["uniform", seed]["regret"][:, -1] for seed in (1, 2)])
    score = float(row["difference_mean"]) / float(row["difference_stderr"])
    assert score == pytest.approx(stats.ttest_rel(every[3:, -1], blind).statistic)
    curves = read_jobs(Path("sweep"))[0][0].curves
    np.testing.assert_allclose(curves["regret_mean"], every.mean(0))
    np.testing.assert_allclose(curves["regret_stderr"], stats.sem(every))
    q = [runs["evidence", seed]["q"] for seed in (0, 1, 2)]
    np.testing.assert_allclose(curves["q"], np.mean(q, 0))


@pytest.mark.slow
def test_the_studies_figures_are_drawn(shell):
    sweep(shell, "policy=evidence", "env.degree=3,4")
    for name in ("regret", "cost", "weights", "visited", "scaling", "true_map"):
        assert f"({name}.png)" in Path("sweep/report.md").read_text(encoding="utf-8")
        pixels = np.asarray(Image.open(f"sweep/{name}.png").convert("RGB"), dtype=int)
        assert (pixels[..., 0] - pixels[..., 2] > 150).sum() > 100  # the policy's orange
        assert Path(f"sweep/{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("without_pictures")
def test_failed_and_damaged_jobs_are_named(shell):
    assert sweep(shell, "policy=ucb", "policy.exploration.bonus=-1,1,2").code == 1
    (damaged,) = Path("sweep").glob("*bonus=2*/curves.npz")
    damaged.write_bytes(damaged.read_bytes()[:100])
    finished = shell.report("sweep")
    assert finished.code == 0
    failed, unreadable = (line for line in finished.out.splitlines() if line.startswith("- "))
    assert "bonus=-1" in failed and "failed: bonus must be" in failed
    assert "bonus=2" in unreadable and "curves.npz is damaged" in unreadable
    assert [row["status"].split(":")[0] for row in rows()] == ["finished", "failed", "unreadable"]


@pytest.mark.usefixtures("without_pictures")
def test_text_stays_text(shell):
    sweep(shell, "policy=uniform", r"+note='a|b <b> $\x$','=1+1'", "hydra.run.dir=${note}")
    markdown = Path("sweep/report.md").read_text(encoding="utf-8")
    table = [line for line in markdown.splitlines() if line.startswith("|")]
    assert len(table) == 4
    assert len({line.count("|") for line in table}) == 1
    assert "<b>" not in markdown and "$" not in markdown
    assert any(r"a|b <b> $\x$" in row["policy"] for row in rows())


@pytest.mark.usefixtures("without_pictures")
def test_mistakes_give_one_line(shell):
    assert "nowhere" in shell.refusal("nowhere", main=report.main)
    assert "no finished job" in shell.refusal("conf", main=report.main)
    sweep(shell, "policy=uniform")
    assert "uniform" in shell.refusal("sweep", "--baseline", "alexp", main=report.main)
    assert "rows.csv" in shell.refusal("sweep", "--output", "rows.csv", main=report.main)
    Path("sweep/multirun.yaml").write_text("[")
    assert shell.report("sweep").code == 0

import multiprocessing
import signal
from pathlib import Path

import pytest
import torch
from joblib.externals.loky import get_reusable_executor

from torchbandits.harness import trainer
from torchbandits.harness.records import Job
from torchbandits.harness.reports.results import read_jobs

pytestmark = pytest.mark.usefixtures("without_pictures")

SWEEP = ["-m", "env=stopping", "env.degree=4", "env.grid=20", "runs=3", "horizon=12", "threads=1"]


def jobs(sweep):
    records = Path(sweep).glob("*/job.json")
    return {Job.load(file.parent).choices["policy"]: file.parent for file in records}


def assert_same_sweep(shell, one, other):
    assert jobs(one).keys() == jobs(other).keys()
    for name, folder in jobs(one).items():
        shell.assert_same_figures(folder, jobs(other)[name])


@pytest.fixture
def own_workers():
    """Joblib's processes would stay, with this test's working folder."""
    yield
    get_reusable_executor(reuse=True).shutdown()


@pytest.mark.slow
def test_joblib_gives_the_same_figures_and_outlives_a_failed_job(shell, own_workers):
    assert shell.run(*SWEEP, "policy=alexp", "hydra.sweep.dir=basic").code == 0
    Path("conf/policy").mkdir()
    Path("conf/policy/bad.yaml").write_text("_target_: my_parts.Nothing\n")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=joblib"]
    finished = shell.run(*SWEEP, "policy=bad,alexp", *launcher)
    assert finished.code == 1
    assert len(finished.err.splitlines()) == 1
    assert "policy=bad" in finished.err
    assert_same_sweep(shell, "basic", "joblib")


@pytest.mark.slow
def test_submitit_requeues_from_the_checkpoint_to_the_same_figures(shell):
    assert shell.run(*SWEEP, "policy=alexp", "hydra.sweep.dir=basic").code == 0
    Path("signals").write_text("SIGTERM SIGUSR2")  # what Slurm sends to a job that it pre-empts
    launcher = ["hydra/launcher=submitit_local", "hydra.sweep.dir=submitit"]
    finished = shell.run(*SWEEP, "policy=alexp", *launcher)
    assert finished.code == 0, finished.err
    logs = "".join(log.read_text() for log in Path("submitit").rglob("*_log.out"))
    assert "Requeued job" in logs
    assert "going on after round 5" in logs
    assert_same_sweep(shell, "basic", "submitit")


def test_the_slurm_config_composes_and_requeues(shell):
    shown = shell.run("hydra/launcher=slurm", "--cfg", "hydra", "--package", "hydra.launcher").out
    assert "SlurmLauncher" in shown
    assert "max_num_timeout: 20" in shown


def test_a_killed_sweep_skips_what_finished_and_resumes_the_rest(shell, monkeypatch):
    grid = [*SWEEP, "checkpoint_seconds=0"]
    for policy in ("uniform", "evidence", "naive"):
        shell.play(f"unbroken/{policy}", *grid[1:], f"policy={policy}")
    shell.run(*grid, "policy=uniform", "hydra.sweep.dir=sweep")
    first = jobs("sweep")["uniform"] / "summary.json"
    written = first.stat().st_mtime_ns

    Path("signals").write_text("SIGKILL")
    monkeypatch.setattr(trainer, "STEP_SECONDS", 0)
    monkeypatch.setattr(trainer, "SHARE_FOR_CHECKPOINTS", 1e9)
    again = [*grid, "policy=uniform,evidence,naive", "resume=sweep"]
    killed = multiprocessing.get_context("fork").Process(target=shell.run, args=again, daemon=True)
    killed.start()
    killed.join(300)
    assert killed.exitcode == -signal.SIGKILL
    checkpoint = jobs("sweep")["evidence"] / "last.ckpt"
    assert torch.load(checkpoint, weights_only=True)["played"] == 4
    states = shell.report("sweep").out.splitlines()
    assert any("policy=evidence" in line and "not finished" in line for line in states)
    assert any("policy=naive" in line and "not started" in line for line in states)

    finished = shell.run(*again)
    assert finished.code == 0
    assert "going on after round 4" in finished.out
    assert first.stat().st_mtime_ns == written
    assert_same_sweep(shell, "unbroken", "sweep")


def test_ctrl_c_stops_the_whole_sweep(shell):
    Path("signals").write_text("SIGINT")
    stopped = shell.run(*SWEEP, "policy=naive,uniform", "hydra.sweep.dir=sweep")
    assert stopped.code == 130
    assert "add resume=sweep" in stopped.err
    assert list(jobs("sweep")) == ["naive"]
    assert "holds a sweep" in shell.refusal("resume=sweep")


def test_one_job_of_a_sweep_resumes_alone(shell):
    shell.run(*SWEEP, "policy=naive", "hydra.sweep.dir=sweep")
    folder = jobs("sweep")["naive"]
    assert shell.run(f"resume={folder}", "horizon=14").code == 0
    assert shell.summary(folder)["horizon"] == 14


def test_a_finished_job_is_not_taken_for_one_whose_config_has_changed(shell):
    shell.run(*SWEEP, "policy=naive", "hydra.sweep.dir=sweep")
    with Path("conf/env/stopping.yaml").open("a") as file:
        file.write("noise: 0.5\n")
    finished = shell.run(*SWEEP, "policy=naive", "resume=sweep")
    assert finished.code == 1
    assert "env.noise" in finished.err


def test_jobs_from_before_a_maps_weights_changed_are_not_paired_with_later_ones(shell):
    table = ["env=table", "env.path=rows.csv", "env.label=side", "horizon=3", "features=none"]
    table += ["+features.mine={_target_:my_parts.from_file,weights:mine.pt}"]
    torch.save(torch.nn.Linear(2, 3).state_dict(), "mine.pt")
    assert shell.run("-m", *table, "policy=ucb,uniform", "hydra.sweep.dir=sweep").code == 0
    torch.save(torch.nn.Linear(2, 3).state_dict(), "mine.pt")
    finished = shell.run("-m", *table, "policy=ucb,greedy", "resume=sweep")
    assert "features.mine.weights names has changed" in finished.err
    (one, other), others = read_jobs(Path("sweep"))
    assert {one.label, other.label} == {"greedy", "uniform"} and one.problem != other.problem
    assert [state.split(":")[0] for state in others.values()] == ["failed"]


def test_values_never_shape_a_path(shell):
    Path("deep/er").mkdir(parents=True)
    table = ["env=table", "env.path=deep/er/../../rows.csv", "env.label=side", "features=linear"]
    assert shell.run("-m", *table, "policy=ucb", "horizon=3", "hydra.sweep.dir=sweep").code == 0
    (summary,) = Path().rglob("summary.json")
    assert summary.parents[1] == Path("sweep")

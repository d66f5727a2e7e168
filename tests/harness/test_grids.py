"""Which jobs a sweep runs, what they are called, and what a sweeper gets back."""

import shutil
from pathlib import Path

import pytest
import yaml

from torchbandits.harness.escape import for_folder
from torchbandits.harness.records import Job, job_title
from torchbandits.harness.sweeps import job_folder, save_plan

pytestmark = pytest.mark.usefixtures("without_pictures")


def sweep(shell, *arguments, mode=("-m",)):
    finished = shell.run(*mode, *shell.small, "horizon=3", "hydra.sweep.dir=sweep", *arguments)
    assert finished.code == 0, finished.err
    assert "Left out" not in finished.out
    return finished.out


def folders():
    return sorted(file.parent.name for file in Path("sweep").glob("*/summary.json"))


def policy_of(name):
    return Job.load(Path("sweep", name)).config["policy"]


def test_a_key_applies_to_the_policies_that_have_it(shell):
    sweep(shell, "policy=alexp,evidence", "policy.optimism=0,2.5", "policy.negligible=0.01")
    assert folders() == ["alexp,optimism=0", "alexp,optimism=2.5", "evidence"]
    assert policy_of("alexp,optimism=2.5")["optimism"] == 2.5
    assert policy_of("evidence")["negligible"] == 0.01


def test_so_it_does_in_a_sweep_that_a_users_primary_config_names(shell):
    params = "{mode: MULTIRUN, sweeper: {params: {policy: 'uniform,evidence'}}}"
    Path("conf/study.yaml").write_text(f"defaults: [config, _self_]\nhydra: {params}\n")
    sweep(shell, "policy.negligible=0.01", mode=("--config-name", "study"))
    assert policy_of("evidence")["negligible"] == 0.01


@pytest.mark.slow
def test_so_does_a_group_and_so_it_does_in_a_named_study(shell):
    groups = "policy=uniform,ucb", "policy/exploration=greedy,thompson"
    sweep(shell, "experiment=demo", *groups, "policy.exploration.draws=2", mode=())
    assert folders() == ["ucb,exploration=greedy", "ucb,exploration=thompson", "uniform"]
    assert policy_of("ucb,exploration=thompson")["exploration"]["draws"] == 2


@pytest.mark.parametrize(
    "arguments",
    [
        "-m policy=alexp,evidence policy.optimsm=0,1",
        pytest.param("-m policy=alexp,evidence policy.optimsm=0", marks=pytest.mark.slow),
        pytest.param("-m policy=naive,evidence policy.optimism=0", marks=pytest.mark.slow),
        "policy.optimsm=0",
    ],
)
def test_a_key_that_no_job_has_is_refused(shell, arguments):
    assert "Could not override 'policy.optim" in shell.refusal(*arguments.split())


@pytest.mark.parametrize(
    ("jobs", "names"),
    [
        (["seed=0 runs=9 policy=ucb", "seed=1 runs=9 policy=etc"], ["ucb,seed=0", "etc,seed=1"]),
        (["a.scale=1 b.scale=1", "a.scale=2 b.scale=2"], ["a.scale=1,b.scale=1", None]),
        (["env.path=/data/car.csv.gz", "env.path=/data/cart.csv.gz"], ["car", "cart"]),
        (["env.path=car.csv", "env.path=car.tsv"], ["car.csv", "car.tsv"]),
        (["env.path=a/train.csv", "env.path=b/train.csv"], [None, None]),
        (["env.path=../x.csv", "env.path=..", "env.path=sweep.json"], [None, None, None]),
        (["x=0.123456789", "x=0.123456788"], ["x=0.123456789", "x=0.123456788"]),
        (["+f.model=org/small", "+f.model=org/large"], ["model=small", "model=large"]),
        (["env.path='größe.csv'", "env.path='数据.csv'"], ["größe", "数据"]),
        (["env.path=aux.csv", "env.path='<b>${x}.csv'"], [None, None]),
    ],
)
def test_names_are_short_and_distinct(tmp_path, jobs, names):
    jobs = [job.split() for job in jobs]
    save_plan(tmp_path, jobs)
    found = [job_folder(tmp_path, job, number) for number, job in enumerate(jobs)]
    assert all(wanted in (None, name) for wanted, name in zip(names, found, strict=True))
    for name in found:
        (tmp_path / name).mkdir()
        assert (tmp_path / name).resolve().parent == tmp_path


def test_a_second_sweep_in_one_folder_leaves_the_first_alone(shell):
    sweep(shell, "policy=uniform,naive")
    sweep(shell, "policy=uniform,naive", "seed=1")
    assert folders() == ["naive", "naive,seed=1", "uniform", "uniform,seed=1"]
    assert sweep(shell, "policy=naive", "seed=1").count("finished before") == 1


def test_a_sweep_with_the_long_names_of_the_first_version_goes_on(shell):
    sweep(shell, "policy=uniform,naive")
    shutil.rmtree("sweep/naive")
    Path("sweep/sweep.json").unlink()
    old = for_folder(job_title(Job.load(Path("sweep/uniform")).overrides, separator=","))
    Path("sweep/uniform").rename(Path("sweep", old))
    assert "not started" in shell.report("sweep").out
    assert sweep(shell, "policy=uniform,naive").count("finished before") == 1
    assert folders() == ["naive", old]


def test_optuna_minimises_the_regret_and_a_seeded_search_resumes(shell):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "horizon=20", "policy=ucb"]
    search += ["hydra.sweeper.sampler.seed=1", "policy.exploration.bonus=interval(0,9.0)"]
    sweep(shell, *search)
    regrets = {name: shell.summary(f"sweep/{name}")["regret_mean"] for name in folders()}
    assert len(set(regrets.values())) > 1
    assert all(
        name.startswith(f"00{n},bonus=") and len(name) < 18 for n, name in enumerate(regrets)
    )
    assert sweep(shell, *search).count("finished before") == 3
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert best["best_value"] == min(regrets.values())

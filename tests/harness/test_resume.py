import os
import resource
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from torchbandits.harness import config_path
from torchbandits.recipe import Recipe

pytestmark = pytest.mark.usefixtures("without_pictures")

TABLE = ["env=table", "env.path=rows.csv", "env.label=side", "features=mine"]
LOGISTIC = ("glm_ucb", "gloc", "log_ucb", "ofulog_r", "ol2m", "oracle")
FIXED_LENGTHS = {"etc": ["explore=6"], "ets": ["explore=6"]}  # by default they follow the horizon


def stopped_job(shell, name="SIGINT"):
    Path("signals").write_text(name)
    return shell.run(*shell.small, "env=stopping", "hydra.run.dir=job")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_stopped_job_resumes_to_the_same_figures(shell, name):
    shell.earlier_job("unbroken", "env=stopping")
    stopped = stopped_job(shell, name)
    assert stopped.code == 128 + getattr(signal, name)
    assert stopped.err.endswith("torchbandits resume=job\n")
    assert not Path("job/summary.json").exists()
    assert torch.load("job/last.ckpt", weights_only=True)["played"] == 5

    assert shell.run("resume=job").code == 0
    shell.assert_same_figures("job", "unbroken")
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["env.degree=4", "policy=evidence"],
        ["env=logistic", "policy=ofu_ecolog"],
        ["env=drifting", "policy=ts_ecolog"],
        [*TABLE, "policy=alexp"],
        [*TABLE, "policy=stacking", "env.shuffle=false", "delay=4", "batch=3"],
        ["env=logistic", "policy=ofu_ecolog", "batch=8"],
        ["env=catalogue", "env.items=6", "env.slate=2", "policy=evidence", "delay=5"],
    ],
)
def test_a_longer_horizon_equals_a_job_that_was_long_from_the_start(shell, arguments):
    arguments = [*arguments, "runs=2", "chart_points=4"]
    shell.play("long", *arguments, "horizon=30")
    shell.play("job", *arguments, "horizon=11")
    shell.play("job", "resume=job", "horizon=30")
    shell.assert_same_figures("job", "long")


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [path.stem for path in Path(config_path()).glob("policy/*.yaml")]
)
def test_every_policy_takes_late_rewards_and_resumes_exactly_or_is_refused(shell, policy):
    environment = ["env=logistic"] if policy in LOGISTIC else [*TABLE[:3], "features=linear"]
    arguments = [*environment, f"policy={policy}", "runs=2", "delay=3", "batch=2"]
    if policy in ("corral", "ed2rb"):
        assert "needs each reward" in shell.refusal(*arguments)
        return
    arguments += [f"policy.{each}" for each in FIXED_LENGTHS.get(policy, ())]
    shell.play("long", *arguments, "horizon=30")
    shell.play("job", *arguments, "horizon=11")
    shell.play("job", "resume=job", "horizon=30")
    shell.assert_same_figures("job", "long")


def test_resuming_into_another_folder_leaves_the_first(shell):
    shell.earlier_job("job")
    before = {path: content for path, content in shell.files().items() if "job" in path.parts}
    shell.job("copy", "resume=job")
    shell.assert_same_figures("job", "copy")
    assert before.items() <= shell.files().items()
    assert shell.run("resume=copy", "horizon=13").code == 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("seed=1", "seed=1"),
        ("runs=4", "runs=3"),
        ("env.grid=21", "env.grid=20"),
        ("policy=naive", "policy=alexp"),
        ("policy/exploration=greedy", "policy.exploration"),
        ("dtype=float64", "dtype"),
        ("delay=2", "delay=0"),
        ("horizon=11", "horizon"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_key(shell, change, named):
    shell.earlier_job("job")
    assert named in shell.refusal("resume=job", change)


def test_a_job_goes_on_with_the_defaults_that_it_began_with(shell, monkeypatch):
    arguments = [*TABLE, "policy=evidence", "runs=2"]
    shell.play("long", *arguments, "horizon=30")
    shell.play("job", *arguments, "horizon=11")
    resolve = Recipe.resolve

    def retuned(self, section, defaults):
        floats = {k: 2 * v for k, v in vars(defaults).items() if isinstance(v, float) and v < 0.5}
        return resolve(self, section, replace(defaults, **floats))

    monkeypatch.setattr(Recipe, "resolve", retuned)
    assert shell.play("fresh", *arguments, "horizon=30")["q"] != shell.summary("long")["q"]
    shell.play("job", "resume=job", "horizon=30")
    shell.assert_same_figures("job", "long")


def test_changed_data_is_refused(shell):
    shell.play("job", *TABLE, "policy=evidence", "horizon=5")
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("left", "right", 1))
    assert "env.path" in shell.refusal("resume=job", "horizon=9")


def test_only_a_finished_job_is_replaced(shell):
    stopped_job(shell)
    assert "go on with resume=" in shell.refusal(*shell.small, "hydra.run.dir=job")
    shell.run("resume=job")
    assert shell.job("job", "policy=naive")["policy"] == "naive"


def test_a_job_killed_before_its_first_checkpoint_starts_over(shell):
    shell.earlier_job("unbroken", "env=stopping")
    stopped_job(shell)
    Path("job/last.ckpt").unlink()
    assert shell.run("resume=job").code == 0
    shell.assert_same_figures("job", "unbroken")


def test_a_failed_write_leaves_the_last_checkpoint(shell):
    arguments = ["env=stopping", "env.degree=12", "policy=evidence", "runs=50", "horizon=12"]
    shell.play("unbroken", *arguments)
    Path("signals").write_text("SIGINT")
    shell.run(*arguments, "hydra.run.dir=job")
    good = Path("job/last.ckpt").read_bytes()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # writes past it fail as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, limits[1]))
    try:
        failed = shell.run("resume=job")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failed.code == 1
    assert "last.ckpt, so the last one stays" in failed.err
    assert "File too large" in failed.err
    assert Path("job/last.ckpt").read_bytes() == good
    assert not list(Path("job").glob(".*.part*"))

    assert shell.run("resume=job").code == 0
    shell.assert_same_figures("job", "unbroken")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("code_ran",)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:1000]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save({"format": 1, "x": MakesAFolder()}, path), "more than tensors"),
        (lambda path: torch.save({"format": 4}, path), "format 4"),
        (lambda path: torch.save(torch.ones(3), path), "not written by torchbandits"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_runs_no_code(shell, spoil, named):
    shell.earlier_job("job")
    spoil(Path("job/last.ckpt"))
    assert named in shell.refusal("resume=job")


def test_a_checkpoint_marked_as_from_a_gpu_loads_on_the_cpu(shell, monkeypatch):
    shell.earlier_job("unbroken", "env=stopping")
    with monkeypatch.context() as patch:
        patch.setattr("torch.serialization.location_tag", lambda storage: "cuda:0")
        stopped_job(shell)
    assert b"cuda:0" in Path("job/last.ckpt").read_bytes()
    assert shell.run("resume=job", "device=cpu").code == 0
    shell.assert_same_figures("job", "unbroken")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_job_moves_between_devices(shell, first, second):
    arguments = ["policy=evidence", "dtype=float64"]
    expected = shell.job("cpu", *arguments)["regret"]
    shell.job("job", *arguments, "horizon=6", f"device={first}")
    assert shell.run("resume=job", "horizon=12", f"device={second}").code == 0
    assert shell.summary("job")["regret"] == pytest.approx(expected)

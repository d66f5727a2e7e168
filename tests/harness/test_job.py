import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch
import yaml

from torchbandits import kernels
from torchbandits.environments import Legendre
from torchbandits.evaluation import Simulation
from torchbandits.harness import config_path, recorder
from torchbandits.policies.selection import ALEXP

pytestmark = pytest.mark.usefixtures("without_pictures")

# These studies have the environment and the policies of another, so only the slow tests run them.
LIKE = dict.fromkeys(["correlated", "demo", "scaling", "visited", "weights"], "orthogonal")
LIKE["kappa"] = "logistic"
DOUBLE = ["policy=evidence", "dtype=float64"]
TABLE = ["env=table", "env.path=rows.csv", "env.label=side", "policy=evidence", "horizon=20"]


@pytest.mark.parametrize("step_seconds", [0, 60])
def test_logging_leaves_the_figures_of_the_bare_loop(shell, monkeypatch, step_seconds):
    monkeypatch.setattr("torchbandits.harness.trainer.STEP_SECONDS", step_seconds)
    summary = shell.job("job", "seed=4")
    environment = Legendre(degree=4, grid=20, runs=3, seed=4, horizon=12)
    simulation = Simulation(ALEXP(environment.problem), environment)
    regret = torch.stack([simulation.play(1) for _ in range(12)], dim=1)

    assert summary["format"] == 1
    assert summary["regret"] == regret[:, -1].tolist()
    assert summary["regret_stderr"] == pytest.approx(float(regret[:, -1].std()) / 3**0.5)
    assert summary["models"] == list(environment.problem.layout.names)
    assert summary["q"] == pytest.approx(simulation.policy.weights().mean(0).tolist(), abs=1e-6)
    curves = np.load("job/curves.npz")
    assert curves["format"] == 1
    np.testing.assert_array_equal(curves["regret"], regret)
    np.testing.assert_allclose(curves["regret_mean"], regret.mean(0))
    true_weight = simulation.policy.weights()[range(3), environment.true_model()]
    assert curves["q/true_map"][-1] == pytest.approx(float(true_weight.mean()))


def test_a_job_says_little_and_names_the_tensorboard_command(shell):
    finished = shell.run(*shell.small)
    (folder,) = Path("outputs").glob("*/*")
    assert finished.err == ""
    assert len(finished.out.splitlines()) <= 4
    assert f"tensorboard --logdir {folder}" in finished.out


def test_dtype_reaches_the_state(shell):
    shell.earlier_job("job", *DOUBLE)
    state = torch.load("job/last.ckpt", weights_only=True)["simulation"]
    assert {value.dtype for value in state.values() if value.is_floating_point()} == {torch.float64}


def test_one_run_of_one_round(shell):
    summary = shell.job("job", "runs=1", "horizon=1")
    assert len(summary["regret"]) == 1
    assert summary["regret_stderr"] == 0


def test_the_torch_path_in_small_tiles_gives_the_same_regret(shell, monkeypatch):
    whole = shell.earlier_job("whole", *DOUBLE)
    monkeypatch.setattr(kernels, "in_threads", None)  # a kernel would now fail
    tiled = shell.job("tiled", *DOUBLE, "tile_megabytes=0.001", "kernels=false")
    assert tiled["regret"] == pytest.approx(whole["regret"])
    assert kernels.kernels_enabled()


def test_a_job_goes_on_along_the_other_path(shell):
    whole = shell.earlier_job("whole", *DOUBLE)
    shell.job("job", *DOUBLE, "kernels=false", "horizon=6")
    assert shell.run("resume=job", "kernels=true", "horizon=12").code == 0
    assert shell.summary("job")["regret"] == pytest.approx(whole["regret"])


def test_a_users_config_and_module_are_found_and_seeded(shell):
    assert shell.run(*TABLE, "features=mine", "hydra.run.dir=first").code == 0
    shell.play("second", *TABLE, "features=mine")
    assert shell.summary("first")["models"] == ["plain", "squares", "layer"]
    shell.assert_same_figures("first", "second")


def test_a_reward_module_follows_the_seed_alone(shell):
    reward = "env.function={_target_:torch.nn.Bilinear,_args_:[4,4,1]}"
    for folder in ("first", "second"):
        torch.rand(1)  # as in another process
        shell.play(folder, "env=function", reward, "features=linear", "policy=uniform", "horizon=3")
    shell.assert_same_figures("first", "second")


def test_values_reach_the_environment_as_typed(shell):
    rows = Path("rows.csv").read_text().replace("side", "${x}").replace(",", ";")
    Path("größe (1).csv").write_text(rows)
    arguments = ["env.path=größe (1).csv", "env.separator=;", r"env.label='\${x}'"]
    finished = shell.run(*TABLE, *arguments, "features=linear")
    assert finished.code == 0, finished.err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("polcy=alexp", "did you mean policy? The keys are batch, "),
        ("+dealy=10", "nothing reads dealy; did you mean delay?"),
        ("delay=-1", "delay must be"),
        ("batch=0", "batch must be"),
        ("delay=3 policy=ed2rb", "ED2RB needs each reward"),
        ("env=table env.path=rows.csv env.label=side env.shuffle=no", "env.shuffle must be"),
        ("policy=alex", "policy/alex"),
        ("policy=alexp,naive", "multirun"),
        ("horizon", "horizon"),
        ("horizon=0", "horizon"),
        ("horizon=2.5", "horizon"),
        ("horizon=${nothing}", "nothing"),
        ("runs=many", "runs"),
        ("seed=null", "seed"),
        ("dtype=half", "dtype"),
        ("device=tpu", "device"),
        ("device=cuda:99", "device=cpu"),
        ("compile=yes", "compile"),
        ("compile=true policy=uniform", "compile"),
        ("kernels=2", "kernels must be true or false"),
        ("tile_megabytes=0", "tile_megabytes"),
        ("~runs", "runs"),
        ("env.terms=-1", "terms"),
        ("+env.colour=red", "env.colour"),
        ("env=table env.path=rows.csv env.label=side +env.colour=red", "colour"),
        ("-m sed=0,1", "did you mean seed?"),
        ("env._target_=my_parts.Nothing", "env._target_"),
        ("features=random", "features"),
        ("resume=nowhere/deep", "nowhere/deep"),
        ("resume=conf", "job.json"),
        ("hydra.run.dir=rows.csv/job", "rows.csv"),
        ("--config-dir nowhere", "nowhere"),
        ("env=table", "env.path"),
        ("env=table env.path=missing.csv env.label=side", "missing.csv"),
        ("env=table env.path=rows.csv env.label=colour", "colour"),
        ("env=table env.path=rows.csv env.label=side policy=oracle", "oracle"),
        ("env=table env.path=rows.csv env.label=side +features.b._target_=my_parts.Broken", "NaN"),
        ("-m policy=alexp,alex", "policy/alex"),
        ("-m policy=alexp,naive horizon=0", "horizon"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(shell, arguments, named):
    line = shell.refusal(*arguments.split())
    assert named in line
    assert "HYDRA_FULL_ERROR" not in line  # that hint marks an error that nobody foresaw


def test_a_top_level_key_that_something_refers_to_is_taken(shell):
    assert shell.job("job", "+few=2", "runs=${few}", "policy=uniform")["runs"] == 2


def test_the_seconds_of_a_job_leave_out_rounds_that_load_code(shell, monkeypatch):
    """Each round takes a second by this clock, and loading takes a hundred."""
    clock, pay = SimpleNamespace(now=0.0), Legendre.pay

    def slow_pay(self, arm):
        clock.now += 1
        if clock.now == 1:
            monkeypatch.setitem(sys.modules, "a_slow_import", sys)
            clock.now += 100
        elif clock.now == 105:
            numba.njit(lambda: 0)()
            clock.now += 100
        return pay(self, arm)

    numba.njit(lambda: 0)()  # its first compilation imports modules too
    shell.earlier_job("warm", "policy=uniform")
    monkeypatch.setattr(Legendre, "pay", slow_pay)
    monkeypatch.setattr(recorder, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    assert shell.job("job", "policy=uniform")["loop_seconds"] == 10


def test_the_study_of_layers_finds_the_trained_ones_and_takes_another_network(shell):
    small = ["experiment=layers", "policy=evidence", "runs=2"]
    finished = shell.run(*small, "horizon=120", "hydra.sweep.dir=given")
    assert finished.code == 0, finished.err
    (folder,) = Path("given").glob("*/")
    summary = shell.summary(folder)
    alone = summary["single_map_regret"]
    assert len(alone) == 9
    assert min(alone, key=alone.get).startswith("net.epoch40")
    assert summary["models"][np.argmax(summary["q"])].startswith("net.epoch40")

    mine = [*small, "horizon=3", "features.net.network._target_=my_parts.network"]
    assert shell.run(*mine, "hydra.sweep.dir=mine").code == 0
    assert shell.summary(*Path("mine").glob("*/"))["models"] == ["net.1", "net.3"]
    assert "its layers are 0, 1, 2, 3" in shell.refusal(*mine, "features.net.layers=[7]")


def test_broken_yaml_is_named(shell):
    Path("conf/env/bad.yaml").write_text("terms: [1,\n")
    assert "bad.yaml" in shell.refusal("env=bad")


def test_a_config_hidden_by_a_packaged_one_is_refused(shell):
    Path("conf/env/legendre.yaml").write_text("terms: 5\n")
    assert "rename it" in shell.refusal()


def test_the_traceback_is_there_on_request(shell, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(ValueError, match="horizon"):
        shell.run("horizon=0")


def test_help_is_short_and_loads_no_torch(tmp_path):
    script = (
        "import atexit, sys; from torchbandits.harness.cli import main;"
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    command = [sys.executable, "-c", script, "--help"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert lines[-1] == "False"
    assert len(lines) < 35
    assert not list(tmp_path.iterdir())


def test_the_examples_in_the_help_compose(shell):
    lines = shell.run("--help").out.splitlines()
    examples = [line.strip().split("  ")[0] for line in lines if line.startswith("  torchbandits")]
    assert len(examples) >= 5
    for example in examples:
        arguments = [word.split(",")[0] for word in example.split()[1:] if word != "-m"]
        assert shell.run(*arguments, "--cfg", "job").code == 0, example


def test_the_top_level_keys_stay(shell):
    lines = shell.run("--cfg", "job").out.splitlines()
    keys = {line.split(":")[0] for line in lines if not line.startswith(" ")}
    assert keys == {
        *("env", "features", "policy", "horizon", "runs", "seed", "device", "dtype", "compile"),
        *("resume", "hindsight", "tile_megabytes", "threads", "chart_points", "checkpoint_seconds"),
        *("kernels", "delay", "batch", "preparation", "chart_spacing"),
    }


@pytest.mark.parametrize("study", LIKE)
def test_a_study_that_is_run_only_among_the_slow_tests_has_nothing_new(shell, study):
    def policies(name):
        config = yaml.safe_load(Path(config_path(), "experiment", f"{name}.yaml").read_bytes())
        return set(config["hydra"]["sweeper"]["params"]["policy"].split(","))

    assert policies(study) <= policies(LIKE[study])
    assert shell.run(f"experiment={study}", "--cfg", "job").code == 0


@pytest.mark.parametrize(
    "study",
    [
        pytest.param(path.stem, marks=[pytest.mark.slow] if path.stem in LIKE else [])
        for path in sorted(Path(config_path()).glob("experiment/*"))
        if path.stem not in ("confidence", "layers")  # they have tests of their own
    ],
)
def test_each_study_runs_all_its_jobs(shell, study):
    settings = ["scale=0.1", "exploration.scale=1", "rate=3", "epsilon=0.1", "confidence=1"]
    fewer = {"scaling": ["env.degree=3,4"], "neural": [f"policy.{each}" for each in settings]}
    fewer |= {"kappa": ["env.norm=1,8"], "traffic": ["delay=2", "features=linear"]}
    smaller = fewer.get(study, [])
    finished = shell.run(f"experiment={study}", "runs=2", "horizon=3", *smaller)
    assert finished.code == 0, finished.err
    assert len(list(Path("multirun").rglob("summary.json"))) >= 3
    assert "Left out" not in finished.out

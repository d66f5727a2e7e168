"""The commands work from a fresh environment outside the checkout, with no extras."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
LOG = """
from torchbandits import Bandit
with Bandit(["a", "b"], policy="uniform", log="log.csv") as bandit:
    for step in range(200):
        decision = bandit.choose([step % 7, step % 3])
        bandit.learn(decision.id, decision.arm == "ab"[step % 7 > 3])
"""


def run(*command, cwd=None, check=True):
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert not check or finished.returncode == 0, finished.stderr
    return finished


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(os.environ.get("INSTALL_PYTHON", sys.executable), "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture(params=["wheel", "git"])
def requirement(request, tmp_path):
    if request.param == "git":
        return f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
    return next((tmp_path / "dist").glob("*.whl"))


def test_all_commands_run(scripts, requirement, tmp_path):
    run(scripts / "pip", "uninstall", "--yes", "torchbandits")
    run(scripts / "pip", "install", requirement)
    work = shutil.copytree(ROOT / "tests/harness/users_files", tmp_path / "work")
    command = scripts / "torchbandits"

    assert "regret" in run(command, cwd=work).stdout
    table = ["env=table", "env.path=rows.csv", "env.label=side", "features=mine", "runs=2"]
    run(command, "-m", *table, "policy=evidence,alexp", "hydra.sweep.dir=sweep", cwd=work)
    summary = json.loads(next(work.glob("sweep/*/summary.json")).read_text())
    assert "squares" in summary["models"]
    assert "evidence" in run(scripts / "torchbandits-report", "sweep", cwd=work).stdout
    run(scripts / "python", "-c", LOG, cwd=work)
    assert "linear" in run(scripts / "torchbandits-rank", "log.path=log.csv", cwd=work).stdout

    assert "torchbandits[digits]" in run(command, "env=digits", cwd=work, check=False).stderr
    assert list(scripts.parent.glob("lib/*/site-packages/torchbandits/py.typed"))

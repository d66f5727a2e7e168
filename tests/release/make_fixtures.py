"""Store files with version 0.1.0, and record what that version goes on to do with them.

It has to import the package of commit 7d2ffd4. From the root of the repository:

    old=$(mktemp -d) && git archive 7d2ffd4 | tar -x -C "$old"
    PYTHONPATH="$old" .venv/bin/python tests/release/make_fixtures.py [NAME ...]

Each name in `cases.py` gives an archive in `fixtures/`. With no names, all are made again.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import cases
import torch

import torchbandits
from torchbandits import Bandit
from torchbandits.harness import cli

TESTS = Path(__file__).resolve().parents[1]
USERS_FILES = TESTS / "harness" / "users_files"


def make_bandit(name):
    case = cases.BANDITS[name]
    bandit, decision = case.begin()
    bandit.save("bandit.safetensors")
    pending = decision.id, decision.arm
    loaded = Bandit.load("bandit.safetensors", case.maps())
    expected = {"pending": pending, "weights": loaded.weights(), "waiting": loaded.pending}
    return ["bandit.safetensors"], expected | {"rounds": case.go_on(loaded, pending)}


def make_log(name):
    bandit, _ = cases.LOGS[name].begin(log="log.csv")
    bandit.close()
    return ["log.csv"], {}


def make_job(name):
    shutil.copytree(USERS_FILES, ".", dirs_exist_ok=True)
    with tarfile.open(cases.FIXTURES / "log.tar.xz") as archive:
        archive.extract("log.csv", filter="data")
    run(*cases.JOBS[name], "runs=2", f"horizon={cases.SAVED_HORIZON}", "hydra.run.dir=job")
    run("resume=job", f"horizon={cases.HORIZON}", "hydra.run.dir=longer")
    summary = json.loads(Path("longer/summary.json").read_text(encoding="utf-8"))
    files = [f"job/{file}" for file in ("job.json", "last.ckpt", "summary.json", "curves.npz")]
    files += ["rows.csv"] if "env=table" in cases.JOBS[name] else []
    return files, {key: summary[key] for key in ("regret", "models", "q") if key in summary}


def run(*arguments):
    sys.argv = ["torchbandits", "device=cpu", *arguments]
    cli.main()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    if Path(torchbandits.__file__).is_relative_to(TESTS.parent):
        sys.exit(__doc__)
    torch.set_num_threads(1)
    makers = dict.fromkeys(cases.BANDITS, make_bandit) | dict.fromkeys(cases.LOGS, make_log)
    makers |= dict.fromkeys(cases.JOBS, make_job)
    for name in sys.argv[1:] or makers:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            files, expected = makers[name](name)
            Path("expected.json").write_text(json.dumps(expected), encoding="utf-8")
            with tarfile.open(cases.FIXTURES / f"{name}.tar.xz", "w:xz") as archive:
                for file in [*files, "expected.json"]:
                    archive.add(file, filter=anonymous)


if __name__ == "__main__":
    main()

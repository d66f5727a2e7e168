"""Store files with version 0.2.0, and record what that version shows when it opens them.

It has to import the package of commit f9e38d8. From the root of the repository:

    old=$(mktemp -d) && git archive f9e38d8 | tar -x -C "$old"
    PYTHONPATH="$old" .venv/bin/python tests/release/make_fixtures.py

The archives of 0.1.0 were made by this script as that commit has it. What 0.2.0 shows for their
bandits is recorded beside them, in `shown.json`.
"""

import json
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import chdir, closing, contextmanager
from pathlib import Path

import cases
import torch

import torchbandits
from torchbandits import Bandit
from torchbandits.harness import cli

TESTS = Path(__file__).resolve().parents[1]
USERS_FILES = TESTS / "harness" / "users_files"


def make_bandit(case):
    pending = case.begin(bandit := case.make())
    bandit.save("bandit.safetensors")
    return ["bandit.safetensors"], {"pending": pending} | shown_by_file(case)


def shown_by_file(case):
    bandit = Bandit.load("bandit.safetensors", case.maps())
    live = bandit._keeper.live
    live.adapts_on_choice = False  # or the probes themselves would move a 0.1.0 file's statistics
    history = [example.reward for example in live.history.memory]
    return {"history": history} | case.shown(bandit)


def make_store(case):
    """Its journal has a change of arms and an expiry, and rewards that no snapshot holds."""
    with case.make(store="store.db", max_pending=1, expired_reward=0) as bandit:
        bandit.add_arm("d", cost=0.5 if "costs" in case.arguments else None)
        for step in range(2):
            case.choose(bandit, 4000 + step)
    with case.make(store="store.db") as bandit:
        pending = case.begin(bandit)
    with closing(sqlite3.connect("store.db")) as database:
        database.execute("VACUUM INTO 'copy.db'")
    with case.make(store="copy.db") as bandit:
        return ["store.db"], {"pending": pending} | case.shown(bandit)


def make_log(case):
    with case.make(log="log.csv") as bandit:
        case.begin(bandit)
    return ["log.csv"], {}


def make_job(overrides):
    shutil.copytree(USERS_FILES, ".", dirs_exist_ok=True)
    run(*overrides, "runs=2", f"horizon={cases.SAVED_HORIZON}", "hydra.run.dir=job")
    run("resume=job", f"horizon={cases.HORIZON}", "hydra.run.dir=longer")
    summary = json.loads(Path("longer/summary.json").read_text(encoding="utf-8"))
    files = [f"job/{file}" for file in ("job.json", "last.ckpt", "summary.json", "curves.npz")]
    files += ["rows.csv"] if "env=table" in overrides else []
    return files, {key: summary[key] for key in ("regret", "models", "q") if key in summary}


def run(*arguments):
    sys.argv = ["torchbandits", "device=cpu", *arguments]
    cli.main()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


@contextmanager
def in_a_new_folder():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield


def main():
    if Path(torchbandits.__file__).is_relative_to(TESTS.parent):
        sys.exit(__doc__)
    torch.set_num_threads(1)
    shown = {}
    for name, case in cases.FIRST_BANDITS.items():
        with in_a_new_folder(), tarfile.open(cases.FIXTURES / f"0.1.0/{name}.tar.xz") as archive:
            archive.extractall(filter="data")
            shown[name] = shown_by_file(case)
    (cases.FIXTURES / "0.1.0/shown.json").write_text(json.dumps(shown), encoding="utf-8")
    for make, prefix, table in [
        (make_bandit, "", cases.SECOND_BANDITS),
        (make_store, "", cases.STORES),
        (make_log, "", cases.SECOND_LOGS),
        (make_job, "job_", cases.SECOND_JOBS),
    ]:
        for name, case in table.items():
            with in_a_new_folder():
                files, expected = make(case)
                Path("expected.json").write_text(json.dumps(expected), encoding="utf-8")
                with tarfile.open(cases.FIXTURES / f"0.2.0/{prefix}{name}.tar.xz", "w:xz") as out:
                    for file in [*files, "expected.json"]:
                        out.add(file, filter=anonymous)


if __name__ == "__main__":
    main()

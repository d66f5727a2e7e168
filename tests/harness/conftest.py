import copy
import json
import logging
import shutil
import signal
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.hydra import Hydra
from omegaconf import grammar_parser

from torchbandits import run
from torchbandits.harness import cli, report
from torchbandits.harness.escape import for_folder
from torchbandits.kernels import NOTICE

SMALL = ["env.degree=4", "env.grid=20", "runs=3", "horizon=12", "device=cpu"]
USERS_FILES = Path(__file__).with_name("users_files")

parse_once = cache(grammar_parser.parse)
loaded_configs = {}


@dataclass
class Finished:
    code: int
    out: str
    err: str


class Shell:
    """Runs the commands in this process, in a user's working folder."""

    small = SMALL

    def __init__(self, monkeypatch, capsys, kept_jobs):
        self.monkeypatch, self.capsys, self.kept_jobs = monkeypatch, capsys, kept_jobs

    def call(self, main, *arguments):
        self.monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        try:
            main()
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        out, err = self.capsys.readouterr()
        return Finished(code, out, err.replace(NOTICE, ""))  # only the first run has it

    def run(self, *arguments):
        return self.call(cli.main, *arguments)

    def report(self, *arguments):
        return self.call(report.main, *arguments)

    def job(self, folder, *arguments):
        """A small job that must succeed."""
        return self.play(folder, *SMALL, *arguments)

    def play(self, folder, *arguments):
        """Through `run`, which spares most of Hydra's time."""
        run(f"hydra.run.dir={folder}", *arguments, progress=False)
        self.capsys.readouterr()
        return self.summary(folder)

    def earlier_job(self, folder, *arguments):
        """The same, for a test that only needs its files. It is played once for all of those."""
        kept = self.kept_jobs / for_folder(" ".join(arguments))
        if kept.exists():
            shutil.copytree(kept, folder)
        else:
            self.job(folder, *arguments)
            shutil.copytree(folder, kept)
        return self.summary(folder)

    def refusal(self, *arguments, main=cli.main):
        """The one line of a command that must fail and leave every file as it was."""
        before = self.files()
        finished = self.call(main, *arguments)
        assert finished.code == 1
        assert len(finished.err.splitlines()) == 1, finished.err
        assert self.files() == before
        return finished.err

    @staticmethod
    def files():
        paths = (path for path in Path().rglob("*") if "__pycache__" not in path.parts)
        return {path: path.is_file() and path.read_bytes() for path in paths}

    @staticmethod
    def summary(folder):
        return json.loads(Path(folder, "summary.json").read_text(encoding="utf-8"))

    def assert_same_figures(self, one, other):
        timing = {"loop_seconds": None}
        assert self.summary(one) | timing == self.summary(other) | timing
        curves = [dict(np.load(Path(folder, "curves.npz"))) | timing for folder in (one, other)]
        np.testing.assert_equal(*curves)


@pytest.fixture(scope="session")
def kept_jobs(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture
def quicker_hydra(monkeypatch):
    """Hydra takes most of a small job's time: it reads each file anew, and composes twice."""
    get_mode, load_config = Hydra.get_mode, ConfigRepository.load_config
    load_sweep_config = ConfigLoaderImpl.load_sweep_config

    def mode_if_it_can_be_set(self, config_name, overrides):
        can_be_set = any(each.startswith(("experiment=", "hydra.mode=")) for each in overrides)
        can_be_set |= config_name not in ("config", "rank")
        return get_mode(self, config_name, overrides) if can_be_set else None

    def read_once(self, config_path):
        folders = [source.path for source in self.sources if source.scheme() == "file"]
        files = [Path(folder, config_path.removesuffix(".yaml") + ".yaml") for folder in folders]
        key = config_path, *(file.read_bytes() for file in files if file.is_file())
        if key not in loaded_configs:
            loaded_configs[key] = load_config(self, config_path)
        return copy.deepcopy(loaded_configs[key])

    def shallow(self, delegate):
        self.delegate, self.cache = copy.copy(delegate), {}

    def compose_once(self, master_config, overrides):
        """A sweep composes each job to plan it, and again to launch it."""
        composed = vars(self).setdefault("composed", {})
        if tuple(overrides) in composed:
            return composed.pop(tuple(overrides))
        composed[tuple(overrides)] = load_sweep_config(self, master_config, overrides)
        return composed[tuple(overrides)]

    monkeypatch.setattr(ConfigRepository, "load_config", read_once)
    monkeypatch.setattr(CachingConfigRepository, "__init__", shallow)
    monkeypatch.setattr(ConfigLoaderImpl, "load_sweep_config", compose_once)
    monkeypatch.setattr(Hydra, "get_mode", mode_if_it_can_be_set)
    monkeypatch.setattr("omegaconf.base.parse", parse_once)


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys, kept_jobs, quicker_hydra):
    shutil.copytree(USERS_FILES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    handlers, level = logging.root.handlers.copy(), logging.root.level
    # A process that a shell starts in the background ignores Ctrl-C, and so do its children.
    on_sigint = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield Shell(monkeypatch, capsys, kept_jobs)
    signal.signal(signal.SIGINT, on_sigint)
    logging.root.handlers, logging.root.level = handlers, level
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.fixture
def without_pictures(monkeypatch):
    """Drawing takes longer than a small job's rounds."""
    for method in ("write_weights", "write_pictures"):
        monkeypatch.setattr(f"torchbandits.harness.charts.Charts.{method}", lambda _: None)
    monkeypatch.setattr("torchbandits.harness.reports.figures.save_figures", lambda *_: [])

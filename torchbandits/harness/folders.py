"""Naming output folders, and removing one that was made for a command that then failed."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from torchbandits.harness.records import FAILURE, PLAN, SWEEP, split_override
from torchbandits.harness.sweeps import Plan, job_folder

GRID_SWEEPER = "hydra_plugins.torchbandits_grid.GridSweeper"


class Destination(Callback):
    """Notes where the running command writes. Hydra makes the instance, so the class keeps it."""

    folder: ClassVar[Path | None] = None
    is_sweep: ClassVar[bool] = False
    _new: ClassVar[list[Path]] = []  # the folder and its parents that did not exist, deepest first

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        self._note(Path(str(config.hydra.run.dir)), is_sweep=False)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self._note(Path(str(config.hydra.sweep.dir)), is_sweep=True)
        if config.hydra.sweeper._target_ != GRID_SWEEPER:  # that one writes a fuller plan
            with suppress(OSError):  # the sweeper is about to fail on this folder, and say why
                _open_plan(config.hydra).save(Path(str(config.hydra.sweep.dir)))

    @classmethod
    def _note(cls, folder: Path, is_sweep: bool) -> None:
        cls.folder, cls.is_sweep = folder, is_sweep
        cls._new = [path for path in (folder, *folder.parents) if not path.exists()]

    @classmethod
    def forget(cls) -> None:
        cls.folder, cls.is_sweep, cls._new = None, False, []

    @classmethod
    def remove_if_unused(cls) -> None:
        """Remove the folders that this command made, if no job got as far as starting in them."""
        if cls.folder not in cls._new or cls.folder is None:
            return
        files = (item for item in cls.folder.rglob("*") if item.is_file())
        if all(file.name in (SWEEP, PLAN, FAILURE) for file in files):
            shutil.rmtree(cls.folder, ignore_errors=True)
            with suppress(OSError):  # another command may be using a parent by now
                for parent in cls._new[1:]:
                    parent.rmdir()


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("resumed_or", _resumed_or, replace=True)
    OmegaConf.register_new_resolver("job_name", _job_name, replace=True)


def _resumed_or(resume: object, fresh: str) -> str:
    return fresh if resume is None else str(resume)


def _job_name(_root_: DictConfig) -> str:
    hydra = _root_.hydra
    return job_folder(Path(str(hydra.sweep.dir)), task_overrides(hydra), hydra.job.num)


def _open_plan(hydra_config: Any) -> Plan:
    """The keys that a sweeper will vary, with values that are not known yet."""
    listed = [f"{key}={value}" for key, value in (hydra_config.sweeper.get("params") or {}).items()]
    overrides = OverridesParser.create().parse_overrides(listed + task_overrides(hydra_config))
    swept = (item.key_or_group for item in overrides if item.is_sweep_override())
    return Plan({split_override(key)[0]: [] for key in swept}, jobs=[])


def task_overrides(hydra_config: Any) -> list[str]:
    """As they were typed: `${x}` in one of them is not looked up."""
    overrides = OmegaConf.to_container(hydra_config.overrides.task, resolve=False)
    return [str(override) for override in overrides or ()]

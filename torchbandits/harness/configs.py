"""Where configs are found, the user's own included, and how a command hands over to Hydra."""

import argparse
import filecmp
import gc
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchbandits.harness import config_path
from torchbandits.harness.errors import listing
from torchbandits.harness.records import FAILURE, PLAN, SWEEP, TOP_LEVEL_KEYS, Job, split_override
from torchbandits.harness.sweeps import job_folder, parsed, save_plan, sweep_overrides

_USERS_CONFIGS = Path("conf")
_PASSWORD = re.compile(r"postgres\S*://(?:[^:/@]*:.*@|.*[?&]password=)")
GRID_SWEEPER = "hydra_plugins.torchbandits_grid.GridSweeper"


class _TaskError(BaseException):
    """Carries an error past Hydra, which would print a line of its own for an `Exception`."""


class Destination(Callback):
    """Notes where the running command writes. Hydra makes the instance, so the class keeps it."""

    folder: ClassVar[Path | None] = None
    is_sweep: ClassVar[bool] = False
    new: ClassVar[list[Path]] = []  # the folder and its parents that did not exist, deepest first

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        self._note(config.hydra.run.dir, is_sweep=False)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        folder = self._note(config.hydra.sweep.dir, is_sweep=True)
        if config.hydra.sweeper._target_ != GRID_SWEEPER:  # that one writes a fuller plan
            with suppress(OSError):  # the sweeper is about to fail on this folder, and say why
                save_plan(folder, [], _swept(sweep_overrides(OmegaConf.to_container(config.hydra))))

    @classmethod
    def _note(cls, name: object, is_sweep: bool) -> Path:
        cls.folder, cls.is_sweep = Path(str(name)), is_sweep
        cls.new = [path for path in (cls.folder, *cls.folder.parents) if not path.exists()]
        return cls.folder

    @classmethod
    def remove_if_unused(cls) -> None:
        """Remove the folders that this command made, if no job got as far as starting in them."""
        notes = SWEEP, PLAN, FAILURE
        if cls.new and all(item.is_dir() or item.name in notes for item in cls.new[0].rglob("*")):
            shutil.rmtree(cls.new[0], ignore_errors=True)
            with suppress(OSError):  # another command may be using a parent by now
                for parent in cls.new[1:]:
                    parent.rmdir()


def run_with_hydra(task: Callable[[DictConfig], object], config_name: str) -> None:
    """Compose the command line and call `task`. A `conf` folder here is searched as well."""

    @wraps(task)
    def hiding_errors(config: DictConfig) -> object:
        try:
            return task(config)
        except Exception as error:
            raise _TaskError(error) from None

    typed = sys.argv
    _refuse_passwords(*typed)
    _register_resolvers()
    Destination.folder, Destination.is_sweep, Destination.new = None, False, []
    try:
        sys.argv = [typed[0], *_for_hydra(typed[1:], config_name)]
        hydra.main(config_path(), config_name, version_base="1.3")(hiding_errors)()
    except BaseException as error:
        Destination.remove_if_unused()
        if isinstance(error, _TaskError):
            raise error.args[0] from error.args[0].__cause__
        raise
    finally:
        sys.argv = typed


def compose(
    overrides: Sequence[str], config_name: str = "config", users: Path = _USERS_CONFIGS
) -> DictConfig:
    """One job's config with its `hydra` node, as the command would compose it."""
    _refuse_passwords(*overrides)
    _register_resolvers()
    first, second = config_path(), str(users.resolve())
    file = f"{config_name.removesuffix('.yaml')}.yaml"
    if (users / file).exists() and not Path(first, file).exists():
        first, second = second, first  # Hydra seeks the primary config only in the first
    search = [f"hydra.searchpath=[{_quoted(f'file://{second}')}]"] * users.is_dir()
    outer = GlobalHydra.instance().hydra  # the caller may be a Hydra program too
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(first, version_base="1.3"):
            words = [*search, *map(_quoted_if_needed, overrides)]
            return hydra.compose(config_name, words, return_hydra_config=True)
    finally:
        GlobalHydra.instance().hydra = outer


def asked_job(config: DictConfig, hydra_config: Any) -> Job:
    """The job that a composed config describes. A top-level key that nothing reads is refused."""
    prepare_task(config, hydra_config)
    keys = [str(key) for key in config if key not in ("hydra", "resume")]
    if unknown := [key for key in keys if key not in TOP_LEVEL_KEYS]:
        written = str([OmegaConf.to_container(node) for node in (config, hydra_config)])
        for key in unknown:
            if not re.search(rf"\$\{{([^}}]*[:, ])?\.*{re.escape(key)}\b", written):
                raise ValueError(f"nothing reads {key}; {listing(key, TOP_LEVEL_KEYS)}")
    resolved = {key: config[key] for key in keys}
    for key, node in resolved.items():
        if OmegaConf.is_config(node):
            resolved[key] = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    choices = {
        group: option
        for group, option in hydra_config.runtime.choices.items()
        if option is not None and not group.startswith("hydra/")
    }
    return Job(resolved, choices, task_overrides(hydra_config))


def task_overrides(hydra_config: Any) -> list[str]:
    """As they were typed: `${x}` in one of them is not looked up."""
    return list(map(str, OmegaConf.to_container(hydra_config.overrides.task, resolve=False) or ()))


def _register_resolvers() -> None:
    def resumed_or(resume: object, fresh: str) -> str:
        return fresh if resume is None else str(resume)

    def job_name(_root_: DictConfig) -> str:
        node = _root_.hydra
        return job_folder(Path(str(node.sweep.dir)), task_overrides(node), node.job.num)

    for resolver in (resumed_or, job_name):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)


def _refuse_passwords(*values: object) -> None:
    if any(_PASSWORD.search(str(value)) for value in values):
        raise ValueError(
            "a command saves its config, so leave the password out of the URL: "
            "put it in PGPASSWORD or in ~/.pgpass"
        )


def _for_hydra(arguments: list[str], config_name: str) -> list[str]:
    """The command line as Hydra is to read it.

    Before a sweep, Hydra tries each key of one value on the default policy and environment, which
    may lack it. So under a group that is swept, such a key becomes a sweep of one value.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--config-name", "-cn", default=config_name)
    options = parser.parse_known_args(arguments)[0]
    arguments = [_quoted_if_needed(argument) for argument in arguments]
    words = [word for word in arguments if "=" in word and word[0] != "-"]
    nested = [word for word in words if re.match(r"(?!hydra\b)\w+[./][^=]+=", word)]
    if nested and not {"--cfg", "-c"} & set(arguments):
        swept, study = _swept(parsed(words)), [w for w in words if w.startswith("experiment=")]
        if (study or options.config_name != config_name) and "experiment" not in swept:
            named = compose(study, options.config_name, options.config_dir or _USERS_CONFIGS).hydra
            if named.mode == RunMode.MULTIRUN or {"-m", "--multirun"} & set(arguments):
                swept += [split_override(key)[0] for key in named.sweeper.get("params") or ()]
        groups = ("",) if "experiment" in swept else tuple(f"{key}." for key in swept)
        for word in nested:
            if split_override(word)[0].startswith(groups) and not _swept(parsed([word])):
                arguments[arguments.index(word)] = word.replace("=", "=choice(", 1) + ")"
    search = options.config_dir is None and _USERS_CONFIGS.is_dir()
    return [f"--config-dir={_USERS_CONFIGS}"] * search + arguments


def _swept(overrides: list[Override]) -> list[str]:
    return [split_override(each.key_or_group)[0] for each in overrides if each.is_sweep_override()]


def prepare_task(config: DictConfig, hydra_config: Any) -> None:
    """Let `_target_` name modules of the working folder.

    A user's config with the name of a packaged one is refused, since Hydra would ignore it.
    """
    _refuse_passwords(*(OmegaConf.select(config, f"{key}.path") for key in ("env", "log")))
    runtime = hydra_config.runtime
    if runtime.cwd not in sys.path:
        sys.path.append(runtime.cwd)
    folders = [Path(source.path) for source in runtime.config_sources if source.schema == "file"]
    for group, option in runtime.choices.items():
        candidates = (folder / group.partition("@")[0] / f"{option}.yaml" for folder in folders)
        files = [file for file in candidates if file.is_file()]
        for hidden in files[1:]:
            if not filecmp.cmp(files[0], hidden, shallow=False):
                raise ValueError(f"{hidden} is hidden by a packaged config of that name; rename it")


def _quoted_if_needed(argument: str) -> str:
    """Hydra's grammar rejects `path=my data.csv`, `label=größe` and `separator=;` unquoted."""
    key, equals, value = argument.partition("=")
    if argument.startswith("-") or not equals:
        return argument
    try:
        parsed([argument])
    except OverrideParseException:
        return f"{key}={_quoted(value)}"
    return argument


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def fast_imports() -> Iterator[None]:
    """Pause the garbage collector, which would scan the new modules many times and free nothing."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()

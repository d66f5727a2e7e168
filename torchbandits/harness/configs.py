"""Where configs are found, the user's own included, and how a command hands over to Hydra."""

import argparse
import filecmp
import gc
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchbandits.harness import config_path
from torchbandits.harness.errors import listing
from torchbandits.harness.folders import Destination, register_resolvers, task_overrides
from torchbandits.harness.records import TOP_LEVEL_KEYS, Job, split_override

_USERS_CONFIGS = Path("conf")
_PASSWORD = re.compile(r"postgres\S*://(?:[^:/@]*:.*@|.*[?&]password=)")


class _TaskError(BaseException):
    """Carries an error past Hydra, which would print a line of its own for an `Exception`."""


def run_with_hydra(task: Callable[[DictConfig], object], config_name: str) -> None:
    """Compose the command line and call `task`. A `conf` folder here is searched as well."""
    typed = sys.argv
    _refuse_passwords(*typed)
    register_resolvers()
    Destination.forget()
    try:
        sys.argv = [typed[0], *_for_hydra(typed[1:], config_name)]
        hydra.main(config_path(), config_name, version_base="1.3")(_hiding_errors(task))()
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
    register_resolvers()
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
    use_working_folder(hydra_config)
    _refuse_passwords(OmegaConf.select(config, "env.path"))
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
    given = dict(word.split("=", 1) for word in arguments if "=" in word and word[0] != "-")
    nested = [key for key in given if re.fullmatch(r"(?!hydra\b)\w+[./].+", key)]
    swept = _swept(given) if nested else []
    is_named = "experiment" in given or options.config_name != config_name
    if nested and is_named and "experiment" not in swept:
        study = [f"experiment={given['experiment']}"] if "experiment" in given else []
        named = compose(study, options.config_name, options.config_dir or _USERS_CONFIGS).hydra
        if named.mode == RunMode.MULTIRUN or {"-m", "--multirun"} & set(arguments):
            swept += [split_override(key)[0] for key in named.sweeper.get("params") or ()]
    groups = ("",) if "experiment" in swept else tuple(f"{key}." for key in swept)
    if not {"--cfg", "-c"} & set(arguments):
        for key in nested:
            if split_override(key)[0].startswith(groups) and not _swept({key: given[key]}):
                arguments[arguments.index(f"{key}={given[key]}")] = f"{key}=choice({given[key]})"
    search = options.config_dir is None and _USERS_CONFIGS.is_dir()
    return [f"--config-dir={_USERS_CONFIGS}"] * search + arguments


def _swept(given: Mapping[str, str]) -> list[str]:
    overrides = OverridesParser.create().parse_overrides([f"{k}={v}" for k, v in given.items()])
    return [split_override(each.key_or_group)[0] for each in overrides if each.is_sweep_override()]


def _hiding_errors(task: Callable[[DictConfig], object]) -> Callable[[DictConfig], object]:
    @wraps(task)
    def wrapped(config: DictConfig) -> object:
        try:
            _refuse_passwords(*(OmegaConf.select(config, f"{key}.path") for key in ("env", "log")))
            return task(config)
        except Exception as error:
            raise _TaskError(error) from None

    return wrapped


def use_working_folder(hydra_config: Any = None) -> None:
    """Let `_target_` name modules of the working folder. None takes the running task's.

    A user's config with the name of a packaged one is refused, since Hydra would ignore it.
    """
    runtime = (hydra_config or HydraConfig.get()).runtime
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
        OverridesParser.create().parse_overrides([argument])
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

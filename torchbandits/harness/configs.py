"""Where configs are found, the user's own included, and how a command hands over to Hydra."""

import filecmp
import re
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import ConfigCompositionException, OverrideParseException
from omegaconf import DictConfig, OmegaConf

from torchbandits.harness.folders import Destination, register_resolvers

_USERS_CONFIGS = Path("conf")
_PASSWORD = re.compile(r"postgres\S*://(?:[^:/@]*:.*@|.*[?&]password=)")


class _TaskError(BaseException):
    """Carries an error past Hydra, which would print a line of its own for an `Exception`."""


def config_path() -> str:
    """The packaged `conf` folder if there is one, else the checkout's."""
    package = Path(__file__).resolve().parents[1]
    packaged = package / "conf"
    return str(packaged if packaged.is_dir() else package.parent / "conf")


def run_with_hydra(task: Callable[[DictConfig], object], config_name: str) -> None:
    """Compose the command line and call `task`. A `conf` folder here is searched as well."""
    arguments = sys.argv
    _refuse_passwords(*arguments)
    chosen = any(argument.startswith(("--config-dir", "-cd")) for argument in arguments)
    search = [f"--config-dir={_USERS_CONFIGS}"] if _USERS_CONFIGS.is_dir() and not chosen else []
    sys.argv = [arguments[0], *search, *map(_quoted_if_needed, arguments[1:])]
    register_resolvers()
    Destination.forget()
    try:
        _start(hydra.main(config_path(), config_name, version_base="1.3")(_hiding_errors(task)))
    except BaseException as error:
        Destination.remove_if_unused()
        if isinstance(error, _TaskError):
            raise error.args[0] from error.args[0].__cause__
        raise
    finally:
        sys.argv = arguments


def _refuse_passwords(*values: object) -> None:
    if any(_PASSWORD.search(str(value)) for value in values):
        raise ValueError(
            "a command saves its config, so leave the password out of the URL: "
            "put it in PGPASSWORD or in ~/.pgpass"
        )


def _start(command: Callable[[], None]) -> None:
    """Before a sweep, Hydra tries each key of one value on the default policy and environment.

    If that fails, such keys are given as sweeps of one value, so the jobs' own configs decide.
    """
    try:
        command()
    except ConfigCompositionException as refusal:
        arguments = [sys.argv[0], *map(_as_sweep_if_nested, sys.argv[1:])]
        if Destination.is_sweep or arguments == sys.argv:
            raise
        sys.argv = arguments
        try:
            command()
        except ConfigCompositionException:
            if Destination.is_sweep:
                raise
            raise refusal from None


def _as_sweep_if_nested(argument: str) -> str:
    key, equals, value = argument.partition("=")
    if not (equals and re.fullmatch(r"(?!hydra\b)\w+[./].+", key)):
        return argument
    (override,) = OverridesParser.create().parse_overrides([argument])
    return argument if override.is_sweep_override() else f"{key}=choice({value})"


def _hiding_errors(task: Callable[[DictConfig], object]) -> Callable[[DictConfig], object]:
    @wraps(task)
    def wrapped(config: DictConfig) -> object:
        try:
            _refuse_passwords(*(OmegaConf.select(config, f"{key}.path") for key in ("env", "log")))
            return task(config)
        except Exception as error:
            raise _TaskError(error) from None

    return wrapped


def use_working_folder() -> None:
    """Let `_target_` name modules of the working folder. Call it inside a Hydra task.

    A user's config with the name of a packaged one is refused, since Hydra would ignore it.
    """
    runtime = HydraConfig.get().runtime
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
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return argument

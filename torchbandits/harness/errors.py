"""How a command ends badly: one line on standard error, and a non-zero exit.

The library names an argument or a class as Python does, between backticks: "set `header=False`".
A command prints that as the override to type: "set env.header=false".
"""

import difflib
import os
import re
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import yaml
from hydra.errors import ConfigCompositionException, HydraException, InstantiationException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from torchbandits.harness import config_path

_FULL_ERROR = "HYDRA_FULL_ERROR"
_EXPLAINED = (ValueError, OSError, ImportError, HydraException, OmegaConfBaseException)

TOP_LEVEL = ("policy", "device")
# Names whose counterpart is neither a key nor an environment.
OTHER_NAMES = {
    "rank_maps": "torchbandits-rank",
    "compile_rounds": "compile=true",
    "features=random_maps()": "features=random",
    "features=text_maps()": "features=text",
    "map=NAME": "policy.map=NAME",
    "Oracle": "policy=oracle",
}

# Users' text is shown between quotes, and is matched first so that it stays as it is.
_QUOTED_OR_NAME = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")|`([^`]+)`""")


@contextmanager
def one_line_errors(command: str, section: str = "env") -> Iterator[None]:
    """Wrap a command's `main`. With HYDRA_FULL_ERROR=1, tracebacks are shown after all."""
    wants_traceback = os.environ.get(_FULL_ERROR) == "1"
    os.environ[_FULL_ERROR] = "1"  # Hydra then raises, and prints nothing of its own
    on_sigterm = signal.signal(signal.SIGTERM, _exit_on_signal)
    # TensorBoard's writer fails in a thread, as on a full disk, and raises that again in ours.
    on_thread_error = threading.excepthook
    threading.excepthook = lambda e: issubclass(e.exc_type, OSError) or on_thread_error(e)
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except Exception as error:
        if wants_traceback:
            raise
        print(f"{command}: {describe(error, section)}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
        threading.excepthook = on_thread_error
        if not wants_traceback:
            del os.environ[_FULL_ERROR]


def describe(error: BaseException, section: str = "env") -> str:
    """The error in one line, without Hydra's footnotes, and with keys under `section`."""
    while isinstance(error, InstantiationException) and error.__cause__ is not None:
        error = error.__cause__
    message, cause = str(error), error.__cause__
    node = getattr(cause, "parent_node", None)
    if isinstance(error, ConfigCompositionException) and isinstance(node, DictConfig) and node:
        keys = [str(key) for key in node if not str(key).startswith("_") and key != "hydra"]
        refusal = message.partition("\n")[0].rstrip(".")
        message = f"{refusal}: {listing(str(getattr(cause, 'key', '')), keys)}"
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        message = f"{error.full_key}: {message}"
    for footnote in ("Config search path:", "full_key:", "See https://hydra.cc"):
        message = message.partition(footnote)[0]
    message = in_command_words(" ".join(message.split()), section)
    if isinstance(error, _EXPLAINED) and message:
        return message
    return f"{type(error).__name__}: {message} (set {_FULL_ERROR}=1 for the traceback)"


def listing(unknown: str, keys: Iterable[str]) -> str:
    """What there is in place of a key that there is not."""
    keys = sorted(keys)
    near = "".join(f"did you mean {key}? " for key in difflib.get_close_matches(unknown, keys, 1))
    return f"{near}The keys are {', '.join(keys)}" if near else f"the keys are {', '.join(keys)}"


def listed(names: Iterable[str], most: int) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    # An exception lets a sweep's launcher stop its workers, where the default would orphan them.
    raise SystemExit(128 + number)


def in_command_words(message: str, section: str) -> str:
    """`section` is the part of the config that holds the data's keys: `env` or `log`."""
    return _QUOTED_OR_NAME.sub(
        lambda found: found[0] if found[1] is None else _override(found[1], section), message
    )


def _override(code: str, section: str) -> str:
    """Code that is not the library's, as in another package's message, keeps its backticks."""
    conf, (name, equals, value) = Path(config_path()), code.partition("=")
    environments = {path.stem: _read(path) for path in sorted(conf.glob("env/*.yaml"))}
    targets = {key: node["_target_"] for key, node in environments.items() if "_target_" in node}
    by_class = {target.rpartition(".")[2]: key for key, target in targets.items()}
    nodes = environments.values() if section == "env" else [_read(conf / "rank.yaml")[section]]
    if code in OTHER_NAMES:
        return OTHER_NAMES[code]
    if code in by_class:
        return f"env={by_class[code]}"
    if name not in TOP_LEVEL and not any(name in node for node in nodes):
        return f"`{code}`"
    key = name if name in TOP_LEVEL else f"{section}.{name}"
    value = value.lower() if value in ("True", "False") else value.strip('"')
    # An unquoted comma would ask Hydra for a sweep.
    return f"\"{key}=','\"" if value == "," else f"{key}{equals}{value}"


def _read(path: Path) -> dict:
    return yaml.safe_load(path.read_text(encoding="utf-8"))

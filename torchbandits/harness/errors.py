"""How a command ends badly: one line on standard error, and a non-zero exit."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from hydra.errors import HydraException, InstantiationException
from omegaconf.errors import OmegaConfBaseException

from torchbandits.harness.keys import in_command_words

_FULL_ERROR = "HYDRA_FULL_ERROR"
_EXPLAINED = (ValueError, OSError, ImportError, HydraException, OmegaConfBaseException)


@contextmanager
def one_line_errors(command: str, section: str = "env") -> Iterator[None]:
    """Wrap a command's `main`. With HYDRA_FULL_ERROR=1, tracebacks are shown after all."""
    wants_traceback = os.environ.get(_FULL_ERROR) == "1"
    os.environ[_FULL_ERROR] = "1"  # Hydra then raises, and prints nothing of its own
    on_sigterm = signal.signal(signal.SIGTERM, _exit_on_signal)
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
        if not wants_traceback:
            del os.environ[_FULL_ERROR]


def describe(error: BaseException, section: str = "env") -> str:
    """The error in one line, without Hydra's footnotes, and with keys under `section`."""
    while isinstance(error, InstantiationException) and error.__cause__ is not None:
        error = error.__cause__
    message = str(error)
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        message = f"{error.full_key}: {message}"
    for footnote in ("Config search path:", "full_key:", "See https://hydra.cc"):
        message = message.partition(footnote)[0]
    message = in_command_words(" ".join(message.split()), section)
    if isinstance(error, _EXPLAINED) and message:
        return message
    return f"{type(error).__name__}: {message} (set {_FULL_ERROR}=1 for the traceback)"


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    # An exception lets a sweep's launcher stop its workers, where the default would orphan them.
    raise SystemExit(128 + number)

"""Compiled kernels on disk.

Numba's own cache misses changes to the helpers that a kernel imports, can mix up the kernels of
two processes that compile at once, and fails where no folder is writable. Here each compiled
kernel is one file, named by a hash of all that it was made from.
"""

import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from torchbandits.files import replacing
from torchbandits.kernels.switch import NOTICE

PACKAGE = Path(__file__).parent
DIGEST_BYTES = 32


class DiskCache(NullCache):
    """The files of one function. A file that is damaged, or cannot be written, is passed over."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder in folders():
            with suppress(OSError):
                stored = (folder / self._name(signature, context)).read_bytes()
                digest, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
                if hashlib.sha256(content).digest() == digest:
                    rtsys.initialize(context)
                    return CompileResult._rebuild(context, *pickle.loads(content))
        _announce()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        content = dumps(compiled._reduce())
        for folder in folders():
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                with replacing(folder / self._name(signature, compiled.target_context)) as scratch:
                    scratch.write_bytes(hashlib.sha256(content).digest() + content)
                return

    def _name(self, signature: Any, context: Any) -> str:
        function = self.function
        made_from = (
            _sources(Path(function.__code__.co_filename)),
            [cell.cell_contents for cell in function.__closure__ or ()],
            str(signature),
            context.codegen().magic_tuple(),  # the processor
            numba.__version__,
            sys.version,
        )
        digest = hashlib.sha256(repr((function.__qualname__, made_from)).encode()).hexdigest()
        return f"{function.__name__}-{digest[:24]}.kernel"


def folders() -> Iterator[Path]:
    """Where kernels are looked for. They are written to the first that takes them."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen) / "torchbandits"
        return
    yield PACKAGE / "__pycache__"
    with suppress(RuntimeError):  # there may be no home
        yield (
            Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
            / "torchbandits/kernels"
        )


@cache
def _sources(path: Path) -> str:
    """A hash of a file, and of the modules of this package that it imports."""
    text = path.read_text("utf-8")
    imported = re.findall(r"^from torchbandits\.kernels\.([\w.]+) import", text, re.MULTILINE)
    others = (_sources(PACKAGE / f"{name.replace('.', '/')}.py") for name in imported)
    return hashlib.sha256("".join([text, *others]).encode()).hexdigest()


@cache
def _announce() -> None:
    print(NOTICE, end="", file=sys.stderr, flush=True)

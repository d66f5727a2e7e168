"""The decorators that turn a function of arrays into machine code, and its cache on disk.

Kernels check no bounds, so their callers check shapes. They release the interpreter's lock.

Numba's own cache does not serve. It misses changes to the helpers that a kernel imports, it numbers
its files in an index that two processes can race for, and it fails where no folder is writable.
Here each compiled kernel is one file, named by a hash of all that it was made from. That takes
private names of Numba's, so `pyproject.toml` bounds its version.
"""

import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.typed import List

from torchbandits.files import replacing
from torchbandits.kernels import NOTICE

Function = TypeVar("Function", bound=Callable[..., Any])

PACKAGE = Path(__file__).parent
DIGEST_BYTES = 32
# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def kernel(function: Function) -> Function:
    """A function that Python calls. It is compiled once for each set of argument types."""
    return _cached(function, nogil=True)


def bare_kernel(function: Function) -> Function:
    """A kernel that cannot allocate. It counts no references, and so its slices cost nothing."""
    return _cached(function, nogil=True, _nrt=False)


def helper(function: Function) -> Function:
    """A function that only kernels call. It cannot allocate, or return an array."""
    return _compiled(function, _nrt=False, no_cpython_wrapper=True, forceinline=True)


def subroutine(function: Function) -> Function:
    """A helper that need not be copied into each of its callers, which compiles sooner."""
    return _compiled(function, _nrt=False, no_cpython_wrapper=True)


def allocating(function: Function) -> Function:
    """A subroutine that makes arrays. Only a `kernel` may call it."""
    return _compiled(function, no_cpython_wrapper=True)


def _compiled(function: Function, **options: Any) -> Any:
    return numba.njit(**OPTIONS, **options)(function)


def _cached(function: Function, **options: Any) -> Any:
    dispatcher = _compiled(function, **options)
    dispatcher._cache = DiskCache(function)
    return dispatcher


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


def listed(entries: Sequence[Any]) -> Any:
    """A list that reaches a kernel as one pointer, however many arrays it holds.

    Kernels make it, since a list's own methods would be compiled anew in every process.
    """
    found = _start(entries[0])
    for entry in entries[1:]:
        _append(found, entry)
    return found


@kernel
def _start(entry: Any) -> Any:
    entries = List()
    entries.append(entry)
    return entries


@kernel
def _append(entries: Any, entry: Any) -> None:
    entries.append(entry)

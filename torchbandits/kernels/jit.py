"""The decorators that turn a function of arrays into machine code, and its cache on disk.

Kernels check no bounds, so their callers check shapes. Most release the interpreter's lock.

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
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import llvmlite.binding as llvm
import numba
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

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


def serial_kernel(function: Function) -> Function:
    """A bare kernel that keeps the interpreter's lock, so that its calls can share scratch.

    Its loops are compiled as they are written, so the busy ones must be written in lanes.
    """
    return _cached(function, _nrt=False, pipeline_class=_compiling_into(AsWritten))


def helper(function: Function) -> Function:
    """A function that only kernels call. It cannot allocate, or return an array."""
    return _part(function, _nrt=False, forceinline=True)


def subroutine(function: Function) -> Function:
    """A helper that need not be copied into each of its callers, which compiles sooner."""
    return _part(function, _nrt=False)


def allocating(function: Function) -> Function:
    """A subroutine that makes arrays. Only a `kernel` may call it."""
    return _part(function)


def _part(function: Function, **options: Any) -> Any:
    options |= {"no_cpython_wrapper": True, "pipeline_class": _compiling_into(Unfinished)}
    return numba.njit(**OPTIONS, **options)(function)


def _cached(function: Function, **options: Any) -> Any:
    dispatcher: Any = numba.njit(**OPTIONS, **options)(function)
    dispatcher._cache = DiskCache(function)
    return dispatcher


def _compiling_into(library: type) -> type:
    """Numba's compiler, with another class for the code that it makes."""

    class Into(Compiler):
        def define_pipelines(self) -> Any:
            self.state.library = library(self.state.targetctx.codegen(), library.__name__)
            self.state.library.enable_object_caching()
            return super().define_pipelines()

    return Into


class AsWritten(JITCodeLibrary):
    """Code whose loops LLVM neither unrolls nor vectorises, which makes it a fifth as long."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        passes, builder = llvm.create_new_module_pass_manager(), self._builder()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)

    def _optimize_final_module(self) -> None:
        builder = self._builder()
        builder.getModulePassManager().run(self._final_module, builder)

    def _builder(self) -> Any:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        return llvm.create_pass_builder(self._codegen._tm, options)


class Unfinished(AsWritten):
    """A function that is left as LLVM's code, for the kernels that call it to finish.

    Numba would optimise and assemble it alone, and again within each caller up to the kernel.
    Without machine code it has no address, and no place for Numba's environment.
    """

    codegen: Any = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class DiskCache(NullCache):
    """The files of one function. A file that is damaged, or cannot be written, is passed over."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder in folders():
            with suppress(OSError, AttributeError, ImportError):  # a type may have moved since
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

"""Named arrays and numbers that reach a kernel as one pointer.

Numba takes a tuple of arrays apart at every call, from Python and between functions. With dozens
of arrays that takes longer than a round's work, and most of the time to compile.
"""

import hashlib
import struct
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

SOURCE = Path(__file__).read_bytes()


class Pack:
    """In a kernel, `pack.name` is one of the `fields`.

    A field is a number, a contiguous array, a pack, or a list of packs with fields of equal types.
    The arrays are shared, not copied. Booleans become integers.
    """

    def __init__(self, **fields: Any) -> None:
        self.fields, table, places = dict(fields), b"", []
        for name, value in fields.items():
            kind, content = self._laid_out(name, value)
            places.append((name, kind, len(table)))
            table += content
        self.table = np.frombuffer(table, np.int64).copy()
        self.address, self._numba_type_ = self.table.ctypes.data, PackType(tuple(places))

    def __reduce__(self) -> Any:
        raise TypeError("a pack holds addresses, and cannot be copied")

    def _laid_out(self, name: str, value: Any) -> tuple[Any, bytes]:
        """A field's type, and its bytes as compiled code holds them."""
        if isinstance(value, Pack):
            return value._numba_type_, struct.pack("P", value.address)
        if isinstance(value, list):
            if len({each._numba_type_ for each in value}) != 1:
                raise ValueError(f"{name} must hold packs of one type")
            addresses = np.array([each.address for each in value])
            self.fields[name] = value, addresses  # both must stay alive
            return types.Array(value[0]._numba_type_, 1, "C"), _header(addresses)
        if isinstance(value, np.ndarray):
            if not value.flags.c_contiguous:
                raise ValueError(f"{name} is not contiguous")
            return numba.typeof(value), _header(value)
        if isinstance(value, float | np.floating):
            return types.float64, struct.pack("d", value)
        return types.int64, struct.pack("q", int(value))


def arrays_of(module: Any) -> dict[str, np.ndarray]:
    """Views of a module's own buffers, and of their rows where it names those as `learned`."""
    own = module.named_buffers(recurse=False, remove_duplicate=False)
    rows = module.learned() if hasattr(module, "learned") else {}
    return {name: x.numpy() for name, x in (*own, *rows.items())}


def _header(array: np.ndarray) -> bytes:
    """Numba's form of an array. Its first two entries name an owner, and this has none."""
    numbers = 0, 0, array.size, array.itemsize, array.ctypes.data, *array.shape, *array.strides
    return np.array(numbers, np.int64).tobytes()


class PackType(types.Type):
    """Its name stands for the layout and for this file, since cached kernels are found by it."""

    def __init__(self, places: tuple[tuple[str, Any, int], ...]) -> None:
        self.places = {name: (kind, offset) for name, kind, offset in places}
        digest = hashlib.sha256(repr(places).encode() + SOURCE).hexdigest()
        super().__init__(f"Pack_{digest[:16]}")


register_model(PackType)(models.OpaqueModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = PackType

    def generic_resolve(self, pack: PackType, name: str) -> Any:  # type: ignore[override]
        return pack.places[name][0] if name in pack.places else None


@lower_getattr_generic(PackType)
def _field(context: Any, builder: Any, pack: PackType, table: Any, name: str) -> Any:
    kind, offset = pack.places[name]
    place = builder.gep(table, [context.get_constant(types.intp, offset)])
    value = builder.load(builder.bitcast(place, context.get_value_type(kind).as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # it may leave loops
    return value


@unbox(PackType)
def _unbox(pack: PackType, given: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(given, "address")
    table = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(table)

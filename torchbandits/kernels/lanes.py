"""Sixteen numbers that kernels compute on as one, with the usual operators.

LLVM maps them to whatever vector registers the processor has. Its own vectoriser gives up on
short rows, exponentials and searches for a maximum, which are most of a round's work. A plain
number beside lanes stands for itself in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
INDEX = ir.IntType(32)

intrinsic: Any = extending.intrinsic  # its type hints count the typing context as an argument


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


MASK = Lanes(types.boolean)


def _repeat(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    first = builder.insert_element(empty, value, INDEX(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(INDEX, LANES), None))


def _call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    """Call one of LLVM's intrinsics. `{}` in its name stands for the type of the lanes."""
    vector = next(t for t in (result, *(v.type for v in values)) if isinstance(t, ir.VectorType))
    name = "llvm." + name.format(f"v{LANES}{vector.element.intrinsic_name}")
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name), values, **options
    )


def _define(function: Any, count: int, emit: Callable[..., Any], result: Any = None) -> Any:
    """Give `function` a meaning on `count` operands, of which one or more are lanes."""

    def common(kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, Lanes) and kind != MASK), None)

    def typer(*kinds: Any) -> Any:
        lanes = common(kinds)
        if lanes and all(k in (lanes, MASK) or isinstance(k, types.Number) for k in kinds):
            return result(lanes) if result else lanes
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        dtype = common(signature.args).dtype
        operands = [
            value
            if isinstance(kind, Lanes)
            else _repeat(builder, context.cast(builder, value, kind, dtype))
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *operands)

    # Numba reads the number of operands from the typer's signature.
    typers: Any = [lambda a: typer(a), lambda a, b: typer(a, b), lambda a, b, c: typer(a, b, c)]
    type_callable(function)(lambda context: typers[count - 1])
    lower_builtin(function, Lanes, *[types.Any] * (count - 1))(lower)
    if count == 2:
        lower_builtin(function, types.Number, Lanes)(lower)
    return function


def _named(count: int, emit: Callable[..., Any], result: Any = None) -> Any:
    def only_in_kernels(*operands: Any) -> Any:
        raise TypeError("lanes exist only inside kernels")

    return _define(only_in_kernels, count, emit, result)


def _arithmetic(name: str) -> Callable[..., Any]:
    # A product may fuse with a sum. Nothing is reordered, so every lane rounds alike.
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _elementwise(name: str) -> Callable[..., Any]:
    return lambda builder, a: _call(builder, name + ".{}", a.type, a, fastmath=("contract",))


def _greater(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _widened(builder: Any, a: Any) -> Any:
    wide = ir.VectorType(ir.DoubleType(), LANES)
    return a if a.type == wide else builder.fpext(a, wide)


def _folded(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, a: Any) -> Any:
        while (half := a.type.count // 2) >= 1:
            picks = (ir.VectorType(INDEX, half)(list(range(at, at + half))) for at in (0, half))
            a = combine(builder, *(builder.shuffle_vector(a, a, pick) for pick in picks))
        return builder.extract_element(a, INDEX(0))

    return emit


def _shifted(shift: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any) -> Any:
        whole = ir.VectorType(ir.IntType(64), LANES)
        moved = getattr(builder, shift)(builder.bitcast(a, whole), whole([52] * LANES))
        return builder.bitcast(moved, a.type) if shift == "shl" else builder.sitofp(moved, a.type)

    return emit


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), 2, _arithmetic(_instruction))
    _define(getattr(operator, "i" + _name), 2, _arithmetic(_instruction))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _define(getattr(operator, _name), 2, _comparison(_symbol), lambda lanes: MASK)
_define(operator.neg, 1, lambda builder, a: builder.fneg(a))
_define(abs, 1, _elementwise("fabs"))

sqrt = _named(1, _elementwise("sqrt"))
widened = _named(1, _widened, lambda lanes: Lanes(types.float64))
maximum = _named(2, _greater)  # the second, where either is NaN
minimum = _named(2, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
where = _named(3, lambda builder, mask, a, b: builder.select(mask, a, b))
total = _named(1, _folded(_arithmetic("fadd")), lambda lanes: lanes.dtype)
largest = _named(1, _folded(_greater), lambda lanes: lanes.dtype)
to_exponent = _named(1, _shifted("shl"))  # float64 with its lowest bits moved into the exponent
exponent_field = _named(1, _shifted("lshr"))  # 1023 + ⌊log₂ x⌋, for float64 above 0


@intrinsic
def repeat(typing: Any, value: Any, like: Any) -> Any:
    """`value` in every lane, with the dtype of the array or lanes `like`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _repeat(builder, context.cast(builder, values[0], value, like.dtype))

    return Lanes(like.dtype)(value, like), emit


def _cast(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    change = builder.fpext if source.bitwidth < target.bitwidth else builder.fptrunc
    return value if source == target else change(value, context.get_value_type(Lanes(target)))


@intrinsic
def cast(typing: Any, lanes: Any, like: Any) -> Any:
    """`lanes` with the dtype of `like`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _cast(context, builder, values[0], lanes.dtype, like.dtype)

    return Lanes(like.dtype)(lanes, like), emit


@intrinsic
def bits(typing: Any, mask: Any) -> Any:
    """An integer whose bit i says whether a comparison holds in lane i."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def lowest_bit(typing: Any, number: Any) -> Any:
    """The first lane among `bits`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.int64), emit


def _address(context: Any, builder: Any, kind: Any, array: Any, place: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [place])


def _adjacent(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    vector = context.get_value_type(Lanes(kind.dtype))
    return builder.bitcast(_address(context, builder, kind, array, start), vector.as_pointer())


def _strided(context: Any, builder: Any, kind: Any, array: Any, start: Any, stride: Any) -> Any:
    """An address for each lane."""
    size = kind.dtype.bitwidth // 8
    first, whole = _address(context, builder, kind, array, start), ir.VectorType(stride.type, LANES)
    offsets = builder.mul(_repeat(builder, stride), whole([lane * size for lane in range(LANES)]))
    addresses = builder.add(_repeat(builder, builder.ptrtoint(first, stride.type)), offsets)
    return builder.inttoptr(addresses, ir.VectorType(first.type, LANES))


def _masked(context: Any, builder: Any, count: Any, access: Callable[[Any], Any]) -> Any:
    """Emit `access(mask)` for the first `count` lanes, and return its value.

    Masks are free only with AVX-512. Elsewhere a masked store can take twenty times as long as a
    plain one, so whole vectors take a branch without a mask.
    """
    every = ir.VectorType(ir.IntType(1), LANES)([1] * LANES)
    places = ir.VectorType(INDEX, LANES)(list(range(LANES)))
    first = builder.icmp_signed("<", places, _repeat(builder, builder.trunc(count, INDEX)))
    if "+avx512f" in context.codegen().magic_tuple()[2]:
        return access(first)
    found = []
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as branches:
        for branch, mask in zip(branches, (every, first), strict=True):
            with branch:
                found.append((access(mask), builder.block))
    if found[0][0].type == ir.VoidType():
        return None
    joined = builder.phi(found[0][0].type)
    for value, block in found:
        joined.add_incoming(value, block)
    return joined


def _reader(name: str, locate: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, (*place, count) = signature.args[0], values
        vector = context.get_value_type(signature.return_type)
        at = locate(context, builder, kind, *place), INDEX(kind.dtype.bitwidth // 8)
        return _masked(
            context,
            builder,
            count,
            lambda mask: _call(builder, name, vector, *at, mask, vector(None)),
        )

    return emit


def _writer(name: str, locate: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind, (*place, count, lanes) = signature.args[0], values
        lanes = _cast(context, builder, lanes, signature.args[-1].dtype, kind.dtype)
        at = locate(context, builder, kind, *place), INDEX(kind.dtype.bitwidth // 8)
        _masked(
            context,
            builder,
            count,
            lambda mask: _call(builder, name, ir.VoidType(), lanes, *at, mask),
        )

    return emit


@intrinsic
def load(typing: Any, array: Any, start: Any, count: Any) -> Any:
    """`count` numbers from `start` of a contiguous array, read as flat. Other lanes hold 0."""
    emit = _reader("masked.load.{}.p0", _adjacent)
    return Lanes(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, start: Any, count: Any, lanes: Any) -> Any:
    """Write the first `count` lanes where `load` reads them."""
    emit = _writer("masked.store.{}.p0", _adjacent)
    return types.void(array, types.intp, types.intp, lanes), emit


@intrinsic
def gather(typing: Any, array: Any, start: Any, stride: Any, count: Any) -> Any:
    """`load` of numbers that lie `stride` apart."""
    emit = _reader("masked.gather.{}.v16p0", _strided)
    return Lanes(array.dtype)(array, *[types.intp] * 3), emit


@intrinsic
def scatter(typing: Any, array: Any, start: Any, stride: Any, count: Any, lanes: Any) -> Any:
    """Write the first `count` lanes where `gather` reads them."""
    emit = _writer("masked.scatter.{}.v16p0", _strided)
    return types.void(array, *[types.intp] * 3, Lanes(array.dtype)), emit


@intrinsic
def entry(typing: Any, array: Any, place: Any) -> Any:
    """One number of a contiguous array, read as flat."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values))

    return array.dtype(array, types.intp), emit


@intrinsic
def prefetch(typing: Any, array: Any, place: Any) -> Any:
    """Start to bring an `entry` into the cache. A place outside the array does no harm."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, INDEX, INDEX, INDEX])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, INDEX(0), INDEX(3), INDEX(1)])  # to read, keep, data

    return types.void(array, types.intp), emit


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, size: Any, like: Any) -> Any:
    """A vector of constant `size` and of `like`'s dtype, which lasts until the function returns."""
    kind = types.Array(like.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element, array = (
            context.get_data_type(like.dtype),
            context.make_array(kind)(context, builder),
        )
        data = cgutils.alloca_once(builder, ir.ArrayType(element, size.literal_value))
        data.align = 64
        length, step = (
            context.get_constant(types.intp, n)
            for n in (size.literal_value, like.dtype.bitwidth // 8)
        )
        layout = {"shape": [length], "strides": [step], "itemsize": step, "meminfo": None}
        context.populate_array(array, data=builder.bitcast(data, element.as_pointer()), **layout)
        return array._getvalue()

    return (kind(size, like), emit) if isinstance(size, types.IntegerLiteral) else None

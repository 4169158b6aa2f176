"""SIMD vectors and raw pointers for numba, whose own vectoriser would choose the order of sums, and change it.

A vector is 16 floats on every processor. LLVM makes it one AVX-512 register, two of AVX2 or four of NEON.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
Vector: TypeAlias = Any
Pointer: TypeAlias = Any
"""In a kernel, a tensor is a pointer to its first element, and adding to a pointer moves it by elements."""
FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
BF16, BF16_PAIR = types.uint16, types.int32
"""numba has no bf16, so integers hold its bits."""

OPTIONS = {"error_model": "numpy", "_nrt": False}
VECTOR = type("VectorType", (types.Type,), {})("vector")
register_model(type(VECTOR))(partial(models.PrimitiveModel, be_type=FLOATS))


class _Helper(CPUDispatcher):  # type: ignore[misc]
    def get_call_template(self, args: Any, kws: Any) -> Any:
        """numba would compile the function again for each constant that it is given."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


def helper(function: Callable[..., Any]) -> Any:
    """Marks a function that only kernels call."""
    without_wrappers = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return _Helper(function, targetoptions=OPTIONS | without_wrappers)


def instruction(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Lets kernels call a function that emits LLVM IR, given a builder and its arguments' values.

    `result` is the type of what it returns, or a function that finds that from the arguments' types.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def stub() -> None: ...

        def type_call(context: Any, given: Any, named: Any) -> Any:
            given = [types.unliteral(kind) for kind in given]
            return (result if isinstance(result, types.Type) else result(*given))(*given)

        infer_global(
            stub, types.Function(type("Instruction", (AbstractTemplate,), {"key": stub, "generic": type_call}))
        )
        lower_builtin(stub, types.VarArg(types.Any))(lambda context, builder, _, given: emit(builder, *given))
        return stub

    return decorate


def call(builder: Any, name: str, result: Any, *given: Any) -> Any:
    """Emits a call of one of LLVM's own functions."""
    kind = ir.FunctionType(result, [value.type for value in given])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), given)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT, len(lanes))(lanes))


def repeat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, INT(0))
    return shuffle(builder, one, one, [0] * LANES)


def as_vector(builder: Any, value: Any) -> Any:
    if value.type == FLOATS:
        return value
    return repeat(builder, builder.fptrunc(value, FLOAT) if value.type == ir.DoubleType() else value)


def widen(builder: Any, value: Any) -> Any:
    """bf16 is the upper half of an fp32."""
    return builder.bitcast(builder.shl(builder.zext(value, INTS), INTS(16)), FLOATS) if value.type == _HALVES else value


def _narrow(builder: Any, value: Any) -> Any:
    """Rounds to the nearest bf16, with ties to even."""
    bits = builder.bitcast(value, INTS)
    is_odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    rounded = builder.lshr(builder.add(bits, builder.add(is_odd, INTS(0x7FFF))), INTS(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), INTS(0x7FC0), rounded), _HALVES)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), repeat(builder, builder.trunc(count, INT)))


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}.p0"


def read(builder: Any, pointer: Any, count: Any = None) -> Any:
    """Emits a load of 16 elements as they are. With a `count`, later ones are 0, and their memory is not touched."""
    kind = ir.VectorType(pointer.type.pointee, LANES)
    pointer = builder.bitcast(pointer, kind.as_pointer())
    if count is None:
        return builder.load(pointer, align=1)
    result = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, partly):
        with whole:
            builder.store(builder.load(pointer, align=1), result)
        with partly:
            given = pointer, INT(1), _first_lanes(builder, count), kind(None)
            builder.store(call(builder, f"masked.load.{_suffix(kind)}", kind, *given), result)
    return builder.load(result)


def write(builder: Any, pointer: Any, value: Any, count: Any = None) -> None:
    kind = ir.VectorType(pointer.type.pointee, LANES)
    value = _narrow(builder, value) if kind == _HALVES else builder.bitcast(value, kind)
    pointer = builder.bitcast(pointer, kind.as_pointer())
    if count is None:
        builder.store(value, pointer, align=1)
        return
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, partly):
        with whole:
            builder.store(value, pointer, align=1)
        with partly:
            call(
                builder,
                f"masked.store.{_suffix(kind)}",
                ir.VoidType(),
                value,
                pointer,
                INT(1),
                _first_lanes(builder, count),
            )


def multiply_add(builder: Any, *given: Any) -> Any:
    """first * second + third, rounded once."""
    return call(builder, f"fmuladd.v{LANES}f32", FLOATS, *(as_vector(builder, value) for value in given))


def _maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _across_lanes(combine: Callable[..., Any], builder: Any, value: Any) -> Any:
    for half in 8, 4, 2, 1:
        lower, upper = (shuffle(builder, value, value, list(range(x, x + half))) for x in (0, half))
        value = combine(builder, lower, upper)
    return builder.extract_element(value, INT(0))


@instruction(VECTOR)
def load(builder: Any, pointer: Any, count: Any = None) -> Any:
    return builder.bitcast(widen(builder, read(builder, pointer, count)), FLOATS)


@instruction(VECTOR)
def first_or(builder: Any, count: Any, value: Any, others: Any) -> Any:
    """The first `count` lanes of `value`, and the rest of `others`."""
    return builder.select(_first_lanes(builder, count), as_vector(builder, value), as_vector(builder, others))


@instruction(VECTOR)
def exp(builder: Any, x: Any) -> Any:
    """Within an ulp or so, as 2^n e^r with a small r. It is exactly 0 below -87, and stops growing at 88."""
    bounded = builder.select(builder.fcmp_ordered(">", x, FLOATS(88.0)), FLOATS(88.0), x)
    magic = 1.5 * 2**23  # adding this rounds to a whole number, which is then in the lowest bits
    shifted = multiply_add(builder, bounded, FLOATS(1 / math.log(2)), FLOATS(magic))
    power, rest = builder.fsub(shifted, FLOATS(magic)), bounded
    for part in 355 / 512, math.log(2) - 355 / 512:  # the first has so few bits that its multiples are exact
        rest = multiply_add(builder, power, FLOATS(-part), rest)
    series = FLOATS(1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = multiply_add(builder, series, rest, FLOATS(1 / math.factorial(degree)))
    scale = builder.shl(builder.add(builder.bitcast(shifted, INTS), INTS(127)), INTS(23))
    result = builder.fmul(series, builder.bitcast(scale, FLOATS))
    return builder.select(builder.fcmp_ordered("<", x, FLOATS(-87.0)), FLOATS(0.0), result)


def fetch(builder: Any, pointer: Any) -> None:
    """Starts to bring a line into the L2 cache. The address needn't be valid."""
    call(builder, "prefetch.p0", ir.VoidType(), builder.bitcast(pointer, FLOAT.as_pointer()), INT(0), INT(2), INT(1))


prefetch = instruction(types.none)(fetch)
store = instruction(types.none)(write)
vector = instruction(VECTOR)(as_vector)
fma = instruction(VECTOR)(multiply_add)
maximum = instruction(VECTOR)(_maximum)
total = instruction(types.float32)(partial(_across_lanes, ir.IRBuilder.fadd))
largest = instruction(types.float32)(partial(_across_lanes, _maximum))


@instruction(types.boolean)
def is_given(builder: Any, pointer: Any) -> Any:
    return cgutils.is_not_null(builder, pointer)


@instruction(types.CPointer(types.int64))
def at_address(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, address.type.as_pointer())


@instruction(lambda pointer, like: like)
def cast(builder: Any, pointer: Any, like: Any) -> Any:
    return builder.bitcast(pointer, like.type)


@instruction(types.CPointer(types.float32))
def scratch(builder: Any, size: Any) -> Any:
    """Floats on the thread's stack, until the calling function returns."""
    (floats := builder.alloca(FLOAT, size)).align = 64
    return floats


def _define_arithmetic(function: Any, method: Callable[..., Any]) -> None:
    @type_callable(function)
    def result_type(context: Any) -> Any:
        return lambda first, second: VECTOR if VECTOR in (first, second) else None

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return method(builder, *(as_vector(builder, value) for value in given))

    for kinds in (VECTOR, VECTOR), (VECTOR, types.Float), (types.Float, VECTOR):
        lower_builtin(function, *kinds)(emit)


for _name in "add", "sub", "mul":
    _define_arithmetic(getattr(operator, _name), getattr(ir.IRBuilder, f"f{_name}"))
_define_arithmetic(operator.truediv, ir.IRBuilder.fdiv)


@type_callable(operator.add)
def _moved_type(context: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _moved(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    return builder.gep(given[0], [given[1]])

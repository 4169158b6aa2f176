"""The innermost loop of every matmul, attention's included, and the layout of the operand that it streams.

That operand is cut into *panels* [depth, WIDTH]. A panel's element is a float, or a pair of bf16 values from two
successive depths. A *tile* is ROWS rows of results, WIDTH wide, which stay in registers while a panel goes by.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sapwood.engine.backends.cpu.kernels.compiling import FEATURES
from sapwood.engine.backends.cpu.kernels.vectors import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LANES,
    VECTOR,
    Pointer,
    call,
    fetch,
    helper,
    instruction,
    load,
    multiply_add,
    prefetch,
    read,
    repeat,
    shuffle,
    store,
    widen,
    write,
)

ROWS, WIDTH = (8, 2 * LANES) if "+avx512f" in FEATURES else (6, LANES)
HAS_BF16_DOT = "+avx512bf16" in FEATURES
_ROWS_AHEAD = 16
_LONG = ir.IntType(64)


def _broadcast(builder: Any, pointer: Any) -> Any:
    return widen(builder, repeat(builder, builder.load(pointer, align=1)))


def _products(builder: Any, sums: list[list[Any]], rows: list[Any], step: Any, panel_row: Any) -> None:
    """Adds one row of a panel to a tile's sums. `rows` point at the factors, and the next depth is `step` on."""
    parts = [read(builder, builder.gep(panel_row, [INT(lane)])) for lane in range(0, WIDTH, LANES)]
    add, depths = multiply_add, [parts]
    if parts[0].type == INTS and HAS_BF16_DOT and rows[0].type.pointee != FLOAT:
        add, rows = _add_bf16_pairs, [builder.bitcast(row, INT.as_pointer()) for row in rows]
    elif parts[0].type == INTS:
        halves = [builder.shl(x, INTS(16)) for x in parts], [builder.and_(x, INTS(-(2**16))) for x in parts]
        depths = [[builder.bitcast(x, FLOATS) for x in half] for half in halves]
    for weights in depths:
        for row, own in zip(rows, sums, strict=True):
            factor = _broadcast(builder, row)
            for weight, place in zip(weights, own, strict=True):
                builder.store(add(builder, factor, weight, builder.load(place)), place)
        rows = [builder.gep(row, [step]) for row in rows]


class _Bf16(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bf16)

    def __hash__(self) -> int:
        return 0


def _add_bf16_pairs(builder: Any, first: Any, second: Any, sums: Any) -> Any:
    pairs = (builder.bitcast(x, ir.VectorType(_Bf16(), 2 * LANES)) for x in (first, second))
    return call(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


def _emit_tile(height: int, builder: Any, *given: Any) -> None:
    result, result_row, is_first, x, x_row, x_step, rows, panel, panel_row, depth, ahead, ahead_step = given
    last = builder.sub(rows, _LONG(1))
    numbers = [builder.select(builder.icmp_signed("<", _LONG(n), last), _LONG(n), last) for n in range(height)]
    starts = [builder.gep(x, [builder.mul(n, x_row)]) for n in numbers]  # rows past the last repeat it
    places = [
        [
            builder.gep(result, [builder.add(builder.mul(_LONG(n), result_row), _LONG(i))])
            for i in range(0, WIDTH, LANES)
        ]
        for n in range(height)
    ]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in row] for row in places]
    pairs = [pair for row in zip(places, sums, strict=True) for pair in zip(*row, strict=True)]
    with builder.if_then(builder.not_(is_first)):
        for place, own in pairs:
            builder.store(read(builder, place), own)
    stride = builder.mul(x_step, _LONG(2 if panel.type.pointee == INT else 1))
    with cgutils.for_range(builder, depth) as loop:
        fetch(builder, builder.gep(ahead, [builder.mul(loop.index, ahead_step)]))
        factors = [builder.gep(start, [builder.mul(loop.index, stride)]) for start in starts]
        _products(builder, sums, factors, x_step, builder.gep(panel, [builder.mul(loop.index, panel_row)]))
    for place, own in pairs:
        write(builder, place, builder.load(own))


@instruction(types.none)
def _tile(builder: Any, *given: Any) -> None:
    rows = given[6]
    with builder.if_else(builder.icmp_signed(">", rows, _LONG(ROWS // 2))) as (whole, fewer):
        with whole:
            _emit_tile(ROWS, builder, *given)
        with fewer, builder.if_else(builder.icmp_signed(">", rows, _LONG(1))) as (half, one):
            with half:
                _emit_tile(ROWS // 2, builder, *given)
            with one:
                _emit_tile(1, builder, *given)


@helper
def multiply_tile(
    result: Pointer,
    result_row: int,
    is_first: bool,
    x: Pointer,
    x_row: int,
    x_step: int,
    rows: int,
    panel: Pointer,
    panel_row: int,
    depth: int,
    ahead: Pointer,
    ahead_step: int,
) -> None:
    """result [ROWS, WIDTH] gets x [rows, ...] @ panel [depth, WIDTH] added, or with `is_first` is set to that.

    `_row` and `_step` are strides. For each row of the panel, one more step of `ahead` is fetched into the cache.
    """
    _tile(result, result_row, is_first, x, x_row, x_step, rows, panel, panel_row, depth, ahead, ahead_step)


@instruction(types.int64)
def depths_in(builder: Any, panel: Any) -> Any:
    """How many depths a panel's element holds."""
    return _LONG(2 if panel.type.pointee == INT else 1)


@instruction(lambda source, panel: panel if panel.dtype == types.int32 else source)
def _as_elements(builder: Any, source: Any, panel: Any) -> Any:
    return builder.bitcast(source, panel.type) if panel.type.pointee == INT else source


@instruction(VECTOR)
def _load_pairs(builder: Any, source: Any, step: Any, count: Any) -> Any:
    low, high = (widen(builder, read(builder, x, count)) for x in (source, builder.gep(source, [step])))
    low, high = (builder.bitcast(x, INTS) for x in (low, high))
    return builder.bitcast(builder.or_(builder.lshr(low, INTS(16)), high), FLOATS)


@instruction(types.none)
def _transpose(builder: Any, target: Any, source: Any, source_row: Any, rows: Any) -> None:
    """Writes 16 rows of a panel, from 16 elements of each row of `source`. Rows past the last repeat it."""
    last, square = builder.sub(rows, _LONG(1)), []
    for n in map(_LONG, range(LANES)):
        row = builder.gep(source, [builder.mul(builder.select(builder.icmp_signed("<", n, last), n, last), source_row)])
        square.append(widen(builder, read(builder, row)))
    for bit in 1, 2, 4, 8:  # each round swaps one bit of the row's number with that bit of the lane's
        lanes = [[(i & ~bit | own) + LANES * bool(i & bit) for i in range(LANES)] for own in (0, bit)]
        square = [shuffle(builder, square[n & ~bit], square[n | bit], lanes[bool(n & bit)]) for n in range(LANES)]
    for n, row in enumerate(square):
        write(builder, builder.gep(target, [_LONG(n * WIDTH)]), row)


@helper
def fill_panels(panels: Pointer, source: Pointer, source_row: int, source_step: int, columns: int, depth: int) -> None:
    """Lays out source [columns, ...], one of whose strides is 1, as panels of this depth.

    Lanes past the last column get values that no result depends on.
    """
    each = depths_in(panels)
    if source_step != 1:
        for k in range(depth):
            for n in range(0, -(-columns // WIDTH) * WIDTH, LANES):
                place = source + k * each * source_step + n
                for row in range(each):
                    prefetch(place + (_ROWS_AHEAD + row) * source_step)
                value = _load_pairs(place, source_step, columns - n) if each == 2 else load(place, columns - n)
                store(panels + n // WIDTH * WIDTH * depth + k * WIDTH + n % WIDTH, value)
        return
    whole = depth // LANES * LANES
    for n in range(0, -(-columns // WIDTH) * WIDTH, LANES):
        target, first = panels + n // WIDTH * WIDTH * depth + n % WIDTH, min(n, columns - 1)
        rows, stride = _as_elements(source + first * source_row, panels), source_row // each
        for k in range(0, whole, LANES):
            _transpose(target + k * WIDTH, rows + k, stride, columns - first)
        for k in range(whole, depth):
            for lane in range(LANES):
                store(target + k * WIDTH + lane, load(rows + min(lane, columns - first - 1) * stride + k, 1), 1)

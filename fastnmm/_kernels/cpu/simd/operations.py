"""Operations on explicit vectors, in portable LLVM IR.

A vector has the lanes that the kernel asks for, whatever the registers hold. So a kernel gives the same bits on every
CPU, unless it uses `muladd`, whose rounding depends on whether the CPU can fuse it. Scalars mix with vectors, and take
their element type. Memory is addressed by flat index into a C-contiguous array, unchecked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastnmm._kernels.cpu.simd.vectors import INT32, Emitter, VectorType, intrinsic, suffix

Vector = float  # it exists only in compiled code, where it stands in for a float, as it does in the formulas

COLUMNS = 4  # of a table that `load_columns` reads
ROWS_AT_ONCE = 8

# Orders of the lanes of two vectors, which between them transpose a 4 × 4 block in each half. No lane leaves its half,
# so a CPU with registers half as wide needs no more shuffles for each row.
_EVEN_LANES = 0, 8, 2, 10, 4, 12, 6, 14
_ODD_LANES = 1, 9, 3, 11, 5, 13, 7, 15
_EVEN_PAIRS = 0, 1, 8, 9, 4, 5, 12, 13
_ODD_PAIRS = 2, 3, 10, 11, 6, 7, 14, 15


@intrinsic
def lanes_in(_: Any, array: Any, size: Any) -> Any:
    """Return how many of an array's elements fit in `size` bytes, as a constant."""
    lanes = 8 * size.literal_value // array.dtype.bitwidth
    return types.literal(lanes)(array, size), lambda e: e.context.get_constant(types.intp, lanes)


@intrinsic
def read_only(_: Any, array: Any) -> Any:
    """Return the same array with the type that inputs have, so that a helper which takes both is compiled once."""

    def emit(e: Emitter) -> Any:
        e.context.nrt.incref(e.ir, array, e.values[0])
        return e.values[0]

    return array.copy(readonly=True)(array), emit


@intrinsic
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return VectorType(types.unliteral(value), lanes.literal_value)(value, lanes), lambda e: e.vector(0, e.result)


@intrinsic
def lane_numbers(_: Any, lanes: Any) -> Any:
    """Return the vector 0.0, 1.0, 2.0, …"""
    return VectorType(types.float64, lanes.literal_value)(lanes), lambda e: e.llvm_type(e.result)(
        [float(lane) for lane in range(e.result.lanes)]
    )


@intrinsic
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def emit(e: Emitter) -> Any:
        kind = e.llvm_type(e.result)
        return e.ir.load(e.address(kind), align=1, typ=kind)

    return VectorType(array.dtype, lanes.literal_value)(array, index, lanes), emit


@intrinsic
def load_some(_: Any, array: Any, index: Any, lanes: Any, count: Any) -> Any:
    """Load at most `count` elements. The other lanes are zero, and their memory is not touched."""

    def emit(e: Emitter) -> Any:
        kind = e.llvm_type(e.result)
        address, count, result = e.address(kind), e.scalar(3), cgutils.alloca_once(e.ir, kind)
        with e.ir.if_else(e.ir.icmp_signed(">=", count, count.type(kind.count)), likely=True) as (whole, partial):
            with whole:
                e.ir.store(e.ir.load(address, align=1, typ=kind), result)
            with partial:
                arguments = address, INT32(1), e.first_lanes(count, kind.count), kind(None)
                e.ir.store(e.call(f"masked.load.{suffix(e.result)}.p0", kind, *arguments), result)
        return e.ir.load(result)

    return VectorType(array.dtype, lanes.literal_value)(array, index, lanes, count), emit


def _store(e: Emitter) -> None:
    value = _converted(e, 2, e.kinds[0].dtype)
    e.ir.store(value, e.address(value.type), align=1)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a vector, converted to the array's element type."""
    return types.void(array, index, vector), _store


@intrinsic
def store_some(_: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """Store at most the first `count` lanes."""

    def emit(e: Emitter) -> None:
        count = e.scalar(3)
        with e.ir.if_else(e.ir.icmp_signed(">=", count, count.type(vector.lanes)), likely=True) as (whole, partial):
            with whole:
                _store(e)
            with partial:
                value = _converted(e, 2, array.dtype)
                name = f"masked.store.{suffix(VectorType(array.dtype, vector.lanes))}.p0"
                e.call(name, ir.VoidType(), value, e.address(value.type), INT32(1), e.first_lanes(count, vector.lanes))

    return types.void(array, index, vector, count), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching an element. It may lie outside the array."""

    def emit(e: Emitter) -> None:
        e.call("prefetch.p0", ir.VoidType(), e.address(ir.IntType(8)), INT32(0), INT32(3), INT32(1))

    return types.void(array, index), emit


def _converted(e: Emitter, position: int, dtype: Any) -> Any:
    value, kind = e.values[position], e.kinds[position]
    if kind.dtype == dtype:
        return value
    wider = dtype.bitwidth > kind.dtype.bitwidth
    if not isinstance(kind.dtype, types.Float):
        instruction = e.ir.zext if wider else e.ir.trunc
    elif isinstance(dtype, types.Float):
        instruction = e.ir.fpext if wider else e.ir.fptrunc
    else:
        instruction = e.ir.fptosi
    return instruction(value, e.llvm_type(VectorType(dtype, kind.lanes)))


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Change the element type: between floats, between unsigned integers, or from a float to a signed integer."""
    return VectorType(dtype.dtype, vector.lanes)(vector, dtype), lambda e: _converted(e, 0, dtype.dtype)


def _reduction(combine: Callable[[Emitter, Any, Any], Any]) -> Callable[..., Any]:
    """Return the operation that combines the two halves of a vector, until one lane is left."""

    def emit(e: Emitter) -> Any:
        value = e.values[0]
        while half := value.type.count // 2:
            value = combine(e, e.shuffle(value, value, range(half)), e.shuffle(value, value, range(half, 2 * half)))
        return e.ir.extract_element(value, INT32(0))

    return intrinsic(lambda _, vector: (vector.dtype(vector), emit))


total = _reduction(lambda e, left, right: e.ir.fadd(left, right))
least = _reduction(lambda e, left, right: e.pick("<", e.result, left, right))
greatest = _reduction(lambda e, left, right: e.pick(">", e.result, left, right))


def _selection(order_for: Callable[[int], range]) -> Callable[..., Any]:
    """Return the operation that takes a vector's lanes in an order, which depends on how many there are."""

    def select(_: Any, vector: Any) -> Any:
        order = order_for(vector.lanes)
        return VectorType(vector.dtype, len(order))(vector), lambda e: e.shuffle(e.values[0], e.values[0], order)

    return intrinsic(select)


evens = _selection(lambda lanes: range(0, lanes, 2))
odds = _selection(lambda lanes: range(1, lanes, 2))
twice = _selection(lambda lanes: range(2 * lanes))  # a vector followed by itself


@intrinsic
def scan(_: Any, vector: Any, before: Any) -> Any:
    """Return the running sums of the lanes, continued from the last lane of `before`. They are made by doubling."""

    def emit(e: Emitter) -> Any:
        value, lanes = e.values[0], vector.lanes
        for run in (1 << k for k in range(lanes.bit_length() - 1)):
            ends_before = [lane // run * run - 1 if lane & run else lanes + lane for lane in range(lanes)]
            value = e.ir.fadd(value, e.shuffle(value, value.type(None), ends_before))
        return e.ir.fadd(value, e.shuffle(e.values[1], e.values[1], [lanes - 1] * lanes))

    return vector(vector, before), emit


@intrinsic
def interleave(_: Any, first: Any, second: Any) -> Any:
    order = [lane + half for lane in range(first.lanes) for half in (0, first.lanes)]
    return VectorType(first.dtype, len(order))(first, second), lambda e: e.shuffle(e.values[0], e.values[1], order)


@intrinsic
def bits(_: Any, mask: Any) -> Any:
    """Return a comparison's result as an integer, with lane 0 in the lowest bit."""
    return types.int64(mask), lambda e: e.ir.zext(e.ir.bitcast(e.values[0], ir.IntType(mask.lanes)), ir.IntType(64))


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(word), lambda e: e.ir.ctpop(e.scalar(0, types.int64))


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """Return the position of the lowest set bit of a non-zero integer."""
    return types.int64(word), lambda e: e.ir.cttz(e.scalar(0, types.int64), cgutils.true_bit)


@intrinsic
def highest_bit(_: Any, word: Any) -> Any:
    """Return the position of the highest set bit of a non-zero integer."""
    return types.int64(word), lambda e: e.ir.sub(
        ir.IntType(64)(63), e.ir.ctlz(e.scalar(0, types.int64), cgutils.true_bit)
    )


@intrinsic
def load_columns(_: Any, table: Any, starts: Any, first: Any) -> Any:
    """Return the four columns of the eight rows whose flat indices in `table` are starts[first:first + 8].

    This takes a quarter of the loads of four gathers, and does not need the gather instruction, which many CPUs run
    slowly. The indices come from memory, since loading one is quicker than taking it out of a vector.
    """

    def emit(e: Emitter) -> Any:
        row_type = e.llvm_type(VectorType(table.dtype, COLUMNS))
        indices = e.context.make_array(starts)(e.context, e.ir, e.values[1]).data
        offset = e.scalar(2)
        rows = []
        for lane in range(ROWS_AT_ONCE):
            index = e.ir.load(e.ir.gep(indices, [e.ir.add(offset, offset.type(lane))]))
            rows.append(e.ir.load(e.address(row_type, index), align=1, typ=row_type))

        joined = [e.shuffle(rows[lane], rows[lane + COLUMNS], range(ROWS_AT_ONCE)) for lane in range(COLUMNS)]
        even = [e.shuffle(joined[at], joined[at + 1], _EVEN_LANES) for at in (0, 2)]
        odd = [e.shuffle(joined[at], joined[at + 1], _ODD_LANES) for at in (0, 2)]
        columns = [e.shuffle(top, bottom, order) for order in (_EVEN_PAIRS, _ODD_PAIRS) for top, bottom in (even, odd)]
        return e.context.make_tuple(e.ir, e.result, columns)

    return types.UniTuple(VectorType(table.dtype, ROWS_AT_ONCE), COLUMNS)(table, starts, first), emit

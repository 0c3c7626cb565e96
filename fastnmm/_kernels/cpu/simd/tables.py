"""Looking up a row of a table for each lane of a vector."""

from typing import Any

from numba import types

from fastnmm._kernels.cpu.simd.vectors import Emitter, VectorType, intrinsic, lowering

COLUMNS = 4
ROWS_AT_ONCE = 8

# Orders of the lanes of two vectors, which between them transpose a 4 × 4 block in each half. No lane leaves its half,
# so a CPU with registers half as wide needs no more shuffles for each row.
_EVEN_LANES = 0, 8, 2, 10, 4, 12, 6, 14
_ODD_LANES = 1, 9, 3, 11, 5, 13, 7, 15
_EVEN_PAIRS = 0, 1, 8, 9, 4, 5, 12, 13
_ODD_PAIRS = 2, 3, 10, 11, 6, 7, 14, 15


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

    return types.UniTuple(VectorType(table.dtype, ROWS_AT_ONCE), COLUMNS)(table, starts, first), lowering(emit)

"""The CPU's instructions for `formulas.primitives`, on vectors and on numbers."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from fastnmm._kernels.cpu.simd.vectors import Emitter, VectorType, common, element_type, suffix
from fastnmm._kernels.formulas import primitives


def _shared_type(*operands: Any) -> Any:
    """Return the operands' vector type, or the widest of their types if all are numbers."""
    if all(isinstance(kind, types.Number) for kind in operands):
        return max(operands, key=lambda kind: (isinstance(kind, types.Float), kind.bitwidth))
    return common(*operands)


def _define(primitive: Callable[..., Any], result_type: Callable[..., Any], emit: Callable[[Emitter], Any]) -> None:
    # numba reads the typer's parameters, and the primitive has the right ones.
    typer = functools.wraps(primitive)(lambda *operands: result_type(*operands))
    type_callable(primitive)(lambda context: typer)
    lower_builtin(primitive, types.VarArg(types.Any))(lambda *call: emit(Emitter(*call)))


def _operands(e: Emitter, first: int = 0) -> list[Any]:
    """Return the arguments from `first` on, as the type of the result."""
    return [e.cast(position, e.result) for position in range(first, len(e.values))]


def _call_llvm(name: str, e: Emitter) -> Any:
    operands = _operands(e)
    return e.call(f"{name}.{suffix(e.result)}", operands[0].type, *operands)


def _where_type(condition: Any, chosen: Any, other: Any) -> Any:
    kind = _shared_type(chosen, other)
    if isinstance(condition, VectorType) and not isinstance(kind, VectorType):
        return VectorType(types.float64, condition.lanes)
    return kind


def _reinterpreted_type(value: Any, dtype: Any) -> Any:
    if isinstance(value, VectorType):
        return VectorType(dtype.dtype, value.lanes * value.dtype.bitwidth // dtype.dtype.bitwidth)
    return dtype.dtype


def _anywhere(e: Emitter) -> Any:
    lanes = ir.IntType(getattr(e.kinds[0], "lanes", 1))
    return e.ir.icmp_unsigned("!=", e.ir.bitcast(e.values[0], lanes), lanes(0))


_LLVM_NAMES: dict[Callable[..., Any], str] = {
    primitives.magnitude: "fabs",
    primitives.copysign: "copysign",
    primitives.floor: "floor",
    primitives.sqrt: "sqrt",
    primitives.fma: "fma",
    primitives.muladd: "fmuladd",
}
for _primitive, _name in _LLVM_NAMES.items():
    _define(_primitive, _shared_type, functools.partial(_call_llvm, _name))

_define(primitives.product, _shared_type, lambda e: e.ir.fmul(*_operands(e)))
_define(primitives.minimum, _shared_type, lambda e: e.pick("<", element_type(e.result), *_operands(e)))
_define(primitives.maximum, _shared_type, lambda e: e.pick(">", element_type(e.result), *_operands(e)))
_define(primitives.where, _where_type, lambda e: e.ir.select(e.values[0], *_operands(e, first=1)))
_define(primitives.reinterpret, _reinterpreted_type, lambda e: e.ir.bitcast(e.values[0], e.llvm_type(e.result)))
_define(primitives.anywhere, lambda condition: types.boolean, _anywhere)

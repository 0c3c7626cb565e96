"""A numba type for LLVM's vectors, with its arithmetic operators and the instructions for `formulas.primitives`.

`Emitter` and `intrinsic` serve to write further operations.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from fastnmm._kernels.formulas import primitives

INT32 = ir.IntType(32)


def intrinsic(typing: Callable[..., Any]) -> Callable[..., Any]:
    """Make an operation from a function of types, which returns a signature and a function of an `Emitter`.

    Integer constants reach `typing` as literals, so that they can be numbers of lanes.
    """

    @functools.wraps(typing)
    def definition(*kinds: Any) -> tuple[Any, Callable[..., Any]]:
        signature, emit = typing(*kinds)
        return signature, lowering(emit)

    operation: Callable[..., Any] = extending.intrinsic(prefer_literal=True)(definition)
    return operation


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


class Emitter:
    """An IR builder that knows the numba types of one call's arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.ir, self.values = context, builder, values
        self.kinds, self.result = signature.args, signature.return_type

    def scalar(self, position: int, dtype: Any = types.intp) -> Any:
        return self.context.cast(self.ir, self.values[position], self.kinds[position], dtype)

    def vector(self, position: int, kind: VectorType) -> Any:
        if isinstance(self.kinds[position], VectorType):
            return self.values[position]
        return self.repeat(self.scalar(position, kind.dtype), kind.lanes)

    def cast(self, position: int, kind: Any) -> Any:
        return self.vector(position, kind) if isinstance(kind, VectorType) else self.scalar(position, kind)

    def llvm_type(self, kind: Any) -> Any:
        return self.context.get_value_type(kind)

    def repeat(self, scalar: Any, lanes: int) -> Any:
        single = self.ir.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
        return self.shuffle(single, single, [0] * lanes)

    def shuffle(self, first: Any, second: Any, order: Any) -> Any:
        return self.ir.shuffle_vector(first, second, ir.VectorType(INT32, len(order))(list(order)))

    def address(self, pointee: Any, index: Any = None) -> Any:
        """Point into the first argument, an array. The flat index is the second argument unless it is given."""
        array = self.context.make_array(self.kinds[0])(self.context, self.ir, self.values[0])
        return self.ir.bitcast(
            self.ir.gep(array.data, [self.scalar(1) if index is None else index]), pointee.as_pointer()
        )

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, f"llvm.{name}"), arguments)

    def first_lanes(self, count: Any, lanes: int) -> Any:
        numbers = ir.VectorType(INT32, lanes)(list(range(lanes)))
        return self.ir.icmp_signed("<", numbers, self.repeat(self.ir.trunc(count, INT32), lanes))

    def compare(self, symbol: str, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            return self.ir.fcmp_ordered(symbol, left, right)
        return (self.ir.icmp_signed if dtype.signed else self.ir.icmp_unsigned)(symbol, left, right)

    def pick(self, symbol: str, dtype: Any, left: Any, right: Any) -> Any:
        """Return `left` where the comparison holds, and `right` elsewhere."""
        return self.ir.select(self.compare(symbol, dtype, left, right), left, right)


def lowering(emit: Callable[[Emitter], Any]) -> Callable[..., Any]:
    return lambda *call: emit(Emitter(*call))


def common(*kinds: Any) -> Any:
    """Return the vector type that these operands share, if they are vectors of one type and numbers."""
    vectors = {kind for kind in kinds if not isinstance(kind, types.Number)}
    return vectors.pop() if len(vectors) == 1 and all(isinstance(kind, VectorType) for kind in vectors) else None


def element_type(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, VectorType) else kind


def suffix(kind: Any) -> str:
    """Return the part of an LLVM function's name that says which type it takes."""
    element = element_type(kind)
    lanes = f"v{kind.lanes}" if isinstance(kind, VectorType) else ""
    return f"{lanes}{'f' if isinstance(element, types.Float) else 'i'}{element.bitwidth}"


def _operator(function: Any, on_floats: str, on_integers: str) -> None:
    comparison = on_floats == on_integers

    def typer(left: Any, right: Any) -> Any:
        kind = common(left, right)
        return VectorType(types.boolean, kind.lanes) if comparison and kind is not None else kind

    def emit(e: Emitter) -> Any:
        kind = common(*e.kinds)
        operands = e.vector(0, kind), e.vector(1, kind)
        if comparison:
            return e.compare(on_floats, kind.dtype, *operands)
        return getattr(e.ir, on_floats if isinstance(kind.dtype, types.Float) else on_integers)(*operands)

    type_callable(function)(lambda context: typer)
    for operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *operands)(lowering(emit))


for _function, _on_floats, _on_integers in [
    (operator.add, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", "udiv"),
    (operator.and_, "", "and_"),
    (operator.or_, "", "or_"),
    (operator.xor, "", "xor"),
    (operator.lshift, "", "shl"),
    (operator.rshift, "", "lshr"),
    (operator.eq, "==", "=="),
    (operator.lt, "<", "<"),
    (operator.le, "<=", "<="),
    (operator.gt, ">", ">"),
    (operator.ge, ">=", ">="),
]:
    _operator(_function, _on_floats, _on_integers)


def _shared_type(*operands: Any) -> Any:
    """Return the operands' vector type, or the widest of their types if all are numbers."""
    if all(isinstance(kind, types.Number) for kind in operands):
        return max(operands, key=lambda kind: (isinstance(kind, types.Float), kind.bitwidth))
    return common(*operands)


def _define(primitive: Callable[..., Any], result_type: Callable[..., Any], emit: Callable[[Emitter], Any]) -> None:
    # numba reads the typer's parameters, and the primitive has the right ones.
    typer = functools.wraps(primitive)(lambda *operands: result_type(*operands))
    type_callable(primitive)(lambda context: typer)
    lower_builtin(primitive, types.VarArg(types.Any))(lowering(emit))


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

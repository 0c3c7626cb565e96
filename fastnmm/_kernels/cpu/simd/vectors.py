"""A numba type for LLVM's vectors, its arithmetic operators, and what `simd` needs to emit the other operations."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

INT32 = ir.IntType(32)


def intrinsic(typing: Callable[..., Any]) -> Callable[..., Any]:
    """Make an intrinsic whose integer constants reach `typing` as literals, so that they can be numbers of lanes."""
    operation: Callable[..., Any] = extending.intrinsic(prefer_literal=True)(typing)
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

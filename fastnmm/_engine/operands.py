"""Serving data and its operands, block by block, in the forms that kernels take."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.blocks import FLOAT64, Rows, Span, rows_of, single_row, working_dtype
from fastnmm._kernels import Kernels
from fastnmm._types import Array

Operand = float | Array  # an array has the data's dimensions, broadcasts against it, and may be lazy or on a GPU
Operands = tuple[Operand, ...]

_ONLY_FLOAT = frozenset([float])


def all_numbers(operands: tuple[Any, ...]) -> bool:
    return _ONLY_FLOAT.issuperset(map(type, operands))


def as_operand(figures: Any) -> Operand:
    """Return an operand, from a result of `Vectors.total` or `Vectors.search`, or a formula of them."""
    return figures if getattr(figures, "ndim", 0) else float(figures)


def of_one_kind(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return operands as the CPU's kernels take them: all numbers, or else with a block for each number."""
    if all_numbers(operands):
        return operands
    return tuple([single_row(np.array([value])) if isinstance(value, float) else value for value in operands])


class Block(NamedTuple):
    """Some whole vectors, one in each row, or a piece of one as a single row; and the operands for them."""

    values: Array
    operands: tuple[Any, ...]

    @property
    def kernels(self) -> Kernels:
        """Return the operations of the processor on which the block lies."""
        return gpu.kernels_for(self.values)


class Source:
    """Serves the spans of an array, whose axes from `outer` on make up a row, as blocks with their operands."""

    def __init__(self, array: Array, operands: Operands, outer: int) -> None:
        self.array = array
        self.width = max(math.prod(array.shape[outer:]), 1)
        self.values = Rows(array, self.width, working_dtype(array.dtype))
        self.direct = self.values.direct
        self.operands = tuple([value if isinstance(value, float) else self._rows(value, outer) for value in operands])
        if self.values.library is np:
            self.operands = of_one_kind(self.operands)

    def _rows(self, operand: Array, outer: int) -> Rows:
        """Return an operand's values where the data lies: one for each row, or else one for each element."""
        operand = gpu.beside(self.array, operand)
        per_row = math.prod(operand.shape[outer:]) == 1
        shape = self.array.shape[:outer] + (operand if per_row else self.array).shape[outer:]
        spread = operand if operand.shape == shape else np.broadcast_to(operand, shape)
        dtype = FLOAT64 if self.values.library is np else working_dtype(operand.dtype)  # a GPU takes either float
        rows = Rows(spread, 1 if per_row else self.width, dtype)
        self.direct &= rows.direct
        return rows

    def rows_of(self, span: Span) -> slice:
        return slice(*rows_of(span, self.width))

    def read(self, span: Span) -> Block:
        operands = [
            value.read(span if value.width > 1 else rows_of(span, self.width)) if type(value) is Rows else value
            for value in self.operands
        ]
        return Block(self.values.read(span), tuple(operands))

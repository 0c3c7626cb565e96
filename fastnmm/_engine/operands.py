"""Serving a kernel's operands, block by block, in the forms of `_kernels/cpu/simd/operands.py`."""

import math
from typing import Any

import numpy as np

from fastnmm._engine import gpu
from fastnmm._engine.blocks import FLOAT64, Rows, Span, rows_of, working_dtype
from fastnmm._types import Array

Operand = float | Array  # an array has the data's dimensions, broadcasts against it, and may be lazy or on a GPU

_ONLY_FLOAT = frozenset([float])


def all_numbers(operands: tuple[Operand, ...]) -> bool:
    return _ONLY_FLOAT.issuperset(map(type, operands))


def as_operand(figures: Any) -> Operand:
    """Return an operand, from a result of `Vectors.total` or `Vectors.search`, or a formula of them."""
    return figures if getattr(figures, "ndim", 0) else float(figures)


class _Number:
    direct = True

    def __init__(self, value: float) -> None:
        self.block = np.full((1, 1), value)
        self.block.setflags(write=False)

    def read(self, span: Span) -> Array:
        return self.block


class _Values:
    """An operand with one value for each row, or else one for each element."""

    def __init__(self, values: Array, shape: tuple[int, ...], row_axes: int) -> None:
        outer = len(shape) - row_axes
        self.width = math.prod(shape[outer:])
        self.per_row = math.prod(values.shape[outer:]) == 1
        if self.per_row:
            shape = shape[:outer] + values.shape[outer:]
        spread = values if values.shape == shape else np.broadcast_to(values, shape)
        dtype = working_dtype(values.dtype) if gpu.is_on_gpu(values) else FLOAT64  # a GPU's kernels take either float
        self.rows = Rows(spread, 1 if self.per_row else self.width, dtype)
        self.direct = self.rows.direct

    def read(self, span: Span) -> Array:
        return self.rows.read(rows_of(span, self.width) if self.per_row else span)


class OperandBlocks:
    """The operands for data of some shape, whose last `row_axes` axes make up a row."""

    __slots__ = ("direct", "given", "sources")

    def __init__(self, given: tuple[Operand, ...], shape: tuple[int, ...], row_axes: int) -> None:
        self.given = given
        self.sources: list[_Number | _Values] = []
        self.direct = True
        if not all_numbers(given):
            for value in given:
                self.sources.append(_Number(value) if isinstance(value, float) else _Values(value, shape, row_axes))
            self.direct = all(source.direct for source in self.sources)

    def read(self, span: Span) -> tuple[Any, ...]:
        return tuple([source.read(span) for source in self.sources]) if self.sources else self.given

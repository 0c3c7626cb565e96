"""A kernel on a plain array in one call: contiguous floats, as one vector, with operands that need no conversion.

Most calls are of that kind, and a small one would spend longer on a plan than in its kernel.
"""

from typing import Any, TypeGuard

import numpy as np

from fastnmm._engine import pool
from fastnmm._engine.blocks import FLOAT32, FLOAT64, task_length
from fastnmm._engine.operands import Operand, all_numbers
from fastnmm._engine.vectors.reductions import single_row
from fastnmm._kernels.compiler import Constants, Kernel
from fastnmm._kernels.cpu.team import ALONE, Team
from fastnmm._types import Array

WORTH_A_TEAM = 1 << 16  # elements, which take about as long as waking a thread
LONGEST_CALL = 1 << 26  # elements between chances for Ctrl-C; a multiple of every task's length


def is_plain(array: Any) -> TypeGuard[Array]:
    if type(array) is not np.ndarray or not 0 < array.size <= LONGEST_CALL:
        return False
    dtype = array.dtype
    flags = array.flags
    return (dtype is FLOAT64 or dtype is FLOAT32) and flags.c_contiguous and flags.aligned


def all_fit(operands: tuple[Operand, ...], shape: tuple[int, ...]) -> bool:
    """Say whether each operand is a number, or is plain with a float64 for each element."""
    for operand in operands:
        if type(operand) is float:
            continue
        if not is_plain(operand) or operand.dtype is not FLOAT64 or operand.shape != shape:
            return False
    return True


def as_operands(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
    """Return operands that fit as kernels take them: all numbers, or all blocks."""
    if all_numbers(operands):
        return operands
    return tuple([single_row(np.asarray(operand)) for operand in operands])


def team_for(size: int, workers: int | None) -> Team:
    return ALONE if size < WORTH_A_TEAM else pool.thread_team(workers)


def mapped(
    kernel: Kernel, array: Array, operands: tuple[Operand, ...], constants: Constants, workers: int | None
) -> Array:
    block = single_row(array)
    result = np.empty(block.shape, array.dtype)
    kernel(block, operands, constants, result, team_for(array.size, workers))
    result.resize(array.shape, refcheck=False)  # only the shape changes, and unlike a view it still owns its memory
    return result


def total(
    kernel: Kernel, array: Array, operands: tuple[Operand, ...], constants: Constants, workers: int | None
) -> np.float64:
    size = array.size
    totals = np.zeros(1)
    kernel(single_row(array), operands, constants, totals, task_length(size), team_for(size, workers))
    return totals[0]  # type: ignore[no-any-return]

"""Moved: import from `formulas`."""

from fastnmm._kernels.compiler import leaf
from fastnmm._kernels.cpu.simd.operands import operand
from fastnmm._kernels.formulas.shrinkage import blend
from fastnmm._kernels.formulas.thresholds import hard_threshold, soft_threshold

SOFT = 1.0
HARD = 0.0


@leaf
def thresholded(z, operands, constants, row, index, count):
    cut = operand(operands[0], row, index, count)
    return soft_threshold(z, cut) if constants[0] else hard_threshold(z, cut)


@leaf
def blended(z, operands, constants, row, index, count):
    return blend(z, operand(operands[0], row, index, count), operand(operands[1], row, index, count))


threshold = None

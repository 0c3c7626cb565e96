"""Moved: import from `formulas.shrinkage`."""

from fastnmm._kernels.compiler import helper
from fastnmm._kernels.formulas import shrinkage


@helper
def james_stein_factor(pull, distance, positive=True):
    return shrinkage.james_stein_factor(distance, pull, positive)

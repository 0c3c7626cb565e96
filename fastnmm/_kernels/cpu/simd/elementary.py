"""Moved: import from `formulas`."""

from fastnmm._kernels.compiler import inline
from fastnmm._kernels.cpu.simd.operations import odds  # noqa: F401
from fastnmm._kernels.formulas.elementary import MANTISSA_BITS, exp, log, normal_cdf_and_pdf  # noqa: F401
from fastnmm._kernels.formulas.primitives import floor, maximum, minimum, sqrt  # noqa: F401


@inline
def clip(x, limit):
    return minimum(maximum(x, -limit), limit)

"""Soft and hard thresholds, and Stein's unbiased risk estimate (SURE) for the soft one."""

import math
import sys

from fastnmm._kernels.compiler import formula, scalar_formula
from fastnmm._kernels.formulas.elementary import clip
from fastnmm._kernels.formulas.primitives import magnitude, minimum, muladd, where

GREATEST_FLOAT = sys.float_info.max  # no threshold exceeds it, so that infinities always pass


@formula
def soft_threshold(z: float, threshold: float) -> float:
    return z - clip(z, minimum(threshold, GREATEST_FLOAT))


@formula
def hard_threshold(z: float, threshold: float) -> float:
    return where(magnitude(z) <= minimum(threshold, GREATEST_FLOAT), 0.0, z)


@scalar_formula
def complex_threshold(z: complex, threshold: float, soft: bool) -> complex:
    """Return z with its modulus thresholded, and its phase kept."""
    modulus = abs(z)
    if hard_threshold(modulus, threshold) == 0:
        return 0j
    if soft and modulus < math.inf:
        factor = soft_threshold(modulus, threshold) / modulus
        return complex(z.real * factor, z.imag * factor)
    return z


@formula
def sure_term(z: float, threshold: float, sigma: float, unit: float) -> float:
    """Return an element's share of SURE, or NaN if it is not finite. Values are multiplied by `unit` to be squared."""
    size = magnitude(z)
    variance = (sigma * unit) * (sigma * unit)
    if_zeroed = (size * unit) * (size * unit) - variance
    if_kept = (threshold * unit) * (threshold * unit) + variance
    return muladd(size, 0.0, where(size <= threshold, if_zeroed, if_kept))

"""Soft and hard thresholds, their exact risk, and Stein's unbiased risk estimate (SURE) for the soft one."""

import math
import sys

from fastnmm._kernels.compiler import formula, scalar_formula
from fastnmm._kernels.formulas.elementary import clip
from fastnmm._kernels.formulas.primitives import magnitude, minimum, muladd, where

GREATEST_FLOAT = sys.float_info.max  # no threshold exceeds it, so that infinities always pass
FAR = 40.0  # standard deviations, beyond which the normal density is zero in float64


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
    is_zeroed = magnitude(z) <= threshold
    scaled = z * unit
    variance = (sigma * unit) * (sigma * unit)
    if_kept = (threshold * unit) * (threshold * unit) + variance
    # Multiplying a kept value by 0 shows up one that is not finite, at no extra cost.
    return muladd(where(is_zeroed, scaled, 0.0), scaled, where(is_zeroed, -1.0 * variance, if_kept))


@formula
def plain_sure_term(z: float, threshold: float, sigma: float) -> float:
    """Return `sure_term` in the data's own units, which saves a quarter of its time."""
    return sure_term(z, threshold, sigma, 1.0)


@scalar_formula
def _tail(x: float) -> float:
    return math.erfc(x / math.sqrt(2)) / 2


@scalar_formula
def _density(x: float) -> float:
    return math.exp(-x * x / 2) / math.sqrt(2 * math.pi)


@scalar_formula
def _risk(mu: float, threshold: float, sigma: float, soft: bool) -> float:
    """Return the risk for mu ≥ 0. The estimate is zero while the noise, in sigmas, lies between −far and near."""
    if threshold - mu >= FAR * sigma:
        return mu * mu
    if mu - threshold >= FAR * sigma:
        return sigma * sigma + soft * threshold * threshold

    near = (threshold - mu) / sigma
    far = min((threshold + mu) / sigma, FAR)
    kept = _tail(near) + _tail(far)
    bias = mu * mu * (_tail(-near) - _tail(far))
    if soft:
        edges = (threshold - mu) * _density(far) + (threshold + mu) * _density(near)
        return bias + (sigma * sigma + threshold * threshold) * kept - sigma * edges
    return bias + sigma * sigma * (kept + near * _density(near) + far * _density(far))


@scalar_formula
def threshold_risk(mu: float, threshold: float, sigma: float, soft: bool, unit: float) -> float:
    """Return the risk with all three multiplied by `unit`, or NaN if the mean is not finite."""
    mean = abs(mu) * unit
    return _risk(mean, threshold * unit, sigma * unit, soft) + (mean - mean)

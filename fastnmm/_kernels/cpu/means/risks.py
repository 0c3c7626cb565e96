"""The exact risk of thresholding, summed over each row of a block of means."""

import math

import numpy as np

from fastnmm._kernels.compiler import Array, helper, inline
from fastnmm._kernels.cpu.loops import Constants, summing
from fastnmm._kernels.cpu.means.maps import SOFT
from fastnmm._kernels.cpu.simd.operands import Operands, element_operand

FAR = 40.0  # standard deviations, beyond which the normal density is zero in float64


@inline
def _tail(x: float) -> float:
    return math.erfc(x / math.sqrt(2)) / 2


@inline
def _density(x: float) -> float:
    return math.exp(-x * x / 2) / math.sqrt(2 * math.pi)


@helper
def _risk(mu: float, threshold: float, sigma: float, soft: bool) -> float:
    """For mu ≥ 0. The estimate is zero while the noise, in sigmas, lies between −far and near."""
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


@summing
def threshold_risk(mu: Array, operands: Operands, constants: Constants, row: int, start: int, stop: int) -> float:
    """The operands are the threshold and sigma. The constants are SOFT or HARD, and a unit to multiply all three by."""
    step, unit = constants
    risks = 0.0
    for i in range(start, stop):
        mean = abs(np.float64(mu[row, i - row * mu.shape[1]])) * unit
        threshold = element_operand(operands[0], row, i) * unit
        sigma = element_operand(operands[1], row, i) * unit
        nan_unless_finite = mean - mean
        risks += _risk(mean, threshold, sigma, step == SOFT) + nan_unless_finite
    return risks

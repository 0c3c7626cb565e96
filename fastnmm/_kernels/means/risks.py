"""The exact risk of thresholding, summed over each row of a block of means."""

import math

import numpy as np

from fastnmm._kernels.compiler import Array, helper, inline, kernel
from fastnmm._kernels.means.sums import RUN
from fastnmm._kernels.simd.operands import Parameter, element_parameter

FAR = 40.0  # standard deviations, beyond which the normal density is zero in float64


@inline
def _tail(x: float) -> float:
    return math.erfc(x / math.sqrt(2)) / 2


@inline
def _density(x: float) -> float:
    return math.exp(-x * x / 2) / math.sqrt(2 * math.pi)


@helper
def _risk(mu: float, level: float, sigma: float, soft: bool) -> float:
    """For mu ≥ 0. The estimate is zero while the noise lies between −far and near."""
    if level - mu >= FAR * sigma:
        return mu * mu
    if mu - level >= FAR * sigma:
        return sigma * sigma + soft * level * level
    near, far = (level - mu) / sigma, min((level + mu) / sigma, FAR)
    kept, bias = _tail(near) + _tail(far), mu * mu * (_tail(-near) - _tail(far))
    if soft:
        return (
            bias
            + (sigma * sigma + level * level) * kept
            - sigma * ((level - mu) * _density(far) + (level + mu) * _density(near))
        )
    return bias + sigma * sigma * (kept + near * _density(near) + far * _density(far))


@kernel
def threshold_risk(mu: Array, level: Parameter, sigma: Parameter, pull: float, totals: Array) -> None:
    rows, width = mu.shape
    for row in range(rows):
        for start in range(0, width, RUN):
            risks = 0.0
            for i in range(start, min(start + RUN, width)):
                mean = abs(np.float64(mu[row, i]))
                risk = _risk(mean, element_parameter(level, row, i), element_parameter(sigma, row, i), pull > 0)
                risks += risk + (mean - mean)
            totals[row] += risks

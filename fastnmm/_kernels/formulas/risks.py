"""The exact risk of thresholding one mean."""

import math

from fastnmm._kernels.compiler import scalar_formula

FAR = 40.0  # standard deviations, beyond which the normal density is zero in float64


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

"""Linear shrinkage, the sums that it is fitted from, and the James–Stein factor."""

from fastnmm._kernels.compiler import formula
from fastnmm._kernels.formulas.primitives import maximum, where

CLOSEST = 1e-280  # the least distance that is divided by, which keeps the factor finite


@formula
def blend(z: float, factor: float, target: float) -> float:
    """Return z shrunk toward the target. It is exact when the factor is 0 or 1."""
    return factor * z + (1.0 - factor) * target


@formula
def deviation(z: float, centre: float, weight: float) -> float:
    return (z - centre) * weight


@formula
def squared_deviation(z: float, centre: float, weight: float) -> float:
    weighted = deviation(z, centre, weight)
    return weighted * weighted


@formula
def james_stein_pull(n: int, toward_mean: bool) -> float:
    """Return n − 2, or n − 3 toward the mean. With fewer values nothing can be gained, and it is 0."""
    return max(n - 2.0 - toward_mean, 0.0)


@formula
def james_stein_factor(distance: float, pull: float, positive: bool) -> float:
    """Return 1 − pull/distance, cut off at 0 if `positive`. `distance` is the squared distance from the target.

    At the target itself the factor is 0, since a huge one would only magnify rounding.
    """
    least = where(positive | (distance == 0), pull, 0.0)
    return 1.0 - max(pull, 0.0) / maximum(maximum(least, CLOSEST), distance)

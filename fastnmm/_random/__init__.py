"""The random stream, and the maxima and simulations that draw on it."""

from fastnmm._random.correlated import correlated_max
from fastnmm._random.max_law import MaxDistribution
from fastnmm._random.maxima import gaussian_max, max_bound, max_distribution
from fastnmm._random.simulation import SimulatedRisk, simulate_risk
from fastnmm._random.streams import normal

__all__ = [
    "MaxDistribution",
    "SimulatedRisk",
    "correlated_max",
    "gaussian_max",
    "max_bound",
    "max_distribution",
    "normal",
    "simulate_risk",
]

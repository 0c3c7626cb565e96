"""Linear and James–Stein shrinkage, with their SURE and their exact risk."""

from fastnmm._means.shrinkage.adaptive import james_stein, james_stein_risk, james_stein_sure
from fastnmm._means.shrinkage.linear import OracleFactor, linear_risk, linear_sure, oracle_factor

__all__ = [
    "OracleFactor",
    "james_stein",
    "james_stein_risk",
    "james_stein_sure",
    "linear_risk",
    "linear_sure",
    "oracle_factor",
]

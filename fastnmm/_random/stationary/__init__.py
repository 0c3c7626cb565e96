"""Sampling a stationary series or field from its autocovariance, with no matrix of all its covariances."""

from fastnmm._random.stationary.choice import root_of

__all__ = ["root_of"]

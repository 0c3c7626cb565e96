"""Sampling a stationary series or field from its autocovariance, with no matrix of all its covariances."""

"""Kernels for thresholds, shrinkage and their searches."""

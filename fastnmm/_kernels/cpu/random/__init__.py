"""Kernels for the random stream."""

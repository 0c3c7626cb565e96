"""Explicit vectors for numba."""

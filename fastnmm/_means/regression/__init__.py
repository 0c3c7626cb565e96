"""Nonparametric regression as a normal means problem: expand y in an orthonormal basis, and shrink the coefficients."""
